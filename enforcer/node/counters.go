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
	"github.com/tollbook/tollbook/internal/nodewire"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

// countAlone starts from the checkpoint and the records in the spool. They add up to
// all that was spent, as long as no record leaves the spool before a checkpoint holds it.
func (n *Node) countAlone(ctx context.Context, recording producer.Options, host nodewire.Host) (err error) {
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{})
	if err := n.loadCounters(); err != nil {
		return err
	}
	past := &hindsight{follower: n.follower, recall: host.Recall, snapshot: n.follower.snapshot, version: n.follower.standing.version}
	recording.BeforeFree, recording.Recovered = n.saveCounters, func(r *schemas.Record) {
		if snapshot := past.at(ctx, r.Snapshot); snapshot != n.enforcer.Snapshot() {
			n.enforcer.SetSnapshot(snapshot)
		}
		n.enforcer.Restore(r)
	}
	n.producer, err = producer.Open(recording)
	n.enforcer.SetSnapshot(n.follower.snapshot)
	return err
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
	file, err := renameio.NewPendingFile(filepath.Join(n.opts.Dir, countersFile),
		renameio.WithTempDir(filepath.Join(n.opts.Dir, stateDir, tempDir)), renameio.WithPermissions(0o600))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := n.enforcer.Save(file, time.Now()); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
