package api_test

import (
	"database/sql"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestTheContosoExample(t *testing.T) {
	const path = "/v1/rules/dir-users-contoso"
	const rule = `{"scope":{"service":"directory","api":"GET /v1/users","tenant":"contoso"},
 "limit":{"rate":10000,"per":"1s","burst":10000},
 "algorithm":"TOKEN_BUCKET", "mode":"SHADOW", "failMode":"OPEN", "priority":100}`
	enforced := func(rule string) string { return strings.Replace(rule, "SHADOW", "ENFORCE", 1) }
	admin := newSite(t)
	u := admin.granting(`{"name":"ci","role":"owner","services":["directory"]}`)

	u.want(428, "PUT "+path, rule)
	u.want(422, "PUT "+path, enforced(rule), create)
	got := u.want(201, "PUT "+path, rule, create)
	if want := `{"ruleId":"dir-users-contoso","version":1,"snapshot":"v3","propagation":"PENDING","mode":"SHADOW"}`; got.body != want || got.header.Get("ETag") != `"1"` {
		t.Fatalf("got %v", got)
	}
	u.awaitPropagation(path)
	for _, stale := range []string{create, ifMatch(7)} {
		got := u.want(412, "PUT "+path, rule, stale)
		if now := decoded[api.Stale[api.RuleView]](got).Current; got.header.Get("ETag") != `"1"` || now.Version != 1 || now.Limit.Rate != 10000 || now.Priority != 100 {
			t.Fatalf("a stale write got %v", got)
		}
	}
	u.want(428, "POST "+path+"/promote", "")
	if got := decoded[api.Receipt](u.want(200, "POST "+path+"/promote", "", ifMatch(1))); got.Version != 2 || got.Mode != "ENFORCE" {
		t.Fatalf("the promotion gave %+v", got)
	}

	// A test cannot outrun 10,000 a second. The rule is tightened as the refusal advises.
	tight := strings.Replace(rule, `"rate":10000,"per":"1s","burst":10000`, `"rate":3,"per":"1h"`, 1)
	u.want(422, "PUT "+path, enforced(tight), ifMatch(2))
	u.want(403, "PUT "+path+"?force=true&reason=why", enforced(tight), ifMatch(2))
	u.want(201, "PUT /v1/rules/tight", strings.Replace(tight, ":100}", ":200}", 1), create)
	u.awaitPropagation("/v1/rules/tight")
	u.traffic(2, "fabrikam", "/v1/users")
	if got := u.traffic(10, "contoso", "/v1/users"); got[200] != 10 {
		t.Fatalf("in shadow the statuses are %v", got)
	}
	u.want(412, "POST /v1/rules/tight/promote", "", ifMatch(2))
	if got := u.want(200, "POST /v1/rules/tight/promote", "", ifMatch(1)); got.header.Get("ETag") != `"2"` {
		t.Fatalf("the promotion gave %v", got)
	}
	u.awaitPropagation("/v1/rules/tight")
	if got := u.traffic(4, "contoso", "/v1/users"); got[429] != 4 {
		t.Fatalf("once promoted the statuses are %v", got)
	}
	testengines.Eventually(t, "every record has arrived", func() bool { return len(get[books.HistoryPage](u, "/v1/history").Records) == 16 })
	report := get[api.ImpactReport](u, "/v1/rules/tight/impact")
	if report.Requests != 10 || report.WouldThrottle != 7 || report.Callers != 1 || len(report.Rows) != 1 || report.Rows[0].Tenant != "contoso" {
		t.Errorf("the impact is %+v", report)
	}
	if got := get[api.RefusalReport](u, "/v1/rules/tight/refusals"); got.Requests != 4 || got.Callers != 1 || got.Rows[0].Tenant != "contoso" {
		t.Errorf("the refusals are %+v", got)
	}
	if entries := get[api.AuditPage](admin, "/v1/audit?id=tight").Entries; len(entries) != 2 || entries[0].Actor != "ci" || entries[0].Action != store.Promoted {
		t.Errorf("the audit trail has %+v", entries)
	}

	admin.want(200, "PUT /v1/enforcement", `{"enforce":false}`)
	admin.awaitPropagation("/v1/settings")
	if got := u.traffic(2, "contoso", "/v1/users"); got[200] != 2 {
		t.Errorf("with enforcement off the statuses are %v", got)
	}

	// This gateway is in no region, and so goes with the last wave.
	admin.want(200, "PUT /v1/settings", twoWaves, anyVersion)
	admin.startRollout("staged", "mail")
	admin.want(200, "PUT /v1/enforcement", `{"enforce":true}`)
	admin.awaitPropagation("/v1/settings")
	u.traffic(3, "contoso", "/mail")
	testengines.Eventually(t, "the requests are there, and not judged", func() bool {
		report := get[api.ImpactReport](admin, "/v1/rules/staged/impact")
		return report.Unreached == 3 && report.Requests == 0
	})
}

// twoProcesses returns the admins of two control planes that share only a database.
func twoProcesses(t *testing.T, db *sql.DB) (admins [2]user) {
	for i := range admins {
		routes := http.NewServeMux()
		plane := must(control.Open(t.Context(), db))
		// Deleting a tenant looks for its grants, which needs no warehouse unless it has some.
		ledger := must(billing.Open(t.Context(), db, &books.Warehouse{}, &proof.Keeper{Retention: &proof.Retention{}}, plane.Rules, billing.Options{}))
		api.Mount(routes, &api.Backend{Control: db, Plane: plane, Ledger: ledger, Auth: api.Authenticator{AdminToken: adminToken, Stored: plane.Tokens}, Now: time.Now, Logger: slog.New(slog.DiscardHandler)})
		server := httptest.NewServer(routes)
		t.Cleanup(server.Close)
		admins[i] = user{T: t, admin: server.URL, token: adminToken}
	}
	admins[0].want(200, "POST /v1/apply", siteConfig)
	return admins
}

func TestOfFiftyEditsWithOneETagOneWins(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		admins := twoProcesses(t, db)
		admins[0].want(201, "PUT /v1/rules/cap", ruleOn("mail", 1), create)
		rates := make([]int, 50)
		for i := range rates {
			rates[i] = i + 1
		}
		answers := iter.Mapper[int, answer]{MaxGoroutines: len(rates)}.Map(rates, func(rate *int) answer {
			return admins[*rate%2].call("PUT /v1/rules/cap", ruleOn("mail", *rate), ifMatch(1))
		})
		now, statuses := get[api.RuleView](admins[1], "/v1/rules/cap"), map[int]int{}
		for i, a := range answers {
			if statuses[a.status]++; (a.status == 200) != (int64(rates[i]) == now.Limit.Rate) || a.header.Get("ETag") != `"2"` {
				t.Errorf("the rate is %d, and the edit to %d got %v", now.Limit.Rate, rates[i], a)
			}
		}
		if entries := get[api.AuditPage](admins[0], "/v1/audit?id=cap").Entries; !maps.Equal(statuses, map[int]int{200: 1, 412: 49}) || len(entries) != 2 {
			t.Errorf("the statuses are %v, with %d audit entries", statuses, len(entries))
		}
	})
}

func TestEveryKindIsConditionalVersionedAndPaged(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		u := twoProcesses(t, db)[0]
		u.want(201, "PUT /v1/tenants/a%2Fb", `{"plan":"free"}`, create)
		for _, k := range []struct{ list, first, second string }{
			{"/v1/rules", ruleOn("mail", 1), ruleOn("mail", 2)},
			{"/v1/plans", `{"limits":{"tenant":{"rate":1,"per":"1s"}}}`, `{"tier":"paid"}`},
			{"/v1/tenants", `{"plan":"free"}`, `{"plan":"team"}`},
			{"/v1/services", `{"hosts":"a.example"}`, `{"hosts":"b.example"}`},
			{"/v1/tenants/a%2Fb/applications", `{}`, `{}`},
			{"/v1/tenants/contoso/applications/web/credentials", `{"cidr":"198.18.0.0/24"}`, `{"cidr":"198.18.1.0/24"}`},
		} {
			path := k.list + "/x%2F%25"
			u.want(404, "GET "+path, "")
			u.want(412, "PUT "+path, k.first, ifMatch(1))
			u.want(201, "PUT "+path, k.first, create)
			first := u.want(200, "GET "+path, "").body
			u.want(200, "PUT "+path+"?reason=why", k.second, ifMatch(1))
			u.want(428, "DELETE "+path, "")
			u.want(412, "DELETE "+path, "", ifMatch(1))
			u.want(200, "DELETE "+path, "", ifMatch(2))
			u.want(422, "POST "+path+"/rollback?to=3", "", create)
			u.want(201, "POST "+path+"/rollback?to=1", "", create)
			u.want(200, "PUT "+path, first, ifMatch(4))
			page := get[api.VersionPage[map[string]any]](u, path+"/versions?limit=3")
			v := slices.Concat(page.Versions, get[api.VersionPage[map[string]any]](u, path+"/versions?after="+page.Next).Versions)
			if len(v) != 5 || v[2].Body != nil || v[3].Reason != "why" || fmt.Sprint(v[0].Body, v[1].Body) != fmt.Sprint(v[4].Body, v[4].Body) {
				t.Errorf("%s has the versions %+v", path, v)
			}
			var paged []api.State
			for after := ""; after != "" || paged == nil; {
				page := get[api.Page[api.State]](u, k.list+"?limit=1&after="+url.QueryEscape(after))
				paged, after = append(paged, page.Items...), page.Next
			}
			if all := get[api.Page[api.State]](u, k.list).Items; !slices.Equal(paged, all) || !slices.ContainsFunc(all, func(s api.State) bool { return s.Version == 5 }) {
				t.Errorf("%s lists %+v, and in pages %+v", k.list, all, paged)
			}
		}

		for _, bad := range []struct {
			status              int
			id, body, condition string
		}{
			{400, "r", `{"scope"`, create}, {422, "r", `null`, create}, {422, "r", `{"limti":{}}`, create},
			{422, "r", `{"limit":{"rate":"1"}}`, create}, {422, "r", ruleOn("nowhere", 1), create},
			{400, "r", ruleOn("mail", 1), "If-Match: 1"}, {400, "%00", ruleOn("mail", 1), create}, {400, "r?reason=%FF", ruleOn("mail", 1), create},
			{422, strings.Repeat("r", 257), ruleOn("mail", 1), create}, {413, "r", strings.Repeat(" ", api.MaxObjectBytes-1) + "{}", create},
		} {
			u.want(bad.status, "PUT /v1/rules/"+bad.id, bad.body, bad.condition)
		}
		u.want(422, "GET /v1/rules?limit=1001", "")
		rule := ruleOn("mail", 1)
		u.want(201, "PUT /v1/rules/largest", rule+strings.Repeat(" ", api.MaxObjectBytes-len(rule)), create)
	})
}

func TestRequestsAsPeopleWriteThem(t *testing.T) {
	u := twoProcesses(t, testengines.SQLite(t))[0]
	const asCurl = "Content-Type: application/x-www-form-urlencoded"
	u.want(200, "PUT /v1/enforcement", `{"enforce":false}`, asCurl)
	u.want(201, "POST /v1/tokens", `{"role":"finance"}`, asCurl)
	u.want(201, "POST /v1/tenants/contoso/applications/web/keys", `{"name":"new"}`, asCurl)
	u.want(201, "PUT /v1/rules/marked", "\uFEFF"+ruleOn("mail", 1), create)

	u.want(422, "POST /v1/apply?dry_run=", "plans: {new: {}}")
	u.want(200, "POST /v1/apply?dry_run", "plans: {new: {}}")
	u.want(404, "GET /v1/plans/new", "")

	for request, allow := range map[string]string{"GET /v1/rule": "", "PUT /v1/rules/": "", "PATCH /v1/rules/marked": "GET, HEAD, PUT, DELETE", "GET /v1/apply": "POST"} {
		got := u.call(request, "")
		if problem := decoded[struct{ Status int }](got); problem.Status != got.status || (got.status == 404) != (allow == "") ||
			got.header.Get("Allow") != allow || got.header.Get("Content-Type") != "application/problem+json" {
			t.Errorf("%s got %v", request, got)
		}
	}
}

func TestARuleThatNamesNothingIsRefused(t *testing.T) {
	u := twoProcesses(t, testengines.SQLite(t))[0]
	u.want(201, "PUT /v1/services/chat", `{"routes":[{"api":"/ask","meters":{"tokens":{}}}]}`, create)
	rule := func(scope, meter string) string {
		return fmt.Sprintf(`{"scope":{%s},"limit":{"rate":1,"per":"1s","meter":%q}}`, scope, meter)
	}
	for body, want := range map[string]string{
		rule(``, "tokns"):                                                       "limit.meter: no route",
		rule(`"service":"mail"`, "tokens"):                                      "limit.meter: no route",
		rule(`"api":"GET /mail"`, "tokens"):                                     "limit.meter: no route",
		rule(`"tenant":""`, ""):                                                 "scope.tenant: an empty name",
		rule(`"tenant":"contoso","application":"wbe"`, ""):                      "has no application",
		rule(`"tenant":"contoso","application":"web","credential":"web-2"`, ""): "has no credential",
	} {
		for _, got := range []answer{u.call("PUT /v1/rules/r", body, create), u.call("POST /v1/apply", siteConfig+"rules: {r: "+body+"}")} {
			if got.status != 422 || !strings.Contains(got.body, want) {
				t.Errorf("%s got %d %s, want %q", body, got.status, got.body, want)
			}
		}
	}
	own := rule(`"tenant":"contoso","application":"web","credential":"web-1"`, "bytes")
	for i, body := range []string{
		own, rule(`"service":"chat","api":"*","tenant":null`, "tokens"), rule(`"tenant":"*","application":"to-come"`, ""),
		rule(`"tenant":"ip:198.18.0.1","application":"anonymous","credential":"anonymous"`, ""),
	} {
		u.want(201, fmt.Sprint("PUT /v1/rules/r", i), body, create)
	}
	// A rule neither holds up a revocation, nor is stuck after it.
	u.want(200, "POST /v1/tenants/contoso/applications/web/credentials/web-1/revoke", "")
	u.want(200, "PUT /v1/rules/r0", strings.Replace(own, `"rate":1`, `"rate":2`, 1), ifMatch(1))
}
