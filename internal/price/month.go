package price

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/schemas"
)

// Part is a run of days at one price, with one quantity for each of its charges.
type Part struct {
	Price      *Price
	Days       int
	Quantities []schemas.Quantity
	// ByValue has, by a charge's index, the shares of its quantity that get lines of their own.
	ByValue map[int]map[string]schemas.Quantity
	// Discounts hold on all of the part's days, whatever their dates say.
	Discounts []Discount
	// Continues says that the part starts where the one before ends, on the same
	// plan. Whatever is the same in both prices then stays on one line.
	Continues bool
}

// Span is the parts, by their index, that a line is for.
type Span struct {
	First, Last int
	Currency    string
}

// MonthLine is a line, and the parts of the month that it is for.
type MonthLine struct {
	Line
	Span
	position int // among the lines of its price
}

// month gathers the lines of one call of [Month].
type month struct {
	arithmetic
	parts  []Part
	days   int
	lines  []MonthLine
	totals map[string]int64 // by currency
	// usage has, by currency, what the charges come to before they are rounded.
	usage map[string]*apd.Decimal
	// exact is the same for each item that a discount can cover. It is nil in a month with no discount.
	exact amounts
}

// Month prices the parts of a month of so many days, given in order.
//
// The parts are priced together, so that a change touches only what it changes:
// lowering a price or a fee never raises the total. Bases and minimums are prorated
// by days. A charge that several parts have shares one allowance, one count toward
// its tiers and packages, and one set of flat fees. Discounts come next, and the minimum last.
func Month(parts []Part, days int) ([]MonthLine, error) {
	m, err := priceMonth(parts, days)
	if err != nil {
		return nil, err
	}
	return m.lines, nil
}

// UsageCost returns, by currency, what the usage lines of [Month] come to after their discounts, not rounded to minor units.
func UsageCost(parts []Part, days int) (map[string]schemas.Quantity, error) {
	m, err := priceMonth(parts, days)
	if err != nil {
		return nil, err
	}
	costs := make(map[string]schemas.Quantity, len(m.usage))
	for currency, cost := range m.usage {
		costs[currency] = Decimal(plain(m.round(cost, schemas.QuantityPlaces))).Quantity()
	}
	return costs, m.err
}

func priceMonth(parts []Part, days int) (*month, error) {
	for _, p := range parts {
		if len(p.Quantities) != len(p.Price.Charges) || p.Days < 1 || p.Days > days {
			return nil, fmt.Errorf("cannot price %d quantities for %d days of %d with %d charges", len(p.Quantities), p.Days, days, len(p.Price.Charges))
		}
		if _, err := decimalsOf(p.Price.Currency); err != nil {
			return nil, err
		}
	}
	discounts := discountsOf(parts)
	var exact amounts
	if discounts != nil {
		exact = amounts{}
	}
	m, err := priceCharges(parts, days, exact)
	if err != nil {
		return nil, err
	}
	if discounts != nil {
		m.addDiscounts(discounts)
	}
	m.addMinimums()
	return m, m.err
}

// priceCharges makes the lines of the bases and the charges. It fills in exact, unless that is nil.
func priceCharges(parts []Part, days int, exact amounts) (*month, error) {
	m := &month{parts: parts, days: days, totals: map[string]int64{}, usage: map[string]*apd.Decimal{}, exact: exact}
	m.addBases()
	for _, history := range chargeHistories(parts) {
		if m.err != nil {
			break
		}
		if m.addCharge(history); m.err != nil {
			return nil, fmt.Errorf("charge %q: %w", history[0].Name, m.err)
		}
	}
	slices.SortStableFunc(m.lines, func(a, b MonthLine) int {
		return cmp.Or(cmp.Compare(a.First, b.First), cmp.Compare(b.Last, a.Last), cmp.Compare(a.position, b.position))
	})
	return m, m.err
}

func (m *month) add(l MonthLine) {
	m.lines = append(m.lines, l)
	if m.totals[l.Currency] += l.AmountMinor; m.totals[l.Currency] > MaxMinor {
		m.note(0, errors.New("the total is more than an invoice can hold"))
	}
}

// extend takes part i into the span if it follows directly, on the same plan and in the same currency.
func (s *Span) extend(parts []Part, i int) bool {
	if s.Last != i-1 || !parts[i].Continues || s.Currency != parts[i].Price.Currency {
		return false
	}
	s.Last = i
	return true
}

func (m *month) daysIn(s Span) (days uint64) {
	for _, p := range m.parts[s.First : s.Last+1] {
		days += uint64(p.Days)
	}
	return days
}

// runningTotal rounds the lines of one fee or charge so that they sum to its exact
// amount, rounded once. Rounding each line could add a cent for every cut.
type runningTotal struct {
	// divisor is what amounts are still to be divided by. Dividing last keeps thirds of a month exact.
	divisor uint64
	sums    map[string]*apd.Decimal // by currency
	rounded map[string]int64
}

func newRunningTotal(divisor uint64) *runningTotal {
	return &runningTotal{divisor, map[string]*apd.Decimal{}, map[string]int64{}}
}

// add returns the minor units by which an amount raises the rounded total.
func (t *runningTotal) add(a *arithmetic, amount *apd.Decimal, currency string) int64 {
	decimals, _ := decimalsOf(currency)
	before := t.rounded[currency]
	t.sums[currency] = a.plus(cmp.Or(t.sums[currency], new(apd.Decimal)), amount)
	t.rounded[currency] = a.minor(a.over(t.sums[currency], t.divisor), decimals)
	return t.rounded[currency] - before
}

func (m *month) addBases() {
	var spans []Span
	for i, p := range m.parts {
		n := len(spans) - 1
		if p.Price.Base != "" && (n < 0 || m.parts[spans[n].Last].Price.Base != p.Price.Base || !spans[n].extend(m.parts, i)) {
			spans = append(spans, Span{i, i, p.Price.Currency})
		}
	}
	total := newRunningTotal(uint64(m.days))
	for _, s := range spans {
		amount := m.times(m.parse(m.parts[s.First].Price.Base), m.daysIn(s))
		minor := total.add(&m.arithmetic, amount, s.Currency)
		m.addExact(item{s.Currency, Base, ""}, amount, total.divisor)
		m.add(MonthLine{Fixed(Base, "Base fee", minor, s.Currency), s, -1})
	}
}

// addMinimums tops up the month's total in each currency to the sum of its prorated minimums.
func (m *month) addMinimums() {
	var spans []Span
	minimums := newRunningTotal(uint64(m.days))
	for i, p := range m.parts {
		if p.Price.Minimum == "" {
			continue
		}
		minimums.add(&m.arithmetic, m.times(m.parse(p.Price.Minimum), uint64(p.Days)), p.Price.Currency)
		if n := slices.IndexFunc(spans, func(s Span) bool { return s.Currency == p.Price.Currency }); n >= 0 {
			spans[n].Last = i
		} else {
			spans = append(spans, Span{i, i, p.Price.Currency})
		}
	}
	for _, s := range spans {
		if short := minimums.rounded[s.Currency] - m.totals[s.Currency]; short > 0 {
			m.add(MonthLine{Line: Fixed(Minimum, "Top-up to the minimum", short, s.Currency), Span: s})
		}
	}
}
