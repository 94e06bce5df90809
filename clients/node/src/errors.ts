import { type StatusObject, status } from "@grpc/grpc-js";
import { LEASE_ENDINGS, type Reason, TRANSPORT_REASONS } from "./reasons.js";
import { PROTOCOL } from "./transport/constants.js";

interface Details {
  code?: status;
  metadata?: Record<string, string>;
  requestId?: string;
}

/** The failure of a call. Branch on its `reason`; the message is for people. */
export class OutboardError extends Error {
  override readonly name: string = "OutboardError";
  readonly reason: Reason;
  /** The canonical gRPC code. */
  readonly code: status;
  /** Details, such as the "step" of a batch that failed. */
  readonly metadata: Readonly<Record<string, string>>;
  /** Finds the call in the worker's log. Empty if no worker answered. */
  readonly requestId: string;

  constructor(reason: Reason, message: string, details: Details = {}) {
    super(message);
    this.reason = reason;
    this.code = details.code ?? status.UNKNOWN;
    this.metadata = details.metadata ?? {};
    this.requestId = details.requestId ?? "";
  }
}

/** The lease and all its handles are gone. Open a new lease, and load your state again. */
export class LeaseLostError extends OutboardError {
  override readonly name = "LeaseLostError";
}

export function invalid(message: string): OutboardError {
  return new OutboardError("INVALID_ARGUMENT", message, { code: status.INVALID_ARGUMENT });
}

/** For what is left of an object of options, once the known ones are taken. */
export function refuseUnknown(options: object, what: string): void {
  const [name] = Object.keys(options);
  if (name) throw invalid(`there is no option ${JSON.stringify(name)} of ${what}`);
}

export function closed(): LeaseLostError {
  const message = "the client is closed; connect again";
  return new LeaseLostError("LEASE_CLOSED", message, { code: status.NOT_FOUND });
}

export function hasReason(error: unknown, ...reasons: Reason[]): error is OutboardError {
  return error instanceof OutboardError && reasons.includes(error.reason);
}

/** Whether the same call may succeed in a moment. */
export function isTransient(error: unknown): boolean {
  if (error instanceof OutboardError && PROTOCOL.transientKey in error.metadata) return true;
  return hasReason(error, "WORKER_UNAVAILABLE", "WORKER_BUSY");
}

export function fromStatus(failure: StatusObject, address: string): OutboardError {
  const { code, details } = failure;
  const trailers = failure.metadata.getMap();
  const reason = trailers[PROTOCOL.reasonTrailer]?.toString() as Reason | undefined;
  if (!reason) {
    const advice = `check that it runs, and whether it expects TLS (${details})`;
    const message = `the worker at ${address}: ${code === status.UNAVAILABLE ? advice : details}`;
    return new OutboardError(TRANSPORT_REASONS[code] ?? "INTERNAL", message, { code });
  }
  const metadata = Object.fromEntries(
    Object.entries(trailers)
      .filter(([key]) => key.startsWith(PROTOCOL.metadataTrailerPrefix))
      .map(([key, value]) => [key.slice(PROTOCOL.metadataTrailerPrefix.length), value.toString()]),
  );
  const Kind = LEASE_ENDINGS.includes(reason) ? LeaseLostError : OutboardError;
  const requestId = trailers[PROTOCOL.requestIdHeader]?.toString();
  return new Kind(reason, details, { code, metadata, requestId });
}
