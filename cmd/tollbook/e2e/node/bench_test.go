package node_test

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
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
//	go test ./cmd/tollbook/e2e/node -run '^$' -bench Propagation -benchtime 50x -timeout 30m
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
	// The measured node is its package's test binary, which can time the node's enforcer alone.
	program := filepath.Join(b.TempDir(), "node.test")
	if out, err := exec.Command("go", "test", "-c", "-o", program, "github.com/tollbook/tollbook/enforcer/node").CombinedOutput(); err != nil {
		b.Fatalf("building the measured node: %v: %s", err, out)
	}
	p.applyConfig(largeConfig(tenants))
	runtime.GC() // the control plane's garbage from loading would be collected during the timing
	admin := must(client.New(p.directServer.URL, adminToken))

	n := startMeasuredNode(p, program, dir)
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
	n = startMeasuredNode(p, program, dir)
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

func startMeasuredNode(p *plane, program, dir string) *measuredNode {
	cmd := exec.Command(program, "http://"+p.link.Addr(), nodeToken, p.kafka, dir)
	cmd.Env, cmd.Stderr = append(os.Environ(), "TOLLBOOK_MEASURED_NODE=1"), &p.log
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
