package reconcile

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// split sorts the billable requests that an account was invoiced for into
// Unpriced, Included and Billed. Lines count meters and not requests, so a route's
// requests are billed in the share of a line's quantity that was charged for,
// by whichever of the route's lines has the largest.
func (c *Control) split(a *billing.Account, pinned view) {
	requests := make([]uint64, len(a.Billed))
	for _, u := range pinned {
		holds := func(p billing.Part) bool { return p.From.UnixMicro() <= u.FromUS && u.FromUS < p.To.UnixMicro() }
		if !slices.ContainsFunc(a.Parts, func(p billing.Part) bool { return p.Price != nil && holds(p) }) {
			c.Unpriced += u.Requests
			continue
		}
		best, share := -1, 0.0
		for i := range a.Billed {
			l := &a.Billed[i]
			covers := holds(billing.Part{From: l.From, To: l.To}) && (len(l.APIs) == 0 || slices.Contains(l.APIs, u.API)) && u.Of(l.Meter) > 0
			if s := float64(charged(&l.Line)) / float64(max(l.Quantity, 1)); covers && s > share {
				best, share = i, s
			}
		}
		if best < 0 {
			c.Included += u.Requests
		} else {
			requests[best] += u.Requests
		}
	}
	for i, n := range requests {
		if l := &a.Billed[i].Line; n > 0 {
			free := scale(n, l.Quantity-charged(l), l.Quantity)
			c.Included, c.Billed = c.Included+free, c.Billed+n-free
		}
	}
}

// charged is the part of a line's quantity that had a price above 0.
func charged(l *price.Line) uint64 {
	zero := func(decimal string) bool { return strings.Trim(decimal, "0.") == "" }
	if l.Kind != price.Usage || len(l.Tiers) == 0 && zero(l.UnitPrice) {
		return 0
	}
	n := l.Quantity - min(l.Included, l.Quantity)
	for _, t := range l.Tiers {
		if zero(t.Amount) && l.Model == price.ModelPackage {
			return 0
		} else if zero(t.Amount) {
			n -= min(t.Quantity, n)
		}
	}
	return n
}

// scale returns n × part / whole, rounded down. part is at most whole, which is above 0.
func scale(n, part, whole uint64) uint64 {
	high, low := bits.Mul64(n, part)
	quotient, _ := bits.Div64(high, low, whole)
	return quotient
}

// worth is how much less a tenant's usage would cost without a limit's excess.
func worth(a *billing.Account, usage []books.Metered, row *OvershootRow) ([]Amount, error) {
	with, err := a.Price(usage)
	if err != nil {
		return nil, err
	}
	without, err := a.Price(withoutExcess(usage, row))
	if err != nil {
		return nil, err
	}
	minor := map[string]int64{}
	for _, l := range with {
		minor[l.Currency] += l.AmountMinor
	}
	for _, l := range without {
		minor[l.Currency] -= l.AmountMinor
	}
	var amounts []Amount
	for _, currency := range slices.Sorted(maps.Keys(minor)) {
		amounts = append(amounts, Amount{currency, price.Format(minor[currency], currency)})
	}
	return amounts, nil
}

// withoutExcess takes the excess in proportion from the routes that the limit counts, with their other meters.
func withoutExcess(usage []books.Metered, row *OvershootRow) []books.Metered {
	counts := func(u books.Metered) bool { return row.Worst.Key.API == "" || row.Worst.Key.API == u.API }
	var all uint64
	for _, u := range usage {
		if counts(u) {
			all += u.Of(cmp.Or(row.Limit.Meter, schemas.MeterUnits))
		}
	}
	// Rounding a running sum takes exactly the excess, over however many routes.
	running := map[string]uint64{}
	less := func(meter string, n uint64) uint64 {
		excess, before := min(row.Excess, all), running[meter]
		running[meter] += n
		return n - (scale(before+n, excess, all) - scale(before, excess, all))
	}
	without := slices.Clone(usage)
	for i, u := range usage {
		if w := &without[i]; all > 0 && counts(u) {
			w.Requests, w.Units, w.Bytes = less(schemas.MeterRequests, u.Requests), less(schemas.MeterUnits, u.Units), less(schemas.MeterBytes, u.Bytes)
			w.Meters = maps.Clone(u.Meters)
			for name, n := range u.Meters {
				w.Meters[name] = less(name, n)
			}
		}
	}
	return without
}
