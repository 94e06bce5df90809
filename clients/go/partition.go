package outboard

import (
	"context"
	"time"

	tflitev1 "outboard/pb/tflite/v1"
	pb "outboard/pb/v1"
)

// Plan is how a delegate divides a TFLiteModel, which must not be released while this is used.
type Plan struct {
	PlanInfo
	model    *TFLiteModel
	question *tflitev1.Question
}

// Pieces are standalone TFLite models that, run in order, compute the whole.
type Pieces struct {
	Interpreter
	Manifest Manifest
}

// Partition returns the NodeSubsets that the runtime makes for a delegate.
func (m *TFLiteModel) Partition(ctx context.Context, options PartitionOptions) (*Plan, error) {
	question := &tflitev1.Question{Source: &tflitev1.Question_Model{Model: m.Handle()}}
	if err := encode(options, question); err != nil {
		return nil, err
	}
	reply, err := partitions(m.lease).Partition(ctx, &tflitev1.PartitionRequest{Question: question})
	if err != nil {
		return nil, err
	}
	return &Plan{decode[PlanInfo](reply.Plan), m, question}, nil
}

// Partitions returns how many of the subsets are delegated.
func (p *Plan) Partitions() (count int) {
	for _, subset := range p.Subsets {
		if subset.Type == SubsetPartition {
			count++
		}
	}
	return count
}

// Explain says why nodes stay on the CPU, what crosses each boundary, and what would help.
func (p *Plan) Explain(ctx context.Context) (Explanation, error) {
	reply, err := partitions(p.model.lease).Explain(ctx, &tflitev1.ExplainRequest{Question: p.question})
	return decode[Explanation](reply.GetExplanation()), err
}

// SaveHTML writes the report, with its advice, as one self-contained page.
func (p *Plan) SaveHTML(ctx context.Context, path string) error {
	if _, err := formatOf(path, "a page", "html", "htm"); err != nil {
		return err
	}
	request := &tflitev1.ExplainRequest{Question: p.question, Html: true, Name: p.model.source}
	reply, err := partitions(p.model.lease).Explain(ctx, request)
	if err != nil {
		return err
	}
	return p.model.lease.Save(ctx, reply.Html, path)
}

// Split makes a standalone model of each subset.
func (p *Plan) Split(ctx context.Context) (*Pieces, error) {
	return p.model.split(ctx, &tflitev1.SplitRequest{How: &tflitev1.SplitRequest_Plan{Plan: p.question}})
}

// SplitAt cuts the model at tensors, which are given by name or by number.
func (m *TFLiteModel) SplitAt(ctx context.Context, tensors ...string) (*Pieces, error) {
	how := &tflitev1.SplitRequest_Cuts{Cuts: &tflitev1.Cuts{Tensors: tensors}}
	return m.split(ctx, &tflitev1.SplitRequest{How: how})
}

// Split cuts the model into balanced segments.
func (m *TFLiteModel) Split(ctx context.Context, segments int) (*Pieces, error) {
	request := &tflitev1.SplitRequest{}
	given := struct {
		Segments *int `pb:"segments"`
	}{&segments}
	if err := encode(given, request); err != nil {
		return nil, err
	}
	return m.split(ctx, request)
}

// LoadPieces loads what Pieces.Save wrote.
func (t TFLite) LoadPieces(
	ctx context.Context, path string, options TFLiteLoadOptions,
) (_ *Pieces, err error) {
	request := &tflitev1.ImportPiecesRequest{Options: &tflitev1.InterpreterOptions{}}
	if err := encode(options, request.Options); err != nil {
		return nil, err
	}
	files := outgoing{lease: t.lease}
	defer files.close()
	if request.Archive, err = files.model(ctx, path); err != nil {
		return nil, err
	}
	reply, err := partitions(t.lease).ImportPieces(ctx, request)
	if err != nil {
		return nil, err
	}
	return newPieces(t.lease.Own(ctx, reply.Pieces), reply.Manifest), nil
}

// Time returns each piece's median time on the worker's CPU, on zeros. It resets their state.
func (p *Pieces) Time(ctx context.Context) ([]time.Duration, error) {
	reply, err := partitions(p.lease).TimePieces(ctx, &tflitev1.TimePiecesRequest{Pieces: p.Handle()})
	return convertEach(reply.GetSeconds(), func(seconds float64) time.Duration {
		return time.Duration(seconds * float64(time.Second))
	}), err
}

// Save writes the .tflite files and manifest.json: to a .zip, or else as a new folder.
func (p *Pieces) Save(ctx context.Context, path string) error {
	return p.lease.saveArchive(ctx, path, func() (*pb.File, error) {
		request := &tflitev1.ExportPiecesRequest{Pieces: p.Handle()}
		reply, err := partitions(p.lease).ExportPieces(ctx, request)
		return reply.GetArchive(), err
	})
}

func (m *TFLiteModel) split(ctx context.Context, request *tflitev1.SplitRequest) (*Pieces, error) {
	request.Model = m.Handle()
	reply, err := partitions(m.lease).Split(ctx, request)
	if err != nil {
		return nil, err
	}
	return newPieces(m.lease.Own(ctx, reply.Pieces), reply.Manifest), nil
}

func newPieces(resource *Resource, manifest *tflitev1.Manifest) *Pieces {
	p := &Pieces{Manifest: decode[Manifest](manifest)}
	spec := func(port Port) ArraySpec { return port.Info.Spec }
	inputs, outputs := convertEach(p.Manifest.Inputs, spec), convertEach(p.Manifest.Outputs, spec)
	p.Model = Model{resource, inputs, outputs, p.runner(TFLiteRunOptions{}), ""}
	return p
}

func partitions(lease *Lease) tflitev1.PartitionServiceClient {
	return tflitev1.NewPartitionServiceClient(lease)
}
