package outboard

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "outboard/pb/v1"
)

var cleanupTime = millis(pb.Default_ClientPolicy_CleanupTimeoutMs)

// Lease is one runtime process, and all that was made in it. It never reopens: once it is lost,
// every call returns the cause.
type Lease struct {
	worker   *Worker
	conn     *connection
	id       string
	sequence atomic.Uint64
	lost     atomic.Pointer[Error]
	stop     context.CancelFunc
	garbage  garbage
	// The numbers of calls whose outcome is unknown, and whose handles nobody else could release.
	abandoned garbage
	closing   sync.Once
	// Each *Mode by its id. Replies name a mode by its first handle, which must have one owner.
	modes sync.Map
}

func openLease(ctx context.Context, worker *Worker, options LeaseOptions) (*Lease, error) {
	request := &pb.OpenLeaseRequest{
		MaxBytes:         options.MaxBytes,
		MaxPhysicalBytes: options.MaxPhysicalBytes,
		MaxHandles:       options.MaxHandles,
		IdempotencyKey:   make([]byte, 16),
	}
	if _, err := rand.Read(request.IdempotencyKey); err != nil {
		return nil, err
	}
	if options.TTL != 0 {
		request.Ttl = durationpb.New(options.TTL)
	}
	conn, grant, err := askReplicas(ctx, worker.endpoint, request)
	if err != nil {
		return nil, err
	}
	if replica := conn.replica(ctx, grant.Address); replica.address != conn.address {
		conn.close()
		if conn, err = dial(replica, oneReplica); err != nil {
			return nil, err
		}
	}
	alive, stop := context.WithCancel(context.Background())
	lease := &Lease{worker: worker, conn: conn, id: grant.LeaseId, stop: stop}
	go lease.keepAlive(alive, grant, options.OnDrain)
	return lease, nil
}

// askReplicas gets a lease from the first replica with room. Each connection may reach another.
func askReplicas(
	ctx context.Context, e endpoint, request *pb.OpenLeaseRequest,
) (*connection, *pb.OpenLeaseResponse, error) {
	for tried := int32(1); ; tried++ {
		conn, err := dial(e, oneReplica)
		if err != nil {
			return nil, nil, err
		}
		grant, err := pb.NewLeaseServiceClient(conn).OpenLease(ctx, request)
		if err == nil {
			return conn, grant, nil
		}
		conn.close()
		full := errors.Is(err, Draining) || errors.Is(err, TooManyLeases)
		if !full || tried == pb.Default_ClientPolicy_OpenLeaseAttempts {
			return nil, nil, err
		}
	}
}

// Invoke implements grpc.ClientConnInterface. The call is retried if its connection fails, and is
// applied once. Tensors and files too large for one message are uploaded for the length of the call.
func (l *Lease) Invoke(
	ctx context.Context, method string, request, reply any, options ...grpc.CallOption,
) error {
	declared := optionsOf(method)
	if !proto.GetExtension(declared, pb.E_OutOfBand).(bool) { // Or it would wait behind the release.
		if err := l.collect(ctx); err != nil {
			return err
		}
	}
	request, uploads, err := l.spill(ctx, request)
	defer l.release(uploads...)
	if err != nil {
		return err
	}
	send := func(ctx context.Context) error { return l.send(ctx, method, request, reply, options...) }
	if declared.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN {
		return send(ctx)
	}
	return l.numbered(ctx, send)
}

// NewStream implements grpc.ClientConnInterface. A stream is not retried. If only its responses
// stream, they are read ahead, and another call on the lease waits until the last has come.
func (l *Lease) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	if err := l.collect(ctx); err != nil {
		return nil, err
	}
	inner, err := direct{l}.NewStream(ctx, desc, method, options...)
	if err != nil || desc.ClientStreams {
		return inner, err
	}
	return newReadAhead(inner), nil
}

// direct makes the streams of transfers, which are read only as fast as they are stored.
type direct struct{ *Lease }

func (l direct) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	inner, err := l.conn.NewStream(l.named(ctx), desc, method, options...)
	if err != nil {
		return nil, l.note(err)
	}
	return stream{inner, l.note}, nil
}

// Err returns why the lease is lost, or nil while it is not known to be.
func (l *Lease) Err() error {
	if cause := l.lost.Load(); cause != nil {
		return cause
	}
	return nil
}

// Close ends the process, and with it every handle and running call. A worker that cannot be told
// lets the lease expire.
func (l *Lease) Close() {
	l.closing.Do(func() {
		l.stop()
		if l.lost.CompareAndSwap(nil, errClosed) {
			ctx, cancel := context.WithTimeout(l.named(context.Background()), cleanupTime)
			defer cancel()
			_, _ = pb.NewLeaseServiceClient(l.conn).CloseLease(ctx, &pb.CloseLeaseRequest{})
		}
		l.conn.close()
		l.worker.forget(l)
	})
}

func (l *Lease) send(
	ctx context.Context, method string, request, reply any, options ...grpc.CallOption,
) error {
	if err := l.Err(); err != nil {
		return err
	}
	return l.note(l.conn.Invoke(l.named(ctx), method, request, reply, options...))
}

func (l *Lease) named(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, pb.Default_Protocol_LeaseHeader, l.id)
}

// numbered makes a call that is applied once, however many attempts it takes.
func (l *Lease) numbered(ctx context.Context, call func(context.Context) error) error {
	number := l.sequence.Add(1)
	err := call(metadata.AppendToOutgoingContext(
		ctx, pb.Default_Protocol_SequenceHeader, strconv.FormatUint(number, 10)))
	var failure *Error
	if errors.As(err, &failure) && failure.Reason.outcomeUnknown() {
		l.abandoned.add([]uint64{number})
	}
	return err
}

// note remembers an error that ends the lease.
func (l *Lease) note(err error) error {
	var failure *Error
	if errors.As(err, &failure) && failure.Reason.endsLease() {
		l.lost.CompareAndSwap(nil, failure)
		l.stop()
	}
	return err
}

func (l *Lease) keepAlive(
	alive context.Context, grant *pb.OpenLeaseResponse, onDrain func(time.Duration),
) {
	interval := grant.HeartbeatInterval.AsDuration()
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-alive.Done():
			return
		case <-ticker.C:
		}
		var reply pb.HeartbeatResponse
		ctx, cancel := context.WithTimeout(alive, grant.Ttl.AsDuration()/3)
		err := l.send(ctx, "/outboard.v1.LeaseService/Heartbeat", &pb.HeartbeatRequest{}, &reply)
		cancel()
		if errors.Is(err, DeadlineExceeded) {
			l.renewAnotherWay(alive, grant.Ttl.AsDuration()/3)
		}
		if err != nil {
			continue
		}
		if reply.Draining != nil && onDrain != nil {
			go onDrain(reply.Draining.AsDuration())
			onDrain = nil
		}
		ctx, cancel = context.WithTimeout(alive, interval) // A release waits for the running call.
		_ = l.collect(ctx)
		cancel()
	}
}

// renewAnotherWay sends a heartbeat on a new connection, because gRPC may take longer to replace a
// silent one than the lease has to live.
func (l *Lease) renewAnotherWay(ctx context.Context, timeout time.Duration) {
	if spare, err := dial(l.conn.endpoint, oneReplica); err == nil {
		defer spare.close()
		ctx, cancel := context.WithTimeout(l.named(ctx), timeout)
		defer cancel()
		_, _ = pb.NewLeaseServiceClient(spare).Heartbeat(ctx, &pb.HeartbeatRequest{})
	}
}

// optionsOf returns what a method's proto declares, or nil.
func optionsOf(method string) *descriptorpb.MethodOptions {
	name := strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", ".")
	found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	if err != nil {
		return nil
	}
	options, _ := found.Options().(*descriptorpb.MethodOptions)
	return options
}
