// Package node puts tollbook inside a Go service: [Open] a node, wrap the
// service's handler with it, and close it when the service stops.
//
// Once it is open, no request waits for the control plane, Kafka or ClickHouse.
// It follows the control plane's snapshots, and keeps the last good one in its
// directory to start from when the control plane is down. It shares its
// limits with the other nodes through the allocators, and a request waits for one
// no longer than [Options.WaitBudget], or 250 ms for a ceiling.
//
// A panic in one of the node's goroutines ends the process, which the spool
// survives. Serving on with rules that no longer change would be worse.
package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer"
)

// closeWait is how long Close may take if its context has no deadline.
const closeWait = 10 * time.Second

// Node is a [gateway.Gateway] with everything behind it running.
type Node struct {
	*gateway.Gateway
	opts     Options
	via      client.Transport // to the control plane and the allocators
	state    stateFolder
	lock     *flock.Flock
	follower *follower
	switcher *switcher
	reporter *reporter    // nil if the node is not listed
	leases   *leaseClient // nil if the node counts alone
	enforcer *enforcer.Enforcer
	producer *producer.Producer

	clock   *clock.Clock
	rewinds atomic.Uint64 // how many of the clock's steps back the counters have followed
	saving  sync.Mutex    // held while the counters are saved

	hadCheckpoint bool

	stopLoops func()
	closing   sync.Once

	publishing  sync.Mutex
	publishedUS int64
}

// Open gets a snapshot, recovers what an earlier node left in the directory and
// starts a new stream. ctx bounds only the opening.
//
// If the control plane is down, the node starts from its cached snapshot. With
// none, Open logs why it waits and tries again until ctx ends. A token that is
// refused is an error at once. Open never waits for Kafka.
func Open(ctx context.Context, opts Options) (_ *Node, err error) {
	hostname, _ := os.Hostname()
	opts.Name, opts.Logger = cmp.Or(opts.Name, hostname, "tollbook"), cmp.Or(opts.Logger, slog.Default())
	via := client.NewTransport(opts.TLS)
	host, err := opts.connect(via)
	if err != nil {
		return nil, err
	}
	services, err := nodewire.Cluster(opts.Services)
	if err != nil {
		return nil, err
	}
	state := stateFolder(filepath.Join(opts.Dir, stateDir))
	region := truncate(opts.Region, nodewire.MaxNameBytes)
	f := &follower{control: host.Control, services: services, region: region, log: opts.Logger, install: func(*rules.Snapshot) {}, changed: loop.NewSignal()}
	if _, isRemote := host.Control.(remote); isRemote {
		f.cache = &cache{
			state:    state,
			services: services, region: region, log: opts.Logger, uptime: host.Clock.Uptime, overgrown: loop.NewSignal(),
		}
	}
	n := &Node{opts: opts, via: via, state: state, follower: f, clock: host.Clock}
	if n.lock, err = state.lock(); err != nil {
		return nil, err
	}
	if err := n.start(ctx, host); err != nil {
		return nil, errors.Join(err, n.release())
	}
	return n, nil
}

func (n *Node) start(ctx context.Context, host nodewire.Host) (err error) {
	f, opts := n.follower, &n.opts
	if err := f.start(ctx, host.Waiting); err != nil {
		return err
	}
	var savedClock clock.State
	if !host.Unlisted { // a node that runs for one command would end before any step of the clock had lasted
		savedClock = n.resumeClock()
	}
	recording := producer.Options{
		Dir: filepath.Join(opts.Dir, spoolDir), Node: opts.Name, Region: opts.Region, Kafka: host.Kafka, Registry: host.Control,
		MaxBytes: opts.SpoolBytes, WhenFull: opts.WhenFull, Replicated: host.Replicated, Now: n.clock.Now, Logger: opts.Logger,
		ForecastDue: f.changed.Raise,
	}
	if n.publishedUS = n.clock.Now().UnixMicro(); host.Alone {
		err = n.countAlone(ctx, recording, host)
	} else {
		err = n.countInFleet(recording, host)
	}
	if err != nil {
		return err
	}
	n.switcher = n.newSwitcher()
	n.Gateway = gateway.New(n.enforcer, n.producer, gateway.Options{
		Now: n.clock.Now, Log: opts.Logger, SightChanged: f.changed.Raise, IssuerKeysDir: n.state.path(issuersDir),
	})
	f.install = func(snapshot *rules.Snapshot) {
		if n.switcher.install(snapshot); !host.Unlisted {
			n.FetchIssuerKeys()
		}
	}
	stopLeasing := func() {}
	if n.leases != nil {
		stopLeasing = loop.Start(n.leases.run)
		n.leases.awaitOwners(ctx)
	}
	loops := []func(context.Context){f.run, n.publishOnTime}
	if host.Alone {
		loops = append(loops, n.saveCountersOnTime)
	}
	if f.cache != nil {
		loops = append(loops, f.cache.compactWhenDue)
	}
	if !host.Unlisted {
		n.FetchIssuerKeys()
		n.loadAwaited()
		// Report before the first request, so that a change counts as propagated only once this node has it.
		n.reporter = n.newReporter()
		<-f.changed
		n.reporter.send(ctx, reportBudget, false)
		loops = append(loops, n.reporter.run, n.expireOutcomesOnTime, func(ctx context.Context) { n.watchClock(ctx, savedClock) },
			func(ctx context.Context) { n.switcher.run(ctx, n.reporter.failing.Load) })
	}
	stop := loop.Start(loops...)
	n.stopLoops = func() {
		stop()
		stopLeasing()
	}
	return nil
}

func (n *Node) release() error {
	n.via.Close()
	if cache := n.follower.cache; cache != nil {
		cache.closeFile()
	}
	return n.lock.Close()
}

// Drain waits until the warehouse holds all that the node has recorded and counted so far.
func (n *Node) Drain(ctx context.Context) error {
	n.publishCounts()
	return n.producer.Drain(ctx)
}

// Close lets the requests in flight finish, tells the control plane that the node
// has stopped, ends the stream and delivers it. It waits for as long as ctx allows,
// or 10 seconds if ctx has no deadline. What is not delivered by then stays in the
// spool for the next [Open], and is no error. Closing again does nothing.
//
// Stop the server first: a closed node serves nobody.
func (n *Node) Close(ctx context.Context) (err error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, closeWait)
		defer cancel()
	}
	n.closing.Do(func() {
		if n.opts.Host == nil { // a host has already shut the gateway down, together with its servers
			err = n.Shutdown(ctx)
		}
		err = errors.Join(err, n.saveAwaited())
		if n.leases != nil {
			n.leases.leave(ctx)
		}
		if n.stopLoops(); n.reporter != nil {
			n.reporter.send(context.WithoutCancel(ctx), reportBudget, true)
		}
		n.publishCounts()
		if n.leases == nil {
			n.checkpoint()
		} else {
			err = errors.Join(err, n.leases.standby.close())
		}
		err = errors.Join(err, n.producer.Close(ctx), n.release())
	})
	return err
}

// Status is a node's state at one moment, for metrics. Its decisions are in [gateway.Gateway.Decisions].
type Status struct {
	Spool producer.Status
	// Snapshot is the one in force. Rejected is a later one that is not valid here, or 0.
	Snapshot, Rejected uint64
	// Confirmed is when Snapshot was last known to be the control plane's latest,
	// which it is every 10 s or sooner. Until then it is when the node opened.
	Confirmed time.Time
	// Enforcing is false while enforcement is off.
	Enforcing bool
	// ShedLevels has each service with a capacity. See [enforcer.Enforcer.ShedLevels].
	ShedLevels map[string]float64
}

// Status returns the node's state.
func (n *Node) Status() Status {
	state := n.follower.currentState()
	return Status{
		Spool: n.producer.Status(), Snapshot: state.version.Number, Rejected: state.rejected, Enforcing: !n.enforcer.Snapshot().EnforceOff(),
		Confirmed: *n.follower.confirmed.Load(), ShedLevels: n.enforcer.ShedLevels(n.clock.Now()),
	}
}
