package rules

import (
	"cmp"
	"regexp"
	"strings"
	"unicode"
)

// Invoicing is what all invoices have in common.
type Invoicing struct {
	Seller *Party `json:"seller,omitempty"`
	// Prefix and CreditNotePrefix go before the digits of a number.
	Prefix           string `json:"prefix,omitempty"`
	CreditNotePrefix string `json:"credit_note_prefix,omitempty"`
	DaysToPay        *int   `json:"days_to_pay,omitempty"` // DefaultDaysToPay if nil
}

// TenantInvoicing is what a tenant's invoices say of it. Its Name is the legal one, if that is not the tenant's.
type TenantInvoicing struct {
	Party
	PurchaseOrder string `json:"purchase_order,omitempty"`
	DaysToPay     *int   `json:"days_to_pay,omitempty"` // the settings' if nil
}

// Party is a seller or a buyer.
type Party struct {
	Name    string `json:"name,omitempty"`
	Address string `json:"address,omitempty"` // may have several lines
	TaxID   string `json:"tax_id,omitempty"`
}

// The defaults of [Invoicing].
const (
	DefaultInvoicePrefix = "INV-"
	DefaultCreditPrefix  = "CN-"
	DefaultDaysToPay     = 30
)

const (
	maxPrefixBytes  = 20
	maxAddressBytes = 1000
	maxDaysToPay    = 365
)

// Prefixes returns those of invoices and of credit notes. The settings may be nil.
func (s *Invoicing) Prefixes() (invoice, creditNote string) {
	s = cmp.Or(s, &Invoicing{})
	return cmp.Or(s.Prefix, DefaultInvoicePrefix), cmp.Or(s.CreditNotePrefix, DefaultCreditPrefix)
}

// A prefix has no dot, which ends a number in a line's id, and nothing that a URL or a file's name must escape.
// It does not end in a digit, so a number's own digits can be told from it.
var prefixText = regexp.MustCompile(`^([A-Za-z0-9]+[-_])*[A-Za-z0-9]*[A-Za-z]$|^([A-Za-z0-9]+[-_])+$`)

// IsPrefix reports whether text can go before the digits of a number.
func IsPrefix(text string) bool { return len(text) <= maxPrefixBytes && prefixText.MatchString(text) }

func (s *Invoicing) check(p place) {
	if s.Seller != nil {
		if s.Seller.check(p.at("seller")); s.Seller.Name == "" {
			p.at("seller", "name").missingf("a seller needs a name")
		}
	}
	invoice, creditNote := s.Prefixes()
	p.at("prefix").prefix(invoice, DefaultCreditPrefix)
	p.at("credit_note_prefix").prefix(creditNote, DefaultInvoicePrefix)
	if strings.EqualFold(invoice, creditNote) && s.Prefix != "" && s.CreditNotePrefix != "" {
		p.at("credit_note_prefix").failf("invoices have this prefix too, so two documents would have one number; choose another")
	}
	p.at("days_to_pay").daysToPay(s.DaysToPay)
}

func (p place) prefix(text, otherSeries string) {
	if !IsPrefix(text) {
		p.failf("%.40q cannot be a prefix; use up to %d letters and digits, with single - or _ after them and no digit at the end, such as ACME-2027-", text, maxPrefixBytes)
	} else if strings.EqualFold(text, otherSeries) {
		p.failf("%q is the default for the other kind of document, so two could have one number; choose another", text)
	}
}

func (p place) daysToPay(days *int) {
	if days != nil && (*days < 0 || *days > maxDaysToPay) {
		p.failf("%d is out of range; use 0, for the day of issue, to %d", *days, maxDaysToPay)
	}
}

func (t *TenantInvoicing) check(p place) {
	t.Party.check(p)
	p.at("purchase_order").optionalLine(t.PurchaseOrder)
	p.at("days_to_pay").daysToPay(t.DaysToPay)
}

func (party *Party) check(p place) {
	p.at("name").optionalLine(party.Name)
	p.at("tax_id").optionalLine(party.TaxID)
	hidden := func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }
	if len(party.Address) > maxAddressBytes || strings.ContainsFunc(party.Address, hidden) {
		p.at("address").failf("an address is up to %d bytes of printable text, on one line or several", maxAddressBytes)
	}
}

func (p place) optionalLine(text string) {
	if text != "" && !isText(text) {
		p.failf("%.40q does not fit here; use one line of up to %d bytes of printable text", text, maxNameBytes)
	}
}
