package node_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/schemas"
)

// Each tenant has one application, ten credentials and one rule.
const keysPerTenant = 10

func benchKey(i int) string { return fmt.Sprintf("key-%d", i) }

func largeConfig(tenants int) *rules.Config {
	cfg := parse(`
shadow_for: 0s
plans: {team: {limits: {credential: {rate: 1000, per: 1s}, tenant: {ceiling: 1000000000, per: month}}}}
services: {directory: {routes: [{api: GET /v1/users}, {api: /}]}}`)
	cfg.Tenants, cfg.Rules = map[string]rules.Tenant{}, map[string]rules.Rule{}
	for t := range tenants {
		name, credentials := fmt.Sprintf("tenant-%d", t), map[string]rules.Credential{}
		for i := t * keysPerTenant; i < (t+1)*keysPerTenant; i++ {
			credentials[benchKey(i)] = rules.Credential{KeySHA256: hashOf(benchKey(i))}
		}
		cfg.Tenants[name] = rules.Tenant{Plan: rules.PlanList{{Plan: "team"}}, Applications: map[string]rules.Application{"web": {Credentials: credentials}}}
		cfg.Rules["users-"+name] = rules.Rule{
			Scope: rules.RuleScope{Service: "directory", API: "GET /v1/users", Tenant: name},
			Limit: rules.Limit{Rate: 10_000, Per: "1s"},
		}
	}
	return cfg
}

// BenchmarkPropagation times single changes, from the start of the API call to the
// first decision under the new snapshot, on a node in its own process:
//
//	go test ./enforcer/node -run '^$' -bench Propagation -benchtime 50x -timeout 30m
func BenchmarkPropagation(b *testing.B) {
	for _, tenants := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("%d_rules_%d_credentials", tenants, tenants*keysPerTenant), func(b *testing.B) { benchmarkPropagation(b, tenants) })
	}
}

func benchmarkPropagation(b *testing.B, tenants int) {
	if runtime.GOOS != "linux" {
		b.Skip("resident memory is read from /proc")
	}
	p, dir := newPlane(b), b.TempDir()
	p.applyConfig(largeConfig(tenants))
	runtime.GC() // the control plane's garbage from loading would be collected during the timing
	admin := must(client.New(p.directServer.URL, adminToken))

	n := startMeasuredNode(p, dir)
	b.Logf("started from the control plane in %v: %d MB sent, peak resident %d MB", n.startedIn, p.sentBytes.Load()>>20, n.measure().PeakBytes>>20)
	time.Sleep(3 * time.Second)
	quiet, sentBefore := n.measure(), p.sentBytes.Load()
	var took []time.Duration
	for b.Loop() {
		time.Sleep(rand.N(100 * time.Millisecond)) // so that changes fall anywhere between two looks of the watcher
		began := time.Now()
		promote(b, admin, len(took))
		took = append(took, time.UnixMicro(n.next().DecidedUS).Sub(began))
	}
	busy, sent := n.measure(), p.sentBytes.Load()-sentBefore
	n.kill()
	p.goDown()
	n = startMeasuredNode(p, dir)
	b.Logf("started from its cache in %v: peak resident %d MB", n.startedIn, n.measure().PeakBytes>>20)

	slices.Sort(took)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(took[len(took)/2].Seconds()*1e3, "median-ms")
	b.ReportMetric(took[len(took)-1].Seconds()*1e3, "worst-ms")
	b.ReportMetric(float64(sent)/float64(len(took)), "sent-B/change")
	b.ReportMetric(float64(busy.Decided), "decisions")
	b.ReportMetric(float64(busy.Refused), "refused")
	b.ReportMetric(float64(busy.P999NS)/1e3, "decide-p99.9-µs")
	b.ReportMetric(float64(busy.WorstNS)/1e3, "decide-worst-µs")
	b.ReportMetric(float64(quiet.WorstNS)/1e3, "quiet-worst-µs")
	b.ReportMetric(float64(busy.PeakBytes>>20), "peak-resident-MB")
	b.ReportMetric(float64(busy.GoalBytes>>20), "heap-goal-MB")
}

// promote is one change: it enforces the rule of the i'th tenant.
func promote(b *testing.B, admin *client.Client, i int) {
	must(client.Call[struct{}](b.Context(), admin, client.Request{
		Method: http.MethodPost, Path: fmt.Sprintf("/rules/users-tenant-%d/promote", i), Header: map[string]string{"If-Match": `"1"`},
	}))
}

// observation is a line from the measured node: either that it has decided under
// a new snapshot, or its figures since it was last asked for them.
type observation struct {
	DecidedUS                  int64
	P999NS, WorstNS, PeakBytes int64
	GoalBytes                  int64 // of the heap, which the collector lets a busy node reach
	Decided, Refused           int64
}

type measuredNode struct {
	startedIn time.Duration
	asking    io.Writer
	answers   *json.Decoder
	kill      func()
}

func startMeasuredNode(p *plane, dir string) *measuredNode {
	cmd := exec.Command(must(os.Executable()), "http://"+p.link.Addr(), p.kafka, dir)
	cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"=measured"), &p.log
	n := &measuredNode{asking: must(cmd.StdinPipe()), answers: json.NewDecoder(must(cmd.StdoutPipe()))}
	n.kill = func() { _, _ = cmd.Process.Kill(), cmd.Wait() } // it may be dead already
	began := time.Now()
	check(cmd.Start())
	p.Cleanup(n.kill)
	n.startedIn = time.UnixMicro(n.next().DecidedUS).Sub(began).Round(time.Millisecond)
	return n
}

func (n *measuredNode) next() (o observation) {
	check(n.answers.Decode(&o))
	return o
}

func (n *measuredNode) measure() observation {
	must(io.WriteString(n.asking, "\n"))
	return n.next()
}

// runMeasuredNode decides for 100,000 callers, in bursts about a millisecond apart, until its input ends.
func runMeasuredNode(url, kafka, dir string) {
	n := must(node.Open(context.Background(), node.Options{URL: url, Token: nodeToken, Kafka: kafka, Dir: dir}))
	var asked atomic.Bool
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			asked.Store(true)
		}
		os.Exit(0)
	}()
	keys, out := make([]string, 100_000), json.NewEncoder(os.Stdout)
	for i := range keys {
		keys[i] = benchKey(i)
	}
	var refused atomic.Int64
	// conclude waits for the allocator if need be, as a request's own goroutine would.
	conclude := func(d *enforcer.Decision) {
		for ; d.Pending(); n.Enforcer().Resume(time.Now(), d) {
			woken, deadline := d.Awaited()
			select {
			case <-woken:
			case <-time.After(time.Until(deadline)):
			}
		}
		if d.Verdict != schemas.Allow {
			refused.Add(1)
		}
	}
	d := new(enforcer.Decision)
	var snapshot, latest uint64
	for took := []time.Duration(nil); ; time.Sleep(time.Millisecond) {
		for range 20 {
			request := enforcer.Request{Key: keys[rand.N(len(keys))], Method: http.MethodGet, Path: "/v1/users"}
			began := time.Now()
			n.Enforcer().Decide(&request, began, d)
			if took, latest = append(took, time.Since(began)), d.Snapshot; d.Pending() {
				go conclude(d)
				d = new(enforcer.Decision)
			} else {
				conclude(d)
			}
		}
		if latest != snapshot {
			snapshot = latest
			check(out.Encode(observation{DecidedUS: time.Now().UnixMicro()}))
		}
		if asked.Swap(false) {
			slices.Sort(took)
			goal := []metrics.Sample{{Name: "/gc/heap/goal:bytes"}}
			metrics.Read(goal)
			check(out.Encode(observation{
				P999NS: int64(took[len(took)*999/1000]), WorstNS: int64(took[len(took)-1]),
				PeakBytes: peakResidentBytes(), GoalBytes: int64(goal[0].Value.Uint64()),
				Decided: int64(len(took)), Refused: refused.Swap(0),
			}))
			took = took[:0]
		}
	}
}

// peakResidentBytes reads Linux's own figure, because getrusage counts the parent's memory from before exec.
func peakResidentBytes() (bytes int64) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "VmHWM:")
	must(fmt.Sscan(rest, &bytes))
	return bytes << 10
}
