package reconcile

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// streamCount is what one stream counted and recorded for one key in one quarter hour.
type streamCount struct {
	stream   *stream
	reported bool // the stream has a count of this key
	refused  bool
	counted  uint64
	// recorded is of the time that reports cover, and epochs splits it by snapshot, in order.
	recorded uint64
	epochs   []epoch
	// What was decided just within, and just outside, an edge of that time.
	justInside, justOutside uint64

	// inconclusive says that a difference may have another cause than drift, such as requests in flight. findDrift sets it.
	inconclusive bool
}

// epoch is what was admitted under one snapshot, during which a limit either applies to a key or does not.
type epoch struct{ snapshot, recorded uint64 }

func (k *counter) countOf(st *stream) *streamCount {
	for i := range k.counts {
		if k.counts[i].stream == st {
			return &k.counts[i]
		}
	}
	k.counts = slices.Grow(k.counts, 1)[:len(k.counts)+1]
	c := &k.counts[len(k.counts)-1]
	*c = streamCount{stream: st, epochs: c.epochs[:0]}
	return c
}

func (c *streamCount) record(n, snapshot uint64, covered, nearEdge bool) {
	if !covered {
		if nearEdge {
			c.justOutside += n
		}
		return
	}
	if nearEdge {
		c.justInside += n
	}
	c.recorded += n
	i, found := slices.BinarySearchFunc(c.epochs, snapshot, func(e epoch, s uint64) int { return cmp.Compare(e.snapshot, s) })
	if !found {
		c.epochs = slices.Insert(c.epochs, i, epoch{snapshot: snapshot})
	}
	c.epochs[i].recorded += n
}

// findDrift decides which of the quarter hour's differences are drift. It appends
// the snapshots under which the limit is known to have applied, in order.
func (k *counter) findDrift(quarterUS int64, inForce []uint64) []uint64 {
	anonymous := strings.HasPrefix(k.selector.Tenant, schemas.AnonymousPrefix)
	mayHaveOverflowed := func(c *streamCount) bool {
		return anonymous && c.stream.overflowed[quarterUS] && c.counted < c.recorded
	}
	overflowed := false
	for i := range k.counts {
		c := &k.counts[i]
		if !c.reported {
			continue
		}
		serving := c.stream.mayBeServing(quarterUS)
		switch {
		case mayHaveOverflowed(c):
			c.inconclusive, overflowed = true, true
			continue
		case c.counted >= c.recorded:
			c.inconclusive = serving || c.counted-c.recorded <= c.justOutside
		case c.appliedInPart(serving):
			c.inconclusive = true
			continue
		default:
			c.inconclusive = c.recorded-c.counted <= c.justInside
		}
		for _, e := range c.epochs {
			inForce = append(inForce, e.snapshot)
		}
	}
	slices.Sort(inForce)
	inForce = slices.Compact(inForce)

	// A stream that has records and no count should have had one only if it ran
	// the very rules under which another stream did count.
	for i := range k.counts {
		if c := &k.counts[i]; !c.reported {
			overflowed = overflowed || mayHaveOverflowed(c)
			c.inconclusive = mayHaveOverflowed(c) || c.recorded <= c.justInside ||
				slices.ContainsFunc(c.epochs, func(e epoch) bool { return !holds(inForce, e.snapshot) })
		}
	}
	if overflowed {
		return nil
	}
	return inForce
}

func holds(sorted []uint64, n uint64) bool {
	_, found := slices.BinarySearch(sorted, n)
	return found
}

// appliedInPart reports whether a count below the records is what a limit
// would leave that was switched on, off, or both, as the snapshot changed.
func (c *streamCount) appliedInPart(serving bool) bool {
	switch {
	case c.counted == 0 && c.refused:
		return true // it only refused, under a snapshot that admitted nothing
	case c.counted == 0 || len(c.epochs) < 2:
		return false
	case serving || c.justInside+c.justOutside > 0:
		return true // the sums are not exact enough to tell
	}
	return c.hasRun(c.counted) || c.hasRun(c.recorded-c.counted)
}

// hasRun reports whether some consecutive epochs recorded exactly n.
func (c *streamCount) hasRun(n uint64) bool {
	var sum uint64
	first := 0
	for _, e := range c.epochs {
		for sum += e.recorded; sum > n; first++ {
			sum -= c.epochs[first].recorded
		}
		if sum == n {
			return true
		}
	}
	return false
}
