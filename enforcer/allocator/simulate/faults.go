package simulate

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
)

const (
	// takeoverUS is how long allocators take to notice a death, and handoverUS to pass a shard on.
	takeoverUS = secondUS
	handoverUS = 200 * 1000
)

// Faults are what goes wrong in a run. Each count is spread over it at random.
type Faults struct {
	// Restarts kill the allocator. Another takes over 1 s later.
	Restarts int `json:"restarts"`
	// Handovers stop it in good order.
	Handovers int `json:"handovers"`
	// Splits start a second owner, while the first serves half the nodes for up to 10 s.
	Splits int `json:"splits"`
	// Partitions cut off a third of the nodes for up to 10 s.
	Partitions int `json:"partitions"`
	// Deaths replace a node. Crashes kill one, and start it again in its directory.
	Deaths  int `json:"deaths"`
	Crashes int `json:"crashes"`
	// Losses replace a node, and lose its last records.
	Losses int `json:"losses"`
	// Lasting is the longest that one of the subject's requests is in flight.
	Lasting time.Duration `json:"lasting_ns"`
	// Outages stop the control store for up to 10 s.
	Outages int `json:"outages"`
	// Skew is the most that a node's clock is off. Steps set one node's clock anew.
	Skew  time.Duration `json:"skew_ns"`
	Steps int           `json:"steps"`
	// Doubt is the part of saves whose outcome the allocator does not learn.
	Doubt float64 `json:"doubt"`
}

func (f *Fleet) schedule(faults Faults, span time.Duration) {
	skew := func(n *node) {
		n.watermarkUS = max(n.watermarkUS, f.timeOf(n))
		n.skewUS = int64((2*f.random.Float64() - 1) * float64(faults.Skew.Microseconds()))
		n.stepUS = allocator.Never // a real timer runs on, whatever the clock says
		f.step(n)
		f.resume(n)
	}
	for _, n := range f.nodes {
		skew(n)
	}
	f.store.doubt = faults.Doubt
	for _, fault := range []struct {
		count int
		do    func()
	}{
		{faults.Restarts, f.killAllocator},
		{faults.Handovers, f.handOver},
		{faults.Splits, f.split},
		{faults.Partitions, f.partition},
		{faults.Deaths, func() { f.killNode(f.random.IntN(len(f.nodes))) }},
		{faults.Crashes, func() { f.crashNode(f.random.IntN(len(f.nodes))) }},
		{faults.Losses, func() { f.loseNode(f.random.IntN(len(f.nodes))) }},
		{faults.Outages, func() { f.store.downUntilUS = max(f.store.downUntilUS, f.nowUS+f.random.Int64N(10*secondUS)) }},
		{faults.Steps, func() { skew(f.nodes[f.random.IntN(len(f.nodes))]) }},
	} {
		for range fault.count {
			f.after(f.random.Int64N(span.Microseconds()), fault.do)
		}
	}
}

// stop ends an owner, and breaks its connections.
func (f *Fleet) stop(o *owner) {
	o.dead = true
	for _, n := range f.nodes {
		for shard := range allocator.ShardID(allocator.Shards) {
			n.leases.LoseOwner(shard, o.fence, f.timeOf(n))
		}
	}
}

// replace starts the next owner after a while, unless something else has by then.
func (f *Fleet) replace(o *owner, delayUS int64) {
	f.after(delayUS, func() {
		if downForUS := f.store.downUntilUS - f.nowUS; downForUS > 0 {
			f.replace(o, downForUS)
		} else if f.owner == o {
			f.owner = f.newOwner()
			for _, n := range f.nodes {
				f.connect(n, f.owner)
			}
		}
	})
}

// killAllocator kills the allocator. Another takes over.
func (f *Fleet) killAllocator() {
	f.stop(f.owner)
	f.replace(f.owner, takeoverUS)
}

// handOver stops the allocator in good order. Another takes over.
func (f *Fleet) handOver() {
	if o := f.owner; !o.dead {
		for id := range allocator.ShardID(allocator.Shards) {
			f.store.save(id, o.fence, o.shards[id].Close(f.nowUS), f.nowUS)
		}
		f.stop(o)
		f.replace(o, handoverUS)
	}
}

// split starts a second owner. For a while, every other node knows only the first.
func (f *Fleet) split() {
	if f.nowUS < f.store.downUntilUS {
		return
	}
	first, second, lastsUS := f.owner, f.newOwner(), f.random.Int64N(10*secondUS)
	f.owner = second
	for i := 0; i < len(f.nodes); i += 2 {
		f.connect(f.nodes[i], second)
	}
	f.after(lastsUS, func() {
		f.stop(first)
		for _, n := range f.nodes {
			if n.owner == first && !f.owner.dead {
				f.connect(n, f.owner)
			}
		}
	})
}

func (f *Fleet) partition() {
	untilUS := f.nowUS + f.random.Int64N(10*secondUS)
	for _, i := range f.random.Perm(len(f.nodes))[:(len(f.nodes)+2)/3] {
		f.nodes[i].cutUntilUS = max(f.nodes[i].cutUntilUS, untilUS)
	}
}

// killNode replaces a node with one in a new directory. Its spool is delivered, and its right released.
func (f *Fleet) killNode(i int) {
	n := f.endNode(i)
	f.endStream(n)
	for _, s := range slices.Backward(f.streams) { // the right may still be in the name of an earlier node of the directory
		if s == n.stream || s.Heir != "" && slices.Contains(f.released, s.Heir) {
			f.released = append(f.released, s.ID)
		}
	}
	f.startAfresh(i, n)
}

// loseNode is killNode with the spool lost. Nothing can bound the debts that a node has
// neither reported nor recorded, so a node that has any keeps its spool.
func (f *Fleet) loseNode(i int) {
	if n := f.nodes[i]; n.journal != nil && len(n.journal.debts) > 0 {
		f.killNode(i)
		return
	}
	n := f.endNode(i)
	f.loseStream(n)
	f.startAfresh(i, n)
}

func (f *Fleet) startAfresh(i int, like *node) {
	next := &node{}
	if like.journal != nil {
		next.journal = newJournal()
	}
	f.startNode(i, next)
}

// crashNode replaces a node with one in the same directory.
func (f *Fleet) crashNode(i int) {
	n := f.endNode(i)
	f.endStream(n)
	f.startNode(i, n)
}

func (f *Fleet) endNode(i int) *node {
	n := f.nodes[i]
	n.dead = true
	f.pending -= len(n.waiting)
	if o := n.owner; o != nil && f.nowUS >= n.cutUntilUS { // its kernel closes the connection
		f.after(f.network.RoundTrip.Microseconds()*10, func() {
			for id := range o.shards {
				o.shards[id].Forget(n.name)
			}
		})
	}
	return n
}
