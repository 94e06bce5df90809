package outboard

import (
	"context"
	"errors"
	"io"
	"math/rand"
	"net"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "outboard/pb/v1"
)

const (
	// For a name with several addresses: a lease keeps to one, and calls with no state go to all.
	oneReplica   = `{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}`
	everyReplica = `{"loadBalancingConfig": [{"round_robin": {}}]}`
)

var (
	scheme   = regexp.MustCompile(`^(unix:|\w+://[^/]*/)`)
	loopback = regexp.MustCompile(`^(unix:|127\.|localhost:|\[::1])`)
)

func millis(count int32) time.Duration { return time.Duration(count) * time.Millisecond }

// WithRequestID names the calls made with the context in the worker's log and in their errors.
func WithRequestID(ctx context.Context, id string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, pb.Default_Protocol_RequestIdHeader, id)
}

type endpoint struct {
	address string
	Options
}

// replica returns where to reach the replica that advertises an address.
func (e endpoint) replica(ctx context.Context, advertised string) endpoint {
	if advertised == "" || e.isTunnelTo(ctx, advertised) {
		return e
	}
	if e.TLS != nil && e.TLS.ServerName == "" {
		// All replicas share the certificate of the name in front of them.
		e.TLS = e.TLS.Clone()
		e.TLS.ServerName, _, _ = net.SplitHostPort(scheme.ReplaceAllString(e.address, ""))
	}
	e.address = advertised
	return e
}

// isTunnelTo reports whether this is a forwarded port of a replica whose own name means something
// only inside its cluster.
func (e endpoint) isTunnelTo(ctx context.Context, advertised string) bool {
	host, _, err := net.SplitHostPort(advertised)
	if err != nil || scheme.MatchString(advertised) || !loopback.MatchString(e.address) {
		return false
	}
	_, err = net.DefaultResolver.LookupHost(ctx, host)
	return err != nil
}

// connection adds the token to calls, and turns their statuses into Errors.
type connection struct {
	endpoint
	channel *grpc.ClientConn
	closed  atomic.Bool
}

// dial uses Dial and WithInsecure because every gRPC since 1.33 has them, unlike their successors.
func dial(e endpoint, serviceConfig string) (*connection, error) {
	security := grpc.WithInsecure()
	if e.TLS != nil {
		security = grpc.WithTransportCredentials(credentials.NewTLS(e.TLS))
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay = millis(pb.Default_ClientPolicy_MinReconnectBackoffMs)
	reconnect.MaxDelay = millis(pb.Default_ClientPolicy_MaxReconnectBackoffMs)
	const maxMessageBytes = int(pb.Default_Protocol_MaxMessageBytes)
	options := append([]grpc.DialOption{
		security,
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(serviceConfig),
		grpc.WithConnectParams(
			grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{
			Time:    millis(pb.Default_ClientPolicy_KeepaliveTimeMs),
			Timeout: millis(pb.Default_ClientPolicy_KeepaliveTimeoutMs),
		}),
		grpc.WithDefaultCallOptions(
			grpc.MaxCallRecvMsgSize(maxMessageBytes), grpc.MaxCallSendMsgSize(maxMessageBytes)),
	}, e.DialOptions...)
	if dns := newResolver(e.address); dns != nil {
		options = append(options, grpc.WithResolvers(dns))
	}
	target := e.address
	if !scheme.MatchString(target) {
		target = "dns:///" + target
	}
	channel, err := grpc.Dial(target, options...)
	if err != nil {
		return nil, invalid("cannot dial %q: %v", e.address, err)
	}
	return &connection{endpoint: e, channel: channel}, nil
}

// Invoke retries, so the call must be repeatable, or carry a sequence number or a request_id.
// The exception is a step of a model with state, which is not sent again if it may have arrived.
func (c *connection) Invoke(
	ctx context.Context, method string, request, reply any, options ...grpc.CallOption,
) error {
	request, err := withRequestID(request)
	if err != nil {
		return err
	}
	passes := func(failure *Error) bool {
		return failure.transient() && !(failure.Reason == WorkerUnavailable && hasSequenceID(request))
	}
	return c.retrying(ctx, passes, func() error {
		var trailers metadata.MD
		all := append([]grpc.CallOption{grpc.Trailer(&trailers)}, options...)
		err := c.channel.Invoke(c.authorized(ctx), method, request, reply, all...)
		// A worker that is stopping cancels the calls that reach it, which another may answer.
		if failure := status.Convert(err); failure.Code() == codes.Canceled && ctx.Err() == nil {
			err = status.Error(codes.Unavailable, failure.Message())
		}
		return c.translate(ctx, err, trailers)
	})
}

func (c *connection) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	inner, err := c.channel.NewStream(c.authorized(ctx), desc, method, options...)
	if err != nil {
		return nil, c.translate(ctx, err, nil)
	}
	explain := func(err error) error { return c.translate(ctx, err, inner.Trailer()) }
	return stream{inner, explain}, nil
}

func (c *connection) close() {
	if !c.closed.Swap(true) {
		c.channel.Close()
	}
}

func (c *connection) authorized(ctx context.Context) context.Context {
	if c.Token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.Token)
}

// retrying repeats an attempt, for RetryFor, while it fails in a way that passes.
func (e endpoint) retrying(ctx context.Context, passes func(*Error) bool, attempt func() error) error {
	var giveUpAt time.Time
	maxPause := millis(pb.Default_ClientPolicy_MaxRetryPauseMs)
	for pause := millis(pb.Default_ClientPolicy_MinRetryPauseMs); ; {
		err := attempt()
		var failure *Error
		if !errors.As(err, &failure) || !passes(failure) {
			return err
		}
		if giveUpAt.IsZero() {
			giveUpAt = time.Now().Add(e.RetryFor)
		}
		wait := pause/2 + time.Duration(rand.Int63n(int64(pause/2)))
		next := time.Now().Add(wait)
		if deadline, ok := ctx.Deadline(); next.After(giveUpAt) || ok && next.After(deadline) {
			return err
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done(): // The next attempt says so.
		}
		if pause *= 2; pause > maxPause {
			pause = maxPause
		}
	}
}

func (c *connection) translate(ctx context.Context, err error, trailers metadata.MD) error {
	if err == nil {
		return nil
	}
	if c.closed.Load() {
		return errClosed
	}
	failure := fromStatus(status.Convert(err), trailers, c.address)
	switch failure.code {
	case codes.DeadlineExceeded:
		failure.cause = context.DeadlineExceeded
	case codes.Canceled:
		failure.cause = ctx.Err()
	}
	return failure
}

// stream passes its failures through a function.
type stream struct {
	grpc.ClientStream
	explain func(error) error
}

func (s stream) SendMsg(message any) error { return s.outcome(s.ClientStream.SendMsg(message)) }
func (s stream) RecvMsg(message any) error { return s.outcome(s.ClientStream.RecvMsg(message)) }

func (s stream) outcome(err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return s.explain(err)
}

func checkAddress(address string) error {
	if _, _, err := net.SplitHostPort(address); err != nil && !scheme.MatchString(address) ||
		strings.HasPrefix(address, "http") && strings.Contains(address, "://") {
		return invalid("an address is HOST:PORT, not %q", address)
	}
	return nil
}
