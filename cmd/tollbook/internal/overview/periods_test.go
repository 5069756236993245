package overview

import (
	"fmt"
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

func TestEveryMonthWithAnythingDueIsListedWithWhatHoldsItUp(t *testing.T) {
	r := onSQLite(t)
	r.apply(`
plans: {flat: {price: {currency: USD, base: "100"}}}
tenants:
  old: {plan: flat, starts: 2014-01-01, ends: 2014-02-01}
  east: {plan: flat, starts: 2015-05-01}
  west: {plan: flat, starts: 2015-05-01, timezone: America/New_York, name: West Inc}
  late: {plan: flat, starts: 2015-06-20, billing_day: 20}`)
	// It is June in UTC, and still May in New York.
	from := time.Date(2015, 6, 1, 1, 0, 0, 0, time.UTC)
	must(0, r.books.Streams.Register(t.Context(), schemas.Stream{ID: "lost", Kind: schemas.Import, Node: "gw-9", FromUS: from.UnixMicro(), ToUS: from.Add(time.Hour).UnixMicro()}))
	r.close("2015-05", "")
	r.wantPeriods(
		"2015-07 open 0/3 due 300.00; not_ended for late, West Inc (west), east, old",
		"2015-06 open 0/3 due 300.00; unproven for east, old; not_ended for late",
		"2015-05 partly_closed 1/2 due 100.00; unproven for West Inc (west)",
		"2014-01 open 0/1 due 100.00")
	june := r.period("2015-06", InvoiceQuery{Listing: Listing{Limit: 9, Sort: "state"}})
	r.want("June's invoices", lines(june.Invoices, func(e InvoiceEntry) string { return e.Tenant + " " + string(e.State) }), "late not_ended", "west ready", "east unproven")
	r.want("June's obstacles", lines(june.Obstacles, func(o Obstacle) string { return o.Why + " " + o.When }),
		"Records from gw-9 are missing or in doubt. It can close once they have arrived, or an operator has waived them.",
		"The period has not ended. It can close from 20 July 2015, 00:00 UTC.")
	// A close takes the preview's id, and issues what was ready.
	closed := must(r.ledger.Close(t.Context(), billing.CloseRequest{Period: "2015-06", Preview: june.Preview, Actor: "test"}))
	if !june.CanClose || june.Ready != len(closed.Invoices) || r.period("2015-06", InvoiceQuery{}).CanClose {
		t.Errorf("%d invoices were ready, and %d were issued", june.Ready, len(closed.Invoices))
	}
}

func TestAMonthThatOwesOnlyACorrectionIsListedAndItsRevenueCountsOnce(t *testing.T) {
	r := onSQLite(t)
	r.apply(`
plans: {metered: {price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}}
tenants: {contoso: {plan: metered}}`)
	r.call("contoso", "2015-05-20", 5)
	r.close("2015-05", "")
	r.call("contoso", "2015-05-21", 7)
	r.wantPeriods("2015-07 open 0/1 due 7.00; not_ended for contoso", "2015-06 open 0/1 due 7.00", "2015-05 closed 1/1 due 0.00")
	may := r.period("2015-05", InvoiceQuery{Pending: true})
	r.want("May's pending corrections", fmt.Sprint(may.Pending, may.Invoices[0].Pending), "[{USD 7.00 1}]7.00")
	r.want("June's revenue", r.period("2015-06", InvoiceQuery{}).Money[0].Revenue, "0.00")
	r.want("June's remark", r.period("2015-06", InvoiceQuery{}).CorrectionsText(),
		"What is not invoiced yet includes corrections to earlier periods: 7.00 USD. Each open period shows them, and only the first to close invoices them.")
	r.close("2015-06", "")
	r.want("July's remark", r.period("2015-07", InvoiceQuery{}).CorrectionsText(), "")
	r.want("June's revenue, closed", r.period("2015-06", InvoiceQuery{}).Money[0].Revenue, "7.00")
}

func TestRevenueIsNetOfCreditsAndVoidsAndTiesOutWithTheReconciliation(t *testing.T) {
	t.Parallel()
	r := newRig(t, testengines.ClickHouse(t), testengines.SQLite(t))
	r.apply(`
plans:
  small: {price: {currency: USD, base: "9"}}
  large: {price: {currency: USD, base: "310"}}
  paid: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}
  yen: {price: {currency: JPY, base: "5000"}}
tenants:
  a: {plan: small, starts: 2015-05-01}
  b: {plan: large, starts: 2015-05-01}
  c: {plan: [{plan: large}, {plan: paid, from: 2015-05-11}], starts: 2015-05-01}
  d: {plan: yen, starts: 2015-05-01}
  e: {plan: large, starts: 2015-05-01}
  open: {plan: small, starts: 2015-05-01}`)
	r.call("c", "2015-05-20", 40)
	for _, tenant := range []string{"a", "b", "c", "d", "e"} {
		r.close("2015-05", tenant)
	}
	r.period("2015-05", InvoiceQuery{}) // so that the credits and the void must displace what was read
	must(r.ledger.Credit(t.Context(), billing.CreditRequest{ID: "1", Invoice: "INV-000002", Amount: "10.50", Reason: "An outage", Actor: "test"}))
	must(r.ledger.Credit(t.Context(), billing.CreditRequest{ID: "2", Invoice: "INV-000005", Amount: "1", Reason: "It falls with the void", Actor: "test"}))
	must(r.ledger.Void(t.Context(), billing.VoidRequest{ID: "3", Invoice: "INV-000005", Reason: "A mistake", Actor: "test"}))

	may := r.period("2015-05", InvoiceQuery{})
	r.want("the money", lines(may.Money, func(m Money) string { return fmt.Sprint(m.Currency, " ", m.Revenue, m.Plans, m.Largest) }),
		"JPY 5000[{yen 5000}] [{d  yen 5000}]",
		"USD 457.50[{large 399.50} {paid 40.00} {small 18.00}] [{b  large 299.50} {c  paid 140.00} {a  small 9.00} {open  small 9.00}]")
	report := must(reconcile.RunPeriod(t.Context(), r.books.Warehouse, r.books.Keeper, r.ledger, "2015-05", reconcile.Options{}))
	got, want := may.Money[1], report.Money[1]
	r.want("against the reconciliation", fmt.Sprint([]string{got.Net, got.Credits, got.Prepaid, got.Voided, got.Estimate}), fmt.Sprint([]string{want.Net, want.Credits, want.Prepaid, want.Voided, want.Open}))

	// As text, 9.00 would come before 299.50.
	var sorted []InvoiceEntry
	for offset := 0; offset < 6; offset += 2 {
		sorted = append(sorted, r.period("2015-05", InvoiceQuery{Currency: "USD", Listing: Listing{Sort: "-net", Offset: offset, Limit: 2}}).Invoices...)
	}
	r.want("three pages by net", lines(sorted, func(e InvoiceEntry) string { return e.Tenant + " " + e.Net }), "b 299.50", "c 100.00", "a 9.00", "open 9.00", "e 0.00")
}

func TestWhatWasIssuedShowsWhileTheWarehouseIsDown(t *testing.T) {
	r := onSQLite(t)
	r.apply(`
plans: {flat: {price: {currency: USD, base: "100"}}}
tenants: {a: {plan: flat, starts: 2015-05-01}, b: {plan: flat, starts: 2015-05-01}}`)
	r.call("a", "2015-05-20", 1)
	r.close("2015-05", "a")
	r.books.SQL(`DROP VIEW distinct_records`)
	r.books.SQL(`RENAME TABLE rollups TO gone`)
	may := r.period("2015-05", InvoiceQuery{})
	if !may.Lacks(PartEstimate) || may.Missing[0].Error == "" || may.State != PartlyClosed || may.CanClose || may.Money[0].Net != "100.00" {
		t.Errorf("May is %+v", may)
	}
	if found := must(r.Search(t.Context(), "inv 1")); len(found.Numbered) != 1 {
		t.Errorf("a search found %+v", found)
	}
}
