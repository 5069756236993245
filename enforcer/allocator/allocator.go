// Package allocator shares limits among the nodes of a fleet.
//
// A [Shard] owns the counts of some keys and grants their tokens. A [Node]
// spends its grants, and asks for more. Both are state machines with no clock
// and no I/O: time is an argument, and messages leave through a function. The
// simulator, a replay and a running fleet differ only in what carries them.
//
// Messages may be lost, delayed, repeated or reordered, and two shards may
// believe that they own the same keys. Through all of that no ceiling is
// exceeded, and a node that can get no tokens of one serves from its standby. A rate holds as long as its owner answers in time: tokens that are
// granted and unspent count against its burst, and what a node admits without
// a grant is a debt that the bucket repays.
//
// docs/concepts/fleet.md describes the algorithm, and docs/reference/formats.md the protocol.
package allocator

import (
	"math"
	"math/bits"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	millisecondUS = 1000
	secondUS      = 1000 * millisecondUS
	minuteUS      = 60 * secondUS
	hourUS        = 60 * minuteUS

	// batchUS is how often a node accounts for all its leases.
	batchUS = secondUS
	// silenceUS is how long a shard waits for that, before it writes a lease off.
	// A node gives up an unconfirmed grant a little earlier.
	silenceUS = 3 * secondUS
	giveUpUS  = silenceUS - batchUS/2

	// maxAmount bounds every count in a message, so that sums of them cannot overflow.
	maxAmount = 1 << 60
	// maxDebt is beyond any rate or slots, and any one request. Only maxAmount bounds a ceiling, which may count money.
	maxDebt = 2 * schemas.MaxQuantity
)

// ShardID numbers the shards that a node uses. The first [RegionShards] are its
// region's own. The others hold ceilings, and are the same for every region.
type ShardID uint8

// The numbers of shards. They are part of the protocol and of the stored escrow.
const (
	RegionShards = 16
	Shards       = 2 * RegionShards
)

// Global reports whether all regions share the shard.
func (s ShardID) Global() bool { return s >= RegionShards }

// shardOf goes by the bits that all of a tenant's counters have in common.
func shardOf(id rules.ID, kind Kind) ShardID {
	s := ShardID(id.Hi >> 48 % RegionShards)
	if kind == Ceiling {
		s += RegionShards
	}
	return s
}

// Kind is how a limit counts.
type Kind uint8

// The kinds.
const (
	Rate    Kind = iota // tokens refill
	Ceiling             // tokens are spent for good, and escrowed before they are granted
	Slots               // tokens come back when the request ends
)

// Key names one count of the fleet.
type Key struct {
	ID rules.ID
	// Period tells apart a ceiling's calendar periods, and is otherwise 0.
	Period int64
}

// Limit is what a key may spend. Shards read no rules: nodes tell them.
type Limit struct {
	Kind  Kind
	Size  int64 // the burst, the ceiling or the slots
	Rate  int64
	PerUS int64 // for a ceiling, the length of its period
	// ExpiresUS is when a ceiling's count may be forgotten.
	ExpiresUS int64
	// Floor is the part of a balance's Size that has no standby. Nodes do not send it.
	Floor int64
}

// maxZoneMoveUS is how much longer a calendar period can last, if its tenant moves west.
const maxZoneMoveUS = 26 * hourUS

// CeilingLimit returns the limit of a ceiling in one calendar period.
func CeilingLimit(size, fromUS, toUS int64) Limit {
	return Limit{Kind: Ceiling, Size: size, PerUS: toUS - fromUS, ExpiresUS: toUS + min(toUS-fromUS, maxZoneMoveUS)}
}

func (l *Limit) periodFromUS() int64 { return l.ExpiresUS - min(l.PerUS, maxZoneMoveUS) - l.PerUS }

// Subject says whose count a key is, and which records spend it.
type Subject struct {
	schemas.Selector
	Policy string
	Meter  string // empty for units
	// Unlisted keys are those whose number no configuration bounds.
	Unlisted bool
}

// Selects reports whether a record with these names spends the key.
func (s *Subject) Selects(r schemas.Selector) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(s.Tenant, r.Tenant) && is(s.Application, r.Application) && is(s.Credential, rules.CountedAs(r.Credential)) &&
		is(s.Plan, r.Plan) && is(s.Service, r.Service) && is(s.API, r.API)
}

// owner names the tenant or the rule that the key's load is shown under.
func (s *Subject) owner() string {
	if s.Tenant != "" {
		return s.Tenant
	}
	return "rule:" + s.Policy
}

// since is the time from then until now. Concurrent requests read the clock
// slightly out of order, which counts as no time. A clock that has stepped back
// further makes everything old, so that no timer waits for it to catch up.
func since(thenUS, nowUS int64) int64 {
	if nowUS < thenUS-secondUS {
		return math.MaxInt64
	}
	return max(nowUS-thenUS, 0)
}

// bucket is a level of tokens that may be negative. Its fraction is in
// token-microseconds, so that it refills without rounding.
type bucket struct {
	level int64
	part  uint64
	atUS  int64
}

// refill brings the bucket up to now, and down to most.
func (b *bucket) refill(l *Limit, most, nowUS int64) {
	elapsedUS := nowUS - b.atUS
	if elapsedUS > 0 || elapsedUS < -secondUS {
		b.atUS = nowUS
	}
	if elapsedUS > 0 && b.level < most {
		hi, lo := bits.Mul64(uint64(elapsedUS), uint64(l.Rate))
		lo, carry := bits.Add64(lo, b.part, 0)
		tokens := uint64(math.MaxUint64)
		if hi+carry < uint64(l.PerUS) {
			tokens, b.part = bits.Div64(hi+carry, lo, uint64(l.PerUS))
		}
		b.level += int64(min(tokens, uint64(most-b.level)))
	}
	if b.level >= most {
		b.level, b.part = most, 0
	}
}

// untilUS is how long the bucket takes to reach a level, up to a century.
func (b *bucket) untilUS(l *Limit, level int64) int64 {
	const centuryUS = 100 * 365 * 24 * 3600 * secondUS
	if b.level >= level {
		return 0
	}
	lacking := float64(level-b.level)*float64(l.PerUS) - float64(b.part)
	return int64(min(max(math.Ceil(lacking/float64(l.Rate)), 1), centuryUS))
}
