// Scenario gives each worker a job. OUTBOARD_PYTORCH and its like give their addresses, and the
// argument is a .tflite file.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"outboard"
	caffev1 "outboard/pb/caffe/v1"
	pytorchv1 "outboard/pb/pytorch/v1"
	tensorflowv1 "outboard/pb/tensorflow/v1"
	tflitev1 "outboard/pb/tflite/v1"
	outboardv1 "outboard/pb/v1"
)

var (
	x = outboard.NewTensor([]float32{0.5, -1, 2, 0.25, 1.5, 0, -0.75, 1, -2, 0.5, 1, -0.5}, 3, 4)
	y = outboard.NewTensor([]int64{0, 2, 1})
)

func main() {
	flag.Parse()
	ctx := context.Background()
	pytorch, tensorflow := connect("OUTBOARD_PYTORCH"), connect("OUTBOARD_TENSORFLOW")
	tflite, caffe := connect("OUTBOARD_TFLITE"), connect("OUTBOARD_CAFFE")
	for _, worker := range []*outboard.Worker{pytorch, tensorflow, tflite, caffe} {
		defer worker.Close()
	}

	torch := must(pytorch.OpenLease(ctx, outboard.LeaseOptions{}))
	model := build(ctx, torch)
	train(ctx, torch, model)
	stashMode(ctx, torch, model)
	waitForEvent(ctx, must(tensorflow.OpenLease(ctx, outboard.LeaseOptions{})))
	partition(ctx, must(tflite.OpenLease(ctx, outboard.LeaseOptions{})), flag.Arg(0))
	editBatchNorm(ctx, caffe)
}

func build(ctx context.Context, lease *outboard.Lease) *outboard.Resource {
	torch := pytorchv1.NewPyTorchServiceClient(lease)
	must(torch.Seed(ctx, &pytorchv1.SeedRequest{Seed: 7}))
	built := must(torch.BuildModel(ctx, &pytorchv1.BuildModelRequest{
		InputShape: []int64{4},
		Layers: []*pytorchv1.Layer{
			{Kind: &pytorchv1.Layer_Linear{Linear: &pytorchv1.Linear{OutFeatures: 8}}},
			{Kind: &pytorchv1.Layer_Activation{Activation: &pytorchv1.Activation{Name: "relu"}}},
			{Kind: &pytorchv1.Layer_Linear{Linear: &pytorchv1.Linear{OutFeatures: 3}}},
		},
	}))
	return lease.Own(ctx, built.Info.Model)
}

func train(ctx context.Context, lease *outboard.Lease, model *outboard.Resource) {
	ctx, scope := outboard.WithScope(ctx)
	defer scope.Close()
	training := pytorchv1.NewTrainingServiceClient(lease)
	sgd := &pytorchv1.SgdOptions{Lr: proto.Float64(0.1), Momentum: proto.Float64(0.9)}
	created := must(training.CreateOptimizer(ctx, &pytorchv1.CreateOptimizerRequest{
		Model:   model.Handle(),
		Options: &pytorchv1.OptimizerOptions{Kind: &pytorchv1.OptimizerOptions_Sgd{Sgd: sgd}},
	}))
	optimizer := lease.Own(ctx, created.Optimizer).Handle()
	step := &pytorchv1.TrainStepRequest{
		Optimizer: optimizer,
		Inputs:    []*outboardv1.Tensor{must(lease.Upload(ctx, x)).Tensor()},
		Target:    y,
		Loss:      &pytorchv1.Loss{Name: "cross_entropy"},
	}
	group := func() *pytorchv1.GroupState {
		request := &pytorchv1.GetOptimizerStateRequest{Optimizer: optimizer}
		return must(training.GetOptimizerState(ctx, request)).Groups[0]
	}
	twoSteps := func() {
		for i := 0; i < 2; i++ {
			lr := group().Lr
			fmt.Println("step", lr, must(training.TrainStep(ctx, step)).Loss)
		}
	}
	twoSteps()

	clone := proto.Clone(group().Options).(*pytorchv1.OptimizerOptions)
	clone.GetSgd().Lr, clone.GetSgd().Nesterov = proto.Float64(0.05), proto.Bool(true)
	fmt.Println("clone", clone.GetSgd().GetLr(), clone.GetSgd().GetMomentum())
	twoSteps() // The clone has no effect until it is assigned.
	assign := &pytorchv1.AssignOptionsRequest{Optimizer: optimizer, Options: clone}
	must(training.AssignOptions(ctx, assign))
	twoSteps()

	rate := &pytorchv1.SetLearningRateRequest{Optimizer: optimizer, Lr: 0.01}
	must(training.SetLearningRate(ctx, rate))
	twoSteps()
}

func stashMode(ctx context.Context, lease *outboard.Lease, model *outboard.Resource) {
	torch, modes := pytorchv1.NewPyTorchServiceClient(lease), pytorchv1.NewDispatchModeServiceClient(lease)
	run := &pytorchv1.RunModelRequest{Model: model.Handle(), Inputs: []*outboardv1.Tensor{x}}
	push := &pytorchv1.PushModeRequest{Kind: pytorchv1.ModeKind_MODE_KIND_TRACE}
	trace := lease.Own(ctx, must(modes.PushMode(ctx, push)).Mode.Handle)
	defer trace.Release()
	must(torch.RunModel(ctx, run))

	stash := must(modes.StashModes(ctx, &pytorchv1.StashModesRequest{}))
	guard := lease.Own(ctx, stash.Guard)
	fmt.Println("stashed", stash.Modes[0].Kind)
	must(torch.RunModel(ctx, run)) // The trace does not see this one.
	guard.Release()

	output := must(lease.Fetch(ctx, must(torch.RunModel(ctx, run)).Outputs[0]))
	must(modes.PopMode(ctx, &pytorchv1.PopModeRequest{}))
	fmt.Println("output", must(outboard.Elements[float32](output)))

	seen := must(modes.GetModeReport(ctx, &pytorchv1.GetModeReportRequest{Mode: trace.Handle()}))
	var names []string
	for _, op := range seen.Report.Ops {
		names = append(names, op.Name)
	}
	fmt.Println("traced", names)
}

func waitForEvent(ctx context.Context, lease *outboard.Lease) {
	devices := outboardv1.NewDeviceServiceClient(lease)
	for _, device := range must(devices.ListDevices(ctx, &outboardv1.ListDevicesRequest{})).Devices {
		fmt.Println("device", device.Name, device.GpuId)
	}

	ctx, scope := outboard.WithScope(ctx)
	defer scope.Close()
	streams := tensorflowv1.NewStreamServiceClient(lease)
	created := must(streams.CreateStream(ctx, &tensorflowv1.CreateStreamRequest{Device: "CPU:0"}))
	stream := lease.Own(ctx, created.Stream).Handle()
	op := &tensorflowv1.CallOpRequest{Name: "Softmax", Inputs: []*outboardv1.Tensor{x}, Stream: stream}
	pending := must(tensorflowv1.NewDeviceContextServiceClient(lease).CallOp(ctx, op)).Outputs[0]
	recorded := must(streams.RecordEvent(ctx, &tensorflowv1.RecordEventRequest{Stream: stream}))
	event := lease.Own(ctx, recorded.Event).Handle()

	wait := &tensorflowv1.WaitEventRequest{Event: event, Timeout: durationpb.New(time.Minute)}
	fmt.Println("event", must(streams.WaitEvent(ctx, wait)).Done)
	fmt.Println("softmax", must(outboard.Elements[float32](must(lease.Fetch(ctx, pending)))))
}

func partition(ctx context.Context, lease *outboard.Lease, path string) {
	stored := must(lease.UploadFile(ctx, path))
	defer stored.Release()
	request := &tflitev1.PartitionRequest{Question: &tflitev1.Question{
		Source:  &tflitev1.Question_File{File: stored.File()},
		Support: &tflitev1.Support{Delegate: "xnnpack"},
	}}
	plan := must(tflitev1.NewPartitionServiceClient(lease).Partition(ctx, request)).Plan
	for _, subset := range plan.Subsets {
		fmt.Println("subset", subset.Type.Number(), "nodes", subset.Nodes)
		fmt.Println("inputs", subset.InputTensors, "outputs", subset.OutputTensors)
	}
}

// editBatchNorm needs no lease.
func editBatchNorm(ctx context.Context, caffe *outboard.Worker) {
	text := &caffev1.Document_Text{Text: "use_global_stats: true moving_average_fraction: 0.9"}
	fraction := &fieldmaskpb.FieldMask{Paths: []string{"moving_average_fraction"}}
	edited := must(caffev1.NewMessageServiceClient(caffe).EditMessage(ctx, &caffev1.EditMessageRequest{
		Message: &caffev1.Document{Type: "BatchNormParameter", Content: text},
		Edits: []*caffev1.Edit{
			{Change: &caffev1.Edit_Assign{Assign: &caffev1.Assignment{Path: "eps", Value: "0.001"}}},
			{Change: &caffev1.Edit_Clear{Clear: fraction}},
		},
		Format: caffev1.Format_FORMAT_BINARY,
	}))

	var message caffev1.BatchNormParameter
	if err := proto.Unmarshal(edited.Message.GetBinary(), &message); err != nil {
		log.Fatal(err)
	}
	fmt.Println("eps", message.Eps != nil, message.GetEps())
	fmt.Println("fraction", message.MovingAverageFraction != nil, message.GetMovingAverageFraction())
	fmt.Println("bytes", proto.Size(&message))
}

func connect(variable string) *outboard.Worker {
	return must(outboard.Connect(os.Getenv(variable), outboard.Options{}))
}

// must keeps the example short. A service would branch on the error with errors.Is.
func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
