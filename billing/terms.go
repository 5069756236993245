package billing

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing/price"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
)

// version is an object from the moment that it was stored. A deletion has no value.
type version[T any] struct {
	storedUS int64
	value    *T
}

// timeline is an object's versions, oldest first.
type timeline[T any] []version[T]

// latest returns the last version that was not a deletion, or nil.
func (t timeline[T]) latest() *T {
	for _, v := range slices.Backward(t) {
		if v.value != nil {
			return v.value
		}
	}
	return nil
}

// before returns the versions that were stored before a moment.
func (t timeline[T]) before(timeUS int64) timeline[T] {
	n, _ := slices.BinarySearchFunc(t, timeUS, func(v version[T], us int64) int { return cmp.Compare(v.storedUS, us) })
	return t[:n]
}

// deletedBefore reports whether the last version is a deletion, made before a moment.
func (t timeline[T]) deletedBefore(timeUS int64) bool {
	return len(t) > 0 && t[len(t)-1].value == nil && t[len(t)-1].storedUS < timeUS
}

// on returns the version that a day ended with. Days of the month in which the
// object was first stored have that of its first day, and earlier months the latest.
func (t timeline[T]) on(c *calendar, day int) *T {
	for _, endUS := range c.startsUS[day+1:] {
		if v := t.before(endUS).latest(); v != nil {
			return v
		}
	}
	return t.latest()
}

// history is every version of the configuration that bears on an invoice.
//
// A date in the latest version is an instruction, and holds even for days that
// had passed when it was stored. An edit with no date holds from the day on
// which it was made, so that June's change cannot reprice May.
type history struct {
	snapshot uint64
	// sinceUS is when anything was first configured. Earlier months are backfill.
	sinceUS  int64
	plans    map[string]timeline[rules.Plan]
	tenants  map[string]timeline[rules.Tenant]
	settings timeline[rules.Settings]
	// anonymous and named are the plans that the settings have given to unlisted tenants.
	anonymous, named timeline[string]

	calendars map[[2]string]*calendar
}

func (l *Ledger) history(ctx context.Context) (*history, error) {
	past, err := l.rules.Past(ctx, rules.KindPlan, rules.KindTenant, rules.KindSettings)
	if err != nil {
		return nil, err
	}
	h := &history{
		sinceUS: math.MaxInt64, plans: map[string]timeline[rules.Plan]{}, tenants: map[string]timeline[rules.Tenant]{},
		calendars: map[[2]string]*calendar{},
	}
	for _, o := range past {
		if h.snapshot = o.Snapshot; !o.BuiltIn() {
			h.sinceUS = min(h.sinceUS, o.Time.UnixMicro())
		}
		switch o.Kind {
		case rules.KindPlan:
			h.plans[o.ID], err = extend(h.plans[o.ID], o)
		case rules.KindTenant:
			h.tenants[o.ID], err = extend(h.tenants[o.ID], o)
		default:
			h.settings, err = extend(h.settings, o)
		}
		if err != nil {
			return nil, fmt.Errorf("reading version %d of %s %.80q: %w", o.Version, o.Kind, o.ID, err)
		}
	}
	for _, v := range h.settings {
		if s := v.value; s != nil && s.Anonymous != nil {
			h.anonymous = append(h.anonymous, version[string]{v.storedUS, &s.Anonymous.Plan})
		}
		if namesTenants(v.value) {
			h.named = append(h.named, version[string]{v.storedUS, &v.value.Identity.DefaultPlan})
		}
	}
	return h, nil
}

func namesTenants(s *rules.Settings) bool {
	return s != nil && s.Identity != nil && s.Identity.DefaultPlan != ""
}

func extend[T any](t timeline[T], o store.Stored) (timeline[T], error) {
	v := version[T]{storedUS: o.Time.UnixMicro()}
	if o.Body != nil {
		if err := json.Unmarshal(o.Body, &v.value); err != nil {
			return nil, err
		}
	}
	switch {
	case len(t) == 1 && t[0].storedUS == 0:
		t = nil // a built-in default, which nobody chose for the months before
	case len(t) > 0:
		v.storedUS = max(v.storedUS, t[len(t)-1].storedUS) // writers' clocks may differ
	}
	return append(t, v), nil
}

// calendar returns a tenant's days, in the zone that it had when the month ended.
func (h *history) calendar(p Period, tenant string) (c *calendar, err error) {
	t, zone := h.tenants[tenant], "UTC"
	if v := cmp.Or(t.before(p.utc().ToUS).latest(), t.latest()); v != nil && !t.deletedBefore(p.widest().FromUS) {
		zone = v.Timezone
	}
	key := [2]string{string(p), zone}
	if c = h.calendars[key]; c == nil {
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
