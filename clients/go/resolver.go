package outboard

import (
	"context"
	"net"
	"regexp"
	"time"

	"google.golang.org/grpc/resolver"

	pb "outboard/pb/v1"
)

// dnsTarget matches HOST:PORT, alone or after dns:/// or dns://SERVER/.
var dnsTarget = regexp.MustCompile(`^(?:dns://([^/]*)/)?([^/]+):(\d+)$`)

// dnsResolver looks a name up again soon after a connection fails. gRPC's own waits 30 s, which
// outlasts the retries after a rollout. It is its own builder, for one channel.
type dnsResolver struct {
	lookup     *net.Resolver
	host, port string
	wanted     chan struct{}
	stop       context.CancelFunc
}

// newResolver returns nil for an address that names no host.
func newResolver(address string) *dnsResolver {
	parts := dnsTarget.FindStringSubmatch(address)
	if parts == nil {
		return nil
	}
	r := &dnsResolver{lookup: net.DefaultResolver}
	r.host, r.port, _ = net.SplitHostPort(parts[2] + ":" + parts[3])
	if server := parts[1]; server != "" {
		if _, _, err := net.SplitHostPort(server); err != nil {
			server += ":53"
		}
		dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server)
		}
		r.lookup = &net.Resolver{PreferGo: true, Dial: dial}
	}
	return r
}

func (r dnsResolver) Scheme() string { return "dns" }

func (r dnsResolver) Build(
	_ resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions,
) (resolver.Resolver, error) {
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.wanted = make(chan struct{}, 1)
	go r.watch(ctx, conn)
	return r, nil
}

func (r dnsResolver) ResolveNow(resolver.ResolveNowOptions) {
	select {
	case r.wanted <- struct{}{}:
	default:
	}
}

func (r dnsResolver) Close() { r.stop() }

func (r dnsResolver) watch(ctx context.Context, conn resolver.ClientConn) {
	for ctx.Err() == nil {
		if hosts, err := r.lookup.LookupHost(ctx, r.host); err != nil {
			conn.ReportError(err)
			r.ResolveNow(resolver.ResolveNowOptions{})
		} else {
			var state resolver.State
			for _, host := range hosts {
				address := resolver.Address{Addr: net.JoinHostPort(host, r.port)}
				state.Addresses = append(state.Addresses, address)
			}
			conn.UpdateState(state)
		}
		time.Sleep(millis(pb.Default_ClientPolicy_MinLookupIntervalMs))
		select {
		case <-r.wanted:
		case <-ctx.Done():
		}
	}
}
