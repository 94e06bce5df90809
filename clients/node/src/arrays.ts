/** Whatever a user calls an array, to and from the tensors that the wire carries. */

import { isMessage } from "@bufbuild/protobuf";
import { invalid } from "./errors.js";
import { DataType, type Tensor, TensorSchema } from "./gen/outboard/v1/tensor_pb.js";
import { Resource } from "./resource.js";
import { ARRAYS, type Element, elements, strings, type TypedArray, tensor } from "./tensor.js";
import { snapshot } from "./transport/snapshot.js";

/** Such as "float32" or "string". */
export type DType = Lowercase<keyof typeof DataType>;
export type Nested<T> = T | readonly Nested<T>[];

/**
 * Plain values, nested to any depth, take the type that the model expects. A typed array is a
 * vector of its own type, to which `tensor(values, shape)` gives a shape.
 */
export type TensorLike = Nested<Element | TypedArray> | Tensor | NdArray | Resource;

/** A model's one input, or its inputs by name. */
export type Inputs = TensorLike | Readonly<Record<string, TensorLike>>;

/** A tensor that a worker has returned. Any call takes it as an input. */
export class NdArray {
  readonly dtype: DType;
  readonly shape: number[];
  /** As it came, with its bytes in `data`. */
  readonly tensor: Tensor;
  #data?: TypedArray;

  /** @internal */
  constructor(tensor: Tensor) {
    this.dtype = dtypeName(tensor.dtype);
    this.shape = tensor.shape.map(Number);
    this.tensor = tensor;
  }

  /** The numbers in row-major order. Half-precision floats are widened, and a bool is a byte. */
  get data(): TypedArray {
    this.#data ??= numbersOf(this.tensor);
    return this.#data;
  }

  /** Nested plain arrays, of the type that you name. An integer past 2^53 stays a bigint. */
  toArray<T = Nested<number>>(): T {
    const nest = (flat: unknown[], shape: number[]): unknown => {
      const [rows, ...rest] = shape;
      if (rows === undefined) return flat[0];
      if (rest.length === 0) return flat;
      const size = flat.length / rows;
      return Array.from({ length: rows }, (_, i) =>
        nest(flat.slice(i * size, (i + 1) * size), rest),
      );
    };
    return nest(this.#flat(), this.shape) as T;
  }

  toJSON(): unknown {
    return this.toArray();
  }

  #flat(): unknown[] {
    if (this.dtype === "string") return strings(this.tensor);
    const exact = (n: number | bigint) => (Number.isSafeInteger(Number(n)) ? Number(n) : n);
    return Array.from<number | bigint, unknown>(this.data, this.dtype === "bool" ? Boolean : exact);
  }
}

export function dtypeName(dtype: DataType): DType {
  return DataType[dtype].toLowerCase() as DType;
}

/** A copy, since a call outlasts its caller's turn. */
export function toTensor(value: TensorLike, name = ""): Tensor {
  if (value instanceof Resource) return { ...value.tensor, name };
  if (value instanceof NdArray) return { ...snapshot(value.tensor), name };
  if (isMessage(value, TensorSchema)) return { ...snapshot(value), name: name || value.name };
  if (ArrayBuffer.isView(value)) return { ...snapshot(tensor(value)), name };
  const shape = [];
  let level: readonly unknown[] = [value];
  while (isRow(level[0])) {
    const { length } = level[0];
    const next = [];
    for (const row of level) {
      if (!isRow(row) || row.length !== length) {
        throw invalid(`the array is ragged: not every row at depth ${shape.length} has ${length}`);
      }
      for (let i = 0; i < length; i++) next.push(row[i]);
    }
    shape.push(length);
    level = next;
  }
  return { ...tensor(level as Element[], shape), name, convert: true };
}

export function toInputs(inputs: Inputs = {}): Tensor[] {
  if (!isRecord(inputs)) return [toTensor(inputs)];
  return Object.entries(inputs).map(([name, value]) => toTensor(value, name));
}

export function isRecord(value: unknown): value is Readonly<Record<string, TensorLike>> {
  if (typeof value !== "object" || value === null || isMessage(value)) return false;
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

function isRow(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && !(value instanceof Uint8Array));
}

function numbersOf(tensor: Tensor): TypedArray {
  const as = (dtype: DataType) => ({ ...tensor, dtype });
  if (tensor.shapeOnly) throw invalid("the result of a dry run has a shape, and no elements");
  switch (tensor.dtype) {
    case DataType.BOOL:
      return elements(as(DataType.UINT8), Uint8Array);
    case DataType.FLOAT16:
      return Float32Array.from(elements(as(DataType.UINT16), Uint16Array), widenHalf);
    case DataType.BFLOAT16: {
      const bits = elements(as(DataType.UINT16), Uint16Array);
      return new Float32Array(Uint32Array.from(bits, (each) => each << 16).buffer);
    }
  }
  const type = ARRAYS.find(([, dtype]) => dtype === tensor.dtype)?.[0];
  if (type) return elements(tensor, type);
  const advice = tensor.dtype === DataType.STRING ? "call toArray()" : "read tensor.data";
  throw invalid(`no typed array holds ${dtypeName(tensor.dtype)}; ${advice}`);
}

function widenHalf(bits: number): number {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}
