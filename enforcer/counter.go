package enforcer

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// graceUS is how long after its end a calendar period still takes requests.
// Concurrent requests reach a counter slightly out of order, and each must be
// charged to the period that its record will be in.
const graceUS = int64(time.Minute / time.Microsecond)

// lateInFirstDayUS after its start is still within the shortest period, and within a month whose tenant has moved west.
const lateInFirstDayUS = int64(22 * time.Hour / time.Microsecond)

// centuryUS bounds every wait, so that it fits a Duration.
const centuryUS = int64(100 * 365 * 24 * time.Hour / time.Microsecond)

// maxSpent caps a ceiling's use and a bucket's debt. It is beyond any limit, and far from overflow.
const maxSpent = 1 << 60

// counter is a token bucket, a calendar ceiling or a set of slots. It holds its own limit, so that
// it can be evicted or saved without a snapshot.
//
// A bucket's level is whole tokens plus a fraction in token-microseconds, so a
// rate such as 3 per second refills without rounding and never drifts.
//
// A counter points to its two halves, which its shard keeps in separate arrays. Most decisions read only the
// head, and among thousands of keys their speed depends on how closely the heads are packed.
type counter struct {
	*counterHead
	*counterDetail
}

// counterHead fills one line of the processor's cache.
type counterHead struct {
	level
	// pending is admitted units that have yet to be added to the current quarterCount, which
	// spares most decisions a read of it. stamp identifies that count's limit and quarter hour.
	stamp   uint64
	pending uint32
	// evictions counts the earlier counters in this place, which tells the cache when an entry is stale.
	evictions atomic.Uint32
}

type level struct {
	whole  uint64 // tokens in a bucket; units used under a ceiling
	part   uint64 // a bucket's fraction, below spanUS; the end of a ceiling's period
	atUS   int64  // the latest time seen; only Rewind takes it back
	size   uint64 // burst, ceiling or slots; 0 marks a free place in the shard
	rate   uint64 // 0 for a ceiling
	spanUS int64  // a bucket's period; the start of a ceiling's
}

type counterDetail struct {
	id      rules.ID
	before  uint64   // units used in a ceiling's previous period
	savedUS int64    // atUS in the checkpoint that the counter came from
	counts  [2]int32 // 1 + an index in the shard's counts, for even and for odd quarter hours
	current int32    // the one of those that pending belongs to

	// holders is the number of requests in flight that will come back to the counter, which
	// is not evicted meanwhile. For slots it is the number in use.
	holders uint32
	// Reserved is what they may yet use. A bucket's level is already lower by that much, and a ceiling's use is no higher.
	allocator.Refunds
	// debt is what a meter took from an empty bucket. Refills pay it first.
	// A ceiling has no debt, and keeps here the end of its previous period, or 0 if that is unknown.
	debt uint64

	anonymous bool
	isSlots   bool
	place     int32 // in the shard, from 1
}

func newCounter(want rules.Counter, calendar rules.Calendar, nowUS int64) (c level, detail counterDetail) {
	q := want.Quota
	c = level{atUS: nowUS, size: q.Size, rate: q.Rate}
	detail = counterDetail{id: want.ID, savedUS: math.MinInt64, anonymous: want.Anonymous}
	switch {
	case q.Rate != 0:
		c.whole, c.spanUS = q.Size, q.PerUS
	case q.Counts == rules.Slots:
		detail.isSlots = true
	default:
		fromUS, toUS := periodBounds(q, calendar, nowUS)
		c.spanUS, c.part = fromUS, uint64(toUS)
	}
	return c, detail
}

func periodBounds(q *rules.Quota, calendar rules.Calendar, nowUS int64) (fromUS, toUS int64) {
	from, to := q.Calendar(calendar).Bounds(q.Per, time.UnixMicro(nowUS))
	return from.UnixMicro(), to.UnixMicro()
}

func (c counter) isBucket() bool { return c.rate != 0 }

// isBucketOf reports whether the counter is a bucket with q's rate and burst.
func (c counter) isBucketOf(q *rules.Quota) bool {
	return c.isBucket() && c.rate == q.Rate && c.spanUS == q.PerUS && c.size == q.Size
}

// toUS is the end of a ceiling's period.
func (c counter) toUS() int64 { return int64(c.part) }

// advance brings the counter up to now, under the limit q.
func (c counter) advance(q *rules.Quota, calendar rules.Calendar, nowUS int64) {
	if c.isBucket() {
		if !c.isBucketOf(q) {
			c.reshape(q, nowUS)
		}
		c.refill(nowUS)
		return
	}
	if c.rewound(nowUS) && !c.isSlots {
		c.returnTo(periodBounds(q, calendar, c.atUS))
	}
	c.size, c.atUS = q.Size, max(c.atUS, nowUS)
	if q.Per == rules.Month && calendar.MovesAfter(c.spanUS) {
		// A change of billing day moves the end of the period, and keeps its count.
		_, toUS := periodBounds(q, calendar, c.spanUS+lateInFirstDayUS)
		c.part = uint64(toUS)
	}
	if nowUS < c.toUS() || c.isSlots {
		return
	}
	fromUS, toUS := periodBounds(q, calendar, nowUS)
	if fromUS+(toUS-fromUS)/2 < c.toUS() {
		c.part = uint64(toUS) // the tenant moved west: this is still the same day or month
		return
	}
	c.debt = c.part
	c.whole, c.before, c.spanUS, c.part = 0, c.whole, max(fromUS, c.toUS()), uint64(toUS)
}

// reshape moves a bucket to a changed limit, which neither fills nor empties it. The time of the change is not
// known, so the bucket refills under the old limit until now or until it would have been full.
func (c counter) reshape(q *rules.Quota, nowUS int64) {
	c.refill(min(nowUS, c.fullAtUS()))
	hi, lo := bits.Mul64(c.part, uint64(q.PerUS))
	c.part, _ = bits.Div64(hi, lo, uint64(c.spanUS))
	c.rate, c.spanUS, c.size = q.Rate, q.PerUS, q.Size
	if c.whole >= c.size {
		c.whole, c.part = c.size, 0
	}
}

func (c counter) refill(nowUS int64) {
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
	tokens, part := bits.Div64(hi, lo, uint64(c.spanUS)) // fewer tokens than the bucket has room for, so the quotient fits
	paid := min(tokens, debt)
	c.repay(paid)
	c.whole, c.part = c.whole+tokens-paid, part
}

// owed returns a bucket's debt. Only an empty bucket can have one, which saves reading the field.
func (c counter) owed() uint64 {
	if c.whole > 0 {
		return 0
	}
	return c.debt
}

func (c counter) repay(tokens uint64) {
	if tokens > 0 {
		c.debt -= tokens
	}
}

// refillUS is how long a bucket that holds the fraction part takes to gain the given number of tokens, which
// is at least 1. Only a debt can make that more than ten years.
func refillUS(tokens, part, rate uint64, perUS int64) int64 {
	hi, lo := bits.Mul64(tokens-1, uint64(perUS))
	lo, carry := bits.Add64(lo, uint64(perUS)-part+rate-1, 0)
	if hi+carry >= rate {
		return centuryUS
	}
	us, _ := bits.Div64(hi+carry, lo, rate)
	return int64(min(us, uint64(centuryUS)))
}

func (c counter) fullAtUS() int64 {
	if c.whole == c.size {
		return c.atUS
	}
	return c.atUS + refillUS(c.size-c.whole+c.owed(), c.part, c.rate, c.spanUS)
}

// inGrace reports whether now is in the last graceUS of a ceiling's previous period, so that the request is
// charged to that period. A time further back is charged to the current one.
func (c counter) inGrace(nowUS int64) bool { return nowUS < c.spanUS && nowUS >= c.spanUS-graceUS }

func (c counter) resetUS(units uint64, nowUS int64) int64 {
	if c.inGrace(nowUS) && c.whole+units <= c.size {
		return c.spanUS
	}
	return c.toUS()
}

func (c counter) available(nowUS int64) uint64 {
	switch {
	case c.isBucket():
		return c.whole
	case c.isSlots:
		return c.size - min(uint64(c.holders), c.size)
	case c.inGrace(nowUS):
		return c.size - min(c.before, c.size)
	default:
		return c.size - min(c.whole, c.size)
	}
}

func (c counter) take(units uint64, nowUS int64) {
	switch {
	case c.isBucket():
		c.whole -= min(units, c.whole)
	case c.inGrace(nowUS):
		c.before = min(c.before+units, maxSpent)
	default:
		c.whole = min(c.whole+units, maxSpent)
	}
}

// charge spends a meter's quantity, whether or not there is room, for a request
// decided at decidedUS. A ceiling counts it in the period of that decision.
func (c counter) charge(n uint64, decidedUS, nowUS int64) {
	switch {
	case c.isBucket():
		c.refill(nowUS)
		paid := min(n, c.whole)
		c.whole, c.debt = c.whole-paid, min(c.debt+n-paid, maxSpent)
	case decidedUS < c.spanUS && nowUS >= c.spanUS-graceUS:
		c.before = min(c.before+n, maxSpent)
	default:
		c.whole = min(c.whole+n, maxSpent)
	}
	c.atUS = max(c.atUS, nowUS)
}

// limitRefunds keeps a bucket's refills from being given back again. Call it after one, while requests hold reservations.
func (c counter) limitRefunds() { c.Limit(int64(c.size - c.whole + c.owed())) }

// giveBack returns units that a request decided at decidedUS has taken.
func (c counter) giveBack(n uint64, decidedUS, nowUS int64) {
	switch {
	case c.isBucket():
		paid := min(n, c.owed())
		if c.repay(paid); c.whole+n-paid >= c.size {
			c.part = 0
		}
		c.whole = min(c.whole+n-paid, c.size)
	case decidedUS < c.spanUS && nowUS >= c.spanUS-graceUS:
		c.before -= min(n, c.before)
	default:
		c.whole -= min(n, c.whole)
	}
	c.atUS = max(c.atUS, nowUS)
}

// full reports whether the counter has all its room back, so that replacing it with a new one would give the
// caller nothing. It ignores requests in flight.
func (c counter) full(nowUS int64) bool {
	if c.isBucket() {
		return c.whole == c.size || nowUS >= c.fullAtUS()
	}
	return c.isSlots || nowUS >= c.toUS()+graceUS || (c.whole == 0 && (c.before == 0 || nowUS >= c.spanUS+graceUS))
}

// rewound reports whether a ceiling's period is one that the clock has gone back from.
// Only Rewind leaves a counter's time before its period.
func (c counter) rewound(nowUS int64) bool {
	return max(c.atUS, nowUS) < c.spanUS-graceUS
}

// returnTo moves a rewound ceiling to the period that it was rewound into. It adds the use
// of its previous period, unless that is known to be an earlier one.
func (c counter) returnTo(fromUS, toUS int64) {
	if beforeToUS := int64(c.debt); beforeToUS == 0 || beforeToUS > fromUS {
		c.whole = min(c.whole+c.before, maxSpent)
	}
	c.before, c.debt, c.spanUS, c.part = 0, 0, fromUS, uint64(toUS)
}
