package reconcile_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/reconcile/report"
)

func TestEveryPeriodTiesOutAfterEachVoid(t *testing.T) {
	b := newBooks(newRig(t), `
plans: {team: {price: {currency: USD, base: "20.00", charges: [{name: Calls, unit: "1"}]}}}
tenants: {acme: {plan: team, starts: 2015-05-01}}
services: {api: {routes: [{api: GET /users}]}}
`)
	_, _, err := b.ledger.Balances.Add(t.Context(), billing.GrantRequest{Tenant: "acme", ID: "g", Amount: "12", Currency: "USD", Actor: "finance"})
	check(t, err)
	void := func(number string, reissue bool) {
		_, err := b.ledger.Void(t.Context(), billing.VoidRequest{ID: number, Invoice: number, Reason: "a mistake", Actor: "finance", Reissue: reissue, Wait: time.Minute})
		check(t, err)
	}
	want := func(p billing.Period, want string) {
		t.Helper()
		r := b.reconcile(p, "")
		equal(t, string(p), verdict(r)+" "+money(r)+" voided="+r.Money[0].Voided, want)
	}
	b.record(calls(10, "acme", "05-10 12:00"))
	b.close(may, "")
	_, err = b.ledger.Credit(t.Context(), billing.CreditRequest{ID: "c", Invoice: "INV-000001", Amount: "4.00", Reason: "outage", Actor: "finance"})
	check(t, err)
	b.record(calls(5, "acme", "05-11 12:00"), calls(1, "acme", "06-11 12:00"))
	b.close(june, "")

	void("INV-000001", true)
	want(may, "clean: USD invoiced=35.00 recomputed=35.00 carried=-5.00 net=20.00 voided=20.00")
	void("INV-000002", false)
	want(may, "review: late USD invoiced=35.00 corrections=-5.00 recomputed=35.00 difference=-5.00 pending=5.00 carried=-5.00 net=20.00 voided=20.00")
	want(june, "clean: USD voided=24.00")
	void("INV-000003", false)
	want(may, "clean: USD voided=40.00")

	r := b.reconcile(may, "")
	equal(t, "the records of the void period", r.Billing.Control.Voided, uint64(15))
	var page bytes.Buffer
	check(t, report.New(&r).WriteHTML(&page))
	for _, want := range []string{"Voided, and in no other figure", "INV-000003", "CN-000001 (void)"} {
		equal(t, "the page has "+want, strings.Contains(page.String(), want), true)
	}
}
