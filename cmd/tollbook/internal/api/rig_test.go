package api_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

const adminToken, nodeToken = "admin-secret", "node-secret"

// Each tenant's key is its name.
var siteConfig = fmt.Sprintf(`
shadow_for: 1ms
plans:
  team:
    tier: paid
    limits:
      credential: {ceiling: 500, per: month, meter: requests}
      tenant: [{name: monthly, ceiling: 1000, per: month}, {name: in-flight, concurrency: 100}]
    billable: [3xx]
    own_keys: 5
    price: {currency: USD, base: "49", charges: [{name: Calls, model: graduated, tiers: [{up_to: 10, unit: "0"}, {unit: "0.1"}]}]}
  free: {}
tenants:
  contoso:
    plan: team
    starts: 2015-01-01
    override: {tenant: {name: monthly, ceiling: 2000, per: month}, application: {rate: 5000, per: 1h}}
    applications: {web: {credentials: {web-1: {key_sha256: %x}}}}
  fabrikam: {plan: free, applications: {web: {credentials: {web-1: {key_sha256: %x}}}}}
services:
  directory: {routes: [{api: GET /v1/users}]}
  mail: {routes: [{api: GET /mail, cost: 3}]}
  busy: {capacity: {rate: 5, per: 1h}, routes: [{api: GET /busy}]}
`, sha256.Sum256([]byte("contoso")), sha256.Sum256([]byte("fabrikam")))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// user is a holder of a token.
type user struct {
	*testing.T
	admin, gateway, token string
}

// newSite starts a whole tollbook on embedded engines, and returns its admin.
func newSite(t *testing.T) user { return siteIn(t, t.TempDir()) }

func siteIn(t *testing.T, dir string) user {
	cfg, _, err := config.Parse("test", []byte(siteConfig))
	s := startServer(t, server.Options{Dir: dir, Config: must(cfg, err)})
	return user{t, s.Address.Admin, s.Address.Gateway, adminToken}
}

func startServer(t testing.TB, opts server.Options) *server.Server {
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(upstream.Close)
	opts.Roles, opts.Listen, opts.Admin, opts.Upstream = []server.Role{server.Gateway, server.Consumer, server.Control}, "127.0.0.1:0", "127.0.0.1:0", upstream.URL
	opts.AdminToken, opts.NodeToken, opts.Logger, opts.Progress = adminToken, nodeToken, slog.New(slog.DiscardHandler), io.Discard
	s := must(server.Start(t.Context(), opts))
	t.Cleanup(func() {
		http.DefaultClient.CloseIdleConnections() // one that was never used would hold up the stop
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func (u user) run(name string, test func(user)) {
	u.Run(name, func(t *testing.T) { test(user{t, u.admin, u.gateway, u.token}) })
}

type answer struct {
	status int
	header http.Header
	body   string
}

func send(method, url, token, body string, headers ...string) answer {
	request := must(http.NewRequest(method, url, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+token)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		panic(err)
	}
	defer func() { _ = response.Body.Close() }()
	return answer{response.StatusCode, response.Header, strings.TrimSpace(string(must(io.ReadAll(response.Body))))}
}

// call takes a request such as "GET /v1/rules".
func (u user) call(request, body string, headers ...string) answer {
	method, path, _ := strings.Cut(request, " ")
	return send(method, u.admin+path, u.token, body, headers...)
}

func (u user) want(status int, request, body string, headers ...string) answer {
	u.Helper()
	got := u.call(request, body, headers...)
	if got.status != status {
		u.Fatalf("%.100s %q: got %d, want %d: %.600s", request, headers, got.status, status, got.body)
	}
	return got
}

func decoded[T any](a answer) (value T) {
	err := json.Unmarshal([]byte(a.body), &value)
	return must(value, err)
}

func get[T any](u user, path string) T {
	u.Helper()
	return decoded[T](u.want(200, "GET "+path, ""))
}

func (u user) granting(grant string) user {
	u.Helper()
	u.token = decoded[api.NewToken](u.want(201, "POST /v1/tokens", grant)).Secret
	return u
}

// traffic sends requests through the gateway, and counts them by status.
func (u user) traffic(n int, key, path string) map[int]int {
	statuses := map[int]int{}
	for range n {
		statuses[send("GET", u.gateway+path, key, "").status]++
	}
	return statuses
}

func (u user) awaitPropagation(path string) {
	u.Helper()
	testengines.Eventually(u, path+" has reached the node", func() bool { return get[api.State](u, path).Propagation == api.Complete })
}

const create = "If-None-Match: *"

func ifMatch(version uint64) string { return "If-Match: " + api.ETag(version) }

func ruleOn(service string, rate int) string {
	return fmt.Sprintf(`{"scope":{"service":%q},"limit":{"rate":%d,"per":"1s"}}`, service, rate)
}
