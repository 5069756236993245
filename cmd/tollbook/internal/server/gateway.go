package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/sourcegraph/conc"
	"google.golang.org/grpc"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/feed"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/envoy"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/producer"
)

// doors are the gateway's listeners. All but the proxy's may be nil.
type doors struct{ proxy, forwardAuth, envoy net.Listener }

func (s *Server) openDoors() (d doors, err error) {
	d.proxy, err = s.listen("--listen", s.opts.Listen, &s.Address.Gateway)
	if err == nil && s.opts.ForwardAuth != "" {
		d.forwardAuth, err = s.listen("--forward-auth", s.opts.ForwardAuth, &s.Address.ForwardAuth)
	}
	if err == nil && s.opts.Envoy != "" {
		d.envoy, err = s.listen("--envoy", s.opts.Envoy, &s.Address.Envoy)
		s.Address.Envoy = strings.TrimPrefix(s.Address.Envoy, s.scheme())
	}
	return d, err
}

// answersProxies reports whether the process decides requests whose responses it never sees.
func (o *Options) answersProxies() bool {
	return o.has(Gateway) && (o.ForwardAuth != "" || o.Envoy != "")
}

// ownControl is the control plane of a node in the same process.
type ownControl struct {
	producer.Registry
	*feed.Feed
	nodes *nodes.Registry
}

func (c ownControl) Report(ctx context.Context, report nodewire.Report) error {
	return c.nodes.Report(ctx, report, time.Now())
}

func (s *Server) openNode(ctx context.Context) (*node.Node, error) {
	host := &nodewire.Host{
		Kafka: s.broker.options, Replicated: s.broker.replicated, Unlisted: !s.opts.has(Gateway), Alone: s.opts.alone(),
		ForwardAuth: s.opts.answersProxies(),
		Leasing:     func(leases *allocator.Node) { s.metrics.MustRegister(leaseMetrics(leases)) },
		Waiting:     func(cause error) { s.unready.Store(new(fmt.Sprint("waiting for the first snapshot: ", cause))) },
	}
	if s.opts.Control == "" {
		host.Control, host.Recall = ownControl{s.keeper.Streams, s.plane.Feed, s.plane.Nodes}, s.plane.Feed.Recall
	}
	if s.allocator != nil {
		host.Allocator, host.AllocatorToken = s.allocator.Connect, s.allocator.Token()
	}
	return node.Open(ctx, node.Options{
		URL: s.opts.Control, Token: s.opts.NodeToken, TLS: s.opts.Trust, Dir: s.opts.Dir, Services: s.opts.Services, Name: s.opts.Node, Region: s.opts.Region,
		WaitBudget: &s.opts.WaitBudget, SpoolBytes: s.opts.SpoolBytes, WhenFull: s.opts.WhenFull, Logger: s.opts.Logger, Host: host,
	})
}

func (s *Server) startGateway(ctx context.Context, d doors) (err error) {
	if s.node, err = s.openNode(ctx); err != nil {
		return err
	}
	s.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), deliveryGrace)
		defer cancel()
		return s.node.Close(ctx)
	})
	s.metrics.MustRegister(nodeMetrics(s.node))
	proxy, err := s.node.Proxy(gateway.ProxyOptions{Upstream: s.opts.Upstream})
	if err != nil {
		return fmt.Errorf("%w: --upstream: %w", ErrOptions, err)
	}
	servers := []*http.Server{s.node.NewServer(proxy)}
	s.serve(servers[0], d.proxy)
	if d.forwardAuth != nil {
		servers = append(servers, s.node.NewServer(s.node.ForwardAuth()))
		s.serve(servers[1], d.forwardAuth)
	}
	stopEnvoy := func(context.Context) {}
	if d.envoy != nil {
		stopEnvoy = s.serveEnvoy(d.envoy)
	}
	// The doors close side by side, so that one grace period covers them all.
	s.onShutdown(func(ctx context.Context) error {
		var stopping conc.WaitGroup
		defer stopping.Wait()
		stopping.Go(func() { stopEnvoy(ctx) })
		return s.node.Shutdown(ctx, servers...)
	})
	return nil
}

// serveEnvoy returns what stops the service, once every call has its record.
func (s *Server) serveEnvoy(listener net.Listener) (stop func(context.Context)) {
	server := envoy.NewServer(s.node.Gateway)
	s.background(func(context.Context) error {
		if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
			return err
		}
		return nil
	})
	return func(ctx context.Context) {
		defer context.AfterFunc(ctx, server.Stop)()
		server.GracefulStop()
	}
}

// deliverSpool brings into the books what a gateway on this directory left behind.
func (s *Server) deliverSpool(ctx context.Context) error {
	n, err := s.openNode(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, recoveryGrace)
	defer cancel()
	return n.Close(ctx)
}
