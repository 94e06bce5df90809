package outboard_test

// These run against real workers, in a folder of tiny models: see tests/languages/test_go.py.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"outboard"
)

var (
	ctx = context.Background()
	// Three examples of four numbers, and their classes.
	x = [][]float32{{0.5, -1, 2, 0.25}, {1.5, 0, -0.75, 1}, {-2, 0.5, 1, -0.5}}
	y = []int{0, 2, 1}
)

// Train on a table in a job, and call what it publishes.
func Example() {
	worker := connect("pytorch")
	defer worker.Close()

	jobs := worker.PyTorch()
	data := must(jobs.Dataset(ctx, "churn.csv", outboard.DatasetOptions{Label: "churned"}))
	job := must(jobs.Submit(ctx, "churn-1", outboard.JobOptions{Data: data, Epochs: 2, Publish: "churn"}))
	status := must(job.Wait(ctx))
	fmt.Println(status.State, status.Err())

	rows := outboard.Inputs{"age": []int{25, 60}, "plan": []string{"gold", "basic"}}
	fmt.Println(len(must(worker.Published("churn").Classify(ctx, rows))), "answers")
	// Output:
	// succeeded <nil>
	// 2 answers
}

func ExamplePublished_Embed() {
	worker := connect("pytorch")
	defer worker.Close()

	embedder := must(worker.Publish(ctx, "search", "embedder", outboard.PublishOptions{Engine: "eager"}))
	vectors := must(embedder.Embed(ctx, []string{"one", "two"}))
	fmt.Println(len(vectors), len(vectors[0]))
	// Output: 2 16
}

func ExampleModel_Run() {
	lease := openLease("tflite")
	defer lease.Close()

	model := must(lease.TFLite().Load(ctx, "net.tflite", outboard.TFLiteLoadOptions{}))
	output := must(model.Run(ctx, x)).Only()
	fmt.Println(output, len(must(outboard.Rows[float32](output))))
	// Output: float32[3 3] 3
}

func ExampleOptimizer_Fit() {
	lease := openLease("pytorch")
	defer lease.Close()

	torch := lease.PyTorch()
	model := must(torch.Load(ctx, "net.bundle", outboard.TorchLoadOptions{}))
	optimizer := must(torch.Optimizer(ctx, model, &outboard.AdamW{LR: 0.1}))
	epochs := must(optimizer.Fit(ctx, x, y, outboard.FitOptions{
		Loss: "cross_entropy", Epochs: 1000,
		OnProgress: func(progress outboard.FitProgress) error {
			if progress.Loss < 0.1 {
				return outboard.StopFit
			}
			return nil
		},
	}))
	metrics := must(model.Evaluate(ctx, x, y, outboard.EvaluateOptions{Loss: "cross_entropy"}))
	fmt.Println(len(epochs) < 1000, *metrics.Accuracy)
	// Output: true 1
}

func ExampleOptimizerOptions() {
	lease := openLease("pytorch")
	defer lease.Close()

	torch := lease.PyTorch()
	model := must(torch.Load(ctx, "net.bundle", outboard.TorchLoadOptions{}))
	sgd := must(torch.Optimizer(ctx, model, &outboard.SGD{LR: 0.1, Momentum: 0.9}))
	clone := must(sgd.Options(ctx)).Clone()
	clone.SetLR(0.05)
	check(sgd.SetOptions(ctx, clone))
	fmt.Println(must(sgd.GetLR(ctx)))
	// Output: 0.05
}

func ExampleStashGuard() {
	lease := openLease("pytorch")
	defer lease.Close()

	torch := lease.PyTorch()
	model := must(torch.Load(ctx, "net.bundle", outboard.TorchLoadOptions{}))
	trace := must(torch.Mode(ctx, outboard.ModeTrace))
	defer trace.Close()
	guard := must(torch.StashMode(ctx))
	must(model.Run(ctx, x))
	guard.Close()
	fmt.Println(guard.Mode.Kind, len(must(trace.Report(ctx)).Ops))
	// Output: trace 0
}

func ExampleStream() {
	lease := openLease("tensorflow")
	defer lease.Close()

	stream := must(lease.TensorFlow().Stream(ctx, "CPU:0"))
	onDevice := must(stream.Upload(ctx, x))
	product := must(stream.Op(ctx, "MatMul", onDevice, onDevice, outboard.Attributes{"transpose_b": true}))
	check(must(stream.Record(ctx, "done")).Wait(ctx))
	fmt.Println(must(product.Read(ctx)))
	// Output: float32[3 3]
}

func ExampleNodeSubset() {
	lease := openLease("tflite")
	defer lease.Close()

	model := must(lease.TFLite().Load(ctx, "net.tflite", outboard.TFLiteLoadOptions{}))
	plan := must(model.Partition(ctx, outboard.PartitionOptions{Ops: []string{"FULLY_CONNECTED"}}))
	fmt.Println(plan.Subsets[0].Type, plan.Subsets[0].Nodes)
	fmt.Println(len(must(plan.Split(ctx)).Manifest.Pieces))
	// Output:
	// partition [0]
	// 3
}

func ExampleCaffeMessage() {
	lease := openLease("caffe")
	defer lease.Close()

	norm := must(lease.Caffe().Message(ctx, "BatchNormParameter", ""))
	check(norm.Set(ctx, "eps", 0.001))
	copied := norm.Copy()
	check(norm.Clear(ctx, "eps"))
	fmt.Println(must(norm.Has(ctx, "eps")), must(copied.Get(ctx, "eps")))
	// Output: false 0.001
}

func ExampleWithScope() {
	lease := openLease("tflite")
	defer lease.Close()

	scoped, scope := outboard.WithScope(ctx)
	all := must(lease.Tensor(scoped, []float32{1, 2, 3, 4}))
	check(must(all.View(scoped, 1, 3)).Fill(scoped, 0))
	fmt.Println(must(outboard.Values[float32](must(all.Read(scoped)))))
	scope.Close()
	fmt.Println(must(lease.Memory(ctx)).LiveHandles)
	// Output:
	// [1 0 0 4]
	// 0
}

func ExampleError() {
	worker := connect("tflite")
	defer worker.Close()

	_, err := worker.Published("missing").Run(ctx, x)
	var failure *outboard.Error
	if errors.As(err, &failure) {
		fmt.Println(failure.Reason, errors.Is(err, outboard.ModelNotFound), errors.Is(err, outboard.ErrLeaseLost))
	}
	// Output: MODEL_NOT_FOUND true false
}

// connect reads the address from OUTBOARD_PYTORCH or the like, and the token from OUTBOARD_TOKEN.
func connect(worker string) *outboard.Worker {
	return must(outboard.Connect(os.Getenv("OUTBOARD_"+strings.ToUpper(worker)), outboard.Options{}))
}

func openLease(worker string) *outboard.Lease {
	return must(connect(worker).OpenLease(ctx, outboard.LeaseOptions{}))
}

// must and check keep the examples short. A service would return the error.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
