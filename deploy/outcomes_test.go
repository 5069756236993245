//go:build linux

package deploy_test

import (
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

// wantOutcome checks that a request's amendment bills just what the record of tollbook's own proxy does.
func (r *rig) wantOutcome(t *testing.T, request, own schemas.Record) schemas.Record {
	t.Helper()
	got := r.amendment(t, request)
	if got.Status != own.Status || got.Bytes != own.Bytes || got.Billable() != own.Billable() ||
		!maps.Equal(got.Meters, own.Meters) || !maps.Equal(got.Dimensions, own.Dimensions) || !slices.Equal(got.UnreadMeters, own.UnreadMeters) {
		t.Errorf("the amendment is\n%+v, and the proxy's record\n%+v", got, own)
	}
	return got
}

// billed sends a request through both proxies, checks that they bill the same, and returns the amendment.
func (r *rig) billed(t *testing.T, status int, line, body string, headers ...string) schemas.Record {
	t.Helper()
	r.send(t, status, line, body, headers...)
	must(exchange(r.own, line, body, headers...))
	return r.wantOutcome(t, r.records(t, 1)[0], r.twin.records(t, 1)[0])
}

// hold starts a request that the upstream holds, and returns its connection and its record.
func (r *rig) hold(t *testing.T, line, tenant string) (net.Conn, schemas.Record) {
	t.Helper()
	conn := must(begin(r.front, line, "hello", bearer(tenant)))
	for name, values := range <-r.held {
		if strings.Contains(strings.Join(values, ""), "@127.0.0.1") {
			t.Errorf("the upstream was sent the outcome's token in %s", name)
		}
	}
	return conn, r.records(t, 1)[0]
}

func (c contract) statuses(t *testing.T) {
	for status, billable := range map[int]bool{500: false, 404: true, 429: false} {
		if got := c.billed(t, status, fmt.Sprint("POST /job?status=", status), "hello", bearer("roomy")); got.Billable() != billable {
			t.Errorf("the amendment is %+v", got)
		}
	}
	if got := c.billed(t, 404, "GET /job?status=404", "", bearer("metered")); got.Billable() {
		t.Errorf("under billable: 2xx, the amendment is %+v", got)
	}
	if got := c.billed(t, 200, "POST /job?flush", strings.Repeat("x", 70_000), bearer("roomy")); got.Bytes != 70_000 {
		t.Errorf("a chunked body came to %d bytes", got.Bytes)
	}
	_, _ = exchange(c.front, "POST /job?abort", "hello", bearer("roomy")) // each proxy has its own status for this
	if got := c.amendment(t, c.records(t, 1)[0]); got.Status < 500 {
		t.Errorf("after the upstream failed to answer, the amendment is %+v", got)
	}
	_, _ = exchange(c.front, "POST /job?flush&abort", "hello", bearer("roomy")) // the body is cut short
	if got := c.amendment(t, c.records(t, 1)[0]); got.Billable() == c.seesBrokenBody {
		t.Errorf("after the upstream broke off, the amendment is %+v", got)
	}
}

func (c contract) meters(t *testing.T) {
	if got := c.billed(t, 200, "GET /v1/render", "", bearer("metered"), "X-Usage-Output: 1"); !slices.Equal(got.UnreadMeters, []string{"tokens"}) {
		t.Errorf("with a meter only in the request, the amendment is %+v", got)
	}
	if got := c.billed(t, 200, "GET /v1/render?X-Usage-Output=100.5", "", bearer("metered")); got.Meters["tokens"].String() != "100.5" {
		t.Errorf("the amendment is %+v", got)
	}
	c.same(t, 429, "GET /v1/render", "", bearer("metered"))
	if !c.logsTrailers {
		return
	}
	if got := c.billed(t, 200, "POST /v1/render?flush&trailer=7", "hello", bearer("roomy")); got.Meters["tokens"] != schemas.Whole(7) {
		t.Errorf("with a trailer, the amendment is %+v", got)
	}
}

func (c contract) unloggedMeters(t *testing.T) {
	c.wantProblem(t, c.send(t, 500, "POST /v1/chat", "", bearer("roomy")), "body")
	if !c.logsAnyHeader {
		c.wantProblem(t, c.send(t, 500, "GET /v1/paint", "", bearer("roomy")), "X-Seconds")
		return
	}
	c.paint(t)
}

// paint needs a proxy that logs X-Seconds and X-Quality.
func (r *rig) paint(t *testing.T) {
	got := r.billed(t, 200, "GET /v1/paint?X-Seconds=2.5&X-Quality=%22h%C3%B6ch%22,%5C", "", bearer("roomy"))
	if got.Meters["seconds"].String() != "2.5" || got.Dimensions["quality"] != `"höch",\` {
		t.Errorf("the amendment is %+v", got)
	}
}

func (c contract) slots(t *testing.T) {
	conn, request := c.hold(t, "POST /job?hold=header", "slotted")
	c.send(t, 429, "GET /job", "", bearer("slotted"))
	c.release <- struct{}{}
	must(finish(conn, "POST"))
	c.amendment(t, request)
	c.send(t, 200, "GET /job", "", bearer("slotted"))
	c.records(t, 2)
}

func TestAWebSocketIsBilledWhenItCloses(t *testing.T) {
	files := edited(strings.NewReplacer(
		"proxy_pass http://127.0.0.1:9000;", "proxy_pass http://127.0.0.1:9000; proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;",
		"stat_prefix: api", "stat_prefix: api\n                upgrade_configs: [upgrade_type: websocket]",
	).Replace)
	behindEach(t, files, func(t *testing.T, r *rig) {
		socket, _, err := websocket.Dial(t.Context(), "ws://"+r.front+"/socket", &websocket.DialOptions{HTTPHeader: http.Header{"X-Api-Key": {"secret-roomy"}}, Host: "api.test"}) //nolint:bodyclose // the socket owns it
		check(t, err)
		_, _, err = socket.Read(t.Context())
		check(t, err)
		check(t, socket.Close(websocket.StatusNormalClosure, ""))
		if got := r.amendment(t, r.records(t, 1)[0]); got.Status != 101 || !got.Billable() {
			t.Errorf("the amendment is %+v", got)
		}
	})
}

func (c contract) hangUp(t *testing.T) {
	conn, request := c.hold(t, "POST /job?hold=header", "roomy")
	check(t, conn.Close())
	if got := c.amendment(t, request); got.Status != 499 || !got.Billable() || got.Bytes != 0 {
		t.Errorf("before the response, the amendment is %+v", got)
	}
	conn = must(begin(c.front, "POST /job?flush&hold=body", strings.Repeat("x", 70_000), bearer("roomy")))
	<-c.held
	must(conn.Read(make([]byte, 1)))
	check(t, conn.Close())
	if got := c.amendment(t, c.records(t, 1)[0]); got.Status != 200 || !got.Billable() {
		t.Errorf("during the body, the amendment is %+v", got)
	}
}

// forgedOutcomes puts all that a client can know of a running request wherever a log might take it from.
func (c contract) forgedOutcomes(t *testing.T) {
	conn, request := c.hold(t, "POST /job?hold=header", "roomy")
	id := request.RequestID
	entry := fmt.Sprintf(`","outcome":%q,"user_id":%[1]q,"ClientUsername":%[1]q,"status":500,"x":"`, id)
	forged := []string{"X-Request-Id: " + id, "Tollbook-Outcome: " + id, "User-Agent: " + entry}
	must(exchange(c.front, "GET http://"+id+"@api.test/job", "")) // Traefik logs the URL's user, and nginx refuses it
	c.send(t, 401, "GET /job?outcome="+id, "", forged...)
	c.send(t, 500, "GET /healthz?status=500", "", forged...)
	c.send(t, 500, "GET /job?status=500", "", append(forged, bearer("roomy"))...)
	c.fetch(t)
	c.amendment(t, c.requests[len(c.requests)-1]) // so the lines before it have been read
	c.requests = nil

	c.release <- struct{}{}
	if a := must(finish(conn, "POST")); strings.Contains(fmt.Sprint(a.Header), "@127.0.0.1") {
		t.Errorf("the client was sent the outcome's token: %v", a.Header)
	}
	if got := c.amendment(t, request); got.Status != 200 || got.Bytes != 5 || !got.Billable() {
		t.Errorf("the amendment is %+v", got)
	}
}

func (c contract) hiddenOutcomes(t *testing.T) {
	for _, header := range []string{
		"User-Agent: \xff\"\\", "Referer: " + strings.Repeat("\xfe", 7000), "Tollbook-Outcome: mine", "Connection: Tollbook-Outcome", "Host: API.test:1",
	} {
		c.send(t, 200, "GET /job?outcomes=off&meter_headers=", "", bearer("roomy"), header)
	}
	// Its 100 Continue makes a proxy clear the response's header.
	req := must(http.NewRequest(http.MethodPost, "http://"+c.front+"/job", strings.NewReader("hello")))
	req.Host, req.Close, req.Header = "api.test", true, http.Header{"Expect": {"100-continue"}, "X-Api-Key": {"secret-roomy"}}
	res, err := http.DefaultClient.Do(req)
	check(t, err)
	check(t, res.Body.Close())
	for _, request := range c.records(t, 6) {
		if got := c.amendment(t, request); !got.Billable() {
			t.Errorf("the amendment is %+v", got)
		}
	}
}

func TestSnippetsTakeMoreMeterHeadersAsTheirCommentsSay(t *testing.T) {
	files := edited(strings.NewReplacer(
		`"headers":{`, `"headers":{"X-Seconds":"$upstream_http_x_seconds","X-Quality":"$upstream_http_x_quality",`,
		"$tollbook_meter_headers X-Usage-Output", "$tollbook_meter_headers X-Usage-Output,X-Seconds,X-Quality",
		"{X-Usage-Output: keep}", "{X-Usage-Output: keep, X-Seconds: keep, X-Quality: keep}",
		"meter_headers=X-Usage-Output", "meter_headers=X-Usage-Output,X-Seconds,X-Quality",
	).Replace)
	t.Run("nginx", func(t *testing.T) { startNginx(t, "", files).paint(t) })
	t.Run("Traefik", func(t *testing.T) { startTraefik(t, files).paint(t) })
}

func behindEach(t *testing.T, files snippets, test func(*testing.T, *rig)) {
	t.Run("nginx", func(t *testing.T) { test(t, startNginx(t, "", files)) })
	t.Run("Caddy", func(t *testing.T) { test(t, startCaddy(t, files)) })
	t.Run("Traefik", func(t *testing.T) { test(t, startTraefik(t, files)) })
	t.Run("Envoy", func(t *testing.T) { test(t, startEnvoy(t, files)) })
}

func TestReleasedSnippetsBillAtTheDecision(t *testing.T) {
	// Without a query of its own, Caddy passes on the client's.
	files := snippets(asReleased).edited(strings.NewReplacer("/caddy?any_host", "/caddy").Replace)
	behindEach(t, files, func(t *testing.T, r *rig) {
		c := contract{rig: r}
		c.send(t, 500, "GET /outcomes?status=500&outcomes=on&meter_headers=X-Usage-Output", "", bearer("roomy"), "Outcomes: true", "Tollbook-Outcome: on")
		if r := c.records(t, 1)[0]; !r.Billable() || r.AwaitsOutcome || r.Status != 0 {
			t.Errorf("the record is %+v", r)
		}
		c.send(t, 400, "GET x:http://api.test/caddy/outcomes", "", bearer("roomy"))
		for _, tenant := range []string{"slotted", "metered"} {
			c.wantProblem(t, c.send(t, 500, "GET /v1/users?outcomes=on", "", bearer(tenant)), "never sees the response")
		}
		// The released snippets of nginx and Envoy cannot give 402, and give the same body with 429.
		a := must(exchange(c.front, "GET /v1/users", "", bearer("prepaid")))
		if a.StatusCode != 402 && a.StatusCode != 429 || !strings.Contains(a.body, `"scope":"balance"`) {
			t.Errorf("an empty balance got %d: %s", a.StatusCode, a.body)
		}
		if log := c.log("gateway.log"); strings.Count(log, "never sees the response") != 1 {
			t.Errorf("want the cause logged once:\n%s", log)
		}
		if c.gateway.ProxyState().Sight != rules.SeesNothing || c.gateway.OutcomeCounts().Awaited != 0 {
			t.Errorf("the gateway has %+v and %+v", c.gateway.ProxyState(), c.gateway.OutcomeCounts())
		}
	})
}

// As shipped, a proxy sends all its outcomes to one of the two gateways, as it does to an address in front of several.
func TestAnOutcomeReachesTheGatewayThatDecided(t *testing.T) {
	run := func(t *testing.T, start func(forwardAuth, rateLimit *net.TCPAddr) *rig) {
		quiet := slog.New(slog.DiscardHandler)
		other := newNode(t, quiet)
		forwardAuth, rateLimit, _ := other.listen(t, quiet, new(sync.RWMutex))
		r := start(forwardAuth, rateLimit)
		testengines.Eventually(t, "both have decided", func() bool {
			r.send(t, 200, "GET /v1/render?X-Usage-Output=3", "", bearer("roomy"))
			return min(r.producer.Status().Written.Seq, other.producer.Status().Written.Seq) >= 4
		})
		for _, n := range []*node{r.node, other} {
			n.fetch(t)
			for _, request := range n.requests {
				if got := n.amendment(t, request); !got.Billable() || got.Meters["tokens"] != schemas.Whole(3) {
					t.Errorf("the amendment is %+v", got)
				}
			}
		}
	}
	t.Run("nginx", func(t *testing.T) {
		run(t, func(at, _ *net.TCPAddr) *rig {
			return startNginx(t, "", edited(strings.NewReplacer("keepalive 32;", fmt.Sprintf("server %s; keepalive 32;", at)).Replace))
		})
	})
	t.Run("nginx, with a line for each", func(t *testing.T) {
		run(t, func(at, _ *net.TCPAddr) *rig {
			return startNginx(t, "", edited(strings.NewReplacer(
				"keepalive 32;", fmt.Sprintf("server %s; keepalive 32;", at), `"relay":true,`, "",
				"set $tollbook_outcomes on;", fmt.Sprintf("access_log syslog:server=%s tollbook if=$tollbook_outcome; set $tollbook_outcomes on;", at),
			).Replace))
		})
	})
	t.Run("Envoy", func(t *testing.T) {
		run(t, func(_, at *net.TCPAddr) *rig {
			const endpoint = "\n              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: %d}}}"
			return startEnvoy(t, edited(strings.NewReplacer("8083}}}", "8083}}}"+fmt.Sprintf(endpoint, at.Port)).Replace))
		})
	})
}

// Caddy finds a site's own log by the exact Host, so a snippet that used that log would miss these.
func TestCaddyLogsEverySpellingOfASitesHost(t *testing.T) {
	r := startCaddy(t, edited(strings.NewReplacer(":8000 {\n\timport tollbook_log\n", "http://api.test:8000 {\n\timport tollbook_log\n\tskip_log /job\n\tlog {\n\t\toutput discard\n\t}\n").Replace))
	for _, host := range []string{"api.test", "API.Test", "api.test:1"} {
		r.billed(t, 200, "GET /job", "", bearer("roomy"), "Host: "+host)
	}
}

func TestCaddyRefusesInASiteThatItDoesNotLog(t *testing.T) {
	r := startCaddy(t, edited(strings.NewReplacer(":8000 {", "http://unlogged.test:8000 {\n\troute {\n\t\timport tollbook\n\t}\n}\n:8000 {").Replace))
	if a := r.send(t, 500, "GET /job", "", bearer("roomy"), "Host: unlogged.test"); !strings.Contains(a.body, "import tollbook_log") {
		t.Errorf("the body is %s", a.body)
	}
	r.records(t, 0)
}

func TestNginxLogsARequestWhoseClientLeftDuringTheQuestion(t *testing.T) {
	testengines.Need(t, "nginx")
	t.Parallel()
	r, leaving := newRig(t), make(chan net.Conn, 1)
	// The client leaves when the gateway has decided, and before nginx has the answer.
	ask := r.gateway.ForwardAuth()
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if ask.ServeHTTP(w, req); req.Header.Get("X-Forwarded-Uri") == "/job" {
			_ = (<-leaving).Close()
			time.Sleep(100 * time.Millisecond)
		}
	}))
	t.Cleanup(slow.Close)
	r.write(t, "tollbook.conf", asShipped("nginx/tollbook.conf"))
	r.write(t, "site.conf", strings.Replace(asShipped("nginx/site.conf"), "server 127.0.0.1:8082;", "server "+slow.Listener.Addr().String()+";", 1))
	r.start(t, "nginx", "-e", "stderr", "-p", r.dir, "-c", r.write(t, "nginx.conf", nginxMain))

	leaving <- must(begin(r.front, "GET /job", "", bearer("slotted")))
	testengines.Eventually(t, "the request is decided", func() bool { return r.producer.Status().Written.Seq > 0 })
	if got := r.amendment(t, r.records(t, 1)[0]); got.Status != 499 || got.Billable() {
		t.Errorf("the amendment is %+v", got)
	}
	r.send(t, 200, "GET /v1/users", "", bearer("slotted"))
}

func TestCaddyRefusesWhereItsLogHasAnotherUser(t *testing.T) {
	const password = "$2b$04$abcdefghijklmnopqrstuuMUIf./PNIBEWH9w1fwsCSK9sgS3eQP2" // hiccup
	r := startCaddy(t, edited(strings.NewReplacer("\troute {", "\tbasicauth /private {\n\t\tbob "+password+"\n\t}\n\troute {").Replace))
	if a := r.send(t, 500, "GET /private", "", "Authorization: Basic Ym9iOmhpY2N1cA==", "X-Api-Key: secret-roomy"); !strings.Contains(a.body, "authenticated a user") {
		t.Errorf("the body is %s", a.body)
	}
	r.records(t, 0)
}
