package billing

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// calendar returns the days of a calendar month, in the zone that a tenant had when the month ended.
func (h *configHistory) calendar(p Period, tenant string) (*calendar, error) {
	t, zone := h.tenants[tenant], "UTC"
	if v := cmp.Or(t.before(p.utc().ToUS).latest(), t.latest()); v != nil && !t.deletedBefore(p.widest().FromUS) {
		zone = v.Timezone
	}
	c, err := h.calendarIn(p, p.days(), zone)
	if err != nil {
		return nil, fmt.Errorf("the time zone of tenant %q: %w", tenant, err)
	}
	return c, nil
}

type calendarKey struct {
	period Period
	days   Days
	zone   string
}

func (h *configHistory) calendarIn(p Period, days Days, zone string) (c *calendar, err error) {
	key := calendarKey{p, days, zone}
	if h.calendars[key] == nil {
		h.calendars[key], err = newCalendar(p, days, zone)
	}
	return h.calendars[key], err
}

// PriceOn returns the price that a plan gives for a date, or nil if it gives none.
func PriceOn(plan *rules.Plan, date civil.Date) *price.Price {
	return priceList.inForce(plan.Price, date)
}

// termsOn returns a tenant's plan and price on a day, as a part with no bounds. It has no plan if the tenant was not served.
func (h *configHistory) termsOn(tenant string, c *calendar, day int) Part {
	on := func(plan string, ifSeen bool) Part {
		p := Part{Plan: plan, IfSeen: ifSeen}
		if versions := h.plans[plan]; versions.latest() != nil {
			p.Price, p.Prepaid = priceList.on(versions, c, day), versions.on(c, day).Prepaid
		}
		return p
	}
	t, today := h.tenants[tenant], c.dates[day]
	unlisted := h.named
	if strings.HasPrefix(tenant, schemas.AnonymousPrefix) {
		unlisted = h.anonymous
	}
	stored := t.before(c.startsUS[day+1])
	if len(t) == 0 || stored.deletedBefore(c.startsUS[day]) {
		return on(*cmp.Or(unlisted.on(c, day), new("")), true)
	}

	latest, then := t.latest(), t.on(c, day)
	starts, ends := cmp.Or(latest.Starts, then.Starts), cmp.Or(latest.Ends, then.Ends)
	instructed := planList.instructed(t, today) != nil || contractList.instructed(t, today) != nil
	switch dated := planList.on(t, c, day); {
	case len(stored) == 0 && !instructed && (starts.IsZero() || !reached(starts, today)) && namesTenants(h.settings.before(c.startsUS[day+1]).latest()):
		return on(*unlisted.on(c, day), true) // a proxy could name it before it was listed
	case !reached(starts, today), !ends.IsZero() && reached(ends, today):
		return Part{}
	case dated == nil:
		return Part{Plan: then.Plan[0].Plan} // served on its first plan, and not charged before that plan's date
	default:
		// A month from before the tenant was listed is owed only if a date says so, or the tenant called.
		owed := t[0].storedUS < c.span().ToUS || !starts.IsZero() || instructed || planList.instructed(t, c.dates[len(c.dates)-1]) != nil
		return on(dated.Plan, !owed).withContract(t, c, day)
	}
}

// parts cuts a tenant's month wherever its plan, its price or its discounts change.
func (h *configHistory) parts(tenant string, c *calendar) []Part {
	return cutIntoParts(c, func(day int) Part { return h.termsOn(tenant, c, day) })
}

// cutIntoParts joins the days that have the same terms.
func cutIntoParts(c *calendar, termsOn func(day int) Part) []Part {
	parts, adjoins := []Part{}, false
	for day := range c.dates {
		p := termsOn(day)
		if p.Plan == "" {
			adjoins = false
			continue
		}
		if n := len(parts) - 1; !adjoins || !parts[n].sameTerms(&p) {
			p.From, p.Share = instant(c.startsUS[day]), price.Share{Of: c.fullDays}
			parts = append(parts, p)
		}
		last := &parts[len(parts)-1]
		last.To, last.Days, adjoins = instant(c.startsUS[day+1]), last.Days+1, true
	}
	return parts
}

// samePrice keeps an edit of a plan's limits from cutting the month.
func samePrice(a, b *price.Price) bool {
	if a == nil || b == nil || a == b {
		return a == b
	}
	x, y := *a, *b
	x.From = y.From
	return reflect.DeepEqual(x, y)
}

// account returns a tenant's terms for the days of c. Its parts are shared, and must not be changed.
func (h *configHistory) account(tenant string, c *calendar) *Account {
	r, key := c.span(), h.termsKey(tenant, c)
	if h.sharedParts[key] == nil {
		h.sharedParts[key] = h.withBillable(h.parts(tenant, c), c)
	}
	a := &Account{V: accountVersion, Tenant: tenant, Period: c.period, Timezone: c.zone, From: instant(r.FromUS), To: instant(r.ToUS), Days: c.own, Parts: h.sharedParts[key]}
	a.Commitment = commitmentIn(h.tenants[tenant], c, a.Parts)
	return a
}

// termsKey is a digest of all that [configHistory.parts] reads of a tenant and a calendar.
type termsKey [sha256.Size]byte

func (h *configHistory) termsKey(tenant string, c *calendar) termsKey {
	text := fmt.Appendf(nil, "%s %s %d %d %t", c.period, c.zone, c.span(), c.fullDays, strings.HasPrefix(tenant, schemas.AnonymousPrefix))
	for _, v := range h.tenants[tenant] {
		// Only the day on which a version was stored matters, and its labels do not.
		daysBegun, _ := slices.BinarySearch(c.startsUS, v.storedUS+1)
		text = fmt.Appendf(text, "\n%d ", daysBegun)
		if v.value != nil {
			terms := *v.value
			terms.Name, terms.ExternalID, terms.OwnCap, terms.Funds, terms.Invoicing = "", "", "", nil, nil
			text = append(text, encode(terms)...)
		}
	}
	return sha256.Sum256(text)
}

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
