package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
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

// countAlone starts from the checkpoint and the records in the spool. They add up to
// all that was spent, as long as no record leaves the spool before a checkpoint holds it.
func (n *Node) countAlone(ctx context.Context, recording producer.Options, host nodewire.Host) (err error) {
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{})
	if err := n.loadCounters(); err != nil {
		return err
	}
	past := &hindsight{follower: n.follower, recall: host.Recall, snapshot: n.follower.snapshot, version: n.follower.standing.version}
	restore := func(r *schemas.Record) {
		if snapshot := past.at(ctx, r.Snapshot); snapshot != n.enforcer.Snapshot() {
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
		// Nothing says who called in an unsynced tail, so the last callers are taken to have gone on as they were.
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
		n.checkpoint() // recovery tells of a crash only once
	}
	return nil
}

// saveCountersOnTime keeps what was spent from depending for long on records that may be damaged, or were never written.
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
	if err == nil {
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
	file, err := renameio.NewPendingFile(filepath.Join(n.opts.Dir, countersFile),
		renameio.WithTempDir(filepath.Join(n.opts.Dir, stateDir, tempDir)), renameio.WithPermissions(0o600))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := n.enforcer.Save(file, n.clock.Now()); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
