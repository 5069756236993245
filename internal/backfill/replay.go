package backfill

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/accesslog"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

// reportEvery is about the most requests between counter reports. The enforcer
// cannot evict a counter until it is reported.
const reportEvery = 100_000

// Replay decides the logs' requests in time order, on the logs' clock, with a
// fresh enforcer, and records them as one new stream with its counter reports.
// It returns once the warehouse is known to hold them.
//
// Each request ends the moment it is decided. So slots refuse nothing, only a
// capacity's rate sheds, and of the response meters only bytes is counted.
//
// A replay that fails cannot be resumed, and leaves its stream incomplete.
func (r *Runner) Replay(ctx context.Context, inputs Inputs, snapshot *rules.Snapshot, progress Progress) (*Result, error) {
	l, err := r.read(ctx, inputs, progress)
	if err != nil {
		return nil, err
	}
	defer l.close()
	run := &replayRun{tally: newTally(l), enforcer: enforcer.New(snapshot, enforcer.Options{}), progress: progress}
	for i, f := range l.files {
		run.cover(f.FromUS, f.ToUS)
		run.Files[i].New = f.Requests
		run.total += f.Requests
	}
	stream := schemas.Stream{
		ID: schemas.NewStreamID(), Kind: schemas.Replay, FromUS: run.FromUS, ToUS: run.ToUS,
		Node: cmp.Or(r.opts.Producer.Node, string(schemas.Replay)), Region: r.opts.Producer.Region,
	}
	if run.out, err = r.openStream(stream, schemas.Verified{}); err != nil {
		return nil, err
	}
	defer run.out.Abandon()
	run.ids, run.reportedUS, run.Streams = newRequestIDs(stream.ID), stream.FromUS, []string{stream.ID}
	if err := run.replay(ctx, l.buffer); err != nil {
		return nil, fmt.Errorf("the replay stopped: %w", err)
	}
	return run.result(), nil
}

type replayRun struct {
	*tally
	enforcer *enforcer.Enforcer
	out      *producer.Backfill
	ids      requestIDs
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
	for e, err := range buffer.ByTime(ctx, func(sorted uint64) { run.progress.tell(Sorting, sorted, run.total) }) {
		if err != nil {
			return err
		}
		if done%progressEvery == 0 {
			run.progress.tell(Recording, done, run.total)
		}
		done++
		if err := run.advance(e.TimeUS); err != nil {
			return err
		}
		if err := run.decide(ctx, e); err != nil {
			return err
		}
	}
	if err := run.report(run.ToUS); err != nil {
		return err
	}
	run.progress.tell(Recording, done, run.total)
	run.progress.tell(Verifying, 0, 1)
	if err := run.out.Finish(ctx); err != nil {
		return err
	}
	run.progress.tell(Verifying, 1, 1)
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
	return run.out.Report(fromUS, toUS, run.enforcer.Report(time.UnixMicro(toUS)))
}

func (run *replayRun) decide(ctx context.Context, e *accesslog.Entry) error {
	request, d, r := requestOf(e), &run.decision, &run.record
	if run.enforcer.Decide(&request, time.UnixMicro(e.TimeUS), d); d.Exempt {
		run.Exempt++
		return nil
	}
	*r = schemas.Record{TimeUS: e.TimeUS, RequestID: run.ids.of(run.Records + 1)}
	switch {
	case d.Verdict == schemas.Allow:
		d.Fill(r, int(e.Status))
		r.Bytes = e.Bytes
	case d.Scope == schemas.ScopeAuth:
		d.Fill(r, http.StatusUnauthorized)
	default:
		d.Fill(r, http.StatusTooManyRequests)
	}
	d.Finish(r)
	if err := run.out.Append(ctx, r); err != nil {
		return err
	}
	run.add(r)
	return nil
}
