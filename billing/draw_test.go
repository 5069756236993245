package billing

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func TestWhatGatewaysReservedIsHonouredForAWeek(t *testing.T) {
	grants := []Grant{
		{ID: "ended", Currency: "USD", Amount: schemas.Whole(10), AddedAt: at("2016-03-01"), ExpiresAt: at("2016-03-15")},
		{ID: "live", Currency: "USD", Amount: schemas.Whole(1), AddedAt: at("2016-03-01")},
	}
	for _, c := range []struct {
		day                 string
		cost, gate, overrun uint64
		events              bool
		want                string
	}{
		{"2016-03-15", 5, 5, 0, false, "[{live 1} {ended 4}] []"},
		{"2016-03-21", 5, 5, 2, false, "[{live 1} {ended 3}] [overrun]"},
		{"2016-03-21", 5, 3, 0, false, "[{live 1} {ended 3}] [price_change]"},
		{"2016-03-15", 5, 0, 0, true, "[{live 1}] [events]"},
		{"2016-03-22", 5, 5, 0, false, "[{live 1}] [unenforced]"},
	} {
		s := &Stretch{FromUS: at(c.day).UnixMicro(), Currency: "USD", Prepaid: true, Cost: schemas.Whole(c.cost), Events: c.events, Gate: map[string]schemas.Quantity{
			schemas.BalanceMeter("USD"): schemas.Whole(c.gate), schemas.OverrunMeter("USD"): schemas.Whole(c.overrun),
		}}
		for range 2 { // as when a close has stored the payments
			draw(grants, []*Stretch{s})
			if got := fmt.Sprint(s.Paid, balanceOf("USD", grants, []*Stretch{s}, s.FromUS, true).Causes); got != c.want {
				t.Errorf("%+v drew %s", c, got)
			}
		}
	}
}

func TestIncludedUnitsThatWereInFlightAtAnExpiryAreHonoured(t *testing.T) {
	grants := []Grant{{ID: "ended", Currency: "USD", Amount: schemas.Whole(10), AddedAt: at("2016-03-01"), ExpiresAt: at("2016-03-15")}}
	for events, want := range map[bool]string{false: "[{ended 2}]", true: "[]"} {
		s := &Stretch{FromUS: at("2016-03-15").UnixMicro(), Currency: "USD", Prepaid: true, Cost: schemas.Whole(2), Included: true, Events: events}
		if draw(grants, []*Stretch{s}); fmt.Sprint(s.Paid) != want {
			t.Errorf("with events %v, it drew %v", events, s.Paid)
		}
	}
}

func TestWhatWasTakenBackDoesNotGrowWithALaterGrant(t *testing.T) {
	debt := &Stretch{FromUS: at("2016-03-01").UnixMicro(), Currency: "USD", Prepaid: true, Cost: schemas.Whole(3)}
	draw([]Grant{
		{ID: "refunded", Currency: "USD", Amount: schemas.Whole(10), AddedAt: at("2016-03-02"), RevokedAt: at("2016-03-03")},
		{ID: "trial", Currency: "USD", Amount: schemas.Whole(10), AddedAt: at("2016-03-04"), ExpiresAt: at("2016-04-01")},
	}, []*Stretch{debt})
	if got := fmt.Sprint(debt.Paid); got != "[{refunded 3}]" {
		t.Errorf("the debt drew %s", got)
	}
}

// The model draws one call at a time, in cents. Each month a tenant has 5 free units. The
// others cost 7 cents on the large model and nothing on the small, and each user costs 11.
const modelPrice = `{currency: USD, charges: [{name: Large, where: {model: large}, included: 5, unit: "0.07"}, {name: Users, aggregate: unique, of: user, unit: "0.11"}]}`

type modelGrant struct {
	id             string
	cents          int64
	added, expires time.Time
}

type modelCall struct {
	at    time.Time
	units int64 // of the large model
	user  string
	// These are set once its month has closed.
	paid     map[string]int64
	invoiced int64
}

type modelTenant struct {
	name    string
	prepaid bool
	zone    *time.Location
	grants  []modelGrant
	calls   []*modelCall
}

func (m *modelTenant) month(c *modelCall) Period { return Period(c.at.In(m.zone).Format("2006-01")) }

// draw returns the balance as wantBalance takes it. Given a period, it also closes all up to that, and returns what the balance has paid of those.
func (m *modelTenant) draw(now time.Time, closing Period) (balance string, paidCents int64) {
	slices.SortFunc(m.calls, func(a, b *modelCall) int { return a.at.Compare(b.at) })
	left, units, users := map[string]int64{}, map[Period]int64{}, map[string]bool{}
	var granted, spent, expired int64
	for _, g := range m.grants {
		left[g.id], granted = g.cents, granted+g.cents
		for _, c := range m.calls {
			left[g.id] -= c.paid[g.id]
		}
	}
	for _, c := range m.calls {
		month := m.month(c)
		cost := 7 * (max(units[month]+c.units-5, 0) - max(units[month]-5, 0))
		if units[month] += c.units; !users[string(month)+c.user] {
			users[string(month)+c.user], cost = true, cost+11
		}
		paid, due := map[string]int64{}, cost-c.invoiced
		for id, cents := range c.paid {
			paid[id], due = cents, due-cents
		}
		isLater := func(g modelGrant) int { return max(g.added.Compare(c.at), 0) * max(g.expires.Compare(g.added), 0) }
		order := slices.Clone(m.grants)
		slices.SortStableFunc(order, func(a, b modelGrant) int { return cmp.Or(isLater(a)-isLater(b), a.expires.Compare(b.expires)) })
		for _, g := range order {
			if cents := min(due, left[g.id]); c.at.Before(g.expires) {
				paid[g.id], left[g.id], due = paid[g.id]+cents, left[g.id]-cents, due-cents
			}
		}
		invoiced := c.invoiced
		if !m.prepaid {
			invoiced += due
		}
		if spent += cost - invoiced; month <= closing {
			c.paid, c.invoiced, paidCents = paid, invoiced, paidCents+cost-invoiced
		}
	}
	for _, g := range m.grants {
		if !g.expires.After(now) {
			expired += left[g.id]
		}
	}
	f := func(cents int64) string { return price.Format(cents, "USD") }
	return fmt.Sprintf("%s - %s - %s - 0.00 = %s", f(granted), f(spent), f(expired), f(granted-spent-expired)), paidCents
}

func TestBalancesAgreeWithAModelThatDrawsEachCall(t *testing.T) {
	r, random := onSQLite(t), rand.New(rand.NewPCG(17, 1))
	r.set("2016-02-20")
	config := "services: {api: {routes: [{api: GET /v1/users, dimensions: {model: {header: M}, user: {header: U}}}]}}\n" +
		"plans:\n  \"true\": {prepaid: true, price: " + modelPrice + "}\n  \"false\": {price: " + modelPrice + "}\ntenants:\n"
	var tenants []*modelTenant
	var names []string
	for i := range 60 {
		zone, err := time.LoadLocation([]string{"UTC", "Asia/Kathmandu", "America/New_York"}[i%3])
		check(t, err)
		m := &modelTenant{name: fmt.Sprintf("t%02d", i), prepaid: i%2 == 0, zone: zone}
		config += fmt.Sprintf("  %s: {plan: \"%t\", timezone: %s}\n", m.name, m.prepaid, zone)
		tenants, names = append(tenants, m), append(names, m.name)
	}
	r.apply(config)

	// Times crowd into one quarter hour a week, so that calls fall on both sides of each cut, and on it.
	someTime := func(firstWeek, weeks int) time.Time {
		return at("2016-03-02T10:00:00Z").AddDate(0, 0, 7*(firstWeek+random.IntN(weeks))).Add(time.Duration(random.IntN(6)) * 97_000_001 * time.Microsecond)
	}
	// live has each tenant make calls and get grants in some of the weeks from 2 March.
	live := func(firstWeek, weeks int, late bool) {
		var records []schemas.Record
		for _, m := range tenants {
			for range random.IntN(8) {
				c, model := &modelCall{at: someTime(firstWeek, weeks), user: fmt.Sprint(random.IntN(3))}, "small"
				if c.at = c.at.Add(time.Duration(len(m.calls)) * time.Microsecond); late {
					c.user = fmt.Sprint("late", len(m.calls))
				}
				units := 1 + random.Int64N(6)
				if random.IntN(4) > 0 {
					c.units, model = units, "large"
				}
				m.calls, records = append(m.calls, c), append(records, call(m.name, c.at.Format(time.RFC3339Nano), uint64(units), metering("model:"+model+" user:"+c.user)))
			}
			for i := 1 + random.IntN(2); i > 0 && !late; i-- {
				g := modelGrant{fmt.Sprint(m.name, "-", len(m.grants)), 1 + random.Int64N(90), someTime(firstWeek, weeks), someTime(firstWeek, 2*weeks)}
				r.nowUS.Store(g.added.UnixMicro())
				r.grant(m.name, g.id, price.Format(g.cents, "USD"), g.expires.Format(time.RFC3339Nano))
				m.grants = append(m.grants, g)
			}
		}
		r.record(records...)
	}
	compare := func(now string) {
		t.Helper()
		r.set(now)
		for _, history := range []bool{false, true} {
			positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: names, History: history})
			check(t, err)
			for i, p := range positions {
				s := p.summary(&p.Balances[0])
				got := fmt.Sprintf("%s - %s - %s - %s = %s", s.Granted, s.Spent, s.Expired, s.Revoked, s.Available)
				if want, _ := tenants[i].draw(at(now), ""); got != want {
					t.Errorf("on %s %s has %s, want %s", now, p.Tenant, got, want)
				}
				for _, period := range []Period{"2016-03", "2016-04"} {
					if roll := p.RollForward(&p.Balances[0], period.utc()); history && tenants[i].zone == time.UTC && roll.Remainder().Sign() != 0 {
						t.Errorf("on %s %s rolls %s forward as %+v", now, p.Tenant, period, roll)
					}
				}
			}
		}
	}
	paidSoFar := map[string]int64{}
	closeAndCompare := func(p Period, now string) {
		t.Helper()
		r.set(now)
		for _, inv := range r.close(p).Invoices {
			for _, l := range inv.Lines {
				if l.Kind == price.Prepaid {
					paidSoFar[inv.Tenant] -= l.AmountMinor
				}
			}
		}
		for _, m := range tenants {
			if _, want := m.draw(at(now), p); paidSoFar[m.name] != want {
				t.Errorf("through %s, %s's invoices have %d cents paid, want %d", p, m.name, paidSoFar[m.name], want)
			}
		}
		compare(now)
	}
	live(0, 4, false)
	compare("2016-03-29")
	closeAndCompare("2016-03", "2016-04-02")
	live(5, 4, false)
	compare("2016-04-29")
	live(0, 4, true)
	compare("2016-04-29")
	closeAndCompare("2016-04", "2016-05-02")
	compare("2016-07-01")
}
