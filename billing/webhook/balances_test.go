package webhook

import (
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/schemas"
)

func TestABalanceCrossesEachThresholdOnceForEachTopUp(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		b, known := Balance{Balance: &billing.Balance{Currency: "USD"}, Tenant: "'; DROP", Plan: "team", Prepaid: true}, map[string]bool{}
		topUp := func(id string, amount uint64) {
			grant := billing.Grant{Seq: int64(len(b.Grants) + 1), ID: id, Amount: schemas.Whole(amount), AddedAt: r.now()}
			b.Grants, b.Granted = append(b.Grants, billing.GrantState{Grant: grant}), b.Granted.Plus(grant.Amount)
		}
		wantNew := func(left uint64, want ...string) {
			t.Helper()
			b.Left = schemas.Whole(left)
			check(t, r.NoteMoney(r.ctx, r.config, []Balance{b}, nil))
			var got []string
			for _, d := range r.all() {
				var p payload[balanceData]
				if check(t, json.Unmarshal(d.Body, &p)); !known[d.ID] {
					known[d.ID], got = true, append(got, p.Type+" "+p.Data.Available+" of "+p.Data.Full+" after "+p.Data.Grant)
				}
			}
			if slices.Sort(got); !slices.Equal(got, want) {
				t.Fatalf("with %d left the new events are %q, want %q", left, got, want)
			}
		}
		wantNew(0)
		topUp("first", 100)
		b.RefusedUS = r.now().Add(topUpArrives / 2).UnixMicro()
		wantNew(100)
		b.RefusedUS = 0
		wantNew(21)
		wantNew(20, "balance.low 20.00 of 100.00 after first")
		wantNew(30)
		wantNew(10)
		b.RefusedUS = r.now().Add(time.Minute).UnixMicro()
		wantNew(1, "balance.exhausted 1.00 of 100.00 after first")

		// The events have been delivered and, in time, deleted.
		must(r.db.ExecContext(r.ctx, `DELETE FROM webhook_events`))
		clear(known)
		wantNew(0)

		r.pass(time.Hour)
		topUp("second", 40)
		wantNew(50)
		wantNew(0, "balance.exhausted 0.00 of 50.00 after second", "balance.low 0.00 of 50.00 after second")
		b.Grants = b.Grants[:1] // as a slower process has read it
		wantNew(0)
	})
}
