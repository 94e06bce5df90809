import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import {
  create,
  type DescMessage,
  type DescMethod,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { Client, Metadata, status } from "@grpc/grpc-js";
import { closed, fromStatus, hasReason, invalid, isTransient, OutboardError } from "../errors.js";
import { hasSequenceId } from "../inference.js";
import { POLICY, PROTOCOL } from "./constants.js";
import { type Endpoint, isLocal } from "./endpoint.js";
import { Exchange } from "./exchange.js";
import { KEEPALIVE_OPTIONS } from "./keepalive.js";

export type Request<M extends DescMethod> = MessageInitShape<M["input"]>;
export type Response<M extends DescMethod> = MessageShape<M["output"]>;
export type Requests<M extends DescMethod> = Iterable<Request<M>> | AsyncIterable<Request<M>>;

export interface CallOptions {
  /** In place of the worker's `timeoutMs`. */
  timeoutMs?: number;
  /** Cancels the call. */
  signal?: AbortSignal;
  /** The call's name in the worker's log, and in its error. */
  requestId?: string;
}

export interface TransferOptions extends CallOptions {
  /** Told the bytes of each file as it is sent or received. Throwing stops the call. */
  onProgress?: (done: number, total: number) => void;
}

/** What all the attempts of one call share. */
export interface Call {
  deadline: number;
  signal?: AbortSignal;
  headers: Record<string, string>;
  /** Take the responses as they come, however slowly they are consumed. */
  readAhead?: boolean;
  onProgress?: TransferOptions["onProgress"];
}

export function begin(endpoint: Endpoint, options: TransferOptions = {}): Call {
  const { timeoutMs = endpoint.timeoutMs, signal, requestId, onProgress } = options;
  const headers: Call["headers"] = requestId ? { [PROTOCOL.requestIdHeader]: requestId } : {};
  return { deadline: Date.now() + timeoutMs, signal, headers, onProgress };
}

/** Also for long work between calls, such as zipping a folder. */
export function checkCancelled({ signal }: Call): void {
  if (!signal?.aborted) return;
  throw new OutboardError("CANCELLED", "the call was cancelled", { code: status.CANCELLED });
}

export function withHeader(call: Call, name: string, value: string): Call {
  return { ...call, headers: { ...call.headers, [name]: value } };
}

// For a name with several addresses: a lease keeps to one, and calls with no state go to all.
export const ONE_REPLICA = { pick_first: { shuffleAddressList: true } };
export const EVERY_REPLICA = { round_robin: {} };

/** A channel to one worker: credentials, retries, and gRPC statuses turned into errors. */
export class Connection {
  readonly #endpoint: Endpoint;
  readonly #address: string;
  readonly #client: Client;
  readonly #running = new Set<Exchange>();
  #closed = false;

  constructor(endpoint: Endpoint, balancing: object, address = endpoint.address) {
    this.#endpoint = endpoint;
    this.#address = address;
    const name = address === endpoint.address ? undefined : endpoint.serverName;
    this.#client = new Client(address, endpoint.credentials, {
      interceptors: endpoint.interceptors,
      "grpc.max_receive_message_length": PROTOCOL.maxMessageBytes,
      "grpc.max_send_message_length": PROTOCOL.maxMessageBytes,
      // A connection of its own, so that a load balancer can spread clients over replicas.
      "grpc.use_local_subchannel_pool": 1,
      "grpc.initial_reconnect_backoff_ms": POLICY.minReconnectBackoffMs,
      "grpc.max_reconnect_backoff_ms": POLICY.maxReconnectBackoffMs,
      "grpc.dns_min_time_between_resolutions_ms": POLICY.minLookupIntervalMs,
      ...KEEPALIVE_OPTIONS,
      // A worker on this machine is never behind the proxy that http_proxy names.
      "grpc.enable_http_proxy": isLocal(address) ? 0 : 1,
      "grpc.service_config_disable_resolution": 1,
      "grpc.service_config": JSON.stringify({ loadBalancingConfig: [balancing] }),
      ...(name && { "grpc.ssl_target_name_override": name }),
    });
  }

  /**
   * The call is retried, so it must be repeatable, or carry a sequence number or a request_id. The
   * exception is a step of a model with state, which is not sent again if it may have arrived.
   */
  unary<M extends DescMethod>(method: M, request: Request<M>, call: Call): Promise<Response<M>> {
    const sent = withRequestId(method, request);
    const attempt = () => only(this.stream(method, [sent], call));
    return this.retrying(call, attempt, !hasSequenceId(request));
  }

  /** One attempt at a method of any shape: on the wire, each is a stream both ways. */
  async *stream<M extends DescMethod>(
    method: M,
    requests: Requests<M>,
    call: Call,
  ): AsyncGenerator<Response<M>> {
    if (this.#closed) throw closed();
    checkCancelled(call);
    const exchange = new Exchange(
      this.#client.makeBidiStreamRequest(
        `/${method.parent.typeName}/${method.name}`,
        (bytes: Buffer) => bytes,
        (bytes: Buffer) => bytes,
        Metadata.fromHttp2Headers({ ...this.#endpoint.headers(), ...call.headers }),
        { deadline: call.deadline },
      ),
      call.readAhead,
    );
    this.#running.add(exchange);
    call.signal?.addEventListener("abort", exchange.cancel);
    try {
      void exchange.send(requests, (request) => encode(method.input, request));
      for await (const bytes of exchange.receive()) {
        yield fromBinary(method.output, bytes) as Response<M>;
      }
      const outcome = exchange.outcome();
      // A worker that is stopping cancels the calls that reach it, which another may answer.
      const mayRetry = method.methodKind === "unary" && !call.signal?.aborted;
      if (outcome.code === status.CANCELLED && mayRetry) outcome.code = status.UNAVAILABLE;
      if (outcome.code !== status.OK) {
        throw this.#closed ? closed() : fromStatus(outcome, this.#address);
      }
    } finally {
      exchange.cancel();
      this.#running.delete(exchange);
      call.signal?.removeEventListener("abort", exchange.cancel);
    }
  }

  async retrying<T>(call: Call, attempt: () => Promise<T>, repeatable = true): Promise<T> {
    let giveUpAt: number | undefined;
    let pause = POLICY.minRetryPauseMs;
    for (; ; pause = Math.min(2 * pause, POLICY.maxRetryPauseMs)) {
      try {
        return await attempt();
      } catch (error) {
        if (!repeatable && hasReason(error, "WORKER_UNAVAILABLE")) throw error;
        giveUpAt ??= Math.min(Date.now() + this.#endpoint.retryForMs, call.deadline);
        const wait = (pause * (1 + Math.random())) / 2;
        if (!isTransient(error) || Date.now() + wait > giveUpAt) throw error;
        // If the caller cancels, the next attempt says so.
        await sleep(wait, undefined, { signal: call.signal }).catch(() => {});
      }
    }
  }

  /** Another to the same replica. */
  spare(): Connection {
    return new Connection(this.#endpoint, ONE_REPLICA, this.#address);
  }

  close(): void {
    this.#closed = true;
    for (const exchange of this.#running) exchange.cancel();
    this.#client.close();
  }
}

/** The response of a method that has one, once its status has arrived too. */
export async function only<T>(responses: AsyncIterable<T>): Promise<T> {
  let last: T | undefined;
  for await (last of responses);
  if (last) return last;
  throw new OutboardError("INTERNAL", "the worker sent no response", { code: status.INTERNAL });
}

/** Fills an empty request_id, so that the store applies a change once. */
function withRequestId<R>(method: DescMethod, request: R): R {
  if (!method.input.field.requestId || (request as { requestId?: string })?.requestId) {
    return request;
  }
  return { ...request, requestId: randomUUID() };
}

function encode<D extends DescMessage>(schema: D, request: MessageInitShape<D>): Buffer {
  try {
    const bytes = toBinary(schema, create(schema, request));
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  } catch (error) {
    throw invalid(`the ${schema.name} is not valid: ${error}`);
  }
}
