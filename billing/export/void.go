package export

import (
	"fmt"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/price"
)

// void is the kind of the row that takes back a void invoice or credit note.
const void price.Kind = "void"

// rows is entries for a table. Each void document gets one that takes it back, so the amounts add up to what is owed.
func (s *Statement) rows() []entry {
	rows := s.entries()
	if s.Void == nil {
		return rows
	}
	takeBack := func(number, name string, minor int64) {
		line := billing.Line{ID: number + ".void", Line: price.Fixed(void, name, -minor, s.Currency), Currency: s.Currency, From: s.From, To: s.To}
		rows = append(rows, entry{Line: line, of: s, number: number, issuedAt: s.Void.VoidedAt})
	}
	if !s.CreditsOnly {
		takeBack(s.Number, fmt.Sprintf("%s is %s: %s", s.Number, s.Void, s.Void.Reason), s.TotalMinor)
	}
	for _, n := range s.Credits {
		takeBack(n.Number, fmt.Sprintf("%s is void with %s", n.Number, s.Number), -n.AmountMinor)
	}
	return rows
}

func (s *Statement) status() string {
	if s.Void != nil {
		return "void"
	}
	return "issued"
}

func (s *Statement) replacedBy() string {
	if s.Void == nil {
		return ""
	}
	return strings.Join(s.Void.ReplacedBy, " ")
}

// Voided is a void invoice, whose items and credit notes the Stripe export leaves out.
type Voided struct {
	Invoice     string   `json:"invoice"`
	Tenant      string   `json:"tenant"`
	Reason      string   `json:"reason"`
	CreditNotes []string `json:"credit_notes"`
	ReplacedBy  []string `json:"replaced_by"`
}
