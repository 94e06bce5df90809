package outboard

import (
	"context"

	tflitev1 "outboard/pb/tflite/v1"
	pb "outboard/pb/v1"
)

// TFLite is the TFLite worker, as one lease sees it.
type TFLite struct{ lease *Lease }

// TFLite returns what a lease of the TFLite worker can do.
func (l *Lease) TFLite() TFLite { return TFLite{l} }

// Interpreter is what a TFLiteModel and its Pieces both do. State is kept from one run to the next.
type Interpreter struct{ Model }

// TFLiteModel is a model in the TFLite worker. Its inputs and outputs are its main subgraph's.
type TFLiteModel struct {
	Interpreter
	// Info has its subgraphs and signatures.
	Info TFLiteModelInfo
}

// Load loads a .tflite file.
func (t TFLite) Load(
	ctx context.Context, path string, options TFLiteLoadOptions,
) (_ *TFLiteModel, err error) {
	request := &tflitev1.LoadModelRequest{Options: &tflitev1.InterpreterOptions{}}
	if err := encode(options, request.Options); err != nil {
		return nil, err
	}
	files := outgoing{lease: t.lease}
	defer files.close()
	if request.File, err = files.model(ctx, path); err != nil {
		return nil, err
	}
	reply, err := tflitev1.NewTfLiteServiceClient(t.lease).LoadModel(ctx, request)
	if err != nil {
		return nil, err
	}
	m := &TFLiteModel{Info: decode[TFLiteModelInfo](reply)}
	main := m.Info.Subgraphs[0]
	run := m.runner(TFLiteRunOptions{})
	m.Model = Model{t.lease.Own(ctx, reply.Model), main.Inputs, main.Outputs, run, sourceName(path)}
	return m, nil
}

// RunWith is Run for a signature, for inputs of other shapes, or on real values for quantized ones.
func (i *Interpreter) RunWith(
	ctx context.Context, inputs any, options TFLiteRunOptions,
) (Outputs, error) {
	return i.runBy(ctx, i.runner(options), inputs)
}

// Reset puts variables and resources back as they were loaded.
func (i *Interpreter) Reset(ctx context.Context) error {
	_, err := i.service().ResetModel(ctx, &tflitev1.ResetModelRequest{Model: i.Handle()})
	return err
}

// Inspect returns a subgraph's tensors and nodes, and the model's metadata.
func (m *TFLiteModel) Inspect(ctx context.Context, subgraph int) (TFLiteGraph, error) {
	request := &tflitev1.InspectModelRequest{Model: m.Handle(), Subgraph: int32(subgraph)}
	reply, err := m.service().InspectModel(ctx, request)
	return decode[TFLiteGraph](reply), err
}

// ReadTensor returns a constant or a variable, or with KeepIntermediates, any tensor of the last run.
func (m *TFLiteModel) ReadTensor(ctx context.Context, number int) (*Array, error) {
	request := &tflitev1.ReadModelTensorRequest{Model: m.Handle(), Tensor: int32(number)}
	reply, err := m.service().ReadModelTensor(ctx, request)
	outputs, err := m.lease.outputs(ctx, []*pb.Tensor{reply.GetTensor()}, err)
	return outputs.Only(), err
}

func (i *Interpreter) runner(options TFLiteRunOptions) runner {
	return func(ctx context.Context, inputs []*pb.Tensor, keep bool) ([]*pb.Tensor, error) {
		request := &tflitev1.RunModelRequest{Model: i.Handle(), Inputs: inputs, KeepOutputs: keep}
		if err := encode(options, request); err != nil {
			return nil, err
		}
		reply, err := i.service().RunModel(ctx, request)
		return reply.GetOutputs(), err
	}
}

func (i *Interpreter) service() tflitev1.TfLiteServiceClient {
	return tflitev1.NewTfLiteServiceClient(i.lease)
}
