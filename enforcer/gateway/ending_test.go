package gateway_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// A response that the client has whole although Append failed must have been
// sent before Append returned. So a failing recorder shows the order of the two
// with no race, however long the handler lingers.
func TestNoResponseIsWholeWithoutItsRecord(t *testing.T) {
	for name, shape := range map[string]struct {
		method       string
		status, size int
		declared     bool
	}{
		"small":        {"GET", 200, 5, true},
		"one byte":     {"GET", 200, 1, true},
		"large":        {"GET", 200, 1 << 20, true},
		"empty":        {"GET", 200, 0, true},
		"chunked":      {"GET", 200, 1 << 20, false},
		"HEAD":         {"HEAD", 200, 1 << 20, true},
		"HEAD unsized": {"HEAD", 200, 1 << 20, false},
		"204":          {"GET", 204, 0, false},
		"304":          {"GET", 304, 0, false},
	} {
		for _, mode := range []string{"return", "flush", "proxy", "h2 return", "h2 flush"} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				body := strings.Repeat("x", shape.size)
				handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
					if shape.declared {
						w.Header().Set("Content-Length", strconv.Itoa(shape.size))
					}
					w.WriteHeader(shape.status)
					_, _ = io.WriteString(w, body)
					if strings.HasSuffix(mode, "flush") {
						w.(http.Flusher).Flush()
					}
				})
				r := newRig(t, roomy)
				switch {
				case mode == "proxy":
					r.proxy(handler)
				case strings.HasPrefix(mode, "h2"):
					r.unstarted(r.gateway.Wrap(handler)).EnableHTTP2 = true
					r.server.StartTLS()
				default:
					r.wrap(handler)
				}
				r.failing.Store(true)
				if a, err := r.try(r.request(shape.method, "/", nil)); err == nil {
					t.Fatalf("the client has a whole %d, and there is no record", a.StatusCode)
				}
				r.failing.Store(false)
				a := must(r.try(r.request(shape.method, "/", nil)))
				records := r.all()
				if shape.method == "GET" && a.body != body {
					t.Errorf("the body has %d bytes of %d", len(a.body), len(body))
				}
				if len(records) != 1 || records[0].Status != uint64(shape.status) || records[0].Bytes != uint64(len(a.body)) {
					t.Errorf("with %d bytes received, the records are %+v", len(a.body), records)
				}
			})
		}
	}
}

func TestARefusalIsNotSentWithoutItsRecord(t *testing.T) {
	r := newRig(t, keyed("tenant: {ceiling: 1, per: day}")).wrap(hello)
	r.want(r.get("/"), 200)
	r.failing.Store(true)
	if a, err := r.try(r.request("GET", "/", nil)); err == nil {
		t.Fatalf("the client has a whole %d", a.StatusCode)
	}
}

func TestAHandlerMayFlushAWholeResponseAndWorkOn(t *testing.T) {
	received := make(chan struct{})
	r := newRig(t, roomy).wrap(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Length", "5")
		hello(w, req)
		w.(http.Flusher).Flush()
		<-received
	})
	if a := r.get("/"); a.body != "hello" || len(r.all()) != 1 {
		t.Errorf("got %q with %d records", a.body, len(r.all()))
	}
	close(received)
	r.onlyRecord(200)
}

func TestHEADKeepsWhatNetHTTPDerivesFromTheBody(t *testing.T) {
	r := newRig(t, roomy).wrap(hello)
	r.want(r.raw("HEAD", "/", "X-Api-Key: secret"), 200, "Content-Length: 5", "Content-Type: text/plain; charset=utf-8")
}

func TestAPanicIsRecordedAs500AndGoesOn(t *testing.T) {
	r := newRig(t, roomy)
	handler := r.gateway.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		hello(w, req)
		panic("boom")
	}))
	recovered := make(chan any, 1)
	r.unstarted(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		defer func() { recovered <- recover() }()
		handler.ServeHTTP(w, req)
	})).Start()
	r.get("/")
	if got, record := <-recovered, r.onlyRecord(500); got != "boom" || record.Billable() {
		t.Errorf("recovered %v, recorded %+v", got, record)
	}
}

const keyedGET = "GET / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\n\n"

// stall answers with start, if there is one, and then waits for its client to leave.
func stall(start string, arrived chan<- struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if start != "" {
			_, _ = io.WriteString(w, start)
			w.(http.Flusher).Flush()
		}
		arrived <- struct{}{}
		<-req.Context().Done()
	}
}

func TestAClientThatLeavesBeforeTheAnswerIs499(t *testing.T) {
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		arrived := make(chan struct{})
		r := serve(newRig(t, roomy), stall("", arrived))
		conn := r.dial(keyedGET)
		<-arrived
		_ = conn.Close()
		if record := r.onlyRecord(499); !record.Billable() {
			t.Error("hanging up made the upstream's work free")
		}
	}
}

func TestAClientThatLeavesDuringTheBodyKeepsItsStatus(t *testing.T) {
	r := newRig(t, roomy).proxy(stall("hello", make(chan struct{}, 1)))
	conn := r.dial(keyedGET)
	must(io.ReadFull(bodyFrom(conn), make([]byte, 5)))
	_ = conn.Close()
	if record := r.onlyRecord(200); record.Bytes != 5 {
		t.Errorf("recorded %d bytes", record.Bytes)
	}
}

func TestAnUpstreamThatBreaksOffIs502(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) {
		hello(w, req)
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	if _, err := r.try(r.request("GET", "/", nil)); err == nil {
		t.Error("half a body passed for a whole one")
	}
	r.onlyRecord(502)
}

func TestAnUpstreamThatIsSlowIs504(t *testing.T) {
	slow := upstream(t, stall("", make(chan struct{}, 1)))
	r := newRig(t, roomy).proxyTo(gateway.ProxyOptions{Upstream: slow, ResponseTimeout: 20 * time.Millisecond})
	r.wantProblem(r.get("/"), 504, "X-RateLimit-Remaining: 99")
	r.onlyRecord(504)
}

func TestAnUpstreamThatHangsUpOrIsUnsetIs502(t *testing.T) {
	rude := upstream(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	for _, address := range []string{rude, ""} {
		r := newRig(t, roomy).proxyTo(gateway.ProxyOptions{Upstream: address})
		if p := r.wantProblem(r.get("/"), 502); strings.Contains(p.Detail, "127.0.0.1") {
			t.Errorf("the client is told the upstream's address: %s", p.Detail)
		}
		r.onlyRecord(502)
	}
}

func TestAMalformedBodyIs400(t *testing.T) {
	r := newRig(t, roomy).proxy(func(_ http.ResponseWriter, req *http.Request) { _, _ = io.Copy(io.Discard, req.Body) })
	conn := r.dial("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nTransfer-Encoding: chunked\n\nnot a size\n")
	r.wantProblem(must(readAnswer(http.ReadResponse(bufio.NewReader(conn), nil))), 400)
	r.onlyRecord(400)
}

func echoSocket(w http.ResponseWriter, req *http.Request) {
	w.Header().Set("RateLimit", "the upstream's")
	conn, err := websocket.Accept(w, req, nil)
	if err != nil {
		return
	}
	go func() { // the socket outlives its handler
		defer func() { _ = conn.CloseNow() }()
		stream := websocket.NetConn(context.Background(), conn, websocket.MessageText)
		_, _ = io.Copy(stream, stream)
	}()
}

func (r *rig) openSocket() *websocket.Conn {
	options := &websocket.DialOptions{HTTPHeader: http.Header{"X-Api-Key": {"secret"}}}
	conn, res, err := websocket.Dial(r.Context(), r.server.URL, options) //nolint:bodyclose // the socket owns it
	if err != nil {
		r.Fatal(err)
	}
	r.want(answer{Response: res}, 101, `RateLimit: "credential";r=99;t=1`)
	if err := conn.Write(r.Context(), websocket.MessageText, []byte("hello")); err != nil {
		r.Fatal(err)
	}
	if _, echo, err := conn.Read(r.Context()); string(echo) != "hello" || len(r.all()) != 0 {
		r.Fatalf("the echo is %q (%v), and the open socket has %d records", echo, err, len(r.all()))
	}
	return conn
}

func TestAWebSocketIsRecordedWhenItCloses(t *testing.T) {
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(newRig(t, roomy), echoSocket)
		if err := r.openSocket().Close(websocket.StatusNormalClosure, ""); err != nil {
			t.Fatal(err)
		}
		const textFrame, closeFrame = 2 + 5, 2 + 2
		if record := r.onlyRecord(101); record.Bytes != textFrame+closeFrame {
			t.Errorf("recorded %d bytes", record.Bytes)
		}
	}
}

func (r *rig) cutOff() {
	ctx, cancel := context.WithCancel(r.Context())
	cancel()
	if err := r.gateway.Shutdown(ctx, r.server.Config); err != nil {
		r.Fatal(err)
	}
	if got := len(r.all()); got != 1 {
		r.Fatalf("Shutdown returned with %d records", got)
	}
}

func TestShutdownClosesAndRecordsAWebSocket(t *testing.T) {
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(newRig(t, roomy), echoSocket)
		conn := r.openSocket()
		r.cutOff()
		if _, _, err := conn.Read(t.Context()); err == nil {
			t.Error("the socket is still open")
		}
		r.onlyRecord(101)
	}
}

func TestARequestCutOffByShutdownIs503(t *testing.T) {
	for _, start := range []string{"", "hello"} {
		arrived := make(chan struct{})
		r := newRig(t, roomy).proxy(stall(start, arrived))
		r.dial(keyedGET)
		<-arrived
		r.cutOff()
		r.onlyRecord(503)
	}
}

func TestAPanicClosesAHijackedConnection(t *testing.T) {
	r := newRig(t, roomy).wrap(func(w http.ResponseWriter, _ *http.Request) {
		_, _, _ = w.(http.Hijacker).Hijack()
		panic("boom")
	})
	if _, err := io.ReadAll(r.dial(keyedGET)); err != nil && !errors.Is(err, net.ErrClosed) {
		t.Error(err)
	}
	r.onlyRecord(500)
}

func TestAWriterKeptPastItsHandlerWritesNothing(t *testing.T) {
	r := newRig(t, roomy)
	var kept http.ResponseWriter
	req, got := httptest.NewRequest("GET", "/", nil), httptest.NewRecorder()
	req.Header.Set("X-Api-Key", "secret")
	r.gateway.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { kept = w })).ServeHTTP(got, req)
	if _, err := kept.Write([]byte("late")); err == nil || got.Body.Len() > 0 || len(r.all()) != 1 {
		t.Errorf("error %v, body %q, records %+v", err, got.Body, r.all())
	}
}
