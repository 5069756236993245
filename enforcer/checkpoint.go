package enforcer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/bits"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// A checkpoint is little-endian:
//
//	"tollbook counters\n" | version (4) | counters (73 each) | CRC-32C of all before (4)
//
// A counter is id.Hi, id.Lo, whole, part, atUS, size, rate, spanUS and toUS
// (8 each), then its flags (1). A bucket in debt has that as a negative whole.
// A ceiling's part is the use of its previous period.
const (
	checkpointMagic   = "tollbook counters\n"
	checkpointVersion = 1
	savedBytes        = 9*8 + 1

	flagAnonymous = 1
	flagOverflow  = 2
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Save writes a checkpoint of every counter that is not full at the time now.
// Decisions go on meanwhile, and none waits for w.
func (e *Enforcer) Save(w io.Writer, now time.Time) error {
	buf := binary.LittleEndian.AppendUint32([]byte(checkpointMagic), checkpointVersion)
	var sum uint32
	for i := range e.shards {
		last := uint64(i) == e.overflow()
		buf = e.shards[i].appendSpent(buf, now.UnixMicro(), last)
		if sum = crc32.Update(sum, castagnoli, buf); last {
			buf = binary.LittleEndian.AppendUint32(buf, sum)
		}
		if _, err := w.Write(buf); err != nil {
			return fmt.Errorf("writing the counter checkpoint: %w", err)
		}
		buf = buf[:0]
	}
	return nil
}

func (s *shard) appendSpent(buf []byte, nowUS int64, overflow bool) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	for place := int32(1); place <= s.places; place++ {
		c := s.at(place)
		if c.size == 0 || c.full(nowUS) {
			continue
		}
		whole, part, toUS := c.whole, c.before, c.toUS()
		if c.isBucket() {
			// A restart charges what a request in flight comes to, so its reservation is put back.
			if whole, part, toUS = whole-c.debt+uint64(c.Reserved), c.part, 0; int64(whole) >= int64(c.size) {
				whole, part = c.size, 0
			}
		}
		for _, n := range [...]uint64{c.id.Hi, c.id.Lo, whole, part, uint64(c.atUS), c.size, c.rate, uint64(c.spanUS), uint64(toUS)} {
			buf = binary.LittleEndian.AppendUint64(buf, n)
		}
		var flags byte
		if overflow {
			flags = flagOverflow
		} else if c.anonymous {
			flags = flagAnonymous
		}
		buf = append(buf, flags)
	}
	return buf
}

// Load takes the counters of a checkpoint, before the first decision. On an
// error it takes none. It keeps them all even if MaxKeys is now lower, because
// dropping one would refill it.
func (e *Enforcer) Load(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return fmt.Errorf("reading the counter checkpoint: %w", err)
	}
	body, err := checkpointBody(data)
	if err != nil {
		return err
	}
	for saved := range slices.Chunk(body, savedBytes) {
		state, detail := decodeCounter(saved)
		e.savedUS = max(e.savedUS, state.atUS)
		s := &e.shards[e.shardOf(detail.id)]
		if saved[savedBytes-1] == flagOverflow {
			s = &e.shards[e.overflow()]
		}
		s.mu.Lock()
		if _, found := s.find(detail.id); !found {
			s.insert(state, detail)
		}
		s.mu.Unlock()
	}
	return nil
}

var errDamaged = errors.New("the counter checkpoint is damaged; restore it from a backup, or remove it to start with full limits")

func checkpointBody(data []byte) ([]byte, error) {
	rest, ok := bytes.CutPrefix(data, []byte(checkpointMagic))
	if !ok || len(rest) < 8 {
		return nil, errDamaged
	}
	if version := binary.LittleEndian.Uint32(rest); version > checkpointVersion {
		return nil, fmt.Errorf("the counter checkpoint has version %d, newer than this binary's %d; upgrade tollbook", version, checkpointVersion)
	}
	body, end := rest[4:len(rest)-4], len(data)-4
	if len(body)%savedBytes != 0 || crc32.Checksum(data[:end], castagnoli) != binary.LittleEndian.Uint32(data[end:]) {
		return nil, errDamaged
	}
	for saved := range slices.Chunk(body, savedBytes) {
		if state, detail := decodeCounter(saved); !(counter{&counterHead{level: state}, &detail}).valid() {
			return nil, errDamaged
		}
	}
	return body, nil
}

func decodeCounter(saved []byte) (level, counterDetail) {
	n := func(i int) uint64 { return binary.LittleEndian.Uint64(saved[8*i:]) }
	whole := int64(n(2))
	c := level{whole: uint64(max(whole, 0)), part: n(3), atUS: int64(n(4)), size: n(5), rate: n(6), spanUS: int64(n(7))}
	detail := counterDetail{
		id: rules.ID{Hi: n(0), Lo: n(1)}, debt: uint64(-min(whole, 0)), savedUS: c.atUS, anonymous: saved[savedBytes-1] == flagAnonymous,
	}
	if c.rate == 0 {
		detail.before, c.part = n(3), n(8)
	}
	return c, detail
}

// valid reports whether a decoded counter's arithmetic is safe from overflow and division by 0.
func (c counter) valid() bool {
	if !c.isBucket() {
		return c.size > 0 && c.debt == 0
	}
	hi, _ := bits.Mul64(c.size, uint64(c.spanUS))
	return c.size > 0 && c.whole <= c.size && c.spanUS > 0 && c.part < uint64(c.spanUS) && hi <= c.rate/4 && c.rate <= schemas.MaxQuantity
}

// Restore charges a request that was admitted before a restart to the counters
// that do not hold it yet: those that were saved before its decision (for a
// meter, its end), or not at all. Call it after [Enforcer.Load] and before deciding, once for each record
// that ended since a little before the checkpoint, in the order written. Older ones
// do no harm. It ignores refusals, and adds nothing to a report. It charges the limits that
// are in force, so first set the snapshot that decided the record. An amendment is charged
// to the limits on meters and money alone, since its request's record is charged to the others.
func (e *Enforcer) Restore(r *schemas.Record) {
	amends := r.Kind == schemas.KindAmendment
	if r.Verdict != schemas.Allow && !amends {
		return
	}
	decidedUS, snapshot := r.TimeUS-int64(r.DurationUS), e.Snapshot()
	p := rules.NamedPrincipal(r.Tenant, r.Application, r.Credential)
	d := Decision{Units: r.Units, standing: snapshot.Standing(p, decidedUS)}
	if d.standing.Terms == nil {
		return
	}
	d.counters = snapshot.AppendCounters(nil, p, &d.standing, rules.RecordedEndpoint(r))
	failed := r.Status >= failedStatus
	if amends && !failed {
		d.counters = reservingOnly(d.counters)
	}
	// Nothing is evicted, since a counter's savedUS says which records it already includes.
	defer e.unlock(e.acquire(&d, decidedUS, false))
	for _, cl := range d.claims {
		c, q := cl.counter, cl.quota
		chargedUS, cost := decidedUS, d.need(q)
		if q.Counts >= rules.Metered {
			chargedUS, cost = r.TimeUS, meterQuantity(r, q.Meter)
		}
		if !c.isBucket() && q.Counts != rules.Slots {
			if e.restored == nil {
				e.restored = map[counter]uint64{}
			}
			e.restored[c] = max(e.restored[c], cost)
		}
		if q.Counts == rules.Slots || slices.Contains(r.Shadow, q.Name) {
			continue
		}
		if failed && !c.isBucket() {
			if q.Counts < rules.Slots && r.TimeUS > c.savedUS && (amends || decidedUS <= c.savedUS) {
				c.giveBack(cost, decidedUS, r.TimeUS)
			}
			continue
		}
		if chargedUS <= c.savedUS || amends && q.Counts < rules.Metered {
			continue
		}
		switch c.advance(q, d.standing.Calendar, decidedUS); {
		case q.Counts >= rules.Metered:
			if c.isBucket() || r.TimeUS >= c.spanUS-graceUS {
				c.charge(cost, decidedUS, r.TimeUS)
			}
		case c.isBucket() || decidedUS >= c.spanUS-graceUS:
			c.take(cost, decidedUS)
		}
	}
}

// RestoreLost charges for records that were written before a time and cannot be read, unless the checkpoint
// already includes them. Their callers are unknown, so each ceiling that [Enforcer.Restore] has charged is
// charged for all of them, at the cost of its most expensive request.
func (e *Enforcer) RestoreLost(records uint64, beforeUS int64) {
	if beforeUS <= e.savedUS {
		return
	}
	for c, cost := range e.restored {
		if hi, lost := bits.Mul64(records, cost); hi > 0 || lost > maxSpent {
			c.whole = maxSpent
		} else {
			c.whole = min(c.whole+lost, maxSpent)
		}
	}
}

// Restored ends a restart at the time now, and rewinds the counters that a wrong clock left in the future.
func (e *Enforcer) Restored(now time.Time) {
	e.restored = nil
	for i := range e.shards {
		e.shards[i].noteBalances()
	}
	e.Rewind(now)
}
