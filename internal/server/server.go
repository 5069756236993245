// Package server runs one tollbook process: it connects or starts the engines,
// starts the roles that it was given, and stops them in the order that loses nothing.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sourcegraph/conc"
	"github.com/sourcegraph/conc/panics"

	"github.com/tollbook/tollbook/billing"
	allocator "github.com/tollbook/tollbook/enforcer/allocator/server"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/enforcer/rules/store"
	"github.com/tollbook/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/backfill"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/signin"
	"github.com/tollbook/tollbook/internal/webhook"
	"github.com/tollbook/tollbook/producer"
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
	rules     *store.Store
	signIn    *signin.Desk
	allocator *allocator.Server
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
		s.onceMigrated(func(ctx context.Context) {
			s.books.Consume(ctx, s.broker.options, func(ctx context.Context) error {
				_, err := s.ensureTopics(ctx)
				return err
			})
		})
	}
	routes := s.healthRoutes()
	if s.opts.has(Control) {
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

// serveAdmin cancels the API's requests at a stop: all are safe to repeat, and an import resumes.
func (s *Server) serveAdmin(listener net.Listener, routes http.Handler) {
	requests, cancel := context.WithCancel(context.Background())
	server := &http.Server{
		Handler: hurryBodies(routes), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		BaseContext: func(net.Listener) context.Context { return requests },
	}
	s.serve(server, listener)
	s.onShutdown(func(ctx context.Context) error {
		cancel()
		if server.Shutdown(ctx) != nil {
			return server.Close()
		}
		return nil
	})
}

func (s *Server) startControl(ctx context.Context, routes *http.ServeMux) (err error) {
	if s.Token, err = s.adminToken(); err != nil {
		return err
	}
	if s.rules, err = store.Open(ctx, s.control); err != nil {
		return err
	}
	if s.opts.Config != nil {
		applied, err := s.rules.Follow(ctx, s.opts.Config, store.Options{Actor: "serve", Reason: "--config", Now: time.Now()})
		if err != nil {
			return err
		}
		for _, notice := range applied.Notices {
			s.opts.Logger.Warn(notice)
		}
	}
	logs, err := backfill.Open(ctx, backfill.Options{
		Dir: filepath.Join(s.opts.Dir, embedded.TempDir, "backfill"), Control: s.control, Rules: s.rules, Books: s.books,
		Producer: producer.Options{Node: s.opts.Node, Region: s.opts.Region, Kafka: s.broker.options, Logger: s.opts.Logger},
	})
	if err != nil {
		return err
	}
	outbox, err := s.startWebhooks(ctx)
	if err != nil {
		return err
	}
	ledger, err := billing.Open(ctx, s.control, s.books, s.rules, billing.Options{Issued: webhook.InvoiceClosed, Logger: s.opts.Logger})
	if err != nil {
		return err
	}
	backend := &api.Backend{
		Books: s.books, Warehouse: s.warehouse, Control: s.control, Rules: s.rules, Logs: logs, Ledger: ledger, Outbox: outbox, Issuer: s.opts.Issuer,
		AdminToken: s.Token, NodeToken: s.opts.NodeToken, Fleet: s.opts.fleet(), Now: time.Now, Logger: s.opts.Logger,
	}
	if s.opts.has(Gateway) {
		backend.Drain = func(ctx context.Context) error { return s.node.Drain(ctx) }
	}
	if s.embedded != nil {
		backend.Backup = s.backup
	}
	api.Mount(routes, backend)
	if err := s.startPortal(ctx, routes, backend); err != nil {
		return err
	}
	s.watchBooks(backend)
	s.onceMigrated(s.books.Keep)
	if !s.opts.Temporary { // a command that only reads must drop nothing
		s.onceMigrated(ledger.Keep)
		s.driveRollouts()
	}
	return nil
}
