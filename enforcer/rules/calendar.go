package rules

import (
	"time"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/schemas"
)

// Calendar says when a tenant's hours, days and months begin. Its months are its billing periods.
type Calendar struct {
	Zone *time.Location
	// cycle is nil for the calendar's own months.
	cycle *billingCycle
}

type billingCycle struct {
	civil.Cycle
	// movesUS is when the last change of the billing day takes effect, or 0.
	movesUS int64
}

// UTC is the calendar of a tenant with no time zone and no billing day.
var UTC = Calendar{Zone: time.UTC}

// unmovedCycles lets the tenants that have always had the same day have equal standings.
var unmovedCycles = func() (cycles [32]billingCycle) {
	for day := range cycles {
		cycles[day].Day = day
	}
	return cycles
}()

// Cycle returns the dates on which the tenant's periods start.
func (t *Tenant) Cycle() civil.Cycle {
	return civil.Cycle{Day: t.Day(), Earlier: t.EarlierBillingDays}
}

// Day returns the tenant's billing day, which is 1 if it has none.
func (t *Tenant) Day() int {
	if t.BillingDay == nil {
		return 1
	}
	return *t.BillingDay
}

func (t *Tenant) calendar() Calendar {
	c := Calendar{Zone: loadZone(t.Timezone)}
	if n := len(t.EarlierBillingDays); n > 0 {
		c.cycle = &billingCycle{t.Cycle(), t.EarlierBillingDays[n-1].Until.Midnight(c.Zone).UnixMicro()}
	} else if t.Day() > 1 {
		c.cycle = &unmovedCycles[t.Day()]
	}
	return c
}

// MovesAfter reports whether a change of the billing day takes effect after a time.
// A month that began by then may have had another end when it began.
func (c Calendar) MovesAfter(timeUS int64) bool { return c.cycle != nil && c.cycle.movesUS > timeUS }

// Bounds returns the hour, day or month that holds t.
func (c Calendar) Bounds(p Per, t time.Time) (from, to time.Time) {
	t = t.In(c.Zone)
	switch p {
	case Always:
		return time.UnixMicro(1), time.UnixMicro(schemas.MaxTimeUS)
	case Hour:
		// Counting back from t keeps apart the two hours that share a name when clocks go back.
		from = t.Add(-time.Duration(t.Minute()*60+t.Second())*time.Second - time.Duration(t.Nanosecond()))
		return from, from.Add(time.Hour)
	case Day:
		today := civil.DateOf(t)
		return today.Midnight(c.Zone), today.Plus(1).Midnight(c.Zone)
	}
	var cycle civil.Cycle
	if c.cycle != nil {
		cycle = c.cycle.Cycle
	}
	first, end := cycle.Period(civil.DateOf(t))
	return first.Midnight(c.Zone), end.Midnight(c.Zone)
}

// Calendar returns the quota's calendar: the tenant's, or [UTC] for a rule whose counter several tenants share.
func (q *Quota) Calendar(tenant Calendar) Calendar {
	if q.by&byTenant == 0 {
		return UTC
	}
	return tenant
}
