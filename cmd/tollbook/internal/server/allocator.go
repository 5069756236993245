package server

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// startAllocator adds the lease route to routes. url is where gateways are told to reach it.
func startAllocator(ctx context.Context, p *process, s *stores, routes *http.ServeMux, url string) (_ *leaseserver.Server, err error) {
	if s.plane.Rules == nil { // an allocator apart from the control role still checks stored tokens
		if s.plane, err = control.Open(ctx, s.control); err != nil {
			return nil, err
		}
	}
	_ = s.plane.Tokens.Remember(ctx) // if it fails, so will the next, which is logged
	p.repeat("remembering tokens for an outage", tokens.RememberEvery, s.plane.Tokens.Remember)
	auth := api.Authenticator{NodeToken: p.opts.NodeToken, Stored: s.plane.Tokens}
	isNodeToken := func(ctx context.Context, token string) (bool, error) {
		grant, err := auth.AuthenticateInOutage(ctx, token)
		if errors.Is(err, sqlrows.ErrNotFound) {
			return false, nil
		}
		return grant.Role == tokens.RoleNode, err
	}
	opts := leaseserver.Options{
		Name: p.opts.Node, Region: p.opts.Region, URL: url, StandIn: !p.opts.has(Allocator),
		Authorize: isNodeToken, Adjustments: s.plane.Adjustments, Logger: p.opts.Logger,
	}
	if s.warehouse != nil {
		opts.Records = spending.Records{
			Proof: s.keeper.Streams, Intake: s.keeper.Intake, Ceilings: s.warehouse.Ceilings, Nodes: s.plane.Nodes, Rules: s.plane.Rules, Now: time.Now,
		}
	} else {
		p.opts.Logger.Warn("without --clickhouse, what dead processes held of a ceiling stays spent, and a restore of the control store rebuilds no ceiling")
	}
	server, err := leaseserver.Open(ctx, s.control, opts)
	if err != nil {
		return nil, err
	}
	p.metrics.add(shardMetrics(server))
	p.metrics.addTasks(server.Recounting)
	routes.Handle("GET "+leasewire.Path, server)
	routes.HandleFunc("POST "+leaseserver.PeekPath, server.ServePeek)
	p.background(func(ctx context.Context) error {
		server.Run(ctx)
		return nil
	})
	return server, nil
}

// reachableAt returns a listener's address or, for one on all interfaces, the machine's first.
// A host name would not do, since other machines often cannot resolve a container's.
func reachableAt(listener net.TCPAddr) *net.TCPAddr {
	if !listener.IP.IsUnspecified() {
		return &listener
	}
	listener.IP = net.IPv4(127, 0, 0, 1)
	addresses, _ := net.InterfaceAddrs() // with none, loopback is all there is
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			listener.IP = network.IP
			break
		}
	}
	return &listener
}

func shardMetrics(owner *leaseserver.Server) readings {
	return func(send sender) {
		for _, s := range owner.Stats() {
			shard := labels{"region": s.Region, "shard": strconv.Itoa(int(s.Shard))}
			send(gauge, "shard_keys", "Keys that the shard keeps.", float64(s.Keys), shard)
			send(gauge, "shard_asks_per_second", "Asks that the shard answers.", float64(s.AsksPerSecond), shard)
			send(gauge, "shard_top_asks_per_second", "Those of its busiest principal.", float64(s.TopAsksPerSecond), shard)
		}
	}
}
