package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// checkpointEvery bounds the time for which the spool alone knows what was spent.
	checkpointEvery = 10 * time.Second
	// unsyncedUS is ten times as long as a record waits to be synced.
	unsyncedUS = 1_000_000
)

// countAlone sets up a node that has no fleet. Its counters start from the checkpoint plus the records in the
// spool. Those add up to all that was spent, because no record leaves the spool before a checkpoint includes
// it.
func (n *Node) countAlone(ctx context.Context, recording producer.Options, host nodewire.Host) (err error) {
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{})
	if err := n.loadCounters(); err != nil {
		return err
	}
	history := &snapshotHistory{follower: n.follower, recall: host.Recall, snapshot: n.follower.snapshot, version: n.follower.state.version}
	restore := func(r *schemas.Record) {
		if snapshot := history.at(ctx, r.Snapshot); snapshot != n.enforcer.Snapshot() {
			n.enforcer.SetSnapshot(snapshot)
		}
		n.enforcer.Restore(r)
	}
	var last []*schemas.Record // those within unsyncedUS of the latest
	var crashed bool
	recording.BeforeFree, recording.Recovered = n.saveCounters, func(r *schemas.Record) {
		if len(last) > 0 && r.TimeUS < last[len(last)-1].TimeUS-schemas.MaxSkewUS {
			n.enforcer.Rewind(time.UnixMicro(r.TimeUS))
			last = nil
		}
		for len(last) > 0 && last[0].TimeUS < r.TimeUS-unsyncedUS {
			last = last[1:]
		}
		last = append(last, r)
		restore(r)
	}
	recording.Crashed = func(crash producer.Crash) {
		for _, loss := range crash.Lost {
			n.enforcer.RestoreLost(loss.Records, loss.BeforeUS)
		}
		// Requests that a power cut left without a record are unknown. The callers of the last second are
		// charged again, as if they had kept up their pace.
		for _, r := range last {
			if crash.TailUnknown && r.TimeUS >= crash.EndUS-unsyncedUS {
				restore(r)
			}
		}
		last, crashed = nil, true
	}
	if n.producer, err = producer.Open(recording); err != nil {
		return err
	}
	n.enforcer.SetSnapshot(n.follower.snapshot)
	if n.enforcer.Restored(n.clock.Now()); crashed {
		n.checkpoint() // recovery reports a crash only once, so save what it was charged
	}
	return nil
}

// saveCountersOnTime saves a checkpoint regularly while there is traffic. That limits what is forgotten if
// records are damaged, or were never written.
func (n *Node) saveCountersOnTime(ctx context.Context) {
	var saved uint64
	for loop.Pause(ctx, checkpointEvery, nil) {
		if s := n.producer.Status(); s.Written.Seq+s.Unrecorded != saved {
			saved = s.Written.Seq + s.Unrecorded
			n.checkpoint()
		}
	}
}

func (n *Node) checkpoint() {
	if err := n.saveCounters(); err != nil {
		n.opts.Logger.Warn("the counters cannot be saved; a restart will take them from the spool", "error", err)
	}
}

func (n *Node) loadCounters() error {
	path := filepath.Join(n.opts.Dir, countersFile)
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if n.hadCheckpoint = err == nil; err == nil {
		err = errors.Join(n.enforcer.Load(file), file.Close())
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w; without that file the node starts with its limits unspent", path, err)
	}
	return nil
}

func (n *Node) saveCounters() error {
	n.saving.Lock()
	defer n.saving.Unlock()
	file, err := n.state.create(filepath.Join(n.opts.Dir, countersFile))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := n.enforcer.Save(file, n.clock.Now()); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// HadCheckpoint reports whether a node that counts alone started from saved counters.
func (n *Node) HadCheckpoint() bool { return n.hadCheckpoint }

// Adjust is [enforcer.Enforcer.Adjust], for the host of a node that counts alone.
func (n *Node) Adjust(a allocator.Adjustment) { n.enforcer.Adjust(a) }

// RecountBalance is [enforcer.Enforcer.RecountBalance], for that host.
func (n *Node) RecountBalance(tenant, currency string, ticks int64) {
	n.enforcer.RecountBalance(tenant, currency, ticks)
}

// historyBudget bounds how long reading old snapshots may delay a start.
const historyBudget = 30 * time.Second

// snapshotHistory finds the snapshots that decided the records in a spool. Under the current snapshot, a
// record could be charged to a limit that did not apply to its request.
type snapshotHistory struct {
	follower *follower
	recall   func(context.Context, nodewire.Ask, uint64, func(nodewire.Update) error) error
	spent    time.Duration

	snapshot *rules.Snapshot // the last one found
	version  nodewire.Version
}

// at returns a snapshot by its number. Once that has failed, it returns the one in force.
func (h *snapshotHistory) at(ctx context.Context, number uint64) *rules.Snapshot {
	f := h.follower
	if h.recall == nil {
		return f.snapshot
	}
	if number == h.version.Number {
		return h.snapshot
	}
	ctx, cancel := context.WithTimeout(ctx, historyBudget-h.spent)
	defer cancel()
	began := time.Now()
	err := h.recall(ctx, nodewire.Ask{Since: h.version, Services: f.services, Region: f.region}, number, h.take)
	if h.spent += time.Since(began); err != nil {
		f.log.Warn("the rules that decided some records cannot be read; the counters take those records under today's", "snapshot", number, "error", err)
		h.recall, h.snapshot = nil, f.snapshot
	}
	return h.snapshot
}

func (h *snapshotHistory) take(u nodewire.Update) (err error) {
	if h.version = u.Version; u.Whole {
		h.snapshot, err = compileWhole(u, func(rules.Object) {})
		return err
	}
	objects, err := appendObjects(nil, u)
	if err == nil {
		h.snapshot, err = h.snapshot.Apply(u.Number, objects)
	}
	return err
}
