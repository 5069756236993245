package overview

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
)

// BalanceEntry is a row of the list of balances.
type BalanceEntry struct {
	billing.BalanceSummary
	Name string `json:"name,omitempty"`
}

// BalanceList is a page of balances.
type BalanceList struct {
	Balances []BalanceEntry `json:"balances"`
	Unpriced []string       `json:"unpriced,omitempty" doc:"For each tenant that is left out, why its usage cannot be priced."`
	Next     string         `json:"next,omitempty"`
}

// Balances lists those of the tenants that have one, by id unless l has another order.
// It prices only the page's tenants, unless the order is by a figure.
func (r *Reader) Balances(ctx context.Context, l Listing) (list BalanceList, err error) {
	holders, err := r.ledger.Balances.Holders(ctx)
	if err != nil {
		return list, err
	}
	all, err := r.allTenants(ctx)
	if err != nil {
		return list, err
	}
	first, order := l, balanceOrders[strings.TrimPrefix(l.Sort, "-")]
	if first.Sort = cmp.Or(l.Sort, "id"); order != nil {
		first.Offset, first.Limit = 0, len(all)
	}
	search := wordsOf(l.Search)
	tenants, paged := pageOf(first, all, func(e *TenantEntry) bool {
		_, holds := slices.BinarySearch(holders, e.Tenant)
		return holds && search.match(e.key)
	}, map[string]func(a, b *TenantEntry) int{
		"name": func(a, b *TenantEntry) int { return cmp.Compare(a.key, b.key) },
		"id":   func(a, b *TenantEntry) int { return cmp.Compare(a.Tenant, b.Tenant) },
	})
	list.Balances = []BalanceEntry{}
	for some := range slices.Chunk(tenants, tenantsAtOnce) {
		if err := r.addBalances(ctx, &list, some); err != nil {
			return list, err
		}
	}
	if order != nil {
		list.Balances, paged = pageOf(l, list.Balances, func(*BalanceEntry) bool { return true }, balanceOrders)
	}
	list.Next = paged.Next
	return list, nil
}

// addBalances prices some tenants, and keeps their order.
func (r *Reader) addBalances(ctx context.Context, list *BalanceList, tenants []TenantEntry) error {
	ids, byTenant := make([]string, len(tenants)), map[string][]billing.BalanceSummary{}
	for i := range tenants {
		ids[i] = tenants[i].Tenant
	}
	found, err := r.ledger.Balances.Summaries(ctx, ids)
	for _, b := range found.Balances {
		byTenant[b.Tenant] = append(byTenant[b.Tenant], b)
	}
	for _, t := range tenants {
		for _, b := range byTenant[t.Tenant] {
			list.Balances = append(list.Balances, BalanceEntry{b, t.Name})
		}
	}
	list.Unpriced = append(list.Unpriced, found.Unpriced...)
	return err
}

// balanceOrders sorts amounts within their currency.
var balanceOrders = map[string]func(a, b *BalanceEntry) int{
	"granted":   byBalanceAmount(func(b *BalanceEntry) string { return b.Granted }),
	"spent":     byBalanceAmount(func(b *BalanceEntry) string { return b.Spent }),
	"available": byBalanceAmount(func(b *BalanceEntry) string { return b.Available }),
}

func byBalanceAmount(amount func(*BalanceEntry) string) func(a, b *BalanceEntry) int {
	return func(a, b *BalanceEntry) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(roughly(amount(a)), roughly(amount(b))))
	}
}
