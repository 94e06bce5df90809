import { type StatusObject, status } from "@grpc/grpc-js";

const LEASE_ENDINGS = [
  "LEASE_CLOSED",
  "LEASE_EXPIRED",
  "LEASE_UNKNOWN",
  "WRONG_REPLICA",
  "RUNTIME_CRASHED",
  "RUNTIME_UNRESPONSIVE",
  "MEMORY_LIMIT_EXCEEDED",
] as const;

/** Why a call failed. docs/reference/errors.md says what each means. A newer worker may send another. */
export type Reason =
  | "INTERNAL"
  | "INVALID_ARGUMENT"
  | "INVALID_MODEL"
  | "EXECUTION_FAILED"
  | "NOT_FINITE"
  | "CONVERSION_DIVERGED"
  | "INVALID_CHECKPOINT"
  | "UNSUPPORTED"
  | "DEVICE_NOT_FOUND"
  | "HANDLE_RELEASED"
  | "HANDLE_UNKNOWN"
  | "MODEL_NOT_FOUND"
  | "MODEL_NOT_READY"
  | "QUEUE_FULL"
  | "ALREADY_EXISTS"
  | "LEASE_REQUIRED"
  | "QUOTA_EXCEEDED"
  | "OUT_OF_SPACE"
  | "LIMIT_EXCEEDED"
  | "TOO_MANY_LEASES"
  | "WORKER_BUSY"
  | "CHECKSUM_MISMATCH"
  | "SEQUENCE_EXPIRED"
  | "UNAUTHENTICATED"
  | "PERMISSION_DENIED"
  | "DRAINING"
  | "WORKER_UNAVAILABLE"
  | "DEADLINE_EXCEEDED"
  | "CANCELLED"
  | (typeof LEASE_ENDINGS)[number];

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

export function closed(): LeaseLostError {
  const message = "the client is closed; connect again";
  return new LeaseLostError("LEASE_CLOSED", message, { code: status.NOT_FOUND });
}

export function hasReason(error: unknown, ...reasons: Reason[]): error is OutboardError {
  return error instanceof OutboardError && reasons.includes(error.reason);
}

/** Whether the same call may succeed in a moment. */
export function isPassing(error: unknown): boolean {
  return (
    hasReason(error, "WORKER_UNAVAILABLE", "WORKER_BUSY") ||
    (hasReason(error, "MODEL_NOT_READY") && "passing" in error.metadata)
  );
}

const METADATA_PREFIX = "outboard-error-";

/** For the failures that come from gRPC itself, and so carry no reason. */
const TRANSPORT_REASONS: Partial<Record<status, Reason>> = {
  [status.CANCELLED]: "CANCELLED",
  [status.DEADLINE_EXCEEDED]: "DEADLINE_EXCEEDED",
  [status.RESOURCE_EXHAUSTED]: "LIMIT_EXCEEDED",
  [status.UNAUTHENTICATED]: "UNAUTHENTICATED",
  [status.UNAVAILABLE]: "WORKER_UNAVAILABLE",
  [status.UNIMPLEMENTED]: "UNSUPPORTED",
};

export function fromStatus(failure: StatusObject, address: string): OutboardError {
  const { code, details } = failure;
  const trailers = failure.metadata.getMap();
  const reason = trailers["outboard-reason"]?.toString() as Reason | undefined;
  if (!reason) {
    const advice = `check that it runs, and whether it expects TLS (${details})`;
    const message = `the worker at ${address}: ${code === status.UNAVAILABLE ? advice : details}`;
    return new OutboardError(TRANSPORT_REASONS[code] ?? "INTERNAL", message, { code });
  }
  const metadata = Object.fromEntries(
    Object.entries(trailers)
      .filter(([key]) => key.startsWith(METADATA_PREFIX))
      .map(([key, value]) => [key.slice(METADATA_PREFIX.length), value.toString()]),
  );
  const Kind = LEASE_ENDINGS.some((each) => each === reason) ? LeaseLostError : OutboardError;
  const requestId = trailers["x-request-id"]?.toString();
  return new Kind(reason, details, { code, metadata, requestId });
}
