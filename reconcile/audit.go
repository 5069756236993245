package reconcile

import (
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
)

// audit ties one period's invoices to the records.
type audit struct {
	books.Range
	tenant    string
	warehouse *books.Warehouse
	keeper    *proof.Keeper
	ledger    *billing.Ledger
	period    billing.Period
	state     *billing.PeriodState
	rows      int
}

// fill adds Billing, Money, the worth of each excess, and the faults that it finds.
func (a *audit) fill(ctx context.Context, r *Report) error {
	present := proof.PinOf(r.Proof)
	m, err := a.moments(ctx, present)
	if err != nil {
		return err
	}
	before := r.Proof.Records
	if a.tenant != "" {
		if before, err = a.count(ctx); err != nil {
			return err
		}
	}
	s, err := a.sum(ctx, m, r)
	if err != nil {
		return err
	}
	// Records may be arriving, so those that were read must lie between a count before and a count after.
	s.Control.Records = before
	if s.raw > before {
		after, err := a.count(ctx)
		if err != nil {
			return err
		}
		s.Control.Records = min(s.raw, after)
	}
	s.finish(r)
	return nil
}

// count counts the records without the audit's own query.
func (a *audit) count(ctx context.Context) (uint64, error) {
	if a.tenant == "" {
		proven, err := a.keeper.Prover.Prove(ctx, a.Range, 0)
		return proven.Records, err
	}
	rows, err := a.warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: books.Filter{Range: a.Range, Tenant: a.tenant}})
	if err != nil || len(rows) == 0 {
		return 0, err
	}
	return totalsOf(rows[0]).Records, nil
}

// sum reads every tenant, and reads again if retention dropped a day meanwhile.
func (a *audit) sum(ctx context.Context, m *moments, r *Report) (*statement, error) {
	frozen, err := a.keeper.Catalog.FrozenDays(ctx, a.Range)
	for err == nil {
		s := newStatement(a, m, r.Overshoot.Rows)
		if err := a.read(ctx, m, r.Proof.Waivers, frozen, s.addTenant); err != nil {
			return nil, err
		}
		for _, tenant := range slices.Sorted(maps.Keys(s.unread)) {
			if err := s.addTenant(tenant, nil); err != nil {
				return nil, err
			}
		}
		was := len(frozen)
		if frozen, err = a.keeper.Catalog.FrozenDays(ctx, a.Range); err == nil && len(frozen) == was {
			return s, nil
		}
	}
	return nil, err
}
