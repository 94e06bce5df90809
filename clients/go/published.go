package outboard

import (
	"context"
	"crypto/rand"
	"encoding/hex"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	inferencev1 "outboard/pb/inference/v1"
	pb "outboard/pb/v1"
)

// datatypeOf returns the Open Inference Protocol's name for a type, or "" if it has none.
func datatypeOf(dtype pb.DataType) string {
	value := dtype.Descriptor().Values().ByNumber(dtype.Number())
	if value == nil {
		return ""
	}
	return proto.GetExtension(value.Options(), pb.E_InferenceDatatype).(string)
}

// hasSequenceID reports whether a request is a step of a model with state.
func hasSequenceID(request any) bool {
	infer, _ := request.(*inferencev1.ModelInferRequest)
	return infer.GetParameters()["sequence_id"] != nil
}

// withRequestID fills an empty request_id, in a copy, so that the store applies a change once.
func withRequestID(request any) (any, error) {
	change, ok := request.(interface {
		proto.Message
		GetRequestId() string
	})
	if !ok || change.GetRequestId() != "" {
		return request, nil
	}
	id := make([]byte, 16)
	_, err := rand.Read(id)
	filled := proto.Clone(change).ProtoReflect()
	field := filled.Descriptor().Fields().ByName("request_id")
	filled.Set(field, protoreflect.ValueOfString(hex.EncodeToString(id)))
	return filled.Interface(), err
}

// Infer runs a published model on tensors by value, and returns its outputs in order. It needs no
// lease. An empty version means the newest.
func (w *Worker) Infer(
	ctx context.Context, model, version string, inputs ...*pb.Tensor,
) ([]*pb.Tensor, error) {
	request := &inferencev1.ModelInferRequest{ModelName: model, ModelVersion: version}
	for _, input := range inputs {
		if input.GetHandle() != nil {
			return nil, invalid("a published model takes tensors by value; fetch this one first")
		}
		datatype := datatypeOf(input.GetDtype())
		if datatype == "" {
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
		for number := range pb.DataType_name {
			if dtype := pb.DataType(number); datatypeOf(dtype) == output.Datatype {
				outputs[i].Dtype = dtype
			}
		}
	}
	return outputs, nil
}
