package api_test

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

func signUp(id, tenant string) string {
	return fmt.Sprintf(`{"id":%q,"tenant":%q,"plan":"free"}`, id, tenant)
}

func TestAProvisionerGainsNothingOfOtherTenants(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		admin := twoProcesses(t, db)[0]
		page, other := admin.granting(`{"role":"provisioner","plans":["free"]}`), admin.granting(`{"role":"provisioner"}`)
		admin.want(422, "POST /v1/tokens", `{"role":"finance","plans":["free"]}`)
		admin.want(201, "PUT /v1/tenants/secret-corp", `{"plan":"team","external_id":"cus_1"}`, create)
		other.want(201, "PUT /v1/tenants/theirs", `{"plan":"team"}`, create)

		for _, terms := range []string{
			`"plan":"team"`, `"plan":[{"plan":"free","from":"2099-01-01"}]`, `"plan":[{"plan":"free"},{"plan":"team","from":"2020-01-01"}]`,
			`"plan":"free","starts":"2015-01-01"`, `"plan":"free","ends":"2099-01-01"`, `"plan":"free","override":{"tenant":{"rate":9,"per":"1s"}}`,
			`"plan":"free","funds":{"USD":{"granted":9,"reached":9}}`, `"plan":"free","applications":{"a":{"credentials":{"n":{"cidr":"198.18.0.0/15"}}}}`,
		} {
			page.want(403, "PUT /v1/tenants/new", "{"+terms+"}", create)
		}
		page.want(403, "POST /v1/signups", `{"id":"1","tenant":"new","plan":"team"}`)
		page.want(422, "POST /v1/signups", `{"id":"1","tenant":"new","plan":"free","starts":"2015-01-01"}`)
		for _, bad := range []string{signUp("", "new"), signUp("1", ""), signUp("1", "ip:198.18.0.1"), `{"id":"1","tenant":"a\u0000","plan":"free"}`} {
			page.want(422, "POST /v1/signups", bad)
		}
		for _, got := range []answer{
			page.want(409, "PUT /v1/tenants/new", `{"plan":"free","external_id":"cus_1"}`, create),
			page.want(409, "PUT /v1/tenants/new", `{"plan":"free","external_id":"contoso"}`, create),
			page.want(409, "PUT /v1/tenants/cus_1", `{"plan":"free"}`, create),
			page.want(412, "PUT /v1/tenants/contoso", `{"plan":"free"}`, create),
			page.want(403, "PUT /v1/tenants/contoso", `{"plan":"free"}`, ifMatch(1)),
			page.want(409, "POST /v1/signups", signUp("1", "contoso")),
		} {
			if strings.Contains(got.body, "secret-corp") || strings.Contains(got.body, "team") || got.header.Get("ETag") != "" {
				t.Errorf("a provisioner is shown %v", got)
			}
		}
		none := page.want(403, "POST /v1/tenants/nobody/applications/web/keys", "").body
		for _, tenant := range []string{"contoso", "theirs"} {
			if got := page.want(403, "POST /v1/tenants/"+tenant+"/applications/web/keys", `{"name":"web-1"}`).body; got != none {
				t.Errorf("%s gives %s, and no tenant gives %s", tenant, got, none)
			}
		}

		page.want(201, "PUT /v1/tenants/new", `{"plan":"free","name":"New","external_id":"cus_2","timezone":"Asia/Tokyo"}`, create)
		page.want(403, "PUT /v1/tenants/new", `{"plan":"free"}`, ifMatch(1))
		admin.want(200, "POST /v1/tenants/new/suspend", "")
		page.newKey("new", `{"name":"k"}`)
		page.want(409, "POST /v1/tenants/new/applications/web/keys", `{"name":"k"}`)
	})
}

func TestASignUpThatIsRetriedMakesOneTenantAndOneKey(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		admins := twoProcesses(t, db)
		admin, token := admins[0], admins[0].granting(`{"role":"provisioner"}`).token
		pages := admins
		pages[0].token, pages[1].token = token, token
		answers := iter.Mapper[int, answer]{MaxGoroutines: 8}.Map([]int{0, 1, 0, 1, 0, 1, 0, 1}, func(i *int) answer {
			return pages[*i].call("POST /v1/signups", signUp("order-1", "acme"))
		})
		key, made := decoded[api.SignedUp](answers[0]).Key, 0
		for _, a := range answers {
			up := decoded[api.SignedUp](a)
			if !up.Already {
				made++
			}
			if a.status != 201 || up.Key != key {
				t.Errorf("got %v, after the key %s", a, key)
			}
		}
		if keys := get[api.Page[api.CredentialView]](admin, "/v1/tenants/acme/applications/default/credentials").Items; made != 1 || len(keys) != 1 {
			t.Errorf("%d sign-ups made %d keys", made, len(keys))
		}
		pages[0].want(409, "POST /v1/signups", signUp("order-2", "acme"))
		pages[0].want(409, "POST /v1/signups", signUp("order-1", "acme-2"))
		admin.want(409, "POST /v1/signups", signUp("order-1", "acme"))
		admin.want(200, "POST /v1/tenants/acme/applications/default/credentials/key-1/revoke", "")
		pages[0].wantSaid(409, "POST /v1/signups", signUp("order-1", "acme"), "revoked")

		pages[0].want(201, "POST /v1/signups", signUp("order-3", "slow"))
		must(db.Exec(`UPDATE signups SET time_us = time_us - 86400000001`))
		pages[0].wantSaid(409, "POST /v1/signups", signUp("order-3", "slow"), "24 hours")
	})
}

func signUpUnderNoOtherTenantsName(admin user) {
	page := admin.granting(`{"role":"provisioner"}`)
	up := decoded[api.SignedUp](page.want(201, "POST /v1/signups", signUp("1", "brief")))
	admin.awaitGate(up.Key, 200, "")
	admin.want(200, "DELETE /v1/tenants/brief", "", ifMatch(1))
	page.want(409, "POST /v1/signups", signUp("2", "brief"))
	admin.want(201, "PUT /v1/tenants/brief", `{"plan":"free"}`, create)
	page.want(403, "POST /v1/tenants/brief/applications/web/keys", "")

	admin.want(200, "POST /v1/apply?name=unlisted", "identity: {default_plan: free}\nevents: {job: {meters: {seconds: {json: seconds}}}}")
	admin.want(202, "POST /v1/events", `{"specversion":"1.0","id":"2","source":"jobs","type":"job","subject":"unlisted","data":{"seconds":1}}`,
		"Content-Type: application/cloudevents+json")
	testengines.Eventually(admin, "the event has arrived", func() bool { return strings.Contains(admin.want(200, "GET /v1/usage?by=tenant", "").body, "unlisted") })
	page.want(409, "POST /v1/signups", signUp("3", "unlisted"))
	page.want(409, "POST /v1/signups", `{"id":"3","tenant":"fresh","plan":"free","external_id":"unlisted"}`)
	page.want(201, "POST /v1/signups", signUp("3", "fresh"))
}
