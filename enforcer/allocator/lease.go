package allocator

import (
	"math"
	"sync/atomic"
)

const (
	// idleUS is how long a lease keeps spare tokens with no request for them.
	idleUS = 10 * secondUS
	// keepStaticUS is how long an idle STATIC lease remembers that its rate was spent.
	// A new lease would take a share of a full burst, should the shard be out of reach.
	keepStaticUS = 600 * secondUS
	// freshUS is how long what a shard said is good enough to refuse a request unasked.
	freshUS = batchUS * 3 / 2
	// resendUS is the first wait for a reply that a request needs. Each later one doubles.
	resendUS = 2 * millisecondUS
)

// Lease is one node's hold on one key. Its node's lock for the key's shard guards it.
type Lease struct {
	leaseState
	key     Key
	subject Subject
	live    atomic.Bool
}

// leaseState is reset each time that a node adopts the lease, which is called its birth.
type leaseState struct {
	granted, used, returned int64
	target                  int64
	waiting                 int64
	limit                   Limit
	others                  bucket // the rest of the fleet's tokens, as last heard from the shard and refilled since

	// Demand in the second that began at secondUS, and in the one before.
	demand, lastDemand int64
	secondUS           int64
	wantedUS           int64 // when a request last met the lease
	warm               bool  // an earlier request had met it shortly before that
	open               int32 // requests in flight that will come back to it
	inFlight           int64 // what they have taken of a ceiling
	refunds            Refunds

	born, sent, heard uint64 // calls
	sentUS            int64
	heardUS           int64
	heardFence        uint64
	sentUsed          int64 // as of the last call
	sentReturned      int64
	sentInFlight      int64
	// The shard is known to have credited so much of returned. The last call to have more was returnSeq.
	credited   int64
	returnSeq  uint64
	unanswered uint8 // calls since the last reply

	urgent, queued bool
	need           int64 // the least that a request has lacked since the last call

	backoffNeed int64 // cheaper requests may still ask
	backoffUS   int64 // from heardUS
	full        bool
	share       int64
	static      bool // the limit's fail mode
	ration

	met     int64 // see [Ask.Met]
	unasked bool  // the last request was decided without asking, by choice

	stalled bool // a request has waited for a ceiling in vain
	// stalledNeed is that request's, if the shard had answered: a smaller one may still get its tokens.
	stalledNeed int64
	pending     bool // the shard's last answer was
	// journaled is the debt on a ceiling that the node's journal has. It began at owingUS.
	journaled, owingUS int64
	debtor             bool    // the lease is on its standby's list
	shelved            debtAge // of the part of that debt that came from the shelf
}

// NewLease returns a lease for a [Claim]. A node adopts it, unless it has one of that key.
func NewLease(key Key, subject Subject) *Lease { return &Lease{key: key, subject: subject} }

// Live reports whether a node is keeping the lease. It needs no lock.
func (l *Lease) Live() bool { return l.live.Load() }

func (l *Lease) balance() int64 { return l.granted - l.used - l.returned }

// left is what the fleet has left, as far as the node knows. Others may have spent some since, or settled
// for less than they had reserved. An adjustment can take a ceiling past its size.
func (l *Lease) left() int64 {
	if l.limit.Kind == Ceiling {
		return l.others.level + l.balance()
	}
	return min(l.others.level+l.balance(), l.limit.Size)
}

// isKnownToLack reports whether what the shard last said is reason enough to refuse. Of a ceiling on a meter it is only
// if nothing was left, since much may have come back from reservations. The shard says at once when that is no longer so.
func (l *Lease) isKnownToLack(need, nowUS int64) bool {
	if l.limit.Kind == Ceiling && l.subject.Meter != "" {
		need = 1
	}
	return l.limit.Kind != Slots && l.fresh(nowUS) && l.left() < need
}

// advance brings the lease up to now, under a limit that may have changed.
func (l *Lease) advance(limit *Limit, nowUS int64) {
	if *limit != l.limit {
		if limit.Kind != Rate {
			l.others.level += limit.Size - l.limit.Size
		}
		l.giveBack(0)
		l.limit, l.others.part, l.target, l.heardUS = *limit, 0, 0, nowUS-freshUS
	}
	if since(l.heardUS, nowUS) > giveUpUS {
		l.giveBack(0)
	}
	if limit.Kind == Rate {
		l.others.refill(limit, limit.Size-max(l.balance(), 0), nowUS)
		l.limitRefunds()
	}
	if elapsedUS := since(l.secondUS, nowUS); elapsedUS >= secondUS {
		l.lastDemand = l.demand
		if elapsedUS >= 2*secondUS {
			l.lastDemand = 0
		}
		l.demand, l.secondUS = 0, nowUS
	}
}

// giveBack returns what the lease holds beyond keep.
func (l *Lease) giveBack(keep int64) {
	if spare := l.balance() - keep; spare > 0 {
		l.returned += spare
		if l.others.level += spare; l.limit.Kind == Ceiling {
			l.backoffUS = 0
		}
	}
}

// trim returns a surplus that should not wait for the next batch, and reports whether there was one.
func (l *Lease) trim() bool {
	if l.balance()-l.waiting <= 2*l.target {
		return false
	}
	l.giveBack(l.waiting + l.target)
	return true
}

// want counts a request's demand.
func (l *Lease) want(need, nowUS int64) {
	if l.limit.Kind == Slots {
		l.demand = max(l.demand, l.used+need)
	} else {
		l.demand = min(l.demand+need, maxDebt)
	}
	l.wantedUS = nowUS
}

func (l *Lease) recentDemand() int64 {
	if l.limit.Kind == Slots {
		return max(l.demand, l.lastDemand, l.used+l.waiting)
	}
	return max(l.demand+l.waiting, l.lastDemand)
}

// spareWanted is none for a key that has been seen once. Most such keys are not
// seen again soon, and holding their tokens would cost an ask in every batch.
func (l *Lease) spareWanted(nowUS int64) int64 {
	switch d := l.recentDemand(); {
	case !l.warm || l.unasked || since(l.wantedUS, nowUS) >= idleUS:
		return 0
	case l.limit.Kind == Ceiling && d == 0:
		return 0 // were the node lost with its disk, they would have to count as served
	case l.limit.Kind == Slots:
		return max(d-l.used-l.waiting, 0) + d/2 + 2
	default:
		return d + d/2 + 2
	}
}

func (l *Lease) fresh(nowUS int64) bool {
	return l.heardFence != 0 && since(l.heardUS, nowUS) < freshUS
}

func (l *Lease) backingOff(need, nowUS int64) bool {
	lacks := need >= l.backoffNeed
	if l.limit.Kind == Ceiling { // the answer may be to an earlier request, which needed more
		lacks = l.left() < need
	}
	return lacks && since(l.heardUS, nowUS) < min(l.backoffUS, batchUS)
}

// hasNews reports whether the lease has anything to report that the shard has not confirmed.
func (l *Lease) hasNews() bool {
	return l.unanswered > 0 || l.used != l.sentUsed || l.returned != l.sentReturned || l.inFlight != l.sentInFlight || l.late != 0 || l.met > 0
}

// dueUS is when an urgent lease is to be sent.
func (l *Lease) dueUS(nowUS int64) int64 {
	if l.unanswered == 0 || since(l.sentUS, nowUS) > batchUS {
		return nowUS
	}
	return l.sentUS + resendUS<<min(l.unanswered-1, 8)
}

func (l *Lease) ask(seq, fence uint64, spare, nowUS int64) Ask {
	if l.born == 0 {
		l.born = seq
	}
	l.used, l.late = min(l.used+l.late, maxAmount), 0
	a := Ask{
		Key: l.key, Limit: l.limit, Subject: &l.subject, Born: l.born, InFlight: l.inFlight,
		Granted: l.granted, Used: l.used, Returned: l.returned,
		Waiting: l.waiting, Need: max(l.need, 1), Want: spare, Demand: l.recentDemand(), Echo: -1, Met: l.met,
	}
	if l.met = 0; l.lateUS != 0 {
		a.LateUS = min(since(l.lateUS, nowUS), 24*hourUS)
	}
	if l.limit.Kind == Rate && l.heardFence != 0 && l.heardFence != fence {
		a.Echo = max(l.others.level, 0)
	}
	if l.returned != l.sentReturned {
		l.returnSeq = seq
	}
	l.sent, l.sentUS, l.sentUsed, l.sentReturned, l.sentInFlight = seq, nowUS, l.used, l.returned, l.inFlight
	l.unanswered = min(l.unanswered, math.MaxUint8-1) + 1
	return a
}

// restartIfWorn gives a lease a new birth before its counts can overflow, as those of money would after some years of heavy use.
// Call it when the shard has answered the last ask.
func (l *Lease) restartIfWorn() {
	if l.granted > maxAmount/2 && l.limit.Kind == Ceiling && !l.pending && l.balance() >= 0 && l.returned == l.sentReturned {
		l.granted, l.used, l.returned = l.balance()+l.inFlight, l.inFlight, 0
		l.born, l.sentUsed, l.sentReturned, l.credited = 0, -1, 0, 0
	}
}

// hear takes a grant, unless it is for an earlier lease of the key or has been overtaken.
func (l *Lease) hear(g *Grant, seq, fence uint64, nowUS int64) {
	if l.born == 0 || seq < l.born || seq < l.heard {
		return
	}
	l.heard, l.heardUS, l.heardFence, l.full, l.pending = seq, nowUS, fence, g.Full, g.Pending
	if !g.Pending {
		l.unanswered, l.stalled, l.urgent = 0, false, false
	}
	if g.Full {
		if l.limit.Kind == Rate { // the shard keeps no count to repay a debt from
			l.used = min(l.used, l.granted-l.returned)
			l.sentUsed = l.used
		}
		return
	}
	l.granted, l.target, l.share, l.rationed = max(l.granted, g.Granted), g.Target, g.Share, false
	if l.late == 0 && l.balance() >= 0 {
		l.lateUS = 0
	}
	// An answer from before a return would make a ceiling look used up.
	if seq >= l.returnSeq || l.limit.Kind != Ceiling {
		l.credited = l.sentReturned
	}
	l.others = bucket{level: g.Others + l.returned - l.credited, part: g.Part, atUS: nowUS}
	if l.backoffUS = g.BackoffUS; !g.Pending {
		l.backoffNeed, l.need = l.need, 0
	}
}
