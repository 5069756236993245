package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

const (
	publishEvery = 30 * time.Second
	// countBytes is about what an anonymous caller's count takes in the spool.
	countBytes         = 256
	maxAnonymousCounts = 250_000
)

// countAlone starts from the checkpoint and the records in the spool. They add up to
// all that was spent, as long as no record leaves the spool before a checkpoint holds it.
func (n *Node) countAlone(recording producer.Options) (err error) {
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{})
	if err := n.loadCounters(); err != nil {
		return err
	}
	recording.Recovered, recording.BeforeFree = n.enforcer.Restore, n.saveCounters
	n.producer, err = producer.Open(recording)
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

// publishCounts records what the counters saw since the last report. If the spool
// has no room for it, that interval's drift is unknown.
func (n *Node) publishCounts() {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	now := time.Now()
	fromUS := n.publishedUS
	n.publishedUS = max(fromUS, now.UnixMicro())
	counts := n.enforcer.Report(now)
	err := n.checkAnonymous(counts)
	if err == nil {
		err = n.producer.Report(fromUS, n.publishedUS, counts)
	}
	if err != nil {
		n.opts.Logger.Warn("a counter report was dropped", "error", err)
	}
}

// checkAnonymous refuses a report with which anonymous callers would take the tenants'
// room or memory. It goes whole, because one that left them out would read as drift.
func (n *Node) checkAnonymous(counts []schemas.Count) error {
	var anonymous int64
	for i := range counts {
		if strings.HasPrefix(counts[i].Tenant, rules.AnonymousPrefix) {
			anonymous++
		}
	}
	if most := min(n.producer.Spare()/countBytes, maxAnonymousCounts); anonymous > most && n.enforcer.Snapshot().HasTenants() {
		return fmt.Errorf("it has %d counts of anonymous callers, and there is room for %d", anonymous, most)
	}
	return nil
}

func (n *Node) publishOnTime(ctx context.Context) {
	ticker := time.NewTicker(publishEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			n.publishCounts()
		}
	}
}
