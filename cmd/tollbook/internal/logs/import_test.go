package logs

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sourcegraph/conc"
	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/textfile"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func gzipped(s string) string {
	var b bytes.Buffer
	z := gzip.NewWriter(&b)
	_, _ = z.Write([]byte(s))
	_ = z.Close()
	return b.String()
}

// adds imports the logs, which must add so many records.
func (p *pipeline) adds(records uint64, logs ...string) *Result {
	p.t.Helper()
	result, err := p.Import(p.t.Context(), files(logs...), ImportOptions{})
	must(p.t, err)
	if addsUp(p.t, result); result.Records != records {
		p.t.Fatalf("added %d records, want %d: %+v", result.Records, records, result)
	}
	return result
}

func (p *pipeline) holds(requests, units, bytes uint64) {
	p.t.Helper()
	if got := p.totals().Billable; got.Requests != requests || got.Units != units || got.Bytes != bytes {
		p.t.Errorf("the books hold %+v, want %d requests, %d units and %d bytes", got, requests, units, bytes)
	}
}

// planned says what an import would do, without doing it.
func (p *pipeline) planned(logs ...string) *plan {
	p.t.Helper()
	l, err := p.read(p.t.Context(), files(logs...), ReadOptions{}, nil)
	must(p.t, err)
	defer l.close()
	snapshot, err := p.opts.Rules.Snapshot(p.t.Context())
	must(p.t, err)
	plan, err := p.makePlan(p.t.Context(), l, snapshot, nil)
	must(p.t, err)
	return plan
}

func TestImportAddsOnlyNewLines(t *testing.T) {
	testengines.Each(t, func(t *testing.T, set testengines.Set) {
		p := startOn(t, set)
		log := traffic(0, 9000)
		first := p.adds(9000, traffic(0, 100), log, log)
		if want := []FileResult{{"1.log", 100, 0, 0, 100}, {"2.log", 9000, 0, 9000, 0}, {"3.log", 9000, 0, 0, 9000}}; !slices.Equal(first.Files, want) {
			t.Errorf("files: %+v", first.Files)
		}
		again := p.adds(0, gzipped(log), "\ufeff"+strings.ReplaceAll(log, "\n", "\r\n\r\n"), strings.TrimSpace(log), "junk\n"+log, traffic(0, 8500), traffic(0, 1))
		if len(again.Streams) != 0 || again.FromUS != first.FromUS || again.ToUS != first.ToUS || len(again.Skipped) != 1 {
			t.Errorf("%+v", again)
		}
		// A file's own new lines may be from any time.
		grown := log + traffic(9000, 9010) + line(0, "192.0.2.99", "/late", 200, 100)
		p.adds(11, grown)
		p.adds(5, traffic(0, 9005), grown+traffic(9010, 9015), log)
		p.holds(9016, 9016, 901_600)
		latin1 := func(yield func(Input, error) bool) { // a name that PostgreSQL cannot store as it is
			yield(Input{Name: "acc\xe8s.log", Reader: strings.NewReader(grown + traffic(9010, 9020))}, nil)
		}
		_, err := p.Import(t.Context(), latin1, ImportOptions{})
		must(t, err)
		p.holds(9021, 9021, 902_100)
		if left, _ := os.ReadDir(p.opts.Dir); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	})
}

func TestImportManySmallFiles(t *testing.T) {
	t.Parallel()
	var logs []string
	for i := range 30 {
		logs = append(logs, traffic(i*10, i*10+10))
	}
	p := start(t)
	if result := p.adds(300, logs...); len(result.Streams) != 30 {
		t.Errorf("streams: %v", result.Streams)
	}
	p.holds(300, 300, 30_000)
}

func TestIdenticalRequestsBothCount(t *testing.T) {
	t.Parallel()
	p, same := start(t), `{"msec":"1710061200.000001","remote_addr":"192.0.2.1","request":"GET / HTTP/1.1","status":"200","body_bytes_sent":"7"}`+"\n"
	p.adds(2, same+same)
	p.adds(1, same+same+same)
	p.adds(0, same+same+same)
	p.holds(3, 3, 21)
}

func TestOneFileHolds400Days(t *testing.T) {
	t.Parallel()
	p := start(t)
	var log strings.Builder
	for day := range 400 {
		log.WriteString(line(time.Duration(day*7%400)*24*time.Hour, "192.0.2.1", "/", 200, 1))
	}
	p.adds(400, log.String())
	rows, err := p.books.Usage.Totals(t.Context(), books.UsageQuery{Filter: books.Filter{Range: books.AllTime()}, By: []string{"day"}, Limit: 1000})
	if err != nil || len(rows) != 400 {
		t.Errorf("%d days, %v", len(rows), err)
	}
	p.holds(400, 400, 400)
}

func TestImportRealLogInRotatedParts(t *testing.T) {
	t.Parallel()
	log := realLog(t)
	p, lines := start(t), strings.SplitAfter(log, "\n")
	part := func(from, to int) string { return strings.Join(lines[from:to], "") }
	// Wherever the log is cut, its two sides only meet.
	for cut := 7; cut < 10_000; cut += 97 {
		if plan := p.planned(part(max(0, cut-300), cut), part(cut, min(cut+300, 10_000))); len(plan.overlaps.found) > 0 {
			t.Errorf("cut at %d: %v", cut, plan.overlaps.found)
		}
	}
	p.adds(6667, part(6000, 10_000), part(3333, 6000))
	p.adds(3333, gzipped(part(0, 3333)), part(3333, 6000))
	if _, err := p.Import(t.Context(), files(log), ImportOptions{}); !is[*OverlapError](err) {
		t.Errorf("the whole log after its parts: %v", err)
	}
	p.holds(9995, 9995, 2_747_281_133)
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// However a growing log is cut, and in whatever order the copies come, each
// request is claimed once.
func TestCopiesOfAGrowingLogClaimEachLineOnce(t *testing.T) {
	t.Parallel()
	p, whole := start(t), traffic(0, 5)+traffic(4, 15)
	rapid.Check(t, func(rt *rapid.T) {
		_, err := p.opts.Control.ExecContext(t.Context(), `DELETE FROM import_claims`)
		must(t, err)
		var claimed uint64
		for _, size := range append(rapid.SliceOfN(rapid.IntRange(len(traffic(0, 1)), len(whole)), 1, 3).Draw(rt, "sizes"), len(whole)) {
			l, err := p.read(t.Context(), files(whole[:size]), ReadOptions{}, nil)
			must(t, err)
			plan, err := p.claimNewLines(t.Context(), l, ImportOptions{})
			if l.close(); err != nil {
				rt.Fatal(err)
			}
			for _, c := range plan.fresh {
				must(t, c.markDone(t.Context(), p.opts.Control))
				claimed += c.requests
			}
		}
		if claimed != 16 {
			rt.Fatalf("%d requests were claimed, of 16", claimed)
		}
	})
}

func TestHalfWrittenLastLineCountsOnce(t *testing.T) {
	t.Parallel()
	p, tail := start(t), len(`0 "-" "test/1.0"`+"\n")
	cut := func(lines, short int) string { return traffic(0, lines)[:len(traffic(0, lines))-short] }
	p.adds(2, cut(2, tail)) // too early to tell that the size is cut
	if r := p.adds(18, cut(20, 5)); len(r.Warnings) != 1 || !strings.Contains(r.Warnings[0], "10 bytes, not 100") {
		t.Errorf("warnings: %q", r.Warnings)
	}
	if r := p.adds(0, cut(21, tail)); r.SkippedLines != 1 {
		t.Errorf("%+v", r)
	}
	p.adds(2, traffic(0, 22))
	p.holds(22, 22, 2110)
}

func TestImportEnforcesNothingAndLosesNothing(t *testing.T) {
	t.Parallel()
	p := start(t)
	snapshot := p.apply(`
plans: {team: {tier: paid, billable: [2xx], limits: {credential: {rate: 1, per: 1h}}}}
tenants:
  contoso: {plan: team, applications: {web: {credentials: {office: {cidr: 192.0.2.0/28}}}}}
  gone: {plan: team, ends: 2020-01-01, applications: {web: {credentials: {office: {cidr: 192.0.2.16/28}}}}}
services: {api: {routes: [{api: GET /big, cost: 10}, {api: GET /healthz, exempt: true}, {api: /}]}}`)
	result := p.adds(8, line(0, "192.0.2.1", "/big?key=secret", 200, 5)+line(0, "192.0.2.1", "//big", 200, 5)+
		line(0, "192.0.2.1", "/healthz", 200, 5)+line(0, "192.0.2.1", "/x", 429, 5)+line(0, "192.0.2.1", "/x", 404, 5)+
		line(0, "192.0.2.17", "/x", 200, 5)+line(0, "203.0.113.9", "/x", 200, 5)+line(0, "Crawl.example.net", "/x", 200, 5)+
		`{"start_time":"2024-03-10T09:00:00Z","duration":1500,"downstream_remote_address":"192.0.2.1:1","method":"GET","path":"/x","response_code":503,"bytes_sent":5}`)
	var got []string
	for _, r := range p.records(result.Streams[0]) {
		got = append(got, fmt.Sprint(r.Tenant, " ", r.Plan, " ", r.API, " ", r.Verdict, r.Policy, " ", r.Units, r.Status, r.Bytes, r.Billable(), r.TimeUS-epoch.UnixMicro(), r.DurationUS))
		if r.Snapshot != snapshot.Number() || r.Node != "first" || r.RequestID == "" {
			t.Errorf("%+v", r)
		}
	}
	want := []string{
		"contoso team GET /big allow 10 200 5 true 0 0",
		"contoso team GET /big allow 10 200 5 true 0 0",
		"contoso team / denylogged 1 429 0 false 0 0",
		"contoso team / allow 1 404 5 false 0 0",
		"gone team / allow 1 200 5 false 0 0",
		"ip:203.0.113.9  / allow 1 200 5 false 0 0",
		"ip:crawl.example.net  / allow 1 200 5 false 0 0",
		"contoso team / allow 1 503 5 false 1500000 1500000",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	var marked string // history leaves out gate meters
	err := p.books.Conn.QueryRow(t.Context(), "SELECT toString(groupArray(status)) FROM distinct_records WHERE has(meter_names, ?)", schemas.MeterUnbilledStatus).Scan(&marked)
	if err != nil || marked != "[404]" {
		t.Errorf("the statuses that a change of billable could bill are %s: %v", marked, err)
	}
	if result.Exempt != 1 || result.Tenants != 4 || len(result.Warnings) != 1 || !strings.Contains(result.Warnings[0], "sent 3 of the requests") {
		t.Errorf("%+v", result)
	}
	p.adds(0, line(0, "192.0.2.1", "/big?key=secret", 200, 5))
	if r := p.adds(0, line(time.Hour, "192.0.2.1", "/healthz", 200, 5)); r.Exempt != 1 {
		t.Errorf("%+v", r)
	}
	p.holds(2, 20, 10)
}

func TestFilesThatOverlapAreRefusedAndThoseThatOnlyMeetAreNot(t *testing.T) {
	t.Parallel()
	p, log := start(t), traffic(0, 1000)
	other := func(from, to int) string { return strings.ReplaceAll(traffic(from, to), "test/1.0", "other/1.0") }
	p.adds(1000, log)
	for name, c := range map[string]struct {
		log      string
		refused  bool
		repeated uint64
	}{
		"the next file":                      {traffic(1000, 2000), false, 0},
		"the file before, interleaved":       {other(-1000, 60), false, 0},
		"one request on both sides":          {traffic(999, 2000), false, 1},
		"the file twice over":                {log + log, false, 1000},
		"another server":                     {other(500, 1500), true, 0},
		"a moment in the middle":             {other(500, 501), true, 0},
		"a tail":                             {traffic(990, 1000), true, 10},
		"the last line":                      {traffic(999, 1000), true, 1},
		"a tail that grew":                   {traffic(995, 2000), true, 5},
		"a concatenation":                    {traffic(-50, 1000), true, 1000},
		"an edited copy":                     {strings.Replace(log, `/500 HTTP/1.1" 200 100`, `/500 HTTP/1.1" 200 101`, 1), true, 999},
		"a copy with a line dropped, cut up": {traffic(0, 5) + traffic(6, 20), true, 19},
	} {
		plan := p.planned(c.log)
		switch {
		case c.refused != (len(plan.overlaps.found) == 1), c.refused && plan.overlaps.found[0].RepeatedLines != c.repeated:
			t.Errorf("%s: %+v", name, plan.overlaps.found)
		case !c.refused && (c.repeated > 0) != (len(plan.warnings) == 1):
			t.Errorf("%s: warnings %q", name, plan.warnings)
		}
	}
	if plan := p.planned(traffic(2000, 2010), traffic(2005, 2020)); len(plan.overlaps.found) != 1 {
		t.Errorf("two files of one run: %+v", plan.overlaps.found)
	}

	_, err := p.Import(t.Context(), files(traffic(5000, 5001), other(500, 1500)), ImportOptions{})
	if !is[*OverlapError](err) || !strings.Contains(err.Error(), "2.log overlaps the file 1.log from 2024-03-10T09:08:20Z to 2024-03-10T09:16:39Z") {
		t.Errorf("got %v", err)
	}
	// Both servers' logs start with the same health check.
	second := traffic(0, 1) + other(1, 1000)
	result, err := p.Import(t.Context(), files(second), ImportOptions{AllowOverlap: true})
	if err != nil || result.Records != 1000 || len(result.Overlaps) != 1 {
		t.Fatalf("%+v, %v", result, err)
	}
	p.adds(0, log, second)
	p.holds(2000, 2000, 200_000)
}

func TestOverlapWithLiveTraffic(t *testing.T) {
	t.Parallel()
	p := start(t)
	p.opts.Now = func() time.Time { return epoch.Add(200 * time.Second) }
	must(t, p.books.Streams.Register(t.Context(), schemas.Stream{ID: "live", Kind: schemas.Live, Node: "gw-3", FromUS: epoch.Add(100 * time.Second).UnixMicro()}))
	_, err := p.Import(t.Context(), files(traffic(0, 102)), ImportOptions{})
	if !is[*OverlapError](err) || !strings.Contains(err.Error(), "node gw-3 from 2024-03-10T09:01:40Z to 2024-03-10T09:01:41Z") {
		t.Errorf("got %v", err)
	}
	p.adds(100, traffic(0, 100))
}

func TestFrozenDaysTakeNoNewLines(t *testing.T) {
	t.Parallel()
	p := start(t)
	p.adds(10, traffic(0, 10))
	if days, err := p.books.Retention.Retire(t.Context(), func(books.Range) bool { return true }); err != nil || len(days) != 1 {
		t.Fatalf("froze %v, %v", days, err)
	}
	_, err := p.Import(t.Context(), files(traffic(0, 11)), ImportOptions{AllowOverlap: true})
	if !is[*FrozenError](err) || !strings.Contains(err.Error(), "2024-03-10") {
		t.Errorf("got %v", err)
	}
	p.adds(2, traffic(0, 10)+line(-24*time.Hour, "192.0.2.1", "/", 200, 1)+line(24*time.Hour, "192.0.2.1", "/", 200, 1))
}

func TestOneBadFileRecordsNothing(t *testing.T) {
	t.Parallel()
	p, log := start(t), traffic(0, 100)
	snapshot := p.apply(noLimits)
	broken := func(yield func(Input, error) bool) {
		_ = yield(Input{"1.log", strings.NewReader(log)}, nil) && yield(Input{}, io.ErrUnexpectedEOF)
	}
	for _, run := range []func(Inputs) (*Result, error){
		func(in Inputs) (*Result, error) { return p.Import(t.Context(), in, ImportOptions{}) },
		func(in Inputs) (*Result, error) { return p.Replay(t.Context(), in, snapshot, ReplayOptions{}) },
	} {
		if _, err := run(files(log, gzipped(log)[:200])); !is[*textfile.Error](err) || !strings.Contains(err.Error(), "2.log") {
			t.Errorf("a truncated file: %v", err)
		}
		if _, err := run(broken); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("a broken upload: %v", err)
		}
		if _, err := run(files()); !errors.Is(err, ErrNoFiles) {
			t.Errorf("no files: %v", err)
		}
	}
	if streams, _, err := p.books.Streams.List(t.Context(), "", 0); err != nil || len(streams) > 0 {
		t.Errorf("%+v, %v", streams, err)
	}
	p.adds(100, log)
}

func TestKilledImportResumes(t *testing.T) {
	t.Parallel()
	const config = `{anonymous: {plan: free}, plans: {free: {tier: free}},
  services: {api: {routes: [{api: /7, exempt: true}, {api: /, cost: %d}]}}}`
	const lines = 66_000
	p := start(t)
	p.apply(fmt.Sprintf(config, 1))
	var log strings.Builder
	for i := range lines {
		log.WriteString(line(time.Duration(i)*time.Millisecond, "192.0.2.1", fmt.Sprint("/", i%1000), 200, 100))
	}
	grown := log.String() + traffic(100, 110)
	halfWritten := log.String()[:log.Len()-5]

	stopAt := func(log string, requests, verified uint64) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, err := p.Import(ctx, files(log), ImportOptions{Progress: func(phase Phase, done, _ uint64) {
			for deadline := time.Now().Add(time.Minute); phase == Recording && done >= requests && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				if streams, _, err := p.books.Streams.List(ctx, "", 0); err != nil || streams[0].Verified.Seq >= verified || time.Now().After(deadline) {
					cancel()
				}
			}
		}})
		if !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v", err)
		}
		if proof, err := p.books.Prover.Prove(t.Context(), books.AllTime(), 0); err != nil || proof.Complete {
			t.Fatalf("the proof of a killed import: %+v, %v", proof, err)
		}
	}
	stopAt(halfWritten, 0, 0)
	p.apply(fmt.Sprintf(config, 5))
	p = p.elsewhere()
	stopAt(halfWritten, 65_536, 50_000)
	if _, err := p.Import(t.Context(), files(log.String()[:1000]), ImportOptions{}); !is[*UnfinishedError](err) {
		t.Errorf("a shorter copy: %v", err)
	}
	const records = lines - lines/1000
	p = p.elsewhere()
	p.adds(records-50_000+10, grown)
	p.holds(records+10, records+10*5, (records+10)*100)

	// It was killed after its last seal was verified, but before it said so.
	_, err := p.opts.Control.ExecContext(t.Context(), `UPDATE import_claims SET done = FALSE`)
	must(t, err)
	p.adds(0, grown)
	p.holds(records+10, records+10*5, (records+10)*100)
}

func TestImportsAtOnceDoubleNothing(t *testing.T) {
	testengines.Each(t, func(t *testing.T, set testengines.Set) {
		p := startOn(t, set)
		var runs conc.WaitGroup
		var planning sync.WaitGroup
		planning.Add(3)
		for _, lines := range []int{500, 500, 700} {
			// Each has read the claims, and found none, before any goes on.
			runner, once := p.elsewhere(), sync.OnceFunc(func() { planning.Done(); planning.Wait() })
			runs.Go(func() {
				_, err := runner.Import(t.Context(), files(traffic(0, lines)), ImportOptions{Progress: func(phase Phase, _, _ uint64) {
					if phase == Checking {
						once()
					}
				}})
				if err != nil && (lines == 700 || !is[*UnfinishedError](err)) {
					t.Error(err)
				}
			})
		}
		runs.Wait()
		p.holds(700, 700, 70_000)
	})
}

func TestANewerClaimIsRefused(t *testing.T) {
	t.Parallel()
	p := start(t)
	p.adds(1, traffic(0, 1))
	_, err := p.opts.Control.ExecContext(t.Context(), `UPDATE import_claims SET version = version + 1`)
	must(t, err)
	if _, err := p.Import(t.Context(), files(traffic(0, 2)), ImportOptions{}); err == nil || !strings.Contains(err.Error(), "upgrade tollbook") {
		t.Errorf("got %v", err)
	}
}
