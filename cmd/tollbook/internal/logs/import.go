package logs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

// ImportOptions adjusts an import.
type ImportOptions struct {
	ReadOptions
	// AllowOverlap records new lines in spite of any [Overlap].
	AllowOverlap bool
	Progress     Progress
}

// Import records the lines of the logs that no import has recorded yet, and
// finishes any import of them that was interrupted. New lines get the store's
// current configuration. It returns once the warehouse is known to hold them.
//
// If it fails after it began to record, the books stay incomplete until it is
// run again with the same files.
func (r *Runner) Import(ctx context.Context, inputs Inputs, opts ImportOptions) (*Result, error) {
	l, err := r.read(ctx, inputs, opts.ReadOptions, opts.Progress)
	if err != nil {
		return nil, err
	}
	defer l.close()
	select {
	case r.importing <- struct{}{}:
		defer func() { <-r.importing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	p, err := r.claimNewLines(ctx, l, opts)
	if err != nil {
		return nil, err
	}
	run := &importRun{runner: r, resultBuilder: newResultBuilder(l), progress: opts.Progress, added: map[*accesslog.File]uint64{}}
	run.Overlaps, run.Warnings = append(run.Overlaps, p.overlaps.found...), append(run.Warnings, p.warnings...)
	run.cover(p.span.FromUS, p.span.ToUS)
	if err := run.recordAll(ctx, slices.DeleteFunc(p.claims, func(c *claim) bool { return c.done || c.source == nil })); err != nil {
		return nil, err
	}
	for i, f := range l.files {
		run.Files[i].New, run.Files[i].AlreadyImported = run.added[f], f.Requests-run.added[f]
		if line, ok := p.heldBack[f]; ok {
			run.Files[i].AlreadyImported--
			run.Files[i].SkippedLines++
			run.SkippedLines++
			run.Skipped = append(run.Skipped, line)
		}
		if run.added[f] > 0 && f.ToUS > r.opts.Now().Add(clockSlack).UnixMicro() {
			run.warnf("%s has requests as late as %s, which is still to come; check the clock and the time zone of the server that wrote it", f.Name, formatUS(f.ToUS-1))
		}
	}
	if run.unknownCallers > 0 {
		run.warnf("callers that the configuration would refuse sent %d of the requests, which are recorded but are not billable", run.unknownCallers)
	}
	return run.result(), nil
}

// clockSlack is how far ahead a log may be without a warning.
const clockSlack = 5 * time.Minute

// claimNewLines stores claims for the lines that have none. If another import stores one
// first, it plans again. The loop ends, since each retry means that another run has progressed.
func (r *Runner) claimNewLines(ctx context.Context, l *logSet, opts ImportOptions) (*plan, error) {
	snapshot, err := r.opts.Rules.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	for {
		p, err := r.makePlan(ctx, l, snapshot, opts.Progress)
		if err == nil && len(p.fresh) > 0 {
			err = l.checkField(ctx, snapshot)
		}
		if err != nil {
			return nil, err
		}
		if len(p.overlaps.found) > 0 && !opts.AllowOverlap {
			return nil, &OverlapError{Overlaps: p.overlaps.found}
		}
		if err := storeClaims(ctx, r.opts.Control, p.fresh); err == nil {
			return p, nil
		} else if !errors.Is(err, errClaimedMeanwhile) {
			return nil, fmt.Errorf("claiming the new lines: %w", err)
		}
	}
}

// importRun records the claims of one import.
type importRun struct {
	runner *Runner
	*resultBuilder
	progress       Progress
	done, total    uint64 // requests
	resolver       *resolver
	added          map[*accesslog.File]uint64
	unknownCallers uint64
}

func (run *importRun) recordAll(ctx context.Context, claims []*claim) error {
	// Every stream is registered before any is written, so that a run killed between two
	// files leaves books that say they are incomplete.
	for _, c := range claims {
		if err := run.runner.opts.Streams.Register(ctx, c.asStream()); err != nil {
			return err
		}
		run.total += c.requests
	}
	for len(claims) > 0 {
		n := 1
		for requests := claims[0].requests; n < min(len(claims), batchClaims); n++ {
			if requests += claims[n].requests; requests > batchRequests {
				break
			}
		}
		if err := run.record(ctx, claims[:n], uint64(len(run.Streams)+len(claims))); err != nil {
			return fmt.Errorf("the import stopped, and will resume if it is run again: %w", err)
		}
		claims = claims[n:]
	}
	return nil
}

// Waiting for a final seal takes longer than writing a small file, so small
// files wait together. These bound the Kafka clients and the spools open at once.
const (
	batchClaims   = 16
	batchRequests = 200_000
)

// record writes some of the run's streams, and waits until they are verified.
func (run *importRun) record(ctx context.Context, claims []*claim, streams uint64) error {
	outs := make([]*producer.Backfill, 0, len(claims))
	defer func() {
		for _, out := range outs {
			out.Abandon()
		}
	}()
	for _, c := range claims {
		out, err := run.write(ctx, c)
		if err != nil {
			return fmt.Errorf("recording %s: %w", c.source.Name, err)
		}
		outs = append(outs, out)
	}
	if err := ctx.Err(); err != nil {
		return err // a final seal might or might not be sent now, and the books would be complete only by chance
	}
	run.progress.Report(Verifying, uint64(len(run.Streams)), streams)
	finishing := pool.New().WithContext(ctx).WithCancelOnError().WithFirstError()
	for i, c := range claims {
		run.Streams = append(run.Streams, c.stream)
		finishing.Go(func(ctx context.Context) error {
			if err := outs[i].Finish(ctx); err != nil {
				return fmt.Errorf("verifying %s: %w", c.source.Name, err)
			}
			return c.markDone(ctx, run.runner.opts.Control)
		})
	}
	if err := finishing.Wait(); err != nil {
		return err
	}
	run.progress.Report(Verifying, uint64(len(run.Streams)), streams)
	return nil
}

// write appends the claim's records that the warehouse is not known to hold.
func (run *importRun) write(ctx context.Context, c *claim) (_ *producer.Backfill, err error) {
	if run.resolver == nil || run.resolver.configured.Snapshot().Number() != c.snapshot || run.resolver.version != c.version {
		snapshot, err := run.runner.opts.Rules.SnapshotAt(ctx, c.snapshot)
		if err != nil {
			return nil, err
		}
		if run.resolver, err = newResolver(snapshot, c.version, c.options.keyField != ""); err != nil {
			return nil, err
		}
	}
	verified, err := run.runner.opts.Streams.Verified(ctx, c.stream)
	if err != nil {
		return nil, err
	}
	out, err := run.runner.openStream(c.asStream(), verified)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			out.Abandon()
		}
	}()
	var (
		record schemas.Record
		n, seq uint64
	)
	for e, err := range c.source.Entries(ctx, c.first, c.requests) {
		if err != nil {
			return nil, err
		}
		if run.done%progressEvery == 0 {
			run.progress.Report(Recording, run.done, run.total)
		}
		run.done++
		if n++; n == c.requests {
			e.Bytes = c.lastBytes
		}
		e.AsVersion(c.version) // a resumed claim must repeat the records that it has sent
		// An exempt request takes no seq, so every line must be resolved again to
		// find the line where the verified records end.
		outcome := run.resolver.resolve(e, &record)
		held := seq < verified.Seq
		if outcome != exempt {
			seq++
		}
		if held {
			continue
		}
		run.added[c.source.Whole]++
		switch outcome {
		case exempt:
			run.Exempt++
			continue
		case unknownCaller:
			run.unknownCallers++
		}
		record.RequestID = requestID(c.stream, c.first+n)
		if err := out.Append(ctx, &record); err != nil {
			return nil, err
		}
		run.add(&record)
	}
	run.progress.Report(Recording, run.done, run.total)
	return out, nil
}
