package reconcile_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

const (
	second = time.Second
	minute = time.Minute
)

var fivePerSecond = anonymous("credential: {rate: 5, per: 1s}")

func TestExactNodeHasNeitherDriftNorOvershoot(t *testing.T) {
	r := newRig(t)
	n := r.replay(anonymous(`credential: [{name: a, rate: 3, per: 1s}, {name: b, rate: 2, per: 700ms}],
  application: {rate: 70, per: 7m, burst: 20}, tenant: {ceiling: 300, per: hour}`) + `
rules:
  everyone: {scope: {plan: free}, limit: {rate: 100, per: 1m, burst: 15}, mode: ENFORCE}
  watched: {scope: {tenant: "*"}, limit: {rate: 1, per: 1h}, mode: SHADOW}
`)
	var want reconcile.Totals
	random := rand.New(rand.NewPCG(1, 2))
	n.edit = func(r *schemas.Record) {
		r.DurationUS = random.Uint64N(120e6)
		r.TimeUS += int64(r.DurationUS)
		switch want.Records++; {
		case r.Verdict == schemas.Deny:
			want.Denied++
		case random.IntN(10) == 0:
			r.Status = 502
			want.NotBillable++
		default:
			want.Billable++
		}
	}
	for i, now := 0, time.Duration(0); i < 4000; i++ {
		if now += time.Duration(1+random.IntN(3000)) * time.Millisecond; i%100 == 0 {
			n.report(at(now))
		}
		n.send(fmt.Sprint("c", random.IntN(1+random.IntN(20))), now, 1+random.IntN(4))
	}
	n.stop()

	report := r.all()
	clean(t, report)
	equal(t, "totals", report.Totals, want)
	equal(t, "coverage", report.Coverage, reconcile.Coverage{Reported: want.Records, Frozen: []time.Time{}})
	equal(t, "rows", report.Overshoot.TotalRows, 20*4+1)
	for _, row := range report.Overshoot.Rows {
		if row.Policy == "everyone" {
			equal(t, "admitted by the shared rule", row.Admitted, want.Billable+want.NotBillable)
		}
	}
	equal(t, "the first rows", r.run(books.AllTime(), reconcile.Options{Rows: 3}).Overshoot.Rows, report.Overshoot.Rows[:3])
	clean(t, r.run(between(30*minute, 75*minute), reconcile.Options{}))

	r.exec("SYSTEM STOP MERGES counts")
	for _, table := range []string{"counts", "counter_reports", "records"} {
		r.exec("INSERT INTO " + table + " SELECT * FROM " + table)
	}
	again := r.all()
	again.Proof.ThroughUS = report.Proof.ThroughUS
	equal(t, "after a redelivery", again, report)

	var counts uint64
	check(t, r.books.Conn.QueryRow(t.Context(), "SELECT count() FROM counts").Scan(&counts))
	reconcile.SortAtMost(t, counts/4)
	again = r.all()
	again.Proof.ThroughUS = report.Proof.ThroughUS
	equal(t, "read in five turns", again, report)
}

func TestIndependentNodesOvershoot(t *testing.T) {
	r := newRig(t)
	// Each node admits its burst of 5, and 4 more that refill in 0.8 s.
	for range 2 {
		n := r.replay(fivePerSecond)
		n.send("a", 0, 10)
		n.send("a", 800*time.Millisecond, 10)
		for i := range 40 {
			n.send("quiet", time.Duration(i)*minute, 1)
		}
		n.stop()
	}
	report := r.all()
	equal(t, "drift", report.Drift, new(uint64(0)))
	equal(t, "the worst row", report.Overshoot.Rows[0], reconcile.OvershootRow{
		Subject: reconcile.Subject{Tenant: "ip:a", Scope: "credential", Policy: "credential"},
		Limit:   schemas.Limit{Rate: 5, PerUS: 1e6, Burst: 5}, Admitted: 18, Refused: 22, P99: 0.8, Max: 0.8,
		Worst: &reconcile.Window{Key: report.Overshoot.Rows[0].Worst.Key, StartUS: ten.UnixMicro(), LengthUS: 1e6, Admitted: 18, Allowed: 10},

		OverTarget: true, Excess: 8, Cause: reconcile.SeveralNodes,
	})
	// One window in 123 is less than 1%.
	equal(t, "max, p99 and windows", []float64{report.Overshoot.Max, report.Overshoot.P99, float64(report.Overshoot.Windows)}, []float64{0.8, 0, 123})
}

func TestRatesAreJudgedByRegionAndCeilingsAcrossThem(t *testing.T) {
	r := newRig(t)
	for _, r.region = range []string{"eu", "us", ""} {
		n := r.replay(anonymous("credential: {rate: 5, per: 1s}, tenant: {ceiling: 10, per: day}"))
		n.send("a", 0, 10)
		n.stop()
	}
	report := r.all()
	equal(t, "drift", report.Drift, new(uint64(0)))
	overshoots := map[schemas.Scope][]float64{}
	for _, row := range report.Overshoot.Rows {
		overshoots[row.Scope] = []float64{row.Max, float64(row.Admitted), float64(row.Worst.Admitted)}
	}
	equal(t, "overshoot, admitted, and in the worst window", overshoots, map[schemas.Scope][]float64{"credential": {0, 15, 5}, "tenant": {0.5, 15, 15}})
}

func TestOvershootHasItsLikelyCause(t *testing.T) {
	r := newRig(t)
	for range 2 {
		n := r.replay(anonymous("tenant: {ceiling: 4, per: day}"))
		n.edit = func(r *schemas.Record) { r.Degraded = r.Tenant == "ip:degraded" }
		n.send("degraded", 0, 4)
		n.send("changed", 0, 4)
		n.report(at(minute))
		n.SetSnapshot(compile(t, 2, anonymous("tenant: {ceiling: 5, per: day}")))
		n.send("changed", 20*minute, 4)
		n.send("shared", 24*time.Hour, 5)
		n.send("lost", 48*time.Hour, 5)
		n.stop()
	}
	r.all()
	lostUS := at(49 * time.Hour).UnixMicro()
	check(t, r.books.Streams.Register(t.Context(), schemas.Stream{ID: "dead", Kind: schemas.Live, Node: "gw-3", FromUS: lostUS}))
	_, err := r.books.Waivers.Waive(t.Context(), "dead", "ops", "its disk is gone", consumerstest.NoTrail)
	check(t, err)

	report := r.all()
	causes := map[string]string{}
	for _, row := range report.Overshoot.Rows {
		causes[row.Tenant] = fmt.Sprint(row.Excess, " ", row.Cause)
	}
	equal(t, "causes", causes, map[string]string{
		"ip:degraded": "4 degraded", "ip:changed": "5 limit_change", "ip:shared": "5 several_nodes", "ip:lost": "5 node_lost",
	})
	equal(t, "verdict", verdict(report), "review: waived overshoot")
}

func TestPeriodAndSharedRuleOvershoot(t *testing.T) {
	r := newRig(t)
	for i := range 3 {
		n := r.replay(anonymous("") + "rules: {all: {scope: {plan: free}, limit: {rate: 4, per: 1h}, mode: ENFORCE}}")
		n.send(fmt.Sprint("c", i), time.Duration(i)*20*minute, 9)
		n.stop()
	}
	row := r.all().Overshoot.Rows[0]
	equal(t, "the worst window", row.Worst, &reconcile.Window{
		Key: schemas.Selector{Plan: "free"}, StartUS: ten.UnixMicro(), LengthUS: 3600e6, Admitted: 12, Allowed: 8,
	})
	equal(t, "max", row.Max, 0.5)
}

func TestCeilingCountsItsWholePeriod(t *testing.T) {
	r := newRig(t)
	daily := anonymous("tenant: {ceiling: 10, per: day}")
	first := r.replay(daily)
	first.send("a", 0, 12)
	first.send("a", 24*time.Hour, 12)
	first.stop()
	clean(t, r.all())
	other := r.replay(daily)
	other.send("a", 2*time.Hour, 3)
	other.stop()

	row := r.run(between(2*time.Hour, 3*time.Hour), reconcile.Options{}).Overshoot.Rows[0]
	equal(t, "the day", row.Worst, &reconcile.Window{
		Key: schemas.Selector{Tenant: "ip:a"}, StartUS: at(-10 * time.Hour).UnixMicro(), LengthUS: 86400e6, Admitted: 13, Allowed: 10,
	})
	equal(t, "max, admitted and refused in the range", []float64{row.Max, float64(row.Admitted), float64(row.Refused)}, []float64{0.3, 3, 0})
	equal(t, "rows of an idle hour", r.run(between(5*time.Hour, 6*time.Hour), reconcile.Options{}).Overshoot.TotalRows, 0)
}

func TestWhatFailedRequestsGaveBackIsNoOvershoot(t *testing.T) {
	r := newRig(t)
	n := r.replay(anonymous("tenant: {ceiling: 10, per: day}"))
	n.status = 503
	n.send("a", 0, 15)
	n.status = 200
	n.send("a", time.Minute, 12)
	n.stop()
	report := r.all()
	clean(t, report)
	row := report.Overshoot.Rows[0]
	equal(t, "admitted, refused and taken", []uint64{row.Admitted, row.Refused, row.Worst.Admitted}, []uint64{25, 2, 10})
}

func TestTamperedCountsAreDriftAndDoNotCancel(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	n.tamper = func(counts []schemas.Count) []schemas.Count {
		for i, c := range counts {
			counts[i].Admitted = map[string]uint64{"ip:more": 6, "ip:less": 2, "ip:none": 0, "ip:right": 4}[c.Tenant]
		}
		return counts
	}
	for _, client := range []string{"more", "less", "none", "right"} {
		n.send(client, 0, 4)
	}
	n.stop()
	report := r.all()
	row := func(tenant string, counted uint64, drift int64) reconcile.DriftRow {
		return reconcile.DriftRow{
			Subject: reconcile.Subject{Tenant: tenant, Scope: "credential", Policy: "credential"},
			Counted: counted, Recorded: 4, Drift: drift, Absolute: uint64(max(drift, -drift)), Cause: reconcile.Unknown,
		}
	}
	equal(t, "drift", report.Drift, new(uint64(8)))
	equal(t, "rows", report.DriftRows, []reconcile.DriftRow{row("ip:none", 0, -4), row("ip:less", 2, -2), row("ip:more", 6, 2)})
	equal(t, "ties out", report.TiesOut(), true)
	equal(t, "verdict", verdict(report), "review: drift")
}

func TestCountMissingBesideAnotherStreamsIsDrift(t *testing.T) {
	r := newRig(t)
	honest, silent := r.replay(fivePerSecond), r.replay(fivePerSecond)
	silent.tamper = func([]schemas.Count) []schemas.Count { return nil }
	honest.send("a", 0, 1)
	silent.send("a", minute, 3)
	honest.stop()
	silent.stop()
	equal(t, "drift", r.all().Drift, new(uint64(3)))
}

func TestMissingReportIsUnknown(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	n.send("c0", 0, 2)
	n.report(at(minute))
	const callers = schemas.MaxReportCounts + 1 // two parts
	for i := range callers {
		n.send(fmt.Sprint("c", i), minute, 1)
	}
	n.report(at(2 * minute))
	n.send("c0", 2*minute, 3)
	n.report(at(3 * minute))
	n.send("c0", 3*minute, 4)
	check(t, n.out.Finish(t.Context()))

	equal(t, "after the last report", r.all().Coverage.Unknown, 4)
	r.exec("DELETE FROM counter_reports WHERE report = 2 AND part = 2")
	report := r.all()
	clean(t, report)
	equal(t, "coverage", report.Coverage, reconcile.Coverage{Reported: 5, Unknown: callers + 4, Frozen: []time.Time{}})
	r.exec("TRUNCATE TABLE counter_reports")
	equal(t, "drift with no report", r.all().Drift, nil)
}

func TestRequestBelongsToTheQuarterOfItsDecision(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	n.edit = func(r *schemas.Record) { r.DurationUS, r.TimeUS = 48*3600e6, r.TimeUS+48*3600e6 }
	n.send("a", 15*minute-time.Microsecond, 2)
	n.stop()

	decided := r.run(between(0, 15*minute), reconcile.Options{})
	clean(t, decided)
	equal(t, "records and admitted", []uint64{decided.Totals.Records, decided.Overshoot.Rows[0].Admitted}, []uint64{0, 2})
	ended := r.run(between(15*minute, 72*time.Hour), reconcile.Options{})
	equal(t, "records and reported", []uint64{ended.Totals.Records, ended.Coverage.Reported}, []uint64{2, 0})
	equal(t, "drift", ended.Drift, nil)
}

func TestChangedLimitsRaiseNoAlarm(t *testing.T) {
	tight := anonymous("credential: {rate: 2, per: 1h}, tenant: {ceiling: 3, per: day}")
	loose := anonymous("credential: {rate: 100, per: 1s}, tenant: {ceiling: 1000, per: day}")
	hourly := anonymous("credential: {rate: 500, per: 1h}, tenant: {ceiling: 1000, per: day}")
	none := anonymous("")
	r := newRig(t)
	// Every order of three versions, changed within a quarter hour and across quarter hours.
	for _, step := range []time.Duration{second, 15 * minute} {
		n := r.replay(none)
		versions, now, snapshot := []string{tight, loose, hourly, none}, time.Duration(0), uint64(1)
		for order := range 64 {
			now = time.Duration(order) * time.Hour
			for _, v := range []int{order % 4, order / 4 % 4, order / 16} {
				snapshot++
				n.SetSnapshot(compile(t, snapshot, versions[v]))
				n.send(fmt.Sprint(step, "-", order), now, 30)
				now += step
				n.report(at(now))
			}
		}
		n.stop()
	}
	report := r.all()
	clean(t, report)
	if report.Coverage.Uncertain == 0 {
		t.Error("what was admitted with no limit in force should be uncertain")
	}
}

func TestCallersThatSharedAnOverflowCounterRaiseNoAlarm(t *testing.T) {
	r := newRig(t)
	n := r.node(schemas.Replay, fivePerSecond, enforcer.Options{MaxKeys: 256})
	for round := range 6 {
		now := time.Duration(round) * minute
		for i := range 1000 {
			n.send(fmt.Sprint("c", (i+round*170)%1000), now+time.Duration(i)*20*time.Millisecond, 1)
		}
		n.report(at(now + minute))
	}
	n.stop()
	report := r.all()
	clean(t, report)
	if report.Coverage.Uncertain == 0 {
		t.Error("no caller moved between the overflow counter and its own")
	}
}

func TestImportsPassNoCounter(t *testing.T) {
	r := newRig(t)
	imported := r.node(schemas.Import, anonymous(""), enforcer.Options{})
	imported.send("a", 0, 50)
	check(t, imported.out.Finish(t.Context()))
	equal(t, "drift", r.all().Drift, nil)

	n := r.replay(fivePerSecond)
	n.send("a", 0, 7)
	n.stop()
	report := r.all()
	clean(t, report)
	equal(t, "coverage", report.Coverage, reconcile.Coverage{Reported: 7, Imported: 50, Frozen: []time.Time{}})
}

func TestMeteredLimitCountsItsMeter(t *testing.T) {
	r := newRig(t)
	n := r.replay(anonymous(""))
	n.edit = func(r *schemas.Record) {
		r.Bytes, r.Meters = 255, map[string]schemas.Quantity{"in": {Whole: 255}, "out": {Whole: 60}}
	}
	n.tamper = func([]schemas.Count) (counts []schemas.Count) {
		for meter, admitted := range map[string]uint64{"out": 120, "bytes": 510, "requests": 2} {
			counts = append(counts, schemas.Count{
				QuarterUS: ten.UnixMicro(), Scope: "tenant", Policy: meter, Selector: schemas.Selector{Tenant: "ip:a"}, Admitted: admitted,
				Limit: schemas.Limit{Meter: meter, Ceiling: 100, PeriodFromUS: ten.UnixMicro(), PeriodToUS: at(time.Hour).UnixMicro()},
			})
		}
		return counts
	}
	n.send("a", 0, 2)
	n.stop()
	report := r.all()
	equal(t, "drift", report.Drift, new(uint64(0)))
	rows := report.Overshoot.Rows
	equal(t, "overshoot", []float64{rows[0].Max, rows[1].Max, rows[2].Max}, []float64{4.1, 0.2, 0})
}

func TestTenantNamesStayText(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	names := []string{`'; DROP TABLE counts; --`, `a\`, `{tenant:String}`, "tab\there", `=1+1`, `<script>`, "ÿ$1?"}
	for i, name := range names {
		n.send(name, 0, 6+i)
	}
	n.stop()
	for i, name := range names {
		report := r.run(books.AllTime(), reconcile.Options{Tenant: "ip:" + name})
		clean(t, report)
		equal(t, name, report.Totals, reconcile.Totals{Records: uint64(6 + i), Billable: 5, Denied: uint64(1 + i)})
		equal(t, "rows", report.Overshoot.TotalRows, 1)
		equal(t, "tenant", report.Overshoot.Rows[0].Tenant, "ip:"+name)
	}
}

func TestFrozenDayIsNotDrift(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	n.send("a", 0, 3)
	n.send("a", 24*time.Hour, 2)
	n.stop()
	_, err := r.books.Retention.Retire(t.Context(), func(day books.Range) bool { return day.ToUS <= at(14*time.Hour).UnixMicro() })
	check(t, err)
	report := r.all()
	clean(t, report)
	equal(t, "records", report.Totals.Records, 5)
	equal(t, "coverage", report.Coverage, reconcile.Coverage{Reported: 2, Frozen: []time.Time{at(-10 * time.Hour)}})
}

func TestRecordsInNoTotalAreUnexplained(t *testing.T) {
	r := newRig(t)
	n := r.replay(fivePerSecond)
	n.send("a", 0, 8)
	n.stop()
	clean(t, r.all())
	r.exec("ALTER TABLE rollups UPDATE verdict = 'lost' WHERE verdict = 'deny' SETTINGS mutations_sync = 1")
	report := r.all()
	equal(t, "unexplained", report.Unexplained, 3)
	equal(t, "ties out", report.TiesOut(), false)
}

func TestLiveTrafficRaisesNoAlarm(t *testing.T) {
	r := newRig(t)
	opts := r.producerOptions()
	opts.SealEvery = 20 * time.Millisecond
	reported := time.Now()
	out, err := producer.Open(opts)
	check(t, err)
	defer func() { check(t, out.Close(t.Context())) }()
	e := enforcer.New(compile(t, 1, anonymous("tenant: {ceiling: 100000000, per: day}")), enforcer.Options{})
	request := enforcer.Request{Client: "a", Method: "GET", Path: "/"}
	e.Decide(&request, time.Now(), new(enforcer.Decision)) // it never ends

	var clients conc.WaitGroup
	serving, stop := context.WithCancel(t.Context())
	defer clients.Wait()
	defer stop()
	clients.Go(func() {
		pace := time.NewTicker(time.Millisecond)
		defer pace.Stop()
		for ; serving.Err() == nil; <-pace.C {
			var d enforcer.Decision
			var record schemas.Record
			now := time.Now()
			e.Decide(&request, now, &d)
			d.Fill(&record, 200)
			if err := out.Append(&record, now); err != nil {
				t.Error(err)
			}
		}
	})
	var report reconcile.Report
	for range 4 {
		now := time.Now()
		check(t, out.Report(reported.UnixMicro(), now.UnixMicro(), e.Report(now)))
		check(t, out.Drain(t.Context()))
		reported, report = now, r.all()
		if report.Unexplained != 0 || report.Drift == nil || *report.Drift != 0 {
			t.Fatal(asJSON(t, report))
		}
	}
	if report.Coverage.Reported == 0 || report.Coverage.Uncertain == 0 {
		t.Errorf("want reported records and a request in flight, got %+v", report.Coverage)
	}
}

func TestEmptyBooksAndBadOptions(t *testing.T) {
	r := newRig(t)
	report := r.all()
	equal(t, "ties out", report.TiesOut(), true)
	equal(t, "lists", asJSON(t, report.DriftRows)+asJSON(t, report.Overshoot.Rows)+asJSON(t, report.Money)+asJSON(t, report.Drift), "[][][]null")
	equal(t, "an empty range", r.run(books.Range{}, reconcile.Options{}).Totals, reconcile.Totals{})
	for _, rows := range []int{-1, reconcile.MaxRows + 1} {
		if _, err := reconcile.Run(t.Context(), r.books.Warehouse, r.books.Keeper, books.AllTime(), reconcile.Options{Rows: rows}); !errors.Is(err, books.ErrBadQuery) {
			t.Errorf("%d rows: %v", rows, err)
		}
	}
}
