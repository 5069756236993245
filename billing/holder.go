package billing

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// holder is a tenant with all that bears on its balances.
type holder struct {
	tenant string
	grants []Grant
	// periods are in order. A closed one is among them only if it has a drawing.
	periods []*heldPeriod
}

// heldPeriod is one of a holder's periods.
type heldPeriod struct {
	period Period
	books.Range
	account *Account // nil if it is closed
	stored  *Drawing // nil if it is open
	periodCosts
	key costsKey
}

// costsKey is all that a period's costs depend on.
type costsKey struct {
	changes uint64
	entries int    // of the tenant's grants
	pin     int64  // of a closed period's drawing
	terms   string // of an open period
}

// holdersOf lists, in order, the tenants that have a grant or have ever been on a plan that was ever prepaid.
func (l *Ledger) holdersOf(ctx context.Context, config *configHistory) ([]string, error) {
	tenants, err := sqlrows.Collect(ctx, l.db, sqlrows.One[string], `SELECT DISTINCT tenant FROM billing_grants`)
	if err != nil {
		return nil, fmt.Errorf("reading the grants: %w", err)
	}
	tenants = append(tenants, config.prepaidTenants...)
	slices.Sort(tenants)
	return slices.Compact(tenants), nil
}

func (h *configHistory) findPrepaidTenants() {
	prepaid := map[string]bool{}
	for name, versions := range h.plans {
		if slices.ContainsFunc(versions, func(v version[rules.Plan]) bool { return v.value != nil && v.value.Prepaid }) {
			prepaid[name] = true
		}
	}
	for name, versions := range h.tenants {
		if len(prepaid) > 0 && slices.ContainsFunc(versions, func(v version[rules.Tenant]) bool {
			return v.value != nil && slices.ContainsFunc(v.value.Plan, func(p rules.DatedPlan) bool { return prepaid[p.Plan] })
		}) {
			h.prepaidTenants = append(h.prepaidTenants, name)
		}
	}
}

// holderReading is one reading of some tenants' grants and usage.
type holderReading struct {
	ledger   *Ledger
	holders  []*holder // in the order of tenants
	activity books.Activity
	// pins has the usage to read for some periods, in place of what has arrived.
	pins map[Period]*books.Pin
}

// newHolderReading reads the grants of some tenants, which are in order.
func (l *Ledger) newHolderReading(ctx context.Context, tenants []string) (r *holderReading, err error) {
	r = &holderReading{ledger: l}
	if r.activity, err = l.catalog.Activity(ctx); err != nil {
		return nil, err
	}
	for some := range slices.Chunk(tenants, tenantsPerRead) {
		var w sqlrows.Where
		sqlrows.In(&w, "tenant", some)
		grants, err := readGrants(ctx, l.db, w.SQL(), w.Args...)
		if err != nil {
			return nil, err
		}
		byTenant := map[string][]Grant{}
		for _, g := range grants {
			byTenant[g.Tenant] = append(byTenant[g.Tenant], g)
		}
		for _, tenant := range some {
			r.holders = append(r.holders, &holder{tenant: tenant, grants: byTenant[tenant]})
		}
	}
	return r, nil
}

// periodsThrough lists the periods, up to the last, that have records or in which anything was configured.
func (r *holderReading) periodsThrough(config *configHistory, last Period) (periods []Period) {
	first := min(periodAt(min(config.sinceUS, last.utc().FromUS)), last.plus(-2))
	earliest := first
	if span := r.activity.Span(); span != (books.Range{}) {
		earliest = min(first, periodAt(span.FromUS-widestZoneUS))
	}
	for p := earliest; p <= last; p = p.plus(1) {
		if p >= first || r.activity.In(p.widest()) > 0 {
			periods = append(periods, p)
		}
	}
	return periods
}

// enroll gives a holder its closed periods, and accounts for the others among some periods.
func (h *holder) enroll(config *configHistory, periods []Period, closed map[Period]closedBounds) error {
	for p, c := range closed {
		if c.drawing != nil {
			h.periods = append(h.periods, &heldPeriod{period: p, Range: c.Range, stored: c.drawing})
		}
	}
	bounds := maps.Clone(closed)
	for _, p := range periods {
		if _, done := closed[p]; done {
			continue
		}
		c, err := config.calendar(p, h.tenant)
		if err != nil {
			return err
		}
		// Neighbours share their bounds, so a change of time zone counts no hour twice.
		r := c.span()
		if before, known := bounds[p.plus(-1)]; known {
			r.FromUS = before.ToUS
		}
		if after, known := bounds[p.plus(1)]; known {
			r.ToUS = after.FromUS
		}
		bounds[p] = closedBounds{Range: r}
		h.periods = append(h.periods, &heldPeriod{period: p, Range: r, account: config.account(h.tenant, c.within(r))})
	}
	slices.SortFunc(h.periods, func(a, b *heldPeriod) int { return cmp.Compare(a.period, b.period) })
	return nil
}

func (h *holder) period(p Period) *heldPeriod {
	if i := slices.IndexFunc(h.periods, func(held *heldPeriod) bool { return held.period == p }); i >= 0 {
		return h.periods[i]
	}
	return nil
}

// measure prices every period, but for the closed ones that have had no late record and those that known has the costs of.
func (r *holderReading) measure(ctx context.Context, known func(tenant string, p *heldPeriod) bool) error {
	unread := map[Period][]*holder{}
	for _, h := range r.holders {
		entries := len(h.grants)
		for _, g := range h.grants {
			if !g.RevokedAt.IsZero() {
				entries++
			}
		}
		for _, p := range h.periods {
			if p.key = (costsKey{changes: r.activity.In(p.Range), entries: entries}); p.stored == nil {
				p.key.terms = shortDigest(encode(p.account))
			} else if p.key.pin = p.stored.Pin; p.key.changes == p.stored.Changes && r.pins[p.period] == nil {
				p.stretches = p.stored.Stretches
				continue
			}
			if known == nil || !known(h.tenant, p) {
				unread[p.period] = append(unread[p.period], h)
			}
		}
	}
	for p, holders := range unread {
		if err := r.measurePeriod(ctx, p, holders); err != nil {
			return fmt.Errorf("reading the usage of %s: %w", p, err)
		}
	}
	return nil
}

func (r *holderReading) measurePeriod(ctx context.Context, p Period, holders []*holder) error {
	var closed []string
	for _, h := range holders {
		if h.period(p).stored != nil {
			closed = append(closed, h.tenant)
		}
	}
	accounts, drawings := map[string]Account{}, map[string]*Drawing{}
	for some := range slices.Chunk(closed, tenantsPerRead) {
		found, err := r.ledger.wholeAccounts(ctx, p, some)
		if err != nil {
			return err
		}
		maps.Copy(accounts, found)
	}
	if err := r.ledger.eachDrawing(ctx, closed, p, func(d *Drawing) { drawings[d.Tenant] = d }); err != nil {
		return err
	}
	readers, quiet := make([]*costReader, len(holders)), r.pins[p] == nil
	for i, h := range holders {
		held := h.period(p)
		a, pinned := held.account, []Stretch(nil)
		if held.stored != nil {
			held.stored = drawings[h.tenant] // whole, where it may have been summed
			a, pinned = new(accounts[h.tenant]), held.stored.Stretches
		}
		reader, err := newCostReader(a, h.grants, pinned)
		if err != nil {
			return err
		}
		readers[i] = reader
		quiet = quiet && held.key.changes == 0
	}
	if quiet {
		for i, h := range holders {
			h.period(p).periodCosts = readers[i].finish(nil)
		}
		return nil
	}
	costs, err := r.ledger.readCosts(ctx, readers, r.pins[p])
	for i := range costs {
		holders[i].period(p).periodCosts = costs[i]
	}
	return err
}

// draw pays for the holder's stretches, and returns them all in order. It works on copies, since others may share what was read.
func (h *holder) draw() (all []*Stretch, err error) {
	for _, p := range h.periods {
		p.stretches, err = slices.Clone(p.stretches), cmp.Or(err, p.err)
		for i := range p.stretches {
			all = append(all, &p.stretches[i])
		}
	}
	draw(h.grants, all)
	return all, err
}
