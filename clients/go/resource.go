package outboard

import (
	"context"
	"errors"
	"sort"
	"sync"

	pb "outboard/pb/v1"
)

// counting guards every Resource's count and every Scope's members.
var counting sync.Mutex

// Resource owns a handle. It starts with one reference, which Release or its Scope gives up.
type Resource struct {
	lease      *Lease
	id         uint64
	references int
	scope      *Scope
}

// Own takes charge of a handle from a response. If the context has a Scope, it joins that.
func (l *Lease) Own(ctx context.Context, handle *pb.Handle) *Resource {
	resource := &Resource{lease: l, id: handle.GetId()}
	if resource.id != 0 { // An absent handle has nothing to release.
		resource.references = 1
		counting.Lock()
		defer counting.Unlock()
		scopeOf(ctx).adopt(resource)
	}
	return resource
}

// Handle names the object in a request.
func (r *Resource) Handle() *pb.Handle { return handleOf(r.id) }

// Tensor names a resident tensor in a request.
func (r *Resource) Tensor() *pb.Tensor { return &pb.Tensor{Handle: r.Handle()} }

// File names a stored file in a request.
func (r *Resource) File() *pb.File { return &pb.File{Source: &pb.File_Handle{Handle: r.Handle()}} }

// References returns the number of references. At zero the handle is released.
func (r *Resource) References() int {
	counting.Lock()
	defer counting.Unlock()
	return r.references
}

// Retain adds a reference, which takes one more Release. It makes no call.
func (r *Resource) Retain() *Resource {
	counting.Lock()
	defer counting.Unlock()
	if r.references > 0 {
		r.references++
	}
	return r
}

// Release gives up a reference, and with the last one the handle. After that it does nothing.
func (r *Resource) Release() {
	counting.Lock()
	last := r.drop()
	counting.Unlock()
	if last {
		r.lease.release(r.id)
	}
}

// Deallocate frees the object now, whatever still refers to it, with all that depends on it.
func (r *Resource) Deallocate(ctx context.Context) error {
	request := &pb.DeallocateRequest{Handle: r.Handle()}
	_, err := pb.NewHandleServiceClient(r.lease).Deallocate(ctx, request)
	if err != nil && !errors.Is(err, ErrLeaseLost) {
		return err
	}
	counting.Lock()
	defer counting.Unlock()
	r.references = 1
	r.drop()
	return nil
}

// drop reports whether that was the last reference.
func (r *Resource) drop() bool {
	if r.references == 0 {
		return false
	}
	if r.references--; r.references == 0 && r.scope != nil {
		delete(r.scope.members, r)
	}
	return r.references == 0
}

// Scope releases, when it is closed, every Resource that was made with its context.
type Scope struct {
	outer   *Scope
	members map[*Resource]struct{} // Nil once closed.
}

type scopeKey struct{}

// WithScope opens a Scope inside the context's own, if it has one.
func WithScope(ctx context.Context) (context.Context, *Scope) {
	scope := &Scope{outer: scopeOf(ctx), members: map[*Resource]struct{}{}}
	return context.WithValue(ctx, scopeKey{}, scope), scope
}

// Keep hands a member to the enclosing Scope, or to the caller if there is none.
func (s *Scope) Keep(resource *Resource) *Resource {
	counting.Lock()
	defer counting.Unlock()
	if _, isMember := s.members[resource]; isMember {
		delete(s.members, resource)
		resource.scope = nil
		s.outer.adopt(resource)
	}
	return resource
}

// Close gives up one reference to each member, newest first, in one call for each lease.
func (s *Scope) Close() {
	counting.Lock()
	unused := map[*Lease][]uint64{}
	for member := range s.members {
		if member.drop() {
			unused[member.lease] = append(unused[member.lease], member.id)
		}
	}
	s.members = nil
	counting.Unlock()
	for lease, ids := range unused {
		sort.Slice(ids, func(i, j int) bool { return ids[i] > ids[j] })
		lease.release(ids...)
	}
}

func (s *Scope) adopt(resource *Resource) {
	if s != nil && s.members != nil {
		s.members[resource] = struct{}{}
		resource.scope = s
	}
}

func scopeOf(ctx context.Context) *Scope {
	scope, _ := ctx.Value(scopeKey{}).(*Scope)
	return scope
}

func handleOf(id uint64) *pb.Handle { return &pb.Handle{Target: &pb.Handle_Id{Id: id}} }
