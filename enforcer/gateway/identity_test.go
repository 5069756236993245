package gateway_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// showCaller answers with the request's credentials, and with whatever in its header or trailer could pass for its caller.
func showCaller(w http.ResponseWriter, req *http.Request) {
	_, _ = io.Copy(io.Discard, req.Body)
	var lines []string
	for _, h := range []http.Header{req.Header, req.Trailer} {
		for name, values := range h {
			if strings.HasPrefix(strings.ToLower(name), "tollbook") || name == "Authorization" || name == "X-Api-Key" {
				lines = append(lines, name+"="+strings.Join(values, "|"))
			}
		}
	}
	slices.Sort(lines)
	_, _ = io.WriteString(w, strings.Join(lines, " "))
}

const (
	asContoso = "Tollbook-Application=web Tollbook-Credential=web-1 Tollbook-Plan=team Tollbook-Tenant=contoso"
	openRoute = "services: {api: {routes: [{api: /open, exempt: true}, {api: /chat, usage: openai}]}}\n"
)

var forgedIdentity = []string{
	"Tollbook-Tenant: forged", "tollbook-tenant: forged", "TOLLBOOK_APPLICATION: forged", "Tollbook.Credential: forged", "Tollbook-Plan: forged",
	"Connection: Tollbook-Tenant, tollbook-plan",
}

func TestOnlyTheGatewaySaysWhoTheCallerIs(t *testing.T) {
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(newRig(t, "trusted_proxies: 127.0.0.1\nanonymous: {plan: team}\n"+roomy+openRoute), showCaller)
		const anonymous = "Tollbook-Application=anonymous Tollbook-Credential=anonymous Tollbook-Plan=team Tollbook-Tenant=ip:127.0.0.1"
		for _, c := range []struct{ path, header, want string }{
			{"/", "X-Api-Key: secret", asContoso},
			{"/", "Accept: */*", anonymous},
			{"/open", "X-Api-Key: secret", asContoso},
			{"/open", "X-Api-Key: theirs", "X-Api-Key=theirs"},
		} {
			a := r.raw("GET", c.path, append(slices.Clone(forgedIdentity), c.header)...)
			if got := strings.TrimSuffix(a.body, " X-Api-Key=secret"); got != c.want {
				t.Errorf("%s with %s: the service sees %s", c.path, c.header, a.body)
			}
		}
		for _, path := range []string{"/", "/chat"} { // the second's body is read before it is sent on
			conn := r.dial("POST " + path + " HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nTransfer-Encoding: chunked\nTrailer: Tollbook-Tenant, X-Sum\n\n" +
				"2\n{}\n0\nTollbook-Tenant: forged\nTollbook_Plan: forged\nX-Sum: 1\n\n")
			if a := must(readAnswer(http.ReadResponse(bufio.NewReader(conn), nil))); strings.TrimSuffix(a.body, " X-Api-Key=secret") != asContoso {
				t.Errorf("%s with a trailer: the service sees %s", path, a.body)
			}
		}
	}
}

func TestAnExemptRouteDoesNotVouchForARefusedCaller(t *testing.T) {
	r := newRig(t, strings.Replace(roomy, "plan: team,", "plan: team, suspended: true,", 1)+openRoute).proxy(showCaller)
	if a := r.raw("GET", "/open", "X-Api-Key: secret"); a.StatusCode != 200 || a.body != "" {
		t.Errorf("%d: the upstream sees %s", a.StatusCode, a.body)
	}
}

func TestTheUpstreamGetsTheCredentialOnlyWithForwardKey(t *testing.T) {
	i := newIssuer(t)
	token := i.token("contoso", jwt.MapClaims{"azp": "web", "sub": "web-1"})
	for _, forward := range []bool{false, true} {
		r := withIssuer(t, i.identity("")+roomy+fmt.Sprintf("services: {api: {forward_key: %t}}", forward)).proxy(showCaller)
		for _, c := range []struct{ authorization, key, passes string }{
			{"Bearer secret", "", ""},
			{"Bearer " + token, "", ""},
			{"Bearer secret", "secret", ""},
			{"Bearer " + token, "secret", "Authorization=Bearer " + token + " "},
			{"Basic dXBzdHJlYW0=", "secret", "Authorization=Basic dXBzdHJlYW0= "},
		} {
			headers, want := []string{"Authorization: " + c.authorization}, c.passes+asContoso
			if forward {
				want = "Authorization=" + c.authorization + " " + asContoso
			}
			if c.key != "" {
				if headers = append(headers, "X-Api-Key: "+c.key); forward {
					want += " X-Api-Key=" + c.key
				}
			}
			if a := r.raw("GET", "/", headers...); a.body != want {
				t.Errorf("with forward_key %t and %.40q the upstream sees %s", forward, headers, a.body)
			}
		}
	}
	// Until there is a key, a bearer token is the upstream's own.
	if a := newRig(t, "anonymous: {plan: p}\nplans: {p: {}}").proxy(showCaller).get("/"); !strings.HasPrefix(a.body, "Authorization=Bearer secret ") {
		t.Errorf("the upstream sees %s", a.body)
	}
}

func TestAHandlerGetsTheCallerAsItIsAndAHeaderEncoded(t *testing.T) {
	r := newRig(t, strings.Replace(roomy, "contoso", `" Müller 100% "`, 1)+openRoute).wrap(func(w http.ResponseWriter, req *http.Request) {
		caller, ok := gateway.CallerFrom(req.Context())
		_, _ = fmt.Fprintf(w, "%q %t %q %q", caller, ok, req.Header.Get("Tollbook-Tenant"), req.Header.Get("Authorization"))
	})
	if a := r.get("/"); a.body != `{" Müller 100% " "web" "web-1" "team"} true "%20M%C3%BCller 100%25%20" "Bearer secret"` {
		t.Errorf("the handler sees %s", a.body)
	}
	if a := r.raw("GET", "/open"); a.body != `{"" "" "" ""} false "" ""` {
		t.Errorf("the handler sees %s", a.body)
	}
}

func TestTheServerStillSeesAWrappedHandlersFormAndPattern(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /upload", func(_ http.ResponseWriter, req *http.Request) { _ = req.ParseMultipartForm(1 << 10) })
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	must(form, form.Close())
	req := httptest.NewRequest(http.MethodPost, "/upload", &body)
	req.Header = http.Header{"X-Api-Key": {"secret"}, "Content-Type": {form.FormDataContentType()}}
	if newRig(t, roomy).gateway.Wrap(mux).ServeHTTP(httptest.NewRecorder(), req); req.Pattern != "POST /upload" || req.MultipartForm == nil {
		t.Errorf("the pattern is %q, and the form %v", req.Pattern, req.MultipartForm)
	}
}
