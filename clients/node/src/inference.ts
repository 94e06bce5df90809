import { create, getOption } from "@bufbuild/protobuf";
import { invalid } from "./errors.js";
import {
  InferTensorSchema,
  type ModelInferRequest,
  type ModelInferResponse,
} from "./gen/outboard/inference/v1/inference_pb.js";
import { inference_datatype } from "./gen/outboard/v1/options_pb.js";
import {
  DataType,
  DataTypeSchema,
  type Tensor,
  TensorSchema,
} from "./gen/outboard/v1/tensor_pb.js";

/** The types that the Open Inference Protocol has, by its names for them. */
export const DTYPES: Record<string, DataType> = Object.fromEntries(
  DataTypeSchema.values.map((value) => [getOption(value, inference_datatype), value.number]),
);

/** The fields of a ModelInferRequest that carry these inputs. */
export function writeInputs(inputs: Tensor[]) {
  return { inputs: inputs.map(describeInput), rawInputContents: inputs.map(({ data }) => data) };
}

function describeInput({ name, dtype, shape, handle, convert }: Tensor) {
  if (handle) throw invalid("a published model takes tensors by value; fetch this one first");
  const datatype = Object.keys(DTYPES).find((key) => DTYPES[key] === dtype);
  if (!datatype) throw invalid(`the inference protocol has no datatype for ${DataType[dtype]}`);
  const yes = { parameterChoice: { case: "boolParam", value: true } } as const;
  return create(InferTensorSchema, {
    name,
    datatype,
    shape,
    parameters: convert ? { convert: yes } : {},
  });
}

/** Whether a request is a step of a model with state. */
export function hasSequenceId(request: unknown): boolean {
  return (request as Partial<ModelInferRequest>)?.parameters?.sequence_id !== undefined;
}

export function readOutputs({ outputs, rawOutputContents }: ModelInferResponse): Tensor[] {
  return outputs.map(({ name, datatype, shape }, i) =>
    create(TensorSchema, { name, dtype: DTYPES[datatype], shape, data: rawOutputContents[i] }),
  );
}
