package enforcer

import (
	"math"
	"math/bits"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// graceUS is how long after its end a calendar period still takes requests.
// Concurrent requests reach a counter slightly out of order, and each must be
// charged to the period that its record will be in.
const graceUS = int64(time.Minute / time.Microsecond)

// centuryUS bounds every wait, so that it fits a Duration.
const centuryUS = int64(100 * 365 * 24 * time.Hour / time.Microsecond)

// mostSpent is where a ceiling's use and a bucket's debt stop: beyond any limit, and far from overflow.
const mostSpent = 2 * schemas.MaxQuantity

// counter is a token bucket, a calendar ceiling or a set of slots. It holds no pointer, so the
// garbage collector skips the tables, and it holds its own limit, so that it can
// be evicted or saved without a snapshot.
//
// A bucket's level is whole tokens plus a fraction in token-microseconds, so a
// rate such as 3 per second refills without rounding and never drifts.
//
// It fills one cache line, which is all that most decisions read. The rest is in its annex.
type counter struct {
	whole  uint64 // tokens in a bucket; units used under a ceiling
	part   uint64 // a bucket's fraction, below spanUS; the end of a ceiling's period
	atUS   int64  // the latest time seen; only Rewind takes it back
	size   uint64 // burst, ceiling or slots; 0 marks a free place
	rate   uint64 // 0 for a ceiling
	spanUS int64  // a bucket's period; the start of a ceiling's
	// pending is admitted units not yet in the current tally. It spares most
	// decisions a cache miss, and grows only while stamp matches.
	stamp   uint64
	pending uint32
	life    uint32 // how often the place has been vacated, so that a docket can tell
}

// annex is what is seldom read of a counter.
type annex struct {
	id      rules.ID
	before  uint64   // units used in a ceiling's previous period
	savedUS int64    // atUS in the checkpoint that the counter came from
	tallies [2]int32 // 1 + its place in the shard's tallies, by the parity of the quarter hour
	current int32    // the one that pending belongs to

	// holders is the requests in flight that will come back to the counter, which
	// is not evicted meanwhile. For slots it is the count itself.
	holders uint32
	// debt is what a meter took from an empty bucket. Refills pay it first.
	// A ceiling has no debt, and keeps here the end of its previous period, or 0 if that is unknown.
	debt uint64

	anonymous bool
	slots     bool
	slot      int32 // its place in the shard
}

// draft is a counter that is not in a page yet, and so has none of its methods.
type draft struct {
	counter counterFields
	annex   annex
}

type counterFields counter

func newCounter(want rules.Counter, zone *time.Location, nowUS int64) draft {
	q := want.Quota
	d := draft{
		counterFields{atUS: nowUS, size: q.Size, rate: q.Rate},
		annex{id: want.ID, savedUS: math.MinInt64, anonymous: want.Anonymous},
	}
	switch {
	case q.Rate != 0:
		d.counter.whole, d.counter.spanUS = q.Size, q.PerUS
	case q.Counts == rules.Slots:
		d.annex.slots = true
	default:
		fromUS, toUS := period(q, zone, nowUS)
		d.counter.spanUS, d.counter.part = fromUS, uint64(toUS)
	}
	return d
}

func period(q *rules.Quota, zone *time.Location, nowUS int64) (fromUS, toUS int64) {
	from, to := q.Per.Bounds(time.UnixMicro(nowUS), q.Zone(zone))
	return from.UnixMicro(), to.UnixMicro()
}

func (c *counter) isBucket() bool { return c.rate != 0 }

// toUS is the end of a ceiling's period.
func (c *counter) toUS() int64 { return int64(c.part) }

// advance brings the counter up to now, under the limit q.
func (c *counter) advance(q *rules.Quota, zone *time.Location, nowUS int64) {
	if c.isBucket() {
		if c.rate != q.Rate || c.spanUS != q.PerUS || c.size != q.Size {
			c.reshape(q, nowUS)
		}
		c.refill(nowUS)
		return
	}
	if c.rewound(nowUS) && !c.annex().slots {
		c.returnTo(period(q, zone, c.atUS))
	}
	c.size, c.atUS = q.Size, max(c.atUS, nowUS)
	if nowUS < c.toUS() || c.annex().slots {
		return
	}
	fromUS, toUS := period(q, zone, nowUS)
	if fromUS+(toUS-fromUS)/2 < c.toUS() {
		c.part = uint64(toUS) // the tenant moved west: this is still the same day or month
		return
	}
	c.annex().debt = c.part
	c.whole, c.annex().before, c.spanUS, c.part = 0, c.whole, max(fromUS, c.toUS()), uint64(toUS)
}

// reshape moves a bucket to a changed limit, which neither fills nor empties it.
// When the change came is not known, so the old limit holds until it would have
// filled the bucket.
func (c *counter) reshape(q *rules.Quota, nowUS int64) {
	c.refill(min(nowUS, c.fullAtUS()))
	hi, lo := bits.Mul64(c.part, uint64(q.PerUS))
	c.part, _ = bits.Div64(hi, lo, uint64(c.spanUS))
	c.rate, c.spanUS, c.size = q.Rate, q.PerUS, q.Size
	if c.whole >= c.size {
		c.whole, c.part = c.size, 0
	}
}

func (c *counter) refill(nowUS int64) {
	if nowUS <= c.atUS {
		return
	}
	hi, lo := bits.Mul64(uint64(nowUS-c.atUS), c.rate)
	lo, carry := bits.Add64(lo, c.part, 0)
	hi += carry
	c.atUS = nowUS
	debt := c.owed()
	if roomHi, roomLo := bits.Mul64(c.size-c.whole+debt, uint64(c.spanUS)); hi > roomHi || (hi == roomHi && lo >= roomLo) {
		c.repay(debt)
		c.whole, c.part = c.size, 0
		return
	}
	tokens, part := bits.Div64(hi, lo, uint64(c.spanUS)) // below the room, so it fits
	paid := min(tokens, debt)
	c.repay(paid)
	c.whole, c.part = c.whole+tokens-paid, part
}

// owed returns a bucket's debt. Like repay, it keeps to the first cache line if it can.
func (c *counter) owed() uint64 {
	if c.whole > 0 {
		return 0
	}
	return c.annex().debt
}

func (c *counter) repay(tokens uint64) {
	if tokens > 0 {
		c.annex().debt -= tokens
	}
}

// refillUS is how long a bucket that holds the fraction part takes to gain
// tokens, at least 1. Only a debt can take it past ten years.
func refillUS(tokens, part, rate uint64, perUS int64) int64 {
	hi, lo := bits.Mul64(tokens-1, uint64(perUS))
	lo, carry := bits.Add64(lo, uint64(perUS)-part+rate-1, 0)
	if hi+carry >= rate {
		return centuryUS
	}
	us, _ := bits.Div64(hi+carry, lo, rate)
	return int64(min(us, uint64(centuryUS)))
}

func (c *counter) fullAtUS() int64 {
	if c.whole == c.size {
		return c.atUS
	}
	return c.atUS + refillUS(c.size-c.whole+c.owed(), c.part, c.rate, c.spanUS)
}

// late reports whether now is in the last moments of a ceiling's previous
// period. A clock that is further back spends the current period.
func (c *counter) late(nowUS int64) bool { return nowUS < c.spanUS && nowUS >= c.spanUS-graceUS }

func (c *counter) resetUS(units uint64, nowUS int64) int64 {
	if c.late(nowUS) && c.whole+units <= c.size {
		return c.spanUS
	}
	return c.toUS()
}

func (c *counter) available(nowUS int64) uint64 {
	switch {
	case c.isBucket():
		return c.whole
	case c.annex().slots:
		return c.size - min(uint64(c.annex().holders), c.size)
	case c.late(nowUS):
		return c.size - min(c.annex().before, c.size)
	default:
		return c.size - min(c.whole, c.size)
	}
}

func (c *counter) take(units uint64, nowUS int64) {
	switch {
	case c.isBucket():
		c.whole -= min(units, c.whole)
	case c.late(nowUS):
		c.annex().before = min(c.annex().before+units, mostSpent)
	default:
		c.whole = min(c.whole+units, mostSpent)
	}
}

// charge spends a meter's quantity, whether or not there is room, for a request
// decided at decidedUS. A ceiling counts it in the period of that decision.
func (c *counter) charge(n uint64, decidedUS, nowUS int64) {
	switch {
	case c.isBucket():
		c.refill(nowUS)
		paid := min(n, c.whole)
		c.whole, c.annex().debt = c.whole-paid, min(c.annex().debt+n-paid, mostSpent)
	case decidedUS < c.spanUS && nowUS >= c.spanUS-graceUS:
		c.annex().before = min(c.annex().before+n, mostSpent)
	default:
		c.whole = min(c.whole+n, mostSpent)
	}
	c.atUS = max(c.atUS, nowUS)
}

// full reports whether a new counter would be no more generous than this one,
// were no request in flight.
func (c *counter) full(nowUS int64) bool {
	if c.isBucket() {
		return c.whole == c.size || nowUS >= c.fullAtUS()
	}
	return c.annex().slots || nowUS >= c.toUS()+graceUS || (c.whole == 0 && (c.annex().before == 0 || nowUS >= c.spanUS+graceUS))
}
