package export

import (
	"io"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/price"
)

// credit is the kind of a credit note's only line.
const credit price.Kind = "credit"

// entry is a line of an invoice, or a credit note as a negative line.
type entry struct {
	billing.Line
	of       *Statement
	number   string
	key      string // the document's
	issuedAt time.Time
}

func (s *Statement) entries() (entries []entry) {
	for _, l := range s.lines() {
		entries = append(entries, entry{l, s, s.Number, s.Key, s.IssuedAt})
	}
	for _, n := range s.Credits {
		line := billing.Line{ID: n.Number, Line: price.Fixed(credit, describeCredit(n), -n.AmountMinor, n.Currency), Currency: n.Currency, From: s.From, To: s.To}
		entries = append(entries, entry{line, s, n.Number, n.Key, n.IssuedAt})
	}
	return entries
}

func lineColumns(b Batch) []column[entry] {
	return []column[entry]{
		text("number", func(e entry) string { return e.number }),
		text("invoice", func(e entry) string { return e.of.Number }),
		text("issued_at", func(e entry) string { return stamp(e.issuedAt) }),
		text("tenant", func(e entry) string { return e.of.Tenant }),
		text("tenant_name", func(e entry) string { return e.of.Name }),
		text("external_id", func(e entry) string { return e.of.ExternalID }),
		text("period", func(e entry) string { return string(e.of.Period) }),
		text("line", func(e entry) string { return e.ID }),
		text("kind", func(e entry) string { return string(e.Kind) }),
		text("name", func(e entry) string { return e.Name }),
		text("code", func(e entry) string { return e.Code }),
		text("plan", func(e entry) string { return e.Plan }),
		text("meter", func(e entry) string { return e.Meter }),
		text("from", func(e entry) string { return stamp(e.From) }),
		text("to", func(e entry) string { return stamp(e.To) }),
		figure("quantity", func(e entry) string { return e.Quantity.String() }),
		figure("included", func(e entry) string { return e.Included.String() }),
		figure("unit_price", func(e entry) string { return e.UnitPrice }),
		figure("amount", func(e entry) string { return e.Amount }),
		figure("amount_minor", func(e entry) string { return strconv.FormatInt(e.AmountMinor, 10) }),
		text("currency", func(e entry) string { return e.Currency }),
		text("corrects", func(e entry) string { return string(e.Corrects) }),
		text("status", func(e entry) string { return e.of.status() }),
		text("replaces", func(e entry) string { return e.of.Replaces }),
		text("replaced_by", func(e entry) string { return e.of.replacedBy() }),
		text("due_date", func(e entry) string { return e.of.dueDate() }),
		text("purchase_order", func(e entry) string { return e.of.PurchaseOrder }),
		text("buyer_name", func(e entry) string { return e.of.buyer().Name }),
		text("buyer_address", func(e entry) string { return e.of.buyer().Address }),
		text("buyer_tax_id", func(e entry) string { return e.of.buyer().TaxID }),
		text("seller_name", func(e entry) string { return b.seller(e.of).Name }),
		text("seller_address", func(e entry) string { return b.seller(e.of).Address }),
		text("seller_tax_id", func(e entry) string { return b.seller(e.of).TaxID }),
	}
}

func writeCSV(w io.Writer, b Batch) error {
	return writeTable(w, lineColumns(b), b, func(s *Statement) ([]entry, error) { return s.rows(), nil })
}
