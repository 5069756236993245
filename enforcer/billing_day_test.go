package enforcer

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

func onDay(month time.Month, day int) time.Time {
	return time.Date(2027, month, day, 0, 0, 0, 0, time.UTC)
}

func TestMonthlyCeilingsResetOnTheBillingDay(t *testing.T) {
	c := configured(t, "plans: {p: {limits: {tenant: {ceiling: 3, per: month}}}}\ntenants: {t: {plan: p, billing_day: 31, KEY}}")
	equal(t, "on 31 January", c.send(5, onDay(1, 31), 0), 3)
	equal(t, "on 1 February", c.send(5, onDay(2, 1), 0), 0)
	equal(t, "just before 28 February", c.send(5, onDay(2, 28).Add(-time.Second), 0), 0)
	equal(t, "on 28 February", c.send(5, onDay(2, 28), 0), 3)
	equal(t, "on 30 March", c.send(5, onDay(3, 30), 0), 0)
	equal(t, "on 31 March", c.send(5, onDay(3, 31), 0), 3)
}

func TestARuleThatTenantsShareStaysOnTheCalendar(t *testing.T) {
	c := configured(t, `
plans: {p: {}}
tenants: {t: {plan: p, billing_day: 15, KEY}}
rules: {all: {scope: {plan: p}, limit: {ceiling: 3, per: month}, mode: ENFORCE}}`)
	equal(t, "on 10 March", c.send(5, onDay(3, 10), 0), 3)
	equal(t, "on 15 March", c.send(5, onDay(3, 15), 0), 0)
	equal(t, "on 1 April", c.send(5, onDay(4, 1), 0), 3)
}

func TestAChangeOfBillingDayMovesTheResetAndKeepsTheCount(t *testing.T) {
	const moved = `{"plan":"p","billing_day":15,"earlier_billing_days":[{"day":1,"until":"2027-03-15"}]}`
	const movedBack = `{"plan":"p","earlier_billing_days":[{"day":1,"until":"2027-04-01"}]}`
	for resets, versions := range map[time.Time][]string{onDay(3, 15): {moved}, onDay(4, 1): {moved, movedBack}} {
		c := configured(t, "plans: {p: {limits: {tenant: {ceiling: 3, per: month}}}}\ntenants: {t: {plan: p, KEY}}")
		equal(t, "before the change", c.send(5, onDay(3, 5), 0), 3)
		for _, body := range versions {
			s, err := c.Snapshot().Apply(c.Snapshot().Number()+1, []rules.Object{{Kind: rules.KindTenant, ID: "t", Body: []byte(body)}})
			equal(t, "error", err, nil)
			c.SetSnapshot(s)
			equal(t, "after a change", c.send(5, onDay(3, 10), 0), 0)
		}
		equal(t, "just before the reset", c.send(5, resets.Add(-time.Second), 0), 0)
		equal(t, "at the reset", c.send(5, resets, 0), 3)
		equal(t, "20 days later", c.send(5, resets.AddDate(0, 0, 20), 0), 0)
	}
}
