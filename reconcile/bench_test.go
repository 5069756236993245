package reconcile_test

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// BenchmarkRun reconciles all time, with three limits for each caller. Callers
// come back five times, in as many quarter hours or in one.
func BenchmarkRun(b *testing.B) {
	for _, size := range []struct {
		name    string
		records int
		span    time.Duration
		caller  func(i, callers int) int
	}{
		{"10k_in_4_days", 10_000, 4 * 24 * time.Hour, func(i, callers int) int { return i % callers }},
		{"10k_in_400_days", 10_000, 400 * 24 * time.Hour, func(i, callers int) int { return i % callers }},
		{"500k_returning", 500_000, 24 * time.Hour, func(i, callers int) int { return i % callers }},
		{"500k_visiting", 500_000, 24 * time.Hour, func(i, _ int) int { return i / 5 }},
	} {
		b.Run(size.name, func(b *testing.B) {
			r := newRig(b)
			n := r.replay(anonymous("credential: {rate: 5, per: 1s}, application: {rate: 1200, per: 1h}, tenant: {ceiling: 100000, per: month}"))
			for i := range size.records {
				now := size.span / time.Duration(size.records) * time.Duration(i)
				if quarterUS := schemas.QuarterOf(at(now).UnixMicro()); quarterUS > n.reportedUS {
					n.report(time.UnixMicro(quarterUS))
				}
				n.send(fmt.Sprint("caller-", size.caller(i, size.records/5)), now, 1)
			}
			n.stop()
			n.Enforcer = nil
			r.all() // the first proof also makes the rollups
			for b.Loop() {
				clean(b, r.all())
			}
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			b.ReportMetric(float64(memory.HeapInuse)/1e6, "heap-MB")
		})
	}
}
