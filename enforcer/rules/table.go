package rules

import (
	"iter"
	"slices"

	"github.com/zeebo/xxh3"
)

// ID is a hash of names. It is the same in every process and every version,
// because checkpoints store it.
type ID struct{ Hi, Lo uint64 }

// idOf hashes a sequence of names.
func idOf(names ...string) ID {
	var id ID
	for _, name := range names {
		id = id.and(name)
	}
	return id
}

func (id ID) and(name string) ID { return id.with(ID(xxh3.HashString128(name))) }

// with extends the sequence. Both sides are hashes already, so a multiply that
// makes their order matter is all the mixing needed.
func (id ID) with(next ID) ID {
	return ID{id.Hi*0x9E3779B97F4A7C13 + next.Hi, id.Lo*0xC2B2AE3D27D4EB4B + next.Lo}
}

const tableParts = 256

// table is a copy-on-write hash table. A copy shares its parts with the
// original, and a write first clones the one part that it touches.
// The zero V means absent.
type table[V comparable] struct {
	parts [tableParts][]slot[V] // open addressing; each is empty or a power of two long
	used  [tableParts]int32
	owned [tableParts]bool
	size  int
}

type slot[V comparable] struct {
	id    ID
	value V
}

// markShared must be called on a copy of a table, so that its writes clone the parts that the original still uses.
func (t *table[V]) markShared() { t.owned = [tableParts]bool{} }

func (t *table[V]) get(id ID) (value V) {
	if part := t.parts[id.Hi>>56]; len(part) > 0 {
		return part[probe(part, id)].value
	}
	return value
}

// values yields every value, in no particular order.
func (t *table[V]) values() iter.Seq[V] {
	return func(yield func(V) bool) {
		var absent V
		for _, part := range &t.parts {
			for _, s := range part {
				if s.value != absent && !yield(s.value) {
					return
				}
			}
		}
	}
}

// probe returns where id is, or the empty slot where it would go.
func probe[V comparable](part []slot[V], id ID) uint64 {
	var absent V
	mask := uint64(len(part) - 1)
	i := id.Lo & mask
	for part[i].id != id && part[i].value != absent {
		i = (i + 1) & mask
	}
	return i
}

// set stores value, or removes id if value is zero.
func (t *table[V]) set(id ID, value V) {
	var absent V
	p := id.Hi >> 56
	part := t.writable(p)
	i := probe(part, id)
	if part[i].value != absent {
		t.used[p]--
		t.size--
	}
	if value != absent {
		part[i] = slot[V]{id, value}
		t.used[p]++
		t.size++
		return
	}
	// Whatever had probed past the removed slot is placed again.
	part[i] = slot[V]{}
	mask := uint64(len(part) - 1)
	for i = (i + 1) & mask; part[i].value != absent; i = (i + 1) & mask {
		s := part[i]
		part[i] = slot[V]{}
		part[probe(part, s.id)] = s
	}
}

// writable returns part p, unshared and with room for one more.
func (t *table[V]) writable(p uint64) []slot[V] {
	var absent V
	switch old := t.parts[p]; {
	case int(t.used[p]+1)*3 > len(old)*2:
		part := make([]slot[V], max(2*len(old), 4))
		for _, s := range old {
			if s.value != absent {
				part[probe(part, s.id)] = s
			}
		}
		t.parts[p] = part
	case !t.owned[p]:
		t.parts[p] = slices.Clone(old)
	}
	t.owned[p] = true
	return t.parts[p]
}
