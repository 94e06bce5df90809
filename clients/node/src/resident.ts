import { type DType, dtypeName, NdArray, type TensorLike, toTensor } from "./arrays.js";
import type { Driver } from "./driver.js";
import {
  type CompareTensorsResponse,
  type Tensor,
  TensorService,
} from "./gen/outboard/v1/tensor_pb.js";
import type { Init, Plain } from "./plain.js";
import { Resource } from "./resource.js";
import type { CallOptions } from "./transport/connection.js";

const { compareTensors, copyTensor, fillTensor, viewTensor } = TensorService.method;

export interface ViewOptions extends CallOptions {
  /** The first element, in row-major order. */
  position?: number;
  /** One past the last. */
  limit?: number;
  /** One dimension may be -1. Defaults to flat. */
  shape?: Init<bigint[]>;
}

/** A tensor in the worker. Any call on its lease takes it in place of an array. */
export class ResidentTensor extends Resource {
  readonly dtype: DType;
  readonly shape: number[];

  /** @internal */
  constructor(driver: Driver, tensor: Tensor | undefined) {
    super(driver, tensor?.handle);
    this.dtype = dtypeName(tensor?.dtype ?? 0);
    this.shape = tensor?.shape.map(Number) ?? [];
  }

  async download(options?: CallOptions): Promise<NdArray> {
    return new NdArray(await this.read(options));
  }

  /** A range of the elements, which shares their memory. */
  async view(options?: ViewOptions): Promise<ResidentTensor> {
    const reply = await this.driver.call(viewTensor, { tensor: this }, options);
    return new ResidentTensor(this.driver, reply.tensor);
  }

  /** Sets every element to a value, which must fit the type. */
  async fill(value: number | bigint | boolean | string, options?: CallOptions): Promise<void> {
    const element = { ...toTensor(value), convert: true };
    await this.driver.call(fillTensor, { tensor: this, value: element }, options);
  }

  async zero(options?: CallOptions): Promise<void> {
    await this.driver.call(fillTensor, { tensor: this }, options);
  }

  /** Overwrites it with as many elements, in any shape. */
  async copyFrom(source: TensorLike, options?: CallOptions): Promise<void> {
    await this.driver.call(copyTensor, { destination: this, source }, options);
  }

  /** Bit for bit. */
  compare(other: TensorLike, options?: CallOptions): Promise<Plain<CompareTensorsResponse>> {
    return this.driver.call(compareTensors, { left: this, right: other }, options);
  }
}

export function residentByName(driver: Driver, tensors: Tensor[]): Record<string, ResidentTensor> {
  return Object.fromEntries(tensors.map((each) => [each.name, new ResidentTensor(driver, each)]));
}
