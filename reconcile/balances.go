package reconcile

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/billing"
)

// Balances rolls the prepaid balances forward over a period, each in its tenant's time zone.
type Balances struct {
	// Totals has one for each currency.
	Totals []RollForward `json:"totals"`
	// Rows has those with a remainder first, then those below 0, and then those that spent most.
	Rows      []BalanceRow `json:"rows"`
	TotalRows uint64       `json:"total_rows"`
}

// RollForward is one balance, or the sum of some. Its amounts are exact, and are of all that has arrived, late records too.
type RollForward struct {
	Currency string `json:"currency"`
	Opening  string `json:"opening"`
	Granted  string `json:"granted"`
	Spent    string `json:"spent"`
	Expired  string `json:"expired"`
	Revoked  string `json:"revoked"`
	Closing  string `json:"closing"`
	// Remainder is Opening + Granted − Spent − Expired − Revoked − Closing. It must be 0.
	Remainder string `json:"remainder"`
	// Gate is what gateways counted as spent. It leaves out events and imports, and prices each unit at its dearest.
	Gate string `json:"gate"`
	// GateDifference is Gate − Spent.
	GateDifference string `json:"gate_difference"`
}

// BalanceRow is one tenant's balance in one currency.
type BalanceRow struct {
	Tenant string `json:"tenant"`
	RollForward
	// Causes is why it closes below 0.
	Causes []billing.Cause `json:"causes,omitempty"`

	exact billing.RollForward
}

func rollForward(r *billing.RollForward, currency string) RollForward {
	f := func(s billing.Signed) string { return s.Format(currency) }
	return RollForward{
		Currency: currency, Opening: f(r.Opening), Granted: f(billing.Signed{Plus: r.Granted}), Spent: f(billing.Signed{Plus: r.Spent}),
		Expired: f(billing.Signed{Plus: r.Expired}), Revoked: f(billing.Signed{Plus: r.Revoked}), Closing: f(r.Closing), Remainder: f(r.Remainder()),
		Gate: f(billing.Signed{Plus: r.Gate}), GateDifference: f(billing.Signed{Plus: r.Gate, Minus: r.Spent}),
	}
}

// balanceSheet sums the roll-forwards, and keeps the rows that a report lists.
type balanceSheet struct {
	totals                          map[string]*billing.RollForward
	rows                            topRows[BalanceRow]
	unbalanced, overdrawn, unpriced nameSample
	causes                          map[billing.Cause]bool
}

// rollBalances adds Balances and their exceptions, if any tenant has a balance in the period.
func (a *audit) rollBalances(ctx context.Context, r *Report) error {
	tenants, err := a.ledger.Balances.Holders(ctx)
	if err != nil {
		return err
	}
	tenants = slices.DeleteFunc(tenants, func(tenant string) bool {
		return a.tenant != "" && tenant != a.tenant || a.state.Account(tenant) == nil
	})
	s := balanceSheet{totals: map[string]*billing.RollForward{}, causes: map[billing.Cause]bool{}, rows: topRows[BalanceRow]{keep: a.rows, compare: compareBalances}}
	for some := range slices.Chunk(tenants, tenantsAtOnce) {
		positions, err := a.ledger.Balances.Read(ctx, billing.BalanceQuery{Tenants: some, History: true})
		if err != nil {
			return err
		}
		for _, p := range positions {
			if p.Err != nil {
				s.unpriced.add(p.Tenant)
			}
			for i := range p.Balances {
				s.add(p.Tenant, p.Balances[i].Currency, p.RollForward(&p.Balances[i], a.state.Account(p.Tenant).Range()))
			}
		}
	}
	s.finish(r)
	return nil
}

func compareBalances(a, b *BalanceRow) int {
	trouble := func(r *BalanceRow) int {
		remainder := r.exact.Remainder().Sign()
		return 2*remainder*remainder + min(len(r.Causes), 1)
	}
	return cmp.Or(cmp.Compare(trouble(b), trouble(a)), cmp.Compare(a.Currency, b.Currency), b.exact.Spent.Compare(a.exact.Spent), cmp.Compare(a.Tenant, b.Tenant))
}

func (s *balanceSheet) add(tenant, currency string, r billing.RollForward) {
	if r.Opening.Sign() == 0 && r.Closing.Sign() == 0 && r.Flows == (billing.Flows{}) {
		return
	}
	s.totals[currency] = cmp.Or(s.totals[currency], &billing.RollForward{})
	total := s.totals[currency]
	total.Opening, total.Closing = total.Opening.Add(r.Opening), total.Closing.Add(r.Closing)
	total.Add(r.Flows)
	if r.Remainder().Sign() != 0 {
		s.unbalanced.add(tenant)
	}
	for _, cause := range r.Causes {
		s.overdrawn.add(tenant)
		s.causes[cause] = true
	}
	s.rows.offer(&BalanceRow{tenant, rollForward(&r, currency), r.Causes, r})
}

func (s *balanceSheet) finish(r *Report) {
	if s.rows.offered > 0 {
		r.Balances = &Balances{Rows: s.rows.list(), TotalRows: s.rows.offered}
	}
	for _, currency := range slices.Sorted(maps.Keys(s.totals)) {
		r.Balances.Totals = append(r.Balances.Totals, rollForward(s.totals[currency], currency))
	}
	r.fail(s.unbalanced.count > 0, Unbalanced, "For "+s.unbalanced.of("tenant")+", the balance does not roll forward: a grant is gone, or has paid more than it held.",
		"Restore the control store from a backup, and find out who can write to it.")
	r.note(s.unpriced.count > 0, Unbalanced, "For "+s.unpriced.of("tenant")+", the balance is left out, because some usage cannot be priced.",
		"`tollbook balance show` says why.")
	r.note(s.overdrawn.count > 0, Overdrawn,
		"For "+s.overdrawn.of("tenant")+", the balance closes below 0, because of "+billing.CausesText(slices.Sorted(maps.Keys(s.causes)))+".",
		"That is on no invoice: the tenant's next grant pays it first. The table of balances has each one's cause.")
}
