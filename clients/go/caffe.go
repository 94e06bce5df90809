package outboard

import (
	"context"
	"os"
	"path/filepath"

	caffev1 "outboard/pb/caffe/v1"
	pb "outboard/pb/v1"
)

// Caffe is the Caffe worker, as one lease sees it.
type Caffe struct{ lease *Lease }

// Caffe returns what a lease of the Caffe worker can do.
func (l *Lease) Caffe() Caffe { return Caffe{l} }

// CaffeNet is a net in the Caffe worker. What changes its definition returns a new net. Its fields
// describe it as it was made.
type CaffeNet struct {
	Model
	// Name is the one in the file.
	Name string `pb:"name"`
	// Layers are in order.
	Layers []CaffeLayer `pb:"layers"`
	// Blobs has every blob, in the order first written.
	Blobs []ArraySpec `pb:"blobs"`
	// Problems has its warnings, and what keeps parts of it from running.
	Problems []CaffeProblem `pb:"problems"`
	// ParameterCount is the count of numbers in all learned blobs.
	ParameterCount int64 `pb:"parameter_count"`
}

// CaffeLayer is one layer of a CaffeNet.
type CaffeLayer struct {
	Name string `pb:"definition.name"`
	// Type is such as "Convolution".
	Type string `pb:"definition.type"`
	// Bottoms are the blobs that it reads.
	Bottoms []string `pb:"definition.bottom"`
	// Tops are the blobs that it writes.
	Tops []string `pb:"definition.top"`
	// ParamShapes has the shape of each learned blob.
	ParamShapes [][]int64 `pb:"param_shapes"`
	// Flops is the arithmetic of one pass, with a multiply-add as two.
	Flops int64 `pb:"flops"`
}

// CaffeBatchNorm is what a BatchNorm layer really applies, with every default resolved for the
// net's phase.
type CaffeBatchNorm struct {
	// UseGlobalStats says whether it applies the stored statistics.
	UseGlobalStats bool `pb:"use_global_stats"`
	// MovingAverageFraction is what is left of them after each training step.
	MovingAverageFraction float32 `pb:"moving_average_fraction"`
	// Eps is added to the variance.
	Eps float32 `pb:"eps"`
	// Mean and Variance are as stored, divided by the scale factor. They are nil with no weights.
	Mean, Variance *Array
	// Scale and Bias are those of NVCaffe's fused layer, and nil for any other.
	Scale, Bias *Array
}

// CaffeEditOptions picks the layers that an edit applies to. With none, it applies to the net.
type CaffeEditOptions struct {
	// Layers are their names. One that matches nothing is an error.
	Layers []string
	// LayerTypes adds all the layers of these types.
	LayerTypes []string
}

// Load loads a prototxt, or a .caffemodel that describes its own inputs.
func (c Caffe) Load(
	ctx context.Context, definition string, options CaffeLoadOptions,
) (*CaffeNet, error) {
	files := outgoing{lease: c.lease}
	defer files.close()
	request, err := options.request(ctx, &files, definition)
	if err != nil {
		return nil, err
	}
	reply, err := nets(c.lease).LoadNet(ctx, request)
	net, err := c.lease.net(ctx, reply, err)
	if err == nil {
		net.source = sourceName(definition, options.Weights)
	}
	return net, err
}

// Check returns every problem of a net, even of one that does not load.
func (c Caffe) Check(
	ctx context.Context, definition string, options CaffeLoadOptions,
) ([]CaffeProblem, error) {
	files := outgoing{lease: c.lease}
	defer files.close()
	request, err := options.request(ctx, &files, definition)
	if err != nil {
		return nil, err
	}
	reply, err := nets(c.lease).CheckNet(ctx, &caffev1.CheckNetRequest{Source: request.Source})
	return decodeEach[CaffeProblem](reply.GetProblems()), err
}

// RunBlobs is Run for any of the net's blobs.
func (n *CaffeNet) RunBlobs(ctx context.Context, inputs any, blobs ...string) (Outputs, error) {
	return n.runBy(ctx, n.runner(blobs), inputs)
}

// Reset zeroes the state of the net's recurrent layers.
func (n *CaffeNet) Reset(ctx context.Context) error {
	_, err := nets(n.lease).ResetNet(ctx, &caffev1.ResetNetRequest{Net: n.Handle()})
	return err
}

// Params returns a layer's learned blobs, as stored.
func (n *CaffeNet) Params(ctx context.Context, layer string) ([]*Array, error) {
	reply, err := nets(n.lease).GetParams(ctx, &caffev1.GetParamsRequest{Net: n.Handle(), Layer: layer})
	if err != nil {
		return nil, err
	}
	return n.lease.arrays(ctx, reply.Params)
}

// SetParams replaces all the learned blobs of a layer.
func (n *CaffeNet) SetParams(ctx context.Context, layer string, blobs ...any) error {
	params, err := positional(blobs)
	if err == nil {
		layers := []*caffev1.LayerParams{{Layer: layer, Params: params}}
		_, err = nets(n.lease).SetParams(ctx, &caffev1.SetParamsRequest{Net: n.Handle(), Layers: layers})
	}
	return err
}

// BatchNorms returns the BatchNorm layers by name.
func (n *CaffeNet) BatchNorms(ctx context.Context) (map[string]CaffeBatchNorm, error) {
	reply, err := nets(n.lease).GetBatchNorms(ctx, &caffev1.GetBatchNormsRequest{Net: n.Handle()})
	if err != nil {
		return nil, err
	}
	var tensors []*pb.Tensor
	for _, layer := range reply.BatchNorms {
		tensors = append(tensors, layer.Mean, layer.Variance, layer.Scale, layer.Bias)
	}
	arrays, err := n.lease.arrays(ctx, tensors)
	if err != nil {
		return nil, err
	}
	norms := map[string]CaffeBatchNorm{}
	for i, layer := range reply.BatchNorms {
		norm, own := decode[CaffeBatchNorm](layer), arrays[4*i:]
		norm.Mean, norm.Variance, norm.Scale, norm.Bias = own[0], own[1], own[2], own[3]
		norms[layer.Layer] = norm
	}
	return norms, nil
}

// Edit returns a new net with the same weights, in which fields have new values, by their paths.
// CaffeMessage.Set says what those may be.
func (n *CaffeNet) Edit(
	ctx context.Context, values map[string]any, options CaffeEditOptions,
) (*CaffeNet, error) {
	request := &caffev1.EditNetRequest{Net: n.Handle()}
	for _, path := range sortedKeys(values) {
		edit := assignment(path, values[path])
		edit.Layers, edit.LayerTypes = options.Layers, options.LayerTypes
		request.Edits = append(request.Edits, edit)
	}
	reply, err := nets(n.lease).EditNet(ctx, request)
	return n.lease.net(ctx, reply, err)
}

// FoldBatchNorm returns a new net, with BatchNorm and Scale layers folded into those before them.
func (n *CaffeNet) FoldBatchNorm(ctx context.Context, options VerifyOptions) (*CaffeNet, error) {
	request := &caffev1.FoldBatchNormRequest{Net: n.Handle(), Verify: &pb.VerifyOptions{}}
	if err := encode(options, request.Verify); err != nil {
		return nil, err
	}
	reply, err := nets(n.lease).FoldBatchNorm(ctx, request)
	n.lease.worker.warn("a folded net", reply.GetVerification().GetWarnings())
	return n.lease.net(ctx, reply, err)
}

// Deploy returns a new net with no data layers or losses. What it changed or assumed is a warning.
func (n *CaffeNet) Deploy(ctx context.Context) (*CaffeNet, error) {
	reply, err := nets(n.lease).DeriveDeployNet(ctx, &caffev1.DeriveDeployNetRequest{Net: n.Handle()})
	n.lease.worker.warn("a deploy net", reply.GetNotes())
	return n.lease.net(ctx, reply, err)
}

// Diff returns the ways in which another net's definition and weights differ from this one's.
func (n *CaffeNet) Diff(ctx context.Context, other *CaffeNet) ([]CaffeDifference, error) {
	reply, err := nets(n.lease).DiffNets(ctx, &caffev1.DiffNetsRequest{
		First:  &caffev1.NetOperand{Net: &caffev1.NetOperand_Handle{Handle: n.Handle()}},
		Second: &caffev1.NetOperand{Net: &caffev1.NetOperand_Handle{Handle: other.Handle()}},
	})
	return decodeEach[CaffeDifference](reply.GetDifferences()), err
}

// Save writes files that Caffe reads: both, or neither. With an empty path for the weights, it
// writes the definition alone.
func (n *CaffeNet) Save(ctx context.Context, definition, weights string) (err error) {
	request := &caffev1.ExportNetRequest{Net: n.Handle(), Weights: weights != ""}
	if request.Format, err = caffeFormatOf(definition, "definition"); err != nil {
		return err
	}
	if _, err := formatOf(weights, "a net's weights", "caffemodel", "binaryproto", "pb"); err != nil {
		return err
	}
	if request.Weights && filepath.Clean(weights) == filepath.Clean(definition) {
		return invalid("two outputs name the same file, %s", weights)
	}
	reply, err := nets(n.lease).ExportNet(ctx, request)
	if err != nil {
		return err
	}
	defer n.lease.Own(ctx, reply.Definition.GetHandle()).Release()
	defer n.lease.Own(ctx, reply.Weights.GetHandle()).Release()
	return replaceFile(definition, func(partial *os.File) error {
		if err := n.lease.write(ctx, reply.Definition, partial); err != nil || !request.Weights {
			return err
		}
		return replaceFile(weights, func(partial *os.File) error {
			return n.lease.write(ctx, reply.Weights, partial)
		})
	})
}

// ToONNX writes the net as ONNX, if that agrees with it.
func (n *CaffeNet) ToONNX(
	ctx context.Context, path string, options CaffeONNXOptions,
) (Verification, error) {
	if _, err := formatOf(path, "an ONNX model", "onnx"); err != nil {
		return Verification{}, err
	}
	request := &caffev1.ExportOnnxRequest{Net: n.Handle()}
	if err := encode(options, request); err != nil {
		return Verification{}, err
	}
	reply, err := nets(n.lease).ExportOnnx(ctx, request)
	if err != nil {
		return Verification{}, err
	}
	return n.lease.saveVerified(ctx, reply.Model, path, reply.Verification)
}

// Draw writes a picture of the net, as SVG.
func (n *CaffeNet) Draw(ctx context.Context, path string) error {
	if _, err := formatOf(path, "a picture", "svg"); err != nil {
		return err
	}
	reply, err := nets(n.lease).DrawNet(ctx, &caffev1.DrawNetRequest{Net: n.Handle()})
	if err != nil {
		return err
	}
	return n.lease.Save(ctx, reply.Svg, path)
}

func (o CaffeLoadOptions) request(
	ctx context.Context, files *outgoing, definition string,
) (request *caffev1.LoadNetRequest, err error) {
	source := &caffev1.NetSource{State: &caffev1.NetState{Phase: caffev1.Phase_TEST.Enum()}}
	request = &caffev1.LoadNetRequest{Source: source}
	if err = encode(o, request); err == nil {
		source.Definition, err = files.file(ctx, definition, false)
	}
	if err == nil && o.Weights != "" {
		source.Weights, err = files.file(ctx, o.Weights, false)
	}
	return request, err
}

type netReply interface {
	GetHandle() *pb.Handle
	GetNet() *caffev1.Net
}

// net takes charge of the net in the reply of a call that may have failed.
func (l *Lease) net(ctx context.Context, reply netReply, err error) (*CaffeNet, error) {
	if err != nil {
		return nil, err
	}
	n := decode[CaffeNet](reply.GetNet())
	blobs := map[string]ArraySpec{}
	for _, blob := range n.Blobs {
		blobs[blob.Name] = blob
	}
	spec := func(name string) ArraySpec { return blobs[name] }
	inputs, outputs := convertEach(reply.GetNet().Inputs, spec), convertEach(reply.GetNet().Outputs, spec)
	n.Model = Model{l.Own(ctx, reply.GetHandle()), inputs, outputs, n.runner(nil), ""}
	return &n, nil
}

func (n *CaffeNet) runner(blobs []string) runner {
	return func(ctx context.Context, inputs []*pb.Tensor, keep bool) ([]*pb.Tensor, error) {
		request := &caffev1.RunNetRequest{Net: n.Handle(), Inputs: inputs, Outputs: blobs, KeepOutputs: keep}
		reply, err := nets(n.lease).RunNet(ctx, request)
		return reply.GetOutputs(), err
	}
}

func nets(lease *Lease) caffev1.CaffeServiceClient { return caffev1.NewCaffeServiceClient(lease) }
