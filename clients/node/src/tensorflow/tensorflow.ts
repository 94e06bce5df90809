import type { Driver } from "../driver.js";
import { type FileSource, sourceName, withExternalData } from "../files.js";
import {
  type ConfigureDevicesRequest,
  DeviceContextService,
} from "../gen/outboard/tensorflow/v1/devices_pb.js";
import { StreamService } from "../gen/outboard/tensorflow/v1/streams_pb.js";
import {
  type LoadModelRequest,
  TensorFlowService,
} from "../gen/outboard/tensorflow/v1/tensorflow_pb.js";
import type { Device } from "../lease.js";
import type { Init } from "../plain.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { type VerifyOptions, verifying } from "../verification.js";
import { type InputShapes, shapeSpecs, TensorFlowModel } from "./model.js";
import { DeviceContext, type EventStatus, Stream, watchEvents } from "./streams.js";

export interface TensorFlowLoadOptions
  extends TransferOptions,
    VerifyOptions,
    Omit<Init<LoadModelRequest>, "file" | "verify" | "inputShapes"> {
  /** Only for ONNX. */
  inputShapes?: InputShapes;
}

export interface WatchOptions extends CallOptions {
  /** The `position` of the last event that you have seen. */
  after?: number;
  /** Go on when no event is pending, for those that are recorded later. */
  follow?: boolean;
}

/** The TensorFlow worker, as one lease sees it. */
export class TensorFlow {
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver) {
    this.#driver = driver;
  }

  /** Sets up this lease's devices, before anything uses one, and returns them. */
  async configure(options: Init<ConfigureDevicesRequest> & CallOptions): Promise<Device[]> {
    return (await this.#driver.call(DeviceContextService.method.configureDevices, {}, options))
      .devices;
  }

  /** Loads a SavedModel's folder or archive, a frozen GraphDef, a Keras file or ONNX. */
  async load(
    source: FileSource,
    { inputShapes, ...options }: TensorFlowLoadOptions = {},
  ): Promise<TensorFlowModel> {
    const request = { file: withExternalData(source), inputShapes: shapeSpecs(inputShapes) };
    const loaded = await this.#driver.call(
      TensorFlowService.method.loadModel,
      request,
      verifying(options),
    );
    return new TensorFlowModel(this.#driver, loaded, sourceName(source));
  }

  /** A device's default context, for copies and ops. Makes no call. */
  context(device = "CPU:0"): DeviceContext {
    return new DeviceContext(this.#driver, device);
  }

  /** Makes a stream. `capacity` bounds its unfinished work. */
  async stream(device?: string, options?: CallOptions & { capacity?: number }): Promise<Stream> {
    const created = await this.#driver.call(StreamService.method.createStream, { device }, options);
    return new Stream(this.#driver, created);
  }

  /** The statuses of the lease's events as they complete, until none is pending. */
  watch({
    after = 0,
    follow = false,
    ...options
  }: WatchOptions = {}): AsyncGenerator<EventStatus, void> {
    return watchEvents(this.#driver.begin(options), after, follow);
  }
}
