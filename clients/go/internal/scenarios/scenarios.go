package main

// These follow python.py line by line.

import (
	"context"
	"encoding/hex"
	"os"
	"strconv"
	"time"

	"outboard"
)

var scenarios = map[string]func(*stage) any{
	"pytorch_model":      pytorchModel,
	"tensorflow_model":   tensorflowModel,
	"tflite_model":       tfliteModel,
	"caffe_net":          caffeNet,
	"plain_numbers":      plainNumbers,
	"conversions":        conversions,
	"protected_files":    protectedFiles,
	"fit":                fit,
	"optimizer_options":  optimizerOptions,
	"stash_guard":        stashGuard,
	"closed_fake_mode":   closedFakeMode,
	"streams_and_events": streamsAndEvents,
	"node_subsets":       nodeSubsets,
	"caffe_message":      caffeMessage,
	"versions":           versions,
	"sequence":           sequence,
	"replica_dies":       replicaDies,
	"tasks":              tasks,
	"hub":                hub,
	"picture_data_set":   pictureDataSet,
	"table_job":          tableJob,
	"stopped_job":        stoppedJob,
	"interrupted_watch":  interruptedWatch,
	"restart":            restart,
	"lost_reply":         lostReply,
	"timed_out_call":     timedOutCall,
	"long_call":          longCall,
}

const crossEntropy = "cross_entropy"

var (
	x     = [][]float64{{0.5, -1, 2, 0.25}, {1.5, 0, -0.75, 1}, {-2, 0.5, 1, -0.5}}
	y     = []float64{0, 2, 1}
	texts = []string{"Where is my refund?", "the parcel is late, très late"}

	ce       = outboard.StepOptions{Loss: crossEntropy}
	defaults = outboard.PublishOptions{}
)

func loadTorch(torch outboard.PyTorch, path string) *outboard.TorchModel {
	return must(torch.Load(ctx, path, outboard.TorchLoadOptions{}))
}

func loadTFLite(lease *outboard.Lease, path string) *outboard.TFLiteModel {
	return must(lease.TFLite().Load(ctx, path, outboard.TFLiteLoadOptions{}))
}

func answers(classified []outboard.Classification, err error) []list {
	return each(must(classified, err), func(c outboard.Classification) list {
		return list{c.Label, c.Score, c.Scores}
	})
}

// A model on each worker.

func pytorchModel(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model := loadTorch(torch, s.file("net.bundle"))
	check(model.Save(ctx, s.out("copy.bundle")))
	return result{
		"inputs":    each(model.Inputs, func(i outboard.ArraySpec) list { return list{i.Name, i.DType, i.Shape} }),
		"output":    only(model.Run(ctx, x)),
		"saved":     only(loadTorch(torch, s.out("copy.bundle")).Run(ctx, x)),
		"published": only(must(model.Publish(ctx, s.name, defaults)).Run(ctx, x)),
		"misnamed":  reason(model.Save(ctx, s.out("copy.csv"))),
	}
}

func tensorflowModel(s *stage) any {
	tf := s.lease("tensorflow").TensorFlow()
	model := must(tf.Load(ctx, s.file("net.onnx"), outboard.TensorFlowLoadOptions{}))
	check(model.Save(ctx, s.out("folder")))
	return result{
		"output":    only(model.Run(ctx, x)),
		"saved":     only(must(tf.Load(ctx, s.out("folder"), outboard.TensorFlowLoadOptions{})).Run(ctx, x)),
		"published": only(must(model.Publish(ctx, s.name, defaults)).Run(ctx, x)),
	}
}

func tfliteModel(s *stage) any {
	worker := s.connect("tflite")
	model := loadTFLite(open(worker), s.file("net.tflite"))
	served := must(model.Publish(ctx, s.name, defaults))
	origin := must(worker.ListModels(ctx, s.name)).Models[0].Versions[0].Provenance
	return result{
		"output":     only(model.Run(ctx, x)),
		"published":  only(served.Run(ctx, x)),
		"provenance": list{origin.Source, origin.Author},
	}
}

func caffeNet(s *stage) any {
	worker := s.connect("caffe")
	caffe := open(worker).Caffe()
	net := must(caffe.Load(ctx, s.file("net.prototxt"), outboard.CaffeLoadOptions{Weights: s.file("net.caffemodel")}))
	edited := must(net.Edit(ctx, map[string]any{"eps": 0.5}, outboard.CaffeEditOptions{Layers: []string{"norm"}}))
	definition, weights := s.out("copy.prototxt"), s.out("copy.caffemodel")
	check(edited.Save(ctx, definition, weights))
	return result{
		"layers":     each(net.Layers, func(l outboard.CaffeLayer) list { return list{l.Name, l.Type} }),
		"eps":        must(edited.BatchNorms(ctx))["norm"].Eps,
		"output":     only(net.Run(ctx, x)),
		"saved":      only(must(caffe.Load(ctx, definition, outboard.CaffeLoadOptions{Weights: weights})).Run(ctx, x)),
		"published":  only(must(net.Publish(ctx, s.name, defaults)).Run(ctx, x)),
		"from_files": only(must(worker.Publish(ctx, s.name, definition, defaults)).Run(ctx, x)),
	}
}

func plainNumbers(s *stage) any {
	model := loadTorch(s.lease("pytorch").PyTorch(), s.file("lookup.bundle"))
	served := must(model.Publish(ctx, s.name, defaults))
	whole, fraction := [][]float64{{2, 0}}, [][]float64{{2.5, 0}}
	return result{
		"leased":    only(model.Run(ctx, whole)),
		"published": only(served.Run(ctx, whole)),
		"fraction":  list{reasonOf(model.Run(ctx, fraction)), reasonOf(served.Run(ctx, fraction))},
		"booleans":  only(served.Run(ctx, [][]bool{{true, false}})),
		"ragged":    reasonOf(served.Run(ctx, [][]float64{{2, 0}, {1}})),
	}
}

func loadNet(s *stage) *outboard.CaffeNet {
	options := outboard.CaffeLoadOptions{Weights: s.file("net.caffemodel")}
	return must(s.lease("caffe").Caffe().Load(ctx, s.file("net.prototxt"), options))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func conversions(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	must(loadTorch(torch, s.file("split.onnx")).ToONNX(ctx, s.out("torch.onnx"), outboard.VerifyOptions{}))
	tf := s.lease("tensorflow").TensorFlow()
	model := must(tf.Load(ctx, s.file("split.onnx"), outboard.TensorFlowLoadOptions{}))
	variables := must(must(tf.Load(ctx, s.file("other.onnx"), outboard.TensorFlowLoadOptions{})).ReadVariables(ctx))
	check(model.AssignVariables(ctx, variables))
	shapes := []outboard.ArraySpec{{Name: "input", Shape: []int64{3, 4}}}
	must(model.ToTFLite(ctx, s.out("other.tflite"), outboard.TFLiteConversionOptions{InputShapes: shapes}))
	folded := must(must(loadNet(s).Deploy(ctx)).FoldBatchNorm(ctx, outboard.VerifyOptions{}))
	must(folded.ToONNX(ctx, s.out("caffe.onnx"), outboard.CaffeONNXOptions{}))
	return result{
		"torch":     only(loadTorch(torch, s.out("torch.onnx")).Run(ctx, x)),
		"variables": len(variables),
		"assigned":  only(model.RunSignature(ctx, model.Info.DefaultSignature, x)),
		"tflite":    only(loadTFLite(s.lease("tflite"), s.out("other.tflite")).Run(ctx, x)),
		"folded":    list{len(folded.Layers), only(folded.Run(ctx, x))},
		"written":   exists(s.out("caffe.onnx")),
	}
}

func protectedFiles(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model := loadTorch(torch, s.file("net.bundle"))
	optimizer := must(torch.Optimizer(ctx, model, &outboard.SGD{LR: 0.1}))
	reasons := list{
		reason(model.Save(ctx, s.out("model"))),
		reason(model.Save(ctx, s.out("model"))),
		reason(optimizer.SaveCheckpoint(ctx, s.out("run.pt"))),
		reason(optimizer.SaveCheckpoint(ctx, s.out("run.pt"))),
		reasonOf(model.ToONNX(ctx, s.out("exported"), outboard.VerifyOptions{})),
		reason(model.SaveWeights(ctx, s.out("model"))),
		reason(optimizer.SaveCheckpoint(ctx, s.out("model"))),
		reason(model.Save(ctx, s.out("exported"))),
	}
	err := loadNet(s).Save(ctx, s.out("none/net.prototxt"), s.out("net.caffemodel"))
	return result{"reasons": reasons, "net": list{err != nil, exists(s.out("net.caffemodel"))}}
}

// Training on a lease.

func fit(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model := loadTorch(torch, s.file("net.bundle"))
	optimizer := must(torch.Optimizer(ctx, model, &outboard.AdamW{LR: 0.01, Betas: []float64{0.8, 0.9}}))
	check(torch.Seed(ctx, 7))
	first := must(optimizer.Fit(ctx, repeat(x, 15), repeat(y, 15), outboard.FitOptions{Loss: crossEntropy}))[0]
	check(optimizer.SaveCheckpoint(ctx, s.out("run.ckpt")))
	later := must(optimizer.Fit(ctx, repeat(x, 15), repeat(y, 15), outboard.FitOptions{
		Loss: crossEntropy, Epochs: 2, BatchSize: outboard.FullBatch, Shuffle: outboard.Bool(false),
		Validation: outboard.Examples{Inputs: x, Target: y},
	}))
	evaluate := func() outboard.Metrics {
		return must(model.Evaluate(ctx, x, y, outboard.EvaluateOptions{Loss: crossEntropy}))
	}
	trained := evaluate()
	check(optimizer.LoadCheckpoint(ctx, s.out("run.ckpt"), outboard.CheckpointOptions{}))
	return result{
		"first":    list{first.Batches, first.Loss},
		"later":    each(later, func(e outboard.FitProgress) list { return list{e.Batches, e.Loss, e.Validation.Loss} }),
		"trained":  list{trained.Loss, trained.Accuracy},
		"restored": list{must(optimizer.State(ctx)).Steps, evaluate().Loss},
	}
}

// The five native concepts.

func optimizerOptions(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model := loadTorch(torch, s.file("net.bundle"))
	optimizer := must(torch.Optimizer(ctx, model, &outboard.SGD{LR: 0.1, Momentum: 0.9}))
	var steps []list
	step := func() {
		steps = append(steps, list{must(optimizer.GetLR(ctx)), must(optimizer.TrainStep(ctx, x, y, ce)).Loss})
	}
	step()
	options := must(optimizer.Options(ctx))
	clone := options.Clone().(*outboard.SGD)
	clone.SetLR(0.05)
	clone.Nesterov = true
	step()
	check(optimizer.SetOptions(ctx, clone))
	step()
	check(optimizer.SetLR(ctx, 0.01))
	step()
	step()
	return result{"steps": steps, "options": list{options.GetLR(), clone.GetLR(), clone.Momentum}}
}

func stashGuard(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model, stacks := loadTorch(torch, s.file("net.bundle")), list{}
	look := func() {
		stacks = append(stacks, each(must(torch.Modes(ctx)), func(m *outboard.Mode) any { return m.Kind }))
	}
	flops, trace := must(torch.Mode(ctx, outboard.ModeFlops)), must(torch.Mode(ctx, outboard.ModeTrace))
	must(model.Run(ctx, x))
	guard := must(torch.StashMode(ctx))
	look()
	must(model.Run(ctx, x))
	guard.Close()
	look()
	ops := each(must(trace.Report(ctx)).Ops, func(op outboard.OpRecord) string { return op.Name })
	trace.Close()
	flops.Close()
	look()
	return result{"stashed": guard.Mode.Kind, "stacks": stacks, "ops": ops}
}

func closedFakeMode(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	optimizer := must(torch.Optimizer(ctx, loadTorch(torch, s.file("net.bundle")), &outboard.SGD{LR: 0.1}))
	fake := must(torch.Mode(ctx, outboard.ModeFake))
	dry := must(optimizer.TrainStep(ctx, x, y, ce))
	fake.Close()
	first := must(optimizer.TrainStep(ctx, x, y, ce))
	scoped, scope := outboard.WithScope(ctx)
	must(torch.Mode(scoped, outboard.ModeFake))
	scope.Close()
	second := must(optimizer.TrainStep(ctx, x, y, ce))
	return result{"updated": list{dry.Updated, first.Updated}, "losses": list{first.Loss, second.Loss}}
}

func streamsAndEvents(s *stage) any {
	tf := s.lease("tensorflow").TensorFlow()
	devices := must(tf.Configure(ctx, outboard.DeviceOptions{CPUs: 2}))
	first, second := must(tf.Stream(ctx, "CPU:0")), must(tf.Stream(ctx, "CPU:1"))
	narrow := each(x, func(row []float64) []float32 {
		return each(row, func(value float64) float32 { return float32(value) })
	})
	onDevice := must(tf.Context("CPU:0").Upload(ctx, narrow))
	product := must(first.Op(ctx, "MatMul", onDevice, onDevice, outboard.Attributes{"transpose_b": true}))
	multiplied := must(first.Record(ctx, "multiplied"))
	check(second.WaitFor(ctx, multiplied))
	pending := must(second.Op(ctx, "Softmax", must(second.Copy(ctx, product, "CPU:1"))))
	event := must(second.Record(ctx, "done"))
	check(event.Wait(ctx))
	var watched []string
	check(tf.Watch(ctx, func(status outboard.EventStatus) error {
		watched = append(watched, status.Label)
		return nil
	}))
	return result{
		"devices": each(devices, func(d outboard.Device) list { return list{d.Name, d.GPUID} }),
		"done":    must(event.Query(ctx)).Done,
		"later":   must(event.Since(ctx, multiplied)) > 0,
		"watched": watched,
		"softmax": must(outboard.Values[float32](must(pending.Read(ctx)))),
	}
}

func nodeSubsets(s *stage) any {
	lease := s.lease("tflite")
	model := loadTFLite(lease, s.file("net.tflite"))
	plan := must(model.Partition(ctx, outboard.PartitionOptions{Ops: []string{"FULLY_CONNECTED"}}))
	check(must(plan.Split(ctx)).Save(ctx, s.out("pieces")))
	pieces := must(lease.TFLite().LoadPieces(ctx, s.out("pieces"), outboard.TFLiteLoadOptions{}))
	return result{
		"subsets": each(plan.Subsets, func(n outboard.NodeSubset) list {
			return list{n.Type == outboard.SubsetPartition, n.Nodes, n.InputTensors, n.OutputTensors}
		}),
		"on_cpu": each(must(plan.Explain(ctx)).CPUNodes, func(n outboard.CPUNode) string { return n.Op }),
		"pieces": len(pieces.Manifest.Pieces),
		"cut":    len(must(model.SplitAt(ctx, strconv.Itoa(plan.Subsets[0].OutputTensors[0]))).Manifest.Pieces),
		"output": only(pieces.Run(ctx, x)),
	}
}

func caffeMessage(s *stage) any {
	caffe := s.lease("caffe").Caffe()
	original := must(caffe.Message(ctx, "BatchNormParameter", "use_global_stats: true moving_average_fraction: 0.9"))
	edited := original.Copy()
	check(edited.Set(ctx, "eps", 0.001))
	check(edited.Clear(ctx, "moving_average_fraction"))
	state := must(edited.Read(ctx))
	check(original.Swap(ctx, edited, "eps"))
	check(edited.MergeFrom(ctx, must(caffe.Message(ctx, edited.Type(), "moving_average_fraction: 0.5"))))
	return result{
		"fields":    each(state.Fields, func(f outboard.FieldState) list { return list{f.Name, f.Present, f.Value} }),
		"byte_size": state.ByteSize,
		"original":  string(must(original.Serialize(ctx, outboard.CaffeText))),
		"edited":    hex.EncodeToString(must(edited.Serialize(ctx, outboard.CaffeBinary))),
	}
}

// Published models.

func versions(s *stage) any {
	worker := s.connect("tflite")
	numbers := each([]string{"net.tflite", "other.tflite"}, func(file string) int {
		return must(worker.Publish(ctx, s.name, s.file(file), defaults)).Version()
	})
	served := worker.Published(s.name)
	r := result{"numbers": numbers, "newest": only(served.Run(ctx, x))}
	r["rolled_back"] = must(served.Rollback(ctx))
	r["live"] = only(served.Run(ctx, x))
	r["named"] = only(served.At(2).Run(ctx, x))
	listed := must(worker.ListModels(ctx, s.name)).Models[0]
	r["listed"] = list{listed.LiveVersion, each(listed.Versions, func(v outboard.ListedVersion) int { return v.Version })}
	r["removed"] = must(served.Remove(ctx))
	r["gone"] = reasonOf(served.Run(ctx, x))
	return r
}

func sequence(s *stage) any {
	served := s.connect("pytorch").Published("sum")
	steps := [][2]bool{{true, false}, {false, false}, {false, true}, {true, true}}
	return each(steps, func(step [2]bool) []float32 {
		options := outboard.InferOptions{SequenceID: s.name, SequenceStart: step[0], SequenceEnd: step[1]}
		return only(served.RunWith(ctx, []int{1}, options))
	})
}

func replicaDies(s *stage) any {
	served := s.connect("tflite").Published("net")
	call := func(int) []float32 { return only(served.Run(ctx, x)) }
	before := each(make([]int, 8), call)
	s.ask("check that both answered", 0)
	s.ask("kill one", 0)
	return append(before, each(make([]int, 8), call)...)
}

func tasks(s *stage) any {
	worker := s.connect("pytorch")
	embedder := must(worker.Publish(ctx, s.name, s.file("embedder"), outboard.PublishOptions{Engine: "eager"}))
	pictures := [][]byte{must(os.ReadFile(s.file("pets/cat/0.png"))), must(os.ReadFile(s.file("pets/dog/0.png")))}
	embeddings := must(embedder.Embed(ctx, texts))
	r := result{
		"embed":      append(embeddings[0], embeddings[1]...),
		"classify":   answers(worker.Published("classifier").Classify(ctx, texts)),
		"rerank":     must(worker.Published("reranker").Rerank(ctx, "my refund", texts)),
		"pictures":   answers(worker.Published("pictures").Classify(ctx, pictures)),
		"wrong_task": reasonOf(embedder.Classify(ctx, texts)),
		"no_table":   reasonOf(embedder.Run(ctx, outboard.Inputs{"text": list{"a", nil}})),
	}
	must(embedder.Remove(ctx))
	return r
}

func hub(s *stage) any {
	worker := s.connect("pytorch")
	var reports []bool
	noted := outboard.WithProgress(ctx, func(done, total int64) { reports = append(reports, done == total) })
	data := must(worker.PyTorch().Dataset(ctx, s.file("tickets.csv"), outboard.DatasetOptions{Text: "body", Label: "team"}))
	torch := open(worker).PyTorch()
	cached := only(loadTorch(torch, s.file("cached")).Run(ctx, texts))
	loaded := only(must(torch.Load(noted, "hf:loaded/"+s.name, outboard.TorchLoadOptions{})).Run(ctx, texts))
	first := reports[len(reports)-1]
	reports = nil
	options := outboard.JobOptions{Model: "hf:tuned/" + s.name, Task: "text-classification", Data: data}
	must(must(worker.PyTorch().Submit(noted, s.name, options)).Cancel(ctx))
	return result{"cached": cached, "loaded": loaded, "reported": list{first, reports[len(reports)-1]}}
}

// Data sets and jobs.

func pictureDataSet(s *stage) any {
	jobs := s.connect("pytorch").PyTorch()
	var reports []bool
	noted := outboard.WithProgress(ctx, func(done, total int64) { reports = append(reports, done == total) })
	data := must(jobs.Dataset(noted, s.file("pets"), outboard.DatasetOptions{}))
	classes := result{}
	for _, class := range data.Classes {
		classes[class.Name] = class.Rows
	}
	r := result{"id": data.ID, "rows": data.Rows, "classes": classes, "sent": reports[len(reports)-1]}
	reports = nil
	r["same"] = must(jobs.Dataset(noted, s.file("pets"), outboard.DatasetOptions{})).ID == data.ID
	r["sent_again"] = len(reports) > 0
	check(data.Delete(ctx))
	r["deleted"] = reasonOf(jobs.StoredDataset(ctx, data.ID))
	return r
}

func tableJob(s *stage) any {
	worker := s.connect("pytorch")
	jobs := worker.PyTorch()
	data := must(jobs.Dataset(ctx, s.file("churn.csv"), outboard.DatasetOptions{Label: "churned"}))
	options := outboard.JobOptions{
		Epochs: 2, BatchSize: 8, Validation: outboard.Float(0.25), Seed: 1, Threads: 1,
		Data: data, Optimizer: &outboard.AdamW{LR: 0.01}, Publish: s.name,
	}
	must(jobs.Submit(ctx, s.name, options))
	status := must(jobs.Job(s.name).Wait(ctx))
	check(must(jobs.Submit(ctx, s.name, options)).Save(ctx, s.out("tuned.bundle")))
	rows := outboard.Inputs{"age": []*int{outboard.Int(25), nil, outboard.Int(60)}, "plan": list{"gold", "basic", nil}}
	noPlan := outboard.Inputs{"age": []int{1}, "plan": []*string{nil}}
	listed := must(jobs.Jobs(ctx, s.name))
	saved := must(loadTorch(open(worker).PyTorch(), s.out("tuned.bundle")).Run(ctx, rows))
	return result{
		"status":    list{status.State, status.Step, status.PublishedVersion},
		"losses":    each(status.History, func(e outboard.EpochReport) float64 { return e.Loss }),
		"accuracy":  status.Validation.Accuracy,
		"listed":    len(listed) == 1 && listed[0].Name == s.name,
		"another":   reasonOf(jobs.Submit(ctx, s.name, outboard.JobOptions{Data: data, Epochs: 3})),
		"published": answers(worker.Published(s.name).Classify(ctx, rows)),
		"no_plan":   answers(worker.Published(s.name).Classify(ctx, noPlan)),
		"misnamed":  reason(jobs.Job(s.name).Save(ctx, s.out("tuned.safetensors"))),
		"saved":     must(outboard.Values[float32](saved["scores"])),
	}
}

func stoppedJob(s *stage) any {
	jobs := s.connect("pytorch").PyTorch()
	data := must(jobs.Dataset(ctx, s.file("arrays.npz"), outboard.DatasetOptions{}))
	job := must(jobs.Submit(ctx, s.name, outboard.JobOptions{
		Data: data, Model: s.file("net.bundle"), Optimizer: &outboard.SGD{LR: 0.1}, Epochs: 1e7, Loss: crossEntropy,
	}))
	cutAt := 0
	status := must(job.Watch(ctx, func(status outboard.JobStatus) (err error) {
		if cutAt == 0 && status.Step > 0 {
			cutAt = status.Step
			s.ask("cut the connections", 0)
		} else if cutAt > 0 && status.Step > cutAt {
			_, err = job.Stop(ctx)
		}
		return err
	}))
	check(job.Delete(ctx))
	return result{"status": list{status.State, status.Stopped}, "deleted": reasonOf(job.Status(ctx))}
}

// Faults.

func interruptedWatch(s *stage) any {
	var states list
	must(s.connect("pytorch").PyTorch().Job(s.name).Watch(ctx, func(status outboard.JobStatus) error {
		states = append(states, status.State)
		return nil
	}))
	return states
}

func restart(s *stage) any {
	worker := s.connect("tflite")
	model := loadTFLite(open(worker), s.file("net.tflite"))
	served := must(model.Publish(ctx, s.name, defaults))
	s.ask("restart", 0)
	r := result{"published": only(served.Run(ctx, x)), "old_lease": reasonOf(model.Run(ctx, x))}
	r["new_lease"] = only(loadTFLite(open(worker), s.file("net.tflite")).Run(ctx, x))
	return r
}

func lostReply(s *stage) any {
	torch := s.lease("pytorch").PyTorch()
	model := loadTorch(torch, s.file("net.bundle"))
	optimizer := must(torch.Optimizer(ctx, model, &outboard.SGD{LR: 0.1}))
	s.ask("lose a reply", 0)
	step := must(optimizer.TrainStep(ctx, x, y, ce))
	s.ask("lose a reply", 0)
	version := must(model.Publish(ctx, s.name, defaults)).Version()
	return result{"loss": step.Loss, "steps": must(optimizer.State(ctx)).Steps, "version": version}
}

func timedOutCall(s *stage) any {
	lease := s.lease("tflite")
	pid := must(lease.Info(ctx)).LeasePID
	s.ask("freeze", pid)
	brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	failure := reasonOf(lease.TFLite().Load(brief, s.file("net.tflite"), outboard.TFLiteLoadOptions{}))
	s.ask("thaw", pid)
	return result{"reason": failure, "handles": must(lease.Memory(ctx)).LiveHandles}
}

func longCall(s *stage) any {
	lease := open(s.connectWith("tflite", outboard.Options{RetryFor: -1}))
	model := loadTFLite(lease, s.file("net.tflite"))
	s.ask("freeze for a while", must(lease.Info(ctx)).LeasePID)
	return only(model.Run(ctx, x))
}
