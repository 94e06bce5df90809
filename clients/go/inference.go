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

// dtypeNamed is the reverse.
var dtypeNamed = func() map[string]pb.DataType {
	named := map[string]pb.DataType{}
	for number := range pb.DataType_name {
		named[datatypeOf(pb.DataType(number))] = pb.DataType(number)
	}
	delete(named, "")
	return named
}()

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

// Infer is Published.Run for tensor messages, and returns the outputs in order. An empty version
// means the live one.
func (w *Worker) Infer(
	ctx context.Context, model, version string, inputs ...*pb.Tensor,
) ([]*pb.Tensor, error) {
	return w.infer(ctx, &inferencev1.ModelInferRequest{ModelName: model, ModelVersion: version}, inputs)
}

func (w *Worker) infer(
	ctx context.Context, request *inferencev1.ModelInferRequest, inputs []*pb.Tensor,
) ([]*pb.Tensor, error) {
	for _, input := range inputs {
		if input.GetHandle() != nil {
			return nil, invalid("a published model takes tensors by value; fetch this one first")
		}
		datatype := datatypeOf(input.GetDtype())
		if datatype == "" {
			return nil, invalid("the inference protocol has no datatype for %v", input.GetDtype())
		}
		described := &inferencev1.InferTensor{Name: input.Name, Datatype: datatype, Shape: input.Shape}
		if input.Convert {
			described.Parameters = map[string]*inferencev1.InferParameter{"convert": flag(true)}
		}
		request.Inputs = append(request.Inputs, described)
		request.RawInputContents = append(request.RawInputContents, input.Data)
	}
	reply, err := inferencev1.NewGRPCInferenceServiceClient(w).ModelInfer(ctx, request)
	if err != nil {
		return nil, err
	}
	outputs := make([]*pb.Tensor, len(reply.Outputs))
	for i, output := range reply.Outputs {
		outputs[i] = &pb.Tensor{
			Name:  output.Name,
			Dtype: dtypeNamed[output.Datatype],
			Shape: output.Shape,
			Data:  reply.RawOutputContents[i],
		}
	}
	return outputs, nil
}

func (o InferOptions) addTo(request *inferencev1.ModelInferRequest) {
	for _, name := range o.Outputs {
		request.Outputs = append(request.Outputs, &inferencev1.RequestedOutput{Name: name})
	}
	if o.SequenceID != "" || o.SequenceStart || o.SequenceEnd {
		id := &inferencev1.InferParameter_StringParam{StringParam: o.SequenceID}
		request.Parameters = map[string]*inferencev1.InferParameter{
			"sequence_id":    {ParameterChoice: id},
			"sequence_start": flag(o.SequenceStart),
			"sequence_end":   flag(o.SequenceEnd),
		}
	}
}

func flag(value bool) *inferencev1.InferParameter {
	choice := &inferencev1.InferParameter_BoolParam{BoolParam: value}
	return &inferencev1.InferParameter{ParameterChoice: choice}
}

func specOf(described *inferencev1.TensorMetadata) ArraySpec {
	dtype := decodeEnum[DataType](dtypeNamed[described.Datatype])
	return ArraySpec{Name: described.Name, DType: dtype, Shape: described.Shape}
}
