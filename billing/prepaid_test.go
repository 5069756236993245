package billing

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// wantPaid compares an invoice's prepaid lines, each written as its amount and its draws.
func (r *rig) wantPaid(inv Invoice, want ...string) {
	r.t.Helper()
	var got []string
	for _, l := range inv.Lines {
		if l.Kind == price.Prepaid {
			got = append(got, fmt.Sprint(l.Amount, l.Draws))
		}
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("%s's balance paid %q, want %q", inv.Tenant, got, want)
	}
}

func TestGrantsThatExpireFirstAreDrawnFirstEvenByLateUsage(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.set("2016-03-01")
		r.apply(balanceConfig + "retention: {records_after_close: 1d}")
		for _, tenant := range []string{"acme", "globex"} {
			r.grant(tenant, tenant+"-paid", "50.00", "")
			r.grant(tenant, tenant+"-trial", "10.00", "2016-03-15T12:07:30Z")
			r.record(call(tenant, "2016-03-15T12:07:29.999999Z", 4), call(tenant, "2016-03-15T12:07:30Z", 7))
		}
		r.set("2016-03-20")
		if s := r.wantBalance("acme", "60.00 - 11.00 - 6.00 - 0.00 = 43.00"); !s.Prepaid || s.DailySpend != "2.20" || s.RunsOut.Format("2006-01-02") != "2016-04-08" {
			t.Errorf("the pace is %s a day, to run out at %s", s.DailySpend, s.RunsOut)
		}

		r.set("2016-04-02")
		preview, err := r.Preview(r.ctx, "2016-03", "", 0)
		check(t, err)
		var racing sync.WaitGroup
		for range 2 {
			other, _ := r.open(r.dsn, r.db)
			racing.Go(func() {
				if _, err := other.Close(r.ctx, CloseRequest{Period: "2016-03", Actor: "finance", Preview: preview.ID}); err != nil {
					t.Error(err)
				}
			})
		}
		racing.Wait()
		march := r.close("2016-03").Invoices
		r.want(march, "acme 20.00 USD", "globex 20.00 USD")
		r.wantPaid(march[0], "-11.00[{acme-trial 4.00} {acme-paid 7.00}]")
		r.wantBalance("globex", "60.00 - 11.00 - 6.00 - 0.00 = 43.00")
		if e := r.explain("INV-000001.3"); len(e.Line.Draws) != 2 || e.Meter != "" {
			t.Errorf("behind the prepaid line is %+v", e)
		}
		_, err = r.Credit(r.ctx, CreditRequest{ID: "t", Invoice: "INV-000001", Amount: "20.01", Reason: "Outage", Actor: "finance"})
		if err == nil || !strings.Contains(err.Error(), "add a grant") {
			t.Errorf("crediting what the balance paid gave %v", err)
		}

		// Only rollups are left of the quarter hour in which the trial expired.
		r.set("2016-04-10")
		if frozen, err := r.Retire(r.ctx); err != nil || len(frozen) != 1 {
			t.Fatalf("retention froze %v: %v", frozen, err)
		}
		r.record(call("acme", "2016-03-10", 2), call("globex", "2016-03-10", 60))
		r.wantBalance("acme", "60.00 - 13.00 - 4.00 - 0.00 = 43.00")
		r.set("2016-05-02")
		april := r.close("2016-04").Invoices
		r.want(april, "acme 20.00 USD (2.00 for 2016-03) (-2.00 for 2016-03)", "globex 31.00 USD (60.00 for 2016-03) (-49.00 for 2016-03)")
		r.wantPaid(april[0], "-2.00[{acme-trial 2.00}]")
		r.wantBalance("acme", "60.00 - 13.00 - 4.00 - 0.00 = 43.00")

		// What has been invoiced stays so, and what a prepaid tenant owes is the next grant's to pay.
		r.grant("globex", "globex-later", "5.00", "")
		r.wantBalance("globex", "65.00 - 60.00 - 0.00 - 0.00 = 5.00")
		r.record(call("acme", "2016-05-01", 45))
		r.set("2016-06-02")
		r.wantPaid(r.close("2016-05").Invoices[0], "-45.00[{acme-paid 43.00} { 2.00}]")
		if s := r.wantBalance("acme", "60.00 - 58.00 - 4.00 - 0.00 = -2.00"); !slices.Equal(s.Causes, []Cause{CauseImports}) {
			t.Errorf("the causes are %v", s.Causes)
		}
		r.grant("acme", "acme-later", "5.00", "")
		history, err := r.Balances.History(r.ctx, "acme", "")
		const days = "[{2016-03-01 60.00 0.00 0.00 0.00 60.00} {2016-03-10 0.00 2.00 0.00 0.00 58.00} {2016-03-15 0.00 11.00 4.00 0.00 43.00} " +
			"{2016-05-01 0.00 45.00 0.00 0.00 -2.00} {2016-06-02 5.00 0.00 0.00 0.00 3.00}]"
		if check(t, err); fmt.Sprint(history.Days) != days {
			t.Errorf("the history is %v", history.Days)
		}

		// Closed periods are not read again.
		check(t, r.books.Conn.Exec(r.ctx, `DROP VIEW distinct_records`))
		check(t, r.books.Conn.Exec(r.ctx, `TRUNCATE TABLE rollups`))
		r.Balances = &Balances{ledger: r.Ledger}
		r.wantBalance("acme", "65.00 - 58.00 - 4.00 - 0.00 = 3.00")
	})
}

func TestLateUsageDrawsEvenIfItsPeriodClosedBeforeTheTenantWasListed(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(balanceConfig)
	r.set("2016-04-02")
	r.close("2016-03")
	r.apply(balanceConfig + "  new: {plan: prepaid}\n  dated: {plan: prepaid, starts: 2016-03-01}\n  quiet: {plan: prepaid}\n")
	for _, tenant := range []string{"dated", "new"} {
		r.grant(tenant, tenant+"-trial", "10.00", "2016-03-15")
		r.grant(tenant, tenant+"-paid", "50.00", "")
		r.record(call(tenant, "2016-03-10", 4), call(tenant, "2016-03-20", 7))
		r.wantBalance(tenant, "60.00 - 11.00 - 6.00 - 0.00 = 43.00")
	}
	r.set("2016-05-02")
	april := r.close("2016-04").Invoices
	r.want(april, "acme 20.00 USD", "dated 40.00 USD (31.00 for 2016-03) (-11.00 for 2016-03)", "globex 20.00 USD",
		"new 40.00 USD (31.00 for 2016-03) (-11.00 for 2016-03)", "quiet 20.00 USD")
	r.wantPaid(april[3], "-11.00[{new-trial 4.00} {new-paid 7.00}]")
	r.wantBalance("dated", "60.00 - 11.00 - 6.00 - 0.00 = 43.00")
	r.record(call("new", "2016-03-11", 2))
	r.wantBalance("new", "60.00 - 13.00 - 4.00 - 0.00 = 43.00")
}

func TestImportsThatUsedTheIncludedUnitsAreNamedAsTheCauseOfADebt(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(strings.Replace(balanceConfig, `unit: "1.00"`, `unit: "1.00", included: 5`, 1))
	served := call("acme", "2016-03-11", 5)
	served.Meters = map[string]schemas.Quantity{schemas.IncludedMeter("Calls:units"): schemas.Whole(5)}
	r.record(call("acme", "2016-03-10", 5), served)
	r.set("2016-03-12")
	if s := r.wantBalance("acme", "0.00 - 5.00 - 0.00 - 0.00 = -5.00"); !slices.Equal(s.Causes, []Cause{CauseImports}) {
		t.Errorf("the causes are %v", s.Causes)
	}
}

func TestDrawsAreExactAndThePrepaidLineIsRoundedAsTheUsageIs(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(`
services: {api: {routes: [{api: GET /v1/users}]}}
plans:
  tiny: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "0.0000004"}]}}
  halves: {prepaid: true, price: {currency: USD, charges: [{name: Units, unit: "0.005"}, {name: Requests, meter: requests, unit: "0.005"}]}}
  bulk: {price: {currency: USD, minimum: "8.00", charges: [{name: Calls, model: volume, tiers: [{up_to: 10, unit: "1"}, {unit: "0.5"}]}]}}
tenants: {a: {plan: tiny}, b: {plan: halves}, c: {plan: bulk}, d: {plan: bulk}}
`)
	for _, tenant := range []string{"a", "b", "c"} {
		r.grant(tenant, tenant, "9.00", "")
	}
	records := []schemas.Record{call("b", "2016-03-02", 1, metering(""), func(r *schemas.Record) {
		r.Meters[schemas.BalanceMeter("USD")] = price.Decimal("0.02").Quantity()
	}), call("c", "2016-03-02", 10), call("d", "2016-03-02", 9)}
	for day := range 25 {
		records = append(records, call("a", fmt.Sprintf("2016-03-%02d", day+1), 40_000))
	}
	r.record(records...)
	r.set("2016-03-30")
	positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: []string{"b", "nobody"}})
	check(t, err)
	if p, b := positions[0], positions[0].Balance("USD"); b.Gate.String() != "0.02" || b.AvailableTicks() != 899_000_000 ||
		p.Current.Parts[p.Current.Today].Quantities[1].Whole != 1 || p.Current.Cost["USD"].String() != "0.01" || p.Next.Period != "2016-04" {
		t.Errorf("the keeper is told %+v", p)
	}
	r.set("2016-04-02")
	march := r.close("2016-03").Invoices
	r.want(march, "a 0.00 USD", "b 0.00 USD", "c 1.00 USD", "d 9.00 USD")
	r.wantPaid(march[0], "-0.40[{a 0.40}]")
	r.wantPaid(march[1], "-0.02[{b 0.01}]")

	// One late call is less than a cent. Two more make all of c's calls cheaper, so its grant gets some back.
	r.record(call("a", "2016-03-05", 1), call("c", "2016-03-20", 2), call("d", "2016-03-02", 1))
	// A first grant pays for late usage too, and for nothing that has been invoiced.
	r.grant("d", "d", "5.00", "")
	r.wantBalance("d", "5.00 - 1.00 - 0.00 - 0.00 = 4.00")
	r.set("2016-05-02")
	april := r.close("2016-04").Invoices
	r.want(april, "a 0.00 USD", "b 0.00 USD", "c 9.00 USD (-2.00 for 2016-03) (3.00 for 2016-03)", "d 8.00 USD (1.00 for 2016-03) (-1.00 for 2016-03)")
	r.wantBalance("d", "5.00 - 1.00 - 0.00 - 0.00 = 4.00")
	r.wantPaid(april[2], "3.00[{c -3.00}]")
	r.wantBalance("a", "9.00 - 0.4000004 - 0.00 - 0.00 = 8.5999996")
	r.wantBalance("c", "9.00 - 6.00 - 0.00 - 0.00 = 3.00")
}
