package node

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"runtime/metrics"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/schemas"
)

// TestMain lets BenchmarkPropagation, in cmd/tollbook/e2e/node, run this binary as the node that it measures.
func TestMain(m *testing.M) {
	if os.Getenv("TOLLBOOK_MEASURED_NODE") != "" {
		runMeasuredNode(os.Args[1], os.Args[2], os.Args[3], os.Args[4])
	}
	m.Run()
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// observation is a line of output. The benchmark's type of the same name describes it.
type observation struct {
	DecidedUS                  int64
	P999NS, WorstNS, PeakBytes int64
	GoalBytes                  int64 // of the heap, which the collector lets a busy node reach
	Decided, Refused           int64
}

// runMeasuredNode decides for 100,000 callers, in bursts about a millisecond apart, until its input ends.
func runMeasuredNode(url, token, kafka, dir string) {
	n := must(Open(context.Background(), Options{URL: url, Token: token, Kafka: kafka, Dir: dir}))
	var asked atomic.Bool
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			asked.Store(true)
		}
		os.Exit(0)
	}()
	keys, out := make([]string, 100_000), json.NewEncoder(os.Stdout)
	for i := range keys {
		keys[i] = fmt.Sprintf("key-%d", i)
	}
	var refused atomic.Int64
	// conclude waits for the allocator if need be, as a request's own goroutine would.
	conclude := func(d *enforcer.Decision) {
		for ; d.Pending(); n.enforcer.Resume(time.Now(), d) {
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
			n.enforcer.Decide(&request, began, d)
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
