package books_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/schemas"
)

func TestHistoryFindsRareRecordsBehindManyQuarterHours(t *testing.T) {
	r := consumerstest.OnSQLite(t)
	a, b := r.Stream("a"), r.Stream("b")
	var shed, shedOnB []string
	for i := range 200 {
		w := []*consumerstest.Writer{a, a, b}[i%3]
		w.Add(may17.Add(time.Duration(i)*4*time.Minute), func(record *schemas.Record) {
			if record.RequestID = fmt.Sprint("id-", i); i < 150 && i%20 < 3 {
				record.Verdict, record.Scope, shed = schemas.Shed, schemas.ScopeOverload, slices.Insert(shed, 0, record.RequestID)
				if w == b {
					shedOnB = slices.Insert(shedOnB, 0, record.RequestID)
				}
			}
		})
	}
	a.Seal(final)
	b.Seal(final)
	r.Deliver(slices.Concat(a.Messages, b.Messages, b.Messages)...)

	want := func(q books.HistoryQuery, want ...string) {
		t.Helper()
		var got []string
		for q.Range = may; ; {
			page, err := r.History.Page(r.Ctx, q)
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
		want(books.HistoryQuery{Filter: books.Filter{Tenant: "contoso", Verdict: "shed"}, Limit: 10}, shed...)
		want(books.HistoryQuery{Filter: books.Filter{Tenant: "contoso", Verdict: "shed"}, Stream: "b", Limit: 5}, shedOnB...)
		want(books.HistoryQuery{RequestID: "id-2", Limit: 1}, "id-2")
		want(books.HistoryQuery{Filter: books.Filter{Tenant: "fabrikam"}, RequestID: "id-2", Limit: 1})
		r.WantGaps(may)
	}
}
