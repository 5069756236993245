package leaseserver

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	tickEvery = time.Second
	// In ticks:
	statsEvery  = 5
	expireEvery = 600

	loadTimeout = 30 * time.Second
)

// owned is a shard that the process owns, or is about to acquire.
type owned struct {
	*Server
	place
	fence      uint64
	release    func()
	saveWanted loop.Signal // a node waits for a save
	open       atomic.Bool

	guard sync.Mutex
	state *allocator.Shard // nil unless open
	// missed has the adjustments that came while the shard was being loaded.
	missed map[allocator.Key]allocator.Adjustment
	// gap is set before the shard opens if the store was restored. From then on it is for the goroutine of recount.
	gap *gap

	// For the goroutine of run:
	saves      int64
	stored     int64 // the last of the saves that the store is known to have taken
	savedStats allocator.Stats
}

// with calls use if the shard is being served.
func (o *owned) with(use func(*allocator.Shard)) {
	o.guard.Lock()
	defer o.guard.Unlock()
	if o.state == nil {
		return
	}
	if use(o.state); o.state.SaveIsLate() {
		o.saveWanted.Raise()
	}
}

// swap starts or stops the serving, tells the nodes, and returns what was served.
func (o *owned) swap(state *allocator.Shard) (was *allocator.Shard) {
	o.guard.Lock()
	defer o.guard.Unlock()
	if was, o.state = o.state, state; state != nil {
		for _, a := range o.missed {
			state.Adjust(a, o.nowUS())
		}
		if o.missed = nil; state.SaveIsLate() {
			o.saveWanted.Raise()
		}
	}
	o.open.Store(state != nil)
	o.changed.Raise()
	return was
}

// run acquires the shard if its fence is still was, and serves it until ctx ends or another process acquires
// it.
func (o *owned) run(ctx context.Context, was uint64) {
	defer func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		if delete(o.owned, o.place); o.stored > 0 {
			o.reached[o.place] = position{o.fence, o.stored}
		}
	}()
	defer o.release()
	shard, err := o.load(ctx, was)
	if err == nil {
		o.swap(shard)
		err = o.maintain(ctx)
		if state := o.swap(nil); err == nil {
			err = o.save(&shardSave{State: state.Close(o.nowUS())})
		}
	}
	if err != nil && !errors.Is(err, errFenced) && !errors.Is(err, context.Canceled) {
		o.opts.Logger.Warn("a shard could not be taken or passed on", "region", o.region, "shard", o.shard, "error", err)
	}
}

// load acquires the shard, and rebuilds its ceilings if the store was restored.
func (o *owned) load(ctx context.Context, was uint64) (*allocator.Shard, error) {
	loading, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	identity, err := o.readIdentity(loading)
	if err != nil {
		return nil, err
	}
	o.mu.RLock()
	reached := o.reached[o.place]
	o.mu.RUnlock()
	got, err := o.store.acquire(loading, o.place, o.self.ID, was, o.fence, reached, identity, o.nowUS())
	if err != nil {
		return nil, err
	}
	if o.opts.Adjustments != nil && o.shard.Global() {
		if got.Adjustments, err = o.opts.Adjustments.OfShard(loading, o.shard); err != nil {
			return nil, err
		}
	}
	if got.rebuildFromUS != 0 {
		return o.rebuild(ctx, got)
	}
	return allocator.NewShard(o.shard, o.fence, got.State, o.nowUS(), o.reply), nil
}

// maintain ticks and saves. It fails only if the shard has a later owner, or the store has lost its saves.
func (o *owned) maintain(ctx context.Context) error {
	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	for ticks := 0; ; {
		v := shardSave{owner: o.self.ID, stats: o.savedStats}
		select {
		case <-ctx.Done():
			return nil
		case <-o.saveWanted:
		case <-ticker.C:
			o.with(func(s *allocator.Shard) {
				if s.Tick(o.nowUS()); ticks%statsEvery == 1 {
					v.stats = s.Stats()
				}
			})
			if ticks++; ticks%expireEvery == statsEvery {
				v.expiredUS = o.nowUS()
			}
		}
		o.with(func(s *allocator.Shard) { v.State = s.Unsaved() })
		if v.IsEmpty() && v.stats == o.savedStats && v.expiredUS == 0 {
			continue
		}
		err := o.save(&v)
		if errors.Is(err, errFenced) {
			return err
		}
		o.with(func(s *allocator.Shard) { s.Saved(v.State, err == nil, o.nowUS()) })
		if err != nil { // the assigner logs an outage, once for all shards
			loop.Pause(ctx, beatEvery, nil)
		}
	}
}

// save has no context to end it, since the next owner starts from the last save.
func (o *owned) save(v *shardSave) error {
	o.saves++
	v.place, v.position, v.after, v.identity, v.atUS = o.place, position{o.fence, o.saves}, o.stored, *o.identity.Load(), o.nowUS()
	err := o.saver.save(v)
	if err == nil {
		o.stored, o.savedStats = o.saves, v.stats
	}
	return err
}
