package billing

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// A close fixes a period's terms for good, with two exceptions. Each gives the
// account amended terms, and the next close invoices the difference as a correction:
//
//   - An account of partsApartVersion priced each part of its month separately, which could
//     overcharge. It is priced again from the same configuration, and amended only if that costs less.
//     It stays as it is if a credit note has refunded the overcharge already.
//   - A tenant that was listed after the close, with a date within the period, owes from that date.

// due returns the terms on which the period is owed, and their lines.
func (t *accountUsage) due() (*Account, []Line, error) {
	lines, err := t.lines()
	if err != nil || t.amendment == nil {
		return t.Account, lines, err
	}
	amended, err := t.amendment.lines()
	overcharged := slices.ContainsFunc(currencies(lines), func(currency string) bool {
		_, was := inCurrency(lines, currency)
		_, is := inCurrency(amended, currency)
		return is < was && !t.refunded(currency, was, was-is)
	})
	if t.V == partsApartVersion && !overcharged {
		return t.Account, lines, err
	}
	return t.amended, amended, err
}

// refunded reports whether credit notes have given back an overcharge: one is for
// exactly that amount, or together they are for the period's whole total. Any
// other note is taken to be for something else, such as an outage.
func (a *Account) refunded(currency string, totalMinor, overchargeMinor int64) bool {
	var creditedMinor int64
	for _, n := range a.credits {
		if n.Currency != currency {
			continue
		}
		if creditedMinor += n.AmountMinor; n.AmountMinor == overchargeMinor || creditedMinor >= totalMinor {
			return true
		}
	}
	return false
}

// amendOverpriced gives amended terms to a month's accounts of partsApartVersion. The month must have been read with its terms.
func (l *Ledger) amendOverpriced(ctx context.Context, config *configHistory, m *closedPeriod) error {
	accounts := slices.DeleteFunc(slices.Collect(maps.Values(m.accounts)), func(a *Account) bool { return a.V != partsApartVersion })
	if len(accounts) == 0 {
		return nil
	}
	notes, err := l.CreditNotes(ctx, Query{Period: m.period})
	if err != nil {
		return err
	}
	credits := map[string][]CreditNote{} // by tenant
	for _, n := range notes {
		credits[n.Tenant] = append(credits[n.Tenant], n)
	}
	atClose := map[int64]*configHistory{} // by pin
	for _, a := range accounts {
		amended := *a
		amended.V, a.amended, a.credits = accountVersion, &amended, credits[a.Tenant]
		if !a.owed() {
			continue // the close knew no terms for the tenant but those that it stored
		}
		if atClose[a.Pin] == nil {
			pin, err := l.Pin(ctx, a.Pin)
			if err != nil {
				return err
			}
			if atClose[a.Pin], err = config.asOf(pin.Snapshot); err != nil {
				return err
			}
		}
		c, err := config.calendarIn(m.period, m.period.days(), a.Timezone)
		if err != nil {
			return err
		}
		days := c.within(a.Range())
		amended.Parts = atClose[a.Pin].parts(a.Tenant, days)
		if !amended.owed() && config.account(a.Tenant, days).owed() {
			amended.Parts = a.Parts // a date given since the close confirms that the tenant owed the month
		}
	}
	return nil
}

// owed reports whether the account has priced days that are charged even if the tenant never called.
func (a *Account) owed() bool {
	return slices.ContainsFunc(a.Parts, func(p Part) bool { return p.Price != nil && !p.IfSeen })
}

// newcomers returns accounts for the tenants that were listed only after a period
// closed. They matter if a backfill has brought them records, or they are dated back into it.
func (h *configHistory) newcomers(m *closedPeriod, isUnlisted func(string) bool) (accounts []*Account, err error) {
	if m.unlisted == nil {
		return nil, nil
	}
	for tenant := range h.tenants {
		if m.has(tenant) || !isUnlisted(tenant) {
			continue
		}
		a, err := h.newcomer(m.unlisted, tenant)
		if err != nil {
			return nil, err
		}
		if !m.unlisted.prices(a) {
			accounts = append(accounts, a)
		}
	}
	return accounts, nil
}

// prices reports whether the plan that a close pinned for all who were not listed holds for a newcomer too.
func (o *unlisted) prices(newcomer *Account) bool {
	return newcomer.amended == nil && len(o.Named.Parts) > 0
}

// newcomerTerms returns the terms on which a correction would bill a tenant that has no account in a closed period.
func (h *configHistory) newcomerTerms(o *unlisted, tenant string) (*Account, error) {
	a, err := h.newcomer(o, tenant)
	switch {
	case err != nil:
		return nil, err
	case o.prices(a):
		return o.account(tenant), nil
	}
	return cmp.Or(a.amended, a), nil
}

func (h *configHistory) newcomer(o *unlisted, tenant string) (*Account, error) {
	a := o.account(tenant)
	c, err := h.calendar(a.Period, tenant)
	if err != nil {
		return nil, err
	}
	a.Timezone, a.Parts = c.zone, h.parts(tenant, c.within(a.Range()))
	if amended := *a; h.listedSince(o, tenant) && a.owed() {
		a.Parts, a.amended = nil, &amended
	}
	for i := range a.Parts {
		a.Parts[i].IfSeen = true
	}
	return a, nil
}

// listedSince reports whether a tenant was first listed after the close of o.
func (h *configHistory) listedSince(o *unlisted, tenant string) bool {
	return o.Snapshot > 0 && h.tenants[tenant][0].snapshot > o.Snapshot
}

// backdated returns the closed periods for which a newcomer owes a fee that it has not been invoiced.
func (d *draft) backdated(ctx context.Context) (map[Period]bool, error) {
	closed, err := d.ledger.closedUnlisted(ctx, `period < $1`, d.period)
	if err != nil {
		return nil, err
	}
	periods := map[Period]bool{}
	for tenant, versions := range d.config.tenants {
		t := versions.latest()
		if d.tenant != "" && tenant != d.tenant || t == nil || !hasDate(t) {
			continue
		}
		for i := range closed {
			if o := &closed[i]; !periods[o.Named.Period] && d.config.listedSince(o, tenant) {
				if periods[o.Named.Period], err = d.ledger.owesUninvoiced(ctx, d.config, o, tenant); err != nil {
					return nil, err
				}
			}
		}
	}
	return periods, nil
}

// hasDate reports whether a tenant has a date that can make it owe days from before it was listed.
func hasDate(t *rules.Tenant) bool {
	return !t.Starts.IsZero() || !t.Plan[len(t.Plan)-1].From.IsZero() || len(t.Contract) > 0 && !t.Contract[len(t.Contract)-1].From.IsZero()
}

func (l *Ledger) owesUninvoiced(ctx context.Context, config *configHistory, o *unlisted, tenant string) (bool, error) {
	a, err := config.newcomer(o, tenant)
	if err != nil {
		return false, err
	}
	lines, _, err := a.Due(Usage{})
	if err != nil || !a.differs(lines) {
		return false, err
	}
	m, err := l.closedPeriod(ctx, a.Period, tenant, false)
	return err == nil && !m.has(tenant), err
}
