package outboard_test

// What the table of scenarios leaves out, against the same workers as the examples.

import (
	"archive/zip"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"outboard"
)

var ce = outboard.StepOptions{Loss: "cross_entropy"}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func refused(t *testing.T, err error, words string) {
	t.Helper()
	if !errors.Is(err, outboard.InvalidArgument) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want a refusal with %q", err, words)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func leaseFor(t *testing.T, worker string) *outboard.Lease {
	lease := openLease(worker)
	t.Cleanup(lease.Close)
	return lease
}

func loadNet(lease *outboard.Lease) *outboard.TorchModel {
	return must(lease.PyTorch().Load(ctx, "net.bundle", outboard.TorchLoadOptions{}))
}

func TestPlainValuesKeepTheirShapeAndWidth(t *testing.T) {
	type celsius float64
	var parsed any
	check(json.Unmarshal([]byte("[[1, 2.5]]"), &parsed))
	lease := leaseFor(t, "tflite")
	for _, c := range []struct {
		given any
		want  *outboard.Array
	}{
		{[2][1]int{{-1}, {2}}, outboard.NewArray([]int64{-1, 2}, 2, 1)},
		{[]celsius{1.5}, outboard.NewArray([]float64{1.5})},
		{parsed, outboard.NewArray([]float64{1, 2.5}, 1, 2)},
		{[]any{1, 2.5}, outboard.NewArray([]float64{1, 2.5})},
		{[]any{[]int16{1}, []int16{2}}, outboard.NewArray([]int16{1, 2}, 2, 1)},
		{[]bool{true, false}, outboard.NewArray([]bool{true, false})},
		{[][]byte{{0, 255}, {}}, outboard.NewArray([]string{"\x00\xff", ""})},
		{[][3]float32{}, &outboard.Array{DType: outboard.TypeFloat32, Shape: []int64{0, 3}, Data: []byte{}}},
		{float32(1), &outboard.Array{DType: outboard.TypeFloat32, Data: []byte{0, 0, 128, 63}}},
	} {
		equal(t, must(must(lease.Tensor(ctx, c.given)).Read(ctx)), c.want)
	}
	endless := []any{nil}
	endless[0] = endless
	for words, given := range map[string]any{
		"ragged": []any{1, []int{2}}, "mixes": []any{"a", 1}, "hold nil": []any{1, nil},
		"not nil": (*outboard.Array)(nil), "struct": []struct{}{{}}, "interface": endless,
	} {
		refused(t, errorOf(lease.Tensor(ctx, given)), words)
	}
	refused(t, errorOf(outboard.Values[int64](outboard.NewArray([]float32{1}))), "float32")
	refused(t, errorOf(outboard.Rows[int64](outboard.Outputs{}["misspelt"])), "name")
}

func TestLargeInputsAndOutputsLeaveNoHandles(t *testing.T) {
	lease := leaseFor(t, "pytorch")
	model, rows := loadNet(lease), make([][4]float64, 300_000)
	rows[len(rows)-1] = [4]float64{1, 2, 3, 4}
	all := must(outboard.Rows[float32](must(model.Run(ctx, rows)).Only()))
	last := must(outboard.Values[float32](must(model.Run(ctx, rows[len(rows)-1:])).Only()))
	equal(t, math.Abs(float64(all[len(rows)-1][0]-last[0])) < 1e-5, true)
	optimizer := must(lease.PyTorch().Optimizer(ctx, model, &outboard.SGD{LR: 0.1}))
	options := outboard.FitOptions{Loss: ce.Loss, BatchSize: outboard.FullBatch}
	equal(t, must(optimizer.Fit(ctx, rows, make([]int, len(rows)), options))[0].Batches, 1)
	equal(t, must(lease.Memory(ctx)).LiveHandles, 2)
}

func TestZeroCanBeSaid(t *testing.T) {
	lease := leaseFor(t, "pytorch")
	bias := outboard.ParameterGroup{
		Patterns: []string{"*bias"}, Options: &outboard.AdamW{LR: outboard.Zero, WeightDecay: outboard.Float(0)},
	}
	optimizer := must(lease.PyTorch().OptimizerWith(ctx, loadNet(lease),
		&outboard.AdamW{Betas: []float64{0, 0.5}}, outboard.OptimizerSetup{Groups: []outboard.ParameterGroup{bias}}))
	check(optimizer.SetOptions(ctx, must(optimizer.Options(ctx))))
	groups := must(optimizer.State(ctx)).Groups
	first, rest := groups[0].Options.(*outboard.AdamW), groups[1].Options.(*outboard.AdamW)
	equal(t, []float64{first.LR, *first.WeightDecay, rest.LR, *rest.WeightDecay}, []float64{0, 0, 0.001, 0.01})
	equal(t, first.Betas, []float64{0, 0.5})

	clone := rest.Clone().(*outboard.AdamW)
	clone.Betas[1], *clone.WeightDecay = 0.9, 1
	equal(t, []float64{rest.Betas[1], *rest.WeightDecay}, []float64{0.5, 0.01})
}

func TestOptionsSurviveARoundTrip(t *testing.T) {
	lease := leaseFor(t, "pytorch")
	model := loadNet(lease)
	for _, options := range []outboard.OptimizerOptions{
		&outboard.SGD{}, &outboard.Adadelta{}, &outboard.Adafactor{}, &outboard.Adagrad{}, &outboard.Adam{},
		&outboard.Adamax{}, &outboard.AdamW{}, &outboard.ASGD{}, &outboard.LBFGS{}, &outboard.Muon{},
		&outboard.NAdam{}, &outboard.RAdam{}, &outboard.RMSprop{}, &outboard.Rprop{},
	} {
		setup := outboard.OptimizerSetup{Only: []string{"*weight"}}
		optimizer := must(lease.PyTorch().OptimizerWith(ctx, model, options, setup))
		read := must(optimizer.Options(ctx))
		equal(t, reflect.TypeOf(read), reflect.TypeOf(options))
		check(optimizer.SetOptions(ctx, read.Clone()))
		equal(t, must(optimizer.GetLR(ctx)), read.GetLR())
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	worker := connect("pytorch")
	defer worker.Close()
	jobs, data := worker.PyTorch(), &outboard.Dataset{DatasetInfo: outboard.DatasetInfo{ID: "any"}}
	for words, options := range map[string]outboard.JobOptions{
		"epochs cannot be -1": {Epochs: -1},
		"bfloat16":            {Autocast: "half"},
		"not both":            {Validation: outboard.Float(0.1), ValidationData: data},
		"two or three":        {Optimizer: &outboard.Adam{Betas: []float64{0.9}}},
		"not nil":             {Optimizer: (*outboard.Adam)(nil)},
	} {
		refused(t, errorOf(jobs.Submit(ctx, "never", options)), words)
	}
	_, err := jobs.Dataset(ctx, "missing.csv", outboard.DatasetOptions{})
	equal(t, errors.Is(err, fs.ErrNotExist), true)
	ended, cancel := context.WithCancel(ctx)
	cancel()
	_, err = jobs.Dataset(ended, "pets", outboard.DatasetOptions{})
	equal(t, errors.Is(err, context.Canceled) && errors.Is(err, outboard.Cancelled), true)
	equal(t, errors.Is(errorOf(jobs.Job("never").Wait(ctx)), outboard.JobNotFound), true)
}

func TestABuiltModelTrainsAndMovesItsWeights(t *testing.T) {
	lease, out := leaseFor(t, "pytorch"), t.TempDir()
	torch := lease.PyTorch()
	build := func() *outboard.TorchModel {
		layers := []outboard.Layer{outboard.Flatten{}, outboard.Linear{OutFeatures: 3, Bias: outboard.Bool(false)}}
		return must(torch.Build(ctx, []int64{4}, layers, outboard.BuildOptions{}))
	}
	model, byFile, byMap := build(), build(), build()
	equal(t, len(must(model.Freeze(ctx, "*"))), 0)
	equal(t, must(model.Unfreeze(ctx, "*")), []string{"1.weight"})
	check(model.SetMode(ctx, outboard.ModelModeTrain))
	optimizer := must(torch.OptimizerWith(ctx, model, &outboard.SGD{LR: 1}, outboard.OptimizerSetup{
		Scheduler: outboard.SequentialLR{
			Schedulers: []outboard.Scheduler{outboard.StepLR{StepSize: 1, Gamma: 0.5}, outboard.ConstantLR{}},
			Milestones: []int{5},
		},
		ClipNorm: 1,
	}))
	weighted := outboard.StepOptions{Loss: ce.Loss, LossOptions: outboard.LossOptions{Weight: []int{1, 2, 3}}}
	equal(t, *must(optimizer.TrainStep(ctx, x, y, weighted)).GradNorm > 0, true)
	check(optimizer.StepScheduler(ctx, nil))
	equal(t, must(optimizer.GetLR(ctx)), 0.25)

	check(model.SaveWeights(ctx, filepath.Join(out, "w.safetensors")))
	must(byFile.LoadWeights(ctx, filepath.Join(out, "w.safetensors"), outboard.WeightsOptions{}))
	must(byMap.LoadStateDict(ctx, must(model.StateDict(ctx)), outboard.WeightsOptions{}))
	want := must(model.Run(ctx, x))
	equal(t, must(byFile.Run(ctx, x)), want)
	equal(t, must(must(byMap.RunResident(ctx, x))["output"].Compare(ctx, want.Only())).Equal, true)
	equal(t, must(byMap.ToONNX(ctx, filepath.Join(out, "m.onnx"), outboard.VerifyOptions{Samples: []any{x}})).Samples, 1)

	trace := must(torch.ModeWith(ctx, outboard.ModeTrace, outboard.ModeOptions{MaxOps: 1}))
	must(model.Run(ctx, x))
	equal(t, must(torch.PopMode(ctx)) == trace && len(must(trace.Report(ctx)).Ops) == 1, true)
	check(trace.SaveTrace(ctx, filepath.Join(out, "trace.json")))
}

func TestALargeDataSetAndACancelledJob(t *testing.T) {
	worker, path := connect("pytorch"), filepath.Join(t.TempDir(), "large.csv")
	defer worker.Close()
	rows := strings.Repeat(strings.Repeat("word ", 200)+"a,yes\n"+strings.Repeat("word ", 200)+"b,no\n", 2000)
	check(os.WriteFile(path, []byte("body,label\n"+rows), 0o600))
	var sent []int64
	followed := outboard.WithProgress(ctx, func(done, _ int64) { sent = append(sent, done) })
	jobs := worker.PyTorch()
	data := must(jobs.Dataset(followed, path, outboard.DatasetOptions{Text: "body"}))
	equal(t, []int{data.Rows, len(sent), int(sent[3])}, []int{4000, 4, len(rows) + 11})
	check(data.Delete(ctx))

	job := must(jobs.Submit(ctx, "cancelled-from-go", outboard.JobOptions{
		Data:        must(jobs.Dataset(ctx, "arrays.npz", outboard.DatasetOptions{})),
		LoadedModel: loadNet(must(worker.OpenLease(ctx, outboard.LeaseOptions{}))), Loss: ce.Loss, Epochs: 1e7,
	}))
	enough := errors.New("enough")
	equal(t, errorOf(job.Watch(ctx, func(outboard.JobStatus) error { return enough })), enough)
	must(job.SetLR(ctx, 0.5))
	must(job.Cancel(ctx))
	status := must(job.Wait(ctx))
	equal(t, errors.Is(status.Err(), outboard.Cancelled) && status.Spec.Loss == ce.Loss, true)
	equal(t, errors.Is(job.Save(ctx, filepath.Join(t.TempDir(), "m.bundle")), outboard.WrongJobState), true)
	check(job.Delete(ctx))
}

func TestTensorFlowConvertsAndQueues(t *testing.T) {
	lease, out := leaseFor(t, "tensorflow"), t.TempDir()
	tf := lease.TensorFlow()
	shapes := []outboard.ArraySpec{{Name: "input", Shape: []int64{3, 4}}}
	model := must(tf.Load(ctx, "net.onnx", outboard.TensorFlowLoadOptions{InputShapes: shapes}))
	equal(t, model.Inputs[0].Shape, shapes[0].Shape)
	options := outboard.TFLiteConversionOptions{Quantization: outboard.QuantizationFloat16}
	equal(t, must(model.ToTFLite(ctx, filepath.Join(out, "m.tflite"), options)).Difference < 0.01, true)
	equal(t, len(must(model.Placement(ctx, x)).Ops) > 0, true)
	check(model.Save(ctx, filepath.Join(out, "m.zip")))
	must(zip.OpenReader(filepath.Join(out, "m.zip"))).Close()
	equal(t, errors.Is(model.Save(ctx, out), fs.ErrExist), true)
	check(model.Save(ctx, t.TempDir()+"/"))

	stream := must(tf.Stream(ctx, "CPU:0"))
	queued := must(stream.Run(ctx, model, x))[model.Outputs[0].Name]
	equal(t, must(must(stream.Download(ctx, queued)).Read(ctx)), must(model.Run(ctx, x)).Only())
	cast := must(stream.Op(ctx, "Cast", x, outboard.Attributes{"DstT": outboard.TypeInt32}))
	equal(t, must(cast.Read(ctx)).String(), "int32[3 4]")
	refused(t, errorOf(stream.Op(ctx, "Unique", y)), "CallOp")
	must(stream.Op(ctx, "MatMul", x, x))
	equal(t, stream.Synchronize(ctx) != nil && must(stream.Query(ctx)).Failure.Op == "MatMul", true)
	check(stream.Reset(ctx))
	check(stream.Synchronize(ctx))
}

func TestTFLiteIsInspectedAndCut(t *testing.T) {
	lease := leaseFor(t, "tflite")
	model := must(lease.TFLite().Load(ctx, "net.tflite", outboard.TFLiteLoadOptions{BuiltinKernels: true}))
	graph := must(model.Inspect(ctx, 0))
	weights := graph.Nodes[0].Inputs[1]
	equal(t, must(model.ReadTensor(ctx, weights)).Shape, graph.Tensors[weights].Spec.Shape)
	plan := must(model.Partition(ctx, outboard.PartitionOptions{
		Rules: []outboard.Rule{{Op: "FULLY_CONNECTED"}}, Mode: outboard.PartitionModeInOrder, MaxPartitions: outboard.Int(1),
	}))
	equal(t, plan.Partitions() == 1 && plan.Evidence == outboard.EvidenceRules, true)
	check(plan.SaveHTML(ctx, filepath.Join(t.TempDir(), "plan.html")))
	pieces := must(model.Split(ctx, 2))
	equal(t, len(must(pieces.Time(ctx))), 2)
	equal(t, must(pieces.RunWith(ctx, x, outboard.TFLiteRunOptions{Resize: true})), must(model.Run(ctx, x)))

	served := must(model.Publish(ctx, "described-from-go", outboard.PublishOptions{MaxQueue: 7}))
	info := must(served.Info(ctx))
	equal(t, info.Outputs[0].DType == outboard.TypeFloat32 && must(served.IsReady(ctx)), true)
	options := outboard.InferOptions{Outputs: []string{info.Outputs[0].Name}}
	equal(t, must(served.RunWith(ctx, x, options)).Only().Shape, []int64{3, 3})
	refused(t, errorOf(served.At(0).Rollback(ctx)), "version 0")
	equal(t, must(served.Remove(ctx)), info.Versions)
}

func TestCaffeNetsAndFiles(t *testing.T) {
	caffe, out := leaseFor(t, "caffe").Caffe(), t.TempDir()
	options := outboard.CaffeLoadOptions{Weights: "net.caffemodel", InputShapes: map[string][]int64{"x": {1, 4}}}
	net := must(caffe.Load(ctx, "net.prototxt", options))
	equal(t, [][]int64{net.Inputs[0].Shape, net.Layers[1].ParamShapes[0]}, [][]int64{{1, 4}, {2, 4}})
	equal(t, len(must(caffe.Check(ctx, "net.prototxt", options))), len(net.Problems))
	check(net.SetParams(ctx, "dense", [2][4]int{}, []int{1, 2}))
	equal(t, must(net.Params(ctx, "dense"))[1], outboard.NewArray([]float32{1, 2}))
	equal(t, must(net.RunBlobs(ctx, x[:1], "y"))["y"], outboard.NewArray([]float32{1, 2}, 1, 2))
	equal(t, len(must(net.Diff(ctx, must(net.FoldBatchNorm(ctx, outboard.VerifyOptions{}))))) > 0, true)
	equal(t, must(net.ToONNX(ctx, filepath.Join(out, "n.onnx"), outboard.CaffeONNXOptions{})).Difference < 1e-4, true)
	check(net.Draw(ctx, filepath.Join(out, "n.svg")))
	refused(t, net.Save(ctx, filepath.Join(out, "n.caffemodel"), ""), ".prototxt")

	message := must(caffe.Open(ctx, "net.prototxt"))
	check(message.Set(ctx, "layer.1.top", []string{`a"`, "é"}))
	check(message.Save(ctx, filepath.Join(out, "n.json")))
	saved := must(caffe.Open(ctx, filepath.Join(out, "n.json")))
	equal(t, must(saved.Get(ctx, "layer.1.top")), must(message.Get(ctx, "layer.1.top")))
	mean := outboard.NewArray(make([]float32, 1<<20), 1, 1, 1<<10, 1<<10)
	equal(t, reflect.DeepEqual(must(must(caffe.Blob(ctx, mean)).Arrays(ctx))[0], mean), true)
}
