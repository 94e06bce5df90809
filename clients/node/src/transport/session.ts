import { setTimeout as sleep } from "node:timers/promises";
import { type DescMethod, getOption } from "@bufbuild/protobuf";
import { type Duration, durationMs } from "@bufbuild/protobuf/wkt";
import { closed, hasReason, LeaseLostError } from "../errors.js";
import { HandleService } from "../gen/outboard/v1/handle_pb.js";
import { LeaseService, type OpenLeaseResponse } from "../gen/outboard/v1/lease_pb.js";
import { out_of_band } from "../gen/outboard/v1/options_pb.js";
import { OUTCOME_UNKNOWN } from "../reasons.js";
import {
  type Call,
  type Connection,
  type Request,
  type Requests,
  type Response,
  withHeader,
} from "./connection.js";
import { POLICY, PROTOCOL } from "./constants.js";
import { handleOf } from "./handles.js";

/** The protocol under a lease: sequence numbers, heartbeats, releases and the end. */
export class Session {
  readonly connection: Connection;
  readonly #id: string;
  readonly #ended = new AbortController();
  // Handles to release, in order. They stay until the worker has answered, so that no later call
  // overtakes a release: releasing a guard changes what calls do.
  readonly #garbage = new Set<bigint>();
  // The numbers of calls whose outcome is unknown, and whose handles nobody else could release.
  readonly #abandoned = new Set<bigint>();
  #sequence = 0n;
  #lost?: LeaseLostError;
  #closing?: Promise<void>;

  constructor(connection: Connection, id: string) {
    this.connection = connection;
    this.#id = id;
  }

  get isOpen(): boolean {
    return !this.#lost;
  }

  /** However many attempts `send` makes, the call is applied once. */
  async numbered<T>(call: Call, send: (numbered: Call) => Promise<T>): Promise<T> {
    const number = ++this.#sequence;
    try {
      return await send(withHeader(call, PROTOCOL.sequenceHeader, String(number)));
    } catch (error) {
      if (hasReason(error, ...OUTCOME_UNKNOWN)) this.#abandoned.add(number);
      throw error;
    }
  }

  async unary<M extends DescMethod>(method: M, request: Request<M>, call: Call) {
    if (!getOption(method, out_of_band)) await this.#collect(call); // Or it would wait behind that.
    const send = (each: Call) => this.#send(method, request, each);
    return method.idempotency ? send(call) : this.numbered(call, send);
  }

  async *stream<M extends DescMethod>(
    method: M,
    requests: Requests<M>,
    call: Call,
  ): AsyncGenerator<Response<M>> {
    await this.#collect(call);
    try {
      if (this.#lost) throw this.#lost;
      yield* this.connection.stream(method, requests, this.#named(call));
    } catch (error) {
      throw this.#note(error);
    }
  }

  /** Gives up handles now if the worker answers soon, and else before the next call. */
  async release(ids: bigint[]): Promise<void> {
    if (ids.length === 0 || this.#lost) return;
    for (const id of ids) this.#garbage.add(id);
    await this.#collect(within(POLICY.cleanupTimeoutMs)).catch(() => {});
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    if (!this.#lost) {
      this.#note(closed());
      const call = this.#named(within(POLICY.cleanupTimeoutMs));
      // A worker that cannot be told lets the lease expire.
      await this.connection.unary(LeaseService.method.closeLease, {}, call).catch(() => {});
    }
    this.connection.close();
  }

  async keepAlive(grant: OpenLeaseResponse, onDrain?: (msLeft: number) => void): Promise<void> {
    const interval = durationMs(grant.heartbeatInterval as Duration);
    const timeout = durationMs(grant.ttl as Duration) / 3;
    let notify = onDrain;
    while (!this.#lost) {
      try {
        // Not referenced, so that an open lease does not keep the process running.
        await sleep(interval, undefined, { ref: false, signal: this.#ended.signal });
        const { draining } = await this.#heartbeat(timeout);
        if (draining && notify) {
          setImmediate(notify, durationMs(draining));
          notify = undefined;
        }
        await this.#collect(within(interval)); // A release waits for the lease's running call.
      } catch {
        // The next beat may get through. If the lease is lost, the next call says why.
      }
    }
  }

  async #heartbeat(timeout: number) {
    const { heartbeat } = LeaseService.method;
    try {
      return await this.#send(heartbeat, {}, within(timeout));
    } catch (error) {
      if (!hasReason(error, "DEADLINE_EXCEEDED")) throw error;
    }
    // gRPC may take longer to replace a silent connection than the lease has to live.
    const spare = this.connection.spare();
    return spare.unary(heartbeat, {}, this.#named(within(timeout))).finally(() => spare.close());
  }

  async #send<M extends DescMethod>(method: M, request: Request<M>, call: Call) {
    try {
      if (this.#lost) throw this.#lost;
      return await this.connection.unary(method, request, this.#named(call));
    } catch (error) {
      throw this.#note(error);
    }
  }

  #named(call: Call): Call {
    return withHeader(call, PROTOCOL.leaseHeader, this.#id);
  }

  #note(error: unknown): unknown {
    if (error instanceof LeaseLostError) {
      this.#lost ??= error;
      this.#ended.abort();
    }
    return error;
  }

  async #collect(call: Call, ids = [...this.#garbage]): Promise<void> {
    const abandonedCalls = [...this.#abandoned];
    if (ids.length + abandonedCalls.length === 0) return;
    try {
      await this.#send(
        HandleService.method.release,
        { handles: ids.map(handleOf), abandonedCalls },
        { ...call, headers: {} },
      );
      for (const number of abandonedCalls) this.#abandoned.delete(number);
    } catch (error) {
      if (!hasReason(error, "HANDLE_UNKNOWN")) throw error;
      // Another lease's handle must not keep this one's from being released.
      if (ids.length > 1) {
        await this.#collect(call, ids.slice(0, ids.length >> 1));
        await this.#collect(call, ids.slice(ids.length >> 1));
      }
    }
    for (const id of ids) this.#garbage.delete(id);
  }
}

function within(ms: number): Call {
  return { deadline: Date.now() + ms, headers: {} };
}
