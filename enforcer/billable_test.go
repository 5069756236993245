package enforcer_test

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/schemas"
)

func TestADatedBillableHoldsFromItsDayAndMarksWhatItLeavesOut(t *testing.T) {
	e := enforcer.New(openSnapshot(t, "{billable: [{statuses: 2xx}, {from: 2027-03-15, statuses: [2xx, 404]}]}", "{}"), enforcer.Options{})
	change := time.Date(2027, 3, 15, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		at             time.Time
		status         int
		billed, marked bool
	}{
		{change.Add(-time.Second), 200, true, false},
		{change.Add(-time.Second), 404, false, true},
		{change, 404, true, false},
		{change, 502, false, false},
	} {
		var d enforcer.Decision
		var r schemas.Record
		e.Decide(&enforcer.Request{Method: "GET", Path: "/"}, c.at, &d)
		d.Fill(&r, c.status)
		d.MarkUnbilledStatus(&r)
		if _, marked := r.Meters[schemas.MeterUnbilledStatus]; r.Billable() != c.billed || marked != c.marked {
			t.Errorf("%d at %s is billable: %v, and marked: %v", c.status, c.at, r.Billable(), marked)
		}
	}
}
