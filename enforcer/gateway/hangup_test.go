package gateway_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

const lastEvent = "data: [DONE]\n\n"

var oneMeteredSlot = keyed("tenant: {concurrency: 1}") + "services: {s: {routes: [{api: /, meters: {tokens: {header: x-usage}}}]}}"

// watched is a rig that tells when net/http has noticed that a client has left.
type watched struct {
	*rig
	left chan struct{}
}

// eachWay runs a test in the middleware and the proxy, over HTTP/1.1 and HTTP/2.
func eachWay(t *testing.T, text string, meterWait time.Duration, test func(t *testing.T, start func(http.HandlerFunc) watched)) {
	for _, way := range []string{"middleware", "proxy", "middleware h2", "proxy h2"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel() // a server takes a second to shut an HTTP/2 connection down
			test(t, func(service http.HandlerFunc) watched {
				r := watched{newRigWaiting(t, text, meterWait), make(chan struct{}, 8)}
				handler := r.gateway.Wrap(service)
				if strings.HasPrefix(way, "proxy") {
					handler = must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: upstream(t, service)}))
				}
				server := r.unstarted(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
					context.AfterFunc(req.Context(), func() { r.left <- struct{}{} })
					handler.ServeHTTP(w, req)
				}))
				if server.EnableHTTP2 = strings.HasSuffix(way, "h2"); server.EnableHTTP2 {
					server.StartTLS()
				} else {
					server.Start()
				}
				return r
			})
		})
	}
}

// hangUpAtLastEvent does as the stock OpenAI client does, and returns once the gateway knows.
func (r watched) hangUpAtLastEvent(body io.Reader) {
	ctx, hangUp := context.WithCancel(r.Context())
	res := must(r.server.Client().Do(r.request("POST", "/", body).WithContext(ctx))) //nolint:bodyclose // closed below, after the hang-up
	must(io.ReadFull(res.Body, make([]byte, len(lastEvent))))
	hangUp()
	if open, ok := body.(io.Closer); ok {
		_ = open.Close()
	}
	_ = res.Body.Close()
	<-r.left
}

func sendLastEvent(w http.ResponseWriter) {
	_ = http.NewResponseController(w).EnableFullDuplex()
	_, _ = io.WriteString(w, lastEvent)
	w.(http.Flusher).Flush()
}

// reportUsage goes on as a service does that gives up at the first sign of a lost client.
func reportUsage(w http.ResponseWriter, req *http.Request) {
	for range 20 {
		_, err := w.Write(make([]byte, 64<<10))
		if err != nil || http.NewResponseController(w).Flush() != nil || req.Context().Err() != nil {
			return
		}
	}
	w.Header().Set(http.TrailerPrefix+"X-Usage", "60")
}

func TestUsageThatFollowsAHangUpIsChargedInFull(t *testing.T) {
	for name, body := range map[string]func() io.Reader{
		"a whole request": func() io.Reader { return nil },
		"a request whose body never ends": func() io.Reader {
			open, _ := io.Pipe()
			return struct {
				io.Reader
				io.Closer
			}{io.MultiReader(strings.NewReader("{}"), open), open}
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, oneMeteredSlot, 0, func(t *testing.T, start func(http.HandlerFunc) watched) {
				goOn := make(chan struct{})
				r := start(func(w http.ResponseWriter, req *http.Request) {
					_, _ = io.ReadFull(req.Body, make([]byte, 2))
					sendLastEvent(w)
					go func() { _, _ = io.Copy(io.Discard, req.Body) }() // over HTTP/1.1 only a read notices a hang-up
					<-goOn
					reportUsage(w, req)
				})
				r.hangUpAtLastEvent(body())
				r.wantProblem(r.get("/"), 429) // the service is still at work, so the slot is still taken
				close(goOn)
				if err := r.gateway.Shutdown(t.Context(), r.server.Config); err != nil {
					t.Fatal(err)
				}
				if got := r.all()[1]; got.Status != 200 || got.Meters["tokens"] != schemas.Whole(60) || got.Bytes != uint64(len(lastEvent)) || !got.Billable() {
					t.Errorf("recorded %+v", got)
				}
			})
		})
	}
}

func TestUsageIsChargedIfTheClientLeftBeforeTheResponse(t *testing.T) {
	eachWay(t, metered, 0, func(t *testing.T, start func(http.HandlerFunc) watched) {
		ctx, hangUp := context.WithCancel(t.Context())
		goOn := make(chan struct{})
		r := start(func(w http.ResponseWriter, req *http.Request) {
			hangUp()
			<-goOn
			reportUsage(w, req)
		})
		if _, err := r.try(r.request("GET", "/", nil).WithContext(ctx)); err == nil {
			t.Error("the client has a response")
		}
		<-r.left
		close(goOn)
		if got := r.onlyRecord(200); got.Meters["tokens"] != schemas.Whole(60) || got.Bytes != 0 || !got.Billable() {
			t.Errorf("recorded %+v", got)
		}
	})
}

// neverReporting returns a service whose response goes on until it is canceled. A request
// for /ping makes that response write once more, and is answered when it has.
func neverReporting() http.HandlerFunc {
	write, written := make(chan struct{}), make(chan struct{})
	return func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/ping" {
			close(write)
			<-written
			return
		}
		w.Header().Set("X-Usage", "7")
		sendLastEvent(w)
		select {
		case <-write:
			sendLastEvent(w)
		case <-req.Context().Done():
		}
		close(written)
		<-req.Context().Done()
	}
}

func TestTheWaitForUsageEndsAtItsBoundOrAtShutdown(t *testing.T) {
	for name, meterWait := range map[string]time.Duration{"bound": 10 * time.Millisecond, "shutdown": time.Hour} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, strings.Replace(metered, "routes: [", "routes: [{api: /ping, exempt: true}, ", 1), meterWait, func(t *testing.T, start func(http.HandlerFunc) watched) {
				r := start(neverReporting())
				if r.hangUpAtLastEvent(nil); name == "shutdown" {
					// The gateway learns of a hang-up in another goroutine, or at the latest from the next write.
					r.want(r.get("/ping"), 200)
					r.cutOff()
				}
				if got := r.onlyRecord(200); got.Meters["tokens"] != schemas.Whole(7) || !got.Billable() {
					t.Errorf("recorded %+v", got)
				}
			})
		})
	}
}

func TestAHandlersErrorAtAHangUpDoesNotMakeItsWorkFree(t *testing.T) {
	arrived := make(chan struct{})
	r := newRig(t, roomy).wrap(func(w http.ResponseWriter, req *http.Request) {
		stall("", arrived)(w, req)
		http.Error(w, req.Context().Err().Error(), http.StatusInternalServerError)
	})
	conn := r.dial(keyedGET)
	<-arrived
	_ = conn.Close()
	if record := r.onlyRecord(499); !record.Billable() {
		t.Errorf("recorded %+v", record)
	}
}

func (r *rig) wantUnbilled(requests int) {
	r.Helper()
	for deadline := time.Now().Add(patience); len(r.all()) < requests; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("%d of %d requests have a record", len(r.all()), requests)
		}
	}
	for _, record := range r.all() {
		if _, marked := record.Meters[schemas.MeterUnbilledStatus]; record.Status != 499 || record.Billable() || marked {
			r.Errorf("recorded %+v", record)
		}
	}
}

func TestAClientThatGaveUpBeforeItWasAcceptedIsNotBilled(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells that a connection with unread bytes has been closed")
	}
	var served atomic.Int64
	service := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served.Add(1) })
	for _, proxied := range []bool{false, true} {
		r := newRig(t, roomy)
		handler := r.gateway.Wrap(service)
		if proxied {
			handler = must(r.gateway.Proxy(gateway.ProxyOptions{Upstream: upstream(t, service)}))
		}
		r.unstarted(handler)
		for range 10 {
			_ = r.dial(keyedGET).Close()
			_ = r.dial("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 2\n\n{}").Close()
		}
		r.server.Start()
		if r.wantUnbilled(20); served.Load() > 0 {
			t.Errorf("the service saw %d requests", served.Load())
		}
	}
}

func TestAClientThatGaveUpWhileItWasDecidedIsNotBilled(t *testing.T) {
	ctx, hangUp := context.WithCancel(t.Context())
	r, recorder := &rig{T: t}, &interrupter{act: hangUp}
	r.book = &recorder.book
	req := httptest.NewRequestWithContext(ctx, "GET", "/", nil)
	req.Header.Set("X-Api-Key", "secret")
	gateway.New(newEnforcer(roomy), recorder, gateway.Options{}).
		Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the handler ran") })).
		ServeHTTP(httptest.NewRecorder(), req)
	r.wantUnbilled(1)
}

func TestAClientThatGaveUpWhileTheUpstreamWasDialedIsNotBilled(t *testing.T) {
	for _, text := range []string{roomy, metered} {
		silent := must(net.Listen("tcp", "127.0.0.1:0")) // it never answers the TLS handshake
		r := newRig(t, text).proxyTo(gateway.ProxyOptions{Upstream: "https://" + silent.Addr().String(), DialTimeout: patience})
		client := r.dial(keyedGET)
		dialed := must(silent.Accept())
		_ = client.Close()
		r.wantUnbilled(1)
		_, _ = dialed.Close(), silent.Close()
	}
}
