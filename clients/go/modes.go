package outboard

import (
	"context"

	pytorchv1 "outboard/pb/pytorch/v1"
)

// Mode is a TorchDispatchMode, which sees every operator of its lease.
type Mode struct {
	*Resource
	Kind ModeKind
}

// ModeOptions describes a new Mode.
type ModeOptions struct {
	// MaxOps is the most operators that a trace records, up to 100,000. Zero: 10,000.
	MaxOps int `pb:"max_ops"`
}

// StashGuard holds dispatch modes off the stack.
type StashGuard struct {
	*Resource
	// Mode is the one that was current.
	Mode *Mode
	// Modes is all that it holds, from the bottom up.
	Modes []*Mode
}

// Mode pushes a dispatch mode, which stays on the stack until it or its Scope is closed, or it is
// popped.
func (p PyTorch) Mode(ctx context.Context, kind ModeKind) (*Mode, error) {
	return p.ModeWith(ctx, kind, ModeOptions{})
}

// ModeWith is Mode with options.
func (p PyTorch) ModeWith(ctx context.Context, kind ModeKind, options ModeOptions) (_ *Mode, err error) {
	request := &pytorchv1.PushModeRequest{}
	if request.Kind, err = encodeEnum[pytorchv1.ModeKind](kind); err != nil {
		return nil, err
	}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	reply, err := pytorchv1.NewDispatchModeServiceClient(p.lease).PushMode(ctx, request)
	if err != nil {
		return nil, err
	}
	mode := &Mode{p.lease.Own(ctx, reply.Mode.Handle), kind}
	p.lease.modes.Range(func(id, other any) bool {
		if other.(*Mode).References() == 0 {
			p.lease.modes.Delete(id)
		}
		return true
	})
	p.lease.modes.Store(mode.id, mode)
	return mode, nil
}

// PopMode takes the current mode off the stack. Its report can be read until it is closed.
func (p PyTorch) PopMode(ctx context.Context) (*Mode, error) {
	request := &pytorchv1.PopModeRequest{}
	reply, err := pytorchv1.NewDispatchModeServiceClient(p.lease).PopMode(ctx, request)
	if err != nil {
		return nil, err
	}
	return p.known(reply.Mode), nil
}

// Modes returns the stack, whose last mode is the current one.
func (p PyTorch) Modes(ctx context.Context) ([]*Mode, error) {
	request := &pytorchv1.ListModesRequest{}
	reply, err := pytorchv1.NewDispatchModeServiceClient(p.lease).ListModes(ctx, request)
	return convertEach(reply.GetModes(), p.known), err
}

// StashMode takes the current mode off the stack until the guard is closed.
func (p PyTorch) StashMode(ctx context.Context) (*StashGuard, error) { return p.stash(ctx, false) }

// StashModes does the same for the whole stack.
func (p PyTorch) StashModes(ctx context.Context) (*StashGuard, error) { return p.stash(ctx, true) }

// Close puts the modes back on the stack. It is Release.
func (g *StashGuard) Close() { g.Release() }

// Close takes the mode off the stack, or out of its stash, wherever it is. It is Release.
func (m *Mode) Close() { m.Release() }

// Report returns what the mode has seen so far.
func (m *Mode) Report(ctx context.Context) (ModeReport, error) {
	request := &pytorchv1.GetModeReportRequest{Mode: m.Handle()}
	reply, err := pytorchv1.NewDispatchModeServiceClient(m.lease).GetModeReport(ctx, request)
	return decode[ModeReport](reply.GetReport()), err
}

// SaveTrace writes a trace as JSON, for Perfetto.
func (m *Mode) SaveTrace(ctx context.Context, path string) error {
	if _, err := formatOf(path, "a trace", "json"); err != nil {
		return err
	}
	request := &pytorchv1.ExportTraceRequest{Mode: m.Handle()}
	reply, err := pytorchv1.NewDispatchModeServiceClient(m.lease).ExportTrace(ctx, request)
	if err != nil {
		return err
	}
	return m.lease.Save(ctx, reply.File, path)
}

func (p PyTorch) stash(ctx context.Context, all bool) (*StashGuard, error) {
	request := &pytorchv1.StashModesRequest{All: all}
	reply, err := pytorchv1.NewDispatchModeServiceClient(p.lease).StashModes(ctx, request)
	if err != nil {
		return nil, err
	}
	modes := convertEach(reply.Modes, p.known)
	return &StashGuard{p.lease.Own(ctx, reply.Guard), modes[len(modes)-1], modes}, nil
}

// known returns the Mode that a reply names. One that a raw call pushed joins no Scope.
func (p PyTorch) known(named *pytorchv1.Mode) *Mode {
	made := &Mode{p.lease.Own(context.Background(), named.Handle), decodeEnum[ModeKind](named.Kind)}
	mode, _ := p.lease.modes.LoadOrStore(made.id, made)
	return mode.(*Mode)
}
