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
	// periods are in order.
	periods []*heldPeriod
}

// heldPeriod is one of a holder's periods.
type heldPeriod struct {
	period Period
	books.Range
	account *Account // nil if it is closed
	stored  *Drawing // nil if it is open, or closed before the tenant had a balance
	// unlisted is set if it closed before the tenant was listed. newcomer then has its terms, once they are needed.
	unlisted *unlisted
	newcomer *Account
	periodCosts
	key costsKey
}

// costsKey is all that a period's costs depend on.
type costsKey struct {
	changes    uint64
	entries    int    // of the tenant's grants
	pin        int64  // of a closed period's drawing
	voids      int64  // in the ledger, for a closed period
	terms      string // of a period that has no stored account
	exclusions int64  // the last entry of their log that is of the tenant and period
}

// holdersOf lists, in order, the tenants that have a grant or have ever been on a plan that was ever prepaid.
func (l *Ledger) holdersOf(ctx context.Context, config *configHistory) ([]string, error) {
	tenants, err := sqlrows.Collect(ctx, l.db, sqlrows.One[string], `SELECT DISTINCT tenant FROM billing_grants`)
	if err != nil {
		return nil, fmt.Errorf("reading the grants: %w", err)
	}
	tenants = append(tenants, config.prepaidTenants...)
	if g := l.supposed.grant; g != nil {
		tenants = append(tenants, g.Tenant)
	}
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
	ledger     *Ledger
	holders    []*holder // in the order of tenants
	activity   books.Activity
	voids      int64
	exclusions ExclusionLog // with at least those of the holders
	// pins has the usage to read for some periods, in place of what has arrived.
	pins map[Period]*books.Pin
	// newcomerTerms is [configHistory.newcomerTerms].
	newcomerTerms func(o *unlisted, tenant string) (*Account, error)
}

// newHolderReading reads the grants of some tenants, which are in order.
func (l *Ledger) newHolderReading(ctx context.Context, tenants []string) (r *holderReading, err error) {
	r = &holderReading{ledger: l}
	if r.activity, err = l.catalog.Activity(ctx); err != nil {
		return nil, err
	}
	if r.voids, err = l.countVoids(ctx); err != nil {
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
		for _, g := range l.supposed.withGrant(grants) {
			byTenant[g.Tenant] = append(byTenant[g.Tenant], g)
		}
		for _, tenant := range some {
			r.holders = append(r.holders, &holder{tenant: tenant, grants: byTenant[tenant]})
		}
		exclusions, err := readExclusions(ctx, l.db, w.SQL(), w.Args...)
		if err != nil {
			return nil, err
		}
		r.exclusions = append(r.exclusions, exclusions...)
	}
	r.exclusions = l.supposed.withExclusion(r.exclusions)
	return r, nil
}

// periodsThrough lists the months, up to that of the last period, that have records or in which anything was configured.
func (r *holderReading) periodsThrough(config *configHistory, last Period) (periods []Period) {
	first := min(periodAt(min(config.sinceUS, last.utc().FromUS)), last.plus(-2))
	earliest := first
	if span := r.activity.Span(); span != (books.Range{}) {
		earliest = min(first, periodAt(span.FromUS-widestZoneUS))
	}
	for p := earliest; p <= last.Month(); p = p.plus(1) {
		if p >= first || r.activity.In(p.widest()) > 0 {
			periods = append(periods, p)
		}
	}
	return periods
}

// enroll gives a holder its closed periods, and accounts for the others that have days in some months.
func (h *holder) enroll(config *configHistory, months []Period, closed map[Period]closedBounds) error {
	var fixed []fixedPeriod
	for p, c := range closed {
		held := &heldPeriod{period: p, Range: c.Range, stored: c.drawing, unlisted: c.unlisted}
		if c.unlisted != nil {
			held.stored = &Drawing{} // the close billed nothing, so all its usage is late
		}
		fixed, h.periods = append(fixed, fixedPeriod{p, c.Range}), append(h.periods, held)
	}
	enroll := func(month Period, reachingUS int64) error {
		open, err := config.openPeriods(month, h.tenant, fixed)
		for _, c := range open {
			if c.span().ToUS > reachingUS {
				// Neighbours share their bounds, so a change of time zone counts no hour twice.
				fixed = append(fixed, fixedPeriod{c.period, c.span()})
				h.periods = append(h.periods, &heldPeriod{period: c.period, Range: c.span(), account: config.account(h.tenant, c)})
			}
		}
		return err
	}
	for i, month := range months {
		billingDay := config.hasBillingDay[h.tenant]
		if billingDay && (i == 0 || months[i-1] != month.plus(-1)) {
			if err := enroll(month.plus(-1), month.narrowest().FromUS); err != nil {
				return err
			}
		}
		if _, done := closed[month]; done && !billingDay {
			continue
		}
		if err := enroll(month, 0); err != nil {
			return err
		}
	}
	slices.SortFunc(h.periods, func(a, b *heldPeriod) int { return cmp.Compare(a.FromUS, b.FromUS) })
	return nil
}

func (h *holder) period(p Period) *heldPeriod {
	if i := slices.IndexFunc(h.periods, func(held *heldPeriod) bool { return held.period == p }); i >= 0 {
		return h.periods[i]
	}
	return nil
}

// measure prices every period, but for the closed ones that have had no late record or exclusion, and those that known has the costs of.
func (r *holderReading) measure(ctx context.Context, known func(tenant string, p *heldPeriod) bool) error {
	late, checkedExclusions, err := r.periodsWithLateRecords(ctx)
	if err != nil {
		return err
	}
	exclusions := map[string]ExclusionLog{}
	for _, e := range r.exclusions {
		exclusions[e.Tenant] = append(exclusions[e.Tenant], e)
	}
	unread := map[Period][]*holder{}
	for _, h := range r.holders {
		entries := len(h.grants)
		for _, g := range h.grants {
			if !g.RevokedAt.IsZero() {
				entries++
			}
		}
		for _, p := range h.periods {
			p.key = costsKey{changes: r.activity.In(p.Range), entries: entries, exclusions: exclusions[h.tenant].lastIn(p.Range)}
			unchanged, takenIn := !late[p.period], checkedExclusions[p.period]
			if p.stored != nil {
				takenIn = max(takenIn, p.stored.Exclusions)
				p.key.pin, p.stretches, unchanged = p.stored.Pin, p.stored.Stretches, unchanged || p.key.changes == p.stored.Changes
			}
			if p.account != nil {
				p.key.terms = shortDigest(encode(p.account))
			} else if p.key.voids = r.voids; unchanged && p.key.exclusions <= takenIn && r.pins[p.period] == nil {
				continue
			} else if p.unlisted != nil {
				if p.newcomer, err = r.newcomerTerms(p.unlisted, h.tenant); err != nil {
					return err
				}
				p.key.terms = shortDigest(encode(p.newcomer))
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
	for _, h := range r.holders {
		r.ledger.supposed.amendDrawing(h)
	}
	return nil
}

// periodsWithLateRecords returns the closed periods whose records have changed since a close last found that they owed no correction.
// It also returns, for each closed period, the last entry of the log of exclusions that such a close knew of.
func (r *holderReading) periodsWithLateRecords(ctx context.Context) (map[Period]bool, map[Period]int64, error) {
	pins, err := sqlrows.Collect(ctx, r.ledger.db, func(p *pinState) []any {
		return []any{&p.period, &p.FromUS, &p.ToUS, &p.checkedChanges, &p.checkedExclusions}
	}, `SELECT DISTINCT period, from_us, to_us, settled, checked_exclusions FROM billing_pins ORDER BY checked_exclusions DESC`)
	if err != nil {
		return nil, nil, fmt.Errorf("control store: %w", err)
	}
	late, exclusions := map[Period]bool{}, map[Period]int64{}
	for _, p := range pins {
		exclusions[p.period] = p.checkedExclusions // the least comes last
		late[p.period] = late[p.period] || r.activity.In(p.Range) != p.checkedChanges
	}
	return late, exclusions, nil
}

func (r *holderReading) measurePeriod(ctx context.Context, p Period, holders []*holder) error {
	accounts, err := r.readClosed(ctx, p, holders)
	if err != nil {
		return err
	}
	var readers []*costReader
	var into []*heldPeriod
	quiet := r.pins[p] == nil
	for _, h := range holders {
		held := h.period(p)
		a, pinned := held.account, []Stretch(nil)
		if stored, found := accounts[h.tenant]; held.newcomer != nil && !found {
			a = held.newcomer
		} else if held.stored != nil {
			a, pinned = &stored, held.stored.Stretches
		} else if a == nil {
			continue // an earlier release closed it, by other arithmetic
		}
		reader, err := newCostReader(a, h.grants, pinned)
		if err != nil {
			return err
		}
		readers, into, quiet = append(readers, reader), append(into, held), quiet && held.key.changes == 0
	}
	if quiet || len(readers) == 0 {
		for i, held := range into {
			held.periodCosts = readers[i].finish(nil)
		}
		return nil
	}
	costs, err := r.ledger.readCosts(ctx, readers, r.pins[p], r.exclusions.inForce())
	for i := range costs {
		into[i].periodCosts = costs[i]
	}
	return err
}

// readClosed returns the accounts of those for whom a period is closed, and gives each its whole drawing.
func (r *holderReading) readClosed(ctx context.Context, p Period, holders []*holder) (map[string]Account, error) {
	closed, accounts := map[string]*holder{}, map[string]Account{}
	for _, h := range holders {
		if h.period(p).account == nil {
			closed[h.tenant] = h
		}
	}
	tenants := slices.Sorted(maps.Keys(closed))
	for some := range slices.Chunk(tenants, tenantsPerRead) {
		found, err := r.ledger.wholeAccounts(ctx, p, some)
		if err != nil {
			return nil, err
		}
		maps.Copy(accounts, found)
	}
	if err := r.ledger.eachDrawing(ctx, tenants, p, func(d *Drawing) { closed[d.Tenant].period(p).stored = d }); err != nil {
		return nil, err
	}
	// A period that closed before the tenant had a balance has no drawing. It gets one in which all that was billed is invoiced.
	byPin := map[int64][]*costReader{}
	for _, tenant := range tenants {
		if a, h := accounts[tenant], closed[tenant]; h.period(p).stored == nil && a.V == accountVersion {
			reader, err := newCostReader(&a, h.grants, nil)
			if err != nil {
				return nil, err
			}
			byPin[a.BilledPin] = append(byPin[a.BilledPin], reader)
		}
	}
	for id, readers := range byPin {
		pin, err := r.ledger.Pin(ctx, id)
		if err != nil {
			return nil, err
		}
		costs, err := r.ledger.readCosts(ctx, readers, pin.Usage, r.exclusions.AsOf(pin.Exclusions))
		if err != nil {
			return nil, err
		}
		for _, c := range costs {
			for i := range c.stretches {
				c.stretches[i].Invoiced = c.stretches[i].Cost
			}
			closed[c.usage.Account.Tenant].period(p).stored = &Drawing{Stretches: c.stretches}
		}
	}
	return accounts, nil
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
