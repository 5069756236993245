package e2e

import (
	"bufio"
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/testengines"
)

// BenchmarkOpenStreams reports the peak resident memory of `serve` with 10,000 streams of server-sent events open,
// each on a connection of its own, with a prompt of 4 KB and an event every two seconds.
//
// An HTTP/1.1 upstream takes a second descriptor for each. If the limit on open files has no room for that, fewer are opened.
func BenchmarkOpenStreams(b *testing.B) {
	for _, upstream := range []string{"http1", "http2"} {
		b.Run(upstream+"/plain", func(b *testing.B) { openStreams(b, upstream == "http2", "") })
		b.Run(upstream+"/metered", func(b *testing.B) { openStreams(b, upstream == "http2", ", usage: openai") })
	}
}

func endlessChat(w http.ResponseWriter, req *http.Request) {
	if _, _ = io.Copy(io.Discard, req.Body); req.URL.Path != "/v1/chat/completions" {
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for req.Context().Err() == nil {
		_, _ = io.WriteString(w, `data: {"id":"chatcmpl-1","object":"chat.completion.chunk","model":"large","choices":[{"index":0,"delta":{"content":"Hello"}}],"usage":null}`+"\n\n")
		w.(http.Flusher).Flush()
		time.Sleep(2 * time.Second)
	}
}

func openStreams(b *testing.B, overHTTP2 bool, usage string) {
	b.Setenv("GOGC", "") // the program's own
	behind := httptest.NewUnstartedServer(http.HandlerFunc(endlessChat))
	if behind.EnableHTTP2 = overHTTP2; overHTTP2 {
		behind.StartTLS()
		b.Setenv("SSL_CERT_FILE", writeFile(b, "upstream.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: behind.Certificate().Raw}))))
	} else {
		behind.Start()
	}
	b.Cleanup(behind.Close)
	tenants, err := os.ReadFile(configFile(b, "credential: {rate: 100000, per: 1s}", 1))
	check(b, err)
	s := oneMachine(b, "--config", writeFile(b, "streams.yaml", fmt.Sprintf(
		"%strusted_proxies: [127.0.0.0/8]\nservices: {llm: {upstream: %q, routes: [{api: POST /v1/chat/completions%s}]}}", tenants, behind.URL, usage)))
	streams := 10_000
	if !overHTTP2 {
		streams = min(streams, int(s.gateway.scrape("connections_limit"))/2-200)
	}

	ctx, cancel := context.WithTimeout(b.Context(), 5*time.Minute)
	var reading, opening conc.WaitGroup
	defer reading.Wait()
	defer cancel()
	c, prompt := &http.Client{Transport: new(http.Transport)}, strings.Repeat("Say hello. ", 372)
	post := func(path, padding string) (*http.Response, error) {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url+path, strings.NewReader(`{"model":"large","stream":true,"messages":[{"role":"user","content":"`+prompt+`"}]}`))
		req.Header = http.Header{"X-Api-Key": {"k0"}, "X-Padding": {padding}}
		return c.Do(req)
	}
	var asked, open atomic.Int64
	for range 16 {
		opening.Go(func() {
			for asked.Add(1) <= int64(streams) {
				res, err := post("/v1/chat/completions", "") //nolint:bodyclose // it ends with ctx
				if err != nil || res.StatusCode != http.StatusOK {
					b.Errorf("a stream got %v, %v", res, err)
					return
				}
				reading.Go(func() {
					if body := bufio.NewReaderSize(res.Body, 256); !strings.Contains(firstLine(body), "Hello") {
						b.Error("a stream had no event")
					} else {
						open.Add(1)
						_, _ = io.Copy(io.Discard, body)
						open.Add(-1)
					}
				})
			}
		})
	}
	opening.Wait()

	// The heap is largest just before a collection, so other requests make garbage until one has run with every stream open.
	collections := func() string {
		_, body := fetch(http.DefaultClient, s.gateway.admin+"/metrics")
		return matches(`go_gc_duration_seconds_count (\d+)`, body)[0][1]
	}
	for range 2 { // the first may have begun earlier
		before := collections()
		testengines.Eventually(b, "the gateway has collected its garbage", func() bool {
			for range 200 {
				res, err := post("/other", strings.Repeat("x", 50_000))
				check(b, err)
				check(b, res.Body.Close())
			}
			return collections() != before
		})
	}
	if open.Load() != int64(streams) {
		b.Fatalf("%d of %d streams are open", open.Load(), streams)
	}
	peak := peakMB(s.gateway.cmd.Process.Pid)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(streams), "streams")
	b.ReportMetric(peak, "peak-MB")
	b.ReportMetric(peak*1000/float64(streams), "KB/stream")
}

func firstLine(r *bufio.Reader) string {
	line, _ := r.ReadString('\n') // the caller checks what came
	return line
}
