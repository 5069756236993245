package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// pollWait is below the idle timeout of common proxies. With stalledAfter it
	// bounds how long a connection that died in silence can hide a change.
	pollWait = 10 * time.Second
	// catchUpWait is how long a node with a cache waits to hear of something newer.
	catchUpWait = 2 * time.Second
	retryAfter  = 500 * time.Millisecond
	// batchObjects is how much of a whole snapshot is in memory uncompiled. Each
	// batch copies the snapshot's tables, so smaller ones would cost time.
	batchObjects = 1 << 16
)

// follower keeps a node's snapshot up to date. One goroutine drives it.
type follower struct {
	control  nodewire.Control
	services []string
	region   string
	cache    *cache // nil if the control store is in the same process
	log      *slog.Logger
	install  func(*rules.Snapshot)
	changed  loop.Signal // raised when state changes

	snapshot *rules.Snapshot // nil until there is a good one
	seen     nodewire.Version

	confirmed atomic.Pointer[time.Time] // see [Status]

	mu    sync.Mutex
	state snapshotState // the goroutine that drives the follower may read it without mu
}

// snapshotState is what a node's report says of its snapshot.
type snapshotState struct {
	version   nodewire.Version
	rejected  uint64
	rejection error
	faulty    []string // the rules that the rejection names
	missing   error    // names services that the snapshot lacks
	failure   error    // of the last attempt to fetch
}

func (f *follower) currentState() snapshotState {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state
}

func (f *follower) setState(s snapshotState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.state = s
	f.changed.Raise()
}

// start returns once there is a snapshot to serve with. It tells waiting why there is none yet.
func (f *follower) start(ctx context.Context, waiting func(error)) error {
	f.confirmed.Store(new(time.Now()))
	if f.cache != nil {
		if snapshot, version := f.cache.load(); snapshot != nil {
			f.snapshot = snapshot
			if f.accept(version); !snapshot.ChecksKeys() {
				// An older release's cache does not say whether keys were ever configured. Every update does,
				// even an empty one. Claiming to have seen a mark that no snapshot has makes the control plane
				// send one.
				f.seen.Mark = "NONE"
			}
		}
	}
	for logged := ""; ; {
		err := f.catchUp(ctx)
		switch {
		case refusedToken(err):
			return fmt.Errorf("the control plane refuses the node's token: %w; give it one with the node role", err)
		case ctx.Err() != nil:
			return fmt.Errorf("the node has no snapshot yet: %w", errors.Join(ctx.Err(), f.state.failure, f.state.rejection))
		case f.snapshot != nil:
			f.recordFetch(err)
			return nil
		}
		f.state.failure = err
		public := err
		if f.state.rejection != nil { // it may name tenants, and /readyz needs no token
			public = errors.Join(err, fmt.Errorf("snapshot %d is rejected, and the log says why", f.state.rejected))
		}
		if err = errors.Join(err, f.state.rejection); f.cache == nil {
			return err
		}
		if waiting(public); fmt.Sprint(err) != logged {
			logged = fmt.Sprint(err)
			f.log.Warn("the node has no snapshot to start from, and waits for one", "error", err)
		}
		pauseBeforeRetry(ctx)
	}
}

// catchUp fetches one update. If the node already has a snapshot, it gives up when the control plane is silent
// for catchUpWait.
func (f *follower) catchUp(ctx context.Context) error {
	if f.snapshot == nil {
		return f.control.Next(ctx, f.ask(0), f.take)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(catchUpWait, func() { cancel(errStalled) })
	defer silence.Stop()
	return f.control.Next(ctx, f.ask(0), func(u nodewire.Update) error {
		silence.Stop()
		return f.take(u)
	})
}

func (f *follower) run(ctx context.Context) {
	for {
		wait := pollWait
		if f.state.failure != nil {
			wait = 0 // so that the recovery is known at once
		}
		err := f.control.Next(ctx, f.ask(wait), f.take)
		if ctx.Err() != nil {
			return
		}
		if f.recordFetch(err); err != nil {
			pauseBeforeRetry(ctx)
		}
	}
}

// pauseBeforeRetry waits a random time, so that a fleet's nodes do not all retry at once.
func pauseBeforeRetry(ctx context.Context) { loop.Pause(ctx, retryAfter/2+rand.N(retryAfter), nil) }

func (f *follower) recordFetch(err error) {
	s := f.state
	if err == nil && s.rejected == 0 {
		f.confirmed.Store(new(time.Now()))
	}
	switch {
	case err != nil && s.failure == nil:
		f.log.Warn("the rules cannot be refreshed; the last good ones stay in force", "snapshot", s.version.Number, "error", err)
	case err == nil && s.failure != nil:
		f.log.Info("the rules can be refreshed again")
	default:
		return
	}
	s.failure = err
	f.setState(s)
}

func (f *follower) ask(wait time.Duration) nodewire.Ask {
	if f.cache != nil && f.state.rejected == 0 && f.cache.wantsWhole() {
		return nodewire.Ask{Services: f.services, Region: f.region}
	}
	return nodewire.Ask{Since: f.state.version, Seen: f.seen, Services: f.services, Region: f.region, Wait: wait}
}

// take puts an update in force, or rejects it. An error means that it did not arrive intact.
func (f *follower) take(u nodewire.Update) (err error) {
	if u.Whole {
		err = f.takeWhole(u)
	} else {
		err = f.takeDelta(u)
	}
	if problems, invalid := errors.AsType[rules.Problems](err); invalid {
		f.reject(u.Version, problems)
		return nil
	}
	if err == nil {
		// The update is accepted, and so reported, only after it is cached. A snapshot that was reported
		// therefore survives a crash.
		f.accept(u.Version)
	}
	return err
}

func (f *follower) takeDelta(u nodewire.Update) error {
	objects, err := appendObjects(nil, u)
	if err != nil {
		return err
	}
	next, err := f.snapshot.Apply(u.Number, objects)
	if err != nil {
		return err
	}
	f.snapshot = next.CheckingKeys(u.HadKeys)
	if f.install(f.snapshot); f.cache != nil {
		u.Objects, u.HadKeys = nodewire.Listed(objects), f.snapshot.ChecksKeys()
		f.cache.append(u)
	}
	return nil
}

func (f *follower) takeWhole(u nodewire.Update) error {
	copied, keep := func(rules.Object) {}, func() {}
	if f.cache != nil {
		d := f.cache.newPending(u)
		defer d.discard()
		copied, keep = d.add, func() { f.cache.replace(d) }
	}
	next, err := compileWhole(u, copied)
	if err != nil {
		return err
	}
	if f.snapshot != nil {
		f.log.Info("the node has started over from a whole snapshot", "from", f.snapshot.Number(), "to", u.Number)
	}
	f.snapshot = next
	f.install(next)
	keep()
	return nil
}

func (f *follower) accept(version nodewire.Version) {
	s := snapshotState{version: version, failure: f.state.failure}
	if len(f.services) > 0 {
		present := f.snapshot.Services()
		missing := slices.DeleteFunc(slices.Clone(f.services), func(name string) bool { _, ok := present[name]; return ok })
		// Rejecting the snapshot would keep revocations from the node.
		if len(missing) > 0 {
			s.missing = fmt.Errorf("the node is to serve %q, which the configuration lacks; check the names", missing)
		}
	}
	if s.missing != nil && f.state.missing == nil {
		f.log.Warn(s.missing.Error())
	}
	if f.state.rejected != 0 {
		f.log.Info("a good snapshot has followed the rejected one", "snapshot", version.Number)
	}
	f.seen = version
	f.setState(s)
}

// reject keeps the last good snapshot in force. The next delta starts from that one too, so it has only the
// latest version of the faulty object.
func (f *follower) reject(version nodewire.Version, cause rules.Problems) {
	s := f.state
	if s.rejected == 0 && f.snapshot != nil {
		f.log.Error("a snapshot is rejected; the last good one stays in force", "rejected", version.Number, "snapshot", s.version.Number, "error", cause)
	}
	s.rejected, s.rejection = version.Number, fmt.Errorf("snapshot %d is rejected: %s", version.Number, cause.Error())
	s.faulty = nil
	for _, p := range cause {
		if len(p.Path) >= 2 && p.Path[0] == "rules" && !slices.Contains(s.faulty, p.Path[1]) {
			s.faulty = append(s.faulty, p.Path[1])
		}
	}
	f.seen = version
	f.setState(s)
}

func appendObjects(objects []rules.Object, u nodewire.Update) ([]rules.Object, error) {
	for o, err := range u.Objects {
		if err != nil {
			return nil, err
		}
		objects = append(objects, o)
	}
	return objects, nil
}

// compileWhole compiles a whole update in batches, and passes each object to seen. It reads on after a
// problem, because only the checksum at the end tells an invalid snapshot from a damaged copy.
func compileWhole(u nodewire.Update, seen func(rules.Object)) (*rules.Snapshot, error) {
	var snapshot *rules.Snapshot
	var batch []rules.Object
	var problems error
	compile := func() {
		if problems == nil {
			snapshot, problems = snapshot.Apply(u.Number, batch)
		}
		clear(batch)
		batch = batch[:0]
	}
	for o, err := range u.Objects {
		if err != nil {
			return nil, err
		}
		seen(o)
		if batch = append(batch, o); len(batch) == batchObjects {
			compile()
			// A collection in mid-batch would find two copies of the tables alive, and let
			// the heap grow to twice that. One between batches finds only the snapshot.
			runtime.GC()
		}
	}
	compile()
	return snapshot.CheckingKeys(u.HadKeys), problems
}
