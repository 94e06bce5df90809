/** Device contexts, streams and events. */

import { setTimeout as sleep } from "node:timers/promises";
import {
  type DType,
  dtypeName,
  type Inputs,
  isRecord,
  NdArray,
  type TensorLike,
  toInputs,
  toTensor,
} from "../arrays.js";
import type { Driver, Operation, Reply } from "../driver.js";
import { DeviceContextService } from "../gen/outboard/tensorflow/v1/devices_pb.js";
import {
  type QueryStreamResponse,
  type EventStatus as StatusMessage,
  StreamService,
} from "../gen/outboard/tensorflow/v1/streams_pb.js";
import { TensorFlowService } from "../gen/outboard/tensorflow/v1/tensorflow_pb.js";
import { type Tensor, TensorService } from "../gen/outboard/v1/tensor_pb.js";
import { type Plain, toPlain } from "../plain.js";
import { ResidentTensor } from "../resident.js";
import { Resource } from "../resource.js";
import type { CallOptions } from "../transport/connection.js";
import { idOf } from "../transport/handles.js";
import type { SignatureOptions, TensorFlowModel } from "./model.js";

const { callOp, describeTensor, placeTensor } = DeviceContextService.method;
const { method } = StreamService;
const LONGEST_PAUSE_MS = 50;

export type EventStatus = Plain<StatusMessage>;

/** By position, or by the names of the op's inputs. */
export type OpInputs = readonly TensorLike[] | Readonly<Record<string, TensorLike>>;
/** As in `tf.raw_ops`, such as `{ transpose_b: true }`. A type is its name. */
export type OpAttributes = Readonly<Record<string, unknown>>;
/** An op's results. Most have one. */
export type OpResults<T> = [T, ...T[]];

export class DeviceTensor extends ResidentTensor {
  /** Empty for host memory. */
  readonly device: string;

  /** @internal */
  constructor(driver: Driver, tensor: Tensor | undefined, device: string) {
    super(driver, tensor);
    this.device = device;
  }
}

/** The result of queued work. Any call takes it as a tensor, and waits for it. */
export class Pending extends Resource {
  readonly dtype: DType;
  /** Empty for host memory. */
  readonly device: string;

  /** @internal */
  constructor(driver: Driver, tensor: Tensor | undefined, device: string) {
    super(driver, tensor?.handle);
    this.dtype = dtypeName(tensor?.dtype ?? 0);
    this.device = device;
  }

  /** Waits for the elements. Rejects with the failure of the work. */
  async download(options?: CallOptions): Promise<NdArray> {
    const operation = this.driver.begin(options);
    await untilDone(() => operation.call(describeTensor, { tensor: this }));
    return new NdArray(await operation.transfer.read(this.handle));
  }
}

/** A device's default context. Each call resolves when its work is done. */
export class DeviceContext {
  readonly device: string;
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver, device: string) {
    this.#driver = driver;
    this.device = device;
  }

  /** Copies an array, or a resident tensor from anywhere, to this device. */
  upload(value: TensorLike, options?: CallOptions): Promise<DeviceTensor> {
    return this.copy(value, this.device, options);
  }

  /** Copies a tensor to another device, without leaving the worker. */
  async copy(tensor: TensorLike, to: string, options?: CallOptions): Promise<DeviceTensor> {
    const placed = await this.#driver.call(placeTensor, { tensor, device: to }, options);
    return new DeviceTensor(this.#driver, placed.tensor, placed.device);
  }

  async download(tensor: TensorLike, options?: CallOptions): Promise<NdArray> {
    const operation = this.#driver.begin(options);
    return operation.fetchOne(
      (await operation.call(TensorService.method.readTensor, { tensor })).tensor,
    );
  }

  /** Calls an op of `tf.raw_ops`, as in `op("MatMul", [a, b], { transpose_b: true })`. */
  async op(
    name: string,
    inputs: OpInputs,
    attributes?: OpAttributes,
    options?: CallOptions,
  ): Promise<OpResults<DeviceTensor>> {
    const request = { name, inputs: opInputs(inputs), attributes, device: this.device };
    const { outputs, device } = await this.#driver.call(callOp, request, options);
    return outputs.map(
      (each) => new DeviceTensor(this.#driver, each, device),
    ) as OpResults<DeviceTensor>;
  }
}

/** A point in a stream, which completes when all the work before it has. */
export class StreamEvent extends Resource {
  /** Whether it is `done`, and any `failure`, without waiting. */
  async query(options?: CallOptions): Promise<EventStatus> {
    return (await this.driver.call(method.queryEvent, { event: this }, options))
      .status as EventStatus;
  }

  /** Rejects with the failure of the work before it. After a timeout, that work goes on. */
  async wait(options?: CallOptions): Promise<void> {
    const operation = this.driver.begin(options);
    await untilDone(() => operation.call(method.waitEvent, { event: this }));
  }

  /** The time from another event to this one. Both must have completed. */
  async secondsSince(start: StreamEvent, options?: CallOptions): Promise<number> {
    const { elapsed = 0 } = await this.driver.call(
      method.measureEvents,
      { start, end: this },
      options,
    );
    return elapsed / 1000;
  }
}

/** A queue of work on one device. Each call resolves once its work is queued, to run in order. */
export class Stream extends Resource {
  readonly device: string;
  readonly capacity: number;

  /** @internal */
  constructor(driver: Driver, created: Reply<typeof method.createStream>) {
    super(driver, created.stream);
    this.device = created.device;
    this.capacity = created.capacity;
  }

  /** Queues a copy of an array, or of a resident tensor from anywhere, to this device. */
  upload(value: TensorLike, options?: CallOptions): Promise<Pending> {
    return this.#place({ tensor: value }, options);
  }

  /** Queues a copy to another device. */
  copy(tensor: TensorLike, to: string, options?: CallOptions): Promise<Pending> {
    return this.#place({ tensor, device: to }, options);
  }

  /** Queues a copy to the worker's host memory. */
  download(tensor: TensorLike, options?: CallOptions): Promise<Pending> {
    return this.#place({ tensor, toHost: true }, options);
  }

  /** Queues an op, given as to `DeviceContext.op`. */
  async op(
    name: string,
    inputs: OpInputs,
    attributes?: OpAttributes,
    options?: CallOptions,
  ): Promise<OpResults<Pending>> {
    const request = { name, inputs: opInputs(inputs), attributes, stream: this };
    const { outputs, device } = await this.driver.call(callOp, request, options);
    return outputs.map((each) => new Pending(this.driver, each, device)) as OpResults<Pending>;
  }

  /** Queues a call of a model that is on this device. */
  async run(
    model: TensorFlowModel,
    inputs?: Inputs,
    options?: SignatureOptions,
  ): Promise<Record<string, Pending>> {
    const request = { model, inputs: toInputs(inputs), stream: this };
    const { outputs } = await this.driver.call(TensorFlowService.method.runModel, request, options);
    return Object.fromEntries(
      outputs.map((each) => [each.name, new Pending(this.driver, each, this.device)]),
    );
  }

  async record(label?: string, options?: CallOptions): Promise<StreamEvent> {
    const { event } = await this.driver.call(method.recordEvent, { stream: this, label }, options);
    return new StreamEvent(this.driver, event);
  }

  /** Holds back later work until an event of any stream completes. */
  async waitFor(event: StreamEvent, options?: CallOptions): Promise<void> {
    await this.driver.call(method.enqueueWait, { stream: this, event }, options);
  }

  /** Records an event, and waits for it. */
  async synchronize(options?: CallOptions): Promise<void> {
    const operation = this.driver.begin(options);
    const { event } = await operation.call(method.recordEvent, { stream: this });
    await untilDone(() => operation.call(method.waitEvent, { event })).finally(() =>
      this.driver.session.release([idOf(event)]),
    );
  }

  /** How much work is `unfinished`, and any `failure`. */
  query(options?: CallOptions): Promise<Plain<QueryStreamResponse>> {
    return this.driver.call(method.queryStream, { stream: this }, options);
  }

  /** After a failure, lets the work that is queued from now on run. */
  async reset(options?: CallOptions): Promise<void> {
    await this.driver.call(method.resetStream, { stream: this }, options);
  }

  async #place(fields: object, options?: CallOptions): Promise<Pending> {
    const placed = await this.driver.call(placeTensor, { ...fields, stream: this }, options);
    return new Pending(this.driver, placed.tensor, placed.device);
  }
}

export async function* watchEvents({ driver, context }: Operation, after: number, follow: boolean) {
  const { session } = driver;
  const read = async () => {
    const responses = [];
    const request = { after: BigInt(after) };
    for await (const each of session.stream(method.watchEvents, [request], context)) {
      responses.push(toPlain(method.watchEvents.output, each));
    }
    return responses;
  };
  for (let since = Date.now(); ; await pause(since)) {
    const responses = await session.connection.retrying(context, read);
    for (const { events, position } of responses) {
      yield* events;
      if (position !== after) [after, since] = [position, Date.now()];
    }
    if (!follow && !responses.at(-1)?.pending) return;
  }
}

/** Waits in short calls, which leaves the lease free for other work. */
async function untilDone(ask: () => Promise<{ done: boolean }>): Promise<void> {
  for (const since = Date.now(); !(await ask()).done; ) await pause(since);
}

/** A tenth of the wait so far, so that a wait ends at most a tenth late. */
function pause(since: number): Promise<void> {
  return sleep(Math.min((Date.now() - since) / 10, LONGEST_PAUSE_MS));
}

function opInputs(inputs: OpInputs): Tensor[] {
  return isRecord(inputs) ? toInputs(inputs) : inputs.map((each) => toTensor(each));
}
