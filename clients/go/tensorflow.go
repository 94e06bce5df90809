package outboard

import (
	"context"

	tensorflowv1 "outboard/pb/tensorflow/v1"
	pb "outboard/pb/v1"
)

// TensorFlow is the TensorFlow worker, as one lease sees it. A device is named as "CPU:0" or "GPU:1".
type TensorFlow struct{ lease *Lease }

// TensorFlow returns what a lease of the TensorFlow worker can do.
func (l *Lease) TensorFlow() TensorFlow { return TensorFlow{l} }

// TensorFlowModel is a model in the TensorFlow worker. Its inputs and outputs are its default
// signature's.
type TensorFlowModel struct {
	Model
	// Info has its signatures, variables and device.
	Info TensorFlowModelInfo
}

// Load loads a SavedModel's folder or archive, a frozen GraphDef, a .keras file or ONNX.
func (t TensorFlow) Load(
	ctx context.Context, path string, options TensorFlowLoadOptions,
) (_ *TensorFlowModel, err error) {
	request := &tensorflowv1.LoadModelRequest{}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	files := outgoing{lease: t.lease}
	defer files.close()
	if request.File, err = files.model(ctx, path); err != nil {
		return nil, err
	}
	reply, err := tensorflowv1.NewTensorFlowServiceClient(t.lease).LoadModel(ctx, request)
	if err != nil {
		return nil, err
	}
	t.lease.worker.warn(path, reply.Verification.GetWarnings())
	m := &TensorFlowModel{Info: decode[TensorFlowModelInfo](reply)}
	m.Model = Model{Resource: t.lease.Own(ctx, reply.Model), call: m.runner("", nil), source: sourceName(path)}
	for _, signature := range m.Info.Signatures {
		if signature.Name == m.Info.DefaultSignature {
			m.Inputs, m.Outputs = signature.Inputs, signature.Outputs
		}
	}
	return m, nil
}

// RunSignature is Run for any signature. One that updates variables trains the model.
func (m *TensorFlowModel) RunSignature(
	ctx context.Context, signature string, inputs any,
) (Outputs, error) {
	return m.runBy(ctx, m.runner(signature, nil), inputs)
}

// ReadVariables returns the current values of the variables that are named, or of all.
func (m *TensorFlowModel) ReadVariables(
	ctx context.Context, names ...string,
) (map[string]*Array, error) {
	request := &tensorflowv1.ReadVariablesRequest{Model: m.Handle(), Names: names}
	reply, err := m.service().ReadVariables(ctx, request)
	return m.lease.outputs(ctx, reply.GetValues(), err)
}

// AssignVariables sets variables from a map of arrays. If one does not fit, none is set.
func (m *TensorFlowModel) AssignVariables(ctx context.Context, values any) (err error) {
	request := &tensorflowv1.AssignVariablesRequest{Model: m.Handle()}
	if request.Values, err = operands(values); err == nil {
		_, err = m.service().AssignVariables(ctx, request)
	}
	return err
}

// Save writes a SavedModel with the variables as they are now: to a .zip, or else as a new folder.
func (m *TensorFlowModel) Save(ctx context.Context, path string) error {
	return m.lease.saveArchive(ctx, path, func() (*pb.File, error) {
		reply, err := m.service().SaveModel(ctx, &tensorflowv1.SaveModelRequest{Model: m.Handle()})
		return reply.GetArchive(), err
	})
}

// Placement traces one call on a copy of the model, to see where each op runs.
func (m *TensorFlowModel) Placement(ctx context.Context, inputs any) (_ Placement, err error) {
	request := &tensorflowv1.ReportPlacementRequest{Model: m.Handle()}
	if request.Inputs, err = operands(inputs); err != nil {
		return Placement{}, err
	}
	reply, err := m.service().ReportPlacement(ctx, request)
	return decode[Placement](reply), err
}

// ToTFLite writes a .tflite file, if its outputs agree with the model's.
func (m *TensorFlowModel) ToTFLite(
	ctx context.Context, path string, options TFLiteConversionOptions,
) (Verification, error) {
	if _, err := formatOf(path, "a TFLite model", "tflite"); err != nil {
		return Verification{}, err
	}
	request := &tensorflowv1.ConvertToTfLiteRequest{Model: m.Handle()}
	if err := encode(options, request); err != nil {
		return Verification{}, err
	}
	reply, err := m.service().ConvertToTfLite(ctx, request)
	if err != nil {
		return Verification{}, err
	}
	return m.lease.saveVerified(ctx, reply.File, path, reply.Verification)
}

func (m *TensorFlowModel) runner(signature string, stream *pb.Handle) runner {
	return func(ctx context.Context, inputs []*pb.Tensor, keep bool) ([]*pb.Tensor, error) {
		reply, err := m.service().RunModel(ctx, &tensorflowv1.RunModelRequest{
			Model: m.Handle(), Inputs: inputs, KeepOutputs: keep, Signature: signature, Stream: stream,
		})
		return reply.GetOutputs(), err
	}
}

func (m *TensorFlowModel) service() tensorflowv1.TensorFlowServiceClient {
	return tensorflowv1.NewTensorFlowServiceClient(m.lease)
}
