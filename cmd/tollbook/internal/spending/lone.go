package spending

// This file does for a node that counts alone what allocators do in a fleet.

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/adjustments"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

const (
	recountPoll = 50 * time.Millisecond
	// recountAgain is the time between looks at a stream that the node's spool does not have, and between attempts.
	recountAgain = 2 * time.Second
	// firstRecountFor is how long a node that has lost its counters waits for the books before it serves.
	firstRecountFor = 5 * time.Second
	// firstPassFor is how long any node waits for the adjustments to be brought up to date.
	firstPassFor = 3 * time.Second
)

// loneFeed passes the table's adjustments to the node in this process.
type loneFeed struct {
	table   *adjustments.Table
	applied atomic.Int64 // the latest version that the node has
}

// await waits briefly until the node has what the table has now, so that the request after a top-up finds it.
func (l *loneFeed) await(ctx context.Context) {
	if l == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 250*time.Millisecond) // a write that stored nothing never reaches the node
	defer cancel()
	for version, err := l.table.Version(ctx); err == nil && l.applied.Load() < int64(version); {
		if !loop.Pause(ctx, time.Millisecond, nil) {
			return
		}
	}
}

// Feed gives a node that counts alone the adjustments until stop, and has its balances recounted from the
// records. It returns when the node may serve. Call it before the node's first request, since it takes that to be its start.
func (a *Adjuster) Feed(ctx context.Context, n *node.Node, recounting *loop.Task) (stop func(), err error) {
	a.awaitFirstPass(ctx)
	feed, startUS := &loneFeed{table: a.Table}, a.Now().UnixMicro()
	var balances []allocator.Subject
	fed, recounted := make(chan struct{}), make(loop.Signal)
	stop = loop.Start(func(ctx context.Context) {
		first := true
		a.Table.Follow(ctx, func(list []allocator.Adjustment) {
			latest := feed.applied.Load()
			for _, adjustment := range list {
				if n.Adjust(adjustment); first && adjustment.Limit.IsBalance() {
					balances = append(balances, adjustment.Subject)
				}
				latest = max(latest, adjustment.Version)
			}
			if feed.applied.Store(latest); first {
				first = false
				close(fed)
			}
		})
	}, func(ctx context.Context) {
		select {
		case <-ctx.Done():
		case <-fed:
			a.recountOnceDelivered(ctx, n, balances, startUS, recounting, recounted)
		}
	})
	select {
	case <-ctx.Done():
		stop()
		return nil, ctx.Err()
	case <-fed:
	}
	if !n.HadCheckpoint() {
		loop.Pause(ctx, firstRecountFor, recounted)
	}
	a.lone.Store(feed)
	return stop, nil
}

// awaitFirstPass waits briefly for [Adjuster.Run], if any tenant needs it. While no server ran, an import
// may have used up what the stored adjustments still offer.
func (a *Adjuster) awaitFirstPass(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, firstPassFor)
	defer cancel()
	snapshot, snapshotErr := a.Rules.Snapshot(ctx)
	tenants, err := a.Rules.ChangedSince(ctx, rules.KindTenant, 0)
	if snapshotErr != nil || err != nil {
		return // Run reports it
	}
	nowUS := a.Now().UnixMicro()
	needed := slices.ContainsFunc(tenants, func(tenant string) bool { return needsBooks(snapshot, tenant, nowUS) })
	for needed && !a.hasPassed.Load() {
		if !loop.Pause(ctx, 10*time.Millisecond, nil) {
			return
		}
	}
}

// recountOnceDelivered closes first when the books have the spool's earlier streams, and the balances have been recounted.
// Another stream may be open still, as after a restore. They are then recounted again whenever more of it is verified.
func (a *Adjuster) recountOnceDelivered(ctx context.Context, n *node.Node, balances []allocator.Subject, startUS int64, task *loop.Task, first chan<- struct{}) {
	if len(balances) == 0 {
		close(first)
		return
	}
	for n.Status().Spool.EarlierStreams > 0 {
		if !loop.Pause(ctx, recountPoll, nil) {
			return
		}
	}
	own, countedUS := n.Status().Spool.Stream, int64(-1)
	for running := true; running; running = countedUS < startUS && loop.Pause(ctx, recountAgain, nil) {
		completeUS, err := a.completeUS(ctx, own)
		if err == nil && completeUS != countedUS {
			err = a.recount(ctx, n, balances, own, startUS)
		}
		if ctx.Err() != nil {
			return
		}
		if task.Report(err); err == nil {
			if countedUS < 0 {
				close(first)
			}
			countedUS = completeUS
		}
	}
}

// recount tells the node what other streams than its own took of each balance before it started.
func (a *Adjuster) recount(ctx context.Context, n *node.Node, balances []allocator.Subject, own string, startUS int64) error {
	query, meters := books.SpendingQuery{Range: books.Range{ToUS: startUS}}, map[string][]string{}
	for _, b := range balances {
		query.Tenants, meters[b.Tenant] = append(query.Tenants, b.Tenant), append(meters[b.Tenant], b.Meter)
	}
	ticks := map[[2]string]int64{}
	sum := func(query books.SpendingQuery, sign int64) error {
		return a.Ceilings.Spending(ctx, query, func(s books.Spending) {
			for _, meter := range meters[s.Tenant] {
				ticks[[2]string{s.Tenant, meter}] += sign * int64(s.Totals.Taken(meter))
			}
		})
	}
	// The node has itself counted the outcomes of earlier requests that came since its start, though they bear those
	// requests' times. They are read first, so that one which arrives in between counts twice and not never.
	late := query
	late.FromUS, late.Streams = startUS-(24*time.Hour).Microseconds(), []string{own}
	if err := sum(late, -1); err != nil {
		return err
	}
	if err := sum(query, 1); err != nil {
		return err
	}
	for _, b := range balances {
		n.RecountBalance(b.Tenant, b.Meter[len(schemas.BalanceMeter("")):], ticks[[2]string{b.Tenant, b.Meter}])
	}
	return nil
}
