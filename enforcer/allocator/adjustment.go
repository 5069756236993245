package allocator

import "github.com/tollbook/tollbook/schemas"

// Adjustment is what the books say of a ceiling on money, or on a prepaid plan's included units. The gate counts only what it has
// charged itself, at the dearest rates. The books also know of grants, events, imports and tiers, and move the ceiling by the difference.
//
// It is absolute, so applying one twice changes nothing. A ceiling that has none has an Extra of 0.
type Adjustment struct {
	Key
	Limit   Limit
	Subject Subject
	// Extra is how far past the limit's size the gate's count may go, and may be negative.
	// A balance has no size of its own, so there it is all that the count may reach.
	Extra int64
	// Later has the values that Extra takes at later times, in their order, as when a grant expires.
	Later []LaterExtra
	// Counted is the sum of the ceiling's meter in the records that Extra comes from. The gate's count is at least that.
	Counted int64
	// Reached is the most that a balance has been after a top-up that nodes may still go by. Its standby is a part of that.
	// A balance's Limit must have every grant that Extra has, or nodes would later get a standby of money that is spent.
	Reached int64
	// Lately is the same figure for the time since LatelyFromUS. It replaces Reached once that is longer than a right lasts.
	Lately, LatelyFromUS int64
	// Version is set by the store, and is higher for a later figure.
	Version int64
}

// LaterExtra is an [Adjustment.Extra] from a time on.
type LaterExtra struct{ FromUS, Extra int64 }

// ExtraAt returns the Extra that holds at a time.
func (a *Adjustment) ExtraAt(nowUS int64) int64 {
	extra := a.Extra
	for _, later := range a.Later {
		if later.FromUS <= nowUS {
			extra = later.Extra
		}
	}
	return extra
}

// Shard returns the one that has the ceiling.
func (a *Adjustment) Shard() ShardID { return shardOf(a.ID, Ceiling) }

// balanceBase is above any amount, so that a node never refuses a request for the size of a balance's limit.
const balanceBase = 1 << 59

// BalanceLimit returns the limit of a prepaid balance, which is a ceiling with one period for all time. Its room comes
// from an [Adjustment]. The arguments only set its standby: all that was ever granted, and the balance after the last top-up.
func BalanceLimit(granted, reached int64) Limit {
	limit := CeilingLimit(balanceBase+min(max(granted, 0), maxAmount-balanceBase), 1, schemas.MaxTimeUS)
	limit.Floor = limit.Size - min(max(reached, 0), balanceBase)
	return limit
}

// IsBalance reports whether the limit is a [BalanceLimit].
func (l *Limit) IsBalance() bool { return l.Size >= balanceBase }
