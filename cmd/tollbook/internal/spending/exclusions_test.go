package spending

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestExcludedUsageGivesGatewaysItsMoneyBack(t *testing.T) {
	db := testengines.SQLite(t)
	r := newRig(t, db, "  ada: {plan: calls}\n  thrifty: {plan: capped}\n")
	elsewhere, err := billing.Open(t.Context(), db, r.books.Warehouse, r.books.Keeper, r.Rules, billing.Options{Now: r.Now})
	r.check(err)
	r.grant("ada", "50.00", "")
	used := r.Now().Add(-time.Minute)
	r.use("ada", used, 9, map[string]uint64{balanceMeter: 9})
	r.use("thrifty", used, 8, map[string]uint64{schemas.MeterSpend: 8})
	r.step()
	limit := monthlySpend(new(r.standing("thrifty")))
	r.wantLeft("ada", dollars, "41")
	r.wantLeft("thrifty", limit, "15")

	for _, tenant := range []string{"ada", "thrifty"} {
		_, err := elsewhere.Exclusions.Add(t.Context(), billing.ExclusionRequest{
			ID: tenant, Reason: "a leak", Actor: "test", Filter: books.Filter{Tenant: tenant, Range: books.Range{FromUS: used.UnixMicro(), ToUS: used.UnixMicro() + 1}},
		})
		r.check(err)
	}
	r.step()
	r.wantLeft("ada", dollars, "50")
	r.wantLeft("thrifty", limit, "23") // with its 3 included calls

	_, err = elsewhere.Exclusions.Withdraw(t.Context(), billing.WithdrawalRequest{ID: "ada", Reason: "no leak", Actor: "test"})
	r.check(err)
	r.step()
	r.wantLeft("ada", dollars, "41")
}
