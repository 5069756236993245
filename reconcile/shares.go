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

// split sorts the billable requests and events that an account was invoiced for into
// Unpriced, Voided, Included and Billed. Lines count meters and not records, so a route's
// requests are billed in the share of a line's quantity that was charged for,
// by whichever of the route's lines has the largest. So are a type's events.
func (c *Control) split(a *billing.Account, pinned view) {
	records := make([]uint64, len(a.Billed))
	for _, u := range pinned {
		n := u.Requests + u.Events
		holds := func(p billing.Part) bool { return p.From.UnixMicro() <= u.FromUS && u.FromUS < p.To.UnixMicro() }
		if !slices.ContainsFunc(a.Parts, func(p billing.Part) bool { return p.Price != nil && holds(p) }) {
			c.Unpriced += n
			continue
		}
		if slices.ContainsFunc(a.Parts, func(p billing.Part) bool { return p.Price != nil && holds(p) && a.IsVoid(p.Price.Currency) }) {
			c.Voided += n
			continue
		}
		best, share := -1, 0.0
		for i := range a.Billed {
			l := &a.Billed[i]
			charge := price.Charge{API: l.APIs, Event: l.Events, Meter: l.Meter}
			covers := holds(billing.Part{From: l.From, To: l.To}) && charge.Covers(u.API, u.Event) && (l.Aggregate == price.Unique || !u.Of(l.Meter).IsZero())
			if s := float64(charged(&l.Line)) / float64(max(l.Quantity.Ceil(), 1)); covers && s > share {
				best, share = i, s
			}
		}
		if best < 0 {
			c.Included += n
		} else {
			records[best] += n
		}
	}
	for i, n := range records {
		if l := &a.Billed[i].Line; n > 0 {
			free := scale(n, l.Quantity.Ceil()-charged(l), l.Quantity.Ceil())
			c.Included, c.Billed = c.Included+free, c.Billed+n-free
		}
	}
}

// charged is the part of a line's quantity that had a price above 0, rounded up.
func charged(l *price.Line) uint64 {
	zero := func(decimal string) bool { return strings.Trim(decimal, "0.") == "" }
	if l.Kind != price.Usage || len(l.Tiers) == 0 && zero(l.UnitPrice) {
		return 0
	}
	n := l.Quantity.Minus(l.Included.Quantity)
	for _, t := range l.Tiers {
		if zero(t.Amount) && l.Model == price.ModelPackage {
			return 0
		} else if zero(t.Amount) {
			n = n.Minus(t.Quantity.Quantity)
		}
	}
	return n.Ceil()
}

// scale returns n × part / whole, rounded down. part is at most whole, which is above 0.
func scale(n, part, whole uint64) uint64 {
	high, low := bits.Mul64(n, part)
	quotient, _ := bits.Div64(high, low, whole)
	return quotient
}

// worth is how much less a tenant's usage would cost without a limit's excess.
func worth(a *billing.Account, usage billing.Usage, row *OvershootRow) ([]Amount, error) {
	with, err := a.Price(usage)
	if err != nil {
		return nil, err
	}
	without, err := a.Price(withoutExcess(a, usage, row))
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
func withoutExcess(a *billing.Account, usage billing.Usage, row *OvershootRow) billing.Usage {
	api := row.Worst.Key.API
	counts := func(u *books.Metered) bool { return u.Event == "" && (api == "" || api == u.API) }
	var all uint64
	for i := range usage.Sums {
		if u := &usage.Sums[i]; counts(u) {
			all += u.Of(cmp.Or(row.Limit.Meter, schemas.MeterUnits)).Ceil()
		}
	}
	if all == 0 {
		return usage
	}
	// Rounding a running sum takes exactly the excess, over however many routes.
	excess, running := min(row.Excess, all), map[string]uint64{}
	taken := func(meter string, n uint64) uint64 {
		before := running[meter]
		running[meter] += n
		return scale(before+n, excess, all) - scale(before, excess, all)
	}
	without := billing.Usage{Sums: slices.Clone(usage.Sums), Details: usage.Details.Scaled(a, api, func(n schemas.Quantity) schemas.Quantity {
		return n.Minus(schemas.Whole(scale(n.Whole, excess, all)))
	})}
	for i := range without.Sums {
		if w := &without.Sums[i]; counts(w) {
			w.Requests -= taken(schemas.MeterRequests, w.Requests)
			w.Units -= taken(schemas.MeterUnits, w.Units)
			w.Bytes -= taken(schemas.MeterBytes, w.Bytes)
			w.Meters = maps.Clone(w.Meters)
			for name, n := range w.Meters {
				w.Meters[name] = n.Minus(schemas.Whole(taken(name, n.Whole)))
			}
		}
	}
	return without
}
