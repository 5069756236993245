package reconcile_test

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/reconcile"
)

func TestExcludedUsageTiesOutAtEveryStage(t *testing.T) {
	b := newBooks(newRig(t), `
retention: {records_after_close: 1s}
plans: {team: {billable: [{from: 2015-01-01, statuses: 2xx}], price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}}
tenants: {acme: {plan: team, starts: 2015-01-01}}`)
	b.behind = time.Minute
	b.record(calls(1, "acme", "05-10 12:01"), calls(2, "acme", "05-10 12:10"), calls(4, "acme", "05-11 12:00"), calls(8, "acme", "05-12 12:00"))
	exclude := func(id string, day, minute int) {
		from := time.Date(2015, 5, day, 12, minute, 0, 0, time.UTC)
		_, err := b.ledger.Exclusions.Add(t.Context(), billing.ExclusionRequest{
			ID: id, Reason: "a leak", Actor: "finance", Filter: books.Filter{Tenant: "acme", Range: books.Range{FromUS: from.UnixMicro(), ToUS: from.Add(time.Hour).UnixMicro()}},
		})
		check(t, err)
	}
	want := func(stage, outcome string, control reconcile.Control) {
		t.Helper()
		report := b.reconcile(may, "")
		control.Records = 15
		equal(t, stage, verdict(report)+" "+money(report), outcome)
		equal(t, stage, report.Billing.Control, control)
	}
	exclude("before", 10, 5)
	equal(t, "open", b.reconcile(may, "").Billing.Control, reconcile.Control{Records: 15, Excluded: 2, Open: 13})
	b.close(may, "")
	want("closed", "clean: USD invoiced=13.00 recomputed=13.00 net=13.00", reconcile.Control{Excluded: 2, Billed: 13})

	exclude("after", 11, 0)
	_, err := b.ledger.Exclusions.Withdraw(t.Context(), billing.WithdrawalRequest{ID: "before", Reason: "no leak", Actor: "finance"})
	check(t, err)
	want("pending", "review: late USD invoiced=13.00 recomputed=11.00 difference=2.00 pending=-2.00 net=13.00", reconcile.Control{Excluded: 4, Late: 2, Billed: 9})

	b.close(june, "")
	const corrected = "clean: USD invoiced=13.00 corrections=-2.00 recomputed=11.00 net=13.00"
	want("corrected", corrected, reconcile.Control{Excluded: 4, Billed: 11})
	b.behind = 0
	frozen, err := b.ledger.Retire(t.Context())
	check(t, err)
	equal(t, "days frozen", len(frozen), 3)
	want("after retention", corrected, reconcile.Control{Excluded: 4, Billed: 11})
}
