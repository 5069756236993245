package server

import (
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/producer"
)

func (s *Server) startControl(ctx context.Context, routes *http.ServeMux) (err error) {
	if s.Token, err = s.adminToken(); err != nil {
		return err
	}
	if s.plane, err = control.Open(ctx, s.control); err != nil {
		return err
	}
	if s.opts.Config != nil {
		if err := s.applyConfig(ctx); err != nil {
			return err
		}
	}
	logs, err := logs.Open(ctx, logs.Options{
		Dir: filepath.Join(s.opts.Dir, embedded.TempDir, "backfill"), Control: s.control, Rules: s.plane.Rules, Streams: s.keeper.Streams, Catalog: s.keeper.Catalog,
		Producer: producer.Options{Node: s.opts.Node, Region: s.opts.Region, Kafka: s.broker.options, Logger: s.opts.Logger},
	})
	if err != nil {
		return err
	}
	outbox, err := s.startWebhooks(ctx)
	if err != nil {
		return err
	}
	ledger, err := billing.Open(ctx, s.control, s.warehouse, s.keeper, s.plane.Rules, billing.Options{Issued: webhook.InvoiceClosed, Logger: s.opts.Logger})
	if err != nil {
		return err
	}
	backend := &api.Backend{
		Warehouse: s.warehouse, Keeper: s.keeper, Messages: s.messages, Control: s.control,
		Plane: s.plane, Logs: logs, Ledger: ledger, Outbox: outbox, Issuer: s.opts.Issuer,
		AdminToken: s.Token, NodeToken: s.opts.NodeToken, Fleet: s.opts.fleet(), Now: clock.Now, Logger: s.opts.Logger,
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
	s.onceMigrated(s.keeper.Run, s.keeper.Verifying, s.keeper.RollingUp)
	if !s.opts.Temporary { // a command that only reads must drop nothing
		s.onceMigrated(ledger.Keep)
		s.driveRollouts()
	}
	return nil
}

func (s *Server) applyConfig(ctx context.Context) error {
	opts := store.Options{Actor: "serve", Reason: "--config", Now: time.Now(), File: s.opts.ConfigName, Serving: true}
	if s.opts.answersProxies() {
		services, err := nodewire.Cluster(s.opts.Services)
		if err != nil {
			return err
		}
		opts.ForwardAuth = []nodes.ForwardAuth{{Name: s.opts.Node, Services: services}}
	}
	applied, err := s.plane.Rules.Follow(ctx, s.opts.Config, opts)
	for _, notice := range applied.Notices {
		s.opts.Logger.Warn(notice)
	}
	return err
}

// backup returns an archive that is gone from the disk once it is closed.
func (s *Server) backup(ctx context.Context) (io.ReadCloser, error) {
	dir, err := os.MkdirTemp(filepath.Join(s.opts.Dir, embedded.TempDir), "download")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	archive := filepath.Join(dir, "archive")
	err = embedded.Backup(ctx, archive, embedded.Source{Dir: s.opts.Dir, Control: s.control, ClickHouse: s.embedded, Hold: s.keeper.Hold})
	if err != nil {
		return nil, err
	}
	return os.Open(archive)
}
