package allocator

import (
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

const (
	// A node's weight is its demand in sixteenths, plus one, so that an idle node has some.
	weightPerToken = 16
	maxWeight      = 1 << 48

	maxBackoffUS     = 250 * millisecondUS
	ceilingBackoffUS = 50 * millisecondUS
	slotsBackoffUS   = 10 * millisecondUS
)

// account is the fleet's count of one key, which its shard keeps.
//
// Its level is what can still be granted, and out is what nodes hold unspent. For a rate, level + out never
// exceeds the burst. Tokens that nodes hold would otherwise be a second burst on top of the bucket's own.
type account struct {
	key     Key
	limit   Limit
	subject Subject
	bucket
	holders []*holder
	// Sums over the holders.
	out, weight, targets int64
	mayReturn            int // how many of them may

	snapshot    uint64 // the number of the snapshot that limit comes from
	confirmedUS int64
	asks        int64

	adjusted
	escrow
	heldBack
	watch
	reservation

	countState
	fromUS int64 // the start of a ceiling's period, or 0
	// A ceiling that is queued for a recount, or is in one, does not go dormant.
	queued, inRound bool
}

// holder is a node's lease, as of its last ask.
type holder struct {
	peer    *peer
	place   int // in the account's holders
	born    uint64
	seq     uint64
	heardUS int64

	granted, used, returned int64
	waiting, need, want     int64
	out, weight, target     int64
	inFlight                int64

	awaits awaited
	// mayReturn says that the node may hold spare tokens of a ceiling, whatever it last reported: a request may have settled lower since.
	mayReturn bool
	// The node knows of the first known of its grants. Its debts are in the store once the account has made debtSave saves.
	known    int64
	debtSave uint64
}

// awaited is what keeps an ask for a ceiling from being answered.
type awaited uint8

const (
	nothing    awaited = iota
	theStore           // more of the ceiling must be debited
	theStandby         // nodes must confirm its withdrawal
	theHolders         // other nodes must return their spare tokens
)

func (h *holder) unaccounted() int64 { return h.granted - h.used - h.returned }

// outstanding is the part of a ceiling that the holder's records may yet show.
func (h *holder) outstanding() int64 { return max(h.unaccounted(), 0) + h.inFlight }

func newAccount(key Key, limit *Limit, nowUS int64) *account {
	a := &account{key: key, limit: *limit, bucket: bucket{atUS: nowUS}, reservation: reservation{openedUS: nowUS}}
	if limit.IsBalance() { // a node's word does not size it
		a.limit = BalanceLimit(0, 0)
	}
	a.level = a.most()
	return a
}

// clone copies the strings, which in an ask are slices of a whole message.
func (s *Subject) clone() Subject {
	return Subject{
		Selector: schemas.Selector{
			Tenant: strings.Clone(s.Tenant), Application: strings.Clone(s.Application), Credential: strings.Clone(s.Credential),
			Plan: strings.Clone(s.Plan), Service: strings.Clone(s.Service), API: strings.Clone(s.API),
		},
		Policy: strings.Clone(s.Policy), Meter: strings.Clone(s.Meter),
	}
}

func (a *account) refill(nowUS int64) {
	switch a.limit.Kind {
	case Ceiling:
		a.setSpent(a.spent())
		return
	case Rate:
		limit := a.limit
		if a.reserved > 0 {
			limit.PerUS = int64(float64(limit.PerUS) / (1 - a.reserved))
		}
		a.bucket.refill(&limit, max(a.limit.Size-a.out, 0), nowUS)
	case Slots:
		a.level = min(a.level, a.limit.Size)
	}
	a.level = max(a.level, -maxDebt)
}

// updateLimit takes a node's version of the limit, unless other nodes are running a later one.
// A change neither fills nor empties the count. A balance's limit comes from its adjustment instead.
func (a *account) updateLimit(limit *Limit, snapshot uint64, nowUS int64) {
	a.refill(nowUS)
	if a.limit.IsBalance() || limit.IsBalance() || snapshot < a.snapshot && nowUS-a.confirmedUS < silenceUS {
		return
	}
	a.snapshot, a.confirmedUS = snapshot, nowUS
	if *limit != a.limit {
		if limit.Kind != Rate {
			a.level += limit.Size - a.limit.Size
		}
		a.limit, a.part = *limit, 0
	}
}

// adopt adds a holder for a lease that this owner has not seen, and believes its counts. Its grants have
// already been debited, if only by an earlier owner, and its returns may have been credited. Slots are the
// exception: they are never saved, so they are debited here.
func (a *account) adopt(p *peer, ask *Ask) *holder {
	h := &holder{peer: p, place: len(a.holders), born: ask.Born, granted: ask.Granted, returned: ask.Returned}
	if a.limit.Kind == Slots {
		a.level -= h.granted - h.returned
	}
	a.holders = append(a.holders, h)
	p.holders++
	return h
}

// applyAsk credits what the holder has returned, and charges its debt.
func (a *account) applyAsk(h *holder, ask *Ask, seq uint64, nowUS int64) {
	h.seq, h.heardUS, h.known = seq, nowUS, ask.Granted
	if ask.Granted > h.granted { // granted by a reply from before the holder was last dropped
		if a.limit.Kind == Slots {
			a.level -= ask.Granted - h.granted
		}
		h.granted = ask.Granted
	}
	if ask.Returned > h.returned {
		a.level += ask.Returned - h.returned
		h.returned = ask.Returned
	}
	h.used, h.waiting, h.need, h.want = ask.Used, ask.Waiting, ask.Need, ask.Want
	if ask.Echo >= 0 && a.limit.Kind == Rate {
		a.level = min(a.level, ask.Echo)
	}
	if debt := -h.unaccounted(); debt > 0 {
		if a.level -= debt; ask.LateUS > 0 && a.limit.Kind == Rate {
			a.level += a.creditLate(debt, ask.LateUS, nowUS)
		}
		h.granted, h.debtSave = h.granted+debt, a.savesBegun+1
	}
	a.setOut(h, h.unaccounted())
	a.setWeight(h, min(ask.Demand, maxWeight/weightPerToken)*weightPerToken+1)
	a.refill(nowUS)
}

func (a *account) setOut(h *holder, n int64)    { a.out, h.out = a.out+n-h.out, n }
func (a *account) setWeight(h *holder, n int64) { a.weight, h.weight = a.weight+n-h.weight, n }
func (a *account) setTarget(h *holder, n int64) { a.targets, h.target = a.targets+n-h.target, n }

func (a *account) setMayReturn(h *holder, may bool) {
	if may && !h.mayReturn {
		a.mayReturn++
	} else if !may && h.mayReturn {
		a.mayReturn--
	}
	h.mayReturn = may
}

// maxSpare is the most that all nodes together should hold beyond their need. Subtracting 1 keeps the last
// token of a small limit in the shard, where any node can get it.
func (a *account) maxSpare() int64 {
	if a.limit.Kind != Rate {
		return (a.free()+a.out)/4 - 1
	}
	return max(a.level, int64(a.limit.secondsWorth()))/2 - 1
}

// grant gives a holder what its waiting requests need, and its part of the pool. If the tokens
// are there and cannot be given yet, it sets what the holder awaits, and the grant is pending.
func (a *account) grant(h *holder) Grant {
	held, target := h.unaccounted(), int64(0)
	if a.limit.Kind == Rate || a.free() >= a.out && !a.isBlocked {
		target = max(min(h.want, int64(float64(a.maxSpare())*float64(h.weight)/float64(a.weight))), 0)
	}
	wanted, least := h.waiting+target-held, min(h.need, h.waiting)
	given := max(min(wanted, a.free()), 0)
	refused, backsOff := held+given < least, given < wanted
	if refused {
		given = 0
	}
	if a.limit.Kind == Ceiling {
		a.setMayReturn(h, false)
		switch {
		case given > a.escrowed() || !a.debtIsStored(h):
			return a.pendingGrant(h, theStore)
		case refused && held+a.level >= least:
			return a.pendingGrant(h, theStandby)
		case refused && a.mayReturn > 0:
			return a.pendingGrant(h, theHolders)
		case refused:
			target, a.refused = 0, true
		}
		// A node that gets less than its waiting requests need asks again, unless there is no more to be had.
		backsOff = refused || held+given < h.waiting && a.held == 0 && a.mayReturn == 0
		a.setMayReturn(h, target > 0 || held > h.waiting || refused && held > 0)
	}
	h.awaits = nothing
	a.level -= given
	h.granted += given
	a.setTarget(h, target)
	// Tokens for waiting requests are as good as spent.
	if a.setOut(h, max(held+given-h.waiting, 0)); refused && a.limit.Kind == Ceiling {
		a.setOut(h, held)
	}
	g := a.currentGrant(h)
	if backsOff || a.level < 0 {
		g.BackoffUS = a.backoffUS(h.need - (held+given)%h.need)
	}
	return g
}

// pendingGrant tells a node what is left. It pays no debt that the next owner might not know of.
func (a *account) pendingGrant(h *holder, awaits awaited) Grant {
	g := a.currentGrant(h)
	if h.awaits, g.Pending = awaits, true; !a.debtIsStored(h) {
		g.Granted, g.Others = h.known, g.Others+h.granted-h.known
	}
	return g
}

func (a *account) currentGrant(h *holder) Grant {
	return Grant{
		Key: a.key, Granted: h.granted, Target: h.target, Others: a.level + a.out - h.out, Part: a.part, UpTo: a.withdrawnUpTo,
		Share: int64(WholeShare * float64(h.weight) / float64(max(a.weight, 1))),
	}
}

// backoffUS is how long a node should refuse without asking. For a rate that is at least the time until the
// tokens are there. Under a flood it is longer, up to the time that a quarter of the burst takes to refill, or
// every node would call for every token.
func (a *account) backoffUS(tokens int64) int64 {
	switch a.limit.Kind {
	case Ceiling:
		return ceilingBackoffUS
	case Slots:
		return slotsBackoffUS
	}
	quarterUS := (&bucket{}).untilUS(&a.limit, a.limit.Size) / 4
	return max(a.untilUS(&a.limit, tokens), min(maxBackoffUS, a.weight/weightPerToken*millisecondUS, quarterUS))
}

// markSilent takes a holder out of the account's sums. Its tokens are not refunded.
func (a *account) markSilent(h *holder) {
	a.setOut(h, 0)
	a.setWeight(h, 0)
	a.setTarget(h, 0)
	a.setMayReturn(h, false)
	h.awaits = nothing
}

func (a *account) drop(h *holder) {
	a.markSilent(h)
	if a.limit.Kind == Slots {
		a.level += h.granted - h.returned
	}
	last := len(a.holders) - 1
	a.holders[h.place], a.holders[last].place = a.holders[last], h.place
	a.holders[last], a.holders = nil, a.holders[:last]
	h.peer.holders--
}
