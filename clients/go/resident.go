package outboard

import (
	"context"

	pb "outboard/pb/v1"
)

// Tensor is an array that stays in the worker. Any method of its lease takes it as an input.
type Tensor struct {
	*Resource
	DType DataType
	// Device is the full name of a TensorFlow device that a stream or a context put it on.
	Device string

	shape []int64
	// A stream may have yet to make it, and then its shape is not known.
	queued bool
}

// Tensor copies an array into the worker, with its own type, so that it crosses the network once.
func (l *Lease) Tensor(ctx context.Context, array any) (*Tensor, error) {
	tensor, err := operand(array)
	if err != nil {
		return nil, err
	}
	source := &pb.CreateTensorRequest_CopyOf{CopyOf: tensor}
	return l.createTensor(ctx, &pb.CreateTensorRequest{Source: source})
}

// Zeros makes a tensor of zeros in the worker.
func (l *Lease) Zeros(ctx context.Context, dtype DataType, shape ...int64) (*Tensor, error) {
	source := &pb.CreateTensorRequest_Zeros{Zeros: &pb.TensorSpec{}}
	if err := encode(ArraySpec{DType: dtype, Shape: shape}, source.Zeros); err != nil {
		return nil, err
	}
	return l.createTensor(ctx, &pb.CreateTensorRequest{Source: source})
}

// Shape returns the size of each axis. If a stream has yet to make the tensor, it waits for that.
func (t *Tensor) Shape(ctx context.Context) ([]int64, error) {
	if t.queued {
		return t.shapeWhenMade(ctx)
	}
	return append([]int64{}, t.shape...), nil
}

// Read downloads the elements. It waits as Shape does, and returns the failure of that work.
func (t *Tensor) Read(ctx context.Context) (*Array, error) {
	if _, err := t.Shape(ctx); err != nil {
		return nil, err
	}
	tensor, err := t.Resource.Read(ctx)
	if err != nil {
		return nil, err
	}
	return arrayOf(tensor), nil
}

// View names the elements from a position up to a limit, in the same memory. With no shape it is
// flat.
func (t *Tensor) View(ctx context.Context, position, limit int64, shape ...int64) (*Tensor, error) {
	request := &pb.ViewTensorRequest{Tensor: t.Handle(), Position: position, Limit: &limit}
	if len(shape) > 0 {
		request.Shape = &pb.Shape{Dims: shape}
	}
	reply, err := pb.NewTensorServiceClient(t.lease).ViewTensor(ctx, request)
	if err != nil {
		return nil, err
	}
	return t.lease.resident(ctx, reply.Tensor), nil
}

// Fill sets every element to a value, which must fit the tensor's type.
func (t *Tensor) Fill(ctx context.Context, value any) (err error) {
	request := &pb.FillTensorRequest{Tensor: t.Handle()}
	if request.Value, err = operand(value); err == nil {
		_, err = pb.NewTensorServiceClient(t.lease).FillTensor(ctx, request)
	}
	return err
}

// CopyFrom overwrites the tensor with an array of as many elements.
func (t *Tensor) CopyFrom(ctx context.Context, array any) (err error) {
	request := &pb.CopyTensorRequest{Destination: t.Handle()}
	if request.Source, err = operand(array); err == nil {
		_, err = pb.NewTensorServiceClient(t.lease).CopyTensor(ctx, request)
	}
	return err
}

// Compare compares the tensor with an array, bit for bit.
func (t *Tensor) Compare(ctx context.Context, array any) (Comparison, error) {
	right, err := operand(array)
	if err != nil {
		return Comparison{}, err
	}
	request := &pb.CompareTensorsRequest{Left: t.Resource.Tensor(), Right: right}
	reply, err := pb.NewTensorServiceClient(t.lease).CompareTensors(ctx, request)
	return decode[Comparison](reply), err
}

func (l *Lease) createTensor(ctx context.Context, request *pb.CreateTensorRequest) (*Tensor, error) {
	reply, err := pb.NewTensorServiceClient(l).CreateTensor(ctx, request)
	if err != nil {
		return nil, err
	}
	return l.resident(ctx, reply.Tensor), nil
}

func (l *Lease) resident(ctx context.Context, described *pb.Tensor) *Tensor {
	dtype := decodeEnum[DataType](described.Dtype)
	return &Tensor{Resource: l.Own(ctx, described.Handle), DType: dtype, shape: described.Shape}
}

// arrays returns a reply's tensors, with nil for an absent one. Those that came by handle are
// released, even if a download fails.
func (l *Lease) arrays(ctx context.Context, tensors []*pb.Tensor) ([]*Array, error) {
	var handles []uint64
	for _, tensor := range tensors {
		if tensor.GetHandle() != nil {
			handles = append(handles, tensor.Handle.GetId())
		}
	}
	defer l.release(handles...)
	arrays := make([]*Array, len(tensors))
	for i, tensor := range tensors {
		if tensor.GetHandle() != nil {
			var err error
			if tensor, err = (&Resource{lease: l, id: tensor.Handle.GetId()}).Read(ctx); err != nil {
				return nil, err
			}
		}
		if tensor != nil {
			arrays[i] = arrayOf(tensor)
		}
	}
	return arrays, nil
}

// outputs is arrays by name, for the tensors of a call that may have failed.
func (l *Lease) outputs(ctx context.Context, tensors []*pb.Tensor, err error) (Outputs, error) {
	if err != nil {
		return nil, err
	}
	arrays, err := l.arrays(ctx, tensors)
	if err != nil {
		return nil, err
	}
	outputs := make(Outputs, len(arrays))
	for i, array := range arrays {
		outputs[tensors[i].Name] = array
	}
	return outputs, nil
}
