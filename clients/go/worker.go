package outboard

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	pb "outboard/pb/v1"
)

const poolSize = int(pb.Default_ClientPolicy_PoolSize)

// Worker is the address of a worker, or of its replicas. Calls made through it have no lease, and
// are spread over the replicas, except that those with a sequence_id keep to one.
type Worker struct {
	endpoint endpoint

	mu          sync.Mutex
	connections [poolSize + 1]*connection // The last is for calls with a sequence_id.
	turn        int
	leases      map[*Lease]struct{} // Nil once closed.
}

// Connect checks its arguments, and makes no call. The address is HOST:PORT or unix:PATH.
func Connect(address string, options Options) (*Worker, error) {
	if err := checkAddress(address); err != nil {
		return nil, err
	}
	options, err := options.completed()
	if err != nil {
		return nil, err
	}
	return &Worker{endpoint: endpoint{address, options}, leases: map[*Lease]struct{}{}}, nil
}

// OpenLease starts a runtime process, and keeps it alive until the lease or the Worker is closed.
// The context bounds only the opening.
func (w *Worker) OpenLease(ctx context.Context, options LeaseOptions) (*Lease, error) {
	lease, err := openLease(ctx, w, options)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	open := w.leases != nil
	if open {
		w.leases[lease] = struct{}{}
	}
	w.mu.Unlock()
	if !open {
		lease.Close()
		return nil, errClosed
	}
	return lease, nil
}

// Invoke implements grpc.ClientConnInterface.
func (w *Worker) Invoke(
	ctx context.Context, method string, request, reply any, options ...grpc.CallOption,
) error {
	conn, err := w.next(hasSequenceID(request))
	if err != nil {
		return err
	}
	return conn.Invoke(ctx, method, request, reply, options...)
}

// NewStream implements grpc.ClientConnInterface. A stream is not retried.
func (w *Worker) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	conn, err := w.next(false)
	if err != nil {
		return nil, err
	}
	return conn.NewStream(ctx, desc, method, options...)
}

// Close closes the leases that are still open, and the connections.
func (w *Worker) Close() {
	w.mu.Lock()
	leases, connections := w.leases, w.connections
	w.leases = nil
	w.mu.Unlock()
	for lease := range leases {
		lease.Close()
	}
	for _, conn := range connections {
		if conn != nil {
			conn.close()
		}
	}
}

func (w *Worker) next(pinned bool) (conn *connection, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.leases == nil {
		return nil, errClosed
	}
	index, balancing := poolSize, oneReplica
	if !pinned {
		w.turn = (w.turn + 1) % poolSize
		index, balancing = w.turn, everyReplica
	}
	if w.connections[index] == nil {
		w.connections[index], err = dial(w.endpoint, balancing)
	}
	return w.connections[index], err
}

func (w *Worker) forget(lease *Lease) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.leases, lease)
}

func (w *Worker) warn(subject string, warnings []string) {
	for _, warning := range warnings {
		w.endpoint.OnWarning(subject + ": " + warning)
	}
}
