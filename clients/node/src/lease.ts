import { randomBytes } from "node:crypto";
import type { DescMethod, DescService } from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { type Client, createClient } from "./client.js";
import {
  begin,
  type CallOptions,
  Connection,
  ONE_REPLICA,
  type Request,
  type Requests,
} from "./connection.js";
import { POLICY } from "./constants.js";
import type { Endpoint } from "./endpoint.js";
import { hasReason, invalid } from "./errors.js";
import type { Handle } from "./gen/outboard/v1/handle_pb.js";
import { LeaseService } from "./gen/outboard/v1/lease_pb.js";
import type { Tensor } from "./gen/outboard/v1/tensor_pb.js";
import type { File } from "./gen/outboard/v1/transfer_pb.js";
import { idOf } from "./handles.js";
import { Resource } from "./resource.js";
import { Session } from "./session.js";
import { snapshot } from "./snapshot.js";
import { Spill } from "./spill.js";
import { Transfer } from "./transfer.js";

/** What to ask of a lease. What is not set is left to the worker. */
export interface LeaseOptions {
  /** How long the lease outlives a client that has died, or whose event loop is blocked. */
  ttlMs?: number;
  /** The most that its handles may hold, in bytes or as a size such as "4G". */
  maxBytes?: number | string;
  /** The resident set past which its process is killed. */
  maxPhysicalBytes?: number | string;
  /** The most live handles. */
  maxHandles?: number;
  /** Called once when the worker begins to shut down. The lease works for the time that it is given. */
  onDrain?: (msLeft: number) => void;
}

/**
 * One runtime process, and all that was made in it. It never reopens: once it is lost, every call
 * fails with the cause.
 */
export class Lease implements AsyncDisposable {
  readonly #endpoint: Endpoint;
  readonly #session: Session;
  readonly #onClose: (lease: Lease) => void;
  #closing?: Promise<void>;

  /** Use `Worker.openLease`. */
  constructor(endpoint: Endpoint, session: Session, onClose: (lease: Lease) => void) {
    this.#endpoint = endpoint;
    this.#session = session;
    this.#onClose = onClose;
  }

  /** False once the lease is closed, or known to be lost. */
  get isOpen(): boolean {
    return this.#session.isOpen;
  }

  /**
   * A service's methods on this lease. A unary call is retried if its connection fails, and is
   * applied once; a stream is not retried. Tensors and files too large for a call's one request are
   * uploaded for the length of the call.
   */
  client<S extends DescService>(service: S): Client<S> {
    return createClient(service, {
      unary: (...call) => this.#unary(...call),
      stream: (...call) => this.#stream(...call),
    });
  }

  /** Takes charge of a handle from a response. Inside a `scope`, it joins that. */
  own(handle: Handle | undefined): Resource {
    return new Resource(this.#endpoint, this.#session, idOf(handle));
  }

  /** Makes a resident tensor from one by value. */
  async upload(tensor: Tensor, options?: CallOptions): Promise<Resource> {
    return this.own(await this.#transfer(options).uploadTensor(snapshot(tensor)));
  }

  /** Stores a file in the lease, without holding it in memory. */
  async uploadFile(path: string, options?: CallOptions): Promise<Resource> {
    return this.own(await this.#transfer(options).uploadFile(path));
  }

  /** A response's tensor by value. One that came by handle is downloaded and released. */
  async fetch(tensor: Tensor | undefined, options?: CallOptions): Promise<Tensor> {
    if (!tensor) throw invalid("there is no tensor to fetch");
    if (!tensor.handle) return tensor;
    await using resident = this.own(tensor.handle);
    return { ...(await resident.read(options)), name: tensor.name };
  }

  /** Writes a response's file, whole or not at all, and releases it if it came by handle. */
  async save(file: File | undefined, path: string, options?: CallOptions): Promise<void> {
    if (!file) throw invalid("there is no file to save");
    await using _stored = this.own(file.source.case === "handle" ? file.source.value : undefined);
    await this.#transfer(options).save(file, path);
  }

  /** Ends the process, and with it every handle and running call. */
  close(): Promise<void> {
    this.#closing ??= this.#session.close().then(() => this.#onClose(this));
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #transfer(options?: CallOptions): Transfer {
    return new Transfer(this.#session, begin(this.#endpoint, options));
  }

  async #unary(method: DescMethod, request: Request<DescMethod>, options?: CallOptions) {
    const call = begin(this.#endpoint, options);
    const spill = new Spill(new Transfer(this.#session, call));
    try {
      return await this.#session.unary(method, await spill.apply(method.input, request), call);
    } finally {
      await this.#session.release(spill.uploads);
    }
  }

  async *#stream(method: DescMethod, requests: Requests<DescMethod>, options?: CallOptions) {
    const call = begin(this.#endpoint, options);
    if (method.methodKind !== "server_streaming") {
      return yield* this.#session.stream(method, requests, call);
    }
    const spill = new Spill(new Transfer(this.#session, call));
    try {
      for await (const request of requests) {
        const slim = await spill.apply(method.input, request);
        // It holds the lease until it ends, so it must not wait for a loop that makes other calls.
        yield* this.#session.stream(method, [slim], { ...call, readAhead: true });
      }
    } finally {
      await this.#session.release(spill.uploads);
    }
  }
}

/** A lease from the first replica that has room. Each new connection may reach another. */
export async function openSession(
  endpoint: Endpoint,
  options: LeaseOptions & CallOptions,
): Promise<Session> {
  const call = begin(endpoint, options);
  const request = {
    ttl: options.ttlMs === undefined ? undefined : durationFromMs(options.ttlMs),
    maxBytes: options.maxBytes?.toString(),
    maxPhysicalBytes: options.maxPhysicalBytes?.toString(),
    maxHandles: BigInt(options.maxHandles ?? 0),
    idempotencyKey: randomBytes(16),
  };
  for (let tried = 1; ; tried++) {
    let connection = new Connection(endpoint, ONE_REPLICA);
    try {
      const grant = await connection.unary(LeaseService.method.openLease, request, call);
      const { address } = grant;
      if (address && address !== endpoint.address && !(await endpoint.isTunnelTo(address))) {
        connection.close();
        connection = new Connection(endpoint, ONE_REPLICA, address);
      }
      const session = new Session(connection, grant.leaseId);
      void session.keepAlive(grant, options.onDrain);
      return session;
    } catch (error) {
      connection.close();
      const full = hasReason(error, "DRAINING", "TOO_MANY_LEASES");
      if (!full || tried === POLICY.openLeaseAttempts) throw error;
    }
  }
}
