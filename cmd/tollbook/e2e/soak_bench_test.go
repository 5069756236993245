package e2e

import (
	"flag"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/testengines"
)

var soakFor = flag.Duration("soak", 0, "how long BenchmarkSoak holds its load; with 0 it is skipped")

const (
	soakKeys, soakClients = 100, 32
	soakShare             = 0.7
	soakSamples           = 120
	soakRuleChanges       = 30

	// A table's inserts are slowed at 1,000 parts in a partition.
	mostParts = 1000
	// mostRecordBytes leaves ClickHouse room for parts that are merged and not yet deleted.
	mostRecordBytes = 500
)

// A gauge must not grow: the last third of a process's life may exceed the third before it by a quarter, plus its slack.
type gauge struct {
	unit  string
	slack float64
	read  func() float64
}

// soak is one machine under load.
type soak struct {
	*site
	dir    string
	client *http.Client
	// restarting is write-locked while the gateway is down on purpose. Requests wait for it, so any failure is a fault.
	restarting sync.RWMutex
	answered   atomic.Uint64
	failed     atomic.Pointer[string]
}

func (s *soak) send(i int) {
	s.restarting.RLock()
	defer s.restarting.RUnlock()
	if got, err := call(s.client, s.url, fmt.Sprint("k", i%soakKeys)); err != nil || got.status != http.StatusOK {
		s.failed.CompareAndSwap(nil, new(fmt.Sprintf("status %d, %v", got.status, err)))
		return
	}
	s.answered.Add(1)
}

// hold sends for a span at up to perSecond, or flat out if that is 0, and returns the rate that it reached.
// It does not make up for a pause, so a restart is followed by no burst.
func (s *soak) hold(perSecond float64, span time.Duration) float64 {
	before, began := s.answered.Load(), time.Now()
	var clients conc.WaitGroup
	for c := range soakClients {
		clients.Go(func() {
			for i, next := c, began; time.Since(began) < span && s.failed.Load() == nil; i += soakClients {
				if perSecond > 0 {
					if next = next.Add(time.Duration(soakClients / perSecond * float64(time.Second))); time.Since(next) > time.Second {
						next = time.Now()
					}
					time.Sleep(time.Until(next))
				}
				s.send(i)
			}
		})
	}
	clients.Wait()
	return float64(s.answered.Load()-before) / time.Since(began).Seconds()
}

func (s *soak) restart(end func()) {
	s.restarting.Lock()
	defer s.restarting.Unlock()
	s.client.CloseIdleConnections()
	end()
	s.gateway.start()
}

func (s *soak) gauges() []gauge {
	metric := func(name string, per float64) func() float64 {
		return func() float64 {
			value, series := s.gateway.metric(name)
			if series == 0 {
				s.t.Fatalf("there is no metric %s", name)
			}
			return value / per
		}
	}
	megabytes := func(dir string) func() float64 {
		return func() float64 { return float64(treeSize(filepath.Join(s.dir, dir))) / 1e6 }
	}
	return []gauge{
		{"serve-MB", 64, metric("process_resident_memory_bytes", 1e6)},
		{"clickhouse-MB", 256, func() float64 { return statusMB(s.gateway.children()[0], "VmRSS") }},
		{"goroutines", 50, metric("go_goroutines", 1)},
		{"files", 50, metric("process_open_fds", 1)},
		{"spool-MB", 64, megabytes(embedded.SpoolDir)},
		{"broker-MB", 64, megabytes("broker")},
	}
}

// parts counts the active parts of the partition that has most. The embedded engine's password
// is kept nowhere, so it goes by their folders, named PARTITION_FIRST_LAST_LEVEL.
func (s *soak) parts() (most int) {
	folders, err := filepath.Glob(filepath.Join(s.dir, "clickhouse/db/store/*/*/*_*_*_*"))
	check(s.t, err)
	lasts := map[string]map[int]int{} // by partition and first block
	for _, folder := range folders {
		table, name := filepath.Split(folder)
		partition, blocks, _ := strings.Cut(name, "_")
		var first, last int
		if _, err := fmt.Sscanf(strings.ReplaceAll(blocks, "_", " "), "%d %d", &first, &last); err != nil {
			continue // it is being written or deleted
		}
		if partition = table + partition; lasts[partition] == nil {
			lasts[partition] = map[int]int{}
		}
		lasts[partition][first] = max(lasts[partition][first], last)
	}
	for _, last := range lasts {
		active, covered := 0, -1
		for _, first := range slices.Sorted(maps.Keys(last)) {
			if first > covered { // the others have been merged, and await deletion
				active, covered = active+1, last[first]
			}
		}
		most = max(most, active)
	}
	return most
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// BenchmarkSoak holds one machine at 70% of its top rate, while rules change. It restarts
// the server twice in the first quarter, and judges growth by the long life that follows,
// since a restart would hide a leak. Use `task soak`.
func BenchmarkSoak(b *testing.B) {
	if *soakFor <= 0 {
		b.Skip("give -soak a duration")
	}
	testengines.Need(b, "pgrep")
	rulesAt := func(change int) string {
		return configFile(b, fmt.Sprintf("credential: {rate: %d, per: 1s}, tenant: {ceiling: 1000000000000, per: month}", 1_000_000+change), soakKeys)
	}
	s := &soak{site: oneMachine(b), client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: soakClients}, Timeout: time.Minute}}
	s.dir = s.books[1]
	apply := func(change int) {
		if _, code := tollbook(b, s.args("apply", rulesAt(change))...); code != 0 {
			b.Fatal("a change of rules was refused")
		}
	}
	apply(0)
	top := s.hold(0, min(*soakFor/6, 30*time.Second))

	var load conc.WaitGroup
	var held float64
	began := time.Now()
	load.Go(func() { held = s.hold(soakShare*top, *soakFor) })
	defer func() {
		s.failed.CompareAndSwap(nil, new("stopped"))
		load.Wait()
	}()
	gauges, parts := s.gauges(), 0
	readings := make([][]float64, len(gauges))
	for n := 1; n < soakSamples && s.failed.Load() == nil; n++ {
		time.Sleep(time.Until(began.Add(*soakFor / soakSamples * time.Duration(n))))
		switch {
		case n == soakSamples/8:
			s.restart(s.gateway.stop)
		case n == soakSamples/4:
			s.restart(s.gateway.kill)
		case n%(soakSamples/soakRuleChanges) == 0:
			apply(n)
		}
		if parts = max(parts, s.parts()); n > soakSamples/4 {
			for i, g := range gauges {
				readings[i] = append(readings[i], g.read())
			}
		}
	}
	if load.Wait(); s.failed.Load() != nil {
		b.Fatalf("a request failed: %s", *s.failed.Load())
	}

	proof := s.wantComplete()
	if proof.Records != s.answered.Load() {
		b.Errorf("the proof has %d records of %d responses", proof.Records, s.answered.Load())
	}
	for i, g := range gauges {
		third := len(readings[i]) / 3
		before, last := median(readings[i][third:2*third]), median(readings[i][2*third:])
		if b.ReportMetric(last, g.unit); last > 1.25*before+g.slack {
			b.Errorf("%s grew from %.0f to %.0f", g.unit, before, last)
		}
	}
	stored := float64(treeSize(filepath.Join(s.dir, "clickhouse"))) / float64(proof.Records)
	if parts == 0 || parts > mostParts || stored > mostRecordBytes {
		b.Errorf("a partition had %d parts, and ClickHouse takes %.0f bytes a record", parts, stored)
	}
	if held < 0.8*soakShare*top {
		b.Errorf("the load was %.0f a second, of a top rate of %.0f", held, top)
	}
	for unit, value := range map[string]float64{"top/s": top, "held/s": held, "records": float64(proof.Records), "parts": float64(parts), "clickhouse-B": stored, "ns/op": 0} {
		b.ReportMetric(value, unit)
	}
}
