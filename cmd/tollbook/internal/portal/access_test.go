package portal_test

import (
	"encoding/csv"
	"html"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
)

// visitor has cookies, and no browser.
type visitor struct {
	testing.TB
	via    *http.Client
	origin string
}

func newVisitor(t testing.TB, origin string) visitor {
	return visitor{t, &http.Client{Jar: must(cookiejar.New(nil))}, origin}
}

func withToken(t *testing.T, origin, token string) visitor {
	v := newVisitor(t, origin)
	v.post(200, "sign-in", url.Values{"token": {token}})
	return v
}

func (s *site) as(t testing.TB, tenant string) visitor {
	v := newVisitor(t, s.Address.Portal)
	fetch(v.via, http.MethodGet, must(s.PortalLink(t.Context(), tenant, time.Minute)), "")
	return v
}

func (v visitor) want(status int, got answer, page string, phrases []string) answer {
	v.Helper()
	if got.status != status || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(html.UnescapeString(got.body), p) }) {
		v.Fatalf("%s: got %d, want %d and %q:\n%s", page, got.status, status, phrases, got.body)
	}
	return got
}

func (v visitor) get(status int, page string, phrases ...string) answer {
	v.Helper()
	return v.want(status, fetch(v.via, http.MethodGet, v.origin+"/portal/"+page, ""), page, phrases)
}

func (v visitor) post(status int, page string, form url.Values, phrases ...string) answer {
	v.Helper()
	return v.want(status, fetch(v.via, http.MethodPost, v.origin+"/portal/"+page, form.Encode(), "Content-Type: application/x-www-form-urlencoded"), page, phrases)
}

func (v visitor) csrf() string {
	return regexp.MustCompile(`name="csrf" value="(\w+)"`).FindStringSubmatch(v.get(404, "nowhere").body)[1]
}

func (v visitor) signedIn() bool {
	return fetch(v.via, http.MethodGet, v.origin+"/portal/nowhere", "").path != "/portal/sign-in"
}

func (s *site) tenantPages() []string {
	return []string{
		"usage?", "spend?", "keys?", "limits?", "balance?", "terms?", "refusals?", "requests?", "request?id=" + s.shed[0], "invoices?", "invoice?period=" + s.period(),
		"usage?format=csv", "refusals?format=csv", "requests?format=csv",
	}
}

func (s *site) keepTenantsApart(t *testing.T) {
	token := s.token(t, `{"role":"tenant","tenant":"fabrikam"}`)
	for _, v := range []visitor{withToken(t, s.Address.Admin, token), s.as(t, "fabrikam")} {
		for _, page := range s.tenantPages() {
			if own := v.get(200, page).body; regexp.MustCompile(`(?i)contoso|shop|INV-|gw-1|alert`).MatchString(own) {
				t.Errorf("%s shows fabrikam:\n%s", page, own)
			}
			if theirs, none := v.get(404, page+"&tenant=contoso"), v.get(404, page+"&tenant=nobody"); theirs.body != none.body {
				t.Errorf("%s tells a tenant that exists from one that does not", page)
			}
		}
		for _, page := range []string{"document?number=INV-000002", "line?id=INV-000002.2", "line?id=INV-000002.2&format=csv"} {
			v.get(404, page)
			v.get(404, page+"&tenant=contoso")
		}
	}
	s.as(t, "contoso").get(200, "request?id="+s.shed[0], "No request has this id")
}

var staffPages = map[string]string{
	"rules": "owner", "rule?id=search-trial": "owner", "rollouts": "owner", "audit": "owner", "fleet": "", "sign-up": "", "contract?tenant=contoso": "finance",
	"overview": "finance", "tenants": "finance", "account?tenant=contoso": "finance", "balances": "finance", "exclusions": "finance", "periods": "finance", "lost": "finance", "stripe?period=MONTH": "finance", "period?period=MONTH": "finance", "compare?period=MONTH": "finance", "report?period=MONTH&format=xlsx": "finance",
	"export?period=MONTH&format=focus": "finance", "usage?tenant=contoso": "finance tenant", "invoices?tenant=contoso": "finance tenant",
}

func (s *site) keepRolesApart(t *testing.T) {
	for role, grant := range map[string]string{
		"owner": `{"role":"owner","services":["orders"]}`, "finance": `{"role":"finance"}`, "tenant": `{"role":"tenant","tenant":"contoso"}`,
	} {
		v := withToken(t, s.Address.Admin, s.token(t, grant))
		for page, roles := range staffPages {
			status := 403
			if strings.Contains(roles, role) {
				status = 200
			}
			if got := v.get(status, strings.Replace(page, "MONTH", s.period(), 1)); role == "owner" && strings.Contains(got.body, "alert(1)") {
				t.Errorf("%s shows an owner another's service", page)
			}
		}
		v.post(403, "promote", url.Values{"csrf": {v.csrf()}, "id": {hostile}, "version": {"1"}})
		if role != "finance" {
			v.post(403, "close", url.Values{"csrf": {v.csrf()}, "period": {"2015-05"}, "sure": {"on"}})
		}
	}
	newVisitor(t, s.Address.Admin).post(403, "sign-in", url.Values{"token": {s.token(t, `{"role":"node"}`)}})
}

func (s *site) serveOnlyTenants(t *testing.T) {
	v, stranger := s.as(t, "contoso"), newVisitor(t, s.Address.Portal)
	for page, roles := range staffPages {
		if !strings.Contains(roles, "tenant") {
			v.get(404, page)
		}
	}
	stranger.post(403, "sign-in", url.Values{"token": {s.Token}})
	_, ticket, _ := strings.Cut(must(s.PortalLink(t.Context(), "", time.Minute)), "/portal/")
	stranger.get(403, ticket)
	// An admin's session is no good here, whatever its cookie is called.
	cookie := withToken(t, s.Address.Admin, s.Token).via.Jar.Cookies(must(url.Parse(s.Address.Admin + "/portal/")))[0]
	if got := fetch(http.DefaultClient, http.MethodGet, s.Address.Portal+"/portal/usage?tenant=contoso", "", "Cookie: tollbook_tenant="+cookie.Value); got.path != "/portal/sign-in" {
		t.Errorf("an admin's session reaches %s", got.path)
	}

	tenant := s.token(t, `{"role":"tenant","tenant":"contoso"}`)
	for _, c := range []struct {
		token, path string
		status      int
	}{
		{tenant, "/v1/tenants/contoso/episodes", 200}, {tenant, "/v1/tenants/contoso/invoices", 200}, {tenant, "/v1/tenants/fabrikam/usage", 404},
		{tenant, "/v1/usage", 404}, {tenant, "/v1/tenants/contoso", 404}, {tenant, "/metrics", 404},
		{s.Token, "/v1/tenants/contoso/usage", 401}, {s.Token, "/v1/tokens", 401}, {"", "/v1/tenants/contoso/usage", 401},
	} {
		if got := fetch(http.DefaultClient, http.MethodGet, s.Address.Portal+c.path, "", "Authorization: Bearer "+c.token); got.status != c.status {
			t.Errorf("%s: got %d, want %d", c.path, got.status, c.status)
		}
	}
	for _, path := range []string{"/v1/tenants/contoso/history", "/v1/tenants/contoso/lines/INV-000002.2"} {
		private := regexp.MustCompile(`gw-1|search-trial`)
		own := fetch(http.DefaultClient, http.MethodGet, s.Address.Portal+path, "", "Authorization: Bearer "+tenant)
		if own.status != 200 || private.MatchString(own.body) || !private.MatchString(s.call(t, "GET "+path, "")) {
			t.Errorf("%s should name nodes and shadow rules to staff alone; a tenant gets %.500s", path, own.body)
		}
	}
	s.importLog(t, logLines(1001, "192.0.2.1", "/v1/orders", 200, time.Date(2013, 1, 10, 0, 0, 0, 0, time.UTC), time.Second))
	long := fetch(http.DefaultClient, http.MethodGet, s.Address.Portal+"/v1/tenants/contoso/history?period=2013-01&limit=10000", "", "Authorization: Bearer "+tenant)
	if page := decoded[books.HistoryPage](long.body); len(page.Records) != 1000 || page.Next == "" {
		t.Errorf("a page has %d records, and the next is %q", len(page.Records), page.Next)
	}
	for path := range decoded[struct{ Paths map[string]struct{} }](fetch(http.DefaultClient, http.MethodGet, s.Address.Portal+"/openapi.json", "").body).Paths {
		if !strings.HasPrefix(path, "/v1/tenants/{id}/") {
			t.Errorf("the public has the route %s", path)
		}
	}
}

func (s *site) endSessions(t *testing.T) {
	token := s.token(t, `{"name":"website","role":"finance"}`)
	link := must(client.Call[api.Link](t.Context(), must(client.New(s.Address.Admin, token)), client.Request{Method: http.MethodPost, Path: "/tenants/contoso/links"}))
	_, ticket, _ := strings.Cut(link.URL, "/portal/")
	direct, linked := withToken(t, s.Address.Admin, token), newVisitor(t, s.Address.Admin)
	linked.get(200, ticket, "Contoso Ltd")
	linked.get(403, "periods") // the link has the tenant's role, and not its maker's
	s.call(t, "POST /v1/tokens/website/revoke", "")
	if direct.signedIn() || linked.signedIn() {
		t.Error("a session outlived its token")
	}
	direct.get(200, "periods", "Your session has ended", `value="/portal/periods"`)
	linked.get(403, ticket, "That link has expired")

	v := withToken(t, s.Address.Admin, s.Token)
	at := must(url.Parse(v.origin + "/portal/"))
	cookies := v.via.Jar.Cookies(at)
	v.post(200, "sign-out", url.Values{"csrf": {v.csrf()}})
	if v.via.Jar.SetCookies(at, cookies); v.signedIn() {
		t.Error("a copy of the cookie outlived the sign-out")
	}
}

func (s *site) refuseForgedForms(t *testing.T) {
	v, other := withToken(t, s.Address.Admin, s.Token), withToken(t, s.Address.Admin, s.Token)
	for _, csrf := range []string{"", other.csrf()} {
		for _, page := range []string{"promote", "steer", "close", "sign-out"} {
			v.post(403, page, url.Values{"csrf": {csrf}}, "nothing was done")
		}
	}
	v.via.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	for next, want := range map[string]string{
		"/portal/audit?actor=serve": "/portal/audit?actor=serve", "//localhost/": "/portal/", `/portal/../\localhost`: "/portal/", "http://localhost/portal/x": "/portal/",
	} {
		got := v.post(303, "sign-in", url.Values{"token": {s.Token}, "next": {next}})
		if cookie := must(http.ParseSetCookie(got.header.Get("Set-Cookie"))); got.header.Get("Location") != want || !cookie.HttpOnly || cookie.SameSite != http.SameSiteLaxMode {
			t.Errorf("a sign-in for %q gives %v", next, got.header)
		}
	}
	for _, page := range []string{"audit", "document?tenant=contoso&number=INV-000002"} {
		if policy := v.get(200, page).header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none';") || strings.Contains(policy, "unsafe") {
			t.Errorf("%s has the policy %q", page, policy)
		}
	}
}

func (s *site) download(t *testing.T) {
	rows := func(v visitor, page string) [][]string {
		return must(csv.NewReader(strings.NewReader(v.get(200, page+"&format=csv").body)).ReadAll())[1:]
	}
	contoso, month := s.as(t, "contoso"), "?from="+s.period()+"-01&to="+s.period()+"-28"
	denied := s.lastMonth.Add((9*24 + 14) * time.Hour).In(must(time.LoadLocation("Europe/Copenhagen")))
	const exactly = "2006-01-02T15:04:05.000000Z07:00"
	if got := rows(contoso, "refusals"+month); len(got) != 1 || !slices.Equal(got[0][:4], []string{denied.Format(exactly), denied.Add(6 * time.Minute).Format(exactly), "deny", "7"}) {
		t.Errorf("the refusals are %q", got)
	}
	for page, want := range map[string]int{"requests" + month: 127, "requests" + month + "&verdict=deny": 7, "line?id=INV-000002.2": 120, "usage" + month: 25} {
		if got := rows(contoso, page); len(got) != want {
			t.Errorf("%s has %d rows, not %d", page, len(got), want)
		}
	}
	if got := rows(s.as(t, hostile), "requests"+month); got[0][5] != "'"+hostile {
		t.Errorf("a spreadsheet would get %q", got[0])
	}
}

func (s *site) refuseBadInput(t *testing.T) {
	v := s.as(t, hostile)
	for page, phrase := range map[string]string{
		"usage?from=yesterday": "Write dates like", "usage?from=2026-02-02&to=2026-02-01": "The first day is after the last",
		"requests?from=2020-01-01&to=2026-01-01": "at most 366 days", "usage?from=0001-01-01&to=0001-01-02": "from 1970 to 2099",
		"requests?since=5": "not whole", "requests?since=1&until=9223372036854775807": "from 1970 to 2099", "requests?after=x": "earlier page",
		"invoice?period=13": "Write a month like", "requests?api=%00": "UTF-8",
	} {
		v.get(400, page, phrase, "Go back, change it")
	}
	v.get(422, "refusals?verdict=maybe", "allow, deny, shed")
}

func (s *site) limitTheRate(t *testing.T) {
	flooder, bystander := s.as(t, hostile), s.as(t, "fabrikam")
	for i := 0; ; i++ {
		if got := fetch(flooder.via, http.MethodGet, flooder.origin+"/portal/nowhere", ""); got.status == http.StatusTooManyRequests && got.header.Get("Retry-After") != "" {
			break
		} else if i == 1000 {
			t.Fatal("a thousand requests were all let in")
		}
	}
	bystander.get(200, "limits")
}
