import type { DescService } from "@bufbuild/protobuf";
import { Driver } from "./driver.js";
import { refuseUnknown } from "./errors.js";
import { GRPCInferenceService } from "./gen/outboard/inference/v1/inference_pb.js";
import { type ListModelsResponse, PublishService } from "./gen/outboard/v1/publish_pb.js";
import type { Tensor } from "./gen/outboard/v1/tensor_pb.js";
import { type GetStatusResponse, WorkerService } from "./gen/outboard/v1/worker_pb.js";
import { readOutputs, writeInputs } from "./inference.js";
import { Lease, type LeaseOptions } from "./lease.js";
import type { Plain } from "./plain.js";
import { Published, type PublishOptions, publishFiles } from "./published.js";
import { Training } from "./pytorch/training.js";
import { type Client, createClient } from "./transport/client.js";
import { begin, type CallOptions } from "./transport/connection.js";
import { Endpoint, type Options } from "./transport/endpoint.js";
import { Replicas } from "./transport/replicas.js";
import { snapshot } from "./transport/snapshot.js";

/** Checks its arguments, and makes no call. The address is HOST:PORT or unix:PATH. */
export function connect(address: string, options: Options = {}): Worker {
  const { token, tls, timeoutMs, retryForMs, interceptors, ...unknown } = options;
  refuseUnknown(unknown, "connect");
  return new Worker(new Endpoint(address, options));
}

/** The address of a worker, or of its replicas, and what they keep in their store. */
export class Worker implements AsyncDisposable {
  /** The PyTorch worker's data sets and jobs. */
  readonly pytorch: Training;
  readonly #driver: Driver;

  /** Use `connect`. */
  constructor(endpoint: Endpoint) {
    this.#driver = new Driver(new Replicas(endpoint));
    this.pytorch = new Training(this.#driver);
  }

  /** Starts a runtime process, and keeps it alive until the lease or this is closed. */
  async openLease(options: LeaseOptions & CallOptions = {}): Promise<Lease> {
    const { replicas } = this.#driver;
    const { ttlMs, maxBytes, maxPhysicalBytes, maxHandles, onDrain, ...rest } = options;
    const operation = this.#driver.begin(rest);
    refuseUnknown(operation.takeOptions(), "a lease");
    const session = await replicas.openSession(options, operation.context);
    return new Lease(new Driver(replicas, session));
  }

  /** Makes no call. */
  published(name: string, version?: number): Published {
    return new Published(this.#driver, name, version);
  }

  /**
   * Stores and serves the next version of a name, from a file or folder that a models folder would
   * take, or from "hf:NAME[@REVISION]". The weights and the .toml that have a file's name go with it.
   */
  async publish(name: string, path: string, options?: PublishOptions): Promise<Published> {
    return publishFiles(this.#driver.begin(options), name, path);
  }

  /** Every published model, or one: its versions, their states and their provenance. */
  listModels(name?: string, options?: CallOptions): Promise<Plain<ListModelsResponse>> {
    return this.#driver.call(PublishService.method.listModels, { name }, options);
  }

  /** Of any one replica. */
  status(options?: CallOptions): Promise<Plain<GetStatusResponse>> {
    return this.#driver.call(WorkerService.method.getStatus, {}, options);
  }

  /** A service's methods with no lease. Calls go to any replica, or with a sequence_id to one. */
  client<S extends DescService>(service: S): Client<S> {
    const { replicas } = this.#driver;
    return createClient(service, {
      unary: (method, request, options) => this.#driver.begin(options).send(method, request),
      stream: (method, requests, options) =>
        replicas.next().stream(method, requests, begin(replicas.endpoint, options)),
    });
  }

  /** Like a published model's `run`, on raw tensors. The outputs are in order. */
  async infer(
    model: string,
    inputs: Tensor[],
    options: CallOptions & { version?: string } = {},
  ): Promise<Tensor[]> {
    const request = {
      modelName: model,
      modelVersion: options.version,
      ...writeInputs(snapshot(inputs)),
    };
    const { modelInfer } = GRPCInferenceService.method;
    return readOutputs(await this.#driver.begin(options).send(modelInfer, request));
  }

  /** Closes the leases that are still open, and the connections. */
  close(): Promise<void> {
    return this.#driver.replicas.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
