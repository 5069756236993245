package consumers

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

func TestHistoryFindsRareRecordsBehindManyQuarterHours(t *testing.T) {
	r := onSQLite(t)
	a, b := r.stream("a"), r.stream("b")
	var shed, shedOnB []string
	for i := range 200 {
		w := []*writer{a, a, b}[i%3]
		w.add(may17.Add(time.Duration(i)*4*time.Minute), func(record *schemas.Record) {
			if record.RequestID = fmt.Sprint("id-", i); i < 150 && i%20 < 3 {
				record.Verdict, record.Scope, shed = schemas.Shed, schemas.ScopeOverload, slices.Insert(shed, 0, record.RequestID)
				if w == b {
					shedOnB = slices.Insert(shedOnB, 0, record.RequestID)
				}
			}
		})
	}
	a.seal(final)
	b.seal(final)
	r.deliver(slices.Concat(a.messages, b.messages, b.messages)...)

	want := func(q HistoryQuery, want ...string) {
		t.Helper()
		var got []string
		for q.Range = may; ; {
			page, err := r.History(r.ctx, q)
			check(t, err)
			for _, record := range page.Records {
				got = append(got, record.RequestID)
			}
			if q.After = page.Next; q.After == "" {
				break
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%+v: got %q, want %q", q, got, want)
		}
	}
	for range 2 { // from raw records, and then with rollups
		want(HistoryQuery{Filter: Filter{Tenant: "contoso", Verdict: "shed"}, Limit: 10}, shed...)
		want(HistoryQuery{Filter: Filter{Tenant: "contoso", Verdict: "shed"}, Stream: "b", Limit: 5}, shedOnB...)
		want(HistoryQuery{RequestID: "id-2", Limit: 1}, "id-2")
		want(HistoryQuery{Filter: Filter{Tenant: "fabrikam"}, RequestID: "id-2", Limit: 1})
		r.wantGaps(may)
	}
}
