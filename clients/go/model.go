package outboard

import (
	"context"

	pb "outboard/pb/v1"
)

// Model is what the models of every worker have in common. It is part of each, as of TorchModel.
type Model struct {
	*Resource
	// Inputs is what it takes. In a shape, -1 is a dynamic axis.
	Inputs []ArraySpec
	// Outputs is what it gives, in order.
	Outputs []ArraySpec

	call runner
	// What a published version records as its source, unless the caller says.
	source string
}

// runner makes the worker's call that runs a model.
type runner func(ctx context.Context, inputs []*pb.Tensor, keepOutputs bool) ([]*pb.Tensor, error)

// Run computes the outputs. The type Inputs says what it takes.
func (m *Model) Run(ctx context.Context, inputs any) (Outputs, error) {
	return m.runBy(ctx, m.call, inputs)
}

// RunResident is like Run, but the outputs stay in the worker.
func (m *Model) RunResident(ctx context.Context, inputs any) (map[string]*Tensor, error) {
	tensors, err := operands(inputs)
	if err == nil {
		tensors, err = m.call(ctx, tensors, true)
	}
	if err != nil {
		return nil, err
	}
	outputs := make(map[string]*Tensor, len(tensors))
	for _, tensor := range tensors {
		outputs[tensor.Name] = m.lease.resident(ctx, tensor)
	}
	return outputs, nil
}

// Publish stores a copy, with the present weights, as the next version of a name, and serves it.
func (m *Model) Publish(
	ctx context.Context, name string, options PublishOptions,
) (*Published, error) {
	request := &pb.PublishRequest{Name: name, Model: m.Handle(), Source: m.source}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	return m.lease.publish(ctx, request)
}

func (m *Model) runBy(ctx context.Context, call runner, inputs any) (Outputs, error) {
	tensors, err := operands(inputs)
	if err == nil {
		tensors, err = call(ctx, tensors, false)
	}
	return m.lease.outputs(ctx, tensors, err)
}

// saveVerified writes a converted model, and passes on what its check has to say.
func (l *Lease) saveVerified(
	ctx context.Context, file *pb.File, path string, verification *pb.Verification,
) (Verification, error) {
	l.worker.warn(path, verification.GetWarnings())
	return decode[Verification](verification), l.Save(ctx, file, path)
}
