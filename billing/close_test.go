package billing

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"testing"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/consumers/topology"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

const plans = `
plans:
  free: {}
  one: {price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}
  two: {price: {currency: USD, charges: [{name: Calls, unit: "2"}]}}
  base: {price: {currency: USD, base: "31", charges: [{name: Calls, unit: "1"}]}}
  yen: {price: {currency: JPY, base: "10000"}}
  volume: {price: {currency: USD, charges: [{name: Calls, model: volume, tiers: [{up_to: 100, unit: "3"}, {unit: "1"}]}]}}
`

func failed(r *schemas.Record) { r.Status = 503 }
func refused(r *schemas.Record) {
	r.Verdict, r.Scope, r.Status = schemas.Deny, schemas.ScopeTenant, 429
}

func TestEachDayIsPricedOnItsPlan(t *testing.T) {
	onPostgres(t, func(t *testing.T, r *rig) {
		r.apply(plans + `
anonymous: {plan: base}
trusted_proxies: 10.0.0.0/8
identity: {tenant_header: X-Tenant, default_plan: two}
tenants:
  b1: {plan: [{plan: one}, {plan: two, from: 2015-05-15}]}
  b2: {plan: yen, starts: 2015-05-26, name: Six days, external_id: cus_2}
  both: {plan: [{plan: base}, {plan: yen, from: 2015-05-11}]}
  idle: {plan: base, starts: 2015-01-01}
  later: {plan: base, starts: 2015-06-01}
  unpriced: {plan: free}
  "'; DROP": {plan: one, timezone: Asia/Tokyo}`)
		r.record(call("b1", "2015-05-14T23:59:59Z", 10), call("b1", "2015-05-15", 5), call("b1", "2015-05-20", 9, failed), call("b1", "2015-05-20", 9, refused),
			call("unpriced", "2015-05-02", 1), call("ip:192.0.2.1", "2015-05-02", 3), call("ip:192.0.2.2", "2015-06-02", 3),
			call("named", "2015-05-02", 4), call("'; DROP", "2015-05-02", 7),
			call("stranger", "2015-05-02", 1, refused, func(r *schemas.Record) { r.Scope = "auth" }))
		want := []string{"'; DROP 7.00 USD", "b1 20.00 USD", "b2 1935 JPY", "both 6774 JPY", "both 10.00 USD", "idle 31.00 USD", "ip:192.0.2.1 34.00 USD", "named 8.00 USD"}
		preview, err := r.Preview(r.ctx, "2015-05", "", 0)
		check(t, err)
		if r.want(preview.Invoices, want...); !preview.Provisional || !preview.Complete || !preview.Invoices[0].Provisional || preview.Invoices[0].Number != "" {
			t.Errorf("the preview is %+v", preview)
		}
		result := r.close("2015-05")
		r.want(result.Invoices, want...)
		if inv := result.Invoices[2]; inv.Number != "INV-000003" || inv.ExternalID != "cus_2" || inv.Parts[0].Days != 6 || inv.Lines[0].ID != "INV-000003.1" {
			t.Errorf("the third invoice is %+v", inv)
		}
		if e := r.explain("INV-000001.1"); e.Quantity != "7" || len(e.Records) != 1 {
			t.Errorf("behind the first line is %+v", e)
		}
		if preview, err = r.Preview(r.ctx, "2015-05", "", 0); err != nil || preview.Provisional || !reflect.DeepEqual(preview.Invoices, result.Invoices) {
			t.Errorf("the preview of a closed period is %+v, %v", preview, err)
		}
		for _, p := range []Period{"2015-05", "2015-06"} {
			_, closing := r.Close(r.ctx, CloseRequest{Period: p, Tenant: "typo", Actor: "finance"})
			if _, err := r.Preview(r.ctx, p, "typo", 0); !errors.Is(closing, ErrNotFound) || !errors.Is(err, ErrNotFound) {
				t.Errorf("an unknown tenant's close of %s gives %v, and its preview %v", p, closing, err)
			}
		}
	})
}

func TestARecordIsInExactlyOnePeriod(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `
tenants:
  copenhagen: {plan: one, timezone: Europe/Copenhagen, starts: 2015-01-01}
  kathmandu: {plan: one, timezone: Asia/Kathmandu}
  london: {plan: one, timezone: Europe/London, starts: 2015-01-01}`)
	r.record(call("copenhagen", "2015-06-30T22:30:00Z", 1), call("london", "2015-06-30T22:30:00Z", 1),
		call("kathmandu", "2015-06-30T18:14:59.999999Z", 1), call("kathmandu", "2015-06-30T18:15:00Z", 10), call("kathmandu", "2015-06-30T18:15:00.000001Z", 100))
	r.want(r.close("2015-06").Invoices, "copenhagen 0.00 USD", "kathmandu 1.00 USD", "london 1.00 USD")
	r.want(r.close("2015-07").Invoices, "copenhagen 1.00 USD", "kathmandu 110.00 USD", "london 0.00 USD")
}

func TestAChangeOfZoneLosesAndDoublesNothing(t *testing.T) {
	r := onSQLite(t)
	var records []schemas.Record
	for _, tenant := range []string{"east", "gone", "west"} {
		for hour := range 48 {
			records = append(records, call(tenant, "2015-05-31", 1, func(r *schemas.Record) { r.TimeUS += int64(hour) * 3600e6 }))
		}
	}
	r.record(records...)
	const named = "trusted_proxies: 10.0.0.0/8\nidentity: {tenant_header: X-Tenant, default_plan: one}\n"
	r.set("2015-04-01")
	r.apply(plans + named + `tenants: {east: {plan: one, timezone: Pacific/Pago_Pago}, west: {plan: one, timezone: Pacific/Kiritimati}, gone: {plan: one, timezone: Asia/Tokyo}}`)
	r.set("2015-05-20")
	r.apply(plans + named + `tenants: {east: {plan: one, timezone: Pacific/Pago_Pago}, west: {plan: one, timezone: Pacific/Kiritimati}}`)
	r.set("2015-06-10")
	r.apply(plans + named + `tenants: {east: {plan: one, timezone: Pacific/Kiritimati}, west: {plan: one, timezone: Pacific/Pago_Pago}}`)
	r.set("2015-07-05")
	// Out of order, so that a bound is taken once from the month before and once from the month after.
	_, err := r.Close(r.ctx, CloseRequest{Period: "2015-06", Tenant: "west", Actor: "finance"})
	check(t, err)
	r.want(r.close("2015-05").Invoices, "east 35.00 USD", "gone 15.00 USD", "west 35.00 USD")
	r.want(r.close("2015-06").Invoices, "west 13.00 USD", "east 13.00 USD", "gone 33.00 USD")
}

func TestTenantsCloseAsTheirMonthsEndAndAreProven(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {tokyo: {plan: one, timezone: Asia/Tokyo}, utc: {plan: one}, york: {plan: one, timezone: America/New_York}}`)
	r.record(call("tokyo", "2015-05-10", 1), call("utc", "2015-05-10", 2), call("york", "2015-05-10", 3))
	r.set("2015-05-31T14:59:59Z")
	r.wantStatuses(r.close("2015-05"), "*=not_ended tokyo=not_ended utc=not_ended york=not_ended")
	r.set("2015-05-31T15:00:00Z")
	r.wantStatuses(r.close("2015-05"), "*=not_ended tokyo=closed utc=not_ended york=not_ended")

	r.set("2015-06-02")
	late := r.stream(call("york", "2015-06-01T02:00:00Z", 4))
	result := r.close("2015-05")
	r.wantStatuses(result, "*=closed tokyo=already_closed utc=closed york=incomplete")
	preview, err := r.Preview(r.ctx, "2015-05", "york", 0)
	check(t, err)
	if r.want(preview.Invoices, "york 3.00 USD"); result.Complete || len(result.Gaps) != 1 || preview.Complete || preview.Gaps[0].Stream != "s2" {
		t.Fatalf("the close is %+v and the preview %+v", result, preview)
	}
	r.deliver(late...)
	result = r.close("2015-05")
	r.wantStatuses(result, "*=already_closed tokyo=already_closed utc=already_closed york=closed")
	if r.want(result.Invoices, "tokyo 1.00 USD", "utc 2.00 USD", "york 7.00 USD"); !result.Complete {
		t.Error("the close is not complete")
	}

	// The control store's clock has the last word.
	r.set("2099-06-01")
	r.wantStatuses(r.close("2099-01"), "*=not_ended tokyo=not_ended utc=not_ended york=not_ended")
}

func TestClosesAtOnceGiveEachNumberOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.apply(plans + `tenants: {a: &a {plan: base, starts: 2015-01-01}, b: *a, c: *a}`)
		r.record(call("a", "2015-05-10", 1))
		other, _ := r.open(r.dsn, r.db)
		results, errs := make([]Result, 6), make([]error, 6)
		var closes conc.WaitGroup
		for i := range results {
			closes.Go(func() {
				results[i], errs[i] = []*Ledger{r.Ledger, other}[i%2].Close(r.ctx, CloseRequest{Period: Period("2015-05").plus(i / 3), Actor: "finance", Wait: 60e9})
			})
		}
		closes.Wait()
		check(t, errors.Join(errs...))
		for i, result := range results {
			if again := r.close(Period("2015-05").plus(i / 3)); len(result.Invoices) != 3 || !reflect.DeepEqual(result.Invoices, again.Invoices) {
				t.Errorf("close %d gave %+v, and a retry %+v", i, result, again)
			}
		}
		all, err := r.Invoices(r.ctx, Query{})
		check(t, err)
		for i, inv := range all {
			if len(all) != 6 || inv.Number != fmt.Sprintf("INV-%06d", i+1) {
				t.Errorf("invoice %d of %d is %s", i+1, len(all), inv.Number)
			}
		}
		if entries, _, err := audit.List(r.ctx, r.db, audit.Query{Action: "close", Actor: "finance"}); err != nil || len(entries) != 2 {
			t.Errorf("the audit trail has %+v, %v", entries, err)
		}
	})
}

func TestAPreviewAndACloseCountTheDeadLetters(t *testing.T) {
	r := onSQLite(t)
	r.apply("{plans: {pro: {}}, tenants: {a: {plan: pro}}}")
	check(t, r.books.Shard(topology.First).DeadLetters.Put(r.ctx, []books.Rejected{{Topic: "usage", Value: []byte("{}"), Cause: "unknown tenant"}}, at("2016-01-15")))
	r.set("2016-02-02")
	preview, err := r.Preview(r.ctx, "2016-01", "", 0)
	check(t, err)
	result, err := r.Close(r.ctx, CloseRequest{Period: "2016-01", Actor: "test"})
	if check(t, err); preview.DeadLetters != 1 || result.DeadLetters != 1 {
		t.Errorf("the preview has %d, and the close %d", preview.DeadLetters, result.DeadLetters)
	}
}

func TestAFailedCloseLeavesNothing(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: {plan: base}, b: {plan: one}}`)
	r.record(call("a", "2015-05-10", 1), call("b", "2015-05-11", 2))
	req := CloseRequest{Period: "2015-05", Actor: "finance"}
	nothing := func(what string, err error) {
		t.Helper()
		if invoices, _ := r.Invoices(r.ctx, Query{}); err == nil || len(invoices) > 0 {
			t.Fatalf("%s: the error is %v, with invoices %+v", what, err, invoices)
		}
	}

	dsn, err := url.Parse(r.dsn)
	check(t, err)
	proxy := testengines.NewProxy(t, dsn.Host)
	dsn.Host = proxy.Addr()
	cutOff, _ := r.open(dsn.String(), r.db)
	proven, err := r.books.Prover.Prove(r.ctx, req.Period.utc(), 0)
	check(t, err)
	config, err := r.configHistory(r.ctx)
	check(t, err)
	d, err := r.draft(r.ctx, config, req.Period, "")
	check(t, err)
	proxy.Refuse()
	proxy.Cut()
	_, err = cutOff.Close(r.ctx, req)
	nothing("ClickHouse is down", err)
	d.ledger = cutOff
	nothing("ClickHouse goes down after the proof", d.eachBill(r.ctx, proof.PinOf(proven), func(*bill) error { return nil }))
	d.ledger = r.Ledger

	check(t, r.books.Conn.Exec(r.ctx, `ALTER TABLE rollups DETACH PARTITION 201505`))
	if err := d.eachBill(r.ctx, proof.PinOf(proven), func(*bill) error { return nil }); !errors.Is(err, books.ErrRollupsChanged) {
		t.Fatalf("with the rollups gone after the proof: %v", err)
	}
	check(t, r.books.Conn.Exec(r.ctx, `ALTER TABLE rollups ATTACH PARTITION 201505`))

	check(t, r.books.Conn.Exec(r.ctx, `ALTER TABLE records DETACH PARTITION 20150511`))
	result := r.close("2015-05")
	if r.wantStatuses(result, "*=incomplete a=incomplete b=incomplete"); result.Gaps[0].Cause != proof.Missing || len(result.Invoices) > 0 {
		t.Fatalf("with a part detached: %+v", result)
	}
	check(t, r.books.Conn.Exec(r.ctx, `ALTER TABLE records ATTACH PARTITION 20150511`))

	var seen []string
	r.opts.Issued = func(_ context.Context, _ *sql.Tx, issued []IssuedInvoice) error {
		for _, inv := range issued {
			seen = append(seen, inv.Number)
		}
		if len(seen) == 2 {
			return errors.New("the outbox is full")
		}
		return nil
	}
	_, err = r.Close(r.ctx, req)
	nothing("the second invoice fails", err)
	if r.want(r.close("2015-05").Invoices, "a 32.00 USD", "b 2.00 USD"); fmt.Sprint(seen) != "[INV-000001 INV-000002 INV-000001 INV-000002]" {
		t.Errorf("the hook saw %s", seen)
	}

	r.stream(call("a", "2015-05-12", 1))
	if err := withWriteLock(r.ctx, r.db, func(tx *sql.Tx, _ *lastIDs) error { return proof.Recheck(r.ctx, tx, proven) }); !errors.Is(err, proof.ErrOvertaken) {
		t.Errorf("a stream registered after the proof: %v", err)
	}
}

func TestAnEstimateIsThePreviewsInvoicesAndProvesNothing(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: {plan: one}, b: {plan: one}}`)
	r.record(call("a", "2015-05-10", 1), call("b", "2015-05-10", 2))
	may := r.close("2015-05")
	r.record(call("a", "2015-05-11", 4), call("a", "2015-06-10", 3), call("b", "2015-06-10", 9))
	closed, err := r.Estimate(r.ctx, "2015-05", "a")
	check(t, err)
	open, err := r.Estimate(r.ctx, "2015-06", "a")
	check(t, err)
	r.want(open, "a 7.00 USD (4.00 for 2015-05)")
	var verified int
	check(t, r.db.QueryRowContext(r.ctx, `SELECT verified_seal FROM streams WHERE id = 's2'`).Scan(&verified))
	if verified != 0 {
		t.Error("an estimate began a proof")
	}
	preview, err := r.Preview(r.ctx, "2015-06", "a", 0)
	check(t, err)
	preview.Invoices[0].nameLines() // only an estimate's lines have ids
	if !reflect.DeepEqual(open, preview.Invoices) || !reflect.DeepEqual(closed, may.Invoices[:1]) {
		t.Errorf("the estimates are %+v and %+v", closed, open)
	}
}
