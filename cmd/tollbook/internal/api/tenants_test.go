package api_test

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestTenants(t *testing.T) {
	admin := newSite(t)
	admin.traffic(4, "contoso", "/mail")
	admin.traffic(1, "fabrikam", "/v1/users")
	testengines.Eventually(t, "every record has arrived", func() bool { return len(get[books.HistoryPage](admin, "/v1/history").Records) == 5 })
	admin.run("see their own data alone", seeTheirOwnDataAlone)
	admin.run("see their own invoices alone", seeTheirOwnInvoicesAlone)
	admin.run("see what is left", seeWhatIsLeft)
	admin.run("set a lower cap", setALowerCap)
	admin.run("have a budget for one key", haveABudgetForOneKey)
	admin.run("see every shed", seeEveryShed)
	admin.run("lose a revoked key for good", loseARevokedKey)
	admin.run("get a rule when its wave is due", getARuleInItsWave)
	admin.run("have terms that finance edits and apply keeps", haveTermsThatFinanceEditsAndApplyKeeps)
	admin.run("are suspended and resumed", areSuspendedAndResumed)
	admin.run("are found by external id", areFoundByExternalID)
	admin.run("are deleted in one step", areDeletedInOneStep)
	admin.run("rotate their keys", rotateTheirKeys)
	admin.run("sign up under no other tenant's name", signUpUnderNoOtherTenantsName)
}

func tenantOf(admin user, name string) user {
	return admin.granting(fmt.Sprintf(`{"role":"tenant","tenant":%q}`, name))
}

func seeTheirOwnDataAlone(admin user) {
	u := tenantOf(admin, "contoso")
	for pattern := range routeRoles {
		if !strings.Contains(pattern, "/tenants/{id}") {
			continue
		}
		for _, query := range []string{"", "?verdict=shed", "?limit=0", "?tenant=contoso"} {
			other, none := u.call(strings.Replace(pattern, "{id}", "fabrikam", 1)+query, ""), u.call(strings.Replace(pattern, "{id}", "nobody", 1)+query, "")
			if other.status != none.status || other.body != none.body || other.status != 403 && other.status != 404 {
				u.Errorf("%s%s: another tenant gives %v, and none gives %v", pattern, query, other, none)
			}
		}
	}
	for _, route := range []string{"usage", "history", "limits"} {
		own := "GET /v1/tenants/contoso/" + route
		if body := u.want(200, own, "").body; strings.Contains(body, "fabrikam") || !strings.Contains(body, "contoso") {
			u.Errorf("%s shows %s", route, body)
		}
		if u.want(422, own+"?tenant=fabrikam", "").body != u.want(422, own+"?tenant=nobody", "").body {
			u.Errorf("a filter on %s tells tenants apart", route)
		}
		if u.want(404, "GET /v1/tenants/fabrikam/"+route, "").body != admin.want(404, "GET /v1/tenants/nobody/"+route, "").body {
			u.Errorf("%s of another tenant is not as of none", route)
		}
	}
	theirs := get[books.HistoryPage](admin, "/v1/tenants/fabrikam/history").Records[0]
	if got := get[books.HistoryPage](u, "/v1/tenants/contoso/history?request_id="+theirs.RequestID).Records; len(got) != 0 {
		u.Errorf("another's request id finds %+v", got)
	}
	owner := admin.granting(`{"role":"owner","services":["directory","busy"]}`)
	if rows := get[api.UsagePage](owner, "/v1/usage?by=service").Rows; len(rows) != 1 || rows[0].Get("service") != "directory" {
		u.Errorf("an owner's usage is %+v", rows)
	}
}

// The plan bills none of the four requests, and yet each took from its ceilings.
func seeWhatIsLeft(admin user) {
	l := get[api.TenantLimits](tenantOf(admin, "contoso"), "/v1/tenants/contoso/limits").Limits
	if len(l) != 4 || !slices.Equal(l[0].Holders, []api.Holder{{Application: "web", Credential: "web-1", Used: schemas.Whole(4), Remaining: schemas.Whole(496)}}) ||
		l[1].Rate != 5000 || l[1].Per != "1h" || l[2].Concurrency != 100 || l[2].Scope != "tenant" || l[3].Ceiling != 2000 || l[3].Used.Whole != 12 || l[3].Remaining.Whole != 1988 {
		admin.Errorf("the limits are %+v", l)
	}
}

func setALowerCap(admin user) {
	admin.want(200, "POST /v1/apply?name=thrifty", fmt.Sprintf(`
plans:
  budget:
    limits: {tenant: {name: budget, spend: 500, per: month}, credential: {spend: 9, per: day}}
    price: {currency: EUR, charges: [{name: Calls, unit: "0.40", included: 1}]}
tenants: {thrifty: {plan: budget, applications: {web: {credentials: {web-1: {key_sha256: %x}}}}}}`, sha256.Sum256([]byte("thrifty"))))
	const route = "/v1/tenants/thrifty/cap"
	u := tenantOf(admin, "thrifty")
	for _, amount := range []string{"500.01", "0", "-1", "1,000", ""} {
		u.want(422, "PUT "+route, `{"spend":"`+amount+`"}`)
	}
	admin.want(422, "PUT /v1/tenants/fabrikam/cap", `{"spend":"1"}`) // its plan has no price
	if got := decoded[api.CapReceipt](u.want(200, "PUT "+route, `{"spend":" 1"}`)).Caps; got != (api.Caps{Currency: "EUR", PlanCap: "500.00", OwnCap: "1.00"}) {
		u.Errorf("the caps are %+v", got)
	}
	if e := get[api.AuditPage](admin, "/v1/audit?kind=tenant&id=thrifty").Entries[0]; !strings.Contains(string(e.After), `"own_cap":"1.00"`) {
		u.Errorf("the last entry is %+v", e)
	}
	admin.awaitPropagation("/v1/tenants/thrifty")
	if got := admin.traffic(2, "thrifty", "/v1/users"); got[200] != 2 {
		u.Errorf("the statuses are %v", got)
	}
	if refused := send("GET", admin.gateway+"/mail", "thrifty", ""); refused.status != 429 || !strings.Contains(refused.body, "own-cap") {
		u.Errorf("a request for more than the cap got %v", refused)
	}
	testengines.Eventually(u, "the limits show both requests", func() bool {
		l := get[api.TenantLimits](u, "/v1/tenants/thrifty/limits").Limits
		return len(l) == 2 && len(l[0].Holders) == 1 && l[1].Spend == "1.00" &&
			fmt.Sprint(l[0].Holders[0].Remaining, l[1].Used, l[1].Remaining) == "8.2 0.4 0.6" // only the tenant's month has a call included
	})

	u.want(200, "DELETE "+route, "")
	if l := get[api.TenantLimits](u, "/v1/tenants/thrifty/limits"); l.OwnCap != "" || l.Limits[1].Spend != "500.00" {
		u.Errorf("the limits are %+v", l)
	}
	for i := range 18 {
		u.want(200, "PUT "+route, fmt.Sprintf(`{"spend":"%d"}`, i+2))
	}
	u.want(409, "DELETE "+route, "")
	admin.want(200, "DELETE "+route, "")
}

func haveABudgetForOneKey(admin user) {
	admin.want(200, "POST /v1/apply?name=lab", fmt.Sprintf(`
plans: {lab: {price: {currency: EUR, charges: [{name: Calls, unit: "0.40"}]}}}
tenants: {lab: {plan: lab, applications: {web: {credentials: {intern: {key_sha256: %x}, chief: {key_sha256: %x}}}}}}
rules: {intern: {scope: {tenant: lab, application: web, credential: intern}, limit: {spend: 1, per: month}}}`, sha256.Sum256([]byte("intern")), sha256.Sum256([]byte("chief"))))
	admin.awaitPropagation("/v1/rules/intern")
	admin.traffic(3, "intern", "/v1/users")
	testengines.Eventually(admin, "the shadow rule has marked the third request", func() bool {
		impact := get[api.ImpactReport](admin, "/v1/rules/intern/impact")
		return impact.Requests == 3 && impact.WouldThrottle == 1
	})
	admin.want(200, "POST /v1/rules/intern/promote", "", ifMatch(1))
	admin.awaitPropagation("/v1/rules/intern")
	if intern, chief := admin.traffic(1, "intern", "/v1/users"), admin.traffic(3, "chief", "/v1/users"); intern[429] != 1 || chief[200] != 3 {
		admin.Errorf("the key with the budget got %v, and the other %v", intern, chief)
	}
}

func seeEveryShed(admin user) {
	keys := slices.Repeat([]string{"contoso", "fabrikam"}, 60)
	answers := iter.Mapper[string, answer]{MaxGoroutines: 8}.Map(keys, func(key *string) answer { return send("GET", admin.gateway+"/busy", *key, "") })
	testengines.Eventually(admin, "every record has arrived", func() bool {
		return len(get[books.HistoryPage](admin, "/v1/history?service=busy&limit=1000").Records) == len(keys)
	})
	for _, tenant := range keys[:2] {
		var told, shown []string
		for i, a := range answers {
			if keys[i] == tenant && a.status == 429 && strings.Contains(a.body, "#temporary-reduced-capacity") {
				told = append(told, a.header.Get("X-Request-Id"))
			}
		}
		u := tenantOf(admin, tenant)
		for after := ""; after != "" || shown == nil; {
			page := get[books.HistoryPage](u, "/v1/tenants/"+tenant+"/history?verdict=shed&limit=25&after="+after)
			if len(page.Records) == 0 {
				admin.Fatalf("%s has an empty page of sheds", tenant)
			}
			for _, r := range page.Records {
				shown = append(shown, r.RequestID)
			}
			after = page.Next
		}
		slices.Sort(told)
		if slices.Sort(shown); !slices.Equal(told, shown) {
			admin.Errorf("%s was told of %d sheds, and is shown %d", tenant, len(told), len(shown))
		}
	}
}

func loseARevokedKey(u user) {
	const credential = "/v1/tenants/fabrikam/applications/cli/credentials/one"
	key := decoded[api.NewKey](u.want(201, "POST /v1/tenants/fabrikam/applications/cli/keys", `{"name":"one"}`)).Key
	u.want(409, "POST /v1/tenants/fabrikam/applications/cli/keys", `{"name":"one"}`)
	u.awaitPropagation(credential)
	if got := u.traffic(1, key, "/mail"); got[200] != 1 || strings.Contains(u.want(200, "GET /v1/audit", "").body, key) {
		u.Fatalf("the new key got %v, or is in the audit trail", got)
	}
	u.want(200, "POST "+credential+"/revoke", "")
	testengines.Eventually(u, "the key is refused", func() bool { return u.traffic(1, key, "/mail")[401] == 1 })

	hash := fmt.Sprintf("%X", sha256.Sum256([]byte(key)))
	u.want(422, "POST "+credential+"/rollback?to=1", "", create)
	for _, spelling := range []string{hash, hash[:32] + strings.Repeat("0", 32)} {
		u.want(422, "PUT /v1/tenants/contoso/applications/web/credentials/two", `{"key_sha256":"`+spelling+`"}`, create)
	}
}
