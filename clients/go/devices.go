package outboard

import (
	"context"
	"encoding/json"

	"google.golang.org/protobuf/types/known/structpb"

	tensorflowv1 "outboard/pb/tensorflow/v1"
	pb "outboard/pb/v1"
)

// DeviceContext makes copies and runs ops on a TensorFlow device. A device's default context
// returns when the work is done. A Stream's only queues it.
type DeviceContext struct {
	// Device is its name.
	Device string

	owner  *Lease
	stream *pb.Handle
}

// Attributes holds an op's attributes, as in Attributes{"transpose_b": true, "T": TypeFloat32}. A shape
// is a slice of sizes.
type Attributes map[string]any

// Configure sets up the lease's devices, before anything uses one, and returns them.
func (t TensorFlow) Configure(ctx context.Context, options DeviceOptions) ([]Device, error) {
	request := &tensorflowv1.ConfigureDevicesRequest{}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	reply, err := tensorflowv1.NewDeviceContextServiceClient(t.lease).ConfigureDevices(ctx, request)
	return decodeEach[Device](reply.GetDevices()), err
}

// Context returns a device's default context. It makes no call.
func (t TensorFlow) Context(device string) DeviceContext {
	return DeviceContext{Device: device, owner: t.lease}
}

// Upload copies an array, or a Tensor from anywhere, to this device.
func (c DeviceContext) Upload(ctx context.Context, array any) (*Tensor, error) {
	return c.Copy(ctx, array, c.Device)
}

// Copy copies a tensor to another device, without leaving the worker.
func (c DeviceContext) Copy(ctx context.Context, array any, device string) (*Tensor, error) {
	return c.place(ctx, array, &tensorflowv1.PlaceTensorRequest{Device: device})
}

// Download copies a tensor to the worker's host memory, from where reading it costs no transfer.
func (c DeviceContext) Download(ctx context.Context, tensor *Tensor) (*Tensor, error) {
	return c.place(ctx, tensor, &tensorflowv1.PlaceTensorRequest{ToHost: true})
}

// Op calls an op of tf.raw_ops that has one result, as in Op(ctx, "MatMul", a, b). The last
// argument may be Attributes.
func (c DeviceContext) Op(ctx context.Context, name string, arguments ...any) (*Tensor, error) {
	results, err := c.CallOp(ctx, name, arguments...)
	if err != nil {
		return nil, err
	}
	if len(results) != 1 {
		for _, result := range results {
			result.Release()
		}
		return nil, invalid("%s has %d results; use CallOp", name, len(results))
	}
	return results[0], nil
}

// CallOp is Op for any number of results.
func (c DeviceContext) CallOp(
	ctx context.Context, name string, arguments ...any,
) (_ []*Tensor, err error) {
	request := &tensorflowv1.CallOpRequest{Name: name, Device: c.Device, Stream: c.stream}
	if last := len(arguments) - 1; last >= 0 {
		if attributes, ok := arguments[last].(Attributes); ok {
			if request.Attributes, err = attributes.encode(); err != nil {
				return nil, invalid("cannot send the attributes of %s: %v", name, err)
			}
			arguments = arguments[:last]
		}
	}
	if request.Inputs, err = positional(arguments); err != nil {
		return nil, err
	}
	reply, err := tensorflowv1.NewDeviceContextServiceClient(c.owner).CallOp(ctx, request)
	return convertEach(reply.GetOutputs(), func(output *pb.Tensor) *Tensor {
		return c.result(ctx, output, reply.Device)
	}), err
}

func (c DeviceContext) place(
	ctx context.Context, array any, request *tensorflowv1.PlaceTensorRequest,
) (_ *Tensor, err error) {
	if request.Tensor, err = operand(array); err != nil {
		return nil, err
	}
	request.Stream = c.stream
	reply, err := tensorflowv1.NewDeviceContextServiceClient(c.owner).PlaceTensor(ctx, request)
	if err != nil {
		return nil, err
	}
	return c.result(ctx, reply.Tensor, reply.Device), nil
}

func (c DeviceContext) result(ctx context.Context, described *pb.Tensor, device string) *Tensor {
	tensor := c.owner.resident(ctx, described)
	tensor.Device, tensor.queued = device, c.stream != nil
	return tensor
}

func (a Attributes) encode() (*structpb.Struct, error) {
	fields := make(map[string]*structpb.Value, len(a))
	for name, given := range a {
		value, err := structpb.NewValue(given)
		if err != nil { // It takes no typed slices or named types, which JSON does.
			text, err := json.Marshal(given)
			if err != nil {
				return nil, err
			}
			value = &structpb.Value{}
			if err := value.UnmarshalJSON(text); err != nil {
				return nil, err
			}
		}
		fields[name] = value
	}
	return &structpb.Struct{Fields: fields}, nil
}

func (t *Tensor) shapeWhenMade(ctx context.Context) (shape []int64, err error) {
	request := &tensorflowv1.DescribeTensorRequest{Tensor: t.Handle()}
	err = poll(func() (bool, error) {
		reply, err := tensorflowv1.NewDeviceContextServiceClient(t.lease).DescribeTensor(ctx, request)
		shape = reply.GetSpec().GetShape()
		return reply.GetDone(), err
	})
	return shape, err
}
