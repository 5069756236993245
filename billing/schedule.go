package billing

// Which periods a tenant has. The gate's calendar gives their dates, and what has been closed overrules it.

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// fixedPeriod is a period of a tenant whose bounds cannot move, as a closed one's cannot.
type fixedPeriod struct {
	period Period
	books.Range
}

// pastClose is when one of a tenant's periods ends, and when it was closed.
type pastClose struct{ toUS, closedUS int64 }

// findBillingDays notes the tenants that have ever had another billing day than the first.
func (h *configHistory) findBillingDays() {
	h.hasBillingDay = map[string]bool{}
	for name, versions := range h.tenants {
		if slices.ContainsFunc(versions, func(v version[rules.Tenant]) bool { return dayOf(v) != 1 }) {
			h.hasBillingDay[name] = true
		}
	}
}

// dayOf returns a version's billing day. A deleted tenant is billed with the unlisted ones, by the calendar.
func dayOf(v version[rules.Tenant]) int {
	if v.value == nil {
		return 1
	}
	return v.value.Day()
}

// withPastCloses gives a history the closes of the tenants whose billing day has changed.
func (l *Ledger) withPastCloses(ctx context.Context, h *configHistory) (*configHistory, error) {
	var moved []string
	for name := range h.hasBillingDay {
		if t := h.tenants[name]; slices.ContainsFunc(t, func(v version[rules.Tenant]) bool { return v.value != nil && dayOf(v) != dayOf(t[0]) }) {
			moved = append(moved, name)
		}
	}
	h.pastCloses = make(map[string][]pastClose, len(moved))
	for some := range slices.Chunk(moved, tenantsPerRead) {
		var w sqlrows.Where
		sqlrows.In(&w, "tenant", some)
		// Naming the periods lets the primary key find the rows.
		query := `SELECT tenant, to_us, closed_us FROM billing_accounts WHERE period IN (SELECT period FROM billing_pins) AND ` + w.SQL()
		err := sqlrows.Each(ctx, l.db, query, w.Args, func(rows *sql.Rows) error {
			var tenant string
			var c pastClose
			err := rows.Scan(&tenant, &c.toUS, &c.closedUS)
			h.pastCloses[tenant] = append(h.pastCloses[tenant], c)
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
	}
	return h, nil
}

// newForUS is how long after a tenant is listed a change of its billing day is taken for a correction, if nothing has been closed.
const newForUS = int64(31 * 24 * time.Hour / time.Microsecond)

// cycle returns the dates on which a tenant's periods start.
//
// A change of billing day holds as it does at the gate, with two exceptions for those who bill past months. If the period
// after the last closed one had ended, the change holds from that one. If the tenant was new, it has always held.
func (h *configHistory) cycle(tenant string) (civil.Cycle, error) {
	t := h.tenants[tenant]
	cycle := civil.Cycle{Day: dayOf(t[0])}
	for i, v := range t {
		if dayOf(v) == cycle.Day {
			continue
		}
		zone, err := h.location(t[:i+1].latest().Timezone)
		if err != nil {
			return cycle, err
		}
		var closedToUS int64
		for _, c := range h.pastCloses[tenant] {
			if c.closedUS <= v.storedUS {
				closedToUS = max(closedToUS, c.toUS)
			}
		}
		today, firstOpen := civil.DateOf(instant(v.storedUS).In(zone)), boundDate(closedToUS, zone, cycle)
		switch running, _ := cycle.Period(today); {
		case v.value != nil && closedToUS == 0 && v.storedUS-t[0].storedUS < newForUS:
			cycle = civil.Cycle{Day: dayOf(v)}
		case v.value != nil && closedToUS != 0 && (firstOpen.Before(running) || !cycle.Starts(firstOpen)):
			cycle = cycle.Moved(dayOf(v), firstOpen.Plus(-1))
		default:
			cycle = cycle.Moved(dayOf(v), today)
		}
	}
	return startingOn(cycle, t.latest().Starts), nil
}

// startingOn returns the cycle with a period that starts on a tenant's first day, and with calendar months before
// that, which close with everyone else's. It leaves alone a tenant that starts on calendar months.
func startingOn(cycle civil.Cycle, starts civil.Date) civil.Cycle {
	if first, _ := cycle.WholePeriod(starts); starts.IsZero() || first.Day == 1 {
		return cycle
	}
	later := slices.DeleteFunc(slices.Clone(cycle.Earlier), func(e civil.EarlierDay) bool { return !starts.Before(e.Until) })
	return civil.Cycle{Day: cycle.Day, Earlier: slices.Insert(later, 0, civil.EarlierDay{Day: 1, Until: starts})}
}

// boundDate returns the date that starts at a closed period's bound, which may be a midnight of another zone.
func boundDate(boundUS int64, zone *time.Location, cycle civil.Cycle) civil.Date {
	date := civil.DateOf(instant(boundUS).In(zone))
	if date.Midnight(zone).UnixMicro() == boundUS {
		return date
	}
	for _, near := range []civil.Date{date, date.Plus(1)} {
		if near.Day == 1 || cycle.Starts(near) {
			return near
		}
	}
	return civil.DateOf(instant(boundUS).In(zone).Add(12 * time.Hour))
}

// openPeriods returns the days of a tenant's periods that start in a month and are not among the fixed
// ones, in order. fixed must have its closed periods of that month and of those on either side.
func (h *configHistory) openPeriods(month Period, tenant string, fixed []fixedPeriod) ([]*calendar, error) {
	if h.hasBillingDay[tenant] {
		return h.openPeriodsByCycle(month, tenant, fixed)
	}
	c, err := h.calendar(month, tenant)
	if err != nil {
		return nil, err
	}
	// A closed month on either side fixes the bound that it shares with this one, even if the time zone has changed since.
	bounds := c.span()
	for _, f := range fixed {
		switch {
		case f.period == month:
			return nil, nil
		case f.period < month && f.ToUS > c.span().FromUS-2*widestZoneUS:
			bounds.FromUS = f.ToUS
		case f.period > month && f.FromUS < c.span().ToUS+2*widestZoneUS:
			bounds.ToUS = f.FromUS
		}
	}
	return []*calendar{c.within(bounds)}, nil
}

func (h *configHistory) openPeriodsByCycle(month Period, tenant string, fixed []fixedPeriod) (open []*calendar, err error) {
	t, days := h.tenants[tenant], month.days()
	cycle, err := h.cycle(tenant)
	if err != nil {
		return nil, err
	}
	zone, err := h.location(zoneAt(t, days.End))
	if err != nil {
		return nil, err
	}
	type takenDays struct {
		first, end civil.Date
		books.Range
	}
	var taken []takenDays
	name := month
	for _, f := range fixed {
		if taken = append(taken, takenDays{boundDate(f.FromUS, zone, cycle), boundDate(f.ToUS, zone, cycle), f.Range}); f.period == month {
			name = ""
		}
	}
	var end civil.Date
	for day := days.First; day.Before(days.End); day = end {
		if i := slices.IndexFunc(taken, func(f takenDays) bool { return !day.Before(f.first) && day.Before(f.end) }); i >= 0 {
			end = taken[i].end
			continue
		}
		var first civil.Date
		var fromUS, toUS int64 // 0 unless a fixed period shares the bound
		first, end = cycle.Period(day)
		for _, f := range taken {
			if f.end == day {
				first, fromUS = day, f.ToUS
			}
			if day.Before(f.first) && !end.Before(f.first) {
				end, toUS = f.first, f.FromUS
			}
		}
		// The days before a tenant starts are no period, unless a proxy could name it then.
		unborn := end == t.latest().Starts && end.Before(days.End) && (len(h.named) == 0 || t[0].storedUS < day.Midnight(zone).UnixMicro())
		if first != day || unborn {
			continue
		}
		wholeFirst, wholeEnd := cycle.WholePeriod(day)
		c, err := h.calendarIn(cmp.Or(name, Period(day.String())), Days{day, end, wholeFirst.DaysUntil(wholeEnd)}, zoneAt(t, end))
		if err != nil {
			return nil, err
		}
		open, name = append(open, c.within(books.Range{FromUS: cmp.Or(fromUS, c.span().FromUS), ToUS: cmp.Or(toUS, c.span().ToUS)})), ""
	}
	return open, nil
}

// zoneAt returns the zone that a tenant had when a date began, or else its latest.
func zoneAt(t timeline[rules.Tenant], date civil.Date) string {
	return cmp.Or(t.before(date.Midnight(time.UTC).UnixMicro()).latest(), t.latest()).Timezone
}

func (h *configHistory) location(zone string) (location *time.Location, err error) {
	if h.locations[zone] == nil {
		h.locations[zone], err = time.LoadLocation(zone)
	}
	return h.locations[zone], err
}

// closedAround reads what is closed of a month and of those on either side, with their second periods.
func (l *Ledger) closedAround(ctx context.Context, config *configHistory, month Period, tenant string) (closed closedPeriods, err error) {
	names := []Period{month.plus(-1), month, month.plus(1)}
	if len(config.hasBillingDay) > 0 {
		seconds, err := sqlrows.Collect(ctx, l.db, sqlrows.One[Period], `SELECT DISTINCT period FROM billing_pins WHERE length(period) > 7`)
		if err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
		names = append(names, slices.DeleteFunc(seconds, func(p Period) bool { return !slices.Contains(names, p.Month()) })...)
	}
	for _, p := range names {
		m, err := l.closedPeriod(ctx, p, tenant, false)
		if err != nil {
			return nil, err
		}
		closed = append(closed, m)
	}
	return closed, nil
}

// closedPeriods is what has been closed of several periods.
type closedPeriods []*closedPeriod

func (closed closedPeriods) named(p Period) *closedPeriod {
	if i := slices.IndexFunc(closed, func(m *closedPeriod) bool { return m.period == p }); i >= 0 {
		return closed[i]
	}
	return &closedPeriod{period: p}
}

// appendOf appends those that are closed for a tenant.
func (closed closedPeriods) appendOf(fixed []fixedPeriod, tenant string) []fixedPeriod {
	for _, m := range closed {
		if a := m.closed(tenant); a != nil {
			fixed = append(fixed, fixedPeriod{m.period, a.Range()})
		}
	}
	return fixed
}

// Bounds is when one of a tenant's periods begins and ends.
type Bounds struct {
	Period Period    `json:"period"`
	From   time.Time `json:"from"`
	To     time.Time `json:"to"`
}

// Range returns the bounds.
func (b Bounds) Range() books.Range { return between(b.From, b.To) }

// OwnPeriods returns a tenant's periods that start in some months, closed or open, in order.
// It returns none for a tenant that has always been billed by calendar months.
func (l *Ledger) OwnPeriods(ctx context.Context, tenant string, months ...Period) (periods []Bounds, err error) {
	config, err := l.Balances.configNow(ctx)
	if err != nil || !config.hasBillingDay[tenant] {
		return nil, err
	}
	for _, month := range months {
		closed, err := l.closedAround(ctx, config, month, tenant)
		if err != nil {
			return nil, err
		}
		all := closed.appendOf(nil, tenant)
		l.Balances.mu.Lock()
		open, err := config.openPeriods(month, tenant, all)
		l.Balances.mu.Unlock()
		if err != nil {
			return nil, err
		}
		for _, c := range open {
			all = append(all, fixedPeriod{c.period, c.span()})
		}
		for _, p := range all {
			if p.period.Month() == month {
				periods = append(periods, Bounds{p.period, instant(p.FromUS), instant(p.ToUS)})
			}
		}
	}
	slices.SortFunc(periods, func(a, b Bounds) int { return a.From.Compare(b.From) })
	return periods, nil
}

// PeriodsAt returns a tenant's period that holds a time, and the one before, as [Ledger.OwnPeriods] does.
// Before the tenant starts, the current one is its first.
func (l *Ledger) PeriodsAt(ctx context.Context, tenant string, now time.Time) (current, previous *Bounds, err error) {
	month := periodAt(now.UnixMicro() + widestZoneUS)
	periods, err := l.OwnPeriods(ctx, tenant, month.plus(-3), month.plus(-2), month.plus(-1), month)
	if i := slices.IndexFunc(periods, func(b Bounds) bool { return b.To.After(now) }); i > 0 {
		return &periods[i], &periods[i-1], nil
	}
	return nil, nil, err
}
