package overview

import (
	"cmp"
	"context"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/price"
)

// NamedPush is a document's way to Stripe, with its tenant's present name.
type NamedPush struct {
	billing.Push
	TenantName string `json:"name,omitempty"`
}

type pushEntry struct {
	NamedPush
	place int
	minor int64
	key   searchKey
}

// PushList is a page of a period's documents.
type PushList struct {
	Documents []NamedPush `json:"documents"`
	Paged
	Total int `json:"total" doc:"All the period's documents, whatever the filters."`
	Freshness
}

var pushOrders = map[string]func(a, b *pushEntry) int{
	"number": func(a, b *pushEntry) int { return a.place - b.place },
	"name":   func(a, b *pushEntry) int { return cmp.Compare(a.key, b.key) },
	"state":  func(a, b *pushEntry) int { return cmp.Compare(a.State, b.State) },
	"amount": func(a, b *pushEntry) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(a.minor, b.minor))
	},
}

// Pushes lists what has become of a period's documents at Stripe: those in one state or, given none, all.
func (r *Reader) Pushes(ctx context.Context, p billing.Period, l Listing, state billing.PushState, quick bool) (PushList, error) {
	q, err := r.ask(ctx, quick)
	if err != nil {
		return PushList{}, err
	}
	got := r.pushes.get(ctx, q, p, source{version: q.index.Version(p)}, func(ctx context.Context) ([]pushEntry, error) { return r.readPushes(ctx, q.index, p) })
	list, search := PushList{Documents: []NamedPush{}, Total: len(got.value), Freshness: got.freshness(PartPushes)}, wordsOf(l.Search)
	page, paged := pageOf(l, got.value, func(e *pushEntry) bool { return passes(state, e.State) && search.match(e.key) }, pushOrders)
	for _, e := range page {
		list.Documents = append(list.Documents, e.NamedPush)
	}
	list.Paged = paged
	return list, got.err
}

func (r *Reader) readPushes(ctx context.Context, index *billing.PeriodIndex, p billing.Period) (all []pushEntry, err error) {
	for q := (billing.Query{Period: p, Limit: 1000}); ; {
		page, err := r.ledger.Pushes.List(ctx, q)
		if err != nil {
			return nil, err
		}
		for _, push := range page.Documents {
			size, negative := strings.CutPrefix(push.Amount, "-")
			minor, _ := price.Parse(size, push.Currency) // the ledger formatted it
			if negative {
				minor = -minor
			}
			name := index.Name(push.Tenant)
			all = append(all, pushEntry{NamedPush{push, name}, len(all), minor, keyOf(name, push.Tenant, push.Number, push.Invoice, push.Customer, push.StripeID)})
		}
		if q.After = page.Next; q.After == "" {
			return all, nil
		}
	}
}
