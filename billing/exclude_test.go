package billing

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

func usageBetween(tenant, from, to string) books.Filter {
	return books.Filter{Tenant: tenant, Range: between(at(from), at(to))}
}

// exclude makes an exclusion, and compares what it is worth.
func (r *rig) exclude(req ExclusionRequest, want string) {
	r.t.Helper()
	req.Reason, req.Actor = "test", "finance"
	result, err := r.Exclusions.Add(r.ctx, req)
	check(r.t, err)
	got := fmt.Sprint(result.Records)
	for _, w := range result.Worth {
		got += fmt.Sprintf(" %s=%s", w.Period, w.Amount)
	}
	if got != want {
		r.t.Fatalf("exclusion %s is worth %s, want %s", req.ID, got, want)
	}
}

func (r *rig) withdraw(id string) {
	r.t.Helper()
	_, err := r.Exclusions.Withdraw(r.ctx, WithdrawalRequest{ID: id, Reason: "test", Actor: "finance"})
	check(r.t, err)
}

func (r *rig) wantRefusal(req ExclusionRequest, kind error, text string) {
	r.t.Helper()
	req.Reason, req.Actor = "test", "finance"
	if _, err := r.Exclusions.Add(r.ctx, req); !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		r.t.Errorf("exclusion %s: %v, want %v with %q", req.ID, err, kind, text)
	}
}

func (r *rig) wantBehind(line, quantity string, records int) {
	r.t.Helper()
	if e := r.explain(line); string(e.Quantity) != quantity || len(e.Records) != records {
		r.t.Errorf("behind %s are %s in %d records, want %s in %d", line, e.Quantity, len(e.Records), quantity, records)
	}
}

const dollarAUnit = `
plans: {pro: {price: {currency: USD, charges: [{name: Units, meter: units, unit: "1.00"}]}}}
tenants: {acme: {plan: pro}, bolt: {plan: pro}}
`

func TestExcludedUsageIsNotBilledOrIsCorrected(t *testing.T) {
	onPostgres(t, func(t *testing.T, r *rig) {
		r.apply(dollarAUnit + "retention: {records_after_close: 2000h}")
		leaked := func(r *schemas.Record) { r.Credential = "leaked" }
		r.record(
			call("acme", "2016-01-20T10:06:59Z", 1, leaked), call("acme", "2016-01-20T10:07:00Z", 2, leaked), call("acme", "2016-01-20T10:08:00Z", 4),
			call("acme", "2016-01-20T15:00:00Z", 8, leaked), call("acme", "2016-01-21T00:01:00Z", 16, leaked), call("acme", "2016-01-25", 32),
			call("bolt", "2016-01-20T10:07:30Z", 64, leaked),
		)
		leak := ExclusionRequest{ID: "leak", Filter: usageBetween("acme", "2016-01-20T10:07:00Z", "2016-01-21T00:01:00Z")}
		leak.Credential = "leaked"
		r.exclude(ExclusionRequest{Filter: usageBetween("acme", "2016-01-01", "2016-03-01"), DryRun: true}, "6 2016-01=63.00")
		r.exclude(leak, "2 2016-01=10.00")
		r.exclude(leak, "2 2016-01=10.00")
		leak.Credential = "key"
		r.wantRefusal(leak, ErrConflict, "credential leaked")
		r.wantRefusal(ExclusionRequest{ID: "typo", Filter: usageBetween("acne", "2016-01-01", "2016-02-01")}, ErrNotFound, "acne")
		r.wantRefusal(ExclusionRequest{ID: "all", Filter: books.Filter{Tenant: "acme", Range: books.AllTime()}}, ErrInvalid, "needs a from")
		r.set("2016-02-02")
		r.want(r.close("2016-01").Invoices, "acme 53.00 USD", "bolt 64.00 USD")

		// It overlaps the first, whose records it does not take again.
		r.exclude(ExclusionRequest{ID: "outage", Filter: usageBetween("acme", "2016-01-20T10:07:00Z", "2016-01-21")}, "1 2016-01=4.00")
		r.set("2016-03-02")
		r.want(r.close("2016-02").Invoices, "acme -4.00 USD (-4.00 for 2016-01)", "bolt 0.00 USD")
		r.wantBehind("INV-000001.1", "53", 4)
		r.wantBehind("INV-000003.2", "-1", 1)

		r.set("2016-06-02")
		if days, err := r.Retire(r.ctx); err != nil || len(days) != 3 {
			t.Fatalf("retention froze %v: %v", days, err)
		}
		r.wantBehind("INV-000001.1", "53", 0)
		r.wantRefusal(ExclusionRequest{ID: "late", Filter: usageBetween("acme", "2016-01-25T00:00:01Z", "2016-01-26")}, ErrInvalid, "2016-01-25T00:15:00Z")
		r.exclude(ExclusionRequest{ID: "late", Filter: usageBetween("acme", "2016-01-25", "2016-01-26")}, "1 2016-01=32.00")
		r.withdraw("outage")
		r.withdraw("outage")
		r.want(r.close("2016-03").Invoices, "acme -28.00 USD (-28.00 for 2016-01)", "bolt 0.00 USD")
		r.want(r.close("2016-04").Invoices, "acme 0.00 USD", "bolt 0.00 USD")

		page, err := r.Exclusions.List(r.ctx, ExclusionQuery{Tenant: "acme", Limit: 2})
		if check(t, err); len(page.Exclusions) != 2 || page.Exclusions[0].ID != "late" || page.Exclusions[1].Withdrawal == nil || page.Next != "2" {
			t.Errorf("the list is %+v", page)
		}
	})
}

func job(id, when, user string, gb uint64) schemas.Record {
	return schemas.Record{
		Kind: schemas.KindEvent, TimeUS: at(when).UnixMicro(), Tenant: "acme", EventType: "job", EventSource: "batch", EventID: id,
		Meters: map[string]schemas.Quantity{"gb": schemas.Whole(gb)}, Dimensions: map[string]string{"user": user},
	}
}

func TestExcludingOneWrongEventMendsEveryKindOfCharge(t *testing.T) {
	r := onSQLite(t)
	r.apply(`
events: {job: {meters: {gb: {json: gb}}, dimensions: {user: {json: user}}}}
plans:
  pro:
    price:
      currency: USD
      charges:
        - {name: Sum, event: job, meter: gb, unit: "1000", by: user}
        - {name: Peak, event: job, meter: gb, aggregate: max, unit: "100"}
        - {name: Last, event: job, meter: gb, aggregate: latest, unit: "10"}
        - {name: Users, event: job, aggregate: unique, of: user, unit: "1"}
        - {name: Bots, event: job, meter: gb, where: {user: "bot*"}, unit: "0.01"}
tenants: {acme: {plan: pro}}`)
	records := []schemas.Record{job("a", "2016-01-20T10:00:00Z", "ann", 3), job("b", "2016-01-20T10:01:00Z", "bot", 2), job("c", "2016-01-20T10:01:00Z", "bot-2", 9e14)}
	for i := range 1100 { // so many users that their quarter hour is folded
		records = append(records, job(fmt.Sprint(i), "2016-01-19T08:00:00Z", fmt.Sprint("u", i), 0))
	}
	r.record(records...)
	r.set("2016-02-02")
	if _, err := r.Close(r.ctx, CloseRequest{Period: "2016-01"}); err == nil || !strings.Contains(err.Error(), "tollbook usage exclude") {
		t.Fatalf("the close says: %v", err)
	}
	acme := books.Filter{Tenant: "acme", Range: books.AllTime()}
	r.wantRefusal(ExclusionRequest{ID: "wrong", Filter: acme, EventID: "c", EventSource: "other"}, ErrNotFound, "has not arrived")
	for range 2 {
		r.exclude(ExclusionRequest{ID: "wrong", Filter: acme, EventID: "c"}, "1 2016-01=")
	}
	user := ExclusionRequest{ID: "user", Filter: usageBetween("acme", "2016-01-01", "2016-02-01")}
	user.Dimensions = map[string]string{"user": "u7"}
	r.exclude(user, "1 2016-01=1.00")
	r.want(r.close("2016-01").Invoices, "acme 6421.02 USD") // 5 in all, a peak of 3, 2 at last, and 1,101 users
}

func TestExcludedUsageGoesBackToTheBalance(t *testing.T) {
	r := onSQLite(t)
	r.apply(strings.Replace(dollarAUnit, "{price:", "{prepaid: true, price:", 1))
	_, _, err := r.Balances.Add(r.ctx, GrantRequest{ID: "pay", Tenant: "acme", Amount: "100", Currency: "USD", Actor: "finance"})
	check(t, err)
	charged := func(r *schemas.Record) {
		r.Meters = map[string]schemas.Quantity{schemas.BalanceMeter("USD"): schemas.Whole(r.Units)}
	}
	r.record(call("acme", "2016-01-20T10:05:00Z", 10, charged), call("acme", "2016-01-20T10:10:00Z", 20, charged), call("acme", "2016-01-22", 40, charged))
	wantLeft := func(left uint64) {
		t.Helper()
		positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: []string{"acme"}})
		check(t, err)
		if b := positions[0].Balance("USD"); b.Left != schemas.Whole(left) || b.Gate != schemas.Whole(70) {
			t.Fatalf("%s is left and gateways have counted %s, want %d and 70", b.Left, b.Gate, left)
		}
	}
	r.set("2016-01-25")
	wantLeft(30)
	r.exclude(ExclusionRequest{ID: "a", Filter: usageBetween("acme", "2016-01-20T10:07:00Z", "2016-01-21")}, "1 2016-01=20.00")
	wantLeft(50)
	r.set("2016-02-02")
	r.want(r.close("2016-01").Invoices, "acme 0.00 USD", "bolt 0.00 USD")
	wantLeft(50)
	r.exclude(ExclusionRequest{ID: "b", Filter: usageBetween("acme", "2016-01-22", "2016-01-23")}, "1 2016-01=40.00")
	wantLeft(90)
	r.set("2016-03-02")
	r.want(r.close("2016-02").Invoices, "acme 0.00 USD (-40.00 for 2016-01) (40.00 for 2016-01)", "bolt 0.00 USD")
	wantLeft(90)
	r.withdraw("a")
	wantLeft(70)

	// A reissue has the exclusions of today, and the void invoice keeps its own.
	reissue := r.void("INV-000001", "again", true).Invoices[0]
	r.wantBehind(reissue.Lines[0].ID, "30", 2)
	r.wantBehind("INV-000001.1", "50", 2)
	wantLeft(70)
}

func TestADatedBillableAppliesToOpenPeriods(t *testing.T) {
	r := onSQLite(t)
	billing := func(list string) { r.apply(strings.Replace(dollarAUnit, "{price:", "{billable: "+list+", price:", 1)) }
	billing("[2xx]")
	created := func(r *schemas.Record) { r.Status = 201 }
	undelivered := func(r *schemas.Record) { r.Status, r.Unbilled = 404, true }
	notFound := func(r *schemas.Record) { undelivered(r); r.MarkUnbilledStatus() }
	r.record(
		call("acme", "2016-01-20", 1, created), call("acme", "2016-01-20", 2, notFound),
		call("acme", "2016-02-09", 1, created), call("acme", "2016-02-09", 2, notFound),
		call("acme", "2016-02-10", 4, created), call("acme", "2016-02-10", 8, notFound), call("acme", "2016-02-10", 16, undelivered), call("acme", "2016-02-10", 32),
		call("acme", "2016-03-04", 1, notFound), call("acme", "2016-03-05", 2, notFound), call("acme", "2016-03-05", 4, created),
	)
	r.set("2016-02-02")
	r.want(r.close("2016-01").Invoices, "acme 1.00 USD", "bolt 0.00 USD")
	r.set("2016-03-02")
	billing("[{from: 2016-01-01, statuses: 2xx}, {from: 2016-02-10, statuses: [200, 404]}]")
	r.want(r.close("2016-02").Invoices, "acme 41.00 USD", "bolt 0.00 USD")

	// An edit with no date holds from its day, and a late record is billed on its period's terms.
	r.set("2016-03-05T15:00:00Z")
	billing("[201]")
	r.record(call("acme", "2016-01-21", 100, notFound), call("acme", "2016-02-11", 200, notFound))
	r.set("2016-04-02")
	r.want(r.close("2016-03").Invoices, "acme 205.00 USD (200.00 for 2016-02)", "bolt 0.00 USD")
	r.wantBehind("INV-000003.1", "41", 3)
	r.wantBehind("INV-000005.2", "1", 1)
}
