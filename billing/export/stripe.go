package export

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/jsonstream"
	"github.com/tollbook/tollbook/internal/price"
)

// Stripe's limits.
const (
	stripeMaxItems       = 250 // on one invoice
	stripeMaxDescription = 500 // characters
	stripeMaxAmount      = 999_999_999_999
)

// StripeFile is the Stripe export, for a program that posts the items itself.
type StripeFile struct {
	V     int          `json:"v"`
	Items []StripeItem `json:"items"`
	// Skipped is the invoices that Stripe could not take. None of their items is in Items.
	Skipped []Skipped `json:"skipped"`
	// Voided is the invoices that are void. Any of their items that were posted are to be taken back.
	Voided []Voided `json:"voided,omitempty"`
}

// StripeItem is one POST to /v1/invoiceitems.
type StripeItem struct {
	IdempotencyKey string       `json:"idempotency_key"`
	Params         stripeParams `json:"params"`
}

type stripeParams struct {
	Customer    string            `json:"customer"`
	Currency    string            `json:"currency"`
	Amount      int64             `json:"amount"`
	Description string            `json:"description"`
	Period      stripePeriod      `json:"period"`
	Metadata    map[string]string `json:"metadata"`
}

// stripePeriod includes its end.
type stripePeriod struct {
	Start int64 `json:"start"`
	End   int64 `json:"end"`
}

// Skipped is an invoice that an export leaves out, with its credit notes.
type Skipped struct {
	Invoice string `json:"invoice"`
	Tenant  string `json:"tenant"`
	Reason  string `json:"reason"`
}

func writeStripe(w io.Writer, b Batch) error {
	out := jsonstream.Encoder{Indent: jsonIndent}
	defer out.Close()
	var voided []Voided
	err := b.Statements(func(s *Statement) (err error) {
		if v := s.Void; v != nil {
			voided = append(voided, Voided{s.Number, s.Tenant, v.Reason, v.CreditNotes, v.ReplacedBy})
			return nil
		}
		entries := s.entries()
		if len(entries) > stripeMaxItems {
			entries = joinValues(entries)
		}
		items, whyNot := stripeItems(s, entries)
		if whyNot != "" {
			return out.Add("skipped", Skipped{s.Number, s.Tenant, whyNot})
		}
		for i := 0; i < len(items) && err == nil; i++ {
			err = out.Add("items", items[i])
		}
		return err
	})
	if err != nil {
		return err
	}
	return out.Encode(w, StripeFile{V: 1, Items: []StripeItem{}, Skipped: []Skipped{}, Voided: voided})
}

// stripeUnit says how Stripe counts a currency: ISO 4217's minor units are
// rounded to a multiple of step, and each step is worth so many of Stripe's units.
func stripeUnit(currency string) (step, worth int64, ok bool) {
	switch currency {
	case "ISK", "UGX": // no decimals, but written with two
		return 1, 100, true
	case "MGA": // two decimals in ISO 4217, and none at Stripe
		return 100, 1, true
	case "BHD", "JOD", "KWD", "OMR", "TND": // the third decimal must be 0
		return 10, 10, true
	}
	decimals, _ := price.MinorUnits(currency)
	return 1, 1, decimals <= 2 && currency != "UYI"
}

// steps divides, rounding half away from zero.
func steps(minor, step int64) int64 {
	if minor < 0 {
		return -steps(-minor, step)
	}
	return (minor + step/2) / step
}

// joinValues makes one entry of the lines that a charge has for the values of a dimension. It keeps the first one's id.
func joinValues(entries []entry) (joined []entry) {
	for _, e := range entries {
		e.Name = e.ChargeName()
		if n := len(joined) - 1; n >= 0 && e.By != "" {
			if last := &joined[n]; last.Name == e.Name && last.By == e.By && last.Meter == e.Meter && last.From.Equal(e.From) && last.To.Equal(e.To) {
				last.Quantity.Quantity, last.AmountMinor = last.Quantity.Plus(e.Quantity.Quantity), last.AmountMinor+e.AmountMinor
				last.Amount = price.Format(last.AmountMinor, e.Currency)
				continue
			}
		}
		joined = append(joined, e)
	}
	return joined
}

func stripeItems(s *Statement, entries []entry) (items []StripeItem, whyNot string) {
	step, worth, known := stripeUnit(s.Currency)
	var totalMinor int64
	var number string
	for _, e := range entries {
		if e.number != number {
			number, totalMinor = e.number, 0
		}
		// Rounding each document's running total keeps its items within half a step of it.
		n := steps(totalMinor+e.AmountMinor, step) - steps(totalMinor, step)
		totalMinor += e.AmountMinor
		switch {
		case n == 0:
			continue
		case !known:
			return nil, "Stripe does not take " + s.Currency
		case s.Customer == "":
			return nil, "the tenant has no external_id; set it to its Stripe customer, and export this invoice again"
		case max(n, -n) > stripeMaxAmount/worth:
			return nil, fmt.Sprintf("%s is %s %s, which has more digits than Stripe takes", e.ID, e.Amount, e.Currency)
		}
		items = append(items, e.stripeItem(n*worth))
	}
	if len(items) > stripeMaxItems {
		return nil, fmt.Sprintf("it has %d items, and a Stripe invoice takes %d", len(items), stripeMaxItems)
	}
	return items, ""
}

func (e entry) stripeItem(amount int64) StripeItem {
	description := e.Name
	if e.Kind == price.Usage {
		description = fmt.Sprintf("%s (%s %s)", e.Name, human.Quantity(e.Quantity), e.Meter)
	}
	item := StripeItem{
		IdempotencyKey: e.idempotencyKey(),
		Params: stripeParams{
			Customer: e.of.Customer, Currency: strings.ToLower(e.Currency), Amount: amount, Description: human.Shorten(description, stripeMaxDescription),
			Period: stripePeriod{e.From.Unix(), max(e.From.Unix(), e.To.Add(-time.Second).Unix())},
			Metadata: map[string]string{
				"tollbook_invoice": e.of.Number, "tollbook_line": e.ID, "tollbook_tenant": e.of.Tenant, "tollbook_amount": e.Amount,
			},
		},
	}
	for key, value := range map[string]string{"tollbook_replaces": e.of.Replaces, "tollbook_purchase_order": e.of.PurchaseOrder, "tollbook_due_date": e.of.dueDate()} {
		if value != "" {
			item.Params.Metadata[key] = value
		}
	}
	return item
}

// idempotencyKey does not depend on a document's number or time of issue, which
// differ if it is issued again after a restore.
func (e entry) idempotencyKey() string {
	if e.key == "" { // issued before documents had keys, and perhaps sent under this one
		return fmt.Sprintf("tollbook-%s-%.16s", e.ID, e.of.Digest)
	}
	return "tollbook-" + e.key + strings.TrimPrefix(e.ID, e.number)
}
