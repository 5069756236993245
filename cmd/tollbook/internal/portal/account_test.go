package portal_test

import (
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/testengines"
)

func (s *site) manageATenant(t *testing.T) {
	const of = "?tenant=leaving"
	s.call(t, "PUT /v1/tenants/leaving", `{"plan":"free","external_id":"cus_leaving"}`, "If-None-Match: *")
	admin, finance := withToken(t, s.Address.Admin, s.Token), withToken(t, s.Address.Admin, s.token(t, `{"role":"finance"}`))
	tenant := s.as(t, "leaving")
	_, ticket, _ := strings.Cut(must(s.PortalLink(t.Context(), "leaving", time.Hour)), "/portal/")
	newVisitor(t, s.Address.Admin).post(403, "sign-in", url.Values{"token": {s.token(t, `{"role":"provisioner"}`)}})

	if found := finance.get(200, "tenants?external_id=cus_leaving", "tenant=leaving"); strings.Contains(found.body, "contoso") {
		t.Error("a search by external id lists other tenants")
	}
	finance.get(200, "tenants?external_id=none", "Nothing matches")
	finance.post(200, "suspension"+of, url.Values{"csrf": {finance.csrf()}, "verb": {"suspend"}}, "Resume the tenant")
	tenant.get(200, "invoices", "This account is suspended")
	finance.post(200, "suspension"+of, url.Values{"csrf": {finance.csrf()}, "verb": {"resume"}}, "The tenant is resumed")
	finance.post(403, "key"+of, url.Values{"csrf": {finance.csrf()}, "application": {"web"}})

	admin.post(200, "key"+of, url.Values{"csrf": {admin.csrf()}, "application": {hostile}, "name": {hostile}, "expires": {"2099-01-01"}}, "tbk_", "2099")
	rotated := admin.post(200, "rotate"+of, url.Values{
		"csrf": {admin.csrf()}, "credential": {url.PathEscape(hostile) + "/" + url.PathEscape(hostile)}, "name": {"next"}, "overlap": {"0s"},
	}, "(expired)")
	if strings.Contains(rotated.body, "<script>") {
		t.Error("a credential's name is not escaped")
	}
	key := regexp.MustCompile(`tbk_\w+`).FindString(rotated.body)
	testengines.Eventually(t, "the new key works", func() bool {
		return fetch(http.DefaultClient, http.MethodGet, s.Address.Gateway+"/v1/orders", "", "X-Api-Key: "+key).status == http.StatusOK
	})

	admin.post(400, "delete-tenant"+of, url.Values{"csrf": {admin.csrf()}, "version": {"3"}})
	admin.post(200, "delete-tenant"+of, url.Values{"csrf": {admin.csrf()}, "version": {"3"}, "sure": {"on"}}, "The tenant is deleted")
	if tenant.signedIn() {
		t.Error("a session outlived its tenant")
	}
	s.call(t, "PUT /v1/tenants/leaving", `{"plan":"free"}`, "If-None-Match: *")
	newVisitor(t, s.Address.Portal).get(403, ticket)
	if tenant.signedIn() || !s.as(t, "leaving").signedIn() {
		t.Error("a later tenant of the name must have sessions of its own, and no other")
	}
}
