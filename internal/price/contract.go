package price

import (
	"cmp"
	"reflect"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/strictjson"
)

// Contract is what one tenant has agreed, over its plan's price, from a date on.
type Contract struct {
	From      civil.Date                    `json:"from,omitzero"`
	Base      Decimal                       `json:"base,omitempty"`
	Minimum   Decimal                       `json:"minimum,omitempty"`
	Charges   strictjson.List[ChargeChange] `json:"charges,omitempty"`
	Discounts strictjson.List[Discount]     `json:"discounts,omitempty"`
	Commit    *Commitment                   `json:"commit,omitempty"`
}

// ChargeChange has the keys of a [Charge]. Those that are set replace the keys of the plan's charge
// with the same code. If the plan has no such charge, they are a charge of their own.
type ChargeChange struct {
	Code      string                  `json:"code"`
	Name      string                  `json:"name,omitempty"`
	API       strictjson.List[string] `json:"api,omitempty"`
	Event     strictjson.List[string] `json:"event,omitempty"`
	Meter     string                  `json:"meter,omitempty"`
	Where     Where                   `json:"where,omitempty"`
	By        string                  `json:"by,omitempty"`
	Aggregate Aggregate               `json:"aggregate,omitempty"`
	Of        string                  `json:"of,omitempty"`
	Model     Model                   `json:"model,omitempty"`
	Unit      Decimal                 `json:"unit,omitempty"`
	Included  *int64                  `json:"included,omitempty"` // 0 takes the plan's included units away
	Tiers     []TierTerms             `json:"tiers,omitempty"`
	Size      int64                   `json:"size,omitempty"`
	Amount    Decimal                 `json:"amount,omitempty"`
}

// Discount takes a percent, or an amount each period, off the charges with some codes. With no codes it covers all charges and the base.
type Discount struct {
	Name    string                  `json:"name,omitempty"`
	Percent Decimal                 `json:"percent,omitempty"`
	Amount  Decimal                 `json:"amount,omitempty"`
	Codes   strictjson.List[string] `json:"codes,omitempty"`
	From    civil.Date              `json:"from,omitzero"`  // its first day
	Until   civil.Date              `json:"until,omitzero"` // the first day without it
}

// Commitment is the least that a tenant pays over some months.
type Commitment struct {
	Amount Decimal    `json:"amount"`
	From   civil.Date `json:"from,omitzero"`
	Months int64      `json:"months"`
}

// Until returns the first day after the commitment's term.
func (c *Commitment) Until() civil.Date {
	last := time.Date(c.From.Year, c.From.Month+time.Month(c.Months)+1, 0, 0, 0, 0, 0, time.UTC) // of the month that the term ends in
	return civil.Date{Year: last.Year(), Month: last.Month(), Day: min(c.From.Day, last.Day())}
}

// Overlaps reports whether two commitments' terms share a day.
func (c *Commitment) Overlaps(other *Commitment) bool {
	return c.From.Before(other.Until()) && other.From.Before(c.Until())
}

// Over returns a plan's price with the contract's base, minimum and charges. The books and gateways both price by it.
// It returns p itself if either is nil, or the contract has none of those.
//
// Validation makes a contract fit its plan as that is now. If a date takes it back to an
// earlier version of the plan, a change that would not make a whole charge there is left out.
func (c *Contract) Over(p *Price) *Price {
	if c == nil || p == nil || c.Base == "" && c.Minimum == "" && len(c.Charges) == 0 {
		return p
	}
	merged := *p
	merged.Base, merged.Minimum, merged.Charges = cmp.Or(c.Base, p.Base), cmp.Or(c.Minimum, p.Minimum), slices.Clone(p.Charges)
	for _, change := range c.Charges {
		if i := slices.IndexFunc(p.Charges, change.IsFor); i < 0 {
			if added := change.Over(Charge{}); added.Name != "" && added.FitsModel() {
				merged.Charges = append(merged.Charges, added)
			}
		} else if changed := change.Over(p.Charges[i]); changed.FitsModel() {
			merged.Charges[i] = changed
		}
	}
	return &merged
}

// IsFor reports whether the change is to this charge of a plan.
func (ch *ChargeChange) IsFor(c Charge) bool { return c.Code == ch.Code }

// Over returns the charge with the change's keys. The charge loses those of its own that cannot stand beside them.
func (ch *ChargeChange) Over(c Charge) Charge {
	switch ch.Model {
	case ModelUnit:
		c.Tiers, c.Size, c.Amount = nil, 0, ""
	case ModelGraduated, ModelVolume:
		c.Unit, c.Size, c.Amount = "", 0, ""
	case ModelPackage:
		c.Unit, c.Tiers = "", nil
	}
	if ch.Aggregate == Unique {
		c.Meter = ""
	} else if ch.Aggregate != "" {
		c.Of = ""
	}
	if len(ch.API)+len(ch.Event) > 0 {
		c.API, c.Event = ch.API, ch.Event
	}
	if len(ch.Where) > 0 {
		c.Where = ch.Where
	}
	if len(ch.Tiers) > 0 {
		c.Tiers = ch.Tiers
	}
	if ch.Included != nil {
		c.Included = *ch.Included
	}
	c.Code, c.Name, c.Meter, c.By = ch.Code, cmp.Or(ch.Name, c.Name), cmp.Or(ch.Meter, c.Meter), cmp.Or(ch.By, c.By)
	c.Aggregate, c.Of, c.Model = cmp.Or(ch.Aggregate, c.Aggregate), cmp.Or(ch.Of, c.Of), cmp.Or(ch.Model, c.Model)
	c.Unit, c.Size, c.Amount = cmp.Or(ch.Unit, c.Unit), cmp.Or(ch.Size, c.Size), cmp.Or(ch.Amount, c.Amount)
	return c
}

// FitsModel reports whether the charge has the keys that its model prices by, and those of no other model.
func (c *Charge) FitsModel() bool {
	unit, tiered, packaged := c.Unit != "", len(c.Tiers) > 0, c.Size != 0 || c.Amount != ""
	switch c.Model {
	case ModelGraduated, ModelVolume:
		return tiered && !unit && !packaged
	case ModelPackage:
		return c.Size != 0 && c.Amount != "" && !unit && !tiered
	}
	return unit && !tiered && !packaged
}

// DiscountsOn returns the discounts that hold on a day. c may be nil.
func (c *Contract) DiscountsOn(day civil.Date) (discounts []Discount) {
	for i := 0; c != nil && i < len(c.Discounts); i++ {
		if d := c.Discounts[i]; d.HoldsOn(day) {
			discounts = append(discounts, d)
		}
	}
	return discounts
}

// HoldsOn reports whether a day is within the discount's dates.
func (d *Discount) HoldsOn(day civil.Date) bool {
	return !day.Before(d.From) && (d.Until.IsZero() || day.Before(d.Until))
}

// Same reports whether two discounts differ at most in their dates.
func (d *Discount) Same(other Discount) bool {
	return d.Name == other.Name && d.Percent == other.Percent && d.Amount == other.Amount && slices.Equal(d.Codes, other.Codes)
}

// covers reports whether the discount comes off a charge with this code. The base has none.
func (d *Discount) covers(code string) bool {
	return len(d.Codes) == 0 || slices.Contains(d.Codes, code)
}

// SameContract reports whether two contracts differ at most in the dates from which they hold.
func SameContract(a, b *Contract) bool {
	x, y := *a, *b
	x.From = y.From
	return reflect.DeepEqual(x, y)
}
