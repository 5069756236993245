package reconcile_test

import (
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/schemas"
)

func TestAContractsDiscountsAndTrueUpTieOut(t *testing.T) {
	b := newBooks(newRig(t), `
plans:
  pro: {price: {currency: USD, base: "10.00", charges: [{name: Calls, unit: "1"}]}}
tenants:
  acme: {plan: pro, starts: 2015-05-01, contract: {discounts: {percent: 10}, commit: {amount: 100, from: 2015-05-01, months: 1}}}
services: {api: {routes: [{api: GET /users}]}}
`)
	_, _, err := b.ledger.Balances.Add(t.Context(), billing.GrantRequest{Tenant: "acme", ID: "paid", Amount: "50", Currency: "USD", Actor: "finance"})
	check(t, err)
	plain := func(r *schemas.Record) { r.Meters = nil }
	b.record(calls(10, "acme", "05-10 12:00", plain))
	b.close(may, "")
	r := b.reconcile(may, "")
	equal(t, "closed", verdict(r)+" "+money(r), "clean: USD invoiced=18.00 recomputed=18.00 net=91.00")
	equal(t, "its lines", []string{r.Money[0].Discounts, r.Money[0].Commitments, r.Money[0].Prepaid}, []string{"2.00", "82.00", "9.00"})

	b.record(calls(10, "acme", "05-11 12:00", plain))
	b.close(june, "")
	r = b.reconcile(may, "")
	equal(t, "corrected", verdict(r)+" "+money(r), "clean: USD invoiced=18.00 corrections=9.00 recomputed=27.00 net=91.00")
	r = b.reconcile(june, "")
	equal(t, "given back", verdict(r)+" "+r.Money[0].Commitments, "review: empty -9.00")

	b.sql(`UPDATE billing_accounts SET body = replace(body, '"amount_minor":8200', '"amount_minor":8100')`)
	equal(t, "with another true-up in the account", verdict(b.reconcile(may, "")), "failed: misstated")
}
