// Package server runs one tollbook process: it connects or starts the engines,
// starts the roles that it was given, and stops them in the order that loses nothing.
//
// It only wires other packages together. It decides no request, and reads no record.
package server

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/internal/connections"
	"github.com/tollbook/tollbook/internal/embedded"
)

// A stop takes up to the drain delay, the grace period and deliveryGrace. By default
// they stay within the 30 s that Kubernetes allows unless it is told otherwise.
const (
	// FleetDrainDelay is the default of [Options.DrainDelay] in a fleet. One machine has no other to move its clients to.
	FleetDrainDelay = 5 * time.Second
	// DefaultGracePeriod is the default of [Options.GracePeriod].
	DefaultGracePeriod = 10 * time.Second
	deliveryGrace      = 10 * time.Second
	// shutdownGrace bounds each of the other steps of a stop, which are quick.
	shutdownGrace = 10 * time.Second
	// recoveryGrace is for a temporary server to deliver what a crashed gateway left.
	recoveryGrace = time.Minute
)

// Server is a running process. It starts the parts that its roles need, and connects them.
type Server struct {
	Address Address
	// Token is the admin token. It is empty without the control role.
	Token string

	process *process
	health  health
	gateway *gatewayRole
	backend *api.Backend // nil without the control role
}

// Start returns once every role is at work. ctx bounds only the start, in which a
// gateway with no cached snapshot waits for its control plane. If another process
// has the data directory, the error wraps embedded.ErrLocked.
func Start(ctx context.Context, opts Options) (*Server, error) {
	if err := opts.Check(); err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	opts.Node = cmp.Or(opts.Node, host, "tollbook")
	p := &process{opts: opts, metrics: metrics{prometheus.NewRegistry(), opts.Logger}, failed: make(chan error, 1)}
	s := &Server{Address: Address{V: 1, PID: os.Getpid()}, process: p}
	s.health.setUnready("starting")
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// start goes from the engines out to the listeners. Close goes the other way, so
// the gateway's last records still find a consumer and the stores running.
func (s *Server) start(ctx context.Context) (err error) {
	p, opts := s.process, &s.process.opts
	ports, err := newListeners(p)
	if err != nil {
		return err
	}
	addProcessMetrics(p, &s.health, ports)
	if opts.usesDir() {
		if err := lockDir(p); err != nil {
			return err
		}
	}
	// The ports are taken first, so that a clash costs no time and starts no stream.
	admin, err := ports.listen("--admin", opts.Admin, connections.Admin, &s.Address.Admin)
	if err != nil {
		return err
	}
	gw := &gatewayRole{process: p, ports: ports, health: &s.health}
	if s.gateway = gw; opts.has(Gateway) {
		if err := gw.listen(&s.Address); err != nil {
			return err
		}
	}

	var broker *broker
	if opts.keepsBooks() || opts.has(Gateway) {
		if broker, err = connectBroker(ctx, p); err != nil {
			return err
		}
	}
	var stores *stores
	if opts.keepsBooks() || opts.has(Allocator) {
		if stores, err = openStores(ctx, p); err != nil {
			return err
		}
	}
	gw.broker, gw.stores = broker, stores

	if opts.has(Consumer) {
		startConsumer(p, broker, stores)
	}
	routes, started := s.health.routes(p.metrics), make(chan struct{})
	url := cmp.Or(opts.Advertise, opts.scheme()+reachableAt(*admin.Addr().(*net.TCPAddr)).String())
	if opts.has(Control) {
		role := controlRole{process: p, url: url, ports: ports, broker: broker, stores: stores, gate: gw.gate(started)}
		if opts.has(Gateway) {
			role.drain = func(ctx context.Context) error { return gw.node.Drain(ctx) }
		}
		if s.backend, err = role.start(ctx, routes, &s.Address); err != nil {
			return err
		}
		s.Token = s.backend.Auth.AdminToken
	}
	if opts.has(Allocator) || opts.has(Control) {
		if gw.allocator, err = startAllocator(ctx, p, stores, routes, url); err != nil {
			return err
		}
	}
	if !opts.has(Control) {
		api.MountEventsElsewhere(routes, opts.Control)
		// A gateway may have to wait for its first snapshot, and its probes must say so.
		ports.serveAPI(admin, routes)
	}
	if opts.has(Gateway) {
		err = gw.start(ctx)
	} else if opts.Temporary && hasStreams(filepath.Join(opts.Dir, embedded.SpoolDir)) {
		err = gw.deliverSpool(ctx)
	}
	if err != nil {
		return err
	}

	close(started)
	s.health.setUnready("")
	if opts.has(Control) {
		ports.serveAPI(admin, routes)
	}
	announce := func() error { return writeAddress(opts, s.Address, ports.certificate.Load()) }
	if err := announce(); err != nil {
		return err
	}
	ports.followCertificate(announce)
	return nil
}

// Failed delivers the first failure that must end the process.
func (s *Server) Failed() <-chan error { return s.process.failed }

// Close finishes the requests in flight, seals and delivers the spool, and stops everything.
// A gateway first goes on serving for its drain delay, while /readyz tells balancers to move away.
func (s *Server) Close() (err error) {
	s.health.setUnready("stopping")
	if s.gateway != nil && s.gateway.stopServing != nil {
		time.Sleep(s.process.opts.DrainDelay)
		err = s.gateway.stopServing()
	}
	return errors.Join(err, s.process.close())
}

// PortalLink returns a URL that signs in as a tenant that may change its keys, or as the admin if tenant is "".
// It lasts for life, which is at most [signin.MaxLinkLife].
func (s *Server) PortalLink(ctx context.Context, tenant string, life time.Duration) (string, error) {
	if s.backend == nil || s.backend.SignIn == nil {
		return "", errors.New("only a server with the control role has a portal")
	}
	origin := s.Address.Admin
	if tenant != "" {
		origin = cmp.Or(s.backend.PortalURL, origin)
	}
	path, err := s.backend.SignIn.SignLink(ctx, signin.Identity{Token: signin.BuiltInAdmin, Tenant: tenant, ChangesKeys: tenant != ""}, time.Now(), life)
	if err != nil {
		return "", err
	}
	return origin + path, nil
}
