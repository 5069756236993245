package allocator

// In a large fleet a node meets most keys too seldom to hold their tokens, and asking first would cost several asks
// for each request. Where its shard's watchlist allows, it therefore spends first.
//
// Of a rate it reports only a sample of what it admits, each standing for the rest. That is enough for the shard to
// notice a rate that nears its limit, and list it. Of a rate that is short of room the node admits the part that there is room
// for, by chance, and reports more finely. Of a ceiling it spends its standby, and reports all, a while later
// or, if it is little, much later (shelf.go).

import (
	"math/rand/v2"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// A second's worth of a rate gives samplesPerSecond samples, of leastSample to mostSample tokens each.
	// A smaller rate has too much to lose by chance and too little to save, so nodes ask first.
	samplesPerSecond        = 8
	leastSample, mostSample = 4, 128
	// oftenPerSecond is how often a node meets a key for a lease to be worth its asks.
	oftenPerSecond = 16
	// thinnedWaitUS is the advice to a caller that is refused by chance: the time that its room takes to follow its demand.
	thinnedWaitUS = steerSeconds * secondUS

	// A node spends 1/unaskedPart of its standby share first, which leaves it the promised share for an outage.
	unaskedPart = 16
	// Unless it shelves such a debt, it reports it after deferUS, or at once if it has maxDeferred of them with the shard.
	deferUS     = minuteUS
	maxDeferred = 4096
)

// watching is a node's side of a shard's watchlist. The link's lock guards it.
type watching struct {
	list      Watchlist
	listFence uint64
	// inherited is the earlier owner's list, which counts too while the present one's is partial.
	inherited Watchlist
	// earlierNodes is how many nodes the earlier owner had.
	earlierNodes int64
	rare         int64
	random       rand.PCG
}

// keepsCalling reports whether nodes call a regional shard every second, to show that they are there and to get the list.
func (w *Watchlist) keepsCalling() bool { return w.SpendFirst || len(w.Rates) > 0 }

func (w *Watchlist) rate(id rules.ID) (_ WatchedRate, listed bool) {
	if i, listed := slices.BinarySearchFunc(w.Rates, id, func(r WatchedRate, id rules.ID) int { return compareIDs(r.ID, id) }); listed {
		return w.Rates[i], true
	}
	return WatchedRate{Room: ampleRoom}, false
}

func (w *Watchlist) leastSize(id rules.ID) int64 {
	if i, listed := slices.BinarySearchFunc(w.Ceilings, id, func(c WatchedCeiling, id rules.ID) int { return compareIDs(c.ID, id) }); listed {
		return w.Ceilings[i].LeastSize
	}
	return w.LeastSize
}

// hearWatchlist takes a list, unless the node has a later one.
func (k *link) hearWatchlist(list *Watchlist) {
	if list.Version == 0 || k.listFence == k.fence && list.Version <= k.list.Version {
		return
	}
	if !list.Partial {
		k.inherited = Watchlist{}
	} else if k.listFence != k.fence && (!k.list.Partial || k.inherited.Version == 0) {
		k.inherited = k.list
	}
	k.list, k.listFence = *list, k.fence
	k.list.Rates, k.list.Ceilings = slices.Clone(list.Rates), slices.Clone(list.Ceilings)
}

// watchAsk returns the watchlist's part of a call.
func (k *link) watchAsk() WatchAsk {
	ask := WatchAsk{Version: noWatchlist, Nodes: k.earlierNodes, Rare: k.rare}
	if k.rare = 0; k.listFence == k.fence {
		ask.Version = k.list.Version
	}
	return ask
}

func (k *link) mustCall() bool { return !k.id.Global() && k.list.keepsCalling() }

// watched returns a lease's entry in the list. If there is none, it has ample room and no ID.
func (k *link) watched(l *Lease) WatchedRate {
	entry, listed := k.list.rate(l.key.ID)
	if earlier, was := k.inherited.rate(l.key.ID); was && listed {
		entry.Room, entry.Usual = min(entry.Room, earlier.Room), earlier.Usual
	} else if was {
		return earlier
	}
	return entry
}

// brief tells a new owner what the earlier one knew of a rate.
func (k *link) brief(ask *Ask, l *Lease) {
	if k.listFence == k.fence && !k.list.Partial {
		return
	}
	if k.listFence != k.fence && k.earlierNodes > 0 {
		ask.Met = 0 // it is from before the owner's time, and would look like a rush
	}
	entry := k.watched(l)
	// A bucket that refills slowly is in the store. A quick one would start full, though a flood had emptied it.
	if ask.Usual = entry.Usual; entry.Room == ampleRoom || k.listFence == k.fence || l.limit.refillsSlowly() {
		return
	}
	level := l.limit.secondsWorth() / 3
	if entry.Room < WholeShare {
		level = 0
	} else if affordable := float64(entry.Room) * float64(entry.Usual) / WholeShare / WholeShare; affordable > 1 {
		level += (affordable - 1) * l.limit.perSecond() * steerSeconds // see [account.roomNow]
	}
	if ask.Echo < 0 || int64(level) < ask.Echo {
		ask.Echo = int64(level)
	}
}

// chance reports true with a probability in millionths.
func (k *link) chance(millionths int64) bool {
	return millionths >= WholeShare || int64(k.random.Uint64()%WholeShare) < millionths
}

// sampleSize is how many tokens one report stands for, of a rate with this room.
func (l *Limit) sampleSize(room int64) int64 {
	size := min(int64(l.secondsWorth())/samplesPerSecond, mostSample)
	if room < ampleRoom {
		size /= samplesPerSecond
	}
	return max(size, 1)
}

func (l *Limit) isSmall() bool { return l.sampleSize(ampleRoom) < leastSample }

// spendsFirst reports whether the shard's word to spend first is recent enough to go by.
func (k *link) spendsFirst(nowUS int64) bool {
	recentUS := int64(freshUS)
	if k.id.Global() {
		recentUS += renewCallUS
	}
	// A new owner that is asked first by every node at once would not get to its feet. A ceiling cannot take the
	// risk, since the earlier owner's list no longer says what has been spent.
	return (k.list.SpendFirst || k.inherited.SpendFirst && !k.id.Global()) && since(k.heardUS, nowUS) < recentUS
}

// suitsSpendingFirst is false for slots and meters, since what those take is known only when the request ends.
func (l *Lease) suitsSpendingFirst() bool {
	return l.subject.Meter == "" && (l.limit.Kind == Ceiling || l.limit.Kind == Rate && !l.limit.isSmall())
}

func (l *Lease) isMetOften(need int64) bool { return l.recentDemand() >= oftenPerSecond*need }

// maySpendFirst reports whether the node need not ask for so many tokens of a lease that suits it.
func (k *link) maySpendFirst(l *Lease, need, nowUS int64) bool {
	switch {
	case !k.spendsFirst(nowUS):
		return false
	case l.limit.Kind == Rate:
		return need <= l.limit.sampleSize(ampleRoom) && !k.watched(l).AskFirst
	}
	return l.limit.Size >= k.list.leastSize(l.key.ID) && l.left() >= l.limit.Size/2 &&
		need-min(l.balance(), 0) <= k.standby.share(l, nowUS)/unaskedPart
}

// findUnasked decides a claim that the lease holds too little for, if the node may do so without asking.
// Otherwise it returns unknown.
func (k *link) findUnasked(t *Ticket, c *Claim, refusedAnyway bool, nowUS int64) source {
	l := c.Lease
	switch {
	case !l.suitsSpendingFirst():
		return unknown
	case t.waited && c.source == fromChance: // it has had its draw, and waited for another claim
		return fromChance
	case t.waited && c.source != fromDeferred:
		return unknown
	}
	room := k.watched(l).Room
	switch {
	case l.isMetOften(c.Need) && room >= WholeShare || !k.maySpendFirst(l, c.Need, nowUS):
		return unknown
	case c.Limit.Kind == Rate && c.Mode != Counted && !k.chance(room):
		return thinned
	case c.Limit.Kind == Rate:
		return fromChance
	case refusedAnyway || k.standby.reserve(l, c.Need, nowUS):
		return fromDeferred
	}
	return unknown
}

// stopsLeasing reports whether a lease that holds tokens is met too seldom to be worth its asks.
func (k *link) stopsLeasing(l *Lease, nowUS int64) bool {
	return l.target > 0 && l.recentDemand() < oftenPerSecond/2 && l.suitsSpendingFirst() && k.maySpendFirst(l, 1, nowUS)
}

// reportUnasked tells the shard of a claim that has been spent first, as far as it needs to know now.
func (n *Node) reportUnasked(k *link, c *Claim, nowUS int64) {
	l := c.Lease
	if c.source == fromDeferred {
		k.standby.claims, k.standby.claimedUS = k.standby.claims+1, nowUS
		if -l.balance() > k.standby.share(l, nowUS)/unaskedPart/2 || len(k.standby.debtors) > maxDeferred {
			n.sendSoon(k, l, nowUS)
		}
		return
	}
	entry := k.watched(l)
	room, tokens := entry.Room, c.Limit.sampleSize(entry.Room)
	if c.Mode == Counted { // nothing was thinned
		room = max(room, WholeShare)
	}
	chance := int64(WholeShare)
	if entry.ID == l.key.ID {
		tokens = min(tokens, max(c.Limit.sampleSize(ampleRoom)/3, 1))
	} else {
		// What a rough sample misses is never repaid, so it errs toward the limit.
		chance += WholeShare / 4
	}
	if tokens = max(tokens, c.Need); k.chance(chance * c.Need / tokens) {
		l.used, l.met = l.used+tokens, l.met+tokens*WholeShare/min(room, WholeShare)
		n.sendSoon(k, l, nowUS)
	}
}

// defers reports whether a batch may leave out a ceiling's debt.
func (s *step) defers(l *Lease) bool {
	return l.unasked && l.journaled > 0 && l.unanswered == 0 && since(l.owingUS, s.nowUS) < deferUS-batchUS &&
		s.spendsFirst(s.nowUS) && !s.leaving.Load()
}

// leftIsUnknown reports whether nodes may be spending a limit first, so that not even its shard knows what is left.
func (k *link) leftIsUnknown(c *Claim, nowUS int64) bool {
	switch l := c.Lease; {
	case c.Refused || !k.spendsFirst(nowUS) || !l.suitsSpendingFirst():
		return false
	case c.Limit.Kind == Rate:
		return !k.watched(l).AskFirst
	default:
		return c.Limit.Size >= k.list.leastSize(l.key.ID) && k.standby.share(l, nowUS) >= unaskedPart
	}
}
