package billing

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/schemas"
)

const meteredSources = `
services: {llm: {routes: [{api: POST /v1/chat, usage: openai}]}}
events:
  job: {meters: {seconds: {json: s}}, dimensions: {gpu: {json: gpu}, user: {json: user}}}
  storage: {meters: {gigabytes: {json: gb}, seats: {json: seats}}, dimensions: {bucket: {json: bucket}}}
  login: {dimensions: {user: {json: user}}}
  ping: {}
tenants: {a: {plan: pro, starts: 2015-05-01}}
`

// metering sets a record's meters and dimensions from a text such as "seconds=1.5 gpu:a100 tokens?".
func metering(text string) func(*schemas.Record) {
	return func(r *schemas.Record) {
		r.V, r.Meters, r.Dimensions = schemas.RecordVersion, map[string]schemas.Quantity{}, map[string]string{}
		for _, field := range strings.Fields(text) {
			if name, n, ok := strings.Cut(field, "="); ok {
				r.Meters[name], _ = schemas.ParseQuantity(n)
			} else if name, value, ok := strings.Cut(field, ":"); ok {
				r.Dimensions[name] = value
			} else {
				r.UnreadMeters = append(r.UnreadMeters, strings.TrimSuffix(field, "?"))
			}
		}
	}
}

// event is an event of tenant a, which all its arguments together identify.
func event(kind, when, metered string) schemas.Record {
	r := schemas.Record{Kind: schemas.KindEvent, TimeUS: at(when).UnixMicro(), Tenant: "a", EventType: kind, EventSource: "app", EventID: kind + when + metered}
	metering(metered)(&r)
	return r
}

func chatCall(when, metered string) schemas.Record {
	return call("a", when, 1, metering(metered), func(r *schemas.Record) { r.API = "POST /v1/chat" })
}

// wantLines compares lines, each written as "name quantity amount".
func (r *rig) wantLines(lines []Line, want ...string) {
	r.t.Helper()
	var got []string
	for _, l := range lines {
		got = append(got, fmt.Sprint(l.Name, " ", l.Quantity, " ", l.Amount))
		for _, c := range l.Changes {
			got = append(got, fmt.Sprint("  ", c.Name, " ", c.WasQuantity, " to ", c.Quantity))
		}
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("lines:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestChargesByDimensionAndAggregateArePinnedCorrectedAndExplained(t *testing.T) {
	r := onSQLite(t)
	r.apply(meteredSources + `
plans:
  pro:
    price:
      currency: USD
      charges:
        - {name: Large, meter: output_tokens, where: {model: "large-*"}, unit: "0.01"}
        - {name: Small, meter: output_tokens, where: {model: [small, tiny]}, unit: "0.001"}
        - {name: GPU, meter: seconds, event: job, by: gpu, unit: "2"}
        - {name: Peak, meter: gigabytes, aggregate: max, by: bucket, unit: "1"}
        - {name: Seats, meter: seats, aggregate: latest, unit: "10"}
        - {name: Users, aggregate: unique, of: user, unit: "4"}
        - {name: Logins, event: login, unit: "0.5"}
        - {name: Calls, unit: "0.25"}
`)
	copied := event("job", "2015-05-03", "seconds=12.5 gpu:a100 user:ann")
	differing := copied
	metering("seconds=999 gpu:h100 user:eve")(&differing)
	r.record(
		chatCall("2015-05-02", "output_tokens=100 model:large-1"), chatCall("2015-05-02", "output_tokens=200 model:large-2"),
		chatCall("2015-05-02", "output_tokens=1000 input_tokens=7 model:tiny"), chatCall("2015-05-02", "output_tokens=55 model:huge"),
		chatCall("2015-05-02", "output_tokens? model:tiny"),
		copied, copied, differing, event("job", "2015-05-04", "seconds=24 gpu:a100 user:bob"), event("job", "2015-05-04", "seconds=1"),
		event("login", "2015-05-05", "user:ann"), event("login", "2015-05-06", "user:cy"), event("ping", "2015-05-06", ""),
		event("storage", "2015-05-20", "gigabytes=4 seats=3 bucket:x"), event("storage", "2015-05-10", "gigabytes=9.5 seats=8 bucket:x"),
		event("storage", "2015-05-10T00:01:00Z", "gigabytes=2 seats=9 bucket:x"), event("storage", "2015-05-11", "gigabytes=1 bucket:y"))
	want := []string{
		"Large 300 3.00", "Small 1000 1.00", "GPU (no gpu) 1 2.00", "GPU (a100) 36.5 73.00", "Peak (x) 9.5 9.50", "Peak (y) 1 1.00",
		"Seats 3 30.00", "Users 3 12.00", "Logins 2 1.00", "Calls 5 1.25",
	}
	estimate, err := r.Estimate(r.ctx, "2015-05", "a") // from raw records, where the close reads rollups
	check(t, err)
	may := r.close("2015-05").Invoices[0]
	for _, inv := range []Invoice{estimate[0], may} {
		r.wantLines(inv.Lines, want...)
		if got := inv.UnpricedText() + " | " + inv.UnreadText(); got != `1 events of type "ping" with user ""; 7 input_tokens; 55 output_tokens with model "huge" | output_tokens in 1 record` {
			t.Errorf("uncharged: %s", got)
		}
	}

	r.record(copied, event("storage", "2015-05-21", "gigabytes=11 seats=2 bucket:x"), event("login", "2015-05-07", "user:dee"), event("login", "2015-05-08", "user:ann"))
	june := r.close("2015-06").Invoices[0]
	r.wantLines(june.Lines[len(june.Lines)-1:], "Correction for 2015-05 1 -3.50", "  Peak (x) 9.5 to 11", "  Seats 3 to 2", "  Users 3 to 4", "  Logins 2 to 4")

	for id, want := range map[string]string{
		"INV-000001.1": "300 output_tokens in 2", "INV-000001.3": "1 seconds in 1", "INV-000001.4": "36.5 seconds in 2", "INV-000001.5": "9.5 gigabytes in 3",
		"INV-000001.7": "3 seats in 3", "INV-000001.8": "3 user in 4", "INV-000001.9": "2 events in 2", "INV-000001.10": "5 units in 5",
		"INV-000002.9": "3 records in 3", "INV-000002.9.2": "-1 seats in 4", "INV-000002.9.4": "2 events in 2",
	} {
		if e := r.explain(id); fmt.Sprint(e.Quantity, " ", e.Meter, " in ", len(e.Records)) != want {
			t.Errorf("behind %s is %s %s in %d records, want %s", id, e.Quantity, e.Meter, len(e.Records), want)
		}
	}
	for id, want := range map[string]string{
		"INV-000001.5": "[{2015-05-10 2 9.5} {2015-05-20 1 4}]", "INV-000001.7": "[{2015-05-10 2 9} {2015-05-20 1 3}]",
		"INV-000001.8": "[{2015-05-03 1 1} {2015-05-04 1 1} {2015-05-05 1 1} {2015-05-06 1 1}]",
	} {
		if got := fmt.Sprint(r.explain(id).Days); got != want {
			t.Errorf("the days of %s are %s, want %s", id, got, want)
		}
	}
}

func TestAChangeOfPriceCountsNoUserOrPeakTwice(t *testing.T) {
	r := onSQLite(t)
	charges := func(unit string) string {
		return strings.ReplaceAll(`currency: USD, charges: [{name: Users, aggregate: unique, of: user, unit: X},
          {name: Peak, meter: gigabytes, aggregate: max, unit: X}, {name: Seats, meter: seats, aggregate: latest, unit: X}]`, "X", unit)
	}
	r.apply(meteredSources + "plans: {pro: {price: [{" + charges("2") + "}, {from: 2015-05-16, " + charges("1") + "}]}}")
	r.record(event("login", "2015-05-02", "user:ann"), event("login", "2015-05-02", "user:bob"), event("storage", "2015-05-02", "gigabytes=10 seats=7"),
		event("login", "2015-05-20", "user:ann"), event("login", "2015-05-20", "user:cy"), event("storage", "2015-05-20", "gigabytes=12 seats=5"))
	r.wantLines(r.close("2015-05").Invoices[0].Lines, "Users 2 4.00", "Peak 10 20.00", "Seats 0 0.00", "Users 1 1.00", "Peak 2 2.00", "Seats 5 5.00")
}

func TestAChargeThatChangesWhatItCoversCountsNoUserOrPeakTwice(t *testing.T) {
	r := onSQLite(t)
	r.apply(meteredSources + `
plans:
  pro:
    price:
      - currency: USD
        charges:
          - {name: Users, event: login, aggregate: unique, of: user, unit: "1"}
          - {name: Peak, meter: gigabytes, aggregate: max, unit: "1"}
          - {name: Seats, meter: seats, aggregate: latest, unit: "1"}
      - from: 2015-05-16
        currency: USD
        charges:
          - {name: Users, event: [login, job], aggregate: unique, of: user, unit: "1"}
          - {name: Peak, meter: gigabytes, aggregate: max, by: bucket, unit: "1"}
          - {name: Seats, meter: seats, aggregate: latest, where: {bucket: x}, unit: "1"}
`)
	r.record(event("login", "2015-05-02", "user:ann"), event("job", "2015-05-02", "user:bob"), event("storage", "2015-05-02", "gigabytes=10 seats=7 bucket:x"),
		event("login", "2015-05-20", "user:ann"), event("job", "2015-05-20", "user:bob"), event("storage", "2015-05-20", "gigabytes=12 seats=5 bucket:x"),
		event("storage", "2015-05-21", "gigabytes=3 seats=1 bucket:y"))
	r.wantLines(r.close("2015-05").Invoices[0].Lines, "Users 1 1.00", "Peak 10 10.00", "Seats 0 0.00", "Users 1 1.00", "Peak (x) 2 2.00", "Peak (y) 3 3.00", "Seats 5 5.00")
}

func TestEventsThatNoUniqueChargeCountsAreNamed(t *testing.T) {
	r := onSQLite(t)
	r.apply(meteredSources + `
plans:
  pro:
    price:
      currency: USD
      charges:
        - {name: Staff, aggregate: unique, of: user, where: {user: "staff-*"}, unit: "1"}
        - {name: GPUs, aggregate: unique, of: gpu, unit: "1"}
        - {name: Time, meter: seconds, unit: "1"}
`)
	r.record(event("login", "2015-05-02", "user:staff-ann"), event("login", "2015-05-02", "user:guest"), event("login", "2015-05-02", ""),
		event("login", "2015-05-03", ""), event("job", "2015-05-02", "seconds=1"), event("job", "2015-05-02", "gpu:a100"))
	want := `2 events of type "login" with gpu "" and user ""; 1 events of type "login" with gpu "" and user "guest"`
	if got := r.close("2015-05").Invoices[0].UnpricedText(); got != want {
		t.Errorf("unpriced: %s", got)
	}
}

func TestAnAbsurdLateEventStopsNoClose(t *testing.T) {
	r := onSQLite(t)
	r.apply(meteredSources + `plans: {pro: {price: {currency: USD, base: "1", charges: [{name: Seats, meter: seats, unit: "8"}]}}}`)
	r.close("2015-05")
	r.record(event("storage", "2015-05-02", "seats=999999999999999"))
	for _, period := range []Period{"2015-06", "2015-07"} {
		result := r.close(period)
		if len(result.Uncorrected) != 1 || !strings.Contains(result.Uncorrected[0], `2015-05 for tenant "a"`) || result.Invoices[0].Total != "1.00" {
			t.Errorf("%s: %+v", period, result)
		}
	}
}

func TestADimensionWithManyValuesIsFoldedAndStillPricedExactlyPastRetention(t *testing.T) {
	r := onSQLite(t)
	r.apply(meteredSources + `
retention: {records_after_close: 1d}
plans:
  pro:
    price:
      currency: USD
      charges:
        - {name: Users, aggregate: unique, of: user, unit: "1"}
        - {name: Time, meter: seconds, by: user, unit: "0.001"}
        - {name: Fast, meter: seconds, where: {gpu: h100}, unit: "1"}
`)
	const users = 3000
	records := []schemas.Record{event("job", "2015-05-02", "seconds=500 gpu:h100 user:whale")}
	for i := range users {
		records = append(records, event("job", "2015-05-02", fmt.Sprint("seconds=1.5 gpu:a100 user:", i)))
	}
	r.record(records...)
	may := r.close("2015-05").Invoices[0]
	if n := len(may.Lines); may.Total != "3506.00" || n != maxValues+3 {
		t.Fatalf("the invoice is %s in %d lines", may.Total, n)
	}
	r.wantLines(may.Lines[maxValues:], "Time (whale) 500 0.50", "Time (all others) 4351.5 4.35", "Fast 500 500.00")
	var rows uint64
	if check(t, r.books.Conn.QueryRow(r.ctx, `SELECT count() FROM rollups`).Scan(&rows)); rows != 1 {
		t.Errorf("the rollups have %d rows", rows)
	}

	r.set("2016-02-01")
	frozen, err := r.Retire(r.ctx)
	if check(t, err); len(frozen) != 1 {
		t.Fatalf("retention froze %v", frozen)
	}
	r.record(event("job", "2015-05-09", "seconds=0 user:7"), event("job", "2015-05-09", "seconds=0 user:new"), records[5])
	june := r.close("2015-06").Invoices[0]
	r.wantLines(june.Lines[3:], "Correction for 2015-05 1 1.00", "  Users 3001 to 3002")
	if e := r.explain(may.Lines[maxValues+1].ID); e.Quantity != "4351.5" {
		t.Errorf("behind the other values is %s", e.Quantity)
	}
}
