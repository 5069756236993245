package schemas

import (
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
)

// Hash digests every version 1 field of the record. The records table has the
// same function as its `hash` column, so the warehouse recomputes it from what
// it stores and never has to trust a copy.
//
// It is XXH3-64, which exposes accidents and clumsy edits. It is not a
// signature: whoever can write to both the warehouse and the control store can
// forge books that tie out.
func (r *Record) Hash() uint64 {
	var stack [384]byte
	b := binary.LittleEndian.AppendUint64(stack[:0], uint64(r.TimeUS))
	for _, n := range r.quantities() {
		b = binary.LittleEndian.AppendUint64(b, *n)
	}
	b = binary.LittleEndian.AppendUint64(b, r.Status|bit(r.Degraded)<<16|bit(r.Unbilled)<<17|uint64(len(r.Shadow))<<24)
	b = appendTerminated(b, string(r.Verdict))
	for _, s := range r.texts() {
		b = appendTerminated(b, *s)
	}
	for _, id := range r.Shadow {
		b = appendTerminated(b, id)
	}
	var names [8]string
	for _, name := range r.MeterNames(names[:0]) {
		b = binary.LittleEndian.AppendUint64(appendTerminated(b, name), r.Meters[name])
	}
	return xxh3.Hash(b)
}

// MeterNames appends the names of the record's meters to dst, in byte order.
func (r *Record) MeterNames(dst []string) []string {
	if len(r.Meters) == 0 {
		return dst
	}
	start := len(dst)
	for name := range r.Meters {
		dst = append(dst, name)
	}
	slices.Sort(dst[start:])
	return dst
}

// appendTerminated ends s with 0xFF, which UTF-8 never contains, so that text
// cannot move from one field to the next unnoticed.
func appendTerminated(b []byte, s string) []byte { return append(append(b, s...), 0xFF) }

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// Totals sums a set of records, in any order. Every sum wraps at 2^64.
type Totals struct {
	Count uint64 `json:"count"`
	Units uint64 `json:"units,string"`
	Bytes uint64 `json:"bytes,string"`
	Hash  uint64 `json:"hash,string"`
}

// Totals returns the totals of this record alone.
func (r *Record) Totals() Totals {
	return Totals{Count: 1, Units: r.Units, Bytes: r.Bytes, Hash: r.Hash()}
}

// Plus returns the totals of both sets.
func (t Totals) Plus(u Totals) Totals {
	return Totals{t.Count + u.Count, t.Units + u.Units, t.Bytes + u.Bytes, t.Hash + u.Hash}
}
