// Package export writes issued invoices and credit notes in the formats that
// other systems and people take. It reads no store and no clock, so the same
// documents always give the same bytes.
package export

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
)

// Batch is what one export holds.
type Batch struct {
	// Issuer is the seller's name, and on further lines its address. It may be empty.
	Issuer string
	// Statements are in the order of their invoices' numbers.
	Statements []Statement
}

// Statement is an invoice and the credit notes against it.
type Statement struct {
	billing.Invoice
	Credits []billing.CreditNote
	// CreditsOnly leaves the invoice itself out of the export.
	CreditsOnly bool
	// Customer is who the tenant is to Stripe, or "".
	Customer string
}

// lines returns the invoice's lines, if they are to be exported.
func (s *Statement) lines() []billing.Line {
	if s.CreditsOnly {
		return nil
	}
	return s.Lines
}

// Format is one way to write a batch.
type Format struct {
	MediaType, Extension string
	Write                func(io.Writer, Batch) error
}

// Formats has each format by its name.
var Formats = map[string]Format{
	"json":   {"application/json", ".json", writeJSON},
	"csv":    {"text/csv; charset=utf-8", ".csv", writeCSV},
	"focus":  {"text/csv; charset=utf-8", ".focus.csv", writeFOCUS},
	"html":   {"text/html; charset=utf-8", ".html", writeHTML},
	"stripe": {"application/json", ".stripe.json", writeStripe},
}

// Documents is the JSON export.
type Documents struct {
	Invoices    []billing.Invoice    `json:"invoices"`
	CreditNotes []billing.CreditNote `json:"credit_notes"`
}

func writeJSON(w io.Writer, b Batch) error {
	out := Documents{[]billing.Invoice{}, []billing.CreditNote{}}
	for _, s := range b.Statements {
		if !s.CreditsOnly {
			out.Invoices = append(out.Invoices, s.Invoice)
		}
		out.CreditNotes = append(out.CreditNotes, s.Credits...)
	}
	return encode(w, out)
}

func encode[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func (b Batch) issuer() (name, address string) {
	name, address, _ = strings.Cut(strings.TrimSpace(b.Issuer), "\n")
	return strings.TrimSpace(name), address
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func describeCredit(n billing.CreditNote) string {
	return fmt.Sprintf("Credit note %s for %s: %s", n.Number, n.Invoice, n.Reason)
}
