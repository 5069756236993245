package portal_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/cli"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/testengines"
)

// asCommand makes the test binary the tollbook command.
const asCommand = "PORTAL_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		cli.Main()
		return
	}
	embedded.RunChild()
	status := testengines.Run(m)
	stopChromium()
	os.Exit(status)
}

// hostile names a tenant, its plan, application, credential and limit, a service, a rule and a charge.
const hostile = `=1+1"'><script>alert(1)</script><img src=x>{{.}}/../?&#%`

// Each tenant's key is its name.
var siteConfig = strings.NewReplacer(
	"HOSTILE", string(must(json.Marshal(hostile))), "KEY0", digest(hostile), "KEY1", digest("contoso"), "KEY2", digest("fabrikam"),
).Replace(`
shadow_for: 1ms
plans:
  team:
    tier: paid
    limits:
      credential: [{rate: 1000, per: 1s, burst: 2000}, {name: per-key, ceiling: 500, per: month, meter: requests}]
      tenant: [{name: monthly, ceiling: 1000, per: month}, {name: in-flight, concurrency: 100}]
    price:
      currency: USD
      base: "49"
      charges: [{name: API calls, model: graduated, tiers: [{up_to: 10, unit: "0"}, {unit: "0.1"}]}]
  free: {tier: free}
  HOSTILE:
    limits: {credential: {name: hourly, ceiling: 50, per: month}}
    price: {currency: EUR, charges: [{name: HOSTILE, unit: "1"}]}
tenants:
  contoso:
    plan: team
    name: Contoso Ltd
    timezone: Europe/Copenhagen
    applications: {shop: {credentials: {shop-key: {key_sha256: KEY1}, shop-servers: {cidr: 192.0.2.0/26}}}}
  fabrikam:
    plan: free
    timezone: Asia/Kolkata
    applications: {mobile: {credentials: {phones: {key_sha256: KEY2}}}}
  HOSTILE:
    plan: HOSTILE
    name: HOSTILE
    applications: {HOSTILE: {credentials: {HOSTILE: {key_sha256: KEY0}, office: {cidr: 192.0.2.64/26}}}}
services:
  orders: {routes: [{api: GET /v1/orders}, {api: GET /v1/search}]}
  reports: {capacity: {rate: 5, per: 1h}, routes: [{api: GET /v1/reports}]}
  HOSTILE: {routes: [{api: "GET /<b>bold"}]}
rules:
  search-trial: {scope: {service: orders, api: GET /v1/search, tenant: "*"}, limit: {rate: 4, per: 1h}}
  HOSTILE: {scope: {service: HOSTILE, tenant: HOSTILE}, limit: {rate: 1, per: 1h}}
`)

func digest(key string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(key))) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// site is a whole tollbook on embedded engines, with last month's log imported and some traffic served.
type site struct {
	*server.Server
	dir       string
	admin     *client.Client
	lastMonth time.Time
	// shed is the ids of fabrikam's requests that were shed.
	shed []string
	// upstream is behind the gateway. A job may add paths of its own; any other gets an empty 200.
	upstream *http.ServeMux
}

func startServer(t testing.TB, opts server.Options) *server.Server {
	opts.Listen, opts.Admin, opts.Portal, opts.Node = "127.0.0.1:0", "127.0.0.1:0", "127.0.0.1:0", "gw-1"
	opts.Logger, opts.Progress = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError})), io.Discard
	opts.PagePatience = 5 * time.Minute // so that a page is whole however slow the machine is
	s := must(server.Start(t.Context(), opts))
	t.Cleanup(func() {
		http.DefaultClient.CloseIdleConnections() // one that was never used would hold up the stop
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func newSite(t *testing.T) *site {
	paths := http.NewServeMux()
	paths.HandleFunc("/", func(http.ResponseWriter, *http.Request) {})
	upstream := httptest.NewServer(paths)
	t.Cleanup(upstream.Close)
	cfg, _, err := config.Parse("test", []byte(siteConfig))
	dir := t.TempDir()
	s := &site{dir: dir, upstream: paths, Server: startServer(t, server.Options{
		Dir: dir, Roles: []server.Role{server.Gateway, server.Consumer, server.Control}, Config: must(cfg, err), Upstream: upstream.URL, Issuer: "Example Ltd",
		ForwardAuth: "127.0.0.1:0",
	})}
	now := time.Now().UTC()
	s.admin, s.lastMonth = must(client.New(s.Address.Admin, s.Token)), time.Date(now.Year(), now.Month()-1, 1, 0, 0, 0, 0, time.UTC)
	s.importLog(t, logLines(120, "192.0.2.1", "/v1/orders", 200, s.lastMonth.AddDate(0, 0, 2), 5*time.Hour)+
		logLines(7, "192.0.2.1", "/v1/orders", 429, s.lastMonth.AddDate(0, 0, 9).Add(14*time.Hour), time.Minute)+
		logLines(3, "192.0.2.65", "/<b>bold", 200, s.lastMonth.AddDate(0, 0, 3), time.Hour))
	s.traffic("contoso", "/v1/search", 10)
	s.traffic(hostile, "/<b>bold", 3)
	if s.shed = s.traffic("fabrikam", "/v1/reports", 20); len(s.shed) == 0 {
		t.Fatal("nothing was shed")
	}
	s.settle(t)
	return s
}

// settle waits until every request so far is in the books.
func (s *site) settle(t *testing.T) {
	t.Helper()
	if proof := must(client.Get[proof.Proof](t.Context(), s.admin, "/verify", map[string]string{"wait_ms": "60000"})); !proof.Complete {
		t.Fatalf("the records did not all arrive: %+v", proof.Gaps)
	}
}

// command runs tollbook as the admin, and returns what it prints. It must succeed.
func (s *site) command(t *testing.T, args ...string) string {
	t.Helper()
	out, err := s.tryCommand(t, args...)
	if err != nil {
		t.Fatalf("tollbook %q: %v\n%s", args, err, out)
	}
	return out
}

func (s *site) tryCommand(t *testing.T, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), args...)
	cmd.Env, cmd.Dir, cmd.Stderr = append(os.Environ(), asCommand+"=1", "TOLLBOOK_SERVER="+s.Address.Admin, "TOLLBOOK_TOKEN="+s.Token), t.TempDir(), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, &stderr)
	}
	return string(out), err
}

// send sends one request through the gateway.
func (s *site) send(key, path string) answer {
	return fetch(http.DefaultClient, http.MethodGet, s.Address.Gateway+path, "", "Authorization: Bearer "+key)
}

func logLines(n int, address, path string, status int, first time.Time, every time.Duration) (log string) {
	for i := range n {
		log += fmt.Sprintf("%s - - [%s] \"GET %s HTTP/1.1\" %d 512\n", address, first.Add(time.Duration(i)*every).Format("02/Jan/2006:15:04:05 -0700"), path, status)
	}
	return log
}

func (s *site) importLog(t *testing.T, log string) {
	var upload bytes.Buffer
	parts := multipart.NewWriter(&upload)
	must(io.WriteString(must(parts.CreateFormFile(api.LogPart, "access.log")), log))
	must(0, parts.Close())
	if events := s.call(t, "POST /v1/imports", upload.String(), "Content-Type: "+parts.FormDataContentType()); !strings.Contains(events, `"complete":true`) {
		t.Fatalf("the import ended with %s", events)
	}
}

// traffic sends requests through the gateway, and returns the ids of those that were refused.
func (s *site) traffic(key, path string, n int) (refused []string) {
	for range n {
		if got := s.send(key, path); got.status == http.StatusTooManyRequests {
			refused = append(refused, got.header.Get("X-Request-Id"))
		}
	}
	return refused
}

func (s *site) period() string { return s.lastMonth.Format("2006-01") }

// call takes a request such as "GET /v1/rules", which must succeed.
func (s *site) call(t *testing.T, request, body string, headers ...string) string {
	t.Helper()
	method, path, _ := strings.Cut(request, " ")
	got := fetch(http.DefaultClient, method, s.Address.Admin+path, body, append(headers, "Authorization: Bearer "+s.Token)...)
	if got.status >= 300 {
		t.Fatalf("%s: %d %s", request, got.status, got.body)
	}
	return got.body
}

func decoded[T any](text string) (value T) {
	err := json.Unmarshal([]byte(text), &value)
	return must(value, err)
}

func (s *site) token(t *testing.T, grant string) string {
	return decoded[api.NewToken](s.call(t, "POST /v1/tokens", grant)).Secret
}

type answer struct {
	status int
	header http.Header
	body   string
	path   string // after any redirects
}

func fetch(via *http.Client, method, url, body string, headers ...string) answer {
	request := must(http.NewRequest(method, url, strings.NewReader(body)))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	response, err := via.Do(request)
	if err != nil {
		panic(err)
	}
	defer func() { _ = response.Body.Close() }()
	return answer{response.StatusCode, response.Header, string(must(io.ReadAll(response.Body))), response.Request.URL.Path}
}

type browserJob struct {
	name string
	test func(*site, tab)
}

var jobs []browserJob

// job adds a browser test to TestPortal, from the file that has it: var _ = job("…", test).
// Jobs share the server, so each makes the tenants, plans and rules that it changes, and depends on no other job.
func job(name string, test func(*site, tab)) bool {
	jobs = append(jobs, browserJob{name, test})
	return true
}

// TestPortal shares one server. Its parts run in order, and some use what finance has closed.
func TestPortal(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	t.Run("in Chromium", func(t *testing.T) {
		for _, part := range []browserJob{
			{"a shed tenant finds the episode and one request", findTheEpisode},
			{"finance closes a period and opens a line's records", closeAndExplain},
			{"finance follows a correction, and sees what a proof lacks", followACorrection},
			{"a tenant follows a link to its limits and invoices", followALink},
			{"hostile names stay text", showHostileNames},
			{"another site's form does nothing", forgeAForm},
			{"finance tops up a prepaid tenant, which sets itself a cap", runAPrepaidBalance},
		} {
			t.Run(part.name, func(t *testing.T) { part.test(s, newTab(t)) })
		}
	})
	s.call(t, "POST /v1/periods/"+s.period()+"/close", "") // in case there is no Chromium
	t.Run("a tenant sees nothing of another's", s.keepTenantsApart)
	t.Run("roles reach only their pages", s.keepRolesApart)
	t.Run("the public address has only what is for tenants", s.serveOnlyTenants)
	t.Run("sessions end", s.endSessions)
	t.Run("forms need their session's token", s.refuseForgedForms)
	t.Run("staff suspend a tenant, rotate its key and delete it", s.manageATenant)
	t.Run("downloads", s.download)
	t.Run("bad input says what to do", s.refuseBadInput)
	for _, j := range jobs {
		t.Run(j.name, func(t *testing.T) { j.test(s, newTab(t)) })
	}
	t.Run("one tenant's flood leaves another alone", s.limitTheRate)
	t.Run("every page and form follows the shared rules", s.walkEveryPage)
}
