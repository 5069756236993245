package api_test

import (
	"database/sql"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/internal/testengines"
)

// routeRoles lists every route, and who may use it besides admins.
var routeRoles = map[string]string{
	"GET /v1/rules":                "owner",
	"GET /v1/rules/{id}":           "owner",
	"PUT /v1/rules/{id}":           "owner",
	"DELETE /v1/rules/{id}":        "owner",
	"GET /v1/rules/{id}/versions":  "owner",
	"GET /v1/rules/{id}/impact":    "owner",
	"GET /v1/rules/{id}/refusals":  "owner",
	"POST /v1/rules/{id}/rollback": "owner",
	"POST /v1/rules/{id}/promote":  "owner",

	"GET /v1/rollouts":                     "owner",
	"GET /v1/rollouts/{rollout}":           "owner",
	"POST /v1/rollouts/{rollout}/pause":    "owner",
	"POST /v1/rollouts/{rollout}/resume":   "owner",
	"POST /v1/rollouts/{rollout}/rollback": "owner",

	"GET /v1/services":                "owner",
	"GET /v1/services/{id}":           "owner",
	"PUT /v1/services/{id}":           "owner",
	"DELETE /v1/services/{id}":        "owner",
	"GET /v1/services/{id}/versions":  "owner",
	"POST /v1/services/{id}/rollback": "owner",

	"GET /v1/plans":                "finance",
	"GET /v1/plans/{id}":           "finance",
	"PUT /v1/plans/{id}":           "",
	"DELETE /v1/plans/{id}":        "",
	"GET /v1/plans/{id}/versions":  "finance",
	"POST /v1/plans/{id}/rollback": "",

	"GET /v1/tenants":                "finance",
	"GET /v1/tenants/{id}":           "finance",
	"PUT /v1/tenants/{id}":           "provisioner",
	"POST /v1/tenants/{id}/suspend":  "finance",
	"POST /v1/tenants/{id}/resume":   "finance",
	"POST /v1/signups":               "provisioner",
	"DELETE /v1/tenants/{id}":        "",
	"GET /v1/tenants/{id}/versions":  "finance",
	"POST /v1/tenants/{id}/rollback": "",
	"GET /v1/tenants/{id}/usage":     "finance tenant",
	"GET /v1/tenants/{id}/history":   "finance tenant",
	"GET /v1/tenants/{id}/limits":    "finance tenant",

	"GET /v1/tenants/{id}/keys":                 "finance tenant",
	"GET /v1/tenants/{id}/spend/{period}":       "finance tenant",
	"GET /v1/tenants/{id}/lines/{line}/records": "finance tenant",
	"GET /v1/lines/{line}/records":              "finance",

	"GET /v1/tenants/{id}/account":            "finance tenant",
	"GET /v1/tenants/{id}/episodes":           "finance tenant",
	"GET /v1/tenants/{id}/estimates/{period}": "finance tenant",
	"POST /v1/tenants/{id}/links":             "finance tenant",
	"PUT /v1/tenants/{id}/cap":                "finance tenant",
	"DELETE /v1/tenants/{id}/cap":             "finance tenant",
	"POST /v1/links":                          "owner finance",

	"GET /v1/tenants/{id}/applications":                         "",
	"GET /v1/tenants/{id}/applications/{application}":           "",
	"PUT /v1/tenants/{id}/applications/{application}":           "",
	"DELETE /v1/tenants/{id}/applications/{application}":        "",
	"GET /v1/tenants/{id}/applications/{application}/versions":  "",
	"POST /v1/tenants/{id}/applications/{application}/rollback": "",
	"POST /v1/tenants/{id}/applications/{application}/keys":     "provisioner tenant",

	"GET /v1/tenants/{id}/applications/{application}/credentials":                        "",
	"GET /v1/tenants/{id}/applications/{application}/credentials/{credential}":           "",
	"PUT /v1/tenants/{id}/applications/{application}/credentials/{credential}":           "",
	"DELETE /v1/tenants/{id}/applications/{application}/credentials/{credential}":        "",
	"GET /v1/tenants/{id}/applications/{application}/credentials/{credential}/versions":  "",
	"POST /v1/tenants/{id}/applications/{application}/credentials/{credential}/rollback": "",
	"POST /v1/tenants/{id}/applications/{application}/credentials/{credential}/revoke":   "tenant",
	"POST /v1/tenants/{id}/applications/{application}/credentials/{credential}/rotate":   "tenant",

	"GET /v1/exports":                 "finance",
	"GET /v1/tenants/{id}/exports":    "finance tenant",
	"GET /v1/pushes":                  "finance",
	"POST /v1/periods/{period}/push":  "finance",
	"GET /v1/webhooks":                "finance",
	"POST /v1/webhooks/retry":         "finance",
	"POST /v1/webhooks/{event}/retry": "finance",

	"GET /v1/periods":                 "finance",
	"GET /v1/periods/{period}":        "finance",
	"GET /v1/periods/{period}/pushes": "finance",
	"GET /v1/directory":               "finance",
	"GET /v1/search":                  "finance",
	"GET /v1/attention":               "finance",
	"GET /v1/reconcile/file":          "finance",

	"GET /v1/settings":            "",
	"PUT /v1/settings":            "",
	"GET /v1/settings/versions":   "",
	"POST /v1/settings/rollback":  "",
	"GET /v1/enforcement":         "owner",
	"PUT /v1/enforcement":         "",
	"POST /v1/apply":              "",
	"GET /v1/audit":               "owner",
	"GET /v1/tokens":              "",
	"POST /v1/tokens":             "",
	"POST /v1/tokens/{id}/revoke": "",

	"GET /v1/usage":                    "owner finance",
	"GET /v1/history":                  "owner finance",
	"GET /v1/verify":                   "finance",
	"GET /v1/reconcile":                "finance",
	"GET /v1/streams":                  "finance",
	"POST /v1/streams/{stream}/waive":  "",
	"GET /v1/streams/lost":             "finance",
	"GET /v1/waivers":                  "finance",
	"GET /v1/rights":                   "",
	"POST /v1/rights/{stream}/release": "",
	"POST /v1/waivers":                 "",
	"GET /v1/waivers/policy":           "finance",
	"PUT /v1/waivers/policy":           "",
	"GET /v1/deadletters":              "",
	"POST /v1/deadletters/redrive":     "",
	"GET /v1/shards":                   "",
	"POST /v1/shards/{shard}/replace":  "",
	"POST /v1/replays":                 "",
	"POST /v1/imports":                 "",
	"POST /v1/events/imports":          "",
	"POST /v1/backups":                 "",
	"POST /v1/events":                  "ingest",

	"POST /v1/periods/{period}/close":    "finance",
	"GET /v1/periods/{period}/preview":   "finance",
	"POST /v1/periods/{period}/preview":  "finance",
	"GET /v1/numbering":                  "finance",
	"POST /v1/numbering/confirm":         "finance",
	"GET /v1/invoices":                   "finance",
	"GET /v1/invoices/{number}":          "finance",
	"POST /v1/invoices/{number}/credits": "finance",
	"POST /v1/invoices/{number}/void":    "finance",
	"GET /v1/lines/{line}":               "finance",
	"GET /v1/tenants/{id}/invoices":      "finance tenant",
	"GET /v1/tenants/{id}/lines/{line}":  "finance tenant",

	"GET /v1/statement":              "finance",
	"GET /v1/tenants/{id}/statement": "finance tenant",
	"GET /v1/tenants/{id}/terms":     "finance tenant",
	"POST /v1/tenants/{id}/plan":     "finance",
	"PUT /v1/tenants/{id}/contracts": "finance",

	"GET /v1/exclusions":                          "finance",
	"POST /v1/exclusions":                         "finance",
	"POST /v1/exclusions/{id}/withdraw":           "finance",
	"GET /v1/balances":                            "finance",
	"GET /v1/tenants/{id}/balance":                "finance tenant",
	"GET /v1/tenants/{id}/balance/history":        "finance tenant",
	"POST /v1/tenants/{id}/grants":                "finance",
	"POST /v1/tenants/{id}/grants/{grant}/revoke": "finance",

	"GET /v1/fleet":                     "",
	"GET /v1/nodes":                     "",
	"PUT /v1/nodes/{stream}":            "node",
	"POST /v1/enforcement/exchange":     "node",
	"GET /v1/snapshot":                  "node",
	"PUT /v1/streams/{stream}":          "node",
	"GET /v1/streams/{stream}/verified": "node",
}

// operations returns the document that the handlers make, and its operations by pattern.
func operations(t *testing.T) (*huma.OpenAPI, map[string]*huma.Operation) {
	doc := api.Mount(http.NewServeMux(), &api.Backend{Plane: must(control.Open(t.Context(), testengines.SQLite(t)))}).OpenAPI()
	ops := map[string]*huma.Operation{}
	for _, item := range doc.Paths {
		for _, op := range []*huma.Operation{item.Get, item.Head, item.Put, item.Post, item.Patch, item.Delete, item.Options, item.Trace} {
			if op != nil {
				ops[op.Method+" "+op.Path] = op
			}
		}
	}
	return doc, ops
}

func wantValid(t *testing.T, doc *huma.OpenAPI, what string, media *huma.MediaType, mode huma.ValidateMode, body string) {
	t.Helper()
	var value any
	if media == nil || json.Unmarshal([]byte(body), &value) != nil {
		t.Errorf("%s: the document has no such content as %.200s", what, body)
		return
	}
	var result huma.ValidateResult
	if huma.Validate(doc.Components.Schemas, media.Schema, huma.NewPathBuffer(nil, 0), mode, value, &result); len(result.Errors) > 0 {
		t.Errorf("%s is not as the document says: %v", what, result.Errors)
	}
}

// TestEveryRouteWithEveryRole also holds each JSON answer against the OpenAPI document.
func TestEveryRouteWithEveryRole(t *testing.T) {
	doc, ops := operations(t)
	for pattern := range ops {
		if _, listed := routeRoles[pattern]; !listed {
			t.Errorf("%s is missing from routeRoles", pattern)
		}
	}
	admin := newSite(t)
	admin.want(200, "PUT /v1/settings", twoWaves, ifMatch(2))
	admin.want(201, "PUT /v1/rules/cap", ruleOn("directory", 5), create)
	rollout := admin.startRollout("staged", "directory")
	admin.want(200, "POST /v1/periods/2015-05/close", "")
	users := map[string]user{
		"admin": admin.granting(`{"role":"admin"}`), "finance": admin.granting(`{"role":"finance"}`), "node": admin.granting(`{"role":"node"}`),
		"owner": admin.granting(`{"role":"owner","services":["directory"]}`), "tenant": admin.granting(`{"role":"tenant","tenant":"contoso"}`),
		"ingest": admin.granting(`{"role":"ingest"}`), "nobody": {T: t, admin: admin.admin, token: "tbt_unknown"},
		"provisioner": admin.granting(`{"role":"provisioner"}`),
	}
	users["provisioner"].want(201, "POST /v1/signups", signUp("1", "signed-up"))
	fill := strings.NewReplacer("{rollout}/rollback", rollout+"/rollback", "{rollout}", rollout,
		"rules/{id}", "rules/cap", "services/{id}", "services/directory", "plans/{id}", "plans/team", "{id}", "contoso",
		"{application}", "web", "{credential}", "other", "{stream}", "none",
		"{period}", "2015-05", "{number}", "INV-000001", "{line}", "INV-000001.2", "/rollback", "/rollback?to=1",
		"/exports", "/exports?period=2015-05", "{event}", "none", "{grant}", "none",
		"/verify", "/verify?wait_ms=0", "/reconcile/file", "/reconcile/file?wait_ms=0", "/reconcile", "/reconcile?wait_ms=0", "/backups", "/backups?refused=1")
	for _, pattern := range slices.Sorted(maps.Keys(routeRoles)) {
		op := ops[pattern]
		if op == nil {
			t.Fatalf("there is no route %s", pattern)
		}
		for role, u := range users {
			// Writes are stale, so that each finds things as they were.
			got := u.call(fill.Replace(pattern), "{}", ifMatch(99))
			if role == "provisioner" && strings.Contains(routeRoles[pattern], role) {
				// It may neither edit a tenant nor reach one that it did not make.
				got = u.call(fill.Replace(strings.Replace(pattern, "{id}", "signed-up", 1)), "{}", create)
			}
			refusal := http.StatusForbidden
			if role == "nobody" {
				refusal = http.StatusUnauthorized
			}
			if role != "admin" && !slices.Contains(strings.Fields(routeRoles[pattern]), role) {
				if got.status != refusal {
					t.Errorf("%s as %s: got %d, want %d", pattern, role, got.status, refusal)
				}
				continue
			}
			missing := strings.Contains(pattern, "{credential}") || strings.Contains(pattern, "{stream}")
			if got.status == 401 || got.status == 403 || got.status >= 500 || op.Method == "GET" && !missing && got.status != 200 {
				t.Errorf("%s as %s: got %d: %.300s", pattern, role, got.status, got.body)
			}
			if kind, response := got.header.Get("Content-Type"), op.Responses[strconv.Itoa(got.status)]; response != nil && strings.HasSuffix(kind, "json") && response.Content[kind].Schema != nil {
				wantValid(t, doc, pattern, response.Content[kind], huma.ModeReadFromServer, got.body)
			} else if response == nil && (got.status < 300 || got.status == 412) {
				t.Errorf("%s: the document lacks status %d", pattern, got.status)
			}
		}
	}
	// The allocator's route is an upgrade, served beside the API, and only a node's.
	for role, u := range users {
		if got := u.call("GET "+leasewire.Path, ""); (got.status == http.StatusUnauthorized) == (role == "node") {
			t.Errorf("leases as %s: got %d", role, got.status)
		}
	}
	for pattern, body := range map[string]string{
		"PUT /v1/rules/{id}": ruleOn("mail", 1), "PUT /v1/tenants/{id}": `{"plan":"team","override":{"tenant":{"rate":1,"per":"1s"}}}`,
		"PUT /v1/settings": `{"shadow_for":"1m","trusted_proxies":"10.0.0.0/8","rollout":{"waves":["eu",["us","ap"]],"duration":"1h"}}`,
	} {
		wantValid(t, doc, pattern, ops[pattern].RequestBody.Content["application/json"], huma.ModeWriteToServer, body)
	}
}

func TestAnOwnerTouchesOnlyTheirServices(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		admins := twoProcesses(t, db)
		admin, owner := admins[0], admins[1]
		owner.token = admin.granting(`{"name":"ci","role":"owner","services":["directory"]}`).token
		admin.want(201, "PUT /v1/rules/theirs", ruleOn("mail", 7), create)
		admin.want(201, "PUT /v1/rules/moved", ruleOn("mail", 7), create)
		admin.want(200, "PUT /v1/rules/moved", ruleOn("directory", 1), ifMatch(1))

		for _, rule := range []string{ruleOn("mail", 1), ruleOn("*", 1), `{"limit":{"rate":1,"per":"1s"}}`} {
			owner.want(403, "PUT /v1/rules/new", rule, create)
			owner.want(403, "PUT /v1/rules/moved", rule, ifMatch(2))
		}
		owner.want(403, "POST /v1/rules/moved/rollback?to=1", "", ifMatch(2))
		for _, request := range []string{
			"GET /v1/rules/theirs", "PUT /v1/rules/theirs", "DELETE /v1/rules/theirs", "POST /v1/rules/theirs/promote", "GET /v1/rules/theirs/impact",
			"GET /v1/rules/theirs/refusals", "GET /v1/rules/theirs?deleted=true", "GET /v1/rules?service=mail&deleted=true",
			"GET /v1/rules?service=mail", "GET /v1/services/mail", "GET /v1/usage?service=mail", "GET /v1/history?service=mail",
		} {
			owner.want(403, request, ruleOn("directory", 1), ifMatch(1))
			owner.want(403, request, ruleOn("directory", 1), create)
		}
		owner.want(404, "GET /v1/rules/theirs/versions", "")
		owner.want(200, "PUT /v1/rules/moved", ruleOn("directory", 2), ifMatch(2))
		for _, path := range []string{"/v1/rules", "/v1/services", "/v1/audit", "/v1/rules/moved/versions"} {
			if body := owner.want(200, "GET "+path, "").body; strings.Contains(body, "mail") || strings.Contains(body, "contoso") || !strings.Contains(body, "directory") {
				t.Errorf("%s shows an owner %s", path, body)
			}
		}
		owner.want(403, "PUT /v1/services/directory", `{"routes":[{"api":"GET /mail","cost":9}]}`, ifMatch(1))
		owner.want(200, "PUT /v1/services/directory", `{"routes":[{"api":"GET /v1/users"}],"capacity":{"concurrency":9}}`, ifMatch(1))

		var stored int
		if err := db.QueryRow(`SELECT count(*) FROM tokens WHERE sha256 = $1`, owner.token).Scan(&stored); err != nil || stored != 0 ||
			strings.Contains(admin.want(200, "GET /v1/audit", "").body, owner.token) {
			t.Errorf("the token is kept in clear (%v)", err)
		}
		admin.want(200, "POST /v1/tokens/ci/revoke", "")
		owner.want(401, "GET /v1/rules", "")
		admin.want(409, "POST /v1/tokens", `{"name":"ci","role":"admin"}`)
	})
}
