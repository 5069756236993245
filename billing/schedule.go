package billing

import (
	"context"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
)

// CloseDue closes, oldest first, every period that has ended for some open tenant.
// It ignores req.Period, and stops after a period that is incomplete.
//
// A month from before anything was configured is due only if it has records:
// the import of one old log must not bill a base for every month since.
func (l *Ledger) CloseDue(ctx context.Context, req CloseRequest) (Result, error) {
	all, deadline := newResult(), time.Now().Add(req.Wait)
	periods, err := l.due(ctx, req.Tenant)
	if err != nil {
		return Result{}, err
	}
	for _, req.Period = range periods {
		req.Wait = time.Until(deadline)
		r, err := l.Close(ctx, req)
		if err != nil {
			return Result{}, err
		}
		all.Invoices, all.Tenants = append(all.Invoices, r.Invoices...), append(all.Tenants, r.Tenants...)
		all.Gaps, all.Deferred = r.Gaps, r.Deferred
		if slices.ContainsFunc(r.Tenants, func(o Outcome) bool { return o.Status == StatusIncomplete }) {
			all.Complete = false
			break
		}
	}
	return all, nil
}

// due lists the periods with something to close. If there are none it gives the
// last that was closed, so that a retry returns the invoices whose answer was lost.
func (l *Ledger) due(ctx context.Context, tenant string) (periods []Period, err error) {
	config, err := l.history(ctx)
	if err != nil {
		return nil, err
	}
	activity, err := l.books.Activity(ctx)
	if err != nil {
		return nil, err
	}
	begun, err := collect(ctx, l.db, func(p *Period) []any { return []any{p} }, `SELECT DISTINCT period FROM billing_pins ORDER BY period`)
	if err != nil {
		return nil, err
	}
	nowUS := l.opts.Now().UnixMicro()
	first := periodAt(min(nowUS, config.sinceUS) - widestZoneUS)
	if span := activity.Span(); span.ToUS > 0 {
		first = min(first, periodAt(span.FromUS-widestZoneUS))
	}
	if len(begun) > 0 {
		first = min(first, begun[0])
	}
	for p := first; p.utc().ToUS-widestZoneUS <= nowUS; p = p.plus(1) {
		wanted := func(r consumers.Range) bool {
			return r.ToUS > config.sinceUS || activity.In(r) > 0 || slices.Contains(begun, p)
		}
		if !wanted(p.widest()) {
			continue
		}
		d, err := l.draft(ctx, config, p, tenant)
		if err != nil {
			return nil, err
		}
		if !wanted(d.span()) {
			continue
		}
		new(Result).leave(d, StatusNotEnded, func(r consumers.Range) bool { return r.ToUS > d.now.UnixMicro() })
		if !d.empty() {
			periods = append(periods, p)
		}
	}
	if len(periods) == 0 && len(begun) > 0 {
		periods = begun[len(begun)-1:]
	}
	return periods, nil
}
