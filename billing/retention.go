package billing

import (
	"context"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
)

const retireEvery = time.Hour

// Keep looks for a restore and runs [Ledger.Retire], at once and then every hour, until
// ctx ends. It outlasts failures of either store, and any number of processes may run it.
func (l *Ledger) Keep(ctx context.Context) {
	for {
		if err := l.Series.watchStores(ctx); err != nil && ctx.Err() == nil {
			l.opts.Logger.Warn("looking for a restore failed, and will be tried again in an hour", "error", err)
		}
		days, err := l.Retire(ctx)
		if len(days) > 0 {
			l.opts.Logger.Info("retention dropped raw records", "days", len(days),
				"first", days[0].Format(time.DateOnly), "last", days[len(days)-1].Format(time.DateOnly))
		}
		if err != nil && ctx.Err() == nil {
			l.opts.Logger.Warn("retention failed, and will be tried again in an hour", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retireEvery):
		}
	}
}

// Retire drops the raw records of each UTC day once every period that overlaps
// it has been closed, for every tenant, for `retention.records_after_close`. It
// returns the days that it froze. With no such setting it does nothing.
func (l *Ledger) Retire(ctx context.Context) ([]time.Time, error) {
	snapshot, err := l.rules.Snapshot(ctx)
	if err != nil || snapshot.Settings().Retention == nil {
		return nil, err
	}
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	keep := time.Duration(snapshot.Settings().Retention.RecordsAfterClose)
	held := map[Period]books.Range{}
	var failed error
	frozen, err := l.retention.Retire(ctx, func(day books.Range) bool {
		first := periodAt(day.FromUS - widestZoneUS)
		if len(config.hasBillingDay) > 0 {
			first = max(first.plus(-1), periodAt(0))
		}
		for p := first; p <= periodAt(day.ToUS+widestZoneUS) && failed == nil; p = p.plus(1) {
			if _, known := held[p]; !known {
				held[p], failed = l.held(ctx, config, p, keep)
			}
			if overlap(held[p], day) {
				return false
			}
		}
		return failed == nil
	})
	if failed != nil {
		return frozen, failed
	}
	return frozen, err
}

// held returns the span of a period's tenants that are open, or were closed less than keep ago. A month's takes in its second periods.
func (l *Ledger) held(ctx context.Context, config *configHistory, p Period, keep time.Duration) (books.Range, error) {
	d, err := l.draft(ctx, config, p, "")
	if err != nil {
		return books.Range{}, err
	}
	span := d.span()
	hold := func(a *Account) {
		if d.now.Sub(a.ClosedAt) < keep {
			span = union(span, a.Range())
		}
	}
	for _, a := range d.done.accounts {
		hold(a)
	}
	if d.done.unlisted != nil {
		hold(d.done.unlisted.Named)
	}
	if p.IsSecond() {
		return span, nil
	}
	for _, second := range slices.Concat(d.seconds, d.closedSeconds) {
		more, err := l.held(ctx, config, second, keep)
		if err != nil {
			return span, err
		} else if more != (books.Range{}) {
			span = union(span, more)
		}
	}
	return span, nil
}
