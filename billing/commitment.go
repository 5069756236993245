package billing

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// No running sum of a commitment is stored. Each bill works out again what the periods of the term cost, and so
// what the true-up should be, and invoices the difference from the true-ups so far. That one rule covers late
// usage, periods that close out of order, and invoices that are issued again.

// Commitment is a contract's commitment, as it bears on one period. Its From tells it from the tenant's others.
type Commitment struct {
	price.Commitment
	// Currency is that of the period's price. It is empty if the period has none.
	Currency string `json:"currency,omitempty"`
	// Due says that the term, or the tenant, has ended by the end of the period.
	Due bool `json:"due,omitempty"`
}

// TrueUp is the amount of a commit line, and the commitment that it is for.
type TrueUp struct {
	From        civil.Date `json:"from"`
	Currency    string     `json:"currency"`
	AmountMinor int64      `json:"amount_minor"`
}

// TrueUpsMinor returns the sum of the account's true-ups in a currency.
func (a *Account) TrueUpsMinor(currency string) (minor int64) {
	for _, t := range a.TrueUps {
		if t.Currency == currency {
			minor += t.AmountMinor
		}
	}
	return minor
}

// Progress is how much of a commitment had been spent when an invoice was made.
type Progress struct {
	Amount string     `json:"amount"`
	From   civil.Date `json:"from"`
	Until  civil.Date `json:"until"` // the first day after the term
	// Spent is what the term's periods cost, before any true-up and before a balance pays. Left is Amount less that, or 0.
	Spent string `json:"spent"`
	Left  string `json:"left"`
	// Due says that what is left is owed. TrueUps is what other invoices have charged for it, and is empty if none has.
	Due     bool   `json:"due"`
	TrueUps string `json:"true_ups,omitempty"`
}

// String is a sentence for an invoice.
func (p *Progress) String() string {
	left := human.Money(p.Left) + " to go"
	if price.Decimal(p.Left).Quantity().IsZero() {
		left = "so it is met"
	} else if p.Due {
		left = human.Money(p.Left) + " short"
	}
	return fmt.Sprintf("Commitment of %s from %s to %s: %s spent, %s.", human.Money(p.Amount), p.From, p.Until.Plus(-1), human.Money(p.Spent), left)
}

func (p *Progress) working() string {
	text := fmt.Sprintf("%s committed from %s, %s spent", human.Money(p.Amount), p.From, human.Money(p.Spent))
	if p.TrueUps != "" {
		text += ", " + human.Money(p.TrueUps) + " trued up before"
	}
	if !p.Due {
		text += ", not due yet"
	}
	return text
}

// OwedMinor returns the amount of the commit line that goes with the progress.
func (p *Progress) OwedMinor(currency string) int64 {
	minor := func(amount string) int64 {
		size, negative := strings.CutPrefix(amount, "-") // true-ups are, if the first is void and a later one took some back
		if negative {
			return -toMinor(price.Decimal(size).Quantity(), currency)
		}
		return toMinor(price.Decimal(size).Quantity(), currency)
	}
	if !p.Due {
		return -minor(p.TrueUps)
	}
	return max(minor(p.Amount)-minor(p.Spent), 0) - minor(p.TrueUps)
}

// commitList has a tenant's commitments. Each holds for its own term, so a later contract need not repeat it.
var commitList = datedList[rules.Tenant, price.Commitment]{
	of: func(t *rules.Tenant) (commitments []price.Commitment) {
		for _, c := range t.Contract {
			if c.Commit != nil {
				commitments = append(commitments, *c.Commit)
			}
		}
		return commitments
	},
	from: func(c *price.Commitment) civil.Date { return c.From },
	same: (*price.Commitment).Overlaps, // a renewal does not, and so is no change of date
}

func hasCommitment(t timeline[rules.Tenant]) bool {
	return slices.ContainsFunc(t, func(v version[rules.Tenant]) bool { return v.value != nil && commitList.of(v.value) != nil })
}

// commitmentIn returns the commitment whose term ends in a period or, failing that, the one that the period ends with. It may be nil.
func commitmentIn(t timeline[rules.Tenant], c *calendar, parts []Part) (found *Commitment) {
	if !hasCommitment(t) {
		return nil
	}
	for day := 0; day < len(c.dates) && (found == nil || !found.Due); day++ {
		found = nil
		if terms := commitList.on(t, c, day); terms != nil && c.dates[day].Before(terms.Until()) {
			found = &Commitment{Commitment: *terms, Due: terms.Until() == c.dates[day].Plus(1)}
		}
	}
	ends := t.latest().Ends
	if found == nil || !ends.IsZero() && reached(ends, found.From) {
		return nil
	}
	ended := !ends.IsZero() && reached(ends, c.dates[len(c.dates)-1].Plus(1))
	found.Due = found.Due || ended || t.before(c.span().ToUS).deletedBefore(c.span().ToUS)
	lastUS := found.Until().Midnight(time.UTC).UnixMicro() - widestZoneUS
	for _, p := range parts {
		if p.Price != nil && (found.Currency == "" || p.From.UnixMicro() < lastUS) {
			found.Currency = p.Price.Currency
		}
	}
	return found
}

// periodSpend is what one period of a tenant with a commitment costs.
type periodSpend struct {
	period Period
	open   bool // its cost is that of what has arrived
	// first and end are its first day, and the first day after it.
	first, end  civil.Date
	commitment  *Commitment // or nil
	trueUps     []TrueUp
	totalsMinor map[string]int64 // by currency
}

// commitments has, by tenant, the other periods of those in a draft who have ever had a commitment.
type commitments map[string]map[Period]periodSpend

func spendOf(a *Account, lines []Line) (s periodSpend, err error) {
	c, err := a.calendar()
	if err != nil {
		return s, err
	}
	s = periodSpend{a.Period, false, c.dates[0], c.dates[len(c.dates)-1].Plus(1), a.Commitment, a.TrueUps, map[string]int64{}}
	for _, l := range lines {
		s.totalsMinor[l.Currency] += l.AmountMinor
	}
	return s, nil
}

// countsToward reports whether the period has a day in a commitment's term, and does not end another's.
func (s *periodSpend) countsToward(c *Commitment) bool {
	endsOther := s.commitment != nil && s.commitment.Due && s.commitment.From != c.From
	return s.first.Before(c.Until()) && c.From.Before(s.end) && !endsOther
}

// readCommitments reads what the other periods of the roster's committed tenants cost.
func (d *draft) readCommitments(ctx context.Context) error {
	var tenants []string
	for _, a := range d.accounts {
		if hasCommitment(d.config.tenants[a.Tenant]) {
			tenants = append(tenants, a.Tenant)
		}
	}
	if tenants == nil {
		return nil
	}
	all := commitments{}
	d.commitments = all
	for _, tenant := range tenants {
		all[tenant] = map[Period]periodSpend{}
	}
	for some := range slices.Chunk(tenants, accountsPerRead) {
		var w sqlrows.Where
		sqlrows.In(&w, "tenant", some)
		w.And("period <>", string(d.period))
		// Naming the periods lets the primary key find the rows.
		closed, err := sqlrows.Collect(ctx, d.ledger.db, func(a *Account) []any { return []any{body[Account]{a, &a.V}} },
			`SELECT body FROM billing_accounts WHERE period IN (SELECT period FROM billing_pins) AND `+w.SQL(), w.Args...)
		for i := 0; i < len(closed) && err == nil; i++ {
			a := &closed[i]
			d.ledger.supposed.amendAccount(a)
			all[a.Tenant][a.Period], err = spendOf(a, a.Billed)
		}
		if err != nil {
			return fmt.Errorf("reading what has been spent of commitments: %w", err)
		}
	}
	return d.estimateOpenPeriods(ctx, tenants)
}

// accountsPerRead bounds the tenants whose accounts of all time are in memory together.
const accountsPerRead = 50

// estimateOpenPeriods prices what has arrived of the periods that are still open in a term, up to the last that is closed or closing.
func (d *draft) estimateOpenPeriods(ctx context.Context, tenants []string) error {
	all, last := d.commitments, d.period
	for _, periods := range all {
		for p := range periods {
			last = max(last, p)
		}
	}
	closed, err := d.ledger.closedPeriods(ctx, tenants, false)
	if err != nil {
		return err
	}
	activity, err := d.ledger.catalog.Activity(ctx)
	if err != nil {
		return err
	}
	periods, open := (&holderReading{activity: activity}).periodsThrough(d.config, last), map[Period][]*Account{}
	for _, tenant := range tenants {
		h := &holder{tenant: tenant}
		if err := h.enroll(d.config, periods, closed[tenant]); err != nil {
			return err
		}
		known := slices.AppendSeq([]periodSpend{{period: d.period, commitment: d.account(tenant).Commitment}}, maps.Values(all[tenant]))
		for _, p := range h.periods {
			if p.account == nil || p.period == d.period {
				continue
			}
			s, err := spendOf(p.account, nil)
			if err != nil {
				return err
			}
			if slices.ContainsFunc(known, func(k periodSpend) bool {
				return k.commitment != nil && p.period < k.period && s.countsToward(k.commitment)
			}) {
				open[p.period] = append(open[p.period], p.account)
			}
		}
	}
	for p, accounts := range open {
		err := d.ledger.measure(ctx, &roster{accounts: accounts, excluded: d.excluded}, nil, d.tenant, func(t *accountUsage) error {
			lines, err := t.lines()
			if err != nil {
				return err
			}
			s, err := spendOf(t.Account, lines)
			s.open = true
			all[t.Tenant][p] = s
			return err
		})
		if err != nil {
			return fmt.Errorf("pricing %s, which counts toward a commitment: %w", p, err)
		}
	}
	return nil
}

// trueUp returns a bill's commit lines, and notes them on its account. It also returns, by currency, the progress of the account's own commitment.
func (all commitments) trueUp(b *bill) (lines []Line, progress map[string]*Progress, err error) {
	a := &b.account
	if all[a.Tenant] == nil {
		return nil, nil, nil
	}
	byPeriod := maps.Clone(all[a.Tenant])
	a.TrueUps = nil
	for _, account := range append([]Account{*a}, b.corrected...) {
		if byPeriod[account.Period], err = spendOf(&account, account.Billed); err != nil {
			return nil, nil, err
		}
	}
	periods := slices.SortedFunc(maps.Values(byPeriod), func(a, b periodSpend) int { return cmp.Compare(a.period, b.period) })
	for _, c := range latestCommitments(periods) {
		p := c.progress(periods)
		if a.Commitment != nil && a.Commitment.From == c.From {
			progress = map[string]*Progress{c.Currency: p}
		}
		minor, name := p.OwedMinor(c.Currency), "True-up to the commitment"
		if minor == 0 {
			continue
		}
		if p.TrueUps != "" {
			name = "Change to the commitment's true-up"
		}
		a.TrueUps = append(a.TrueUps, TrueUp{c.From, c.Currency, minor})
		lines = append(lines, Line{Line: price.Fixed(price.Commit, name, minor, c.Currency), Currency: c.Currency, From: a.From, To: a.To, Commitment: p})
	}
	return lines, progress, nil
}

// latestCommitments returns each commitment as the last closed or closing period that has it does.
func latestCommitments(periods []periodSpend) (found []Commitment) {
	var currency string // the tenant's last, for a period in which it was not served
	for _, s := range periods {
		for code := range s.totalsMinor {
			if len(s.totalsMinor) == 1 {
				currency = code
			}
		}
		if s.commitment == nil || s.open {
			continue
		}
		c := *s.commitment
		if currency = cmp.Or(c.Currency, currency); currency != "" {
			c.Currency = currency
			found = append(slices.DeleteFunc(found, func(earlier Commitment) bool { return earlier.From == c.From }), c)
		}
	}
	return found
}

func (c *Commitment) progress(periods []periodSpend) *Progress {
	var spentMinor, truedMinor int64
	for _, s := range periods {
		if s.countsToward(c) {
			spentMinor = min(spentMinor+s.totalsMinor[c.Currency], price.MaxMinor)
		}
		for _, t := range s.trueUps {
			if t.From == c.From && t.Currency == c.Currency {
				truedMinor += t.AmountMinor
			}
		}
	}
	amountMinor := toMinor(c.Amount.Quantity(), c.Currency)
	p := &Progress{
		Amount: price.Format(amountMinor, c.Currency), From: c.From, Until: c.Until(), Due: c.Due,
		Spent: price.Format(spentMinor, c.Currency), Left: price.Format(max(amountMinor-spentMinor, 0), c.Currency),
	}
	if truedMinor != 0 {
		p.TrueUps = price.Format(truedMinor, c.Currency)
	}
	return p
}
