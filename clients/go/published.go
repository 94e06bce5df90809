package outboard

import (
	"context"

	inferencev1 "outboard/pb/inference/v1"
	pb "outboard/pb/v1"
)

// datatypes are the Open Inference Protocol's names for the types that it has.
var datatypes = map[pb.DataType]string{
	pb.DataType_DATA_TYPE_BOOL:     "BOOL",
	pb.DataType_DATA_TYPE_INT8:     "INT8",
	pb.DataType_DATA_TYPE_INT16:    "INT16",
	pb.DataType_DATA_TYPE_INT32:    "INT32",
	pb.DataType_DATA_TYPE_INT64:    "INT64",
	pb.DataType_DATA_TYPE_UINT8:    "UINT8",
	pb.DataType_DATA_TYPE_UINT16:   "UINT16",
	pb.DataType_DATA_TYPE_UINT32:   "UINT32",
	pb.DataType_DATA_TYPE_UINT64:   "UINT64",
	pb.DataType_DATA_TYPE_FLOAT16:  "FP16",
	pb.DataType_DATA_TYPE_BFLOAT16: "BF16",
	pb.DataType_DATA_TYPE_FLOAT32:  "FP32",
	pb.DataType_DATA_TYPE_FLOAT64:  "FP64",
	pb.DataType_DATA_TYPE_STRING:   "BYTES",
}

// Infer runs a published model on tensors by value, and returns its outputs in order. It needs no
// lease. An empty version means the newest that is ready.
func (w *Worker) Infer(
	ctx context.Context, model, version string, inputs ...*pb.Tensor,
) ([]*pb.Tensor, error) {
	request := &inferencev1.ModelInferRequest{ModelName: model, ModelVersion: version}
	for _, input := range inputs {
		if input.GetHandle() != nil {
			return nil, invalid("a published model takes tensors by value; fetch this one first")
		}
		datatype, ok := datatypes[input.GetDtype()]
		if !ok {
			return nil, invalid("the inference protocol has no datatype for %v", input.GetDtype())
		}
		request.Inputs = append(request.Inputs,
			&inferencev1.InferTensor{Name: input.Name, Datatype: datatype, Shape: input.Shape})
		request.RawInputContents = append(request.RawInputContents, input.Data)
	}
	reply, err := inferencev1.NewGRPCInferenceServiceClient(w).ModelInfer(ctx, request)
	if err != nil {
		return nil, err
	}
	outputs := make([]*pb.Tensor, len(reply.Outputs))
	for i, output := range reply.Outputs {
		outputs[i] = &pb.Tensor{Name: output.Name, Shape: output.Shape, Data: reply.RawOutputContents[i]}
		for dtype, name := range datatypes {
			if name == output.Datatype {
				outputs[i].Dtype = dtype
			}
		}
	}
	return outputs, nil
}
