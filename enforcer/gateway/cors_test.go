package gateway_test

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/rs/cors"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/internal/testengines/chromium"
)

const (
	fromApp    = "Origin: https://app.example.org"
	asksToPost = "Access-Control-Request-Method: POST"
	allowsApp  = "Access-Control-Allow-Origin: https://app.example.org"
	allowsNone = "Access-Control-Allow-Origin: "
	exposed    = "X-Request-Id, RateLimit-Policy, RateLimit, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Retry-After, WWW-Authenticate"
)

var onceAnHour = keyed("credential: {rate: 1, per: 1h}")

func asProxyAndMiddleware(t *testing.T, text string, handler http.HandlerFunc, test func(*rig)) {
	t.Run("proxy", func(t *testing.T) { test(newRig(t, text).proxy(handler)) })
	t.Run("middleware", func(t *testing.T) { test(newRig(t, text).wrap(handler)) })
}

func TestCORSAnswersPreflightsAndReplacesTheUpstreamsHeaders(t *testing.T) {
	text := onceAnHour + `
services:
  rest: {routes: [{api: /}]}
  shop: {cors: {origins: ["https://App.example.org:443/", "https://*.example.net"], expose: [ETag]}, routes: [{api: POST /v1/x}]}`
	asProxyAndMiddleware(t, text, func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodOptions {
			t.Error("the upstream got a preflight")
		}
		maps.Copy(w.Header(), http.Header{
			"Access-Control-Allow-Origin": {"*"}, "Access-Control-Allow-Credentials": {"true"}, "Access-Control-Expose-Headers": {"Link"}, "Vary": {"Accept", "origin"},
		})
	}, func(r *rig) {
		r.want(r.raw("OPTIONS", "/v1/x", fromApp, asksToPost, "Access-Control-Request-Headers: x-api-key"), 204, allowsApp,
			"Access-Control-Allow-Methods: POST", "Access-Control-Allow-Headers: x-api-key", "Access-Control-Max-Age: 600",
			"Vary: Origin, Access-Control-Request-Method, Access-Control-Request-Headers")
		r.want(r.raw("OPTIONS", "/v1/x", "Origin: https://a.example.net", asksToPost), 204, "Access-Control-Allow-Origin: https://a.example.net")
		r.want(r.raw("OPTIONS", "/v1/x", "Origin: https://notexample.net", asksToPost), 204, allowsNone)
		if records := r.all(); len(records) > 0 {
			r.Errorf("preflights have the records %+v", records)
		}
		r.want(r.raw("POST", "/v1/x", fromApp, "X-Api-Key: secret"), 200, allowsApp,
			"Access-Control-Allow-Credentials: ", "Access-Control-Expose-Headers: Link, Etag, "+exposed, "Vary: Accept, origin")
		r.wantProblem(r.raw("POST", "/v1/x", fromApp, "X-Api-Key: secret"), 429, allowsApp, "Access-Control-Expose-Headers: Etag, "+exposed, "Vary: Origin")
		r.wantProblem(r.raw("POST", "/v1/x", fromApp), 401, allowsApp)
		r.wantProblem(r.raw("POST", "/v1/x", "Origin: https://other.test", "X-Api-Key: secret"), 429, allowsNone, "Vary: Origin")
		r.wantProblem(r.raw("POST", "/v1/x"), 401, allowsNone, "Vary: Origin")
		r.full.Store(true)
		r.wantProblem(r.raw("POST", "/v1/x", fromApp, "X-Api-Key: secret"), 503, allowsApp)
	})
}

func TestAPreflightGetsNoWorkDone(t *testing.T) {
	t.Setenv("UPSTREAM_KEY", "the upstream's own")
	text := roomy + "anonymous: {plan: team}\nservices: {shop: {upstream_headers: {X-Secret: {env: UPSTREAM_KEY}}, forward_key: true}}"
	// The upstream ignores the method, as many do.
	asProxyAndMiddleware(t, text, func(w http.ResponseWriter, req *http.Request) {
		for name := range req.Header {
			if !slices.Contains([]string{"Origin", "Access-Control-Request-Method", "X-Request-Id", "Content-Length"}, name) && !strings.HasPrefix(name, "X-Forwarded-") {
				t.Errorf("the upstream got %s", name)
			}
		}
		if req.URL.RawQuery != "" || strings.Contains(req.RequestURI, "?") {
			t.Errorf("the upstream got the query of %s", req.RequestURI)
		}
		maps.Copy(w.Header(), http.Header{"Access-Control-Allow-Origin": {"*"}, "X-Answer": {"42"}, "Set-Cookie": {"a=b"}})
		if req.URL.Path == "/missing" {
			w.WriteHeader(http.StatusNotFound)
		}
		for range 1000 {
			if _, err := io.WriteString(w, strings.Repeat("the answer", 100)); err != nil {
				return
			}
		}
	}, func(r *rig) {
		a := r.raw("OPTIONS", "/work?_method=POST", fromApp, asksToPost, "X-Api-Key: secret", "Authorization: Bearer secret", "Cookie: a=b",
			"X-HTTP-Method-Override: POST", "Connection: Upgrade", "Upgrade: websocket", "Tollbook-Tenant: contoso")
		r.want(a, 204, "Access-Control-Allow-Origin: *", "X-Answer: ", "Set-Cookie: ", "Content-Type: ")
		r.want(r.raw("OPTIONS", "/missing", fromApp, asksToPost), 204, allowsNone)
		if records := r.all(); len(records) > 0 {
			r.Errorf("preflights have the records %+v", records)
		}
	})
}

func TestAnOptionsRequestThatNoBrowserSendsNeedsACredential(t *testing.T) {
	r := newRig(t, roomy).proxy(hello)
	r.wantProblem(r.raw("OPTIONS", "/", fromApp), 401)
	r.wantProblem(r.raw("OPTIONS", "/", asksToPost), 401)
	r.wantProblem(r.raw("POST", "/", fromApp, asksToPost), 401)
	withBody := must(http.NewRequestWithContext(t.Context(), "OPTIONS", r.server.URL, strings.NewReader("work")))
	withBody.Header = http.Header{"Origin": {"https://app.example.org"}, "Access-Control-Request-Method": {"POST"}}
	r.wantProblem(must(r.try(withBody)), 401)
}

func TestOnlyPreflightsThatNoRequestFollowsRunOut(t *testing.T) {
	r := newRig(t, keyed("")+"trusted_proxies: [127.0.0.1/32]").wrap(hello)
	preflight := func(from string) answer { return r.raw("OPTIONS", "/", fromApp, asksToPost, "X-Forwarded-For: "+from) }
	for i := range 100 {
		r.want(preflight(fmt.Sprintf("2001:db8:0:%x::1", i)), 204)
	}
	r.wantProblem(preflight("2001:db8::2"), 429, "Retry-After: 1")
	r.want(r.raw("POST", "/", fromApp, "X-Api-Key: secret", "X-Forwarded-For: 2001:db8::2"), 200)
	r.want(preflight("2001:db8::2"), 204)
	r.want(preflight("2001:db8::2"), 429)
	r.advance(100 * time.Millisecond)
	r.want(preflight("2001:db8::2"), 204)
}

func TestWithoutCORSARefusalIsReadableUnlessItTellsOfAVisitorsAccount(t *testing.T) {
	r := newRig(t, strings.Replace(onceAnHour, "web-1:", "office: {cidr: 10.0.0.0/8}, web-1:", 1)+"trusted_proxies: [127.0.0.1/32]").
		proxyTo(gateway.ProxyOptions{})
	r.wantProblem(r.raw("GET", "/", fromApp), 401, "Access-Control-Allow-Origin: *")
	for _, status := range []int{502, 429} {
		r.wantProblem(r.raw("GET", "/", fromApp, "X-Api-Key: secret"), status, allowsApp, "Access-Control-Expose-Headers: "+exposed, "Vary: Origin")
		r.wantProblem(r.raw("GET", "/", fromApp, "X-Forwarded-For: 10.0.0.1"), status, allowsNone)
	}
}

// callThrice is a page's script, which reports what it can read of three responses.
const callThrice = `(async () => {
	const seen = [];
	for (const key of ["secret", "secret", "wrong"]) {
		try {
			const res = await fetch(%q, {method: "POST", credentials: %q, headers: {"X-Api-Key": key, "Content-Type": "application/json"}, body: "{}"});
			const h = name => res.headers.get(name);
			seen.push([res.status, h("X-RateLimit-Remaining"), h("Retry-After"), !!h("X-Request-Id"), (await res.json()).scope].join());
		} catch {
			seen.push("blocked");
		}
	}
	return seen.join(" | ");
})()`

func TestAPageInChromiumReadsAnswersAndRefusals(t *testing.T) {
	browser, page := chromium.Start(t), upstream(t, hello)
	if _, err := chromedp.Run(browser, chromedp.Navigate(page)); err != nil {
		t.Fatal(err)
	}
	var served atomic.Int64
	api := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		served.Add(1)
		_, _ = io.WriteString(w, "{}")
	})
	withOwnCORS := cors.New(cors.Options{AllowedOrigins: []string{page}, AllowedHeaders: []string{"*"}, AllowCredentials: true}).Handler(api)
	const readable, blocked = "200,0,,true, | 429,0,3600,true,credential | 401,,,true,auth", "blocked | blocked | blocked"
	for name, c := range map[string]struct {
		cors, credentials string
		upstream          http.Handler
		want              string
	}{
		"cors":                       {"cors: {origins: " + page + "}, ", "omit", api, readable},
		"cors and the upstream's":    {"cors: {origins: " + page + ", credentials: true}, ", "include", withOwnCORS, readable},
		"cors for another origin":    {"cors: {origins: https://app.example.org}, ", "omit", withOwnCORS, blocked},
		"the upstream's":             {"", "omit", withOwnCORS, readable},
		"the upstream's and cookies": {"", "include", withOwnCORS, readable},
	} {
		t.Run(name, func(t *testing.T) {
			asProxyAndMiddleware(t, onceAnHour+"services: {shop: {"+c.cors+"routes: [{api: POST /v1/x}]}}", c.upstream.ServeHTTP, func(r *rig) {
				served.Store(0)
				script := fmt.Sprintf(callThrice, r.server.URL+"/v1/x", c.credentials)
				if got := must(chromedp.Run(browser, chromedp.Evaluate[string](script, chromedp.EvalAwaitPromise))); got != c.want {
					r.Errorf("the page saw %s, want %s", got, c.want)
				}
				if records := r.all(); len(records) != strings.Count(c.want, "true") || served.Load() != int64(strings.Count(c.want, "200")) {
					r.Errorf("%d requests were served, and the records are %+v", served.Load(), records)
				}
			})
		})
	}
}
