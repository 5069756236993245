package billing

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// roster is the tenants that one reading of the warehouse prices.
type roster struct {
	accounts []*Account // in the order of tenants
	unlisted *unlisted  // or nil
	// leftOut reports whether a tenant is kept out of the unlisted ones: it has an account elsewhere, or the close is for another tenant.
	leftOut func(tenant string) bool
	// excluded is the exclusions to read the usage with.
	excluded []books.Exclusion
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

func (r *roster) find(tenant string) (int, bool) {
	return slices.BinarySearchFunc(r.accounts, tenant, func(a *Account, tenant string) int { return cmp.Compare(a.Tenant, tenant) })
}

func (r *roster) hasAccount(tenant string) bool {
	_, found := r.find(tenant)
	return found
}

// account returns a tenant's terms, or nil if it is not on the roster.
func (r *roster) account(tenant string) *Account {
	if i, found := r.find(tenant); found {
		return r.accounts[i]
	}
	if r.isUnlisted(tenant) {
		return r.unlisted.account(tenant)
	}
	return nil
}

// query asks for the roster's usage, from a pin or else from what has arrived. It leaves the accounts' own cuts to its caller.
func (r *roster) query(pin *books.Pin, tenant string) books.MeteredQuery {
	q := books.MeteredQuery{Pin: pin, Range: r.span(), Tenant: tenant, Rulings: r.rulings()}
	if r.unlisted != nil {
		q.OtherCuts = slices.Compact(slices.Sorted(slices.Values(append(r.unlisted.Anonymous.Cuts(), r.unlisted.Named.Cuts()...))))
	}
	return q
}

// measure calls each, in the order of tenants, with the usage of every account and of every unlisted tenant that
// called and has a price. With no pin it reads what has arrived, for one tenant or all. It may fail after
// some calls, so they count only if it returns nil.
func (l *Ledger) measure(ctx context.Context, r *roster, pin *books.Pin, tenant string, each func(*accountUsage) error) error {
	q := r.query(pin, tenant)
	details, err := r.details(ctx, q, l.usage.Details)
	if err != nil {
		return err
	}
	q.Cuts = make(map[string][]int64, len(r.accounts))
	for _, a := range r.accounts {
		q.Cuts[a.Tenant] = a.Cuts()
	}
	// The warehouse's tenants and the accounts are both in order, so the two are merged.
	left := r.accounts
	err = l.usage.Metered(ctx, q, func(sums []books.Metered) error {
		tenant := sums[0].Tenant
		usage := Usage{sums, details[tenant]}
		for len(left) > 0 && left[0].Tenant <= tenant {
			a := left[0]
			if left = left[1:]; a.Tenant == tenant {
				return each(a.usageOf(usage))
			}
			if err := each(a.usageOf(Usage{})); err != nil {
				return err
			}
		}
		if r.isUnlisted(tenant) {
			if t := r.unlisted.account(tenant).usageOf(usage); t.called && t.priced() {
				return each(t)
			}
		}
		return nil
	})
	for i := 0; i < len(left) && err == nil; i++ {
		err = each(left[i].usageOf(Usage{}))
	}
	return err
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
