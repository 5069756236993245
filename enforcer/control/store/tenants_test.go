package store_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

func TestNoOtherWriteLosesOrForgesOwnCapOrFunds(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		const own = `"own_cap":"5","funds":{"USD":{"granted":9,"reached":7}}`
		wantOwn := func(after string) {
			f.Helper()
			if body := must(f.Get(f.Context(), rules.KindTenant, "contoso")).Body; !strings.Contains(string(body), own) {
				f.Fatalf("after %s the tenant is %s", after, body)
			}
		}
		before := f.apply(base, from("a.yaml")).Snapshot
		for _, want := range []int{1, 0} {
			result := must(f.EditTenants(f.Context(), []string{"contoso", "nobody"}, ada, func(_ string, t *rules.Tenant) {
				t.OwnCap, t.Funds = "5", map[string]rules.Funds{"USD": {Granted: 9, Reached: 7}}
			}))
			if len(result.Changes) != want {
				f.Fatalf("the edit made %v, want %d changes", result.Changes, want)
			}
		}
		if ids := must(f.ChangedSince(f.Context(), rules.KindTenant, before)); len(ids) != 1 || ids[0] != "contoso" {
			f.Fatalf("changed: %q", ids)
		}
		f.apply(strings.Replace(base, "{plan: team,", "{plan: team, name: Contoso,", 1), from("a.yaml"))
		wantOwn("an apply")
		overwrite := resolving(store.Overwrite)
		overwrite.File, overwrite.Prune = "a.yaml", true
		f.apply(base, overwrite)
		wantOwn("an apply that overwrites")
		f.put(rules.KindTenant, "contoso", `{"plan":"team"}`)
		wantOwn("a put without them")
		forged := `{"plan":"team","own_cap":"50","funds":{"USD":{"granted":99,"reached":99}}}`
		f.put(rules.KindTenant, "contoso", forged)
		wantOwn("a put with others")
		must(f.RollBack(f.Context(), rules.KindTenant, "contoso", 1, ada))
		wantOwn("a roll back")

		f.put(rules.KindTenant, "new", forged)
		if body := string(must(f.Get(f.Context(), rules.KindTenant, "new")).Body); strings.Contains(body, "funds") || strings.Contains(body, "own_cap") {
			f.Fatalf("a new tenant is %s", body)
		}
	})
}
