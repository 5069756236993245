package gateway_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

// unlimited is a configuration whose caller has no limits, with one service.
func unlimited(service string, args ...any) string {
	return keyed("") + "services: {api: {" + fmt.Sprintf(service, args...) + "}}"
}

func balancing(t *testing.T, upstreams ...string) *rig {
	return newRig(t, unlimited("upstream: [%s]", strings.Join(upstreams, ", "))).proxyTo(gateway.ProxyOptions{})
}

func answering(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) }
}

func echoing(w http.ResponseWriter, req *http.Request) {
	body := must(io.ReadAll(req.Body))
	w.Header().Set("Path", req.URL.RequestURI())
	_, _ = w.Write(body)
}

// answers counts the bodies of the answers to n requests. Each failure counts as "failed".
func (r *rig) answers(n int) map[string]int {
	counts := map[string]int{}
	for range n {
		a, err := r.try(r.request("POST", "/", nil))
		if err != nil || a.StatusCode != http.StatusOK {
			a.body = "failed"
		}
		counts[a.body]++
	}
	return counts
}

func (r *rig) wantAnswers(n int, want string) {
	r.Helper()
	if got := fmt.Sprint(r.answers(n)); got != "map["+want+"]" {
		r.Errorf("the answers are %s, want %s", got, want)
	}
}

// awaitRecords waits until there are at least n records, and returns them all.
func (r *rig) awaitRecords(n int) []schemas.Record {
	r.Helper()
	for deadline := time.Now().Add(patience); len(r.all()) < n; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("want %d records, got %+v", n, r.all())
		}
	}
	return r.all()
}

func (r *rig) isDead(url string) bool {
	return slices.ContainsFunc(r.gateway.Upstreams(), func(s gateway.UpstreamState) bool { return s.URL == url && s.Dead })
}

// refusing is an address at which nothing listens, and which no other test can be given: it is one end of a connection.
func refusing(t *testing.T) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	conn := must(net.Dial("tcp", listener.Addr().String()))
	t.Cleanup(func() { _, _ = conn.Close(), listener.Close() })
	return "http://" + conn.LocalAddr().String()
}

func TestLiveUpstreamsShareTheLoadOfDeadOnes(t *testing.T) {
	untrusted := httptest.NewTLSServer(answering("untrusted"))
	defer untrusted.Close()
	down := refusing(t)
	r := balancing(t, down, untrusted.URL, upstream(t, answering("a")), upstream(t, answering("b")))
	if got := r.answers(4); got["a"]+got["b"] != 4 {
		t.Errorf("the answers are %v", got)
	}
	r.wantAnswers(20, "a:10 b:10")
	for _, s := range r.gateway.Upstreams() {
		if dead := s.URL == down || s.URL == untrusted.URL; s.Dead != dead || dead && s.Failures != 1 {
			t.Errorf("the state is %+v", s)
		}
	}
	if records := r.all(); len(records) != 24 {
		t.Errorf("%d records of 24 requests", len(records))
	}
	if problem := fmt.Sprint(r.gateway.UpstreamProblem()); strings.Count(problem, "dead") != 2 || !strings.Contains(problem, down+` of service "api"`) {
		t.Errorf("the problem is %s", problem)
	}
	if r.advance(time.Hour); r.gateway.UpstreamProblem() != nil {
		t.Error("upstreams that have not been tried for an hour are still reported")
	}
}

func TestAnotherUpstreamGetsTheWholeRequestUnderItsOwnPath(t *testing.T) {
	r := balancing(t, refusing(t)+"/first", upstream(t, echoing)+"/second")
	body := strings.Repeat("0123456789", 100_000)
	a := must(r.try(r.request("POST", "/a%2Fb?x=1", strings.NewReader(body))))
	if r.want(a, 200, "Path: /second/a%2Fb?x=1"); a.body != body {
		t.Errorf("the upstream got %d bytes of %d", len(a.body), len(body))
	}
	if record := r.onlyRecord(200); !record.Billable() {
		t.Errorf("the record is %+v", record)
	}
}

func TestAnUpstreamThatAlwaysBreaksIsSkippedUntilItAnswers(t *testing.T) {
	for name, start := range map[string]func(http.ResponseWriter){
		"before its header": func(http.ResponseWriter) {},
		"during its body":   func(w http.ResponseWriter) { w.(http.Flusher).Flush() },
	} {
		t.Run(name, func(t *testing.T) {
			var mended atomic.Bool
			broken := upstream(t, func(w http.ResponseWriter, req *http.Request) {
				if !mended.Load() {
					start(w)
					panic(http.ErrAbortHandler)
				}
				answering("a")(w, req)
			})
			r := balancing(t, broken, upstream(t, answering("b")))
			r.wantAnswers(20, "b:17 failed:3")
			r.enforcer.SetSnapshot(r.enforcer.Snapshot().Enforcing(true)) // a new snapshot forgets nothing
			r.wantAnswers(4, "b:4")
			r.advance(time.Second)
			r.wantAnswers(10, "b:9 failed:1")
			mended.Store(true)
			r.advance(time.Second)
			r.wantAnswers(4, "b:4")
			r.advance(time.Second)
			r.wantAnswers(10, "a:5 b:5")
		})
	}
}

func TestDeadUpstreamsAreTriedWhenThereIsNoOther(t *testing.T) {
	var mended atomic.Bool
	flaky := upstream(t, func(w http.ResponseWriter, req *http.Request) {
		if !mended.Load() {
			panic(http.ErrAbortHandler)
		}
		hello(w, req)
	})
	r := balancing(t, refusing(t), flaky)
	if r.wantAnswers(4, "failed:4"); !r.isDead(flaky) {
		t.Errorf("the states are %+v", r.gateway.Upstreams())
	}
	mended.Store(true)
	r.wantAnswers(4, "hello:4")
}

func TestARequestThatAnUpstreamReadIsNeverSentAgain(t *testing.T) {
	var calls atomic.Int64
	dying := func(w http.ResponseWriter, req *http.Request) {
		if _, _ = io.Copy(io.Discard, req.Body); req.URL.Path != "/die" {
			return
		}
		calls.Add(1)
		conn, _, _ := w.(http.Hijacker).Hijack()
		if req.URL.RawQuery == "reset" {
			_ = conn.(*net.TCPConn).SetLinger(0)
		}
		_ = conn.Close()
	}
	r := balancing(t, upstream(t, dying), upstream(t, dying))
	for _, target := range []string{"/die", "/die?reset"} {
		for _, body := range []string{"", "hello"} {
			for _, method := range []string{"GET", "POST"} {
				for range 4 { // so that the request goes on a connection that has been used
					must(r.try(r.request(method, "/", strings.NewReader(body))))
				}
				req := r.request(method, target, strings.NewReader(body))
				req.Header.Set("Idempotency-Key", "1")
				if r.wantProblem(must(r.try(req)), 502); calls.Swap(0) != 1 {
					t.Errorf("%s %s with the body %q was not sent exactly once", method, target, body)
				}
			}
		}
	}
}

func TestAConnectionThatClosesAsARequestSetsOutCostsNoError(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux says what the upstream has received")
	}
	// The upstream closes each connection after one answer, and does not say that it will.
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	closed := make(chan struct{}, 1)
	defer func() { _ = listener.Close() }()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if req, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
				body, _ := io.ReadAll(req.Body)
				_, _ = fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
			}
			_ = conn.Close()
			closed <- struct{}{}
		}
	}()
	r := newRig(t, unlimited(""))
	handler := must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: "http://" + listener.Addr().String()}))
	stale := gateway.HideClosesUntilAWrite(r.gateway)
	r.unstarted(handler).Start()
	defer r.gateway.CloseIdleUpstreams()
	for i, body := range []string{"first", "", "hello", strings.Repeat("0123456789", 5000), "", "", ""} {
		method := "POST"
		if i > 3 {
			method = "GET"
		}
		if a := must(r.try(r.request(method, "/", strings.NewReader(body)))); a.StatusCode != 200 || a.body != body {
			t.Fatalf("request %d got %d, with %d bytes of %d", i, a.StatusCode, len(a.body), len(body))
		}
		<-closed
	}
	if states := r.gateway.Upstreams(); stale() == 0 || states[0].Failures != 0 || len(r.all()) != 7 {
		t.Errorf("after %d closed connections there are %d records, and the states %+v", stale(), len(r.all()), states)
	}
}

func TestAnUpstreamThatResetsIdleConnectionsDoesNotFailRequestAfterRequest(t *testing.T) {
	for _, method := range []string{"GET", "POST"} {
		// Each second request on a connection comes just as the upstream gives it up.
		var used sync.Map
		r := balancing(t, upstream(t, func(w http.ResponseWriter, req *http.Request) {
			if _, again := used.LoadOrStore(req.RemoteAddr, nil); again {
				conn, _, _ := w.(http.Hijacker).Hijack()
				_, _ = conn.(*net.TCPConn).SetLinger(0), conn.Close()
			}
		}))
		for sent, inARow := 0, 0; inARow < 3; sent++ {
			if sent == 100 {
				t.Fatalf("no three of 100 %s requests in a row were served", method)
			}
			time.Sleep(20 * time.Millisecond)
			if inARow++; must(r.try(r.request(method, "/", nil))).StatusCode != http.StatusOK {
				inARow = 0
			}
		}
	}
}

func TestARouteHasItsOwnTimeoutOrItsServices(t *testing.T) {
	const short = 50 * time.Millisecond
	slow := upstream(t, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/silent" {
			<-req.Context().Done()
			return
		}
		time.Sleep(3 * short)
		hello(w, req)
	})
	r := newRig(t, unlimited("upstream: %s, timeout: %v, routes: [{api: /patient, timeout: 1h}]", slow, short)).proxyTo(gateway.ProxyOptions{})
	r.wantProblem(r.get("/silent"), 504)
	r.want(r.get("/patient"), 200)
	if records := r.all(); len(records) != 2 || records[0].Billable() {
		t.Errorf("the records are %+v", records)
	}
}

func TestATimeoutCountsNeitherTheClientsBodyNorTheResponses(t *testing.T) {
	const timeout = time.Second
	t.Parallel()
	r := newRig(t, unlimited("timeout: %v", timeout)).proxy(func(w http.ResponseWriter, req *http.Request) {
		body := must(io.ReadAll(req.Body))
		w.(http.Flusher).Flush()
		time.Sleep(timeout * 6 / 5)
		_, _ = w.Write(body)
	})
	conn := r.dial("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 5\n\nhel")
	time.Sleep(timeout * 6 / 5)
	must(io.WriteString(conn, "lo"))
	if got, err := io.ReadAll(bodyFrom(conn)); string(got) != "hello" || err != nil {
		t.Errorf("the answer is %q (%v)", got, err)
	}
}

func TestAnUpstreamThatTakesNoMoreOfABodyTimesOut(t *testing.T) {
	release := make(chan struct{})
	r := newRig(t, unlimited("timeout: 100ms")).proxy(func(http.ResponseWriter, *http.Request) { <-release })
	defer close(release)
	conn := r.dial("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 1000000000\n\n")
	go func() {
		for piece, err := make([]byte, 1<<20), error(nil); err == nil; {
			_, err = conn.Write(piece)
		}
	}()
	r.awaitRecords(1)
	r.onlyRecord(504)
}

func TestNoTunnelOfHTTP2IsOpened(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) { w.Header()["Saw"] = req.Header["Upgrade"] })
	r.want(r.raw("GET", "/", "X-Api-Key: secret", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"), 200, "Saw: ")
}
