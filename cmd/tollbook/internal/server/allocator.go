package server

import (
	"context"
	"crypto/sha256"
	"errors"
	"net"
	"net/http"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

func (s *Server) startAllocator(ctx context.Context, routes *http.ServeMux, admin *net.TCPAddr) (err error) {
	if s.plane.Rules == nil { // an allocator apart from the control role still checks stored tokens
		if s.plane, err = control.Open(ctx, s.control); err != nil {
			return err
		}
	}
	opts := leaseserver.Options{
		Name: s.opts.Node, Region: s.opts.Region, URL: s.opts.Advertise, StandIn: !s.opts.has(Allocator),
		Authorize: s.isNodeToken, Logger: s.opts.Logger,
	}
	if opts.URL == "" {
		opts.URL = s.scheme() + reachableAt(*admin).String()
	}
	if s.warehouse != nil {
		opts.Records = struct {
			*proof.Streams
			*books.Ceilings
		}{s.keeper.Streams, s.warehouse.Ceilings}
	} else {
		s.opts.Logger.Warn("without --clickhouse, what a dead gateway held of a ceiling stays spent")
	}
	if s.allocator, err = leaseserver.Open(ctx, s.control, opts); err != nil {
		return err
	}
	s.metrics.MustRegister(shardMetrics(s.allocator))
	routes.Handle("GET "+leasewire.Path, s.allocator)
	s.background(func(ctx context.Context) error {
		s.allocator.Run(ctx)
		return nil
	})
	return nil
}

// reachableAt gives a listener on all interfaces the machine's first address. A
// container's host name is often known to nobody else.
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

func (s *Server) isNodeToken(ctx context.Context, token string) (bool, error) {
	// Tokens are compared by digest, so that timing says nothing about them.
	if token != "" && sha256.Sum256([]byte(token)) == sha256.Sum256([]byte(s.opts.NodeToken)) {
		return true, nil
	}
	grant, err := s.plane.Tokens.Authenticate(ctx, token)
	if errors.Is(err, sqlrows.ErrNotFound) {
		return false, nil
	}
	return grant.Role == tokens.RoleNode, err
}
