package server

import (
	"context"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
)

// startAdjuster keeps what gateways know of balances and spend limits in step with the books.
func (c controlRole) startAdjuster(b *api.Backend) {
	s := c.stores
	adjuster := &spending.Adjuster{
		Balances: b.Ledger.Balances, Ceilings: s.warehouse.Ceilings, Catalog: s.keeper.Catalog, Streams: s.keeper.Streams,
		Rules: s.plane.Rules, Table: s.plane.Adjustments, Outbox: b.Outbox, Now: clock.Now, Logger: c.opts.Logger,
	}
	s.adjuster, b.Ledger.Balances.Changed = adjuster, adjuster.GrantsChanged
	if c.opts.Temporary && !c.opts.has(Gateway) { // nothing is served, and the next server begins with every tenant
		return
	}
	task := loop.NewTask(c.opts.Logger, "adjusting balances")
	s.onceMigrated(func(ctx context.Context) { adjuster.Run(ctx, task) }, task)
	c.metrics.add(func(send sender) {
		lag, backlog := adjuster.Lag()
		send(gauge, "adjustments_lag_seconds", "Time since balances and spend limits last took in all that the books had.", lag.Seconds(), nil)
		send(gauge, "adjustments_backlog", "Tenants whose balances and spend limits wait for a routine check.", float64(backlog), nil)
	})
}

// followAdjustments gives them to a node that counts alone, which has no allocator to do that.
func (g *gatewayRole) followAdjustments(ctx context.Context) error {
	if !g.opts.alone() || g.stores == nil || g.stores.adjuster == nil {
		return nil
	}
	task := loop.NewTask(g.opts.Logger, "recounting balances")
	g.metrics.addTasks(task)
	stop, err := g.stores.adjuster.Feed(ctx, g.node, task)
	if err == nil {
		g.onClose(func() error {
			stop()
			return nil
		})
	}
	return err
}
