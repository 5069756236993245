package logs

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator/simulate"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

// reportEvery is about the most requests between counter reports. The enforcer
// cannot evict a counter until it is reported.
const reportEvery = 100_000

// fleetTailUS extends a simulated fleet's stream past its last request, which may wait for an allocator.
const fleetTailUS = 500_000

// ReplayOptions adjusts a replay.
type ReplayOptions struct {
	ReadOptions
	// Nodes is the size of a simulated fleet. With 1 or less, there is none.
	Nodes    int
	Progress Progress
}

// Replay decides the logs' requests in time order, on the logs' clock, with a
// fresh enforcer or a simulated fleet, and records them as one new stream with its counter reports.
// It returns once the warehouse is known to hold them.
//
// Each request ends the moment it is decided. So concurrency limits refuse nothing, load
// is shed only by a capacity's rate, and bytes is the only response meter that is counted.
// Spend limits apply at the gate's rates, and a prepaid plan is served like any other.
//
// A replay that fails cannot be resumed, and leaves its stream incomplete.
func (r *Runner) Replay(ctx context.Context, inputs Inputs, snapshot *rules.Snapshot, opts ReplayOptions) (*Result, error) {
	l, err := r.read(ctx, inputs, opts.ReadOptions, opts.Progress)
	if err != nil {
		return nil, err
	}
	defer l.close()
	if err := l.checkField(ctx, snapshot); err != nil {
		return nil, err
	}
	checker, err := newResolver(snapshot, claimVersion, opts.KeyField != "")
	if err != nil {
		return nil, err
	}
	run := &replayRun{resultBuilder: newResultBuilder(l), progress: opts.Progress, nodes: opts.Nodes, callers: checker.callers}
	for i, f := range l.files {
		if f.Requests == 0 {
			continue
		}
		if err := checker.checkLines(ctx, f, 0, f.Requests); err != nil {
			return nil, err
		}
		run.cover(f.FromUS, f.ToUS)
		run.Files[i].New = f.Requests
		run.total += f.Requests
		if j := slices.IndexFunc(l.files[:i], f.SameAs); j >= 0 {
			run.warnf("%s has the same requests as %s, and a replay counts both; leave one out unless that is meant", f.Name, l.files[j].Name)
		}
	}
	if opts.Nodes > 1 {
		run.fleet = simulate.NewReplayFleet(snapshot, opts.Nodes, run.FromUS)
		run.counters, run.balancer = run.fleet, rand.New(rand.NewPCG(1, 0))
		run.ToUS += fleetTailUS
	} else {
		run.enforcer = enforcer.New(snapshot, enforcer.Options{NoBalances: true})
		run.counters = run.enforcer
	}
	stream := schemas.Stream{
		ID: schemas.NewStreamID(), Kind: schemas.Replay, FromUS: run.FromUS, ToUS: run.ToUS,
		Node: cmp.Or(r.opts.Producer.Node, string(schemas.Replay)), Region: r.opts.Producer.Region,
	}
	if run.out, err = r.openStream(stream, schemas.Verified{}); err != nil {
		return nil, err
	}
	defer run.out.Abandon()
	run.stream, run.reportedUS, run.Streams = stream.ID, stream.FromUS, []string{stream.ID}
	if err := run.replay(ctx, l.buffer); err != nil {
		return nil, fmt.Errorf("the replay stopped: %w", err)
	}
	return run.result(), nil
}

type replayRun struct {
	*resultBuilder
	callers callers
	// Either the enforcer or the fleet decides.
	enforcer *enforcer.Enforcer
	fleet    *simulate.Fleet
	counters interface {
		Report(time.Time) []schemas.Count
	}
	nodes    int
	balancer *rand.Rand
	failure  error // of a record that the fleet decided

	out      *producer.Backfill
	stream   string
	progress Progress
	total    uint64

	decision enforcer.Decision
	record   schemas.Record

	lastUS     int64  // the time of the last request
	reportedUS int64  // where the last report ended
	unreported uint64 // requests since
}

func (run *replayRun) replay(ctx context.Context, buffer *accesslog.Buffer) error {
	var done uint64
	for e, err := range buffer.ByTime(ctx, func(sorted uint64) { run.progress.Report(Sorting, sorted, run.total) }) {
		if err != nil {
			return err
		}
		if done%progressEvery == 0 {
			run.progress.Report(Recording, done, run.total)
		}
		done++
		if err := run.decide(ctx, e); err != nil {
			return err
		}
	}
	if run.fleet != nil {
		if run.fleet.Drain(); run.failure != nil {
			return run.failure
		}
	}
	if err := run.report(run.ToUS); err != nil {
		return err
	}
	run.progress.Report(Recording, done, run.total)
	run.progress.Report(Verifying, 0, 1)
	if err := run.out.Finish(ctx); err != nil {
		return err
	}
	run.progress.Report(Verifying, 1, 1)
	return nil
}

// advance moves the clock to a request's time. A report never falls between two
// requests of the same instant, so each is inside the interval that counts it.
func (run *replayRun) advance(nowUS int64) (err error) {
	if quarterUS := schemas.QuarterOf(nowUS); quarterUS > run.reportedUS {
		err = run.report(quarterUS)
	} else if run.unreported >= reportEvery && nowUS > run.lastUS {
		err = run.report(nowUS)
	}
	run.lastUS = nowUS
	run.unreported++
	return err
}

func (run *replayRun) report(toUS int64) error {
	fromUS := run.reportedUS
	run.reportedUS, run.unreported = toUS, 0
	return run.out.Report(fromUS, toUS, run.counters.Report(time.UnixMicro(toUS)))
}

func (run *replayRun) decide(ctx context.Context, e *accesslog.Entry) error {
	request := run.callers.request(e)
	if run.fleet == nil {
		if err := run.advance(e.TimeUS); err != nil {
			return err
		}
		run.enforcer.Decide(&request, time.UnixMicro(e.TimeUS), &run.decision)
		return run.write(ctx, &run.decision, e.TimeUS, e)
	}
	// A report must have all that was decided before its end, and nothing after.
	if quarterUS := schemas.QuarterOf(e.TimeUS); quarterUS > run.reportedUS {
		run.fleet.RunUntil(quarterUS - 1)
	} else {
		run.fleet.RunUntil(e.TimeUS - 1)
	}
	if err := run.advance(e.TimeUS); err != nil {
		return err
	}
	run.fleet.RunUntil(e.TimeUS)
	response := accesslog.Entry{Status: e.Status, Bytes: e.Bytes, Flags: e.Flags}
	run.fleet.Decide(run.balancer.IntN(run.nodes), &request, func(o simulate.Outcome) {
		run.failure = cmp.Or(run.failure, run.write(ctx, o.Decision, o.TimeUS, &response))
	})
	return run.failure
}

// write records a decision. An allowed request gets the status and the size that e logged.
func (run *replayRun) write(ctx context.Context, d *enforcer.Decision, timeUS int64, e *accesslog.Entry) error {
	if d.Exempt {
		run.Exempt++
		return nil
	}
	r := &run.record
	*r = schemas.Record{TimeUS: timeUS, RequestID: requestID(run.stream, run.Records+1)}
	switch {
	case d.Verdict == schemas.Allow:
		fillAsLogged(r, d, e)
		r.Bytes = e.Bytes
	case d.Scope == schemas.ScopeAuth && d.Policy == enforcer.PolicySuspendedTenant:
		d.Fill(r, http.StatusForbidden)
	case d.Scope == schemas.ScopeAuth:
		d.Fill(r, http.StatusUnauthorized)
	default:
		d.Fill(r, http.StatusTooManyRequests)
	}
	d.Finish(r)
	r.Meters = nil // Finish adds gate meters, and the books would take those for what live gateways have counted
	if err := run.out.Append(ctx, r); err != nil {
		return err
	}
	run.add(r)
	return nil
}
