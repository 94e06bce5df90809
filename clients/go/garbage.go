package outboard

import (
	"context"
	"errors"
	"sync"

	pb "outboard/pb/v1"
)

const releaseMethod = "/outboard.v1.HandleService/Release"

// garbage holds the ids of handles to release, in order. They stay until the worker has answered,
// so that no later call overtakes a release: releasing a guard changes what calls do.
type garbage struct {
	mu  sync.Mutex
	ids []uint64
}

func (g *garbage) add(ids []uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ids = append(g.ids, ids...)
}

func (g *garbage) pending() []uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return append([]uint64(nil), g.ids...)
}

func (g *garbage) remove(ids []uint64) {
	done := make(map[uint64]bool, len(ids))
	for _, id := range ids {
		done[id] = true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	left := g.ids[:0]
	for _, id := range g.ids {
		if !done[id] {
			left = append(left, id)
		}
	}
	g.ids = left
}

// release gives up handles now if the worker answers soon, and else before the next call.
func (l *Lease) release(ids ...uint64) {
	if len(ids) == 0 || l.Err() != nil {
		return
	}
	l.garbage.add(ids)
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTime)
	defer cancel()
	_ = l.collect(ctx)
}

func (l *Lease) collect(ctx context.Context) error {
	if calls := l.abandoned.pending(); len(calls) > 0 {
		request := &pb.ReleaseRequest{AbandonedCalls: calls}
		if err := l.send(ctx, releaseMethod, request, &pb.ReleaseResponse{}); err != nil {
			return err
		}
		l.abandoned.remove(calls)
	}
	if ids := l.garbage.pending(); len(ids) > 0 {
		return l.sendRelease(ctx, ids)
	}
	return l.Err()
}

func (l *Lease) sendRelease(ctx context.Context, ids []uint64) error {
	request := &pb.ReleaseRequest{}
	for _, id := range ids {
		request.Handles = append(request.Handles, handleOf(id))
	}
	err := l.send(ctx, releaseMethod, request, &pb.ReleaseResponse{})
	switch {
	case !errors.Is(err, HandleUnknown):
	case len(ids) == 1: // Another lease's handle must not keep this one's from being released.
		err = nil
	default:
		if err = l.sendRelease(ctx, ids[:len(ids)/2]); err == nil {
			err = l.sendRelease(ctx, ids[len(ids)/2:])
		}
	}
	if err == nil {
		l.garbage.remove(ids)
	}
	return err
}
