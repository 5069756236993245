package reconcile_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/reconcile/report"
	"github.com/tollbook/tollbook/schemas"
)

func TestBalancesRollForwardAndWhatTheyPaidTiesOut(t *testing.T) {
	b := newBooks(newRig(t), `
plans:
  prepaid: {prepaid: true, price: {currency: USD, base: "10.00", charges: [{name: Calls, unit: "1.001"}]}}
  invoiced: {price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}
tenants: {acme: {plan: prepaid, starts: 2015-05-01}, globex: {plan: invoiced, starts: 2015-05-01}}
services: {api: {routes: [{api: GET /users}]}}
`)
	for _, g := range [][4]string{{"acme", "a", "2", "2015-06-10"}, {"globex", "trial", "10", "2015-05-15"}, {"globex", "paid", "50", ""}} {
		_, _, err := b.ledger.Balances.Add(t.Context(), billing.GrantRequest{Tenant: g[0], ID: g[1], Amount: g[2], Expires: g[3], Currency: "USD", Actor: "finance"})
		check(t, err)
	}
	plain := func(r *schemas.Record) { r.Meters = nil }
	overrun := func(r *schemas.Record) {
		r.Meters = map[string]schemas.Quantity{schemas.BalanceMeter("USD"): {Whole: 2}, schemas.OverrunMeter("USD"): {Whole: 1}}
	}
	b.record(calls(3, "acme", "05-10 12:00", overrun), calls(4, "globex", "05-10 12:00", plain), calls(7, "globex", "05-20 12:00", plain))
	b.close(may, "")
	r := b.reconcile(may, "")
	equal(t, "closed", verdict(r)+" "+money(r), "review: overdrawn USD invoiced=24.00 recomputed=24.00 net=10.00")
	m := r.Money[0]
	equal(t, "what balances paid", []string{m.Prepaid, m.Drawn, m.Rounding, m.Paid}, []string{"14.00", "14.003", "-0.003", "14.00"})
	equal(t, "the balances", r.Balances.Rows, []reconcile.BalanceRow{
		{Tenant: "acme", Causes: []billing.Cause{billing.CauseOverrun}, RollForward: reconcile.RollForward{
			Currency: "USD", Opening: "0.00", Granted: "2.00", Spent: "3.003", Expired: "0.00", Revoked: "0.00", Closing: "-1.003", Remainder: "0.00", Gate: "6.00", GateDifference: "2.997",
		}},
		{Tenant: "globex", RollForward: reconcile.RollForward{
			Currency: "USD", Opening: "0.00", Granted: "60.00", Spent: "11.00", Expired: "6.00", Revoked: "0.00", Closing: "43.00", Remainder: "0.00", Gate: "0.00", GateDifference: "-11.00",
		}},
	})
	var page, workbook bytes.Buffer
	check(t, report.New(&r).WriteHTML(&page))
	check(t, report.New(&r).WriteXLSX(&workbook))
	for _, want := range []string{"2 balances rolled forward; no remainder", ">41.997<", "usage beyond what was reserved", "Paid from balances on these invoices"} {
		equal(t, "the page has "+want, strings.Contains(page.String(), want), true)
	}

	b.record(calls(2, "globex", "05-11 12:00", plain))
	equal(t, "expired after late usage", b.reconcile(may, "globex").Balances.Totals[0].Expired, "4.00")
	b.close(june, "")
	r = b.reconcile(may, "globex")
	equal(t, "corrected", verdict(r)+" "+money(r)+" "+r.Money[0].Paid, "clean: USD invoiced=11.00 corrections=2.00 recomputed=13.00 13.00")
	r = b.reconcile(june, "globex")
	equal(t, "the next month", money(r)+" "+r.Money[0].Prepaid+" "+r.Balances.Totals[0].Opening, "USD carried=2.00 2.00 43.00")

	b.sql(`DELETE FROM billing_grants WHERE id = 'paid'`)
	equal(t, "with a grant gone", verdict(b.reconcile(may, "globex")), "failed: unbalanced")
	b.sql(`DELETE FROM billing_drawings WHERE tenant = 'acme'`)
	equal(t, "with a drawing gone", verdict(b.reconcile(may, "acme")), "failed: misstated")
}
