package export

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// StripeAmount converts a document's total to Stripe's units, rounded as its items are.
func StripeAmount(minor int64, currency string) int64 {
	step, worth, _ := stripeUnit(currency)
	return steps(minor, step) * worth
}

// StripeInvoiceItems returns the items of a Stripe invoice that has the total of inv. Where the export
// would skip an invoice for its number of lines, the last ones become one item. With net, an invoice
// that has a negative line becomes one item altogether.
func StripeInvoiceItems(inv *billing.Invoice, customer string, net bool) ([]StripeItem, error) {
	s := &Statement{Invoice: *inv, Customer: customer}
	entries := slices.DeleteFunc(s.entries(), func(e entry) bool { return e.AmountMinor == 0 })
	if len(entries) > stripeMaxItems {
		entries = joinValues(entries)
	}
	if net && len(entries) > 1 && slices.ContainsFunc(entries, func(e entry) bool { return e.AmountMinor < 0 }) {
		entries = []entry{joinAll(entries)}
	} else if len(entries) > stripeMaxItems {
		entries = append(entries[:stripeMaxItems-1], joinAll(entries[stripeMaxItems-1:]))
	}
	items, whyNot := stripeItems(s, entries)
	if whyNot != "" {
		return nil, errors.New(whyNot)
	}
	return items, nil
}

// joinAll makes one entry of several, whose name lists them. It keeps the first one's id.
func joinAll(entries []entry) entry {
	var minor int64
	var names []string
	for _, e := range entries {
		minor, names = minor+e.AmountMinor, append(names, e.Name+" "+e.Amount)
	}
	e := entries[0]
	e.Line.Line = price.Fixed("", fmt.Sprintf("%s: %s", human.Count(len(entries), "line"), strings.Join(names, "; ")), minor, e.Currency)
	e.From, e.To = e.of.From, e.of.To
	return e
}
