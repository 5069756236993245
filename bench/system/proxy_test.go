package system

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/testengines"
)

var loadFor = flag.Duration("load", 10*time.Second, "how long wrk runs, and how long an idle server is watched")

func upstream(b *testing.B) (address string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }))
	b.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

var wrkTotals = regexp.MustCompile(`(?s)(\d+) requests in .*Requests/sec:\s+([\d.]+)`)

// load has wrk send every key in turn over 32 connections, and returns how many requests were answered.
func load(b *testing.B, address string, duration time.Duration) (requests float64) {
	script := writeFile(b, "keys.lua", fmt.Appendf(nil, `
local requests, i = {}, 0
function init()
  for key in string.gmatch("%s", "%%S+") do
    requests[#requests + 1] = wrk.format("GET", "/v1/users", {["X-Api-Key"] = key})
  end
end
function request()
  i = i %% #requests + 1
  return requests[i]
end`, strings.Join(shuffledKeys(), " ")))
	var rates float64
	for b.Loop() {
		out := run(b, "wrk", "-t1", "-c32", fmt.Sprintf("-d%.0fs", duration.Seconds()), "-s", script, "http://"+address)
		totals := wrkTotals.FindStringSubmatch(out)
		if totals == nil || strings.Contains(out, "Non-2xx") || strings.Contains(out, "Socket errors") {
			b.Fatal(out)
		}
		n, _ := strconv.ParseFloat(totals[1], 64) // the pattern has matched a number
		rate, _ := strconv.ParseFloat(totals[2], 64)
		requests, rates = requests+n, rates+rate
	}
	b.ReportMetric(rates/float64(b.N), "requests/s")
	b.ReportMetric(0, "ns/op")
	return requests
}

// served is `tollbook serve` on embedded engines, with four limits in force.
type served struct {
	binary, data, gateway string
	own, clickhouse       int // process ids
}

func serve(b *testing.B) *served {
	testengines.Need(b, "pgrep")
	dir, admin := b.TempDir(), testengines.FreeAddr(b)
	s := &served{binary: filepath.Join(dir, "tollbook"), data: filepath.Join(dir, "data"), gateway: testengines.FreeAddr(b)}
	run(b, "go", "-C", "../..", "build", "-o", s.binary, "./cmd/tollbook")
	cmd := exec.Command(s.binary, "serve", "--data", s.data, "--config", writeFile(b, "tollbook.yaml", fourLimits(everyKey())),
		"--listen", s.gateway, "--admin", admin, "--upstream", "http://"+upstream(b))
	start(b, s.gateway, cmd)
	request, err := http.NewRequest(http.MethodGet, "http://"+s.gateway+"/v1/users", nil)
	check(b, err)
	request.Header.Set("X-Api-Key", key(0))
	testengines.Eventually(b, "the gateway has four limits", func() bool {
		response, err := http.DefaultClient.Do(request)
		return err == nil && response.Body.Close() == nil && strings.Count(response.Header.Get("RateLimit"), ";r=") == len(scopes)
	})
	s.own = cmd.Process.Pid
	_, err = fmt.Sscan(run(b, "pgrep", "-P", strconv.Itoa(s.own)), &s.clickhouse)
	check(b, err)
	return s
}

// BenchmarkProxy has the broker, the consumer, ClickHouse and the check of seals
// on the same cores. The time to a complete proof shows whether they kept up.
func BenchmarkProxy(b *testing.B) { benchmarkProxy(b, *loadFor) }

// BenchmarkProxyTenfold goes on for ten times as long, to show whether memory grows with the records.
func BenchmarkProxyTenfold(b *testing.B) { benchmarkProxy(b, 10**loadFor) }

func benchmarkProxy(b *testing.B, duration time.Duration) {
	testengines.Need(b, "wrk")
	s := serve(b)
	own, clickhouse := cpuSeconds(b, s.own), cpuSeconds(b, s.clickhouse)
	requests := load(b, s.gateway, duration)
	ended := time.Now()
	b.ReportMetric(1e6*(cpuSeconds(b, s.own)-own)/requests, "cpu-µs")
	b.ReportMetric(1e6*(cpuSeconds(b, s.clickhouse)-clickhouse)/requests, "clickhouse-cpu-µs")
	b.ReportMetric(residentMB(b, s.own, "VmHWM")+residentMB(b, s.clickhouse, "VmHWM"), "peak-MB")
	b.ReportMetric(residentMB(b, s.clickhouse, "VmHWM"), "clickhouse-MB")
	var proof struct{ Records float64 }
	check(b, json.Unmarshal([]byte(run(b, s.binary, "verify", "--data", s.data, "--wait", "1m", "--format", "json")), &proof))
	if proof.Records < requests {
		b.Fatalf("%.0f requests have %.0f records", requests, proof.Records)
	}
	b.ReportMetric(time.Since(ended).Seconds(), "proven-after-s")
	reportAddedLatency(b, s.gateway, requests/b.Elapsed().Seconds())
}

// BenchmarkIdle sums `serve` and its ClickHouse.
func BenchmarkIdle(b *testing.B) {
	s := serve(b)
	time.Sleep(*loadFor / 2) // past the work of starting
	before := cpuSeconds(b, s.own, s.clickhouse)
	for b.Loop() {
		time.Sleep(*loadFor)
	}
	b.ReportMetric(100*(cpuSeconds(b, s.own, s.clickhouse)-before)/b.Elapsed().Seconds(), "core-%")
	b.ReportMetric(residentMB(b, s.own, "VmRSS")+residentMB(b, s.clickhouse, "VmRSS"), "resident-MB")
	b.ReportMetric(residentMB(b, s.clickhouse, "VmRSS"), "clickhouse-MB")
	b.ReportMetric(0, "ns/op")
}

// bareVariable makes this binary a proxy. It holds the address to listen on, and the upstream's.
const bareVariable = "TOLLBOOK_BENCH_BARE_PROXY"

// BenchmarkBareProxy is httputil.ReverseProxy alone in a process, with pooled
// connections and buffers, and a heap large enough that the collector seldom runs.
func BenchmarkBareProxy(b *testing.B) {
	testengines.Need(b, "wrk")
	self, err := os.Executable()
	check(b, err)
	address, cmd := testengines.FreeAddr(b), exec.Command(self)
	cmd.Env = []string{bareVariable + "=" + address + " " + upstream(b), "GOGC=1000"}
	start(b, address, cmd)
	requests := load(b, address, *loadFor)
	b.ReportMetric(1e6*cpuSeconds(b, cmd.Process.Pid)/requests, "cpu-µs")
	reportAddedLatency(b, address, requests/b.Elapsed().Seconds())
}

func runBareProxy() {
	address, upstream, ok := strings.Cut(os.Getenv(bareVariable), " ")
	if !ok {
		return
	}
	target := &url.URL{Scheme: "http", Host: upstream}
	log.Fatal(http.ListenAndServe(address, &httputil.ReverseProxy{
		Rewrite:    func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:  &http.Transport{MaxIdleConnsPerHost: 1024, DisableCompression: true},
		BufferPool: &buffers{sync.Pool{New: func() any { return new(buffer) }}},
	}))
}

type (
	buffer  [32 << 10]byte
	buffers struct{ pool sync.Pool }
)

func (p *buffers) Get() []byte  { return p.pool.Get().(*buffer)[:] }
func (p *buffers) Put(b []byte) { p.pool.Put((*buffer)(b)) }

// BenchmarkNginx has four limit_req zones, a buffered access log and kept-alive connections.
func BenchmarkNginx(b *testing.B) {
	testengines.Need(b, "wrk", "nginx")
	var zones, limits, paths string
	for _, scope := range scopes {
		zones += fmt.Sprintf("limit_req_zone $http_x_api_key zone=%s:32m rate=1000000r/s;\n", scope)
		limits += fmt.Sprintf("limit_req zone=%s burst=1000000 nodelay;\n", scope)
	}
	for _, module := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		paths += module + "_temp_path tmp;\n"
	}
	address := testengines.FreeAddr(b)
	conf := writeFile(b, "nginx.conf", fmt.Appendf(nil, `
daemon off; pid nginx.pid; worker_processes %d; events {}
http {
  %s %s
  access_log access.log combined buffer=64k flush=1s;
  upstream api { server %s; keepalive 64; keepalive_requests 100000000; }
  server {
    listen %s reuseport;
    keepalive_requests 100000000;
    location / { %s proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection ""; }
  }
}`, runtime.NumCPU(), zones, paths, upstream(b), address, limits))
	start(b, address, exec.Command("nginx", "-e", "stderr", "-p", filepath.Dir(conf), "-c", conf))
	reportAddedLatency(b, address, load(b, address, *loadFor)/b.Elapsed().Seconds())
}
