import { create } from "@bufbuild/protobuf";
import { invalid } from "./errors.js";
import type { ModelInferResponse } from "./gen/outboard/inference/v1/inference_pb.js";
import { DataType, type Tensor, TensorSchema } from "./gen/outboard/v1/tensor_pb.js";

/** The types that the Open Inference Protocol has, by its names for them. */
const DTYPES: Record<string, DataType> = {
  BOOL: DataType.BOOL,
  INT8: DataType.INT8,
  INT16: DataType.INT16,
  INT32: DataType.INT32,
  INT64: DataType.INT64,
  UINT8: DataType.UINT8,
  UINT16: DataType.UINT16,
  UINT32: DataType.UINT32,
  UINT64: DataType.UINT64,
  FP16: DataType.FLOAT16,
  BF16: DataType.BFLOAT16,
  FP32: DataType.FLOAT32,
  FP64: DataType.FLOAT64,
  BYTES: DataType.STRING,
};

export function describeInput({ name, dtype, shape, handle }: Tensor) {
  if (handle) throw invalid("a published model takes tensors by value; fetch this one first");
  const datatype = Object.keys(DTYPES).find((key) => DTYPES[key] === dtype);
  if (!datatype) throw invalid(`the inference protocol has no datatype for ${DataType[dtype]}`);
  return { name, datatype, shape };
}

export function readOutputs({ outputs, rawOutputContents }: ModelInferResponse): Tensor[] {
  return outputs.map(({ name, datatype, shape }, i) =>
    create(TensorSchema, { name, dtype: DTYPES[datatype], shape, data: rawOutputContents[i] }),
  );
}
