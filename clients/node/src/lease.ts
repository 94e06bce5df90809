import type { DescMethod, DescService } from "@bufbuild/protobuf";
import type { DType, TensorLike } from "./arrays.js";
import { Caffe } from "./caffe/caffe.js";
import type { Driver } from "./driver.js";
import { type Device as DeviceMessage, DeviceService } from "./gen/outboard/v1/device_pb.js";
import {
  type Handle,
  HandleService,
  type MemoryStats as Stats,
} from "./gen/outboard/v1/handle_pb.js";
import { type Tensor, TensorService } from "./gen/outboard/v1/tensor_pb.js";
import type { File } from "./gen/outboard/v1/transfer_pb.js";
import { type GetInfoResponse, WorkerService } from "./gen/outboard/v1/worker_pb.js";
import type { Plain } from "./plain.js";
import { PyTorch } from "./pytorch/pytorch.js";
import { ResidentTensor } from "./resident.js";
import { Resource } from "./resource.js";
import { TensorFlow } from "./tensorflow/tensorflow.js";
import { TfLite } from "./tflite/tflite.js";
import { type Client, createClient } from "./transport/client.js";
import type { CallOptions, Requests, TransferOptions } from "./transport/connection.js";
import { snapshot } from "./transport/snapshot.js";
import { Spill } from "./transport/spill.js";

const { createTensor } = TensorService.method;

export type Device = Plain<DeviceMessage>;
export type MemoryStats = Plain<Stats>;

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
  /** Of these four, use the one that the worker is. */
  readonly pytorch: PyTorch;
  readonly tensorflow: TensorFlow;
  readonly tflite: TfLite;
  readonly caffe: Caffe;
  readonly #driver: Driver;

  /** Use `Worker.openLease`. */
  constructor(driver: Driver) {
    this.#driver = driver;
    this.pytorch = new PyTorch(driver);
    this.tensorflow = new TensorFlow(driver);
    this.tflite = new TfLite(driver);
    this.caffe = new Caffe(driver);
  }

  /** False once the lease is closed, or known to be lost. */
  get isOpen(): boolean {
    return this.#driver.session.isOpen;
  }

  /** The runtime's name and version, and the id of this lease's process. */
  info(options?: CallOptions): Promise<Plain<GetInfoResponse>> {
    return this.#driver.call(WorkerService.method.getInfo, {}, options);
  }

  /** CPUs first. */
  async devices(options?: CallOptions): Promise<Device[]> {
    return (await this.#driver.call(DeviceService.method.listDevices, {}, options)).devices;
  }

  async memory(options?: CallOptions): Promise<MemoryStats> {
    const { stats } = await this.#driver.call(HandleService.method.getMemoryStats, {}, options);
    return stats as MemoryStats;
  }

  /** Returns the process's freed memory to the system, and reports what is left. */
  async trim(options?: CallOptions): Promise<MemoryStats> {
    return (await this.#driver.call(HandleService.method.trim, {}, options)).stats as MemoryStats;
  }

  /** Copies an array to the worker, so that it crosses the network once. */
  async tensor(value: TensorLike, options?: CallOptions): Promise<ResidentTensor> {
    const reply = await this.#driver.call(createTensor, { copyOf: value }, options);
    return new ResidentTensor(this.#driver, reply.tensor);
  }

  async zeros(
    shape: readonly number[],
    dtype: DType = "float32",
    options?: CallOptions,
  ): Promise<ResidentTensor> {
    const reply = await this.#driver.call(createTensor, { zeros: { dtype, shape } }, options);
    return new ResidentTensor(this.#driver, reply.tensor);
  }

  /**
   * A service's methods on this lease. A unary call is retried if its connection fails, and is
   * applied once; a stream is not retried. Tensors and files too large for a call's one request are
   * uploaded for the length of the call.
   */
  client<S extends DescService>(service: S): Client<S> {
    return createClient(service, {
      unary: (method, request, options) => this.#driver.begin(options).send(method, request),
      stream: (...call) => this.#stream(...call),
    });
  }

  /** Takes charge of a handle from a response. Inside a `scope`, it joins that. */
  own(handle: Handle | undefined): Resource {
    return new Resource(this.#driver, handle);
  }

  /** Makes a resident tensor from one by value. */
  async upload(tensor: Tensor, options?: TransferOptions): Promise<Resource> {
    return this.own(await this.#driver.begin(options).transfer.uploadTensor(snapshot(tensor)));
  }

  /** Stores a file in the lease, without holding it in memory. */
  async uploadFile(path: string, options?: TransferOptions): Promise<Resource> {
    return this.own(await this.#driver.begin(options).transfer.uploadFile(path));
  }

  /** A response's tensor by value. One that came by handle is downloaded and released. */
  async fetch(tensor: Tensor | undefined, options?: TransferOptions): Promise<Tensor> {
    const array = await this.#driver.begin(options).fetchOne(tensor);
    return { ...array.tensor, name: tensor?.name ?? "" };
  }

  /** Writes a response's file, whole or not at all, and releases it if it came by handle. */
  save(file: File | undefined, path: string, options?: TransferOptions): Promise<void> {
    return this.#driver.begin(options).save(file, path);
  }

  /** Ends the process, and with it every handle and running call. */
  close(): Promise<void> {
    return this.#driver.replicas.closeSession(this.#driver.session);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async *#stream(method: DescMethod, requests: Requests<DescMethod>, options?: CallOptions) {
    const [{ session }, { context, transfer }] = [this.#driver, this.#driver.begin(options)];
    if (method.methodKind !== "server_streaming") {
      return yield* session.stream(method, requests, context);
    }
    const spill = new Spill(transfer);
    try {
      for await (const request of requests) {
        const slim = await spill.apply(method.input, request);
        // It holds the lease until it ends, so it must not wait for a loop that makes other calls.
        yield* session.stream(method, [slim], { ...context, readAhead: true });
      }
    } finally {
      await session.release(spill.uploads);
    }
  }
}
