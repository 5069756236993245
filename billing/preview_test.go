package billing

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"
)

func (r *rig) price(base string) {
	r.t.Helper()
	r.apply(fmt.Sprintf(`
plans: {team: {price: {currency: USD, base: %q, charges: [{name: Calls, unit: "1"}]}}}
tenants: {contoso: {plan: team, starts: 2015-04-01}, fabrikam: {plan: team, starts: 2015-04-01, timezone: America/New_York}}`, base))
}

func (r *rig) previewID(p Period, tenant string) string {
	r.t.Helper()
	preview, err := r.Preview(r.ctx, p, tenant, 0)
	check(r.t, err)
	return preview.ID
}

func (r *rig) closeAs(p Period, tenant, previewID string) Result {
	r.t.Helper()
	result, err := r.Close(r.ctx, CloseRequest{Period: p, Tenant: tenant, Preview: previewID, Actor: "finance"})
	check(r.t, err)
	return result
}

func (r *rig) wantNotApproved(p Period, tenant, previewID, totals string) {
	r.t.Helper()
	before, err := r.Invoices(r.ctx, Query{})
	check(r.t, err)
	_, err = r.Close(r.ctx, CloseRequest{Period: p, Tenant: tenant, Preview: previewID, Actor: "finance"})
	if !errors.Is(err, ErrNotApproved) || !strings.Contains(err.Error(), totals) {
		r.t.Fatalf("got %v, want a refusal that names %s", err, totals)
	}
	if after, err := r.Invoices(r.ctx, Query{}); err != nil || len(after) != len(before) {
		r.t.Fatalf("a refused close issued %d invoices (%v)", len(after)-len(before), err)
	}
}

func TestACloseIssuesOnlyWhatWasApproved(t *testing.T) {
	r := onSQLite(t)
	r.price("4905.50")
	all, own := r.previewID("2015-05", ""), r.previewID("2015-05", "contoso")
	r.price("49005.50")
	r.wantNotApproved("2015-05", "", all, "98011.00 USD")
	r.wantNotApproved("2015-05", "contoso", own, "49005.50 USD")
	r.price("4905.50")
	r.wantNotApproved("2015-06", "", all, "9811.00 USD")
	r.wantNotApproved("2015-05", "", own, "9811.00 USD")

	// Closing one tenant changes no amount, so the whole preview still holds, as it does for a retry.
	r.want(r.closeAs("2015-05", "contoso", own).Invoices, "contoso 4905.50 USD")
	var clicks conc.WaitGroup
	for range 2 {
		clicks.Go(func() {
			if result, err := r.Close(r.ctx, CloseRequest{Period: "2015-05", Preview: all, Actor: "finance"}); err != nil || len(result.Invoices) != 2 {
				t.Errorf("a double click got %d invoices and %v", len(result.Invoices), err)
			}
		})
	}
	clicks.Wait()
	r.price("1")
	r.want(r.closeAs("2015-05", "", all).Invoices, "contoso 4905.50 USD", "fabrikam 4905.50 USD")
	r.wantNotApproved("2015-05", "", own, "9811.00 USD")
}

// Each run changes the price at a later reading of the clock, which a close reads from its draft to its commit.
func TestAChangeOfPriceDuringACloseIsNeverIssued(t *testing.T) {
	r := onSQLite(t)
	clock := r.opts.Now
	var untilChange atomic.Int64
	r.opts.Now = func() time.Time {
		if untilChange.Add(-1) == 0 {
			r.price("49005.50")
		}
		return clock()
	}
	// The last reading is within the commit, where a change has to wait its turn.
	for reading, period := range []Period{"2015-05", "2015-06"} {
		r.price("4905.50")
		approved := r.previewID(period, "contoso")
		untilChange.Store(int64(reading + 1))
		result, err := r.Close(r.ctx, CloseRequest{Period: period, Tenant: "contoso", Preview: approved, Actor: "finance"})
		if untilChange.Load() > 0 {
			t.Fatal("the price did not change")
		}
		if !errors.Is(err, ErrNotApproved) {
			check(t, err)
			r.want(result.Invoices, "contoso 4905.50 USD")
		}
	}
}

func TestAnApprovalCoversTheTenantsWhoseMonthHasEnded(t *testing.T) {
	r := onSQLite(t)
	r.set("2015-04-01")
	r.price("10")
	r.set("2015-06-01T02:00:00Z")
	approved := r.previewID("2015-05", "")
	r.record(call("fabrikam", "2015-06-01T01:00:00Z", 5)) // it is still May in New York
	r.wantStatuses(r.closeAs("2015-05", "", approved), "*=closed contoso=closed fabrikam=not_ended")
	r.set("2015-06-01T05:00:00Z")
	r.wantNotApproved("2015-05", "", approved, "25.00 USD")
	r.want(r.closeAs("2015-05", "", r.previewID("2015-05", "")).Invoices, "contoso 10.00 USD", "fabrikam 15.00 USD")
}

func TestAnApprovedCloseLeavesWhatIsNotProven(t *testing.T) {
	r := onSQLite(t)
	r.price("10")
	r.close("2015-04")
	// A late record for April, and one at the end of New York's May, have no seal yet.
	late, edge := r.stream(call("contoso", "2015-04-10", 3)), r.stream(call("fabrikam", "2015-06-01T01:00:00Z", 5))
	r.deliver(late[0], edge[0])
	approved := r.previewID("2015-05", "")
	result := r.closeAs("2015-05", "", approved)
	r.wantStatuses(result, "*=closed contoso=closed fabrikam=incomplete")
	r.want(result.Invoices, "contoso 10.00 USD")
	r.deliver(edge[1])
	r.want(r.closeAs("2015-05", "", approved).Invoices, "contoso 10.00 USD", "fabrikam 15.00 USD")

	approved = r.previewID("2015-06", "")
	r.deliver(late[1])
	r.wantNotApproved("2015-06", "", approved, "23.00 USD")
}
