package billing

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing/price"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// calendar returns a tenant's days, in the zone that it had when the month ended.
func (h *history) calendar(p Period, tenant string) (c *calendar, err error) {
	t, zone := h.tenants[tenant], "UTC"
	if v := cmp.Or(t.before(p.utc().ToUS).latest(), t.latest()); v != nil && !t.deletedBefore(p.widest().FromUS) {
		zone = v.Timezone
	}
	key := [2]string{string(p), zone}
	c = h.calendars[key]
	if c == nil {
		if c, err = newCalendar(p, zone); err != nil {
			return nil, fmt.Errorf("the time zone of tenant %q: %w", tenant, err)
		}
		h.calendars[key] = c
	}
	return c, nil
}

func reached(date, today rules.Date) bool {
	return cmp.Or(cmp.Compare(date.Year, today.Year), cmp.Compare(date.Month, today.Month), cmp.Compare(date.Day, today.Day)) <= 0
}

// inForce returns the last entry whose date has come, or nil.
func inForce[T any](entries []T, from func(*T) rules.Date, today rules.Date) *T {
	for i := range slices.Backward(entries) {
		if reached(from(&entries[i]), today) {
			return &entries[i]
		}
	}
	return nil
}

// PriceOn returns the price that a plan gives for a date, or nil if it gives none.
func PriceOn(plan *rules.Plan, date rules.Date) *rules.Price {
	return inForce(plan.Price, func(p *rules.Price) rules.Date { return p.From }, date)
}

func (h *history) priceOn(plan string, c *calendar, day int) *rules.Price {
	t := h.plans[plan]
	if t.latest() == nil {
		return nil
	}
	if p := PriceOn(t.latest(), c.dates[day]); p != nil && !p.From.IsZero() {
		return p
	}
	return PriceOn(t.on(c, day), c.dates[day])
}

// planOn returns a tenant's plan on a day, or "" if it was not served.
func (h *history) planOn(tenant string, c *calendar, day int) (plan string, ifSeen bool) {
	t, today := h.tenants[tenant], c.dates[day]
	unlisted := h.named
	if strings.HasPrefix(tenant, rules.AnonymousPrefix) {
		unlisted = h.anonymous
	}
	stored := t.before(c.startsUS[day+1])
	if len(t) == 0 || stored.deletedBefore(c.startsUS[day]) {
		return *cmp.Or(unlisted.on(c, day), new("")), true
	}

	latest, then := t.latest(), t.on(c, day)
	starts, ends := cmp.Or(latest.Starts, then.Starts), cmp.Or(latest.Ends, then.Ends)
	from := func(p *rules.DatedPlan) rules.Date { return p.From }
	dated := inForce(latest.Plan, from, today)
	switch instructed := dated != nil && !dated.From.IsZero(); {
	case len(stored) == 0 && !instructed && (starts.IsZero() || !reached(starts, today)) && namesTenants(h.settings.before(c.startsUS[day+1]).latest()):
		return *unlisted.on(c, day), true // a proxy could name it before it was listed
	case !reached(starts, today), !ends.IsZero() && reached(ends, today):
		return "", false
	case instructed:
		return dated.Plan, false
	}
	endUS := c.span().ToUS
	owes := t[0].storedUS < endUS || !starts.IsZero() || endUS <= h.sinceUS && !t.deletedBefore(math.MaxInt64)
	return cmp.Or(inForce(then.Plan, from, today), &then.Plan[0]).Plan, !owes
}

// parts cuts a tenant's month wherever its plan or that plan's price changes.
func (h *history) parts(tenant string, c *calendar) []Part {
	parts, adjoins := []Part{}, false
	for day := range c.dates {
		plan, ifSeen := h.planOn(tenant, c, day)
		if plan == "" {
			adjoins = false
			continue
		}
		p := h.priceOn(plan, c, day)
		if n := len(parts) - 1; !adjoins || parts[n].Plan != plan || parts[n].IfSeen != ifSeen || !samePrice(parts[n].Price, p) {
			parts = append(parts, Part{Plan: plan, From: instant(c.startsUS[day]), Share: price.Share{Of: len(c.dates)}, Price: p, IfSeen: ifSeen})
		}
		last := &parts[len(parts)-1]
		last.To, last.Days, adjoins = instant(c.startsUS[day+1]), last.Days+1, true
	}
	return parts
}

// samePrice keeps an edit of a plan's limits from cutting the month.
func samePrice(a, b *rules.Price) bool {
	if a == nil || b == nil || a == b {
		return a == b
	}
	x, y := *a, *b
	x.From = y.From
	return reflect.DeepEqual(x, y)
}

// account returns a tenant's terms for the days of c.
func (h *history) account(tenant string, c *calendar) *Account {
	r := c.span()
	return &Account{V: formatVersion, Tenant: tenant, Period: c.period, Timezone: c.zone, From: instant(r.FromUS), To: instant(r.ToUS), Parts: h.parts(tenant, c)}
}
