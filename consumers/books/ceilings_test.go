package books_test

import (
	"maps"
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func TestCeilingsLeaveOutFailuresAndCountMoneyExactly(t *testing.T) {
	r := consumerstest.OnSQLite(t)
	w, start := r.Stream("a"), may17.Add(time.Hour)
	served := func(status uint64) func(*schemas.Record) {
		return func(r *schemas.Record) {
			r.Status, r.RequestID = status, "served"
			r.Meters = map[string]schemas.Quantity{"tokens": schemas.Whole(7), schemas.MeterSpend: price.OfTicks(40), schemas.BalanceMeter("USD"): price.OfTicks(30)}
		}
	}
	awaited := func(r *schemas.Record) { r.AwaitsOutcome, r.Unbilled, r.Status, r.Bytes = true, true, 0, 0 }
	outcome := func(r *schemas.Record) {
		r.Kind, r.Verdict, r.AmendsStream, r.AmendsSeq, r.DurationUS = schemas.KindAmendment, "", "a", r.Seq-1, 2e6
	}
	w.Add(start.Add(-time.Second), awaited) // it fails in the next hour, which must get nothing from that
	w.Add(start.Add(time.Second), served(502), outcome)
	for i, status := range []uint64{200, 503} {
		at := start.Add(time.Duration(i+1) * time.Minute)
		w.Add(at, served(status))
		w.Add(at, awaited)
		w.Add(at.Add(2*time.Second), served(status), outcome)
	}
	w.Seal(final)
	r.Deliver(w.Messages...)

	hour := between(start, start.Add(time.Hour))
	for range 2 { // from raw records, and then from rollups
		var sum books.Billable
		check(t, r.Ceilings.Spending(r.Ctx, books.SpendingQuery{Range: hour}, func(s books.Spending) { sum.Add(&s.Totals) }))
		for meter, want := range map[string]uint64{"units": 4, "requests": 2, "bytes": 200, "tokens": 14, schemas.MeterSpend: 80, schemas.BalanceMeter("USD"): 60} {
			holders, err := r.Ceilings.Holders(r.Ctx, books.HoldersQuery{Range: hour, Tenant: "contoso", Each: schemas.ScopeTenant, Meter: meter, Limit: 1})
			if check(t, err); holders[0].Used != want || sum.Taken(meter) != want {
				t.Errorf("%s: the holder has %d and the spending %d, want %d", meter, holders[0].Used, sum.Taken(meter), want)
			}
		}
		usage := r.Total(hour).Billable
		if !maps.Equal(usage.Meters, map[string]schemas.Quantity{"tokens": schemas.Whole(14)}) || usage.Gate[schemas.MeterSpend] != price.OfTicks(80) {
			t.Errorf("the usage is %+v, want the gate's meters apart from the tokens", usage)
		}
		r.WantGaps(may)
	}

	page, err := r.History.Page(r.Ctx, books.HistoryQuery{Filter: books.Filter{Range: hour}, RequestID: "served", Limit: 1})
	check(t, err)
	if want := (books.Charged{SpendLimits: "0.0000004", Balance: "0.0000003", Currency: "USD"}); len(page.Records[0].Meters) != 1 || *page.Charged != want {
		t.Errorf("the record has the meters %v, and was charged %+v", page.Records[0].Meters, page.Charged)
	}
}
