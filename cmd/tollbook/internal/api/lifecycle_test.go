package api_test

import (
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

// awaitGate waits until the gateway answers a key with a status, and a body that has a phrase.
func (u user) awaitGate(key string, status int, phrase string) {
	u.Helper()
	testengines.Eventually(u, fmt.Sprintf("the gateway answers %d %s", status, phrase), func() bool {
		got := send("GET", u.gateway+"/v1/users", key, "")
		return got.status == status && strings.Contains(got.body, phrase)
	})
}

func (u user) wantSaid(status int, request, body, phrase string, headers ...string) {
	u.Helper()
	if got := u.want(status, request, body, headers...); !strings.Contains(got.body, phrase) {
		u.Errorf("%s: the answer lacks %q: %s", request, phrase, got.body)
	}
}

func (u user) newKey(tenant, request string) string {
	u.Helper()
	return decoded[api.NewKey](u.want(201, "POST /v1/tenants/"+tenant+"/applications/web/keys", request)).Key
}

func areSuspendedAndResumed(admin user) {
	const file = "tenants: {late: {plan: team, suspended: false, external_id: cus_late}}\nevents: {job: {meters: {seconds: {json: seconds}}}}"
	admin.want(200, "POST /v1/apply?name=late", file)
	key, own := admin.newKey("late", "{}"), tenantOf(admin, "late")
	admin.awaitGate(key, 200, "")
	admin.wantSaid(200, "POST /v1/tenants/late/suspend?reason=unpaid", "", `"already":false`)
	admin.wantSaid(200, "POST /v1/tenants/late/suspend", "", `"already":true`)
	admin.want(404, "POST /v1/tenants/nobody/suspend", "")
	admin.awaitGate(key, 403, "suspended")

	admin.want(200, "POST /v1/apply?name=late", file)
	own.wantSaid(200, "GET /v1/tenants/late/account", "", `"suspended":true`)
	own.want(200, "GET /v1/tenants/late/invoices", "")
	own.wantSaid(200, "GET /v1/tenants/late/estimates/"+time.Now().UTC().Format("2006-01"), "", `"kind":"base"`)
	admin.want(200, "POST /v1/tenants/late/grants", `{"id":"paid-late","amount":"5","currency":"USD"}`)
	admin.want(202, "POST /v1/events", `{"specversion":"1.0","id":"1","source":"jobs","type":"job","subject":"cus_late","data":{"seconds":1}}`,
		"Content-Type: application/cloudevents+json")

	admin.want(200, "POST /v1/tenants/late/resume", "")
	admin.awaitGate(key, 200, "")
	admin.wantSaid(200, "GET /v1/audit?id=late", "", `"action":"suspend"`)
}

func areFoundByExternalID(admin user) {
	for _, id := range []string{"twin-b", "twin-a"} {
		admin.want(201, "PUT /v1/tenants/"+id, `{"plan":"free","external_id":"cus 1&2"}`, create)
	}
	const path = "/v1/tenants?external_id=cus+1%262&limit=1"
	first := get[api.Page[api.TenantView]](admin, path)
	second := get[api.Page[api.TenantView]](admin, path+"&after="+first.Next)
	if first.Items[0].ID != "twin-a" || second.Items[0].ID != "twin-b" || second.Next != "" {
		admin.Errorf("the pages are %+v and %+v", first, second)
	}
	admin.want(200, "DELETE /v1/tenants/twin-a", "", ifMatch(1))
	admin.wantSaid(200, "GET "+path, "", `"items":[{"id":"twin-b"`)
	admin.wantSaid(200, "GET /v1/tenants?external_id=twin-b", "", `"items":[]`)
	admin.want(422, "GET /v1/tenants?external_id=", "")
}

func areDeletedInOneStep(admin user) {
	const tenant, path = "a%2Fb", "/v1/tenants/a%2Fb"
	admin.want(201, "PUT "+path, `{"plan":"team"}`, create)
	key, own := admin.newKey(tenant, `{"name":"k"}`), tenantOf(admin, "a/b")
	admin.want(201, "PUT "+path+"/applications/web/credentials/office", `{"cidr":"198.18.0.0/24"}`, create)
	admin.want(201, "PUT /v1/rules/about-ab", `{"scope":{"tenant":"a/b"},"limit":{"rate":1,"per":"1s"}}`, create)
	admin.awaitGate(key, 200, "")

	admin.wantSaid(422, "DELETE "+path, "", "about-ab", "If-Match: *")
	admin.want(200, "DELETE /v1/rules/about-ab", "", ifMatch(1))
	admin.want(200, "POST "+path+"/grants", `{"id":"gift","amount":"500","currency":"USD"}`)
	admin.wantSaid(409, "DELETE "+path, "", "USD left of its balance", "If-Match: *")
	admin.want(200, "POST "+path+"/grants/gift/revoke?wait_ms=0&reason=leaving", "")
	own.want(200, "GET "+path+"/account", "")

	admin.want(200, "DELETE "+path, "", "If-Match: *")
	admin.awaitGate(key, 401, "not valid")
	own.want(401, "GET "+path+"/invoices", "")
	testengines.Eventually(admin, "its records stay", func() bool {
		return strings.Contains(admin.want(200, "GET /v1/history?tenant="+tenant, "").body, `"allow"`)
	})

	forInvoices := tenantOf(admin, "a/b")
	forInvoices.want(404, "GET "+path+"/account", "")
	admin.wantSaid(201, "PUT "+path, `{"plan":"free"}`, "made again", create)
	own.want(401, "GET "+path+"/account", "")
	forInvoices.want(401, "GET "+path+"/account", "")
	admin.wantSaid(200, "GET "+path+"/applications", "", `"items":[]`)
	admin.want(201, "PUT "+path+"/applications/web", "{}", create)
	admin.wantSaid(422, "POST "+path+"/applications/web/credentials/k/rollback?to=1", "", "revoked", create)
}

func rotateTheirKeys(admin user) {
	const credentials = "/v1/tenants/rotor/applications/web/credentials/"
	admin.want(201, "PUT /v1/tenants/rotor", `{"plan":"free"}`, create)
	for _, expires := range []string{"2020-01-01", "2099-01-01T00:00:00", "01/02/2099", "0001-01-01T00:00:00Z"} {
		admin.want(422, "POST /v1/tenants/rotor/applications/web/keys", `{"expires":"`+expires+`"}`)
	}
	first := admin.newKey("rotor", `{"name":"first","expires":"2099-01-01"}`)
	admin.want(422, "PUT "+credentials+"office", `{"cidr":"198.18.1.0/24","expires":"2099-01-01"}`, create)
	admin.want(404, "POST "+credentials+"none/rotate", "")
	admin.want(409, "POST "+credentials+"first/rotate", `{"name":"first"}`)
	admin.wantSaid(200, "GET "+credentials+"first", "", `"expires":"2099-01-01"`)

	second := decoded[api.RotatedKey](admin.want(201, "POST "+credentials+"first/rotate", `{"name":"second"}`))
	if overlap := time.Until(second.OldExpires); overlap > 24*time.Hour || overlap < 23*time.Hour {
		admin.Errorf("the overlap is %v", overlap)
	}
	admin.awaitGate(second.Key, 200, "")
	admin.awaitGate(first, 200, "")
	if again := decoded[api.RotatedKey](admin.want(201, "POST "+credentials+"first/rotate", `{"overlap":"30d"}`)); !again.OldExpires.Equal(second.OldExpires) {
		admin.Errorf("a second rotation moved the expiry to %v", again.OldExpires)
	}
	admin.want(201, "POST "+credentials+"first/rotate", `{"overlap":"0s"}`)
	admin.awaitGate(first, 401, "has expired")
	admin.awaitGate(second.Key, 200, "")
}
