import { create } from "@bufbuild/protobuf";
import { invalid } from "./errors.js";
import { DataType, type Tensor, TensorSchema } from "./gen/outboard/v1/tensor_pb.js";

// A typed array has the host's byte order, and a tensor is little-endian, as Node's usual hosts are.
export const ARRAYS = [
  [Float32Array, DataType.FLOAT32],
  [Float64Array, DataType.FLOAT64],
  [Int8Array, DataType.INT8],
  [Int16Array, DataType.INT16],
  [Int32Array, DataType.INT32],
  [BigInt64Array, DataType.INT64],
  [Uint8Array, DataType.UINT8],
  [Uint8ClampedArray, DataType.UINT8],
  [Uint16Array, DataType.UINT16],
  [Uint32Array, DataType.UINT32],
  [BigUint64Array, DataType.UINT64],
] as const;

type ArrayType = (typeof ARRAYS)[number][0];
export type TypedArray = ArrayType["prototype"];
/** A Uint8Array among the elements is a string of bytes, such as a JPEG. */
export type Element = number | bigint | boolean | string | Uint8Array;
type Values = TypedArray | readonly Element[];

/**
 * A tensor by value, from elements in row-major order. With no shape it is a vector, and the worker
 * refuses a shape that does not fit them. It shares a typed array's memory, which a call reads as
 * it begins. Plain numbers take the type that the operation expects. For another type, such as
 * bfloat16, set `dtype` on the result.
 */
export function tensor(
  values: Values,
  shape: readonly (number | bigint)[] = [values.length],
): Tensor {
  const made = create(TensorSchema, { shape: shape.map(BigInt) });
  if (ArrayBuffer.isView(values)) {
    const dtype = ARRAYS.find(([type]) => values instanceof type)?.[1];
    if (!dtype) throw invalid(`a ${values.constructor.name} cannot be a tensor`);
    return {
      ...made,
      dtype,
      data: new Uint8Array(values.buffer, values.byteOffset, values.byteLength),
    };
  }
  const plain: readonly unknown[] = values;
  if (plain.every((value) => typeof value === "number")) {
    return { ...tensor(Float64Array.from(plain), shape), convert: true };
  }
  if (plain.every((value) => typeof value === "bigint")) {
    const whole = (plain.some((value) => value < 0) ? BigInt64Array : BigUint64Array).from(plain);
    const lost = plain.find((value, i) => value !== whole[i]);
    if (lost !== undefined) throw invalid(`${lost} does not fit in 64 bits`);
    const signed = plain.every((value) => value < 2n ** 63n);
    return { ...tensor(signed ? new BigInt64Array(whole.buffer) : whole, shape), convert: true };
  }
  if (plain.every((value) => typeof value === "boolean")) {
    return { ...made, dtype: DataType.BOOL, data: Uint8Array.from(plain, Number) };
  }
  if (plain.every((value) => typeof value === "string" || value instanceof Uint8Array)) {
    return { ...made, dtype: DataType.STRING, data: Buffer.concat(plain.flatMap(withLength)) };
  }
  throw invalid("a tensor's elements are all numbers, all bigints, all booleans or all strings");
}

/** The tensor under a name, which picks a model's input. */
export function named(name: string, tensor: Tensor): Tensor {
  return { ...tensor, name };
}

/** A copy of the elements of a tensor by value, which must be of this array's type. */
export function elements<T extends ArrayType>(tensor: Tensor | undefined, type: T): T["prototype"] {
  const data = dataOf(tensor, ARRAYS.find(([each]) => each === type)?.[1] ?? DataType.UNSPECIFIED);
  if (data.length % type.BYTES_PER_ELEMENT) throw cutShort();
  return new type(new Uint8Array(data).buffer); // A message's bytes are not aligned.
}

/** The elements of a tensor of BOOL. */
export function booleans(tensor: Tensor | undefined): boolean[] {
  return Array.from(dataOf(tensor, DataType.BOOL), Boolean);
}

/** The elements of a tensor of STRING, read as UTF-8. */
export function strings(tensor: Tensor | undefined): string[] {
  const { buffer, byteOffset, length } = dataOf(tensor, DataType.STRING);
  const data = Buffer.from(buffer, byteOffset, length);
  const values = [];
  for (let start = 0; start < length; ) {
    const end = start + 4 > length ? Infinity : start + 4 + data.readUInt32LE(start);
    if (end > length) throw cutShort();
    values.push(data.toString("utf8", start + 4, end));
    start = end;
  }
  return values;
}

function dataOf(tensor: Tensor | undefined, dtype: DataType): Uint8Array {
  if (!tensor) throw invalid("there is no tensor to read");
  if (tensor.handle) throw invalid("the tensor is in the worker; fetch it first");
  if (tensor.dtype !== dtype) {
    throw invalid(`the tensor is ${DataType[tensor.dtype]}, not ${DataType[dtype]}`);
  }
  return tensor.data;
}

function withLength(element: string | Uint8Array): Uint8Array[] {
  const bytes = typeof element === "string" ? Buffer.from(element) : element;
  return [new Uint8Array(Uint32Array.of(bytes.length).buffer), bytes];
}

function cutShort(): Error {
  return invalid("the tensor's data ends in the middle of an element");
}
