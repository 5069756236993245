package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

const (
	reportTimeout = 3 * time.Second
	// reportBudget is how long a start or a stop waits for its report.
	reportBudget = time.Second
	// silentAfter is how many requests in a row must be overdue for the node to report a problem.
	silentAfter = 10
)

// reporter tells the control plane what the node runs. One goroutine at a time uses it.
type reporter struct {
	*Node
	replaces string // the stream of the node that last had this directory, until the control plane has been told
	failing  atomic.Bool

	checked        *rules.Snapshot // the last one that checkForwardAuth has read
	checkedSight   rules.Sight
	forwardAuthErr error // what it found there
}

// newReporter saves the node's stream id in its directory. Nodes may share a name, so the next node in that
// directory uses the id to say which node it replaces.
func (n *Node) newReporter() *reporter {
	var note struct {
		V      int    `json:"v"`
		Stream string `json:"stream"`
	}
	r := &reporter{Node: n}
	// Without the note, the earlier node is merely listed until it counts as gone.
	if n.state.readNote(streamFile, &note) && note.V == 1 && schemas.ValidStreamID(note.Stream) {
		r.replaces = note.Stream
	}
	note.V, note.Stream = 1, n.producer.Status().Stream
	n.state.writeNote(streamFile, note)
	return r
}

// run sends a report at once when the node's snapshot state changes or its traffic outgrows the last
// report's headroom, and otherwise at intervals to show that it is alive.
func (r *reporter) run(ctx context.Context) {
	for {
		due := nodewire.ReportEvery
		if r.failing.Load() {
			due = 2 * retryAfter
		}
		if !loop.Pause(ctx, due, r.follower.changed) {
			return
		}
		r.send(ctx, reportTimeout, false)
	}
}

func (r *reporter) send(ctx context.Context, timeout time.Duration, stopped bool) {
	state, spool := r.follower.currentState(), r.producer.Status()
	problems := []error{state.rejection, state.missing, state.failure, r.switcher.problem(), spool.Err}
	if cache := r.follower.cache; cache != nil {
		problems = append(problems, cache.err())
	}
	for _, fetch := range r.IssuerFetches() {
		problems = append(problems, fetch.Err())
	}
	forwardAuth := r.AnswersProxies() || r.opts.Host != nil && r.opts.Host.ForwardAuth
	proxies, outcomes := r.ProxyState(), r.OutcomeCounts()
	if forwardAuth {
		problems = append(problems, cmp.Or(r.checkForwardAuth(proxies.Sight), proxies.Fault), checkOutcomes(outcomes))
	}
	if r.leases != nil && !stopped {
		problems = append(problems, r.leases.problem())
	}
	problems = append(problems, r.UpstreamProblem())
	report := nodewire.Report{
		Stream: spool.Stream, Name: truncate(r.opts.Name, nodewire.MaxNameBytes), Region: r.follower.region,
		Services: r.follower.services, Version: state.version, Rejected: state.rejected, RejectedRules: state.faulty,
		SpoolUsedBytes: spool.UsedBytes, SpoolMaxBytes: spool.MaxBytes, Replaces: r.replaces, Stopped: stopped, ForwardAuth: forwardAuth,
		TakesOutcomes:   forwardAuth && proxies.Sight == rules.SeesOutcome,
		OutcomesAwaited: int64(outcomes.Awaited), OutcomesOverdue: int64(outcomes.Overdue), OutcomesLost: int64(outcomes.Lost),
	}
	unavailable, why := r.Unavailable()
	report.Trouble = nodewire.Trouble{
		SpoolFull: spool.Full, Unrecorded: spool.Unrecorded, Unavailable: unavailable, WhyUnavailable: truncate(why, nodewire.MaxProblemBytes),
	}
	forecast := r.producer.Forecast()
	report.TimeUS, report.Seq, report.Unrecorded = forecast.TimeUS, forecast.Seq, forecast.Unrecorded
	if report.Earlier = forecast.Earlier[:min(len(forecast.Earlier), nodewire.MaxEarlier)]; !stopped {
		report.Headroom = forecast.Headroom
	}
	if problem := errors.Join(problems...); problem != nil {
		report.Problem = truncate(strings.ReplaceAll(problem.Error(), "\n", "; "), nodewire.MaxProblemBytes)
	}
	call, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := r.follower.control.Report(call, report)
	if err == nil {
		r.replaces = ""
	} else if !r.failing.Load() && ctx.Err() == nil {
		r.opts.Logger.Warn("the node's report does not reach the control plane", "error", err)
	}
	r.failing.Store(err != nil)
}

// checkForwardAuth says which requests from another proxy get 500 under the node's snapshot. The
// control plane refuses new causes, but the node may have started on a snapshot that has some.
func (r *reporter) checkForwardAuth(sight rules.Sight) error {
	snapshot := r.enforcer.Snapshot()
	if snapshot == r.checked && sight == r.checkedSight {
		return r.forwardAuthErr
	}
	was := r.forwardAuthErr
	r.checked, r.checkedSight, r.forwardAuthErr = snapshot, sight, nil
	if causes := snapshot.ResponseNeeds(sight, time.Now()); len(causes) > 0 {
		r.forwardAuthErr = fmt.Errorf("some requests by forward-auth or Envoy get 500, since the proxy does not tell the node enough of their responses: %s",
			truncate(strings.Join(causes, "; "), nodewire.MaxProblemBytes))
		if was == nil || was.Error() != r.forwardAuthErr.Error() {
			r.opts.Logger.Error("the configuration needs responses; change it, or serve those requests by the reverse proxy", "cause", r.forwardAuthErr)
		}
	}
	return r.forwardAuthErr
}

// checkOutcomes reports that outcomes have stopped coming. A few overdue requests may be long streams.
func checkOutcomes(counts gateway.OutcomeCounts) error {
	if counts.OverdueInARow < silentAfter {
		return nil
	}
	return fmt.Errorf("no outcome has come from the proxy's log while %d requests became overdue, and they are not billed without one; check that its log reaches this node",
		counts.OverdueInARow)
}

func truncate(text string, bytes int) string {
	return strings.ToValidUTF8(text[:min(len(text), bytes)], "")
}
