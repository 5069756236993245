package reconcile

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// cell is what one stream counted and recorded for one key in one quarter hour.
type cell struct {
	stream   *stream
	reported bool // the stream has a count of this key
	refused  bool
	counted  uint64
	// recorded is of the time that reports cover, and epochs splits it by snapshot, in order.
	recorded uint64
	epochs   []epoch
	// What was decided just within, and just outside, an edge of that time.
	justInside, justOutside uint64

	// excused says that the difference, if any, has an innocent reading. settle sets it.
	excused bool
}

// epoch is what was admitted under one snapshot, during which a limit either applies to a key or does not.
type epoch struct{ snapshot, recorded uint64 }

func (k *key) cell(st *stream) *cell {
	for i := range k.cells {
		if k.cells[i].stream == st {
			return &k.cells[i]
		}
	}
	k.cells = slices.Grow(k.cells, 1)[:len(k.cells)+1]
	c := &k.cells[len(k.cells)-1]
	*c = cell{stream: st, epochs: c.epochs[:0]}
	return c
}

func (c *cell) record(n, snapshot uint64, covered, nearEdge bool) {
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

// settle decides which of the quarter hour's differences are drift. It appends
// the snapshots under which the limit is known to have applied, in order.
func (k *key) settle(quarterUS int64, inForce []uint64) []uint64 {
	anonymous := strings.HasPrefix(k.selector.Tenant, rules.AnonymousPrefix)
	crowdedOut := func(c *cell) bool { return anonymous && c.stream.overflowed[quarterUS] && c.counted < c.recorded }
	doubted := false
	for i := range k.cells {
		c := &k.cells[i]
		if !c.reported {
			continue
		}
		serving := c.stream.mayBeServing(quarterUS)
		switch {
		case crowdedOut(c):
			c.excused, doubted = true, true
			continue
		case c.counted >= c.recorded:
			c.excused = serving || c.counted-c.recorded <= c.justOutside
		case c.appliedInPart(serving):
			c.excused = true
			continue
		default:
			c.excused = c.recorded-c.counted <= c.justInside
		}
		for _, e := range c.epochs {
			inForce = append(inForce, e.snapshot)
		}
	}
	slices.Sort(inForce)
	inForce = slices.Compact(inForce)

	// A stream that has records and no count should have had one only if it ran
	// the very rules under which another stream did count.
	for i := range k.cells {
		if c := &k.cells[i]; !c.reported {
			doubted = doubted || crowdedOut(c)
			c.excused = crowdedOut(c) || c.recorded <= c.justInside ||
				slices.ContainsFunc(c.epochs, func(e epoch) bool { return !holds(inForce, e.snapshot) })
		}
	}
	if doubted {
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
func (c *cell) appliedInPart(serving bool) bool {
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
func (c *cell) hasRun(n uint64) bool {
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
