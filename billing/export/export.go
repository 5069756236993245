// Package export writes issued invoices and credit notes in the formats that
// other systems and people take. It reads no store and no clock, so the same
// documents always give the same bytes. It holds one statement at a time.
package export

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/jsonstream"
)

// Batch is what one export holds.
type Batch struct {
	// Issuer is the seller's name, and on further lines its address, for the invoices that name no seller. It may be empty.
	Issuer     string
	Statements Statements
}

// Statements calls each with every statement, in the order of their invoices' numbers, and stops at the first error.
type Statements func(each func(*Statement) error) error

// List returns statements that are in memory already.
func List(statements ...Statement) Statements {
	return func(each func(*Statement) error) (err error) {
		for i := 0; i < len(statements) && err == nil; i++ {
			err = each(&statements[i])
		}
		return err
	}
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

// Format is one way to write a batch. If Write fails, what it has written is to be thrown away.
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

const jsonIndent = "  "

func writeJSON(w io.Writer, b Batch) error {
	out := jsonstream.Encoder{Indent: jsonIndent}
	defer out.Close()
	err := b.Statements(func(s *Statement) (err error) {
		if !s.CreditsOnly {
			err = out.Add("invoices", &s.Invoice)
		}
		for i := 0; i < len(s.Credits) && err == nil; i++ {
			err = out.Add("credit_notes", s.Credits[i])
		}
		return err
	})
	if err != nil {
		return err
	}
	return out.Encode(w, Documents{[]billing.Invoice{}, []billing.CreditNote{}})
}

// seller returns the one that an invoice was issued with, or else the batch's.
func (b Batch) seller(s *Statement) rules.Party {
	if s.Seller != nil {
		return *s.Seller
	}
	name, address, _ := strings.Cut(strings.TrimSpace(b.Issuer), "\n")
	return rules.Party{Name: strings.TrimSpace(name), Address: address}
}

func (s *Statement) buyer() *rules.Party { return cmp.Or(s.Buyer, &rules.Party{Name: s.BuyerName()}) }

func (s *Statement) dueDate() string {
	if s.DueDate.IsZero() {
		return ""
	}
	return s.DueDate.String()
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func describeCredit(n billing.CreditNote) string {
	return fmt.Sprintf("Credit note %s for %s: %s", n.Number, n.Invoice, n.Reason)
}
