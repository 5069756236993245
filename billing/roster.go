package billing

import (
	"context"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// roster is the tenants that one reading of the warehouse prices.
type roster struct {
	accounts []*Account
	unlisted *unlisted // or nil
	// leftOut reports whether a tenant is kept out of the unlisted ones: it has an account elsewhere, or the close is for another tenant.
	leftOut func(tenant string) bool
}

func (r *roster) span() (span books.Range) {
	for _, a := range r.accounts {
		span = union(span, a.Range())
	}
	if r.unlisted != nil {
		span = union(span, r.unlisted.Named.Range())
	}
	return span
}

// bounds returns each moment at which some tenant's period begins or ends, in order.
func (r *roster) bounds() (timesUS []int64) {
	for _, a := range r.accounts {
		timesUS = append(timesUS, a.From.UnixMicro(), a.To.UnixMicro())
	}
	if r.unlisted != nil {
		timesUS = append(timesUS, r.unlisted.Named.From.UnixMicro(), r.unlisted.Named.To.UnixMicro())
	}
	slices.Sort(timesUS)
	return slices.Compact(timesUS)
}

func (r *roster) isUnlisted(tenant string) bool {
	return r.unlisted != nil && !r.unlisted.Except[tenant] && !r.leftOut(tenant)
}

// measure returns the usage of each account, and of each unlisted tenant that
// called and has a price. With no pin it reads what has arrived, for one tenant or all.
func (l *Ledger) measure(ctx context.Context, r *roster, pin *books.Pin, tenant string) (map[string]*accountUsage, error) {
	q := books.MeteredQuery{Pin: pin, Range: r.span(), Tenant: tenant, Cuts: map[string][]int64{}}
	usages := map[string]*accountUsage{}
	for _, a := range r.accounts {
		usages[a.Tenant], q.Cuts[a.Tenant] = newUsage(a), a.Cuts()
	}
	if r.unlisted != nil {
		q.OtherCuts = slices.Compact(slices.Sorted(slices.Values(append(r.unlisted.Anonymous.Cuts(), r.unlisted.Named.Cuts()...))))
	}
	err := l.usage.Metered(ctx, q, func(u books.Metered) {
		if t := usages[u.Tenant]; t != nil {
			t.add(u)
		} else if r.isUnlisted(u.Tenant) {
			t = newUsage(r.unlisted.account(u.Tenant))
			t.add(u)
			if t.called && t.priced() {
				usages[u.Tenant] = t
			}
		}
	})
	return usages, err
}

// unlisted is a period for the tenants that no configuration lists: anonymous
// ones, and those that a proxy names. There may be millions, so they close
// together, in UTC, and only those with an invoice get an account.
type unlisted struct {
	V         int      `json:"v"`
	Anonymous *Account `json:"anonymous"`
	Named     *Account `json:"named"`
	// Except is the tenants with accounts of their own that were left open.
	Except map[string]bool `json:"except"`
	// Snapshot is the last version of the configuration that the close knew of. Version 1 has none.
	Snapshot uint64 `json:"snapshot,omitempty"`
}

func (o *unlisted) account(tenant string) *Account {
	a := *o.Named
	if strings.HasPrefix(tenant, schemas.AnonymousPrefix) {
		a = *o.Anonymous
	}
	a.V, a.Tenant = accountVersion, tenant // it has not been billed, so an earlier version's arithmetic is no concern
	return &a
}
