package spending

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/adjustments"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// Passes are passEvery apart, or restFactor times as long as the last one took, which bounds their share of the warehouse.
	passEvery  = 250 * time.Millisecond
	restFactor = 2
	maxRest    = 10 * time.Second
	// idleEvery is for while no tenant has a balance or a monthly spend limit.
	idleEvery   = time.Second
	passTimeout = 2 * time.Minute
	// tenantsAtOnce is how many are read and stored together, and how many of the backlog a pass takes.
	tenantsAtOnce = 1000
)

// Adjuster keeps the adjustments of balances, included units and monthly spend limits in step with the books.
// Any number of processes may run one on the same stores: each does all the work, and the table keeps the newer figure.
type Adjuster struct {
	Balances *billing.Balances
	Ceilings *books.Ceilings
	Catalog  *proof.Catalog
	Streams  *proof.Streams
	Rules    *store.Store
	Table    *adjustments.Table
	Outbox   *webhook.Outbox
	Now      func() time.Time
	Logger   *slog.Logger

	// caughtUpUS is when the last pass began that left no news waiting.
	caughtUpUS atomic.Int64
	waiting    atomic.Int64
	lone       atomic.Pointer[loneFeed]
	hasPassed  atomic.Bool // a pass has ended, even if it failed
}

// Lag returns how long news may have waited to be adjusted for, and how many tenants are waiting for a routine check.
func (a *Adjuster) Lag() (lag time.Duration, backlog int64) {
	nowUS := a.Now().UnixMicro()
	a.caughtUpUS.CompareAndSwap(0, nowUS)
	return time.Duration(nowUS-a.caughtUpUS.Load()) * time.Microsecond, a.waiting.Load()
}

// Run adjusts until ctx ends, and reports each pass to task.
func (a *Adjuster) Run(ctx context.Context, task *loop.Task) {
	w := newWatch(a)
	for rest := time.Duration(0); loop.Pause(ctx, rest, nil); {
		began := a.Now()
		limited, cancel := context.WithTimeout(ctx, passTimeout)
		err := a.pass(limited, w)
		if cancel(); ctx.Err() != nil {
			return
		}
		if task.Report(err); err == nil {
			a.caughtUpUS.Store(began.UnixMicro())
		}
		a.waiting.Store(int64(len(w.backlog)))
		a.hasPassed.Store(true)
		if rest = min(max(passEvery, restFactor*a.Now().Sub(began)), maxRest); err != nil || len(w.dueUS) == 0 {
			rest = max(rest, idleEvery)
		}
	}
}

// pass adjusts for every tenant that has news, and for some of the backlog.
func (a *Adjuster) pass(ctx context.Context, w *watch) error {
	if err := w.readStore(ctx); err != nil {
		return err
	}
	// The process that took a grant has done this, unless it died first.
	for tenant := range w.granted {
		if err := a.addGrants(ctx, tenant); err != nil {
			return err
		}
		delete(w.granted, tenant)
	}
	if err := w.readArrivals(ctx); err != nil {
		return err
	}
	var failed error
	for tenants := range slices.Chunk(w.take(tenantsAtOnce), tenantsAtOnce) {
		done, stale, err := a.adjust(ctx, tenants)
		if err != nil {
			return err
		}
		if err := cmp.Or(a.writeFunds(ctx, done), a.announce(ctx, done, w.arrivals)); err != nil {
			failed = err
		} else {
			w.finish(tenants, done, stale)
		}
	}
	return failed
}

// adjust works out some tenants' adjustments, and stores those that have changed. Those that
// are stale must be done again. It leaves out the tenants that are not listed, or cannot be priced.
func (a *Adjuster) adjust(ctx context.Context, tenants []string) (done []*figures, stale []string, err error) {
	since, err := a.Table.Version(ctx)
	if err != nil {
		return nil, nil, err
	}
	completeUS, err := a.completeUS(ctx, "")
	if err != nil {
		return nil, nil, err
	}
	snapshot, err := a.Rules.Snapshot(ctx)
	if err != nil {
		return nil, nil, err
	}
	positions, err := a.Balances.Read(ctx, billing.BalanceQuery{Tenants: tenants})
	if err != nil {
		return nil, nil, err
	}
	var keys []allocator.Key
	for i := range positions {
		if p := &positions[i]; p.Err != nil {
			a.cannotPrice(p.Tenant, p.Err)
		} else {
			f := newFigures(p, snapshot, completeUS)
			done, keys = append(done, f), append(keys, f.keys()...)
		}
	}
	stored, err := a.Table.Get(ctx, keys)
	if err != nil {
		return nil, nil, err
	}
	var changed []allocator.Adjustment
	done = slices.DeleteFunc(done, func(f *figures) bool {
		list, err := f.work(stored)
		if changed = append(changed, list...); err != nil {
			a.cannotPrice(f.Tenant, err)
		}
		return err != nil
	})
	stale, err = a.Table.Put(ctx, since, changed, a.Now())
	return slices.DeleteFunc(done, func(f *figures) bool { return slices.Contains(stale, f.Tenant) }), stale, err
}

func (a *Adjuster) cannotPrice(tenant string, err error) {
	a.Logger.Warn("a tenant's usage cannot be priced, so gateways keep its last balance and spend limit", "tenant", tenant, "error", err)
}

// completeUS returns the time before which the books have the records of all gateways' streams but one. It waits for none that is lost.
func (a *Adjuster) completeUS(ctx context.Context, except string) (int64, error) {
	now := a.Now()
	coverage, err := a.Streams.Coverage(ctx, nil, now.Add(-longestPeriod).UnixMicro())
	completeUS := now.UnixMicro()
	for _, c := range coverage {
		if !c.Ended && !c.Lost && c.Stream != except {
			completeUS = min(completeUS, c.ThroughUS)
		}
	}
	return completeUS, err
}

// writeFunds tells gateways of top-ups, for their standby. Allocators must have the adjustments first.
func (a *Adjuster) writeFunds(ctx context.Context, done []*figures) error {
	toppedUp := map[string]*figures{}
	for _, f := range done {
		if f.funds != nil {
			toppedUp[f.Tenant] = f
		}
	}
	if len(toppedUp) == 0 {
		return nil
	}
	by := store.Options{Actor: "tollbook", Reason: "a top-up sets the balance's standby", Now: a.Now()}
	_, err := a.Rules.EditTenants(ctx, slices.Sorted(maps.Keys(toppedUp)), by, func(id string, t *rules.Tenant) {
		if f := toppedUp[id]; t.Funds[f.now.Tariff.Currency].Granted < f.funds.Granted {
			if t.Funds == nil {
				t.Funds = map[string]rules.Funds{}
			}
			t.Funds[f.now.Tariff.Currency] = *f.funds
		}
	})
	if err != nil {
		return fmt.Errorf("writing the standby of balances: %w", err)
	}
	return nil
}

// announce has webhooks sent for the thresholds that have been crossed.
func (a *Adjuster) announce(ctx context.Context, done []*figures, arrivals map[string]arrived) error {
	var balances []webhook.Balance
	var limits []webhook.MonthlySpend
	for _, f := range done {
		if f.now.Terms == nil {
			continue
		}
		t, refusals := f.now.Tariff, arrivals[f.Tenant].refusals
		for i := range f.Balances {
			b := webhook.Balance{Balance: &f.Balances[i], Tenant: f.Tenant, Plan: f.now.Terms.Plan}
			b.Prepaid = t != nil && t.Balance != nil && t.Currency == b.Currency
			for _, r := range refusals {
				if b.Prepaid && r.Scope == schemas.ScopeBalance {
					b.RefusedUS = max(b.RefusedUS, r.LastUS)
				}
			}
			balances = append(balances, b)
		}
		if q := monthlySpend(&f.now); q != nil {
			l := webhook.MonthlySpend{
				Tenant: f.Tenant, Plan: f.now.Terms.Plan, Currency: t.Currency, Quota: q, Period: f.Current.Account.Range(), SpentTicks: price.Ticks(f.Current.Cost[t.Currency]),
			}
			for _, r := range refusals {
				if r.Scope == schemas.ScopeTenant && r.Policy == q.Name && r.LastUS >= l.Period.FromUS {
					l.RefusedSnapshot = r.Snapshot
				}
			}
			limits = append(limits, l)
		}
	}
	return a.Outbox.NoteMoney(ctx, a.Rules, balances, limits)
}
