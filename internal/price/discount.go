package price

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/schemas"
)

// A percent discount is a lower price on the days that it covers. What it is worth is found by pricing the month
// again at that price, so it is prorated as any change of price is, and a gateway can charge the same price.
// An amount is prorated by days, and comes off what the percents leave.

// Reduction is how a discount line came about.
type Reduction struct {
	// Percent or Amount is as the contract has it, and so is Codes.
	Percent Decimal  `json:"percent,omitempty"`
	Amount  Decimal  `json:"amount,omitempty"`
	Codes   []string `json:"codes,omitempty"`
	// Of is what the lines that it covers came to, after the discounts before it.
	Of string `json:"of"`
	// Share is the days of the period on which it held.
	Share Share `json:"share"`
	// UsageMinor is the part of the line's amount that came off usage, and not off the base.
	UsageMinor int64 `json:"usage_minor"`
}

// item is what a discount can come off, in one currency: the base, or the charges that have one code or none.
type item struct {
	currency string
	kind     Kind
	code     string
}

// amounts has an amount for each item.
type amounts map[item]*apd.Decimal

// in returns the items of a currency that a discount covers, with the base first.
func (all amounts) in(currency string, d *Discount) []item {
	items := slices.DeleteFunc(slices.Collect(maps.Keys(all)), func(it item) bool { return it.currency != currency || !d.covers(it.code) })
	slices.SortFunc(items, func(a, b item) int { return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.code, b.code)) })
	return items
}

// addExact notes what a fee or charge comes to before it is rounded, if the month has discounts.
func (m *month) addExact(it item, amount *apd.Decimal, divisor uint64) {
	if m.exact != nil {
		m.exact[it] = m.plus(cmp.Or(m.exact[it], new(apd.Decimal)), m.over(amount, divisor))
	}
}

// Less returns the price with the percents among some discounts taken off its amounts, or p itself if there is none.
func (p *Price) Less(discounts []Discount) *Price {
	if !slices.ContainsFunc(discounts, func(d Discount) bool { return d.Percent != "" }) {
		return p
	}
	var a arithmetic
	less := func(amount Decimal, code string) Decimal {
		x, lowered := a.parse(amount), false
		for _, d := range discounts {
			if d.Percent != "" && d.covers(code) && !x.IsZero() {
				x, lowered = a.over(a.apply(exact.Mul, x, a.apply(exact.Sub, whole(100), a.parse(d.Percent))), 100), true
			}
		}
		if !lowered {
			return amount
		}
		return Decimal(plain(a.round(x, schemas.QuantityPlaces)))
	}
	net := *p
	net.Base, net.Charges = less(p.Base, ""), slices.Clone(p.Charges)
	for i := range net.Charges {
		c := &net.Charges[i]
		c.Unit, c.Amount, c.Tiers = less(c.Unit, c.Code), less(c.Amount, c.Code), slices.Clone(c.Tiers)
		for j := range c.Tiers {
			c.Tiers[j].Unit, c.Tiers[j].Flat = less(c.Tiers[j].Unit, c.Code), less(c.Tiers[j].Flat, c.Code)
		}
	}
	return &net
}

// AtGate returns the parts as gateways price them: with the percents taken off, and no amounts. More usage
// never adds more to [UsageCost] than it does at these prices, so a [Margin] of them is safe.
func AtGate(parts []Part) []Part {
	return withPercents(parts, func(Discount) bool { return true })
}

// withPercents returns the parts with some of their percents taken off their prices, and no discounts left.
func withPercents(parts []Part, taken func(Discount) bool) []Part {
	parts = slices.Clone(parts)
	for i := range parts {
		p := &parts[i]
		p.Price, p.Discounts = p.Price.Less(slices.DeleteFunc(slices.Clone(p.Discounts), func(d Discount) bool { return !taken(d) })), nil
	}
	return parts
}

// discountsOf lists a month's discounts in the order in which they are taken: percents, amounts off some codes,
// and amounts off everything. One that is for some codes goes first so that a wider one does not use those up.
func discountsOf(parts []Part) (discounts []Discount) {
	for _, p := range parts {
		for _, d := range p.Discounts {
			if !slices.ContainsFunc(discounts, d.Same) {
				discounts = append(discounts, d)
			}
		}
	}
	rank := func(d Discount) int {
		if d.Percent != "" {
			return 0
		}
		return 2 - min(len(d.Codes), 1)
	}
	slices.SortStableFunc(discounts, func(a, b Discount) int { return rank(a) - rank(b) })
	return discounts
}

// addDiscounts adds a line for each discount and currency, and takes the discounts off the month's exact usage.
func (m *month) addDiscounts(discounts []Discount) {
	// The lines come off the amounts that the invoice shows, so that a reader can check them, and 100% leaves exactly 0.
	shown := amounts{}
	for _, l := range m.lines {
		it := item{l.Currency, l.Kind, l.Code}
		shown[it] = m.plus(cmp.Or(shown[it], new(apd.Decimal)), m.parse(Decimal(l.Amount)))
	}
	all, usage := newRunningTotal(1), newRunningTotal(1)
	for i := range discounts {
		d, before := &discounts[i], m.exact
		if d.Percent != "" {
			lowered, err := priceCharges(withPercents(m.parts, func(other Discount) bool { return slices.ContainsFunc(discounts[:i+1], other.Same) }), m.days, amounts{})
			if m.note(0, err); err != nil {
				return
			}
			m.exact = lowered.exact
		}
		for _, s := range m.spansOf(d) {
			items, r := shown.in(s.Currency, d), &Reduction{Percent: d.Percent, Amount: d.Amount, Codes: d.Codes, Share: Share{s.days, m.days}}
			decimals, _ := decimalsOf(s.Currency)
			r.Of = Format(m.minor(m.sum(shown, items), decimals), s.Currency)
			var off amounts
			if d.Percent != "" {
				off = m.takeShares(shown, items, before)
			} else {
				amount := m.round(m.over(m.times(m.parse(d.Amount), uint64(s.days)), uint64(m.days)), decimals)
				off = m.takeAmount(shown, items, amount)
				m.takeAmount(m.exact, items, amount)
			}
			minor := all.add(&m.arithmetic, m.sum(off, items), s.Currency)
			r.UsageMinor = -usage.add(&m.arithmetic, m.sum(off, slices.DeleteFunc(items, func(it item) bool { return it.kind != Usage })), s.Currency)
			l := Fixed(Discounted, cmp.Or(d.Name, "Discount"), -minor, s.Currency)
			l.Discount = r
			m.add(MonthLine{Line: l, Span: s.Span})
		}
	}
	for currency := range m.usage {
		m.usage[currency] = m.sum(m.exact, slices.DeleteFunc(m.exact.in(currency, &Discount{}), func(it item) bool { return it.kind != Usage }))
	}
}

// discountSpan is from the first to the last part that has a discount in one currency.
type discountSpan struct {
	Span
	days int // of the parts that have it
}

func (m *month) spansOf(d *Discount) (spans []discountSpan) {
	for i, p := range m.parts {
		if !slices.ContainsFunc(p.Discounts, d.Same) {
			continue
		}
		if n := slices.IndexFunc(spans, func(s discountSpan) bool { return s.Currency == p.Price.Currency }); n >= 0 {
			spans[n].Last, spans[n].days = i, spans[n].days+p.Days
		} else {
			spans = append(spans, discountSpan{Span{i, i, p.Price.Currency}, p.Days})
		}
	}
	return spans
}

func (m *month) sum(all amounts, items []item) *apd.Decimal {
	total := new(apd.Decimal)
	for _, it := range items {
		total = m.plus(total, cmp.Or(all[it], new(apd.Decimal)))
	}
	return total
}

// shareDecimals hides the error of dividing by a month's days, which could tip half a cent either way.
const shareDecimals = 30

// takeShares lowers each item by the share that its exact amount has fallen since before, and returns what came off.
func (m *month) takeShares(left amounts, items []item, before amounts) amounts {
	off := amounts{}
	for _, it := range items {
		if was, is := before[it], m.exact[it]; is.Cmp(was) < 0 {
			share := m.round(m.apply(exact.Quo, m.apply(exact.Sub, was, is), was), shareDecimals)
			off[it] = m.apply(exact.Mul, left[it], share)
			left[it] = m.apply(exact.Sub, left[it], off[it])
		}
	}
	return off
}

// takeAmount takes as much of an amount off the items, in their order, as they have. It returns what came off.
func (m *month) takeAmount(left amounts, items []item, amount *apd.Decimal) amounts {
	off := amounts{}
	for _, it := range items {
		if off[it] = amount; left[it].Cmp(amount) < 0 {
			off[it] = left[it]
		}
		left[it], amount = m.apply(exact.Sub, left[it], off[it]), m.apply(exact.Sub, amount, off[it])
	}
	return off
}

// String says how the discount was worked out, such as "10% of 150.00".
func (r *Reduction) String() string {
	text := fmt.Sprintf("%s a period, off %s", r.Amount, r.Of)
	if r.Percent != "" {
		text = fmt.Sprintf("%s%% of %s", r.Percent, r.Of)
	}
	if len(r.Codes) > 0 {
		text += " (" + strings.Join(r.Codes, ", ") + ")"
	}
	if r.Share.Days < r.Share.Of {
		text += fmt.Sprintf(", for %d of %d days", r.Share.Days, r.Share.Of)
	}
	return text
}
