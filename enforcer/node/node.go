// Package node puts together what one gateway process needs: the rules from the
// control plane, an enforcer, the spool and the middleware.
//
// Once it is open, no request waits for the control plane, Kafka or ClickHouse.
// What the limits have spent outlives a restart, even after kill -9, except for
// requests that were still in flight. Each node counts alone: a limit that is
// served by several nodes is granted by each of them.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"github.com/sourcegraph/conc"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/producer"
)

const (
	spoolDir     = "spool"
	countersFile = "counters"

	refreshEvery = 500 * time.Millisecond
	reportEvery  = 30 * time.Second
)

// Control is the control plane as a node sees it. [Dial] reaches one over HTTP.
type Control interface {
	producer.Registry
	// Changes returns the current snapshot's number, and the objects that differ from snapshot since.
	Changes(ctx context.Context, since uint64) (uint64, []rules.Object, error)
}

// Options configures a node. Dir, Control and Kafka are required.
type Options struct {
	// Dir holds the spool and the counters. It must outlive the process, and belong to this node alone.
	Dir string
	// Name goes in every record. The default is the host's name.
	Name    string
	Region  string
	Control Control
	Kafka   []kgo.Opt

	// SpoolBytes, WhenFull and Replicated are MaxBytes, WhenFull and Replicated of [producer.Options].
	SpoolBytes int64
	WhenFull   producer.FullPolicy
	Replicated bool
	Logger     *slog.Logger
}

// Node is a [gateway.Gateway] with everything behind it running.
type Node struct {
	*gateway.Gateway
	opts     Options
	enforcer *enforcer.Enforcer
	producer *producer.Producer

	stop  context.CancelFunc
	loops conc.WaitGroup

	reporting  sync.Mutex
	reportedUS int64
}

// Open fetches the rules, recovers what an earlier node left in the directory
// and starts a new stream. ctx bounds only the opening.
func Open(ctx context.Context, opts Options) (*Node, error) {
	if opts.Dir == "" || opts.Control == nil {
		return nil, errors.New("a node needs the options Dir, Control and Kafka")
	}
	host, _ := os.Hostname()
	opts.Name, opts.Logger = cmp.Or(opts.Name, host, "tollbook"), cmp.Or(opts.Logger, slog.Default())
	snapshot, err := advance(ctx, opts.Control, &rules.Snapshot{})
	if err != nil {
		return nil, fmt.Errorf("fetching the rules: %w", err)
	}
	n := &Node{opts: opts, enforcer: enforcer.New(snapshot, enforcer.Options{}), reportedUS: time.Now().UnixMicro()}
	if err := n.loadCounters(); err != nil {
		return nil, err
	}
	// The checkpoint and the records in the spool add up to all that was spent,
	// as long as no record leaves the spool before a checkpoint holds it.
	n.producer, err = producer.Open(producer.Options{
		Dir: filepath.Join(opts.Dir, spoolDir), Node: opts.Name, Region: opts.Region, Kafka: opts.Kafka, Registry: opts.Control,
		MaxBytes: opts.SpoolBytes, WhenFull: opts.WhenFull, Replicated: opts.Replicated, Logger: opts.Logger,
		Recovered: n.enforcer.Restore, BeforeFree: n.saveCounters,
	})
	if err != nil {
		return nil, err
	}
	n.Gateway = gateway.New(n.enforcer, n.producer, gateway.Options{Log: opts.Logger})
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	n.stop = stop
	n.loops.Go(func() { n.followRules(running) })
	n.loops.Go(func() { every(running, reportEvery, n.report) })
	return n, nil
}

func every(ctx context.Context, interval time.Duration, work func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			work()
		}
	}
}

func advance(ctx context.Context, control Control, from *rules.Snapshot) (*rules.Snapshot, error) {
	number, objects, err := control.Changes(ctx, from.Number())
	if err != nil || number == from.Number() {
		return from, err
	}
	return from.Apply(number, objects)
}

func (n *Node) followRules(ctx context.Context) {
	failing := false
	every(ctx, refreshEvery, func() {
		next, err := advance(ctx, n.opts.Control, n.enforcer.Snapshot())
		if err == nil {
			n.enforcer.SetSnapshot(next)
		} else if !failing && ctx.Err() == nil {
			n.opts.Logger.Warn("the rules cannot be refreshed; the last good ones stay in force", "error", err)
		}
		failing = err != nil
	})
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
	file, err := renameio.NewPendingFile(filepath.Join(n.opts.Dir, countersFile), renameio.WithTempDir(n.opts.Dir), renameio.WithPermissions(0o600))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := n.enforcer.Save(file, time.Now()); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// report publishes what the counters saw since the last report. If the spool
// has no room for it, that interval's drift is unknown.
func (n *Node) report() {
	n.reporting.Lock()
	defer n.reporting.Unlock()
	now := time.Now()
	fromUS := n.reportedUS
	n.reportedUS = max(fromUS, now.UnixMicro())
	if err := n.producer.Report(fromUS, n.reportedUS, n.enforcer.Report(now)); err != nil {
		n.opts.Logger.Warn("a counter report was dropped", "error", err)
	}
}

// Drain waits until the warehouse holds all that the node has recorded and counted so far.
func (n *Node) Drain(ctx context.Context) error {
	n.report()
	return n.producer.Drain(ctx)
}

// Close ends the stream, and delivers for as long as ctx allows. What is left
// stays in the spool for the next [Open]. Call [gateway.Gateway.Shutdown] first.
func (n *Node) Close(ctx context.Context) error {
	n.stop()
	n.loops.Wait()
	n.report()
	return n.producer.Close(ctx)
}
