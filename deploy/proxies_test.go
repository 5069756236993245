//go:build linux

package deploy_test

import (
	"crypto/rand"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/internal/testengines"
)

// nginxMain stands for the system's nginx.conf, and keeps nginx in one process and one directory.
const nginxMain = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    underscores_in_headers on;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    types { text/html html; }
    include site.conf;
}
`

// startNginx adds locations to the site.
func startNginx(t *testing.T, locations string, files snippets) *rig {
	t.Parallel()
	return newRig(t).behindNginx(t, locations, files)
}

func (r *rig) behindNginx(t *testing.T, locations string, files snippets) *rig {
	testengines.Need(t, "nginx")
	r.write(t, "tollbook.conf", files("nginx/tollbook.conf"))
	r.write(t, "site.conf", strings.Replace(files("nginx/site.conf"), "location / {", locations+"location / {", 1))
	r.start(t, "nginx", "-e", "stderr", "-p", r.dir, "-c", r.write(t, "nginx.conf", nginxMain))
	return r
}

// snippets gives the text of a proxy's file, by its path in this folder.
type snippets func(path string) string

func asShipped(path string) string { return string(must(os.ReadFile(path))) }

// asReleased gives the files of the last release, which log no outcomes.
func asReleased(path string) string { return asShipped("testdata/released/" + path) }

func (s snippets) edited(edit func(text string) string) snippets {
	return func(path string) string { return edit(s(path)) }
}

func edited(edit func(text string) string) snippets { return snippets(asShipped).edited(edit) }

func TestNginx(t *testing.T) {
	contract{rig: startNginx(t, "", asShipped), whenDown: 503}.run(t)
}

const redirecting = `
    location /app/ { try_files /missing /v1/users; }
    location /broken { proxy_pass http://127.0.0.1:9000; proxy_intercept_errors on; error_page 502 = /v1/users; }
    location /fallback { error_page 403 = /v1/users; proxy_pass http://127.0.0.1:9000; }
    location /files/ { }
    location /private { deny all; }
    location /upload { client_max_body_size 4m; proxy_pass http://127.0.0.1:9000; }
`

// The snippet and the gateway each keep a second check from counting, so the gateway is tried alone too.
func TestNginxInternalRedirectsMakeOneRecord(t *testing.T) {
	askingAgain := func(text string) string {
		text = regexp.MustCompile(`if \(\$tollbook_\w+\) .*`).ReplaceAllString(text, "")
		return regexp.MustCompile(`\$tollbook_\w+\$upstream`).ReplaceAllString(text, "$$upstream")
	}
	for name, files := range map[string]snippets{"as shipped": asShipped, "asking again": edited(askingAgain)} {
		t.Run(name, func(t *testing.T) {
			r := startNginx(t, redirecting, files)
			for i, line := range []string{"GET /app/page?q=1", "POST /broken"} {
				a := r.send(t, 200, line, "", bearer("tight"))
				request := r.records(t, 1)[0]
				if outcome := r.amendment(t, request); outcome.Status != 200 || !outcome.Billable() {
					t.Errorf("%s: the outcome is %+v", line, outcome)
				}
				id, left := request.RequestID, fmt.Sprint(1-i)
				if a.header("X-Request-Id") != id || a.header("Upstream-Saw") != id || a.header("X-RateLimit-Remaining") != left {
					t.Errorf("%s: want the id %s and %s left, got %v", line, id, left, a.Header)
				}
			}
			if a := r.send(t, 403, "GET /fallback", "", bearer("tight")); a.Header["Upstream-Saw"] != nil {
				t.Error("an error_page turned a refusal into a request")
			}
			r.records(t, 1)
		})
	}
}

func TestNginxKeepsItsOwnRules(t *testing.T) {
	r := startNginx(t, redirecting, asShipped)
	if a := r.send(t, 403, "GET /private", "", bearer("roomy")); !strings.Contains(a.body, "403 Forbidden") {
		t.Errorf("the body is %s", a.body)
	}
	r.send(t, 404, "GET /_tollbook", "", bearer("roomy"))
	r.records(t, 0)
	r.send(t, 200, "POST /upload", strings.Repeat("x", 2<<20), bearer("roomy"))
	r.records(t, 1)
	r.send(t, 404, "GET /files/missing", "", bearer("roomy"))
	if outcome := r.amendment(t, r.records(t, 1)[0]); outcome.Status != 404 || outcome.Billable() {
		t.Errorf("a request that no upstream got has the outcome %+v", outcome)
	}
}

func TestNginxPassesNoForgedIdentityHoweverALocationIsWritten(t *testing.T) {
	r := startNginx(t, `
    location /own { proxy_set_header Host $host; proxy_pass http://127.0.0.1:9000; }
    location /moved { set $tollbook_drops_identity on; try_files /missing @own; }
    location @own { proxy_set_header Host $host; proxy_pass http://127.0.0.1:9000; }
    location /inherits { proxy_pass http://127.0.0.1:9000; }
`, edited(strings.NewReplacer("proxy_read_timeout 1h;", "proxy_set_header Host $host;").Replace))
	for _, forged := range [][]string{
		{"Tollbook-Tenant: forged"}, {"tollbook_plan: forged"},
		{"Tollbook-Tenant:", "Tollbook-Tenant: forged"}, // nginx's own variable has only the first
	} {
		headers := slices.Concat(forged, []string{bearer("roomy")})
		contract{rig: r}.wantProblem(t, r.send(t, 400, "GET /own?drops_identity=on", "", headers...), "Only the gateway may set")
		r.send(t, 403, "GET /moved", "", headers...)
		if outcome := r.amendment(t, r.records(t, 1)[0]); outcome.Billable() {
			t.Errorf("a request that no upstream got has the outcome %+v", outcome)
		}
		r.wantCaller(t, asRoomy, "GET /v1/users", headers...)
		r.records(t, 1)
	}
	r.send(t, 200, "GET /own", "", bearer("roomy"))
	r.send(t, 200, "GET /moved", "", bearer("roomy"))
	r.wantCaller(t, asRoomy, "GET /inherits", bearer("roomy"))
}

func TestNginxChecksUnderAServersRewrite(t *testing.T) {
	r := startNginx(t, "rewrite ^(.*)$ /app$1;\n", asShipped)
	r.send(t, 401, "GET /v1/users", "")
	r.send(t, 200, "GET /v1/users", "", bearer("roomy"))
	r.send(t, 404, "GET /_tollbook", "", bearer("roomy"))
	if got := r.records(t, 2)[1]; got.API != "GET /v1/users" {
		t.Errorf("the record is %+v", got)
	}
}

func TestNginxCanFailOpen(t *testing.T) {
	r := startNginx(t, "", edited(func(text string) string {
		return regexp.MustCompile(`(?s)location @tollbook_down \{.*?\n\}`).ReplaceAllString(text, "location @tollbook_down { return 204; }")
	}))
	r.send(t, 401, "GET /v1/users", "")
	r.stop()
	r.send(t, 200, "GET /v1/users", "")
}

func startCaddy(t *testing.T, files snippets) *rig {
	t.Parallel()
	return newRig(t).behindCaddy(t, files)
}

func (r *rig) behindCaddy(t *testing.T, files snippets) *rig {
	testengines.Need(t, "caddy")
	// Caddy takes these two addresses as global options: no admin port, and the site on loopback.
	text := strings.Replace(files("caddy/Caddyfile"), "\n{\n", "\n{\n\tadmin off\n\tdefault_bind 127.0.0.1\n", 1)
	if !strings.Contains(text, "admin off") {
		t.Fatal("the Caddyfile has no block of global options")
	}
	r.start(t, "caddy", "run", "--config", r.write(t, "Caddyfile", text))
	return r
}

func TestCaddy(t *testing.T) {
	contract{rig: startCaddy(t, asShipped), passesAllHeaders: true, logsAnyHeader: true, logsTrailers: true, whenDown: 502}.run(t)
}

func startTraefik(t *testing.T, files snippets) *rig {
	t.Parallel()
	return newRig(t).behindTraefik(t, files)
}

func (r *rig) behindTraefik(t *testing.T, files snippets) *rig {
	testengines.Need(t, "traefik")
	r.write(t, "tollbook.yml", files("traefik/tollbook.yml"))
	r.start(t, "traefik", "--configFile", r.write(t, "traefik.yml", files("traefik/traefik.yml")))
	return r
}

func TestTraefik(t *testing.T) {
	contract{rig: startTraefik(t, asShipped), refusalsOnly: true, resolvesDots: true, logsTrailers: true, whenDown: 500}.run(t)
}

func startEnvoy(t *testing.T, files snippets) *rig {
	t.Parallel()
	return newRig(t).behindEnvoy(t, files)
}

func (r *rig) behindEnvoy(t *testing.T, files snippets) *rig {
	testengines.Need(t, "envoy")
	path := r.write(t, "envoy.yaml", files("envoy/envoy.yaml"))
	r.start(t, "envoy", "--disable-hot-restart", "--concurrency", "1", "--log-level", "warning", "--config-path", path)
	return r
}

func TestEnvoy(t *testing.T) {
	contract{rig: startEnvoy(t, asShipped), logsAnyHeader: true, logsTrailers: true, seesBrokenBody: true, whenDown: 503}.run(t)
}

func TestEnvoyCanFailOpenAndNoClientCanMakeIt(t *testing.T) {
	r := startEnvoy(t, edited(strings.NewReplacer("failure_mode_deny: true", "failure_mode_deny: false").Replace))
	testengines.Eventually(t, "Envoy reaches tollbook", func() bool { return must(exchange(r.front, "GET /", "")).StatusCode == 401 })
	r.send(t, 401, "GET /v1/users", "", "X-Api-Key: \xff")
	r.send(t, 401, "GET /v1/users", "", "X-Api-Key: "+strings.Repeat("x", 59<<10))
	r.send(t, 401, "GET /v1/users", "", "X-Api-Key:", "Authorization:")
	r.stop()
	r.send(t, 200, "GET /v1/users", "")
}

func TestEnvoyAlwaysAsks(t *testing.T) {
	socket := "@tollbook-" + rand.Text()
	r := startEnvoy(t, edited(func(text string) string {
		return strings.NewReplacer(
			"route: {cluster: api,", "route: {cluster: api, rate_limits: [actions: [request_headers: {header_name: x-absent, descriptor_key: own}]],",
			"      filter_chains:", "      filter_chains: &chains",
			"  clusters:", "    - {address: {pipe: {path: '"+socket+"'}}, filter_chains: *chains}\n  clusters:",
		).Replace(text)
	}))
	t.Run("on a route with descriptors of its own", func(t *testing.T) { r.send(t, 401, "GET /v1/users", "") })
	t.Run("on a Unix socket", func(t *testing.T) {
		transport := &http.Transport{Dial: func(_, _ string) (net.Conn, error) { return net.Dial("unix", socket) }, DisableKeepAlives: true}
		res, err := (&http.Client{Transport: transport}).Get("http://api.test/v1/users")
		check(t, err)
		if check(t, res.Body.Close()); res.StatusCode != 401 {
			t.Errorf("status %d, want 401", res.StatusCode)
		}
	})
}

func TestSnippetsTakeAnotherKeyHeaderAsTheirCommentsSay(t *testing.T) {
	files := edited(strings.NewReplacer(
		"Authorization,X-Api-Key", "Authorization,X-Api-Key,X-Customer-Key",
		"$tollbook_api_key;", "$tollbook_api_key; proxy_set_header X-Customer-Key $tollbook_customer_key;",
		"log_format tollbook", `map $tollbook_withhold $tollbook_customer_key { ~*(^|,)X-Customer-Key(,|$) ""; default $http_x_customer_key; } log_format tollbook`,
		"- X-Api-Key\n", "- X-Api-Key\n          - X-Customer-Key\n",
		"[Authorization, X-Api-Key]", "[Authorization, X-Api-Key, X-Customer-Key]",
		"# - request_headers", "- request_headers",
	).Replace)
	t.Run("nginx", func(t *testing.T) { startNginx(t, "", files).customerKey(t) })
	t.Run("Envoy", func(t *testing.T) { startEnvoy(t, files).customerKey(t) })
	t.Run("Traefik", func(t *testing.T) { startTraefik(t, files).customerKey(t) })
}

func TestOnlyTheNodeThatNginxWaitedForBills(t *testing.T) {
	testengines.Need(t, "nginx")
	t.Parallel()
	r, frozen := newRig(t), newNode(t, slog.New(slog.DiscardHandler))
	// The kernel takes connections for this server before it starts, as it does for a frozen process.
	late := httptest.NewUnstartedServer(nil)
	frozen.gateway.OpenChannel(gateway.Syslog, func() error { return nil })
	late.Config = frozen.gateway.NewServer(frozen.gateway.ForwardAuth())
	t.Cleanup(late.Close)
	r.write(t, "tollbook.conf", strings.Replace(string(must(os.ReadFile("nginx/tollbook.conf"))), "proxy_read_timeout 2s", "proxy_read_timeout 1s", 1))
	r.write(t, "site.conf", strings.Replace(string(must(os.ReadFile("nginx/site.conf"))),
		"server 127.0.0.1:8082;", "server "+late.Listener.Addr().String()+" max_fails=0; server 127.0.0.1:8082 backup;", 1))
	r.start(t, "nginx", "-e", "stderr", "-p", r.dir, "-c", r.write(t, "nginx.conf", nginxMain))

	r.send(t, 200, "GET /v1/users", "", bearer("roomy"))
	late.Start()
	testengines.Eventually(t, "the frozen node has caught up", func() bool { return frozen.producer.Status().Written.Seq > 0 })
	if first, second := frozen.records(t, 1)[0], r.amendment(t, r.records(t, 1)[0]); first.Billable() || first.AwaitsOutcome || !second.Billable() {
		t.Errorf("the frozen node has %+v, and the other %+v", first, second)
	}
}

func TestCallsThatEnvoyGaveUpOnAreNotBilled(t *testing.T) {
	r := startEnvoy(t, edited(strings.NewReplacer("timeout: 2s", "timeout: 1s").Replace))
	r.frozen.Lock()
	var clients conc.WaitGroup
	for range 100 {
		clients.Go(func() { r.send(t, 503, "GET /v1/users", "", bearer("roomy")) })
	}
	clients.Wait()
	r.frozen.Unlock()
	r.send(t, 200, "POST /v1/exports", "", bearer("roomy"))
	r.stop()
	// gRPC drops a call that is canceled before its message is read, so not all have a record.
	r.fetch(t)
	for _, record := range r.requests {
		if record.Billable() || record.AwaitsOutcome != (record.API == "POST /v1/exports") {
			t.Fatalf("recorded %+v", record)
		}
	}
}
