package gateway_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

func TestTheUpstreamSeesOnlyOurForwardingHeaders(t *testing.T) {
	seen := make(chan http.Header, 1)
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) {
		seen <- req.Header
		w.Header()["Content-Type"] = nil
		w.Header().Set("Content-Encoding", "gzip")
		hello(w, req)
	})
	a := r.raw("GET", "/", "X-Api-Key: secret", "X-Forwarded-For: 198.18.7.1", "X-Forwarded-Port: 1", "X-Real-Ip: 198.18.7.1",
		"Forwarded: for=198.18.7.1", "X-Request-Id: forged", "Connection: X-Request-Id, X-Forwarded-For")
	want := http.Header{
		"Tollbook-Tenant": {"contoso"}, "Tollbook-Application": {"web"}, "Tollbook-Credential": {"web-1"}, "Tollbook-Plan": {"team"},
		"X-Request-Id":    {a.Header.Get("X-Request-Id")},
		"X-Forwarded-For": {"127.0.0.1"}, "X-Forwarded-Host": {"api.test"}, "X-Forwarded-Proto": {"http"},
	}
	if got := <-seen; fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("the upstream got\n%v\nwant\n%v", got, want)
	}
	r.want(a, 200, "Content-Encoding: gzip", "Content-Type: ", "Content-Length: 5")
}

func TestEachServiceHasItsUpstream(t *testing.T) {
	named := func(name string) string {
		return upstream(t, func(w http.ResponseWriter, req *http.Request) { w.Header().Set("Seen", name+" "+req.URL.Path) })
	}
	text := roomy + fmt.Sprintf("services: {a: {routes: {api: /x}, upstream: %q}, b: {routes: {api: /y}}}", named("own")+"/base")
	r := newRig(t, text).proxyTo(gateway.ProxyOptions{Upstream: named("fallback")})
	r.want(r.raw("GET", "/../x", "X-Api-Key: secret"), 200, "Seen: own /base/x")
	r.want(r.get("/y"), 200, "Seen: fallback /y")
	if _, err := r.gateway.Proxy(gateway.ProxyOptions{Upstream: "localhost:9000"}); err == nil {
		t.Error("an upstream with no scheme was taken")
	}
}

func TestAGatewayThatIsItsOwnUpstreamDoesNotLoop(t *testing.T) {
	r := newRig(t, roomy)
	server := r.unstarted(nil)
	server.Config = r.gateway.NewServer(must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: "http://" + server.Listener.Addr().String()})))
	server.Start()
	r.wantProblem(r.get("/"), 502)
	r.onlyRecord(502)
}

func TestOurHeadersSurviveEarlyHintsAndTrailersPass(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Link", "</a.css>; rel=preload")
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("RateLimit-Policy", "its own")
		w.Header().Set("X-Request-Id", "its own")
		w.Header().Set("Trailer", "Tokens")
		hello(w, req)
		w.Header().Set("Tokens", "7")
		w.Header().Set(http.TrailerPrefix+"Unannounced", "8")
	})
	var hints string
	trace := &httptrace.ClientTrace{Got1xxResponse: func(status int, h textproto.MIMEHeader) error {
		hints += fmt.Sprint(status, " ", h.Get("Link"))
		return nil
	}}
	a := must(r.try(r.request("GET", "/", nil).WithContext(httptrace.WithClientTrace(t.Context(), trace))))
	r.want(a, 200, `RateLimit-Policy: "credential";q=100;w=1`, "X-Request-Id: "+r.onlyRecord(200).RequestID)
	if hints != "103 </a.css>; rel=preload" || a.Trailer.Get("Tokens") != "7" || a.Trailer.Get("Unannounced") != "8" {
		t.Errorf("hints %q, trailer %v", hints, a.Trailer)
	}
}

func TestBodiesStreamBothWaysAtOnce(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		for lines := bufio.NewScanner(req.Body); lines.Scan(); _ = control.Flush() {
			_, _ = fmt.Fprintln(w, strings.ToUpper(lines.Text()))
		}
	})
	conn := r.dial("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nTransfer-Encoding: chunked\n\n")
	must(io.WriteString(conn, "2\r\na\n\r\n"))
	echoes := bufio.NewReader(bodyFrom(conn))
	got := must(echoes.ReadString('\n'))
	must(io.WriteString(conn, "2\r\nb\n\r\n"))
	got += must(echoes.ReadString('\n'))
	must(io.WriteString(conn, "0\r\n\r\n"))
	if got += string(must(io.ReadAll(echoes))); got != "A\nB\n" || r.onlyRecord(200).Bytes != 4 {
		t.Errorf("got %q", got)
	}
}

func TestAConnectionIsKeptAfterAnOrdinaryPOST(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) { _, _ = w.Write(must(io.ReadAll(req.Body))) })
	for range 20 {
		if a := must(r.try(r.request("POST", "/", strings.NewReader("hello")))); a.body != "hello" || a.Close {
			t.Fatalf("body %q, close %v", a.body, a.Close)
		}
	}
}

func TestResponseControllerReachesTheConnection(t *testing.T) {
	r := newRig(t, roomy).wrap(func(w http.ResponseWriter, _ *http.Request) {
		if err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(patience)); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	r.want(r.get("/"), 200, "X-RateLimit-Limit: 100")
}

func TestAHugeHeaderIsRefused(t *testing.T) {
	r := newRig(t, roomy).wrap(hello)
	r.want(r.raw("GET", "/", "X-Api-Key: secret", "Padding: "+strings.Repeat("x", 80<<10)), 431)
}
