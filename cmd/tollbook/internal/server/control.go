package server

import (
	"cmp"
	"context"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/portal"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/switches"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/connections"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/producer"
)

// switchesFile has the switches of enforcement that the control store has yet to take.
const switchesFile = "switches.json"

// controlRole serves the API and the portal, and does the work that keeps the books and drives rollouts.
type controlRole struct {
	*process
	url    string // where other processes reach it
	ports  *listeners
	broker *broker
	stores *stores
	// drain waits until the spool of this process's gateway is verified. It is nil without one.
	drain func(context.Context) error
	gate  *api.Gate
}

// start adds the API and the portal to routes, and returns what they serve.
func (c controlRole) start(ctx context.Context, routes *http.ServeMux, address *Address) (*api.Backend, error) {
	backend, err := c.openBackend(ctx)
	if err != nil {
		return nil, err
	}
	c.startAdjuster(backend)
	if c.opts.Temporary {
		api.Mount(routes, backend)
	} else if err := c.serveWithPortal(ctx, routes, backend, address); err != nil {
		return nil, err
	}
	if err := c.keepSwitches(ctx, routes); err != nil {
		return nil, err
	}
	addBooksMetrics(c.metrics, c.broker, c.stores)
	keeper := c.stores.keeper
	c.stores.onceMigrated(keeper.Run, keeper.Verifying, keeper.RollingUp, keeper.Compacting, keeper.Listening)
	if !c.opts.Temporary { // a command that only reads must drop nothing
		startAuditor(c.stores)
		c.stores.onceMigrated(backend.Ledger.Keep)
		c.driveRollouts()
		c.repeat("waiving lost streams", proof.PolicyEvery, c.waiveByPolicy)
	}
	return backend, c.startEvents(ctx, backend.Events)
}

// keepSwitches lets `enforce off` and `on` work while the control store is down, and stores them when it is back.
func (c controlRole) keepSwitches(ctx context.Context, routes *http.ServeMux) error {
	keeper := c.stores.plane.Switches
	if err := keeper.KeepIn(filepath.Join(c.opts.Dir, switchesFile)); err != nil {
		return err
	}
	if c.opts.Fleet() {
		keeper.Join(c.url, client.NewTransport(c.opts.Trust))
		routes.HandleFunc(switches.RelayRoute, keeper.ServeRelay)
	}
	_ = keeper.Sync(ctx) // if it fails, so will the next, which is logged
	c.repeat("storing the enforcement switch", switches.SyncEvery, keeper.Sync)
	return nil
}

// openBackend opens each package that the API serves, and applies --config.
func (c controlRole) openBackend(ctx context.Context) (*api.Backend, error) {
	s := c.stores
	token, err := adminToken(&c.opts)
	if err != nil {
		return nil, err
	}
	if s.plane, err = control.Open(ctx, s.control); err != nil {
		return nil, err
	}
	b := &api.Backend{
		Warehouse: s.warehouse, Keeper: s.keeper, Messages: s.messages, Control: s.control, Plane: s.plane,
		Auth:   api.Authenticator{AdminToken: token, NodeToken: c.opts.NodeToken, Stored: s.plane.Tokens},
		Issuer: c.opts.Issuer, Fleet: c.opts.Fleet(), Events: c.newIntake(), Gate: c.gate, Closed: countCloses(c.metrics), Now: clock.Now, Logger: c.opts.Logger,
	}
	b.Drain = func(ctx context.Context) error {
		draining := pool.New().WithContext(ctx)
		if draining.Go(b.Events.Spool.Drain); c.drain != nil {
			draining.Go(c.drain)
		}
		return draining.Wait()
	}
	if s.embedded != nil {
		b.Backup = s.backup
	}
	b.Ledger, err = billing.Open(ctx, s.control, s.warehouse, s.keeper, s.plane.Rules, billing.Options{Issued: webhook.InvoicesClosed, Voided: webhook.InvoiceVoided, Logger: c.opts.Logger})
	if err != nil {
		return nil, err
	}
	b.Overview = overview.New(b.Ledger, s.plane.Rules, s.warehouse.Ceilings, clock.Now)
	b.Overview.Patience = c.opts.PagePatience
	c.onClose(b.Overview.Close)
	// A restore is noted before --config is applied, so that it is the next entry in the audit trail.
	err = embedded.TakeRestore(c.opts.Dir, func(backup string, at time.Time) error { return b.Ledger.Series.NoteRestore(ctx, backup, at) })
	if err != nil {
		return nil, err
	}
	if c.opts.Config != nil {
		if err := c.applyConfig(ctx); err != nil {
			return nil, err
		}
	}
	b.Logs, err = logs.Open(ctx, logs.Options{
		Dir: filepath.Join(c.opts.Dir, embedded.TempDir, "backfill"), Control: s.control, Rules: s.plane.Rules, Streams: s.keeper.Streams, Catalog: s.keeper.Catalog,
		Producer: producer.Options{Node: c.opts.Node, Region: c.opts.Region, Kafka: c.broker.options, Logger: c.opts.Logger},
	})
	if err != nil {
		return nil, err
	}
	if err := c.startPushes(ctx, b); err != nil {
		return nil, err
	}
	b.Outbox, err = c.startWebhooks(ctx)
	return b, err
}

func (c controlRole) waiveByPolicy(ctx context.Context) error {
	waivers, err := c.stores.keeper.Waivers.ApplyPolicy(ctx, audit.Add)
	for _, w := range waivers {
		c.opts.Logger.Info("the policy has waived a lost stream", "stream", w.Stream, "node", w.Lost.Node, "max_records", w.Lost.MaxRecords)
	}
	return err
}

func (c controlRole) applyConfig(ctx context.Context) error {
	opts := store.Options{Actor: "serve", Reason: "--config", Now: time.Now(), File: c.opts.ConfigName, Serving: true}
	if c.opts.answersProxies() {
		services, err := nodewire.Cluster(c.opts.Services)
		if err != nil {
			return err
		}
		// No proxy has asked yet, so none is known to have a snippet that logs no outcomes.
		opts.ForwardAuth = []nodes.ForwardAuth{{Name: c.opts.Node, Services: services, TakesOutcomes: true}}
	}
	applied, err := c.stores.plane.Rules.Follow(ctx, c.opts.Config, opts)
	for _, notice := range applied.Notices {
		c.opts.Logger.Warn(notice)
	}
	return err
}

// serveWithPortal adds the API and every role's pages to routes, and serves the tenants' alone on --portal.
func (c controlRole) serveWithPortal(ctx context.Context, routes *http.ServeMux, b *api.Backend, address *Address) (err error) {
	if b.SignIn, err = signin.Open(ctx, b.Control, b.Tokens, b.Auth.AdminToken); err != nil {
		return err
	}
	var public *port
	if c.opts.Portal != "" {
		if public, err = c.ports.listen("--portal", c.opts.Portal, connections.Public, &address.Portal); err != nil {
			return err
		}
	}
	b.PortalURL = cmp.Or(strings.TrimSuffix(c.opts.PortalURL, "/"), address.Portal)
	api.Mount(routes, b)
	portal.Mount(routes, b)
	if public != nil {
		c.ports.serveAPI(public, portal.Public(routes, b))
	}
	return nil
}

// startWebhooks opens the outbox, which every close writes to, and with an endpoint also sends from it.
func (c controlRole) startWebhooks(ctx context.Context) (*webhook.Outbox, error) {
	outbox, err := webhook.Open(ctx, c.stores.control, time.Now)
	if err != nil || c.opts.Webhook == nil {
		return outbox, err
	}
	if err := outbox.Enable(ctx); err != nil {
		return nil, err
	}
	c.background(func(ctx context.Context) error {
		outbox.Send(ctx, c.opts.Webhook, c.opts.Logger)
		return nil
	})
	c.stores.onceMigrated(func(ctx context.Context) {
		var gate webhook.Gate
		if c.gate != nil {
			gate = c.gate.Left
		}
		outbox.Watch(ctx, c.stores.warehouse.Ceilings, gate, c.stores.plane.Rules, c.opts.Logger)
	})
	c.metrics.addQuery("the outbox", func(ctx context.Context, send sender) error {
		for _, state := range []webhook.State{webhook.Pending, webhook.Failed} {
			n, err := outbox.Count(ctx, state)
			if err != nil {
				return err
			}
			send(gauge, "webhook_events", "Events that are not delivered.", float64(n), labels{"state": string(state)})
		}
		return nil
	})
	return outbox, nil
}

const (
	// haltEvery is short, because a node that has rejected a rule takes no later change,
	// not even a revocation, until that rule is rolled back.
	haltEvery    = 500 * time.Millisecond
	advanceEvery = 2 * time.Second
	// advanceTimeout is how long one pass over the rollouts may read records.
	advanceTimeout = 20 * time.Second
)

// driveRollouts has two loops, so that a slow warehouse never delays the halt of a rejected rollout.
func (c controlRole) driveRollouts() {
	c.repeat("halting rejected rollouts", haltEvery, func(ctx context.Context) error { return c.stores.plane.Rollouts.HaltRejected(ctx, time.Now()) })
	c.repeat("advancing rollouts", advanceEvery, func(ctx context.Context) error {
		return c.stores.plane.Rollouts.Advance(ctx, c.stores.warehouse.Traffic, advanceTimeout, time.Now())
	})
}
