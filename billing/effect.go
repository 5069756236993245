package billing

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// Effect is a tenant's money before a change and after it, by the usage that has arrived.
type Effect struct {
	Tenant  string   `json:"tenant"`
	Figures []Figure `json:"figures" doc:"Those that the change alters and, unless it is to an invoice, the running period's estimate and the balance."`
	// Repeated effects have no figures.
	Repeated bool     `json:"repeated,omitempty" doc:"It has been done already, so it would change nothing more."`
	Closed   []Period `json:"closed,omitempty" doc:"The closed periods that new terms reach. They keep their prices unless their invoices are issued again."`
	Moving   bool     `json:"moving,omitempty" doc:"Usage kept arriving between the two readings, so a difference may include some."`
	Unknown  string   `json:"unknown,omitempty" doc:"Why estimates, corrections and balances could not be worked out."`
}

// FigureKind says what a [Figure] is of.
type FigureKind string

// The kinds.
const (
	FigureInvoice    FigureKind = "invoice"    // an invoice less its credit notes, or what replaces it
	FigureEstimate   FigureKind = "estimate"   // an open period's own lines, which leaves out corrections
	FigureCorrection FigureKind = "correction" // what the next invoice will charge for a closed period
	FigureBalance    FigureKind = "balance"    // what is available
)

// Figure is one amount of an [Effect].
type Figure struct {
	Kind       FigureKind `json:"kind" enum:"invoice,estimate,correction,balance"`
	Period     Period     `json:"period,omitempty"`
	Invoice    string     `json:"invoice,omitempty"`
	Currency   string     `json:"currency"`
	Before     string     `json:"before"`
	After      string     `json:"after"`
	Difference string     `json:"difference"`
	Lines      []Change   `json:"lines,omitempty" doc:"The lines of an estimate or a reissue that differ."`
}

func figureOf(kind FigureKind, p Period, beforeMinor, afterMinor int64, currency string) Figure {
	return Figure{
		Kind: kind, Period: p, Currency: currency, Before: price.Format(beforeMinor, currency), After: price.Format(afterMinor, currency),
		Difference: price.Format(afterMinor-beforeMinor, currency),
	}
}

// tenantMoney is one reading of all that a tenant owes and has, apart from its issued invoices.
type tenantMoney struct {
	Current Period
	// Open has each open period's own lines, and Pending what the next invoice will have for each closed one.
	Open, Pending map[Period][]Line
	Available     map[string]Signed // by currency
}

// maxReadings bounds the tries at reading a tenant twice with no record arriving in between.
const maxReadings = 3

// readTwice reads a tenant on two ledgers. It is moving if records that change its figures kept arriving meanwhile.
func readTwice(ctx context.Context, without, with *Ledger, tenant string) (before, after tenantMoney, moving bool, err error) {
	arrived := func() (n uint64) {
		activity, failure := without.catalog.Activity(ctx)
		err = cmp.Or(err, failure)
		return activity.In(books.AllTime())
	}
	for range maxReadings {
		start := arrived()
		var both errgroup.Group
		both.Go(func() (err error) {
			before, err = without.readMoney(ctx, tenant)
			return err
		})
		both.Go(func() (err error) {
			after, err = with.readMoney(ctx, tenant)
			return err
		})
		err = cmp.Or(err, both.Wait())
		if end := arrived(); end == start || err != nil {
			return before, after, false, err
		}
		// The records may be other tenants'.
		if again, err := without.readMoney(ctx, tenant); err != nil || encode(again) == encode(before) {
			return before, after, false, err
		}
	}
	return before, after, true, nil
}

// effect prices a tenant with and without a supposed change. A failure to price is no error, since it need not stop the change.
func (l *Ledger) effect(ctx context.Context, tenant string, config *configHistory, change supposition) (_ *Effect, err error) {
	if change.config == nil {
		if change.config, err = config.with(nil); err != nil { // each reading fills its own caches
			return nil, err
		}
	}
	before, after, moving, err := readTwice(ctx, l.supposing(supposition{config: config}), l.supposing(change), tenant)
	e := &Effect{Tenant: tenant, Figures: []Figure{}, Moving: moving}
	if err != nil {
		e.Unknown = err.Error()
		return e, ctx.Err()
	}
	onlyChanged := change.void != nil
	e.addPeriods(FigureEstimate, before.Open, after.Open, func(p Period) bool { return p == after.Current && !onlyChanged })
	e.addPeriods(FigureCorrection, before.Pending, after.Pending, func(Period) bool { return false })
	for _, currency := range keysOf(before.Available, after.Available) {
		was, is := before.Available[currency], after.Available[currency]
		if difference := is.Sub(was); difference.Sign() != 0 || !onlyChanged {
			e.Figures = append(e.Figures, Figure{
				Kind: FigureBalance, Currency: currency, Before: was.Format(currency), After: is.Format(currency), Difference: difference.Format(currency),
			})
		}
	}
	return e, nil
}

func keysOf[K cmp.Ordered, V any](a, b map[K]V) []K {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}

// addPeriods adds a figure for each period and currency that has changed, or is always shown.
func (e *Effect) addPeriods(kind FigureKind, before, after map[Period][]Line, always func(Period) bool) {
	for _, p := range keysOf(before, after) {
		for _, currency := range currencies(slices.Concat(before[p], after[p])) {
			was, wasMinor := inCurrency(before[p], currency)
			is, isMinor := inCurrency(after[p], currency)
			f := figureOf(kind, p, wasMinor, isMinor, currency)
			if f.Lines = changedAmounts(was, is, currency); f.Lines != nil || always(p) {
				e.Figures = append(e.Figures, f)
			}
		}
	}
}

// changedAmounts is [changes] without the lines whose amounts stay.
func changedAmounts(was, is []Line, currency string) (changed []Change) {
	for _, c := range changes(slices.Clone(was), is, currency) {
		if c.AmountMinor != c.WasAmountMinor {
			changed = append(changed, c)
		}
	}
	return changed
}

func (l *Ledger) readMoney(ctx context.Context, tenant string) (m tenantMoney, err error) {
	m = tenantMoney{Open: map[Period][]Line{}, Pending: map[Period][]Line{}, Available: map[string]Signed{}}
	if err := l.readOpenPeriods(ctx, tenant, &m); err != nil {
		return m, err
	}
	pending, err := l.pendingLines(ctx, "", tenant)
	if err != nil {
		return m, err
	}
	for _, line := range pending[tenant] {
		m.Pending[line.Corrects] = append(m.Pending[line.Corrects], line)
	}
	if holders, err := l.Balances.Holders(ctx); err != nil || !slices.Contains(holders, tenant) {
		return m, err
	}
	positions, err := l.Balances.Read(ctx, BalanceQuery{Tenants: []string{tenant}})
	for _, p := range positions {
		for _, b := range p.Balances {
			m.Available[b.Currency] = b.Available()
		}
		err = cmp.Or(err, p.Err)
	}
	return m, err
}

// readOpenPeriods prices each of a tenant's open periods, from its earliest date to next month's.
func (l *Ledger) readOpenPeriods(ctx context.Context, tenant string, m *tenantMoney) error {
	config, err := l.configHistory(ctx)
	if err != nil {
		return err
	}
	activity, err := l.catalog.Activity(ctx)
	if err != nil {
		return err
	}
	closed, err := l.closedPeriods(ctx, []string{tenant}, false)
	if err != nil {
		return err
	}
	nowUS := l.opts.Now().UnixMicro()
	months := (&holderReading{activity: activity}).periodsThrough(config, periodAt(nowUS).plus(1))
	for month := firstDatedMonth(config.tenants[tenant].latest()); month != "" && month < periodAt(nowUS); month = month.plus(1) {
		months = append(months, month)
	}
	slices.Sort(months)
	h := &holder{tenant: tenant}
	if err := h.enroll(config, slices.Compact(months), closed[tenant]); err != nil {
		return err
	}
	for _, p := range h.periods {
		if p.account == nil {
			continue
		}
		if p.FromUS <= nowUS {
			m.Current = p.period
		}
		if activity.In(p.Range) == 0 && p.account.Commitment == nil { // its fixed fees need no query
			if m.Open[p.period], _, err = p.account.Due(Usage{}); err != nil {
				return err
			}
			continue
		}
		if m.Open[p.period], err = l.ownLines(ctx, config, p.account); err != nil {
			return err
		}
	}
	return nil
}

// ownLines is the estimate of an open period, without its corrections.
func (l *Ledger) ownLines(ctx context.Context, config *configHistory, a *Account) (lines []Line, err error) {
	d, err := l.draft(ctx, config, a.Period, a.Tenant)
	if err != nil {
		return nil, err
	}
	if !hasCommitment(config.tenants[a.Tenant]) { // only a true-up depends on corrections
		d.onlyCorrecting = a.Period
	}
	err = d.eachInvoice(ctx, false, 0, func(inv *Invoice) error {
		lines = append(lines, slices.DeleteFunc(inv.Lines, func(l Line) bool { return l.Corrects != "" })...)
		return nil
	})
	if errors.Is(err, ErrNotFound) { // an unlisted tenant that made no request owes nothing
		err = nil
	}
	return lines, err
}

// firstDatedMonth returns the month of the earliest date from which a tenant owes, or "". t may be nil.
func firstDatedMonth(t *rules.Tenant) (first Period) {
	if t == nil {
		return ""
	}
	dates := []civil.Date{t.Starts}
	for _, p := range t.Plan {
		dates = append(dates, p.From)
	}
	for _, c := range t.Contract {
		dates = append(dates, c.From)
	}
	for _, date := range dates {
		if month, err := ParsePeriod(date.String()[:len(periodLayout)]); err == nil && (first == "" || month < first) {
			first = month
		}
	}
	return first
}

// EffectOfTerms returns what storing a new version of a tenant now would do. The version must be valid.
func (l *Ledger) EffectOfTerms(ctx context.Context, tenant rules.Object) (*Effect, error) {
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	changed, err := config.with([]store.Stored{{Object: tenant, Snapshot: max(config.snapshot, 1) + 1, Time: l.opts.Now()}})
	if err != nil {
		return nil, err
	}
	e, err := l.effect(ctx, tenant.ID, config, supposition{config: changed})
	if err != nil {
		return nil, err
	}
	closed, err := l.closedPeriods(ctx, []string{tenant.ID}, false)
	if err != nil {
		return nil, err
	}
	for _, p := range slices.Sorted(maps.Keys(closed[tenant.ID])) {
		accounts, err := l.wholeAccounts(ctx, p, []string{tenant.ID})
		if err != nil {
			return nil, err
		}
		if a, has := accounts[tenant.ID]; has {
			days, err := a.calendar()
			if err != nil {
				return nil, err
			}
			if encode(config.account(tenant.ID, days)) != encode(changed.account(tenant.ID, days)) {
				e.Closed = append(e.Closed, p)
			}
		}
	}
	return e, nil
}
