package billing

import (
	"context"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
)

// PeriodWorth is how much less a period costs with an exclusion, in one currency or, if it has no price, in none.
type PeriodWorth struct {
	Period Period `json:"period"`
	Closed bool   `json:"closed" doc:"If so, the tenant's next invoice has the difference as a correction."`
	// Amount can be below 0, where less usage falls into a dearer volume tier.
	Currency    string `json:"currency,omitempty"`
	Amount      string `json:"amount,omitempty"`
	AmountMinor int64  `json:"amount_minor"`
	TooLarge    bool   `json:"too_large,omitempty" doc:"The period costs more than an invoice can hold while this usage is in it, so there is no amount."`
}

// weigh prices each period that r's usage is in, with it and without it. The tenant's other exclusions hold in both.
func (x *Exclusions) weigh(ctx context.Context, r *ExclusionResult, log ExclusionLog) error {
	l := x.ledger
	config, err := l.Balances.configNow(ctx)
	if err != nil {
		return err
	}
	accounts, err := x.accountsIn(ctx, config, r.Tenant, r.Range())
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(log.inForce(), func(e books.Exclusion) bool { return e.Seq == r.Seq })
	called := false
	r.Worth = []PeriodWorth{}
	for _, a := range accounts {
		billed, err := x.measure(ctx, a, others)
		if err != nil {
			return err
		}
		excluded, err := x.measure(ctx, a, append(slices.Clip(others), r.inBooks()))
		if err != nil {
			return err
		}
		// Records may arrive between the two readings.
		if called = called || billed.called; billed.records > excluded.records {
			r.Records, r.Worth = r.Records+billed.records-excluded.records, append(r.Worth, worthOf(billed, excluded)...)
		}
	}
	if r.Seq == 0 && !called && config.tenants[r.Tenant] == nil {
		return fmt.Errorf("tenant %q: %w; it is not configured, and has no record then", r.Tenant, ErrNotFound)
	}
	return nil
}

// effectOf supposes that r's exclusion or, if it has one, its withdrawal is the log's next entry.
func (x *Exclusions) effectOf(ctx context.Context, r *ExclusionResult) (*Effect, error) {
	if r.Repeated {
		return &Effect{Tenant: r.Tenant, Figures: []Figure{}, Repeated: true}, nil
	}
	config, err := x.ledger.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	log, err := readExclusions(ctx, x.ledger.db, `TRUE`)
	if err != nil {
		return nil, err
	}
	supposed := r.Exclusion
	if supposed.Withdrawal != nil {
		supposed.Withdrawal = &Withdrawal{Seq: log.Last() + 1}
	} else {
		supposed.Seq = log.Last() + 1
	}
	return x.ledger.effect(ctx, r.Tenant, config, supposition{exclusion: &supposed})
}

func (x *Exclusions) measure(ctx context.Context, a *Account, excluded []books.Exclusion) (usage *accountUsage, err error) {
	err = x.ledger.measure(ctx, &roster{accounts: []*Account{a}, excluded: excluded}, nil, a.Tenant, func(t *accountUsage) error {
		usage = t
		return nil
	})
	return usage, err
}

func worthOf(billed, excluded *accountUsage) (worth []PeriodWorth) {
	w := PeriodWorth{Period: billed.Period, Closed: billed.Pin != 0}
	_, was, wasErr := billed.due()
	_, is, isErr := excluded.due()
	all := currencies(slices.Concat(was, is))
	if w.TooLarge = wasErr != nil || isErr != nil; w.TooLarge || len(all) == 0 {
		return []PeriodWorth{w}
	}
	for _, w.Currency = range all {
		_, wasMinor := inCurrency(was, w.Currency)
		_, isMinor := inCurrency(is, w.Currency)
		w.AmountMinor, w.Amount = wasMinor-isMinor, price.Format(wasMinor-isMinor, w.Currency)
		worth = append(worth, w)
	}
	return worth
}

// accountsIn returns a tenant's periods, closed or open, that overlap a range in which there are records.
func (x *Exclusions) accountsIn(ctx context.Context, config *configHistory, tenant string, r books.Range) (accounts []*Account, err error) {
	l := x.ledger
	activity, err := l.catalog.Activity(ctx)
	if err != nil {
		return nil, err
	}
	hasRecords := func(within books.Range) bool {
		within = books.Range{FromUS: max(within.FromUS, r.FromUS), ToUS: min(within.ToUS, r.ToUS)}
		return within.FromUS < within.ToUS && activity.In(within.Quarters()) > 0
	}
	// Drafting fills the history's caches, which balances read under a lock.
	if config, err = config.with(nil); err != nil {
		return nil, err
	}
	for month := periodAt(max(r.FromUS-widestZoneUS, 0)).plus(-2); month.widest().FromUS < r.ToUS; month = month.plus(1) {
		if !hasRecords(month.reach()) {
			continue
		}
		for periods := []Period{month}; len(periods) > 0; periods = periods[1:] {
			d, err := l.draft(ctx, config, periods[0], tenant)
			if err != nil {
				return nil, err
			}
			if d.period == month {
				periods = slices.Concat(periods, d.closedSeconds, d.seconds)
			}
			closed, err := l.closedPeriod(ctx, d.period, tenant, true)
			if err != nil {
				return nil, err
			}
			a := closed.closed(tenant)
			if len(d.accounts) > 0 {
				a = d.accounts[0]
			}
			if a != nil && hasRecords(a.Range()) {
				accounts = append(accounts, a)
			}
		}
	}
	return accounts, nil
}
