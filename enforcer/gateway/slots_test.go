package gateway_test

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// wantSlotBack waits for the one request to end, and then needs its slot.
func (r *rig) wantSlotBack(status uint64) {
	r.Helper()
	// The slot goes back just after the record is written, so a first try may be refused.
	for deadline := time.Now().Add(patience); len(r.all()) == 0 || r.get("/hello").StatusCode != http.StatusOK; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatal("the slot never came back")
		}
	}
	r.want(r.get("/hello"), 200, `RateLimit: "tenant";r=0`, `RateLimit-Policy: "tenant";q=1;qu="concurrent-requests"`)
	var statuses []uint64
	for _, record := range r.all() {
		if record.API == "/" {
			statuses = append(statuses, record.Status)
		}
	}
	if len(statuses) != 1 || statuses[0] != status {
		r.Errorf("want one record with status %d, got %v", status, statuses)
	}
}

func TestEveryEndingReleasesItsSlotAndHasOneRecord(t *testing.T) {
	oneSlot := keyed("tenant: {concurrency: 1}") + "services: {s: {capacity: {concurrency: 1}, routes: [{api: /hello}, {api: /}]}}"
	besideHello := func(handler http.HandlerFunc) http.HandlerFunc {
		mux := http.NewServeMux()
		mux.HandleFunc("/hello", hello)
		mux.Handle("/", handler)
		return mux.ServeHTTP
	}
	panics := besideHello(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })

	t.Run("a handler panics", func(t *testing.T) {
		r := newRig(t, oneSlot).wrap(besideHello(func(http.ResponseWriter, *http.Request) { panic("broken") }))
		r.dial(keyedGET)
		r.wantSlotBack(500)
	})
	t.Run("the upstream panics", func(t *testing.T) {
		r := newRig(t, oneSlot).proxy(panics)
		r.wantProblem(r.get("/"), 502)
		r.wantSlotBack(502)
	})
	t.Run("the client hangs up", func(t *testing.T) {
		arrived := make(chan struct{})
		r := newRig(t, oneSlot).proxy(besideHello(stall("", arrived)))
		conn := r.dial(keyedGET)
		<-arrived
		if p := r.wantProblem(r.get("/hello"), 429, "Retry-After: 1", `RateLimit: "tenant";r=0;t=1`); p.Scope != "concurrency" {
			t.Errorf("refused with %+v", p)
		}
		_ = conn.Close()
		r.wantSlotBack(499)
	})
	t.Run("the upstream times out", func(t *testing.T) {
		slow := upstream(t, besideHello(stall("", make(chan struct{}, 1))))
		r := newRig(t, oneSlot)
		hasty := must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: slow, ResponseTimeout: 20 * time.Millisecond}))
		mux := http.NewServeMux()
		mux.Handle("/", hasty)
		mux.Handle("/hello", must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: slow})))
		r.unstarted(mux).Start()
		r.wantProblem(r.get("/"), 504)
		r.wantSlotBack(504)
	})
	t.Run("a WebSocket closes", func(t *testing.T) {
		r := newRig(t, oneSlot).proxy(besideHello(echoSocket))
		options := &websocket.DialOptions{HTTPHeader: http.Header{"X-Api-Key": {"secret"}}}
		conn, _, err := websocket.Dial(t.Context(), r.server.URL, options) //nolint:bodyclose // the socket owns it
		if err != nil {
			t.Fatal(err)
		}
		r.want(r.get("/hello"), 429)
		_ = conn.Close(websocket.StatusNormalClosure, "")
		r.wantSlotBack(101)
	})
}

func TestASlotComesBackWhenItsRecordFails(t *testing.T) {
	var served atomic.Int64
	r := newRig(t, keyed("tenant: {concurrency: 1}")).wrap(func(http.ResponseWriter, *http.Request) { served.Add(1) })
	r.failing.Store(true)
	if _, err := r.try(r.request("GET", "/", nil)); err == nil || served.Load() != 1 {
		t.Fatalf("served %d, with error %v", served.Load(), err)
	}
	r.failing.Store(false)
	r.want(r.get("/"), 200)
}
