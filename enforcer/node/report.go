package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

const (
	reportTimeout = 3 * time.Second
	// reportBudget is how long a start or a stop waits for its report.
	reportBudget = time.Second
)

// reporter tells the control plane what the node runs. One goroutine at a time uses it.
type reporter struct {
	*Node
	replaces string // until the control plane has heard of it
	failing  bool

	checked  *rules.Snapshot // the last one that unservable has read
	refusing error           // what it found there
}

// newReporter notes the node's stream in its directory. Names may repeat, so
// that is how the next node there can say which report its own replaces.
func (n *Node) newReporter() *reporter {
	var note struct {
		V      int    `json:"v"`
		Stream string `json:"stream"`
	}
	r, path := &reporter{Node: n}, filepath.Join(n.opts.Dir, stateDir, streamFile)
	// Without the note, the earlier node is merely listed until it counts as gone.
	if text, err := os.ReadFile(path); err == nil && json.Unmarshal(text, &note) == nil && note.V == 1 && schemas.ValidStreamID(note.Stream) {
		r.replaces = note.Stream
	}
	note.V, note.Stream = 1, n.producer.Status().Stream
	text, _ := json.Marshal(note) // a number and a string cannot fail
	_ = renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(filepath.Join(n.opts.Dir, stateDir, tempDir)))
	return r
}

// run reports each change of the node's standing at once, and otherwise that it is alive.
func (r *reporter) run(ctx context.Context) {
	for {
		due := nodewire.ReportEvery
		if r.failing {
			due = 2 * retryAfter
		}
		if !loop.Pause(ctx, due, r.follower.changed) {
			return
		}
		r.send(ctx, reportTimeout, false)
	}
}

func (r *reporter) send(ctx context.Context, timeout time.Duration, stopped bool) {
	standing, spool := r.follower.currentStanding(), r.producer.Status()
	problems := []error{standing.rejection, standing.missing, standing.failure, spool.Err}
	if cache := r.follower.cache; cache != nil {
		problems = append(problems, cache.err())
	}
	forwardAuth := r.AnswersProxies() || r.opts.Host != nil && r.opts.Host.ForwardAuth
	if forwardAuth {
		problems = append(problems, r.unservable())
	}
	if r.lessee != nil && !stopped {
		problems = append(problems, r.lessee.problem())
	}
	report := nodewire.Report{
		Stream: spool.Stream, Name: cut(r.opts.Name, nodewire.MaxNameBytes), Region: r.follower.region,
		Services: r.follower.services, Version: standing.version, Rejected: standing.rejected, RejectedRules: standing.faulty,
		SpoolUsedBytes: spool.UsedBytes, SpoolMaxBytes: spool.MaxBytes, Replaces: r.replaces, Stopped: stopped, ForwardAuth: forwardAuth,
	}
	if problem := errors.Join(problems...); problem != nil {
		report.Problem = cut(strings.ReplaceAll(problem.Error(), "\n", "; "), nodewire.MaxProblemBytes)
	}
	call, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := r.follower.control.Report(call, report)
	if err == nil {
		r.replaces = ""
	} else if !r.failing && ctx.Err() == nil {
		r.opts.Logger.Warn("the node's report does not reach the control plane", "error", err)
	}
	r.failing = err != nil
}

// unservable says which requests from another proxy get 500 under the node's snapshot. The
// control plane refuses new causes, but the node may have started on a snapshot that has some.
func (r *reporter) unservable() error {
	snapshot := r.enforcer.Snapshot()
	if snapshot == r.checked {
		return r.refusing
	}
	was := r.refusing
	r.checked, r.refusing = snapshot, nil
	if causes := snapshot.ResponseNeeds(time.Now()); len(causes) > 0 {
		r.refusing = fmt.Errorf("some requests by forward-auth or Envoy get 500, since the node never sees their responses: %s",
			cut(strings.Join(causes, "; "), nodewire.MaxProblemBytes))
		if was == nil || was.Error() != r.refusing.Error() {
			r.opts.Logger.Error("the configuration needs responses; change it, or serve those requests by the reverse proxy", "cause", r.refusing)
		}
	}
	return r.refusing
}

func cut(text string, bytes int) string {
	return strings.ToValidUTF8(text[:min(len(text), bytes)], "")
}
