package billing

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

const monthlyPlan = `
plans: {m: {price: {currency: USD, base: "310.00", charges: [{name: Calls, unit: "1.00"}]}}}
`

// wantPeriods compares invoices, each written as "tenant period from..to total", with dates in UTC.
func (r *rig) wantPeriods(invoices []Invoice, want ...string) {
	r.t.Helper()
	var got []string
	for _, inv := range invoices {
		got = append(got, fmt.Sprintf("%s %s %s..%s %s", inv.Tenant, inv.Period, inv.From.Format("01-02"), inv.To.Format("01-02"), inv.Total))
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("invoices:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// closeDueOn closes what is due on a date, and returns the invoices that are new.
func (r *rig) closeDueOn(date string) []Invoice {
	r.t.Helper()
	r.set(date)
	before, err := r.Invoices(r.ctx, Query{})
	check(r.t, err)
	result, err := r.CloseDue(r.ctx, CloseRequest{Actor: "finance", OmitInvoices: true})
	if check(r.t, err); !result.Complete || len(result.Skipped) > 0 {
		r.t.Fatalf("on %s the close is %+v", date, result)
	}
	after, err := r.Invoices(r.ctx, Query{})
	check(r.t, err)
	return after[len(before):]
}

func TestPeriodsStartOnTheBillingDay(t *testing.T) {
	r := onSQLite(t)
	r.set("2015-01-20")
	r.apply(monthlyPlan + `tenants:
  last: {plan: m, billing_day: 31, starts: 2015-01-31}
  between: {plan: m, billing_day: 25, starts: 2015-01-20}
  undated: {plan: m, billing_day: 22}
  first: {plan: m, starts: 2015-01-01}`)
	r.record(call("last", "2015-02-27T23:59:59Z", 1), call("last", "2015-02-28", 2), call("undated", "2015-01-21", 4))
	r.wantPeriods(r.closeDueOn("2015-01-25"), "undated 2014-12 12-22..01-22 314.00", "between 2015-01 01-20..01-25 50.00")
	r.set("2015-02-01")
	january := r.close("2015-01")
	r.wantStatuses(january, "*=closed between=already_closed first=closed last=not_ended undated=not_ended")
	if fmt.Sprint(january.SecondPeriods) != "[2015-01-25]" {
		t.Errorf("the second periods are %v", january.SecondPeriods)
	}
	r.wantPeriods(r.closeDueOn("2015-02-28"),
		"last 2015-01 01-31..02-28 311.00", "undated 2015-01 01-22..02-22 310.00", "between 2015-01-25 01-25..02-25 310.00")

	r.record(call("between", "2015-02-10", 7))
	r.wantPeriods(r.closeDueOn("2015-03-31"), "between 2015-02 02-25..03-25 317.00",
		"first 2015-02 02-01..03-01 310.00", "last 2015-02 02-28..03-31 312.00", "undated 2015-02 02-22..03-22 310.00")
	r.wantPeriods(r.closeDueOn("2015-03-31"))
	if _, err := r.Close(r.ctx, CloseRequest{Period: "2015-01-31"}); !errors.Is(err, ErrNotFound) {
		t.Errorf("closing a first period by its date: %v", err)
	}
}

func TestAChangeOfBillingDayGivesOneShortPeriod(t *testing.T) {
	short := []string{"a 2015-03 03-01..03-15 140.00", "a 2015-03-15 03-15..04-15 310.00", "a 2015-04 04-15..05-15 310.00"}
	for changed, want := range map[string][]string{
		"2015-03-10": short,
		"2015-03-20": {"a 2015-03 03-01..04-01 310.00", "a 2015-04 04-01..04-15 144.67", "a 2015-04-15 04-15..05-15 310.00"},
		"2015-05-20": short, // March had ended, and was still open
	} {
		t.Run(changed, func(t *testing.T) {
			r := onSQLite(t)
			r.set("2015-02-01T20:00:00Z")
			r.apply(monthlyPlan + `tenants: {a: {plan: m}}`)
			r.wantPeriods(r.closeDueOn("2015-03-02"), "a 2015-02 02-01..03-01 310.00")
			r.set(changed)
			r.apply(monthlyPlan + `tenants: {a: {plan: m, billing_day: 15}}`)
			r.wantPeriods(r.closeDueOn("2015-05-21"), want...)
			r.wantPeriods(r.closeDueOn("2015-06-15"), "a 2015-05 05-15..06-15 310.00")
		})
	}
}

func TestATenantListedAfterACloseStartsWhereThatEnded(t *testing.T) {
	r := onSQLite(t)
	r.set("2015-02-10")
	r.apply(monthlyPlan)
	r.closeDueOn("2015-03-02")
	r.set("2015-03-10")
	r.apply(monthlyPlan + `tenants: {dated: {plan: m, billing_day: 12, starts: 2015-03-12}, undated: {plan: m, billing_day: 15}}`)
	_, _, err := r.Balances.Add(r.ctx, GrantRequest{Tenant: "dated", ID: "g", Amount: "5.00", Currency: "USD", Actor: "finance"})
	check(t, err)
	positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: []string{"dated"}})
	if check(t, err); positions[0].Err != nil || positions[0].Balance("USD").Left != schemas.Whole(5) {
		t.Fatalf("before it starts, the tenant stands at %+v", positions[0])
	}
	r.record(call("dated", "2015-04-05", 8))
	r.wantPeriods(r.closeDueOn("2015-04-15"),
		"dated 2015-03 03-12..04-12 313.00", "undated 2015-03 03-01..03-15 155.00", "undated 2015-03-15 03-15..04-15 310.00")
}

func TestRetentionWaitsForPeriodsThatBeganTheMonthBefore(t *testing.T) {
	r := onSQLite(t)
	r.set("2015-02-10")
	r.apply(monthlyPlan + "retention: {records_after_close: 1d}\ntenants: {a: {plan: m, billing_day: 20, starts: 2015-02-10}, b: {plan: m}}")
	r.record(call("a", "2015-03-05", 1))
	r.set("2015-05-01")
	for _, p := range []Period{"2015-02", "2015-03", "2015-02-20"} {
		if days, err := r.Retire(r.ctx); err != nil || len(days) > 0 {
			t.Fatalf("before %s closed, retention dropped %v: %v", p, days, err)
		}
		r.close(p)
		r.nowUS.Add(2 * (24 * time.Hour).Microseconds())
	}
	if days, err := r.Retire(r.ctx); err != nil || len(days) != 1 {
		t.Fatalf("retention dropped %v: %v", days, err)
	}
}

func TestRandomChangesOfDayAndZoneBillEveryMomentOnce(t *testing.T) {
	r, random := onSQLite(t), rand.New(rand.NewPCG(18, 1))
	zones, terms := []string{"UTC", "Asia/Tokyo", "America/Los_Angeles"}, make([]string, 12)
	var records []schemas.Record
	for now, step := at("2015-01-10"), 0; step < 9; now, step = now.AddDate(0, 0, 3+random.IntN(30)), step+1 {
		config := monthlyPlan + "tenants:\n"
		for i := range terms {
			if terms[i] == "" || step < 6 && random.IntN(3) == 0 {
				terms[i] = fmt.Sprintf("  t%d: {plan: m, starts: 2015-01-10, billing_day: %d, timezone: %s}\n", i, 1+random.IntN(31), zones[random.IntN(3)])
			}
			config += terms[i]
			records = append(records, call(fmt.Sprint("t", i), now.Add(15*time.Hour).Format(time.RFC3339), 1))
		}
		if r.set(now.Format(time.DateOnly)); random.IntN(3) > 0 {
			r.closeDueOn(now.Format(time.DateOnly))
		}
		r.apply(config)
	}
	r.set("2015-12-01")
	r.record(records...)
	r.closeDueOn("2015-12-01")
	for i := range terms {
		invoices, err := r.Invoices(r.ctx, Query{Tenant: fmt.Sprint("t", i)})
		check(t, err)
		var usageMinor int64
		for j, inv := range invoices {
			if j > 0 && (!inv.From.Equal(invoices[j-1].To) || inv.Period <= invoices[j-1].Period) {
				t.Errorf("%s: %s ends at %s, and %s starts at %s", inv.Tenant, invoices[j-1].Period, invoices[j-1].To, inv.Period, inv.From)
			}
			for _, l := range inv.Lines {
				if l.Name != "Base fee" {
					usageMinor += l.AmountMinor
				}
			}
		}
		if usageMinor != 900 {
			t.Errorf("t%d is billed %d cents for 9 calls", i, usageMinor)
		}
	}
}
