import type { DescService } from "@bufbuild/protobuf";
import { type Client, createClient } from "./client.js";
import { begin, type CallOptions, Connection, EVERY_REPLICA, ONE_REPLICA } from "./connection.js";
import { POLICY } from "./constants.js";
import { Endpoint, type Options } from "./endpoint.js";
import { closed } from "./errors.js";
import { GRPCInferenceService } from "./gen/outboard/inference/v1/inference_pb.js";
import type { Tensor } from "./gen/outboard/v1/tensor_pb.js";
import { describeInput, hasSequenceId, readOutputs } from "./inference.js";
import { Lease, type LeaseOptions, openSession } from "./lease.js";

/** Checks its arguments, and makes no call. The address is HOST:PORT or unix:PATH. */
export function connect(address: string, options: Options = {}): Worker {
  return new Worker(new Endpoint(address, options));
}

/** The address of a worker, or of its replicas. */
export class Worker implements AsyncDisposable {
  readonly #endpoint: Endpoint;
  readonly #connections: Connection[] = [];
  readonly #leases = new Set<Lease>();
  #pinned?: Connection;
  #turns = 0;
  #closed = false;

  /** Use `connect`. */
  constructor(endpoint: Endpoint) {
    this.#endpoint = endpoint;
  }

  /** Starts a runtime process, and keeps it alive until the lease or this is closed. */
  async openLease(options: LeaseOptions & CallOptions = {}): Promise<Lease> {
    const session = await openSession(this.#endpoint, options);
    if (this.#closed) {
      await session.close();
      throw closed();
    }
    const lease = new Lease(this.#endpoint, session, (ended) => this.#leases.delete(ended));
    this.#leases.add(lease);
    return lease;
  }

  /** A service's methods with no lease. Calls go to any replica, or with a sequence_id to one. */
  client<S extends DescService>(service: S): Client<S> {
    return createClient(service, {
      unary: async (method, request, options) =>
        this.#next(hasSequenceId(request)).unary(method, request, begin(this.#endpoint, options)),
      stream: (method, requests, options) =>
        this.#next().stream(method, requests, begin(this.#endpoint, options)),
    });
  }

  /** Runs a published model, by default its newest version. The outputs are in order. */
  async infer(
    model: string,
    inputs: Tensor[],
    options: CallOptions & { version?: string } = {},
  ): Promise<Tensor[]> {
    const request = {
      modelName: model,
      modelVersion: options.version,
      inputs: inputs.map(describeInput),
      rawInputContents: inputs.map((input) => new Uint8Array(input.data)),
    };
    const call = begin(this.#endpoint, options);
    return readOutputs(
      await this.#next().unary(GRPCInferenceService.method.modelInfer, request, call),
    );
  }

  /** Closes the leases that are still open, and the connections. */
  async close(): Promise<void> {
    this.#closed = true;
    for (const connection of this.#connections) connection.close();
    this.#pinned?.close();
    await Promise.all([...this.#leases].map((lease) => lease.close()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #next(pin = false): Connection {
    if (this.#closed) throw closed();
    if (pin) {
      this.#pinned ??= new Connection(this.#endpoint, ONE_REPLICA);
      return this.#pinned;
    }
    const turn = this.#turns++ % POLICY.poolSize;
    this.#connections[turn] ??= new Connection(this.#endpoint, EVERY_REPLICA);
    return this.#connections[turn];
  }
}
