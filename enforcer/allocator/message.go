package allocator

import "github.com/tollbook/tollbook/enforcer/rules"

// MaxAsks bounds a call, so that a large batch does not hold up a waiting request for long.
const MaxAsks = 256

// Call is what a node sends to a shard. Every call is answered, even an empty one.
type Call struct {
	Shard ShardID
	// Fence is the owner that the call is meant for. Any other ignores it.
	Fence uint64
	Seq   uint64 // rises with each call of one node to one shard
	// Snapshot is the node's. Where nodes differ about a limit, the later one's holds.
	Snapshot uint64
	Asks     []Ask
	Loads    []Load
	Right    RightAsk
	Watch    WatchAsk
	// ClockUS is the node's clock. LatestUS is the highest that it has read, so no record of an ended request is later.
	ClockUS, LatestUS int64
	// BatchFrom, unless 0, answers a roll call. The calls from that Seq to this have every lease that holds, owes or has used anything.
	BatchFrom uint64
}

// WatchAsk is what a node says about the shard's [Watchlist].
type WatchAsk struct {
	// Version is that of the list that the node has from this owner, or noWatchlist. It is 0 if the node keeps none.
	Version uint64
	// Nodes is how many the region had under the earlier owner.
	Nodes int64
	// Rare counts the claims since the last call that the node would spend first, if it may.
	Rare int64
}

const noWatchlist = 1

// Watchlist is a shard's keys that are near their limits. A reply has one only if the node lacks it.
type Watchlist struct {
	Version uint64 // rises under one owner, from above noWatchlist
	// SpendFirst lets nodes admit without asking, on keys that they seldom meet.
	SpendFirst bool
	// Partial says that the owner is new, and may not have heard of all such keys yet.
	Partial bool
	// Rates and Ceilings are ordered by ID.
	Rates    []WatchedRate
	Ceilings []WatchedCeiling
	// LeastSize is the smallest that an unlisted ceiling may be for a node to spend it first. The shard
	// has not seen a smaller one, so it may have just been lowered, to less than has been spent.
	LeastSize int64
}

// WatchedRate is a rate that is near its limit, or over it.
type WatchedRate struct {
	ID rules.ID
	// Room is the part of its demand that can be admitted, and Usual is that demand as a part of the rate,
	// from before any nodes went missing. Both are in millionths, and may be more than the whole.
	Room, Usual int64
	// AskFirst says that nodes must not spend it first.
	AskFirst bool
}

// WatchedCeiling is a ceiling of which so much has been spent that it has a [Watchlist.LeastSize] of its own.
type WatchedCeiling struct {
	ID        rules.ID
	LeastSize int64
}

// RightAsk is a node's account of its [Right].
type RightAsk struct {
	ID uint64 // 0 if the node keeps no standby
	// Version is the last offer that the node keeps to, with no debt above its share.
	Version uint64
	// The node has every withdrawal up to Heard, and has paid its debts on those up to Confirmed.
	Heard, Confirmed uint64
	// OwingUS is the age of its oldest unpaid debt, apart from the small ones that it has shelved.
	// Those began at ShelvedUS or later, on its clock. That is 0 if it has none.
	OwingUS, ShelvedUS int64
	Stage              Stage
}

// Stage is how far a node has got in giving its right back.
type Stage uint8

// The stages.
const (
	Keeping Stage = iota
	Stopping
	Returned
)

// RightOffer is what a shard says of a node's right. Every reply has one.
type RightOffer struct {
	Version  uint64 // rises with each change of Fraction under one owner
	Fraction int64
	AgeUS    int64 // since the right was renewed
	// Withdrawals has all with numbers from After, exclusive, to Through. More says that there are later ones.
	Withdrawals    []Withdrawal
	After, Through uint64
	More           bool
}

// Ask is a node's account of one lease. Its counts run from the lease's birth,
// so an ask that is repeated or lost changes nothing.
type Ask struct {
	Key
	Limit
	Subject *Subject
	Born    uint64 // the Seq of the lease's first call
	// InFlight is the part of a ceiling's Used whose requests have not ended, and so have no records yet.
	InFlight int64

	// The node holds Granted − Used − Returned. If that is negative, it is in debt.
	Granted, Used, Returned int64

	Waiting int64 // tokens that requests are waiting for
	Need    int64 // the fewest tokens that are of any use
	Want    int64 // spare tokens that the node would like to hold
	Demand  int64 // tokens asked of it in a second; for slots, the most in use
	// Echo is the level that an earlier owner of a rate gave, or -1.
	Echo int64

	// Met is the tokens of a rate that were asked for since the last ask, by requests that no other limit refused.
	Met int64
	// LateUS is how long ago the shard went out of reach, if the debt was made since.
	LateUS int64
	// Usual is the earlier owner's [WatchedRate.Usual].
	Usual int64
}

// Reply answers a call. A shard also sends one unasked, with the Seq of a lease's
// last call, when tokens have become free for it or its spare ones are needed elsewhere, and when a right changes
// or the watchlist cannot wait.
type Reply struct {
	Shard  ShardID
	Fence  uint64
	Seq    uint64
	Grants []Grant
	Levels []Level
	Right  RightOffer

	Watchlist Watchlist
	// RollCall asks the node to report all its leases now, even if it has none.
	RollCall bool
}

// Grant is a shard's answer about one lease.
type Grant struct {
	Key
	Granted int64 // since the lease's birth
	Target  int64 // spare tokens that the node may hold
	// Others is what is left of the limit, apart from what this node holds.
	// It may be negative, and Part is a rate's fraction of a token beyond it.
	Others int64
	Part   uint64
	// BackoffUS is how long the node should refuse by itself, once it holds too little.
	BackoffUS int64
	// Share is the node's part of the fleet's demand, in millionths.
	Share int64
	// Full says that the shard has no room for another unlisted key.
	Full bool
	// Pending says that the ceiling has room, and the tokens must wait for the store or for a withdrawal.
	Pending bool
	// UpTo is the ceiling's [Withdrawal.UpTo], if it has one. A debt that this grant pays must not be made again.
	UpTo int64
}

// WholeShare is the unit of shares and fractions.
const WholeShare = 1_000_000

// Load is a node's traffic to a service that has a capacity, as rates over its
// last batch. All are in thousandths.
type Load struct {
	Service string
	// The capacity. A field of 0 sets no bound.
	Concurrency, PerSecond int64

	Asked    [tiers]int64 // requests a second that fitted their limits
	Served   int64        // those of them that were not shed
	InFlight int64        // on average
}

// Level is how deep the fleet sheds for a service, in thousandths of a tier.
type Level struct {
	Service string
	Level   int64
}

// Notice is what an allocator process tells every node that is connected to it,
// at once when it changes and otherwise every second.
type Notice struct {
	// Fences has the fence of each shard that the process owns for this node, and otherwise 0.
	Fences [Shards]uint64
	Nodes  int64    // of the node's region, or 0 if they have not been counted yet
	Peers  []string // the URLs of all allocators that the node may need
}
