package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// revision is an earlier period, priced again because its records or exclusions have changed, or its terms are amended.
type revision struct {
	period Period
	pins   []pinState
	// proof and usage are unset in an estimate. If the proof failed, nothing was priced.
	proof proof.Proof
	usage *books.Pin
	// owing has the usage of the tenants whose corrections this close invoices. Their lines
	// take far more memory, so [Ledger.correction] makes them when each tenant is billed.
	owing map[string]*accountUsage
	// unchanged has the usage of the roster's other tenants with a balance, who are owed one if what they drew has changed.
	unchanged map[string]*accountUsage
	// partial says that some tenant's correction may be left for a later close.
	partial bool
	// uncorrected says, for each tenant whose usage can no longer be priced, why.
	uncorrected []string
}

type pinState struct {
	id     int64
	period Period
	books.Range
	// The range's count of changes, the accounts' version and the last exclusion or withdrawal, when the period last owed no correction.
	checkedChanges    uint64
	checkedVersion    int
	checkedExclusions int64
}

// prepare finds the corrections that the roster is owed, and draws its usage from its balances: from a pin, or else from what
// has arrived. An unlisted tenant that is owed a correction gets an account to carry it, even if it has not called.
func (d *draft) prepare(ctx context.Context, pin *books.Pin, proven bool, wait time.Duration) error {
	if err := d.findCorrections(ctx, proven, wait); err != nil {
		return err
	}
	return d.prepareBills(ctx, pin)
}

// findCorrections is the first half of [draft.prepare], and [draft.prepareBills] the second.
func (d *draft) findCorrections(ctx context.Context, proven bool, wait time.Duration) (err error) {
	if d.holderNames, err = d.ledger.holdersOf(ctx, d.config); err != nil {
		return err
	}
	if d.revisions, err = d.revise(ctx, proven, wait); err != nil {
		return err
	}
	if d.carried, err = d.ledger.carriedLines(ctx, d.tenant, "corrects <=", d.period); err == nil {
		d.ledger.supposed.amendCarried(d.carried)
	}
	return err
}

func (d *draft) prepareBills(ctx context.Context, pin *books.Pin) error {
	if err := d.drawBalances(ctx, pin); err != nil {
		return err
	}
	carriers := map[string]*Account{}
	for tenant := range d.carried {
		if !d.hasAccount(tenant) && d.isUnlisted(tenant) {
			carriers[tenant] = d.unlisted.account(tenant)
		}
	}
	for _, r := range d.revisions {
		for tenant := range r.owing {
			if !d.hasAccount(tenant) {
				carriers[tenant] = d.unlisted.account(tenant)
			}
		}
	}
	d.accounts = slices.AppendSeq(d.accounts, maps.Values(carriers))
	slices.SortFunc(d.accounts, byTenant)
	return d.readCommitments(ctx)
}

// revise prices again each earlier period that has changed since it last owed
// no correction. The others cost no query of the warehouse. A reissue leaves them all to the next close.
func (d *draft) revise(ctx context.Context, proven bool, wait time.Duration) (revisions []*revision, err error) {
	if d.replaces != nil {
		return nil, nil
	}
	pins, err := sqlrows.Collect(ctx, d.ledger.db, func(p *pinState) []any {
		return []any{&p.id, &p.period, &p.FromUS, &p.ToUS, &p.checkedChanges, &p.checkedVersion, &p.checkedExclusions}
	}, `SELECT id, period, from_us, to_us, settled, checked_version, checked_exclusions FROM billing_pins WHERE period < $1`, string(d.period))
	if err != nil || len(pins) == 0 {
		return nil, err
	}
	activity, err := d.ledger.catalog.Activity(ctx)
	if err != nil {
		return nil, err
	}
	backdated, err := d.backdated(ctx)
	if err != nil {
		return nil, err
	}
	byPeriod := map[Period][]pinState{}
	for _, p := range pins {
		if d.onlyCorrecting == "" || p.period == d.onlyCorrecting {
			byPeriod[p.period] = append(byPeriod[p.period], p)
		}
	}
	deadline := time.Now().Add(wait)
	for _, period := range slices.Sorted(maps.Keys(byPeriod)) {
		r := &revision{period: period, pins: byPeriod[period], owing: map[string]*accountUsage{}, unchanged: map[string]*accountUsage{}, partial: d.tenant != ""}
		stale := func(p pinState) bool {
			return activity.In(p.Range) != p.checkedChanges || p.checkedVersion < accountVersion || d.exclusions.lastIn(p.Range) > p.checkedExclusions
		}
		if !backdated[period] && !slices.ContainsFunc(r.pins, stale) {
			continue
		}
		if err := d.reprice(ctx, r, proven, time.Until(deadline)); err != nil {
			return nil, fmt.Errorf("looking for corrections to %s: %w", period, err)
		}
		revisions = append(revisions, r)
	}
	return revisions, nil
}

func (d *draft) reprice(ctx context.Context, r *revision, proven bool, wait time.Duration) error {
	m, err := d.ledger.closedPeriod(ctx, r.period, d.tenant, true)
	if err != nil {
		return err
	}
	if err := d.ledger.amendOverpriced(ctx, d.config, m); err != nil {
		return err
	}
	who := roster{accounts: slices.Collect(maps.Values(m.accounts)), unlisted: m.unlisted, excluded: d.excluded, leftOut: func(tenant string) bool {
		return d.tenant != "" && tenant != d.tenant
	}}
	newcomers, err := d.config.newcomers(m, who.isUnlisted)
	if err != nil {
		return err
	}
	who.accounts = append(who.accounts, newcomers...)
	slices.SortFunc(who.accounts, byTenant)
	var span books.Range
	for _, p := range r.pins {
		span = union(span, p.Range)
	}
	if proven {
		if r.proof, err = d.ledger.prover.Prove(ctx, span, wait); err != nil || !r.proof.Complete {
			return err
		}
		r.usage = proof.PinOf(r.proof)
	}
	return d.ledger.measure(ctx, &who, r.usage, d.tenant, func(t *accountUsage) error {
		_, lines, err := t.due()
		_, hasBalance := slices.BinarySearch(d.holderNames, t.Tenant)
		switch differs := t.differs(lines); {
		case err != nil:
			// Neither a record nor a pinned price can be changed, so to fail here would stop every later close.
			r.partial, r.uncorrected = true, append(r.uncorrected, err.Error())
		case !differs && !hasBalance:
		case !d.hasAccount(t.Tenant) && !d.isUnlisted(t.Tenant):
			r.partial = true // it waits for that tenant's next close
		case differs:
			r.owing[t.Tenant] = t
		default:
			r.unchanged[t.Tenant] = t
		}
		return nil
	})
}

// correction returns an earlier period's account with its new Billed, and the lines that make up the difference.
func (l *Ledger) correction(ctx context.Context, t *accountUsage) (corrected Account, corrections []Line, err error) {
	terms, lines, err := t.due()
	if err != nil {
		return corrected, nil, err
	}
	was := *t.Account
	if len(was.billedTotals) > 0 {
		stored, err := l.wholeAccounts(ctx, was.Period, []string{was.Tenant})
		if err != nil {
			return corrected, nil, err
		}
		was.Billed = stored[was.Tenant].Billed
	}
	corrected = *terms
	corrected.Billed = lines
	return corrected, was.correct(lines), nil
}

// differs reports whether the period now costs other than was invoiced, in any currency.
func (a *Account) differs(repriced []Line) bool {
	differencesMinor := map[string]int64{}
	for _, l := range repriced {
		differencesMinor[l.Currency] += l.AmountMinor
	}
	for _, total := range a.billedTotals {
		differencesMinor[total.Currency] -= total.AmountMinor
	}
	return slices.ContainsFunc(slices.Collect(maps.Values(differencesMinor)), func(minor int64) bool { return minor != 0 })
}

// correct returns a line for each currency in which the period now costs other than was invoiced.
func (a *Account) correct(repriced []Line) (corrections []Line) {
	for _, currency := range currencies(slices.Concat(a.Billed, repriced)) {
		was, wasMinor := inCurrency(a.Billed, currency)
		is, isMinor := inCurrency(repriced, currency)
		if isMinor != wasMinor {
			corrections = append(corrections, Line{
				Line:     price.Fixed(price.Correction, "Correction for "+string(a.Period), isMinor-wasMinor, currency),
				Currency: currency, From: a.From, To: a.To, Corrects: a.Period, Changes: changes(was, is, currency), SincePin: a.BilledPin,
			})
		}
	}
	return corrections
}

// changes pairs the lines of two pricings of one account, and returns those that differ.
func changes(was, is []Line, currency string) (changed []Change) {
	note := func(was, is Line) {
		if was.Quantity != is.Quantity || was.AmountMinor != is.AmountMinor {
			changed = append(changed, Change{
				Line: is.Line, From: is.From, To: is.To,
				WasQuantity: was.Quantity, WasAmount: price.Format(was.AmountMinor, currency), WasAmountMinor: was.AmountMinor,
			})
		}
	}
	for _, l := range is {
		var old Line
		// Charges of one name pair up in order.
		if i := slices.IndexFunc(was, func(w Line) bool { return w.Kind == l.Kind && w.Name == l.Name && w.From.Equal(l.From) }); i >= 0 {
			old = was[i]
			was = slices.Delete(was, i, i+1)
		}
		note(old, l)
	}
	for _, old := range was {
		gone := old
		gone.Quantity, gone.Included, gone.Tiers, gone.AmountMinor, gone.Amount = price.Quantity{}, price.Quantity{}, nil, 0, price.Format(0, currency)
		note(old, gone)
	}
	return changed
}
