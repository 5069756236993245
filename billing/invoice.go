package billing

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// Invoice is what one tenant owes in one currency at the close of one period.
// Its total is negative if corrections outweigh the rest.
type Invoice struct {
	V          int    `json:"v"`
	Number     string `json:"number"` // empty in a preview
	Tenant     string `json:"tenant"`
	Name       string `json:"name,omitempty"`
	ExternalID string `json:"external_id,omitempty"`
	// Seller and Buyer are nil if the configuration had none at the time of issue.
	Seller        *rules.Party `json:"seller,omitempty"`
	Buyer         *rules.Party `json:"buyer,omitempty"`
	PurchaseOrder string       `json:"purchase_order,omitempty"`

	Period   Period    `json:"period"`
	Timezone string    `json:"timezone"`
	From     time.Time `json:"from"`
	To       time.Time `json:"to"`

	Currency   string `json:"currency"`
	Total      string `json:"total"`
	TotalMinor int64  `json:"total_minor"`
	Lines      []Line `json:"lines"`
	// Commitment is set if the period counts toward one.
	Commitment *Progress `json:"commitment,omitempty"`
	// Uncharged is on the first of a tenant's invoices for the period.
	Uncharged

	Provisional bool       `json:"provisional,omitempty"`
	IssuedAt    time.Time  `json:"issued_at,omitzero"`
	DueDate     civil.Date `json:"due_date,omitzero"`
	// Replaces is the void invoice that this one was issued in place of.
	Replaces string `json:"replaces,omitempty"`
	// Void is nil unless the invoice is void. Like Digest, it is not among the stored bytes.
	Void *Void `json:"void,omitempty"`
	// Key stays the same if the same amounts are invoiced again after a restore, under
	// another number. Exports make their idempotency keys from it.
	Key string `json:"key,omitempty"`
	// Parts holds the prices that it was made from, and Pin names the usage.
	Parts []Part `json:"parts"`
	Pin   int64  `json:"pin,omitempty"`
	// Digest is the SHA-256 of the bytes that were stored at issue.
	Digest string `json:"digest,omitempty"`
	// Altered says that the stored bytes no longer have it. Only [PeriodState.Documents] returns such an invoice.
	Altered bool `json:"-"`
}

// Line is one amount on an invoice.
type Line struct {
	ID string `json:"id"` // such as INV-000012.3
	price.Line
	Currency string    `json:"currency"`
	Plan     string    `json:"plan,omitempty"`
	From     time.Time `json:"from"`
	To       time.Time `json:"to"`
	// Corrects is the earlier period that a correction, or what the balance paid of one, is for. From and To are then that period's.
	Corrects Period `json:"corrects"`
	// Changes is how that period's lines differ between SincePin and Pin. They sum to the correction.
	Changes  []Change `json:"changes,omitempty"`
	SincePin int64    `json:"since_pin,omitempty"`
	Pin      int64    `json:"pin,omitempty"`
	// Draws is what a prepaid line took from each grant, before it was rounded.
	Draws []Draw `json:"draws,omitempty"`
	// Voided is the invoice whose void left this line to be invoiced.
	Voided string `json:"voided,omitempty"`
	// Commitment is what a commit line was worked out from.
	Commitment *Progress `json:"commitment,omitempty"`
}

// Change is a line of an earlier period as it is now, beside what was invoiced for it.
type Change struct {
	ID string `json:"id"` // such as INV-000012.3.1
	price.Line
	From           time.Time      `json:"from"`
	To             time.Time      `json:"to"`
	WasQuantity    price.Quantity `json:"was_quantity"`
	WasAmount      string         `json:"was_amount"`
	WasAmountMinor int64          `json:"was_amount_minor"`
}

// Added returns the quantity less what it was, which may be negative.
func (c *Change) Added() string {
	if less := c.WasQuantity.Minus(c.Quantity.Quantity); !less.IsZero() {
		return "-" + less.String()
	}
	return c.Quantity.Minus(c.WasQuantity.Quantity).String()
}

func digestOf(body string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(body))) }

// prefixOf returns a number without the digits at its end.
func prefixOf(number string) string { return strings.TrimRight(number, "0123456789") }

func numbered(prefix string, seq int64) string { return fmt.Sprintf("%s%06d", prefix, seq) }

// invoiceSeq takes any prefix, or none, since one series runs through them all.
func invoiceSeq(number string) (int64, error) {
	prefix := prefixOf(number)
	seq, err := strconv.ParseInt(number[len(prefix):], 10, 64)
	if err != nil || seq < 1 || prefix != "" && !rules.IsPrefix(prefix) {
		return 0, fmt.Errorf("%w: %.40q is not an invoice number such as INV-000012", ErrInvalid, number)
	}
	return seq, nil
}

// seq is an issued invoice's place in the series.
func (inv *Invoice) seq() int64 {
	seq, _ := invoiceSeq(inv.Number)
	return seq
}

// issue makes a provisional invoice final, and returns the body to store. The digest is of that body, and so is not in it.
func (inv *Invoice) issue(number string, pin int64, at time.Time) (body string) {
	inv.Number, inv.Pin, inv.IssuedAt, inv.Provisional = number, pin, at, false
	for i := range inv.Lines {
		l := &inv.Lines[i]
		l.ID = fmt.Sprintf("%s.%d", inv.Number, i+1)
		for j := range l.Changes {
			l.Changes[j].ID = fmt.Sprintf("%s.%d", l.ID, j+1)
		}
	}
	body = encode(inv)
	inv.Digest = digestOf(body)
	return body
}

func currencies(lines []Line) (codes []string) {
	for _, l := range lines {
		codes = append(codes, l.Currency)
	}
	slices.Sort(codes)
	return slices.Compact(codes)
}

func inCurrency(lines []Line, currency string) (kept []Line, totalMinor int64) {
	for _, l := range lines {
		if l.Currency == currency {
			kept, totalMinor = append(kept, l), totalMinor+l.AmountMinor
		}
	}
	return kept, totalMinor
}

// invoices returns a provisional invoice for each currency among the lines.
func (h *configHistory) invoices(a *Account, lines []Line) (invoices []Invoice) {
	for _, currency := range currencies(lines) {
		inv := Invoice{
			V: formatVersion, Tenant: a.Tenant, Period: a.Period, Timezone: a.Timezone, From: a.From, To: a.To,
			Currency: currency, Provisional: true, Parts: a.Parts,
		}
		h.address(&inv)
		inv.Lines, inv.TotalMinor = inCurrency(lines, currency)
		inv.Total = price.Format(inv.TotalMinor, currency)
		invoices = append(invoices, inv)
	}
	return invoices
}
