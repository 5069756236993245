// Package price turns quantities into money. It is pure: no clock, no I/O and no floats.
//
// A charge is one line, with its tiers as detail, or one line for each price that it
// had in the month and each value that it is split by. Each charge is rounded once, half up, to the currency's minor
// unit, and a total is the sum of its lines.
// Prices must have passed the validation of package rules.
package price

import (
	"bytes"
	"cmp"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// Kind says what a line is for.
type Kind string

// The kinds. Only package billing makes the last three.
const (
	Base       Kind = "base"
	Usage      Kind = "usage"
	Discounted Kind = "discount" // a negative amount
	Minimum    Kind = "minimum"
	Commit     Kind = "commit" // what a commitment adds
	Correction Kind = "correction"
	Prepaid    Kind = "prepaid" // what a balance paid, as a negative amount
)

// Quantity is a quantity on a line. In JSON it is a string, as amounts are.
type Quantity struct{ schemas.Quantity }

// MarshalJSON implements json.Marshaler.
func (q Quantity) MarshalJSON() ([]byte, error) { return []byte(`"` + q.String() + `"`), nil }

// UnmarshalJSON implements json.Unmarshaler.
func (q *Quantity) UnmarshalJSON(text []byte) error {
	return q.Quantity.UnmarshalJSON(bytes.Trim(text, `"`))
}

// Count returns a whole number as a line's quantity.
func Count(n uint64) Quantity { return Quantity{schemas.Whole(n)} }

// Line is one rounded amount.
type Line struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	Code string `json:"code"`
	// Quantity is all that was used, the included units too. It is 1 for a line that is not usage.
	Quantity Quantity `json:"quantity"`
	// UnitPrice is for each unit past the included ones. Where tiers, fees or
	// packages leave no single price, it is the average, to 12 decimals.
	UnitPrice   string `json:"unit_price"`
	Amount      string `json:"amount"`
	AmountMinor int64  `json:"amount_minor"`

	// Meter is what was counted: a meter, or the dimension of a count of unique values.
	Meter     string    `json:"meter,omitempty"`
	APIs      []string  `json:"apis,omitempty"` // all routes if empty
	Events    []string  `json:"events,omitempty"`
	Where     Where     `json:"where,omitempty"`
	Aggregate Aggregate `json:"aggregate,omitempty"` // empty for a sum
	// By is the dimension that the charge is split by. The line is for one Value of it, or else for all but those in Except.
	By     string   `json:"by,omitempty"`
	Value  *string  `json:"value,omitempty"`
	Except []string `json:"except,omitempty"`

	Model Model `json:"model,omitempty"`
	// Included is how much of the quantity was free.
	Included Quantity `json:"included,omitzero"`
	Tiers    []Tier   `json:"tiers,omitempty"`

	Discount *Reduction `json:"discount,omitempty"`
}

// valueLabel follows the charge's name in the line's, if the line is for only some values of a dimension.
func (l Line) valueLabel() string {
	switch {
	case l.Value != nil:
		return " (" + cmp.Or(*l.Value, "no "+l.By) + ")"
	case len(l.Except) > 0:
		return " (all others)"
	}
	return ""
}

// ChargeName is the line's name without the values that it is for.
func (l Line) ChargeName() string { return strings.TrimSuffix(l.Name, l.valueLabel()) }

// Tier is the part of a line that fell in one tier, or a package charge's packages.
type Tier struct {
	UpTo      uint64   `json:"up_to,string,omitempty"` // prorated, and counted over all of the charge's lines
	Size      uint64   `json:"size,string,omitempty"`  // of a package
	Quantity  Quantity `json:"quantity"`
	UnitPrice string   `json:"unit_price"`
	Flat      string   `json:"flat,omitempty"`
	Amount    string   `json:"amount"` // not rounded
}

// TierIsBounded reports whether Tiers[i] ends at its UpTo, as all but a charge's top tier
// do. UpTo alone does not tell, since a small bound can be prorated down to 0.
func (l Line) TierIsBounded(i int) bool { return l.Tiers[i].UpTo > 0 || i < len(l.Tiers)-1 }

// Share is the days of a month that a price was in force for.
type Share struct {
	Days int `json:"days"`
	Of   int `json:"of"`
}

// Whole returns the share that prorates nothing.
func Whole() Share { return Share{1, 1} }

// Fixed returns a line of one amount.
func Fixed(kind Kind, name string, minor int64, currency string) Line {
	amount := Format(minor, currency)
	return Line{Kind: kind, Name: name, Quantity: Count(1), UnitPrice: amount, Amount: amount, AmountMinor: minor}
}

// Lines prices a share of a month in which the price did not change, given one quantity for each of p's charges.
func Lines(p *Price, share Share, quantities []schemas.Quantity, discounts ...Discount) (lines []Line, totalMinor int64, err error) {
	priced, err := Month([]Part{{Price: p, Days: share.Days, Quantities: quantities, Discounts: discounts}}, share.Of)
	lines = make([]Line, len(priced))
	for i, l := range priced {
		lines[i], totalMinor = l.Line, totalMinor+l.AmountMinor
	}
	return lines, totalMinor, err
}
