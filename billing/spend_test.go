package billing

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
)

const everyKindOfCharge = meteredSources + `
plans:
  pro:
    price:
      currency: USD
      base: "10.00"
      charges:
        - {name: Calls, meter: requests, unit: "1", included: 1}
        - {name: Large, meter: output_tokens, where: {model: "large-*"}, unit: "0.01"}
        - {name: GPU, meter: seconds, event: job, by: gpu, unit: "0.10"}
        - {name: Pings, meter: events, event: ping, unit: "1"}
        - {name: Peak, meter: gigabytes, aggregate: max, unit: "1"}
        - {name: Seats, meter: seats, aggregate: latest, unit: "1"}
        - {name: Users, aggregate: unique, of: user, unit: "1"}
`

// added reads a line's records two at a time, and returns what each adds, newest first.
func (r *rig) added(id string, only Only) (quantity json.Number, each []json.Number) {
	r.t.Helper()
	e, err := r.Explain(r.ctx, ExplainQuery{ID: id, Tenant: "a", Only: only, Limit: 2})
	for ; err == nil; err = r.NextRecords(r.ctx, &e, 2) {
		if each = append(each, e.Quantities...); e.Next == "" {
			break
		}
	}
	check(r.t, err)
	return e.Quantity, each
}

func (r *rig) wantAdded(lines []Line, want string) {
	r.t.Helper()
	var got []string
	for _, l := range lines {
		quantity, each := r.added(l.ID, Only{})
		got = append(got, fmt.Sprintf("%s %s%v", l.Name, quantity, each))
	}
	if strings.Join(got, ", ") != want {
		r.t.Errorf("the records add\n%s, want\n%s", strings.Join(got, ", "), want)
	}
}

func (r *rig) wantSpend(period Period, by books.Cut, limit int, want string) {
	r.t.Helper()
	spends, err := r.Spend(r.ctx, SpendQuery{Tenant: "a", Period: period, By: by, Limit: limit})
	check(r.t, err)
	s, got := spends[0], ""
	sum := s.Usage.AmountMinor
	for _, row := range s.Rows {
		got += fmt.Sprintf("%s=%s ", row.Key, row.Amount)
	}
	if s.Others != nil {
		got += fmt.Sprintf("%d others=%s ", s.Others.Rows, s.Others.Amount)
	}
	for _, l := range s.Apart {
		sum += l.AmountMinor
	}
	if got += fmt.Sprint("and ", len(s.Apart), " apart"); got != want || sum != s.AmountMinor {
		r.t.Errorf("by %s: %s, want %s; that is %d of %d", by, got, want, sum, s.AmountMinor)
	}
}

func TestRecordsAndSpendAddUpForEveryKindOfCharge(t *testing.T) {
	r := onSQLite(t)
	r.apply(everyKindOfCharge)
	r.record(
		chatCall("2015-05-02", "output_tokens=100 model:large-1"), chatCall("2015-05-03", "output_tokens=7 model:small"), chatCall("2015-05-04", "output_tokens=50 model:large-2"),
		event("job", "2015-05-02", "seconds=1.5 gpu:a100 user:ann"), event("job", "2015-05-03", "seconds=2.5 gpu:a100 user:ann"), event("job", "2015-05-04", "seconds=9 gpu:h100 user:bo"),
		event("storage", "2015-05-02", "gigabytes=8 seats=5"), event("storage", "2015-05-03", "gigabytes=8 seats=9"), event("storage", "2015-05-04", "gigabytes=2 seats=3"),
		event("ping", "2015-05-05", ""))
	estimate, err := r.Estimate(r.ctx, "2015-05", "a")
	check(t, err)
	const all = "Calls 3[1 1 1], Large 150[50 100], GPU (a100) 4[2.5 1.5], GPU (h100) 9[9], Pings 1[1], Peak 8[0 0 8], Seats 3[3 0 0], Users 2[1 0 1]"
	r.wantAdded(estimate[0].Lines[1:], all)
	const byDay = "2015-05-02=1.82 2015-05-03=0.91 2015-05-04=2.07 2015-05-05=1.00 and 4 apart"
	r.wantSpend("2015-05", books.ByDay, 1, byDay)
	r.wantSpend("2015-05", books.ByCredential, 9, "web/key=3.50 =2.30 and 4 apart")
	r.wantSpend("2015-05", "dimension.gpu", 2, "=4.50 h100=0.90 1 others=0.40 and 4 apart")
	for only, want := range map[Only]string{{Day: "2015-05-04"}: "50[50]", {Route: "POST /v1/chat"}: "150[50 100]", {Credential: "web/other"}: "0[]"} {
		if quantity, each := r.added(estimate[0].Lines[2].ID, only); fmt.Sprintf("%s%v", quantity, each) != want {
			t.Errorf("only %v: %s in %v, want %s", only, quantity, each, want)
		}
	}

	issued := r.close("2015-05").Invoices[0]
	r.record(chatCall("2015-05-06", "output_tokens=30 model:large-1"))
	_, err = r.Exclusions.Add(r.ctx, ExclusionRequest{ID: "x", Filter: books.Filter{Tenant: "a", Range: between(at("2015-05-02"), at("2015-05-03"))}, Reason: "test", Actor: "finance"})
	check(t, err)
	r.wantAdded(issued.Lines[1:], all)
	r.wantAdded(estimate[0].Lines[1:2], "Calls 3[1 1 1]") // a link from before the close still leads to the line
	r.wantSpend("2015-05", books.ByDay, 1, byDay)
	next, err := r.Estimate(r.ctx, "2015-06", "a")
	check(t, err)
	wantChanges := func(inv Invoice) {
		var changes []Line
		for _, l := range inv.Lines {
			for _, c := range l.Changes {
				changes = append(changes, Line{ID: c.ID, Line: c.Line})
			}
		}
		r.wantAdded(changes, "Large -70[30 -100], GPU (a100) -1.5[-1.5]")
	}
	wantChanges(next[0])
	wantChanges(r.close("2015-06").Invoices[0])
}
