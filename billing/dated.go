package billing

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// datedList describes a list whose entries each hold from a date: a plan's prices, or a tenant's plans.
type datedList[T, E any] struct {
	of   func(*T) []E
	from func(*E) civil.Date
	// same reports whether two entries differ only in their dates.
	same func(a, b *E) bool
}

var (
	priceList = datedList[rules.Plan, price.Price]{
		of:   func(p *rules.Plan) []price.Price { return p.Price },
		from: func(p *price.Price) civil.Date { return p.From },
		same: samePrice,
	}
	planList = datedList[rules.Tenant, rules.DatedPlan]{
		of:   func(t *rules.Tenant) []rules.DatedPlan { return t.Plan },
		from: func(p *rules.DatedPlan) civil.Date { return p.From },
		same: func(a, b *rules.DatedPlan) bool { return a.Plan == b.Plan },
	}
)

func reached(date, today civil.Date) bool {
	return cmp.Or(cmp.Compare(date.Year, today.Year), cmp.Compare(date.Month, today.Month), cmp.Compare(date.Day, today.Day)) <= 0
}

// inForce returns the last entry whose date has come, or nil.
func (d datedList[T, E]) inForce(entries []E, today civil.Date) *E {
	for i := range slices.Backward(entries) {
		if reached(d.from(&entries[i]), today) {
			return &entries[i]
		}
	}
	return nil
}

// instructed returns the entry that the latest version gives a day by a date, or nil.
func (d datedList[T, E]) instructed(t timeline[T], today civil.Date) *E {
	if e := d.inForce(d.of(t.latest()), today); e != nil && !d.from(e).IsZero() {
		return e
	}
	return nil
}

// on returns the entry that holds on a day, or nil. t must have a version.
//
// A date in the latest version decides. Otherwise the version of that day does, and if
// its entries all lie ahead, what they replaced goes on until then. An entry that
// the latest version has moved to a later date does not hold before that date.
func (d datedList[T, E]) on(t timeline[T], c *calendar, day int) *E {
	today := c.dates[day]
	if e := d.instructed(t, today); e != nil {
		return e
	}
	latest, replaced := d.of(t.latest()), false
	for _, v := range slices.Backward(t.through(c, day)) {
		if v.value == nil && !replaced {
			continue // deleted during the day
		}
		if v.value == nil || len(d.of(v.value)) == 0 {
			return nil
		}
		entries := d.of(v.value)
		for i := range slices.Backward(entries) {
			e := &entries[i]
			undatedThen := !replaced && d.from(e).IsZero()
			if reached(d.from(e), today) && (undatedThen || !d.postponed(e, latest, today)) {
				return e
			}
		}
		replaced = true
	}
	return nil
}

// postponed reports whether a list has an entry like e only after today.
func (d datedList[T, E]) postponed(e *E, list []E, today civil.Date) bool {
	i := slices.IndexFunc(list, func(other E) bool { return d.same(e, &other) })
	return i >= 0 && !reached(d.from(&list[i]), today)
}
