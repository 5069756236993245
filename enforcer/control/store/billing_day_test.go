package store_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

func TestATenantKeepsItsEarlierBillingDayAndNoWriteForgesIt(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		want := func(after, earlier string) {
			f.Helper()
			tenant := must(rules.Decode[rules.Tenant](must(f.Get(f.Context(), rules.KindTenant, "contoso")).Object))
			if got := fmt.Sprint(tenant.EarlierBillingDays); got != earlier {
				f.Fatalf("after %s the earlier days are %s, want %s", after, got, earlier)
			}
		}
		by, moved := from("a.yaml"), strings.Replace(base, "{plan: team,", "{plan: team, billing_day: 15,", 1)
		f.apply(base, by)
		by.Now = time.Date(2027, 3, 20, 9, 0, 0, 0, time.UTC)
		f.apply(moved, by)
		want("an apply", "[{1 2027-04-15}]")
		if again := f.apply(moved, by); len(again.Changes) > 0 {
			f.Fatalf("the same file changes %v", again.Changes)
		}
		f.put(rules.KindTenant, "contoso", `{"plan":"team","billing_day":15,"earlier_billing_days":[{"day":19,"until":"2027-03-20"}]}`)
		want("a put with others", "[{1 2027-04-15}]")
		by.Now = by.Now.AddDate(1, 0, 0)
		must(f.RollBack(f.Context(), rules.KindTenant, "contoso", 1, by))
		want("a roll back a year later", "[{15 2028-04-01}]")
	})
}
