// Package price turns quantities into money. It is pure: no clock, no I/O and no floats.
//
// A charge is one line, with its tiers as detail. Each line is rounded once,
// half up, to the currency's minor unit, and a total is the sum of its lines.
// Prices must have passed the validation of package rules.
package price

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Kind says what a line is for.
type Kind string

// The kinds. Only package billing makes corrections.
const (
	Base       Kind = "base"
	Usage      Kind = "usage"
	Minimum    Kind = "minimum"
	Correction Kind = "correction"
)

// Line is one rounded amount.
type Line struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	Code string `json:"code"`
	// Quantity is all that was used, the included units too. It is 1 for a line that is not usage.
	Quantity uint64 `json:"quantity,string"`
	// UnitPrice is for each unit past the included ones. Where tiers, fees or
	// packages leave no single price, it is the average, to 12 decimals.
	UnitPrice   string `json:"unit_price"`
	Amount      string `json:"amount"`
	AmountMinor int64  `json:"amount_minor"`

	Meter string      `json:"meter,omitempty"`
	APIs  []string    `json:"apis,omitempty"` // all routes if empty
	Model rules.Model `json:"model,omitempty"`
	// Included is how much of the quantity was free.
	Included uint64 `json:"included,string,omitempty"`
	Tiers    []Tier `json:"tiers,omitempty"`
}

// Tier is the part of a line that fell in one tier, or a package charge's packages.
type Tier struct {
	UpTo      uint64 `json:"up_to,string,omitempty"` // prorated
	Size      uint64 `json:"size,string,omitempty"`  // of a package
	Quantity  uint64 `json:"quantity,string"`
	UnitPrice string `json:"unit_price"`
	Flat      string `json:"flat,omitempty"`
	Amount    string `json:"amount"` // not rounded
}

// Share is the days of a month that a price was in force for.
type Share struct {
	Days int `json:"days"`
	Of   int `json:"of"`
}

// Whole returns the share that prorates nothing.
func Whole() Share { return Share{1, 1} }

// units prorates a count, to the nearest whole unit.
func (s Share) units(n int64) uint64 {
	high, low := bits.Mul64(uint64(n), uint64(s.Days))
	quotient, remainder := bits.Div64(high, low, uint64(s.Of))
	if 2*remainder >= uint64(s.Of) {
		quotient++
	}
	return quotient
}

// Fixed returns a line of one amount.
func Fixed(kind Kind, name string, minor int64, currency string) Line {
	amount := Format(minor, currency)
	return Line{Kind: kind, Name: name, Quantity: 1, UnitPrice: amount, Amount: amount, AmountMinor: minor}
}

// Lines prices a share of a month, given one quantity for each of p's charges.
// The base, the minimum, included units and tier bounds are prorated. Flat fees
// and packages are not.
func Lines(p *rules.Price, share Share, quantities []uint64) (lines []Line, totalMinor int64, err error) {
	if len(quantities) != len(p.Charges) || share.Days < 1 || share.Days > share.Of {
		return nil, 0, fmt.Errorf("cannot price %d quantities for %d days of %d with %d charges", len(quantities), share.Days, share.Of, len(p.Charges))
	}
	decimals, err := decimalsOf(p.Currency)
	a := &arithmetic{err}
	prorated := func(amount rules.Decimal) int64 {
		return a.minor(a.over(a.times(a.parse(amount), uint64(share.Days)), uint64(share.Of)), decimals)
	}
	lines = []Line{}
	add := func(l Line) {
		lines, totalMinor = append(lines, l), totalMinor+l.AmountMinor
		if totalMinor > MaxMinor {
			a.note(0, errors.New("the total is more than an invoice can hold"))
		}
	}
	if p.Base != "" {
		add(Fixed(Base, "Base fee", prorated(p.Base), p.Currency))
	}
	for i := range p.Charges {
		l, amount := a.charge(&p.Charges[i], share, quantities[i])
		l.AmountMinor = a.minor(amount, decimals)
		l.Amount = Format(l.AmountMinor, p.Currency)
		add(l)
		if a.err != nil {
			return nil, 0, fmt.Errorf("charge %q: %w", l.Name, a.err)
		}
	}
	if short := prorated(p.Minimum) - totalMinor; short > 0 {
		add(Fixed(Minimum, "Top-up to the minimum", short, p.Currency))
	}
	if a.err != nil {
		return nil, 0, a.err
	}
	return lines, totalMinor, nil
}

// charge returns a line that lacks only its amount, and that amount before rounding.
func (a *arithmetic) charge(c *rules.Charge, share Share, quantity uint64) (Line, *apd.Decimal) {
	l := Line{
		Kind: Usage, Name: c.Name, Code: c.Code, Quantity: quantity, Meter: c.Counts(), APIs: c.API,
		Model: cmp.Or(c.Model, rules.ModelUnit), Included: min(quantity, share.units(c.Included)),
	}
	due := quantity - l.Included
	if l.Model == rules.ModelUnit {
		l.UnitPrice = string(c.Unit)
		return l, a.times(a.parse(c.Unit), due)
	}
	l.Tiers = tiers(c, share, due)
	total := new(apd.Decimal)
	for i := range l.Tiers {
		t := &l.Tiers[i]
		amount := a.plus(a.times(a.parse(rules.Decimal(t.UnitPrice)), t.Quantity), a.parse(rules.Decimal(t.Flat)))
		t.Amount, total = plain(amount), a.plus(total, amount)
	}
	switch only := l.Tiers[0]; {
	case len(l.Tiers) == 1 && only.Size == 0 && a.parse(rules.Decimal(only.Flat)).IsZero():
		l.UnitPrice = only.UnitPrice
	case due == 0:
		l.UnitPrice = "0"
	default:
		l.UnitPrice = plain(a.round(a.over(total, due), 12))
	}
	return l, total
}

// tiers spreads a quantity over the tiers that it enters. It always enters the first.
func tiers(c *rules.Charge, share Share, due uint64) (entered []Tier) {
	if c.Model == rules.ModelPackage {
		size := uint64(c.Size)
		return []Tier{{Size: size, Quantity: due/size + min(due%size, 1), UnitPrice: string(c.Amount)}}
	}
	var below uint64
	for _, tier := range c.Tiers {
		t := Tier{UpTo: share.units(tier.UpTo), UnitPrice: string(cmp.Or(tier.Unit, "0")), Flat: string(tier.Flat)}
		bound := t.UpTo
		if tier.UpTo == 0 {
			bound = math.MaxUint64
		}
		if c.Model == rules.ModelVolume {
			t.Quantity, entered = due, nil
		} else {
			t.Quantity = min(due, bound) - below
		}
		entered, below = append(entered, t), bound
		if due <= bound {
			break
		}
	}
	return entered
}
