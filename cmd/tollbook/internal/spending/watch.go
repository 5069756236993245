package spending

// This file finds the tenants whose adjustments may have to change.

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// arrivalSpanUS is more than a record takes from being received to being listed in the control store,
	// and than consumers' clocks differ. Arrivals are read from one to two of these back.
	arrivalSpanUS = int64(time.Minute / time.Microsecond)
	// Every tenant is looked at each listEveryUS, for a prepaid plan or a spend limit that begins by a date.
	listEveryUS = int64(time.Hour / time.Microsecond)
	// checkEveryUS bounds how long a change that nothing announces, such as a close, waits to be adjusted for.
	checkEveryUS = int64(24 * time.Hour / time.Microsecond)
)

// watch is what one process knows of the tenants that have a grant, a prepaid plan or a monthly spend limit.
// It is only in memory, so a process starts with all of them in its backlog.
type watch struct {
	*Adjuster
	// dueUS has each such tenant, and when time alone will next change its figures.
	dueUS      map[string]int64
	firstDueUS int64
	// news has the tenants to do at once, and backlog those that can wait their turn.
	// granted has those with a new grant, which counts even while the books cannot be read.
	news, backlog, granted map[string]bool

	snapshot      uint64
	listedUS      int64
	lastEntry     int64
	lastExclusion int64

	// arrivals has the records received from sinceUS on, as they were when the control store listed quarters.
	arrivals map[string]arrived
	sinceUS  int64
	quarters []books.Quarter
	readUS   int64
}

// arrived is one tenant's latest records.
type arrived struct {
	digest   uint64
	refusals []books.Arrival
}

func newWatch(a *Adjuster) *watch {
	return &watch{Adjuster: a, dueUS: map[string]int64{}, news: map[string]bool{}, backlog: map[string]bool{}, granted: map[string]bool{}}
}

// add makes a tenant watched, and puts it in a queue.
func (w *watch) add(queue map[string]bool, tenant string) {
	w.dueUS[tenant], queue[tenant] = math.MaxInt64, true
}

func (w *watch) watches(tenant string) bool { return w.dueUS[tenant] != 0 }

// readStore looks for new grants and exclusions, changes to the configuration, and figures that have come due.
func (w *watch) readStore(ctx context.Context) error {
	starting := w.snapshot == 0
	if err := w.readGrants(ctx, starting); err != nil {
		return err
	}
	if err := w.readConfig(ctx, starting); err != nil {
		return err
	}
	if err := w.readExclusions(ctx, starting); err != nil {
		return err
	}
	if nowUS := w.Now().UnixMicro(); nowUS >= w.firstDueUS {
		w.firstDueUS = math.MaxInt64
		for tenant, dueUS := range w.dueUS {
			if dueUS <= nowUS {
				w.add(w.backlog, tenant)
			} else {
				w.firstDueUS = min(w.firstDueUS, dueUS)
			}
		}
	}
	return nil
}

func (w *watch) readGrants(ctx context.Context, starting bool) error {
	last, err := w.Balances.LastEntry(ctx)
	if err != nil || last == w.lastEntry {
		return err
	}
	if last < w.lastEntry { // the store has been put back to a backup
		w.lastEntry, starting = 0, true
	}
	tenants, err := w.Balances.ChangedAfter(ctx, w.lastEntry)
	if err != nil {
		return err
	}
	for _, tenant := range tenants {
		if starting {
			w.add(w.backlog, tenant)
		} else {
			w.add(w.news, tenant)
			w.granted[tenant] = true
		}
	}
	w.lastEntry = last
	return nil
}

func (w *watch) readExclusions(ctx context.Context, starting bool) error {
	tenants, last, err := w.Balances.ExcludedAfter(ctx, w.lastExclusion)
	if err != nil {
		return err
	}
	queue := w.news
	if last < w.lastExclusion { // the store has been put back to a backup
		tenants, queue = slices.Collect(maps.Keys(w.dueUS)), w.backlog
	} else if starting {
		queue = w.backlog
	}
	for _, tenant := range tenants {
		if w.watches(tenant) {
			w.add(queue, tenant)
		}
	}
	w.lastExclusion = last
	return nil
}

func (w *watch) readConfig(ctx context.Context, starting bool) error {
	snapshot, err := w.Rules.Snapshot(ctx)
	nowUS := w.Now().UnixMicro()
	listing := nowUS-w.listedUS >= listEveryUS || nowUS < w.listedUS
	if err != nil || snapshot.Number() == w.snapshot && !listing {
		return err
	}
	var tenants []string
	all := starting || snapshot.Number() < w.snapshot
	if !all {
		plans, err := w.Rules.ChangedSince(ctx, rules.KindPlan, w.snapshot)
		if err != nil {
			return err
		}
		if tenants, err = w.Rules.ChangedSince(ctx, rules.KindTenant, w.snapshot); err != nil {
			return err
		}
		all = len(plans) > 0
	}
	queue := w.news
	if len(tenants) > tenantsAtOnce {
		queue = w.backlog
	}
	for _, tenant := range tenants {
		if w.watches(tenant) || needsBooks(snapshot, tenant, nowUS) {
			w.add(queue, tenant)
		}
	}
	if all || listing {
		if tenants, err = w.Rules.ChangedSince(ctx, rules.KindTenant, 0); err != nil {
			return err
		}
		for _, tenant := range tenants {
			if watched := w.watches(tenant); watched && all || !watched && needsBooks(snapshot, tenant, nowUS) {
				w.add(w.backlog, tenant)
			}
		}
		w.listedUS = nowUS
	}
	w.snapshot = snapshot.Number()
	return nil
}

// needsBooks reports whether a tenant has a prepaid plan or a monthly spend limit, or will before the next listing.
func needsBooks(snapshot *rules.Snapshot, tenant string, nowUS int64) bool {
	for _, atUS := range []int64{nowUS, nowUS + 2*listEveryUS} {
		st := snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), atUS)
		if st.Tariff != nil && st.Tariff.Balance != nil || monthlySpend(&st) != nil {
			return true
		}
		if st.Holds(nowUS + 2*listEveryUS) {
			break
		}
	}
	return false
}

// readArrivals finds the tenants that have new records. It asks the warehouse only if the control store lists some.
func (w *watch) readArrivals(ctx context.Context) error {
	nowUS := w.Now().UnixMicro()
	if len(w.dueUS) == 0 {
		w.readUS = nowUS
		return nil
	}
	// The span goes back to before the last reading. A process's first is covered by its backlog.
	sinceUS := nowUS
	if w.readUS != 0 {
		sinceUS = min(w.readUS, nowUS)
	}
	sinceUS -= sinceUS%arrivalSpanUS + arrivalSpanUS
	quarters, err := w.Catalog.ChangedSince(ctx, sinceUS)
	if err != nil {
		return err
	}
	if sinceUS == w.sinceUS && slices.EqualFunc(quarters, w.quarters, func(a, b books.Quarter) bool { return a.StartUS == b.StartUS && a.Changes == b.Changes }) {
		w.readUS = nowUS
		return nil
	}
	startsUS := make([]int64, len(quarters))
	for i, q := range quarters {
		startsUS[i] = q.StartUS
	}
	arrivals := map[string]arrived{}
	err = w.Ceilings.Arrivals(ctx, startsUS, sinceUS, func(a books.Arrival) {
		if !w.watches(a.Tenant) {
			return
		}
		sum := arrivals[a.Tenant]
		if sum.digest += a.Digest; a.Scope != "" {
			sum.refusals = append(sum.refusals, a)
		}
		arrivals[a.Tenant] = sum
	})
	if err != nil {
		return err
	}
	// Records can be seen here a moment before the control store lists them, and so before a balance is read with them.
	// That is made good by the tenant's next record, or else when these leave the span, which also changes its digest.
	for _, some := range []map[string]arrived{arrivals, w.arrivals} {
		for tenant := range some {
			if arrivals[tenant].digest != w.arrivals[tenant].digest {
				w.add(w.news, tenant)
			}
		}
	}
	w.arrivals, w.sinceUS, w.quarters, w.readUS = arrivals, sinceUS, quarters, nowUS
	return nil
}

// take returns the tenants that have news, and then some of the backlog. They stay queued until they are finished.
func (w *watch) take(ofBacklog int) []string {
	var waiting []string
	for tenant := range w.backlog {
		if len(waiting) == ofBacklog {
			break
		} else if !w.news[tenant] {
			waiting = append(waiting, tenant)
		}
	}
	return append(slices.Sorted(maps.Keys(w.news)), waiting...)
}

func (w *watch) finish(tenants []string, done []*figures, stale []string) {
	checkUS := w.Now().UnixMicro() + checkEveryUS
	for _, tenant := range tenants {
		if !slices.Contains(stale, tenant) {
			delete(w.news, tenant)
			delete(w.backlog, tenant)
			w.dueUS[tenant], w.firstDueUS = checkUS, min(w.firstDueUS, checkUS)
		}
	}
	for _, f := range done {
		w.dueUS[f.Tenant], w.firstDueUS = min(checkUS, f.dueUS), min(w.firstDueUS, f.dueUS)
	}
}
