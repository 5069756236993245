// Command ratios copies the output of `go test -bench` and then sets tollbook's
// figures beside its peers' and its targets. Of repeated runs it takes the median.
package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// A row divides one benchmark's figure by another's, or states it if over is empty.
type row struct {
	benchmark, over, unit string
	target                string // "≤ N", "≥ N", or none
}

var rows = []row{
	{"Decide", "PeerRate", "ns/op", "≤ 0.4"},
	{"Decide", "PeerLimiter", "ns/op", "≤ 1"},
	{"Decide", "", "allocs/op", "≤ 0"},
	{"HotTenant/cores=2", "HotTenant/cores=1", "ns/op", "≤ 1"},
	{"Redis/callers=1", "Middleware/callers=1", "ns/op", "≥ 10"},
	{"Redis/callers=32", "Middleware/callers=32", "ns/op", ""},
	{"Reserve/alone/prepaid", "Reserve/alone/ceiling", "ns/op", ""},
	{"Reserve/leased/prepaid", "Reserve/leased/ceiling", "ns/op", ""},
	{"Reserve/alone/prepaid", "", "allocs/op", "≤ 0"},
	{"Reserve/leased/prepaid", "", "allocs/op", "≤ 0"},
	{"Reserve/leased/prepaid", "", "waits/op", "≤ 0"},
	{"RedisReserve/callers=1", "Reserve/leased/prepaid", "ns/op", ""},
	{"RedisReserve/callers=32", "Reserve/leased/prepaid", "ns/op", ""},
	{"Gubernator/callers=1", "Middleware/callers=1", "ns/op", "≥ 30"},
	{"Gubernator/callers=32", "Middleware/callers=32", "ns/op", ""},
	{"Proxy", "BareProxy", "requests/s", "≥ 0.85"},
	{"Proxy", "Nginx", "requests/s", ""},
	{"Proxy", "", "added-p99-µs", "≤ 1000"},
	{"BareProxy", "", "added-p99-µs", ""},
	{"Nginx", "", "added-p99-µs", ""},
	{"ChunkDelay/events", "", "added-p99-µs", "≤ 1000"},
	{"ChunkDelay/edited", "", "added-p99-µs", "≤ 1000"},
	{"ChunkDelay/gzip", "", "added-p99-µs", "≤ 1000"},
	{"ChunkDelay/br", "", "added-p99-µs", "≤ 1000"},
	{"ChunkDelay/zstd", "", "added-p99-µs", "≤ 1000"},
	{"BodyBytes/events/metered", "BodyBytes/events/plain", "cpu-µs/MB", ""},
	{"BodyBytes/edited/metered", "BodyBytes/edited/plain", "cpu-µs/MB", ""},
	{"BodyBytes/gzip/metered", "BodyBytes/gzip/plain", "cpu-µs/MB", ""},
	{"BodyBytes/embeddings/metered", "BodyBytes/embeddings/plain", "cpu-µs/MB", ""},
	{"Consume", "KafkaEngine", "records/s", "≥ 2"},
	{"Consume", "BareInsert", "records/s", "≥ 0.7"},
	{"Import/current", "Import/released", "records/s", "≥ 2.5"},
	// Flat is within a tenth, since a peak varies by about that much from run to run.
	{"ImportTenfold", "Import/current", "peak-MB", "≤ 1.1"},
	{"ConsumeTenfold", "Consume", "peak-MB", "≤ 1.1"},
	{"ProxyTenfold", "Proxy", "peak-MB", "≤ 1.1"},
	{"Consume", "", "B/record", "≤ 24"},
	{"Usage/api", "", "p99-ms", "≤ 100"},
	{"Usage/api", "Usage/bare", "p99-ms", ""},
	{"Events", "", "events/s", "≥ 100000"},
	{"EventFreshness/alone", "", "visible-p99-s", "≤ 1"},
	{"EventFreshness/loaded", "", "visible-p99-s", "≤ 1"},
	{"Close/current", "", "s/close", "≤ 30"},
	{"Close/current", "", "peak-MB", "≤ 800"},
	{"Close/current", "Close/released", "s/close", ""},
	{"Close/current", "Close/released", "peak-MB", ""},
	{"Idle", "", "core-%", "≤ 2"},
	{"Idle", "", "resident-MB", "≤ 400"},
}

type measure struct{ benchmark, unit string }

type figures map[measure][]float64

var resultLine = regexp.MustCompile(`^Benchmark(\S+?)(?:-\d+)?\s+\d+\s+(\d.*)`)

// read also reports whether some benchmark failed, which a pipe would hide.
func read(in io.Reader) (f figures, failed bool, err error) {
	f, lines := figures{}, bufio.NewScanner(in)
	for lines.Scan() {
		failed = failed || strings.HasPrefix(lines.Text(), "FAIL")
		result := resultLine.FindStringSubmatch(lines.Text())
		if result == nil {
			continue
		}
		for pair := range slices.Chunk(strings.Fields(result[2]), 2) {
			if value, err := strconv.ParseFloat(pair[0], 64); err == nil {
				m := measure{result[1], pair[len(pair)-1]}
				f[m] = append(f[m], value)
			}
		}
	}
	return f, failed, lines.Err()
}

func (f figures) median(benchmark, unit string) (value float64, ok bool) {
	values := slices.Sorted(slices.Values(f[measure{benchmark, unit}]))
	if len(values) == 0 {
		return 0, false
	}
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2, true
}

// describe returns the row's cells, with tabs between them.
func (r row) describe(f figures) string {
	name := strings.TrimSuffix(r.benchmark+" / "+r.over, " / ")
	value, ok := f.median(r.benchmark, r.unit)
	over, paired := f.median(r.over, r.unit)
	if !ok || !paired && r.over != "" {
		return fmt.Sprintf("%s\t%s\t\t%s\tnot run", name, r.unit, r.target)
	}
	working := r.unit
	if paired {
		working, value = fmt.Sprintf("%.0f / %.0f %s", value, over, r.unit), value/over
	}
	verdict := ""
	if sign, number, ok := strings.Cut(r.target, " "); ok {
		verdict = "MISSED"
		if bound, _ := strconv.ParseFloat(number, 64); sign == "≤" && value <= bound || sign == "≥" && value >= bound {
			verdict = "met"
		}
	}
	return fmt.Sprintf("%s\t%s\t%.3g\t%s\t%s", name, working, value, r.target, verdict)
}

func main() {
	log.SetFlags(0)
	f, failed, err := read(io.TeeReader(os.Stdin, os.Stdout))
	if err != nil {
		log.Fatal(err)
	}
	text := "\nBenchmarks\tFigures\tResult\tTarget\t\n"
	for _, r := range rows {
		text += r.describe(f) + "\n"
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	_, _ = io.WriteString(table, text) // Flush reports it
	if err := table.Flush(); err != nil {
		log.Fatal(err)
	}
	if failed {
		log.Fatal("a benchmark failed")
	}
}
