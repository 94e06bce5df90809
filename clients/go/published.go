package outboard

import (
	"context"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync/atomic"

	inferencev1 "outboard/pb/inference/v1"
	pb "outboard/pb/v1"
)

// Published is a published model's name, and perhaps a version. Its calls need no lease, are
// spread over the replicas, and are retried on another if one dies.
type Published struct {
	worker  *Worker
	name    string
	version string // Empty: the live one.
	isTable atomic.Bool
}

// PublishedInfo is what a replica says of a model.
type PublishedInfo struct {
	// Versions are those being served, oldest first.
	Versions        []int
	Inputs, Outputs []ArraySpec
	// Properties has such keys as "engine" and "task".
	Properties map[string]string
}

// InferOptions says how one call to a published model is made.
type InferOptions struct {
	// Outputs names those to return. Empty: all.
	Outputs []string
	// Calls with one SequenceID share a model's state, from SequenceStart to SequenceEnd. They keep
	// to one replica, and are not repeated.
	SequenceID                 string
	SequenceStart, SequenceEnd bool
}

// Classification is a classifier's answer for one input.
type Classification struct {
	// Label is the likeliest class.
	Label string
	// Score is its probability.
	Score float32
	// Scores has that of every class, in the order of the model's labels.
	Scores []float32
}

// Published names a model, at whichever version is live for each call. It makes no call.
func (w *Worker) Published(name string) *Published { return &Published{worker: w, name: name} }

// Publish stores a model as the next version of a name, and serves it on every replica. The source
// is "hf:NAME", "hf:NAME@REVISION", a folder, or a file, which goes with the weights and the .toml
// file that have its name.
func (w *Worker) Publish(
	ctx context.Context, name, source string, options PublishOptions,
) (_ *Published, err error) {
	request := &pb.PublishRequest{Name: name, Source: sourceName(source), Files: map[string]*pb.File{}}
	var paths members
	if !isHubName(source) {
		if paths, err = filesToPublish(source); err != nil {
			return nil, err
		}
	}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	lease, err := w.OpenLease(ctx, LeaseOptions{})
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	files := outgoing{lease: lease}
	if isHubName(source) {
		if request.Pretrained, err = files.model(ctx, source); err != nil {
			return nil, err
		}
	}
	for _, name := range sortedKeys(paths) {
		if request.Files[name], err = files.file(ctx, paths[name], false); err != nil {
			return nil, err
		}
	}
	return lease.publish(ctx, request)
}

// ListModels describes the published model of a name, or with an empty name all of them.
func (w *Worker) ListModels(ctx context.Context, name string) (ModelList, error) {
	reply, err := pb.NewPublishServiceClient(w).ListModels(ctx, &pb.ListModelsRequest{Name: name})
	return decode[ModelList](reply), err
}

func (l *Lease) publish(ctx context.Context, request *pb.PublishRequest) (*Published, error) {
	if request.Author == "" {
		request.Author, _ = os.Hostname()
		if me, err := user.Current(); err == nil { // A container's user may have no name.
			request.Author = me.Username + "@" + request.Author
		}
	}
	reply, err := pb.NewPublishServiceClient(l).Publish(ctx, request)
	if err != nil {
		return nil, err
	}
	l.worker.warn("the model "+request.Name, reply.Warnings)
	return l.worker.Published(request.Name).At(int(reply.Version)), nil
}

// At names one version of the model. It makes no call.
func (p *Published) At(version int) *Published {
	return &Published{worker: p.worker, name: p.name, version: strconv.Itoa(version)}
}

// Name returns what callers name.
func (p *Published) Name() string { return p.name }

// Version returns the version that calls go to, or 0 if each goes to the live one.
func (p *Published) Version() int { return versionNumber(p.version) }

// Run computes the outputs. The type Inputs says what it takes.
func (p *Published) Run(ctx context.Context, inputs any) (Outputs, error) {
	return p.RunWith(ctx, inputs, InferOptions{})
}

// RunWith is Run for some of the outputs, or for a model with state.
func (p *Published) RunWith(ctx context.Context, inputs any, options InferOptions) (Outputs, error) {
	request := &inferencev1.ModelInferRequest{ModelName: p.name, ModelVersion: p.version}
	options.addTo(request)
	if columns, changed := filled(inputs); changed {
		if !p.isTable.Load() { // Only a missing value makes it worth asking.
			info, err := p.Info(ctx)
			if err != nil {
				return nil, err
			}
			p.isTable.Store(isTableTask(info.Properties["task"]))
		}
		if p.isTable.Load() {
			inputs = columns
		}
	}
	tensors, err := operands(inputs)
	if err == nil {
		tensors, err = p.worker.infer(ctx, request, tensors)
	}
	if err != nil {
		return nil, err
	}
	outputs := make(Outputs, len(tensors))
	for _, tensor := range tensors {
		outputs[tensor.Name] = arrayOf(tensor)
	}
	return outputs, nil
}

// Embed returns an embedding for each text.
func (p *Published) Embed(ctx context.Context, texts []string) ([][]float32, error) {
	outputs, err := p.runTask(ctx, Inputs{"text": texts}, "embedding")
	if err != nil {
		return nil, err
	}
	return Rows[float32](outputs["embedding"])
}

// Classify returns an answer for each of some texts ([]string), of some pictures' files ([][]byte),
// or of a table's rows (Inputs, with a slice for each column). A missing value is nil, in a []any
// or a slice of pointers.
func (p *Published) Classify(ctx context.Context, inputs any) ([]Classification, error) {
	outputs, err := p.runTask(ctx, inputs, "label", "score", "scores")
	if err != nil {
		return nil, err
	}
	labels, err := Values[string](outputs["label"])
	if err != nil {
		return nil, err
	}
	best, err := Values[float32](outputs["score"])
	if err != nil {
		return nil, err
	}
	all, err := Rows[float32](outputs["scores"])
	if err != nil {
		return nil, err
	}
	if len(best) != len(labels) || len(all) != len(labels) {
		return nil, invalid("the model %s does not give a score for each label; use Run", p.name)
	}
	answers := make([]Classification, len(labels))
	for i, label := range labels {
		answers[i] = Classification{label, best[i], all[i]}
	}
	return answers, nil
}

// Rerank returns how well each text answers a query, in the order of the texts. Higher is better.
func (p *Published) Rerank(ctx context.Context, query string, texts []string) ([]float32, error) {
	queries := convertEach(texts, func(string) string { return query })
	outputs, err := p.runTask(ctx, Inputs{"query": queries, "text": texts}, "score")
	if err != nil {
		return nil, err
	}
	return Values[float32](outputs["score"])
}

// Info returns the model's versions, inputs and outputs.
func (p *Published) Info(ctx context.Context) (PublishedInfo, error) {
	request := &inferencev1.ModelMetadataRequest{Name: p.name, Version: p.version}
	reply, err := inferencev1.NewGRPCInferenceServiceClient(p.worker).ModelMetadata(ctx, request)
	return PublishedInfo{
		Versions:   convertEach(reply.GetVersions(), versionNumber),
		Inputs:     convertEach(reply.GetInputs(), specOf),
		Outputs:    convertEach(reply.GetOutputs(), specOf),
		Properties: reply.GetProperties(),
	}, err
}

// IsReady reports whether a replica can take a call to the model.
func (p *Published) IsReady(ctx context.Context) (bool, error) {
	request := &inferencev1.ModelReadyRequest{Name: p.name, Version: p.version}
	reply, err := inferencev1.NewGRPCInferenceServiceClient(p.worker).ModelReady(ctx, request)
	return reply.GetReady(), err
}

// Rollback makes p's version the live one on every replica, or if it has none, the highest below
// the live one. It returns the number. To choose, call At first.
func (p *Published) Rollback(ctx context.Context) (int, error) {
	request := &pb.RollBackModelRequest{Name: p.name}
	if p.version != "" && p.Version() < 1 { // The worker would take zero for "the one before".
		return 0, invalid("cannot roll back to version %s", p.version)
	}
	request.Version = uint64(p.Version())
	reply, err := pb.NewPublishServiceClient(p.worker).RollBackModel(ctx, request)
	return int(reply.GetVersion()), err
}

// Remove deletes p's version from the store for good, or if it has none, every version. It returns
// their numbers.
func (p *Published) Remove(ctx context.Context) ([]int, error) {
	request := &pb.RemoveModelRequest{Name: p.name}
	if version := uint64(p.Version()); p.version != "" {
		request.Version = &version
	}
	reply, err := pb.NewPublishServiceClient(p.worker).RemoveModel(ctx, request)
	return convertEach(reply.GetVersions(), func(version uint64) int { return int(version) }), err
}

// runTask is Run for a model that must have these outputs.
func (p *Published) runTask(ctx context.Context, inputs any, names ...string) (Outputs, error) {
	outputs, err := p.Run(ctx, inputs)
	for _, name := range names {
		if err == nil && outputs[name] == nil {
			given := strings.Join(sortedKeys(outputs), ", ")
			err = invalid("the model %s gives %s, and no %s; use Run", p.name, given, name)
		}
	}
	return outputs, err
}

func versionNumber(text string) int {
	number, _ := strconv.Atoi(text)
	return number
}
