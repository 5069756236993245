package consumers

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/schemas"
)

// The proof recomputes each hash in ClickHouse, so it also holds the two hash functions together.
func TestAnyRecordComesBackWholeAndIsProven(t *testing.T) {
	r := onSQLite(t)
	w := r.stream("a")
	records := rapid.Make[schemas.Record]()
	for i := range 200 {
		w.add(may17.Add(time.Duration(i)*time.Minute), func(rec *schemas.Record) {
			made := records.Example(i)
			made.V, made.Stream, made.Seq, made.TimeUS, made.Verdict = rec.V, rec.Stream, rec.Seq, rec.TimeUS, rec.Verdict
			made.Clamp()
			check(t, rec.Decode(made.AppendJSON(nil)))
		})
	}
	w.seal(final)
	r.deliver(w.messages...)
	r.wantGaps(may)

	var got []schemas.Record
	for query := (HistoryQuery{Filter: Filter{Range: AllTime()}, Limit: 70}); ; {
		page, err := r.History(r.ctx, query)
		check(t, err)
		if got, query.After = append(got, page.Records...), page.Next; page.Next == "" {
			break
		}
	}
	if slices.Reverse(got); !reflect.DeepEqual(got, w.records) {
		t.Errorf("history returned %d records that differ from the %d written", len(got), len(w.records))
	}
}

func TestUsageIsTheSameFromRecordsAndFromRollups(t *testing.T) {
	r := onSQLite(t)
	const hostile = "'; DROP TABLE records; --\t\\N {p0:String} ?"
	w := r.stream("a")
	night := time.Date(2015, 5, 17, 22, 30, 0, 0, time.UTC)
	w.add(may17, func(r *schemas.Record) { r.Meters = map[string]uint64{"tokens": 5} })
	w.add(may17.Add(time.Minute), func(r *schemas.Record) { r.Status, r.Meters = 503, map[string]uint64{"tokens": 100} })
	w.add(may17.Add(2*time.Minute), func(r *schemas.Record) { r.Status, r.Unbilled = 404, true })
	w.add(night, func(r *schemas.Record) { r.Meters = map[string]uint64{"tokens": 6} })
	w.add(night, func(r *schemas.Record) { r.Tenant, r.Verdict = hostile, schemas.Deny })
	w.add(night, func(r *schemas.Record) { r.Tenant, r.Verdict = hostile, schemas.Shed })
	w.seal(final)
	r.deliver(w.messages...)

	all := Filter{Range: AllTime()}
	for _, source := range []string{"records", "rollups"} {
		for _, c := range []struct {
			query UsageQuery
			want  []string
		}{
			{UsageQuery{Filter: all}, []string{"[] 4 1 1 {2 4 200 map[tokens:11]}"}},
			{UsageQuery{Filter: all, By: []string{"day"}}, []string{"[2015-05-17] 4 1 1 {2 4 200 map[tokens:11]}"}},
			{UsageQuery{Filter: all, By: []string{"day"}, Zone: "Europe/Copenhagen"},
				[]string{"[2015-05-17] 3 0 0 {1 2 100 map[tokens:5]}", "[2015-05-18] 1 1 1 {1 2 100 map[tokens:6]}"}},
			{UsageQuery{Filter: all, By: []string{"hour", "status"}, Zone: "Asia/Kathmandu", Limit: 1, Offset: 1},
				[]string{"[2015-05-17T15:00+0545 404] 1 0 0 {0 0 0 map[]}"}},
			{UsageQuery{Filter: Filter{Range: AllTime(), Tenant: hostile}, By: []string{"month"}}, []string{"[2015-05] 0 1 1 {0 0 0 map[]}"}},
			{UsageQuery{Filter: all, By: []string{"tenant"}, MostRefused: true}, []string{"[" + hostile + "] 0 1 1 {0 0 0 map[]}"}},
			{UsageQuery{Filter: Filter{Range: between(may17.Add(time.Minute), may17.Add(2*time.Minute))}}, []string{"[] 1 0 0 {0 0 0 map[]}"}},
			{UsageQuery{Filter: Filter{Range: between(night.Add(time.Hour), night.Add(2*time.Hour))}, By: []string{"tenant"}}, nil},
		} {
			rows, err := r.Usage(r.ctx, c.query)
			check(t, err)
			var got []string
			for _, row := range rows {
				var key []string
				for _, name := range c.query.By {
					key = append(key, row.Get(name))
				}
				got = append(got, fmt.Sprint(key, row.Allow, row.Deny, row.Shed, row.Billable))
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("%+v from %s:\n got %q\nwant %q", c.query, source, got, c.want)
			}
		}
		r.wantGaps(may)
	}

	page, err := r.History(r.ctx, HistoryQuery{Filter: Filter{Range: AllTime(), Tenant: hostile, Verdict: "shed"}, Limit: 1})
	if err != nil || len(page.Records) != 1 || page.Records[0].Seq != 6 || page.Next != "" {
		t.Errorf("shed history is %+v, %v", page, err)
	}
	for _, bad := range []UsageQuery{{By: []string{"colour"}}, {Zone: "Mars/Olympus"}} {
		if _, err := r.Usage(r.ctx, bad); !errors.Is(err, ErrBadQuery) {
			t.Errorf("%+v: %v", bad, err)
		}
	}
}

func TestRecordsAtABoundaryAreInOneRange(t *testing.T) {
	r := onSQLite(t)
	w := r.stream("a")
	june := time.UnixMicro(may.ToUS).Truncate(24 * time.Hour)
	for _, offset := range []time.Duration{-time.Microsecond, 0, time.Microsecond} {
		w.add(june.Add(offset))
	}
	w.seal(final)
	r.deliver(w.messages...)
	before, after := between(may17, june), between(june, june.AddDate(0, 1, 0))
	if b, a := r.wantGaps(before).Records, r.wantGaps(after).Records; b != 1 || a != 2 || r.total(before).Allow != 1 || r.total(after).Allow != 2 {
		t.Errorf("%d records before the boundary and %d after", b, a)
	}
}

func TestRedriveStoresWhatNowDecodes(t *testing.T) {
	r := onSQLite(t)
	w := r.hour("a")
	junk := recordMessage(schemas.Record{})
	r.deliver(append(without(w.messages, 0, 1), junk)...)
	// As an older binary would have left a message that this one can read.
	check(t, r.insertDeadLetters(r.ctx, []deadLetter{{message: w.messages[0], cause: "too new"}}))
	if p := r.wantGaps(may, "a missing 1-1"); p.DeadLetters != 2 {
		t.Errorf("the proof shows %d dead letters", p.DeadLetters)
	}
	if redriven, remaining, err := r.Redrive(r.ctx); redriven != 1 || remaining != 1 || err != nil {
		t.Errorf("redrove %d and left %d: %v", redriven, remaining, err)
	}
	r.wantGaps(may)
}
