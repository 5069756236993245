package billing

import (
	"context"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// roster is the tenants that one reading of the warehouse prices.
type roster struct {
	accounts []*Account
	others   *others // or nil
	// apart reports whether a tenant has an account elsewhere, and so is none of the others.
	apart func(tenant string) bool
}

func (r *roster) span() (span consumers.Range) {
	for _, a := range r.accounts {
		span = union(span, a.Range())
	}
	if r.others != nil {
		span = union(span, r.others.Named.Range())
	}
	return span
}

// bounds returns each moment at which some tenant's period begins or ends, in order.
func (r *roster) bounds() (timesUS []int64) {
	for _, a := range r.accounts {
		timesUS = append(timesUS, a.From.UnixMicro(), a.To.UnixMicro())
	}
	if r.others != nil {
		timesUS = append(timesUS, r.others.Named.From.UnixMicro(), r.others.Named.To.UnixMicro())
	}
	slices.Sort(timesUS)
	return slices.Compact(timesUS)
}

func (r *roster) amongOthers(tenant string) bool {
	return r.others != nil && !r.others.Except[tenant] && !r.apart(tenant)
}

// measure returns a tally for each account, and for each of the others that
// called and has a price. With no pin it reads what has arrived, for one tenant or all.
func (l *Ledger) measure(ctx context.Context, r *roster, pin *consumers.Pin, tenant string) (map[string]*tally, error) {
	q := consumers.MeteredQuery{Pin: pin, Range: r.span(), Tenant: tenant, Cuts: map[string][]int64{}}
	tallies := map[string]*tally{}
	for _, a := range r.accounts {
		tallies[a.Tenant], q.Cuts[a.Tenant] = newTally(a), a.Cuts()
	}
	if r.others != nil {
		q.OtherCuts = slices.Compact(slices.Sorted(slices.Values(append(r.others.Anonymous.Cuts(), r.others.Named.Cuts()...))))
	}
	err := l.books.Metered(ctx, q, func(u consumers.Metered) {
		if t := tallies[u.Tenant]; t != nil {
			t.add(u)
		} else if r.amongOthers(u.Tenant) {
			t = newTally(r.others.account(u.Tenant))
			t.add(u)
			if t.called && t.priced() {
				tallies[u.Tenant] = t
			}
		}
	})
	return tallies, err
}

// others is a period for the tenants that no configuration lists: anonymous
// ones, and those that a proxy names. There may be millions, so they close
// together, in UTC, and only those with an invoice get an account.
type others struct {
	V         int      `json:"v"`
	Anonymous *Account `json:"anonymous"`
	Named     *Account `json:"named"`
	// Except is the tenants with accounts of their own that were left open.
	Except map[string]bool `json:"except"`
	// Snapshot is the last version of the configuration that the close knew of. Version 1 has none.
	Snapshot uint64 `json:"snapshot,omitempty"`
}

func (o *others) account(tenant string) *Account {
	a := *o.Named
	if strings.HasPrefix(tenant, rules.AnonymousPrefix) {
		a = *o.Anonymous
	}
	a.V, a.Tenant = accountVersion, tenant // it has not been billed, so an earlier version's arithmetic is no concern
	return &a
}
