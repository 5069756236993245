package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/sourcegraph/conc"
	"google.golang.org/grpc"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/feed"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/switches"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/envoy"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/internal/connections"
	"github.com/tollbook/tollbook/producer"
)

// gatewayRole runs the process's node, and the listeners at which it decides requests.
type gatewayRole struct {
	*process
	ports  *listeners
	health *health
	broker *broker
	// stores and allocator are nil unless this process has them too.
	stores    *stores
	allocator *leaseserver.Server

	proxy, forwardAuth, envoy *port // all but proxy may be nil
	// Outcomes come by UDP at the ports of forwardAuth and envoy. Only nginx needs the first,
	// and only several gateways the second, so a port that is taken is no reason not to start.
	syslog, relayed outcomePort
	node            *node.Node
	// stopServing ends the requests in flight, within the grace period. It is nil until the role has started.
	stopServing func() error
}

func (g *gatewayRole) listen(address *Address) (err error) {
	g.proxy, err = g.ports.listen("--listen", g.opts.Listen, connections.Public, &address.Gateway)
	if err == nil && g.opts.ForwardAuth != "" {
		g.forwardAuth, err = g.ports.listen("--forward-auth", g.opts.ForwardAuth, connections.Public, &address.ForwardAuth)
	}
	if err == nil && g.opts.Envoy != "" {
		g.envoy, err = g.ports.listen("--envoy", g.opts.Envoy, connections.ForProxies, &address.Envoy)
		address.Envoy = strings.TrimPrefix(address.Envoy, g.opts.scheme())
	}
	if err == nil {
		g.syslog, g.relayed = g.listenForOutcomes(g.forwardAuth), g.listenForOutcomes(g.envoy)
	}
	return err
}

// localControl is the control plane of a node in the same process.
type localControl struct {
	producer.Registry
	*feed.Feed
	nodes    *nodes.Registry
	switches *switches.Keeper
	reports  *proof.Reports
}

func (c localControl) ExchangeSwitches(ctx context.Context, held nodewire.HeldSwitches) (nodewire.SwitchNews, error) {
	return c.switches.Exchange(ctx, "node", held), nil
}

func (c localControl) Report(ctx context.Context, report nodewire.Report) error {
	c.reports.Take(api.StreamReport(report))
	return c.nodes.Report(ctx, report, time.Now())
}

func (g *gatewayRole) openNode(ctx context.Context) (*node.Node, error) {
	host := &nodewire.Host{
		Kafka: g.broker.options, Replicated: g.broker.replicated, Unlisted: !g.opts.has(Gateway), Alone: g.opts.alone(),
		ForwardAuth: g.opts.answersProxies(),
		Leasing:     func(leases *allocator.Node) { g.metrics.add(leaseMetrics(leases)) },
		Waiting:     func(cause error) { g.health.setUnready(fmt.Sprint("waiting for the first snapshot: ", cause)) },
	}
	if g.opts.Control == "" {
		host.Control = localControl{g.stores.keeper.Streams, g.stores.plane.Feed, g.stores.plane.Nodes, g.stores.plane.Switches, g.stores.keeper.Reports}
		host.Recall = g.stores.plane.Feed.Recall
	}
	if g.allocator != nil {
		host.Allocator, host.AllocatorToken = g.allocator.Connect, g.allocator.Token()
	}
	return node.Open(ctx, node.Options{
		URL: g.opts.Control, Token: g.opts.NodeToken, TLS: g.opts.Trust, Dir: g.opts.Dir, Services: g.opts.Services, Name: g.opts.Node, Region: g.opts.Region,
		WaitBudget: &g.opts.WaitBudget, SpoolBytes: g.opts.SpoolBytes, WhenFull: g.opts.WhenFull, Logger: g.opts.Logger, Host: host,
	})
}

func (g *gatewayRole) start(ctx context.Context) (err error) {
	if g.node, err = g.openNode(ctx); err != nil {
		return err
	}
	g.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), deliveryGrace)
		defer cancel()
		return g.node.Close(ctx)
	})
	if err := g.followAdjustments(ctx); err != nil {
		return err
	}
	g.metrics.add(nodeMetrics(g.node))
	if g.opts.WhenFull == producer.Refuse {
		g.health.refusing.Store(g.node)
	}
	proxy, err := g.node.Proxy(gateway.ProxyOptions{DialWhenRoom: g.ports.budget.Dial, Upstream: g.opts.Upstream, Secrets: g.opts.permittedSecrets()})
	if err != nil {
		return fmt.Errorf("%w: --upstream: %w", ErrOptions, err)
	}
	g.takeOutcomes()
	g.ports.budget.SetGateway(connections.Gateway{Trusts: g.node.TrustsProxy, CloseIdleUpstreams: g.node.CloseIdleUpstreams})
	g.background(func(ctx context.Context) error {
		limitGarbage(ctx, g.node.InFlight)
		return nil
	})
	g.serve(proxy)
	return nil
}

// serve starts the listeners, and sets stopServing.
func (g *gatewayRole) serve(proxy http.Handler) {
	handlers := map[*port]http.Handler{g.proxy: proxy}
	if g.forwardAuth != nil {
		handlers[g.forwardAuth] = g.node.ForwardAuth()
	}
	var servers []*http.Server
	for at, handler := range handlers {
		server := g.node.NewServer(handler)
		g.ports.serve(server, at)
		servers = append(servers, server)
	}
	stopEnvoy := func(context.Context) {}
	if g.envoy != nil {
		stopEnvoy = g.serveEnvoy()
	}
	// The listeners stop concurrently, so that one grace period covers them all.
	g.stopServing = sync.OnceValue(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(g.opts.GracePeriod, DefaultGracePeriod))
		defer cancel()
		var stopping, draining conc.WaitGroup
		defer stopping.Wait()
		stopping.Go(func() { stopEnvoy(ctx) })
		for at := range handlers {
			draining.Go(func() { at.plain.Drain(ctx) })
		}
		draining.Wait()
		return g.node.Shutdown(ctx, servers...)
	})
}

// serveEnvoy serves Envoy's rate limit and access log services. stop returns once every call has its record.
func (g *gatewayRole) serveEnvoy() (stop func(context.Context)) {
	server := envoy.NewServer(g.node.Gateway)
	g.background(func(context.Context) error {
		if err := server.Serve(g.envoy); !errors.Is(err, grpc.ErrServerStopped) && !errors.Is(err, net.ErrClosed) {
			return err
		}
		return nil
	})
	return func(ctx context.Context) {
		defer context.AfterFunc(ctx, server.Stop)()
		g.envoy.plain.StopAccepting(ctx)
		server.GracefulStop()
	}
}

// deliverSpool brings into the books what a gateway on this directory left behind.
func (g *gatewayRole) deliverSpool(ctx context.Context) error {
	n, err := g.openNode(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, recoveryGrace)
	defer cancel()
	return n.Close(ctx)
}

func nodeMetrics(n *node.Node) readings {
	return func(send sender) {
		for o, count := range n.Decisions() {
			send(counter, "decisions_total", "Requests decided.", float64(count), labels{"verdict": string(o.Verdict), "scope": string(o.Scope), "tier": string(o.Tier)})
		}
		send(gauge, "requests_in_flight", "Requests that have begun and not ended.", float64(n.InFlight()), nil)
		byCORS, byUpstream, refused := n.Preflights()
		for answer, count := range map[string]uint64{"cors": byCORS, "upstream": byUpstream, "refused": refused} {
			send(counter, "preflights_total", "Browsers' preflights, by what answered them.", float64(count), labels{"answer": answer})
		}
		s := n.Status()
		for service, level := range s.ShedLevels {
			send(gauge, "shed_level", "From 0 to 3. At 1.25 all free requests are shed, and a quarter of the paid ones.", level, labels{"service": service})
		}
		send(gauge, "enforcing", "0 while enforcement is off on this node.", bit(s.Enforcing), nil)
		send(gauge, "snapshot", "The number of the snapshot in force.", float64(s.Snapshot), nil)
		send(gauge, "snapshot_age_seconds", "Time since that was last known to be the latest.", time.Since(s.Confirmed).Seconds(), nil)
		send(gauge, "snapshot_rejected", "1 if a later snapshot is not valid on this node.", bit(s.Rejected != 0), nil)
		for _, fetch := range n.IssuerFetches() {
			send.task(fetch.Name, fetch.Failing())
		}
		spoolMetrics(send, s.Spool)
		outcomeMetrics(send, n.OutcomeCounts())
		upstreamMetrics(send, n.Gateway)
	}
}

func spoolMetrics(send sender, s producer.Status) {
	send(gauge, "spool_used_bytes", "What the spool holds.", float64(s.UsedBytes), nil)
	send(gauge, "spool_full_bytes", "What it holds when it is full, which is less than --spool-size.", float64(s.FullBytes), nil)
	send(gauge, "spool_age_seconds", "How long the oldest unverified seal has waited.", s.Waited.Seconds(), nil)
	send(gauge, "spool_earlier_streams", "Streams of earlier runs that are not verified to their end.", float64(s.EarlierStreams), nil)
	send(counter, "records_written_total", "Records written to the spool.", float64(s.Written.Seq), nil)
	send(counter, "records_verified_total", "Those that the warehouse is known to hold.", float64(s.Verified.Seq), nil)
	for cause, count := range map[string]uint64{"refused": s.Refused, "unrecorded": s.Unrecorded, "unknown": s.Unknown, "counted": s.Counted} {
		send(counter, "requests_without_record_total", "Refused by a full spool, served unrecorded, from a flood of unknown callers, or counted in a tenant's flood of refusals.", float64(count), labels{"cause": cause})
	}
	for name, failing := range s.Failing {
		send.task(name, failing)
	}
}

func leaseMetrics(leases *allocator.Node) readings {
	return func(send sender) {
		s := leases.Status(time.Now().UnixMicro())
		send(counter, "lease_decisions_total", "Requests decided on leases.", float64(s.Decisions), nil)
		send(counter, "lease_waits_total", "Decisions that waited for an allocator.", float64(s.Waits), nil)
		send(counter, "lease_timeouts_total", "Decisions that waited in vain.", float64(s.Timeouts), nil)
		send(counter, "lease_degraded_total", "Decisions made with an allocator out of reach.", float64(s.Degraded), nil)
		send(gauge, "standby_ratio", "The part of each ceiling that the node could serve in an outage.", s.Standby, nil)
		send(gauge, "leases", "Leases that the node holds.", float64(s.Leases), nil)
		send(gauge, "lease_shards_down", "Shards that the node cannot reach.", float64(s.ShardsDown), nil)
	}
}
