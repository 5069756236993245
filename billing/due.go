package billing

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// CloseDue closes, oldest first, every period that has ended for some open tenant.
// It ignores req.Period, and stops after a period that is incomplete.
//
// A month from before anything was configured is due only if it has records:
// the import of one old log must not bill a base for every month since. Nor is it
// due for the few hours that another month's traffic has in it, in some time zone.
// In such a month, a period from a billing day is due if it has records or reaches past the first configuration.
func (l *Ledger) CloseDue(ctx context.Context, req CloseRequest) (Result, error) {
	if req.Preview != "" {
		return Result{}, fmt.Errorf("%w: a preview is of one period, so name that period to close it", ErrInvalid)
	}
	if err := l.Series.checkConfirmed(ctx); err != nil {
		return Result{}, err
	}
	all, deadline := newResult(), time.Now().Add(req.Wait)
	periods, skipped, err := l.due(ctx, req.Tenant)
	if err != nil {
		return Result{}, err
	}
	all.Skipped = skipped
	for _, p := range periods {
		req.Period, req.only, req.Wait = p.period, p.only, time.Until(deadline)
		r, err := l.Close(ctx, req)
		if err != nil {
			return Result{}, err
		}
		all.Invoices, all.Tenants = append(all.Invoices, r.Invoices...), append(all.Tenants, r.Tenants...)
		all.DeadLetters = max(all.DeadLetters, r.DeadLetters)
		all.Gaps, all.Deferred, all.Uncorrected = r.Gaps, r.Deferred, r.Uncorrected
		if slices.ContainsFunc(r.Tenants, func(o Outcome) bool { return o.Status == StatusIncomplete }) {
			all.Complete = false
			break
		}
	}
	return all, nil
}

// booksRange knows when the books began, and so tells the months to bill from those before tollbook was in use.
type booksRange struct {
	sinceUS, nowUS int64
	activity       books.Activity
	begun          []Period // the months that are closed for some tenant from their first day, in order
	lastClosed     Period
}

func (l *Ledger) booksRange(ctx context.Context, config *configHistory) (h *booksRange, err error) {
	h = &booksRange{sinceUS: config.sinceUS, nowUS: l.opts.Now().UnixMicro()}
	if h.activity, err = l.catalog.Activity(ctx); err != nil {
		return nil, err
	}
	pins, err := sqlrows.Collect(ctx, l.db, func(p *pinState) []any { return []any{&p.period, &p.FromUS} },
		`SELECT period, min(from_us) FROM billing_pins GROUP BY period`)
	slices.SortFunc(pins, func(a, b pinState) int { return cmp.Compare(a.period, b.period) })
	for _, p := range pins {
		// By this hour in UTC, the second of the month has begun in New Zealand.
		const secondDayUS = int64(11 * time.Hour / time.Microsecond)
		if h.lastClosed = p.period; len(config.hasBillingDay) == 0 || !p.period.IsSecond() && p.FromUS < p.period.utc().FromUS+secondDayUS {
			h.begun = append(h.begun, p.period)
		}
	}
	return h, err
}

// first is the earliest month that has, in some time zone, a configuration, a record or a close.
func (h *booksRange) first() Period {
	first := periodAt(min(h.nowUS, h.sinceUS) - widestZoneUS)
	if span := h.activity.Span(); span.ToUS > 0 {
		first = min(first, periodAt(span.FromUS-widestZoneUS))
	}
	if len(h.begun) > 0 {
		first = min(first, h.begun[0])
	}
	return first
}

// covers reports whether a month has a configuration, a close, or records that are in it in every time zone.
func (h *booksRange) covers(p Period) bool {
	return h.sinceUS < p.narrowest().ToUS || h.activity.In(p.narrowest()) > 0 || slices.Contains(h.begun, p)
}

// bills reports whether a month is one to bill: it is covered, or it has records in its first or last hours
// that do not simply spill over from a covered month next to it.
func (h *booksRange) bills(p Period) bool {
	utc, inner := p.utc(), p.narrowest()
	return h.covers(p) ||
		h.activity.In(books.Range{FromUS: utc.FromUS, ToUS: inner.FromUS}) > 0 && !h.covers(p.plus(-1)) ||
		h.activity.In(books.Range{FromUS: inner.ToUS, ToUS: utc.ToUS}) > 0 && !h.covers(p.plus(1))
}

// duePeriod is a period to close. See [CloseRequest] for only.
type duePeriod struct {
	period Period
	only   func(*Account) bool
}

func (h *booksRange) duePeriod(p Period) duePeriod {
	if h.bills(p.Month()) {
		return duePeriod{period: p}
	}
	return duePeriod{p, func(a *Account) bool {
		return a.Days != nil && (a.To.UnixMicro() > h.sinceUS || h.activity.In(a.Range()) > 0)
	}}
}

// keepOnly narrows the roster to some accounts. Given nil, it keeps all.
func (d *draft) keepOnly(only func(*Account) bool) {
	if only != nil {
		d.accounts, d.unlisted = slices.DeleteFunc(d.accounts, func(a *Account) bool { return !only(a) }), nil
	}
}

// mayBeDue reports whether a month is worth drafting.
func (h *booksRange) mayBeDue(p Period, billingDays bool) bool {
	if billingDays {
		return h.bills(p) || h.activity.In(p.reach()) > 0 || h.sinceUS < p.reach().ToUS
	}
	return p.narrowest().ToUS <= h.nowUS && (h.bills(p) || h.activity.In(p.widest()) > 0)
}

// due lists the periods with something to close. If there are none it gives the
// last that was closed, so that a retry returns the invoices whose answer was lost.
func (l *Ledger) due(ctx context.Context, tenant string) (periods []duePeriod, skipped []Period, err error) {
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, nil, err
	}
	h, err := l.booksRange(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	for month := max(h.first().plus(-1), periodAt(0)); month.widest().FromUS <= h.nowUS; month = month.plus(1) {
		if !h.mayBeDue(month, len(config.hasBillingDay) > 0) {
			continue
		}
		for names := []Period{month}; len(names) > 0; names = names[1:] {
			d, err := l.draft(ctx, config, names[0], tenant)
			if err != nil {
				return nil, nil, err
			}
			if d.period == month {
				names = append(names, d.seconds...)
			}
			d.leaveUnended()
			p := h.duePeriod(d.period)
			if p.only == nil && !d.empty() || p.only != nil && slices.ContainsFunc(d.accounts, p.only) {
				periods = append(periods, p)
			}
			if p.only == nil || h.activity.In(month.widest()) == 0 {
				continue
			}
			d.accounts = slices.DeleteFunc(d.accounts, p.only)
			if called, err := d.hasPricedCaller(ctx); err != nil {
				return nil, nil, err
			} else if called {
				skipped = append(skipped, d.period)
			}
		}
	}
	if len(periods) == 0 && h.lastClosed != "" {
		last := h.lastClosed
		if tenant != "" {
			last = last.Month() // the second period may be another tenant's
		}
		periods = append(periods, h.duePeriod(last))
	}
	return periods, skipped, nil
}

func (d *draft) hasPricedCaller(ctx context.Context) (called bool, err error) {
	if d.empty() {
		return false, nil
	}
	err = d.ledger.measure(ctx, &d.roster, nil, d.tenant, func(t *accountUsage) error {
		called = called || t.called && t.priced()
		return nil
	})
	return called, err
}

// checkBegun refuses a month that is more than one before the books began, which is most
// likely a slip of the year. Books with no record yet have no beginning to hold it against.
func (d *draft) checkBegun(ctx context.Context) error {
	h, err := d.ledger.booksRange(ctx, d.config)
	if err != nil || h.activity.Span().ToUS == 0 || d.period.plus(1) >= h.first() {
		return err
	}
	for _, versions := range d.config.tenants {
		if t := versions.latest(); t != nil && !t.Starts.IsZero() && t.Starts.Midnight(time.UTC).UnixMicro() < d.period.utc().ToUS {
			return nil
		}
	}
	return fmt.Errorf("%w: the books begin in %s, so its invoices would charge for a time that they know nothing of; "+
		"if that month is meant, import its logs or give a tenant a `starts` date in or before it", ErrInvalid, h.first())
}
