package outboard

import (
	"context"

	pytorchv1 "outboard/pb/pytorch/v1"
	pb "outboard/pb/v1"
)

// PyTorch is the PyTorch worker, as one lease sees it.
type PyTorch struct{ lease *Lease }

// PyTorch returns what a lease of the PyTorch worker can do.
func (l *Lease) PyTorch() PyTorch { return PyTorch{l} }

// Layer is one module of a sequential model, such as Linear{OutFeatures: 8}.
type Layer interface{ layerKind() string }

// TorchModel is a model in the PyTorch worker. By default it trains in train mode, and infers in
// eval mode.
type TorchModel struct {
	Model
	// Info has its parameters, device, formats and labels, as they were when it was loaded.
	Info TorchModelInfo
}

// Load loads a bundle, a torch.export file, TorchScript, ONNX, a Hugging Face model's folder, or
// from the hub, "hf:NAME" or "hf:NAME@REVISION".
func (p PyTorch) Load(
	ctx context.Context, source string, options TorchLoadOptions,
) (_ *TorchModel, err error) {
	request := &pytorchv1.LoadModelRequest{}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	files := outgoing{lease: p.lease}
	defer files.close()
	if request.File, err = files.model(ctx, source); err != nil {
		return nil, err
	}
	reply, err := pytorchv1.NewPyTorchServiceClient(p.lease).LoadModel(ctx, request)
	if err != nil {
		return nil, err
	}
	p.lease.worker.warn(source, reply.Verification.GetWarnings())
	model := p.model(ctx, reply.Info)
	model.source = sourceName(source)
	return model, nil
}

// Build makes a sequential model. The shape is one example's.
func (p PyTorch) Build(
	ctx context.Context, inputShape []int64, layers []Layer, options BuildOptions,
) (*TorchModel, error) {
	request := &pytorchv1.BuildModelRequest{InputShape: inputShape}
	given := struct {
		Layers  []Layer      `pb:"layers"`
		Options BuildOptions `pb:"options"`
	}{layers, options}
	if err := encode(given, request); err != nil {
		return nil, err
	}
	reply, err := pytorchv1.NewPyTorchServiceClient(p.lease).BuildModel(ctx, request)
	if err != nil {
		return nil, err
	}
	return p.model(ctx, reply.Info), nil
}

// Seed is torch.manual_seed for this lease, which otherwise starts from a random seed.
func (p PyTorch) Seed(ctx context.Context, seed int64) error {
	request := &pytorchv1.SeedRequest{Seed: uint64(seed)}
	_, err := pytorchv1.NewPyTorchServiceClient(p.lease).Seed(ctx, request)
	return err
}

func (p PyTorch) model(ctx context.Context, described *pytorchv1.ModelInfo) *TorchModel {
	m := &TorchModel{Info: decode[TorchModelInfo](described)}
	m.Model = Model{p.lease.Own(ctx, described.Model), m.Info.Inputs, m.Info.Outputs, m.run, ""}
	return m
}

// Run is Model.Run, except that a table's columns may hold nil for a missing value.
func (m *TorchModel) Run(ctx context.Context, inputs any) (Outputs, error) {
	if isTableTask(m.Info.Task) {
		inputs, _ = filled(inputs)
	}
	return m.Model.Run(ctx, inputs)
}

// Evaluate returns the loss over some examples, and the accuracy if the targets are classes. The
// target is nil for a model that computes its own loss.
func (m *TorchModel) Evaluate(
	ctx context.Context, inputs, target any, options EvaluateOptions,
) (Metrics, error) {
	request := &pytorchv1.EvaluateRequest{Model: m.Handle(), Data: &pytorchv1.DataSet{}}
	if err := encode(Examples{inputs, target}, request.Data); err != nil {
		return Metrics{}, err
	}
	if err := encode(options, request); err != nil {
		return Metrics{}, err
	}
	reply, err := pytorchv1.NewTrainingServiceClient(m.lease).Evaluate(ctx, request)
	return decode[Metrics](reply.GetMetrics()), err
}

// SetMode uses ModelModeTrain or ModelModeEval for every call. An empty mode undoes that.
func (m *TorchModel) SetMode(ctx context.Context, mode ModelMode) (err error) {
	request := &pytorchv1.SetModelModeRequest{Model: m.Handle()}
	if request.Mode, err = encodeEnum[pytorchv1.ModelMode](mode); err == nil {
		_, err = m.service().SetModelMode(ctx, request)
	}
	return err
}

// Freeze stops training the parameters that match, as in "encoder.*". It returns the trainable ones.
func (m *TorchModel) Freeze(ctx context.Context, patterns ...string) ([]string, error) {
	request := &pytorchv1.FreezeParametersRequest{Model: m.Handle(), Patterns: patterns}
	reply, err := m.service().FreezeParameters(ctx, request)
	return reply.GetTrainable(), err
}

// Unfreeze is the reverse. An optimizer that was made while they were frozen leaves them alone.
func (m *TorchModel) Unfreeze(ctx context.Context, patterns ...string) ([]string, error) {
	request := &pytorchv1.FreezeParametersRequest{Model: m.Handle(), Patterns: patterns, Unfreeze: true}
	reply, err := m.service().FreezeParameters(ctx, request)
	return reply.GetTrainable(), err
}

// StateDict returns copies of the parameters and buffers.
func (m *TorchModel) StateDict(ctx context.Context) (map[string]*Array, error) {
	reply, err := m.service().GetStateDict(ctx, &pytorchv1.GetStateDictRequest{Model: m.Handle()})
	return m.lease.outputs(ctx, reply.GetTensors(), err)
}

// WeightsOptions says how weights are loaded.
type WeightsOptions struct {
	// Partial allows names to be missing, or unknown to the model. Shapes must still match.
	Partial bool
}

// LoadStateDict overwrites parameters and buffers from a map of arrays: all of them, or none.
func (m *TorchModel) LoadStateDict(
	ctx context.Context, state any, options WeightsOptions,
) (_ WeightsMatch, err error) {
	request := &pytorchv1.ImportWeightsRequest{Model: m.Handle(), Partial: options.Partial}
	if request.Tensors, err = operands(state); err != nil {
		return WeightsMatch{}, err
	}
	reply, err := m.service().ImportWeights(ctx, request)
	return decode[WeightsMatch](reply), err
}

// LoadWeights does the same from a safetensors file or a checkpoint.
func (m *TorchModel) LoadWeights(
	ctx context.Context, path string, options WeightsOptions,
) (_ WeightsMatch, err error) {
	request := &pytorchv1.ImportWeightsRequest{Model: m.Handle(), Partial: options.Partial}
	files := outgoing{lease: m.lease}
	defer files.close()
	if request.File, err = files.file(ctx, path, false); err != nil {
		return WeightsMatch{}, err
	}
	reply, err := m.service().ImportWeights(ctx, request)
	return decode[WeightsMatch](reply), err
}

// Save writes the model as it is now, in the one of Info.Formats that the path's suffix names.
func (m *TorchModel) Save(ctx context.Context, path string) error {
	format, err := torchFormat(path, "this model", m.Info.Formats...)
	if err != nil {
		return err
	}
	request := &pytorchv1.SaveModelRequest{Model: m.Handle(), Format: format}
	reply, err := m.service().SaveModel(ctx, request)
	if err != nil {
		return err
	}
	return m.lease.Save(ctx, reply.File, path)
}

// SaveWeights writes the state dict as a safetensors file.
func (m *TorchModel) SaveWeights(ctx context.Context, path string) error {
	if _, err := torchFormat(path, "weights alone", "safetensors"); err != nil {
		return err
	}
	reply, err := m.service().ExportWeights(ctx, &pytorchv1.ExportWeightsRequest{Model: m.Handle()})
	if err != nil {
		return err
	}
	return m.lease.Save(ctx, reply.File, path)
}

// ToONNX writes its eval mode as ONNX, if onnxruntime agrees with it. TorchScript needs a sample.
func (m *TorchModel) ToONNX(
	ctx context.Context, path string, options VerifyOptions,
) (Verification, error) {
	if _, err := torchFormat(path, "an ONNX model", "onnx"); err != nil {
		return Verification{}, err
	}
	request := &pytorchv1.ExportToOnnxRequest{Model: m.Handle(), Verify: &pb.VerifyOptions{}}
	if err := encode(options, request.Verify); err != nil {
		return Verification{}, err
	}
	reply, err := m.service().ExportToOnnx(ctx, request)
	if err != nil {
		return Verification{}, err
	}
	return m.lease.saveVerified(ctx, reply.File, path, reply.Verification)
}

func (m *TorchModel) run(ctx context.Context, inputs []*pb.Tensor, keep bool) ([]*pb.Tensor, error) {
	request := &pytorchv1.RunModelRequest{Model: m.Handle(), Inputs: inputs, KeepOutputs: keep}
	reply, err := m.service().RunModel(ctx, request)
	return reply.GetOutputs(), err
}

func (m *TorchModel) service() pytorchv1.PyTorchServiceClient {
	return pytorchv1.NewPyTorchServiceClient(m.lease)
}
