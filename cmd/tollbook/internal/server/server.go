// Package server runs one tollbook process: it connects or starts the engines,
// starts the roles that it was given, and stops them in the order that loses nothing.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sourcegraph/conc"
	"github.com/sourcegraph/conc/panics"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/node"
)

// A stop gives requests this long to finish, and then the spool this long to be
// delivered. Together they stay within the 30 s that Kubernetes allows by default.
const (
	requestGrace  = 10 * time.Second
	deliveryGrace = 10 * time.Second
	// recoveryGrace is for a temporary server to deliver what a crashed gateway left.
	recoveryGrace = time.Minute
)

// Server is a running process's roles.
type Server struct {
	Address Address
	// Token is the admin token. It is empty without the control role.
	Token string

	opts   Options
	broker broker
	stores
	plane     control.Plane
	signIn    *signin.Store
	allocator *leaseserver.Server
	node      *node.Node

	certificate atomic.Pointer[tls.Certificate] // nil without TLS

	metrics *prometheus.Registry
	unready atomic.Pointer[string] // why, or nil
	closers []func() error
	failed  chan error
}

// Start returns once every role is at work. ctx bounds only the start, in which a
// gateway with no cached snapshot waits for its control plane. If another process
// has the data directory, the error wraps [embedded.ErrLocked].
func Start(ctx context.Context, opts Options) (*Server, error) {
	if err := opts.Check(); err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	opts.Node = cmp.Or(opts.Node, host, "tollbook")
	s := &Server{opts: opts, Address: Address{V: 1, PID: os.Getpid()}, metrics: prometheus.NewRegistry(), failed: make(chan error, 1)}
	s.unready.Store(new("starting"))
	s.watchProcess()
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// start goes from the engines out to the listeners. Close goes the other way,
// so the pipeline is still whole while the gateway's last records go through.
func (s *Server) start(ctx context.Context) (err error) {
	if err := s.loadCertificate(); err != nil {
		return err
	}
	if s.opts.usesDir() {
		if err := s.lockDir(); err != nil {
			return err
		}
	}
	// The ports are taken first, so that a clash costs no time and starts no stream.
	admin, err := s.listen("--admin", s.opts.Admin, &s.Address.Admin)
	if err != nil {
		return err
	}
	var doors doors
	if s.opts.has(Gateway) {
		if doors, err = s.openDoors(); err != nil {
			return err
		}
	}
	if s.opts.keepsBooks() || s.opts.has(Gateway) {
		if err := s.connectBroker(ctx); err != nil {
			return err
		}
	}
	if s.opts.keepsBooks() || s.opts.has(Allocator) {
		if err := s.openStores(ctx); err != nil {
			return err
		}
		s.watchStores()
	}
	if s.opts.has(Consumer) {
		s.startConsumer()
	}
	routes := s.healthRoutes()
	if s.opts.has(Control) {
		if err := s.recordRestore(ctx); err != nil {
			return err
		}
		if err := s.startControl(ctx, routes); err != nil {
			return err
		}
	}
	if s.opts.has(Allocator) || s.opts.has(Control) {
		if err := s.startAllocator(ctx, routes, admin.Addr().(*net.TCPAddr)); err != nil {
			return err
		}
	}
	if !s.opts.has(Control) {
		// A gateway may have to wait for its first snapshot, and its probes must say so.
		s.serveAdmin(admin, routes)
	}
	if s.opts.has(Gateway) {
		err = s.startGateway(ctx, doors)
	} else if s.opts.Temporary && s.spoolHasStreams() {
		err = s.deliverSpool(ctx)
	}
	if err != nil {
		return err
	}
	s.unready.Store(nil)
	if s.opts.has(Control) {
		s.serveAdmin(admin, routes)
	}
	if err := s.announce(); err != nil {
		return err
	}
	s.followCertificate(s.announce)
	return nil
}

// Failed delivers the first failure that the process cannot outlast.
func (s *Server) Failed() <-chan error { return s.failed }

// Close finishes the requests in flight, seals and delivers the spool, and stops everything.
func (s *Server) Close() (err error) {
	s.unready.Store(new("stopping"))
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer())
	}
	s.closers = nil
	return err
}

func (s *Server) onClose(closer func() error) { s.closers = append(s.closers, closer) }

// background runs work until Close gets to it. An error or a panic fails the server.
func (s *Server) background(work func(context.Context) error) {
	ctx, stop := context.WithCancel(context.Background())
	var running conc.WaitGroup
	running.Go(func() {
		var err error
		if panicked := panics.Try(func() { err = work(ctx) }); panicked != nil {
			err = panicked.AsError()
		}
		if err != nil && ctx.Err() == nil {
			select {
			case s.failed <- err:
			default:
			}
		}
	})
	s.onClose(func() error {
		stop()
		running.Wait()
		return nil
	})
}

// onShutdown comes after serve, so that Close stops a server before it waits for it.
func (s *Server) onShutdown(shutdown func(context.Context) error) {
	s.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), requestGrace)
		defer cancel()
		return shutdown(ctx)
	})
}
