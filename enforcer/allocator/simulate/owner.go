package simulate

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/enforcer/allocator"
)

// saveUS is how long the store takes to commit, and retrySaveUS how long to fail while it is down.
const (
	saveUS      = 2000
	retrySaveUS = 200_000
)

// store stands for the control store: a fence, and what was saved under it.
type store struct {
	fence      uint64
	saved      [allocator.Shards]map[allocator.Key]allocator.Saved
	rights     [allocator.Shards]map[uint64]allocator.Right
	unrecorded [allocator.Shards]map[allocator.Key]allocator.Unrecorded
	history    [allocator.Shards]*allocator.History
	// adjustments is what the books have written, in the order of each key's first.
	adjustments []allocator.Adjustment
	// doubt is the part of saves whose outcome the owner does not learn. Half of them commit.
	doubt float64
	// Until downUntilUS no save commits, and no shard changes hands.
	downUntilUS int64
}

func (s *store) save(shard allocator.ShardID, fence uint64, change allocator.State, nowUS int64) bool {
	if fence != s.fence || nowUS < s.downUntilUS {
		return false
	}
	if s.saved[shard] == nil {
		s.saved[shard], s.rights[shard] = map[allocator.Key]allocator.Saved{}, map[uint64]allocator.Right{}
		s.unrecorded[shard] = map[allocator.Key]allocator.Unrecorded{}
	}
	for _, entry := range change.Entries {
		s.saved[shard][entry.Key] = entry
	}
	for _, u := range change.Unrecorded {
		if s.unrecorded[shard][u.Key] = u; u.Most == 0 {
			delete(s.unrecorded[shard], u.Key)
		}
	}
	s.history[shard] = cmp.Or(change.History, s.history[shard])
	for _, right := range change.Rights {
		if s.rights[shard][right.ID] = right; right.Ended {
			delete(s.rights[shard], right.ID)
		}
	}
	return true
}

func (s *store) load(shard int) allocator.State {
	return allocator.State{
		Entries:    slices.SortedFunc(maps.Values(s.saved[shard]), func(a, b allocator.Saved) int { return compareKeys(a.Key, b.Key) }),
		Rights:     slices.SortedFunc(maps.Values(s.rights[shard]), func(a, b allocator.Right) int { return cmp.Compare(a.ID, b.ID) }),
		Unrecorded: slices.Collect(maps.Values(s.unrecorded[shard])), History: s.history[shard], Adjustments: s.adjustments,
	}
}

// owner is one allocator process, from its start to its death. It owns every shard.
type owner struct {
	*Fleet
	fence  uint64
	nodes  map[string]*node
	shards [allocator.Shards]struct {
		*allocator.Shard
		ticking, saving bool
	}
	dead bool
}

func (f *Fleet) newOwner() *owner {
	f.store.fence++
	o := &owner{Fleet: f, fence: f.store.fence, nodes: map[string]*node{}}
	for i := range o.shards {
		o.shards[i].Shard = allocator.NewShard(allocator.ShardID(i), o.fence, f.store.load(i), f.nowUS, o.send)
	}
	return o
}

func (o *owner) send(name string, r *allocator.Reply) {
	n, reply := o.nodes[name], *r
	reply.Grants, reply.Levels = slices.Clone(r.Grants), slices.Clone(r.Levels)
	reply.Right.Withdrawals = slices.Clone(r.Right.Withdrawals)
	o.Watched += uint64(len(r.Watchlist.Rates) + len(r.Watchlist.Ceilings)) // a shard never changes a list that it has sent
	o.transmit(n, func() {
		if !n.dead {
			n.leases.Hear(&reply, o.timeOf(n))
			o.resume(n)
		}
	})
}

func (o *owner) serve(n *node, c *allocator.Call) {
	if o.dead {
		return
	}
	s := &o.shards[c.Shard]
	s.Serve(n.name, c, o.nowUS)
	if s.SaveIsLate() {
		o.save(c.Shard)
	}
	if !s.ticking {
		s.ticking = true
		o.after(secondUS, func() { o.tick(c.Shard) })
	}
}

func (o *owner) tick(id allocator.ShardID) {
	if o.dead {
		return
	}
	s := &o.shards[id]
	s.ticking = s.Tick(o.nowUS)
	if s.ticking {
		o.after(secondUS, func() { o.tick(id) })
	}
	if o.keepsRecords && id.Global() && o.nowUS >= o.store.downUntilUS {
		o.review(s.Shard)
	}
	o.save(id)
}

func (o *owner) save(id allocator.ShardID) {
	s := &o.shards[id]
	if s.saving {
		return
	}
	change, takesUS := s.Unsaved(), int64(saveUS)
	if s.saving = !change.IsEmpty(); !s.saving {
		return
	}
	if o.nowUS < o.store.downUntilUS {
		takesUS = retrySaveUS
	}
	o.after(takesUS, func() {
		luck := o.random.Float64()
		stored := luck >= o.store.doubt/2 && o.store.save(id, o.fence, change, o.nowUS) && luck >= o.store.doubt
		s.saving = false
		if o.dead {
			return
		}
		s.Saved(change, stored, o.nowUS)
		if s.SaveIsLate() {
			o.save(id)
		}
	})
}
