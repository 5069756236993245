package billing

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// Proposal is other prices to try on a period's usage. Its plans and tenants must be valid.
type Proposal struct {
	// Plans replace the prices of the plans of their names. Tenants replace those tenants' plans and contracts. All else stays.
	Plans   map[string]rules.Plan
	Tenants map[string]rules.Tenant
	// On, if set, prices every day of the period as the proposal would price this date.
	On civil.Date
}

// Comparison is what a period's usage costs, beside what it would cost under a [Proposal]. Both are the base,
// charges, discounts and minimum for all the usage that has arrived. Neither has corrections, true-ups or balances.
type Comparison struct {
	Period Period          `json:"period"`
	Totals []ComparedTotal `json:"totals"`
	// Tenants has a row for each tenant and currency, from the greatest rise to the greatest fall.
	Tenants []ComparedTenant `json:"tenants"`
	// Uncharged is what the proposal would put on no line.
	Uncharged
	Notices []string `json:"notices"`
}

// Compared is two amounts in one currency. Difference is Proposed less Current.
type Compared struct {
	Currency        string `json:"currency"`
	Current         string `json:"current"`
	Proposed        string `json:"proposed"`
	Difference      string `json:"difference"`
	DifferenceMinor int64  `json:"difference_minor"`
	// Percent is the difference as a part of Current, to one decimal. It is empty if Current is 0.
	Percent string `json:"percent,omitempty"`
}

// ComparedTenant is one tenant's amounts.
type ComparedTenant struct {
	Tenant string `json:"tenant"`
	Name   string `json:"name,omitempty"`
	Compared
}

// ComparedTotal is all tenants' amounts, and how many tenants would pay more, less and the same.
type ComparedTotal struct {
	Compared
	More int `json:"more"`
	Less int `json:"less"`
	Same int `json:"same"`

	currentMinor, proposedMinor int64
}

func compared(currentMinor, proposedMinor int64, currency string) Compared {
	c := Compared{
		Currency: currency, Current: price.Format(currentMinor, currency), Proposed: price.Format(proposedMinor, currency),
		Difference: price.Format(proposedMinor-currentMinor, currency), DifferenceMinor: proposedMinor - currentMinor,
	}
	if currentMinor != 0 {
		c.Percent = fmt.Sprintf("%.1f", 100*float64(c.DifferenceMinor)/float64(currentMinor))
	}
	return c
}

// Compare prices a period twice, for one tenant or all, and stores nothing. A closed period's current prices are those that its close fixed.
func (l *Ledger) Compare(ctx context.Context, p Period, tenant string, proposal Proposal) (Comparison, error) {
	out := Comparison{Period: p, Totals: []ComparedTotal{}, Tenants: []ComparedTenant{}}
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return out, err
	}
	closed, err := l.closedPeriod(ctx, p, tenant, true)
	if err != nil {
		return out, err
	}
	// Each account carries the proposal as its amended terms, so that one reading of the usage serves both.
	who, other := d.withClosed(closed), proposer{Proposal: proposal, config: d.config, shared: map[proposedKey][]Part{}}
	accounts := who.accounts
	if o := who.unlisted; o != nil {
		accounts = append(slices.Clip(accounts), o.Anonymous, o.Named)
	}
	for _, a := range accounts {
		if a.amended, err = other.account(a); err != nil {
			return out, err
		}
	}
	totals := map[string]*ComparedTotal{}
	err = l.measure(ctx, &who, nil, tenant, func(t *accountUsage) error {
		if tenant != "" && d.config.tenants[tenant] == nil && !t.called {
			return d.noTenant()
		}
		return out.addTenant(t, d.config.tenants[t.Tenant].latest(), totals)
	})
	for _, currency := range slices.Sorted(maps.Keys(totals)) {
		total := totals[currency]
		total.Compared = compared(total.currentMinor, total.proposedMinor, currency)
		out.Totals = append(out.Totals, *total)
	}
	slices.SortStableFunc(out.Tenants, func(a, b ComparedTenant) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(b.DifferenceMinor, a.DifferenceMinor))
	})
	out.Notices = proposal.laterDates(cmp.Or(proposal.On, other.lastDay))
	return out, err
}

// withClosed returns the draft's roster with those for whom the period is closed. It must have been read with its terms.
func (d *draft) withClosed(m *closedPeriod) roster {
	open := slices.DeleteFunc(d.accounts, func(a *Account) bool { return m.has(a.Tenant) })
	who := roster{accounts: slices.AppendSeq(open, maps.Values(m.accounts)), unlisted: cmp.Or(m.unlisted, d.unlisted), excluded: d.excluded}
	who.leftOut = func(tenant string) bool { return d.tenant != "" && tenant != d.tenant }
	slices.SortFunc(who.accounts, byTenant)
	return who
}

func (c *Comparison) addTenant(t *accountUsage, listed *rules.Tenant, totals map[string]*ComparedTotal) error {
	current, err := t.lines()
	if err != nil {
		return err
	}
	proposed, err := t.amendment.lines()
	if err != nil {
		return fmt.Errorf("%w: under the proposed prices, %w", ErrInvalid, err)
	}
	c.Add(t.amendment.uncharged)
	for _, currency := range currencies(slices.Concat(current, proposed)) {
		_, currentMinor := inCurrency(current, currency)
		_, proposedMinor := inCurrency(proposed, currency)
		row := ComparedTenant{Tenant: t.Tenant, Compared: compared(currentMinor, proposedMinor, currency)}
		if listed != nil {
			row.Name = listed.Name
		}
		total := cmp.Or(totals[currency], &ComparedTotal{})
		c.Tenants, totals[currency] = append(c.Tenants, row), total
		total.currentMinor, total.proposedMinor = total.currentMinor+currentMinor, total.proposedMinor+proposedMinor
		switch {
		case max(total.currentMinor, total.proposedMinor) > math.MaxInt64-price.MaxMinor:
			return fmt.Errorf("%w: the total in %s is too large to add up; compare one tenant at a time", ErrInvalid, currency)
		case row.DifferenceMinor > 0:
			total.More++
		case row.DifferenceMinor < 0:
			total.Less++
		default:
			total.Same++
		}
	}
	return nil
}

// laterDates says which of the proposal's prices and contracts begin after a day, and so were not tried.
func (p *Proposal) laterDates(day civil.Date) []string {
	const shown = 10
	notices := []string{}
	note := func(kind, name, what string, from civil.Date) {
		if !day.IsZero() && day.Before(from) {
			notices = append(notices, fmt.Sprintf("%s %q has a %s from %s, which was not tried; to try it, price the period as on that date", kind, name, what, from))
		}
	}
	for name, plan := range p.Plans {
		if n := len(plan.Price); n > 0 {
			note("plan", name, "price", plan.Price[n-1].From)
		}
	}
	for name, t := range p.Tenants {
		note("tenant", name, "plan", t.Plan[len(t.Plan)-1].From)
		if n := len(t.Contract); n > 0 {
			note("tenant", name, "contract", t.Contract[n-1].From)
		}
	}
	slices.Sort(notices)
	return notices[:min(len(notices), shown)]
}

// proposer gives accounts the terms of a proposal.
type proposer struct {
	Proposal
	config *configHistory
	// shared lets the tenants with the same parts and no contract, as most are, share the proposed parts too.
	shared  map[proposedKey][]Part
	lastDay civil.Date // of any account so far
}

type proposedKey struct {
	parts *Part
	plans string
	owner string // the tenant, if it has a contract
}

// account returns a copy of a with the proposed terms, for the same days.
func (p *proposer) account(a *Account) (*Account, error) {
	proposed := *a
	if len(a.Parts) == 0 {
		return &proposed, nil
	}
	key, t := proposedKey{parts: &a.Parts[0], plans: fmt.Sprint(p.Tenants[a.Tenant].Plan)}, p.config.tenants[a.Tenant]
	if len(p.Tenants[a.Tenant].Contract) > 0 || hasContract(t) {
		key.owner = a.Tenant
	}
	if p.shared[key] == nil {
		c, err := a.calendar()
		if err != nil {
			return nil, err
		}
		if last := c.dates[len(c.dates)-1]; p.lastDay.Before(last) {
			p.lastDay = last
		}
		p.shared[key] = cutIntoParts(c, func(day int) Part {
			i := slices.IndexFunc(a.Parts, func(part Part) bool { return part.holds(c.startsUS[day]) })
			if i < 0 {
				return Part{}
			}
			return p.termsOn(a.Tenant, a.Parts[i], c, day)
		})
	}
	proposed.Parts = p.shared[key]
	return &proposed, nil
}

// termsOn returns the proposal's terms for a day that really had these.
func (p *proposer) termsOn(tenant string, had Part, c *calendar, day int) Part {
	date, terms := cmp.Or(p.On, c.dates[day]), Part{Plan: had.Plan, IfSeen: had.IfSeen}
	t, hasTenant := p.Tenants[tenant]
	stored := p.config.tenants[tenant]
	if hasTenant {
		dated := planList.inForce(t.Plan, date)
		if dated == nil {
			return had
		}
		terms.Plan = dated.Plan
	} else if latest := stored.latest(); latest != nil && had.Price == nil && planList.on(stored, c, day) == nil {
		return had // it is served before its first plan's date, and is not charged
	}
	plan, hasPlan := p.Plans[terms.Plan]
	if !hasPlan && !hasTenant {
		return had
	}
	// A price that lies ahead leaves in force the one that it would replace.
	terms.Price = PriceOn(&plan, date)
	if versions := p.config.plans[terms.Plan]; terms.Price == nil && (!hasPlan || len(plan.Price) > 0) && versions.latest() != nil {
		terms.Price = priceList.on(versions, c, day)
	}
	if !hasTenant || len(t.Contract) > 0 && t.ContractOn(date) == nil {
		return terms.withContract(stored, c, day)
	}
	own := t.ContractOn(date)
	terms.Price, terms.Discounts = own.Over(terms.Price), own.DiscountsOn(date)
	return terms
}
