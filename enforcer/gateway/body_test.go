package gateway_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

var (
	chatRoute   = roomy + "services: {s: {routes: [{api: /, usage: openai}]}}"
	renderRoute = keyed("tenant: {meter: seconds, ceiling: 100, per: day}") +
		"services: {s: {routes: [{api: /, meters: {seconds: {json: usage.seconds}}, dimensions: {quality: {header: X-Quality}}}]}}"
	bothWays = []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy}
)

const (
	streamedChat = `{"messages":[],"stream":true}`
	firstChunk   = `data: {"model":"m","choices":[{}]}` + "\n\n"
	usageChunk   = `data: {"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":7}}` + "\n\n"
	chatUsage    = "map[cache_write_tokens:0 cached_input_tokens:0 input_tokens:10 output_tokens:7] [] map[model:m]"
)

func (r *rig) wantRead(record schemas.Record, want string) {
	r.Helper()
	if got := fmt.Sprint(record.Meters, record.UnreadMeters, record.Dimensions); got != want {
		r.Errorf("recorded %s, want %s", got, want)
	}
}

func zipped(text string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	must(io.WriteString(w, text))
	must(0, w.Close())
	return out.String()
}

// chatService streams as OpenAI does. It calls pause after the first chunk.
func chatService(pause func(*http.Request)) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		asked := bytes.Contains(must(io.ReadAll(req.Body)), []byte(`"include_usage":true`))
		_, _ = io.WriteString(w, firstChunk)
		w.(http.Flusher).Flush()
		if pause(req); asked && req.Context().Err() == nil {
			_, _ = io.WriteString(w, usageChunk+lastEvent)
		}
	}
}

func TestDecimalsInACompressedBodyAreRecordedBeforeItsLastByte(t *testing.T) {
	for _, serve := range bothWays {
		body := func(seconds string) string { return zipped(`{"usage":{"seconds":` + seconds + "}}") }
		r := serve(newRig(t, renderRoute), func(w http.ResponseWriter, req *http.Request) {
			text := body(req.URL.RawQuery)
			w.Header().Set("X-Quality", "hd")
			w.Header().Set("Content-Encoding", req.Header.Get("Accept-Encoding"))
			w.Header().Set("Content-Length", strconv.Itoa(len(text)))
			_, _ = io.WriteString(w, text)
			w.(http.Flusher).Flush()
		})
		var sum schemas.Quantity
		// What remains is less the request's reservation, which is the most that one has used.
		for i, c := range [][2]string{{"12", "99"}, {"12.0", "76"}, {"12.5", "64"}, {"0", "50"}} {
			req := r.request("GET", "/?"+c[0], nil)
			req.Header.Set("Accept-Encoding", "compress, gzip")
			a := must(r.try(req))
			if r.want(a, 200, "Content-Encoding: gzip", "X-RateLimit-Remaining: "+c[1]); a.body != body(c[0]) {
				t.Errorf("the client got %q", a.body)
			}
			sum = sum.Plus(r.all()[i].Meters["seconds"])
		}
		if r.wantRead(r.all()[2], "map[seconds:12.5] [] map[quality:hd]"); sum.String() != "36.5" {
			t.Errorf("the sum is %v", sum)
		}
	}
}

func TestAHandlersValuesGoBeforeTheResponses(t *testing.T) {
	r := newRig(t, renderRoute).wrap(func(w http.ResponseWriter, req *http.Request) {
		ctx := req.Context()
		if gateway.SetDecimalMeter(ctx, "seconds", "0.25") != nil || gateway.SetDimension(ctx, "quality", "4k") != nil {
			t.Error("a listed name was refused")
		}
		if gateway.SetDecimalMeter(ctx, "seconds", "-1") == nil || gateway.SetDimension(ctx, "seconds", "x") == nil {
			t.Error("a negative quantity or an unlisted dimension was taken")
		}
		w.Header().Set("X-Quality", "hd")
		_, _ = io.WriteString(w, `{"usage":{"seconds":1}}`)
	})
	r.get("/")
	r.wantRead(r.onlyRecord(200), "map[seconds:0.25] [] map[quality:4k]")
}

func TestABodyThatAnOuterMiddlewareWillCompressIsReadPlain(t *testing.T) {
	r, w := newRig(t, renderRoute), httptest.NewRecorder()
	w.Header().Set("Content-Encoding", "gzip")
	req := httptest.NewRequest("GET", "/", nil)
	req.Header.Set("X-Api-Key", "secret")
	r.gateway.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"usage":{"seconds":1}}`) })).ServeHTTP(w, req)
	r.wantRead(r.all()[0], "map[seconds:1] [] map[]")
}

func TestAStreamIsChargedWhetherOrNotItsClientAsksForUsage(t *testing.T) {
	for name, c := range map[string]struct{ request, encoding, rest string }{
		"not asked": {streamedChat, "identity", lastEvent},
		"long":      {`{"messages":["` + strings.Repeat("a", 2<<20) + `"],"stream":true}`, "identity", lastEvent},
		"asked":     {`{"messages":[],"stream":true,"stream_options":{"include_usage":true}}`, "gzip", usageChunk + lastEvent},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachWay(t, chatRoute, 0, func(t *testing.T, start func(http.HandlerFunc) watched) {
				goOn := make(chan struct{})
				r := start(chatService(func(req *http.Request) {
					if <-goOn; req.Header.Get("Accept-Encoding") != c.encoding {
						t.Errorf("the service got %v", req.Header)
					}
				}))
				res, err := r.server.Client().Do(r.request("POST", "/", strings.NewReader(c.request)))
				if err != nil {
					t.Fatal(err)
				}
				must(io.ReadFull(res.Body, make([]byte, len(firstChunk)))) // the service sends no more until this has come
				close(goOn)
				if rest := must(readAnswer(res, nil)).body; rest != c.rest || r.all()[0].Bytes != uint64(len(firstChunk+rest)) {
					t.Errorf("the stream went on with %q, and the record is %+v", rest, r.all())
				}
				r.wantRead(r.all()[0], chatUsage)
			})
		})
	}
}

func TestAnEditedStreamLosesItsDeclaredLength(t *testing.T) {
	for _, serve := range bothWays {
		r := serve(newRig(t, chatRoute), func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", strconv.Itoa(len(firstChunk+usageChunk+"data: [DO")))
			_, _ = io.WriteString(w, firstChunk+usageChunk+"data: [DO")
		})
		if a := must(r.try(r.request("POST", "/", strings.NewReader(streamedChat)))); a.body != firstChunk+"data: [DO" {
			t.Errorf("the client got %q", a.body)
		}
		r.wantRead(r.onlyRecord(200), chatUsage)
	}
}

func TestAStreamIsReadOnForABoundedTimeAfterAHangUp(t *testing.T) {
	for meterWait, want := range map[time.Duration]string{
		time.Hour:             chatUsage,
		10 * time.Millisecond: "map[] [cache_write_tokens cached_input_tokens input_tokens output_tokens] map[model:m]",
	} {
		t.Run(meterWait.String(), func(t *testing.T) {
			t.Parallel()
			eachWay(t, chatRoute, meterWait, func(t *testing.T, start func(http.HandlerFunc) watched) {
				goOn, report := context.WithCancel(t.Context())
				defer report()
				r := start(chatService(func(req *http.Request) {
					select {
					case <-goOn.Done():
					case <-req.Context().Done():
					}
				}))
				if r.hangUpAtLastEvent(strings.NewReader(streamedChat)); want == chatUsage {
					report()
				}
				record := r.onlyRecord(200)
				if r.wantRead(record, want); !record.Billable() || record.Bytes != uint64(len(firstChunk)) {
					t.Errorf("recorded %+v", record)
				}
			})
		})
	}
}

func TestAModelsStreamIsReadOnWhileItKeepsComing(t *testing.T) {
	const meterWait = 200 * time.Millisecond
	for lasts, unread := range map[time.Duration]int{3 * meterWait: 0, time.Hour: 4} {
		t.Run(lasts.String(), func(t *testing.T) {
			t.Parallel()
			eachWay(t, chatRoute, meterWait, func(t *testing.T, start func(http.HandlerFunc) watched) {
				r := start(func(w http.ResponseWriter, req *http.Request) {
					chatService(func(*http.Request) {
						for began := time.Now(); time.Since(began) < lasts && req.Context().Err() == nil; time.Sleep(time.Millisecond) {
							_, _ = io.WriteString(w, firstChunk)
							w.(http.Flusher).Flush()
						}
					})(w, req)
				})
				r.hangUpAtLastEvent(strings.NewReader(streamedChat))
				if record := r.onlyRecord(200); len(record.UnreadMeters) != unread {
					t.Errorf("recorded %+v", record)
				}
			})
		})
	}
}

func TestAModelsSilenceAfterAHangUpGetsTwoWaits(t *testing.T) {
	t.Parallel()
	const meterWait = time.Second
	arrived := make(chan struct{})
	r := newRigWaiting(t, chatRoute, meterWait).proxy(func(w http.ResponseWriter, req *http.Request) {
		close(arrived)
		time.Sleep(meterWait + meterWait/10)
		chatService(func(*http.Request) {})(w, req)
	})
	conn := r.dial(fmt.Sprintf("POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: %d\n\n%s", len(streamedChat), streamedChat))
	<-arrived
	_ = conn.Close()
	r.wantRead(r.onlyRecord(200), chatUsage)
}

func TestAStoredAnswerIsNotChargedAgain(t *testing.T) {
	r := newRig(t, chatRoute).proxy(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, firstChunk+usageChunk) })
	r.get("/v1/responses/resp_1")
	must(r.try(r.request("GET", "/v1/chat/completions/x", strings.NewReader(streamedChat))))
	must(r.try(r.request("POST", "/v1/responses/compact", nil)))
	r.wantRead(r.all()[0], "map[cache_write_tokens:0 cached_input_tokens:0 input_tokens:0 output_tokens:0] [] map[model:m]")
	r.wantRead(r.all()[1], chatUsage)
	r.wantRead(r.all()[2], chatUsage)
}

func TestNoTunnelGoesAroundMetersInTheBody(t *testing.T) {
	r := newRig(t, chatRoute).proxy(func(w http.ResponseWriter, req *http.Request) { _, _ = io.WriteString(w, req.Header.Get("Upgrade")) })
	if a := r.raw("GET", "/", "X-Api-Key: secret", "Connection: Upgrade", "Upgrade: websocket"); a.StatusCode != 200 || a.body != "" {
		t.Errorf("the upstream was asked for %q", a.body)
	}
}

func TestAChatRequestThatCannotBeReadReachesNobodyAndIsNotBilled(t *testing.T) {
	const start = "POST / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 20\n"
	service := func(http.ResponseWriter, *http.Request) { t.Error("the service was called") }
	check := func(r *rig, request string, status uint64) {
		if conn := r.dial(start + request); status == 499 {
			_ = conn.Close()
			r.wantUnbilled(1)
		} else if problem := must(io.ReadAll(bodyFrom(conn))); !bytes.Contains(problem, []byte(`"detail"`)) {
			t.Errorf("the client got %s", problem)
		}
		if record := r.onlyRecord(status); record.Billable() || record.UnreadMeters != nil {
			t.Errorf("recorded %+v", record)
		}
	}
	for _, serve := range bothWays {
		check(serve(newRig(t, chatRoute), service), "Content-Encoding: compress\n\n"+strings.Repeat("x", 20), 415)
		check(serve(newRig(t, chatRoute), service), "Content-Encoding: gzip\n\n"+strings.Repeat("x", 20), 400)
		check(serve(newRig(t, chatRoute), service), "\n{", 499)
	}
	check(newRig(t, chatRoute).proxyTo(gateway.ProxyOptions{Upstream: upstream(t, service), StallTimeout: 10 * time.Millisecond}), "\n{", 408)
}

func TestNoPromptOrAnswerIsStoredOrLogged(t *testing.T) {
	const private = "my private words"
	var log bytes.Buffer
	r := &rig{T: t, book: new(book)}
	r.gateway = gateway.New(newEnforcer(chatRoute), r.book, gateway.Options{Log: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	r.proxy(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `data: {"choices":[%[1]q],"usage":{"prompt_tokens":%[1]q,"completion_tokens":%[1]q}}`+"\n\n", private)
	})
	a := must(r.try(r.request("POST", "/", strings.NewReader(`{"stream":true,"messages":["`+private+`"]}`))))
	kept := fmt.Sprintf("%+v %s", r.onlyRecord(200), &log)
	if !strings.Contains(a.body, private) || strings.Contains(kept, "private") || !strings.Contains(kept, "could not be read") {
		t.Errorf("the client got %s, and the gateway kept %s", a.body, kept)
	}
}
