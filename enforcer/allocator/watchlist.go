package allocator

// A shard tells all nodes of its few rates that are near their limits: its watchlist. A node that must decide a
// request without an answer can then tell a caller that floods from one that is far below its limit, though it
// has met neither. It decides so when its shard is slow or out of reach (ration.go), and by choice
// when the shard says that asking first costs too much (unasked.go).

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// MaxWatched bounds a watchlist. A shard with more keys near their limits lists the nearest, and has nodes ask first.
	MaxWatched = 1024

	// A rate is listed once its demand is listFrom of it, and until that falls below listUntil.
	// One that is asked for less than leastDemand a second cannot pass its limit by much before a node hears so.
	listFrom, listUntil = 0.4, 0.3
	leastDemand         = 2
	// ampleRoom is that of a rate which is not listed, and the most that any has.
	ampleRoom = 2 * WholeShare
	// steerSeconds is how long a key's room takes to bring its bucket to the level aimed at. Less would
	// overcorrect, since nodes hear of a change within a second.
	steerSeconds = 2
	// cautionUS is how long a sampled rate aims at a higher level, once it has gone over its limit.
	cautionUS = 15 * secondUS
	// erraticUS is how long nodes ask first for a rate whose demand leaps about. Chance can follow only a steady one.
	erraticUS = minuteUS

	// A short list is revised every reviseUS, and a long one every second. A flood is announced at once, but
	// at most every announceUS.
	reviseUS   = 250 * millisecondUS
	announceUS = 20 * millisecondUS
	// learningUS is how long a new owner needs to have heard every node's demand.
	learningUS = 2 * secondUS

	// Nodes spend first if there are at least crowdNodes, and their number times the claims a second
	// that could be spent first is at least crowdClaims. They go on for crowdUS after that was last so.
	crowdNodes, crowdClaims = 16, 25_000
	crowdUS                 = 3 * renewCallUS
	// ceilingsEveryUS is how often the ceilings are looked over for [Watchlist.LeastSize].
	ceilingsEveryUS = 5 * secondUS
)

// watch is a rate's place on its shard's watchlist.
type watch struct {
	demand
	listed bool
	// sampled says that nodes spend the rate first. It has been about at its limit, or over it, since overUS.
	sampled bool
	overUS  int64
	// room is what the nodes were last told.
	room            int64
	askFirstUntilUS int64
	// usual is the demand of a second or two ago, as a part of the rate. It stands still while nodes are absent.
	usual, nextUsual float64
}

// watchlist is a shard's side of it.
type watchlist struct {
	list     Watchlist
	listed   []*account
	watchers []*peer // the nodes that are told of the list, in an order that is the same in every run
	rare     demand  // claims that could be spent first
	// Nodes may spend first until crowdedUS.
	crowdedUS int64

	beganUS, revisedUS, announcedUS, ceilingsUS int64
	announcing                                  bool
}

func (l *Limit) perSecond() float64 { return float64(l.Rate) * secondUS / float64(l.PerUS) }

// secondsWorth is the most tokens that a rate has both in its burst and in a second's refill.
func (l *Limit) secondsWorth() float64 { return min(float64(l.Size), l.perSecond()) }

func (l *Limit) refillsSlowly() bool { return (&bucket{}).untilUS(l, l.Size) > slowUS }

// roomNow is the part of its demand that a rate can admit, in millionths. It aims at a bucket that is neither
// empty, where chance would take the rate past its limit, nor full, where tokens would be lost.
func (a *account) roomNow(nowUS int64) int64 {
	rate, demand := a.limit.perSecond()*(1-a.reserved), max(a.perSecond(nowUS), leastDemand)
	spare := float64(a.level+a.out) - a.limit.secondsWorth()/3
	switch {
	case a.limit.isSmall() && spare < 0 && (demand > rate || a.level < 0):
		spare *= 2 * steerSeconds
	case a.sampled && demand > rate && nowUS-a.overUS < cautionUS: // the samples may have missed some of what emptied the bucket
		spare -= a.limit.secondsWorth() / 2 * min(10*(demand/rate-1), 1)
	}
	// Some requests are always let through, or the shard would not hear when a flood has ended.
	affordable := max(rate+spare/steerSeconds, rate/10)
	return int64(min(max(WholeShare*affordable/demand, 1), ampleRoom))
}

// grain is about how many tokens of the rate's demand one report stands for.
func (s *Shard) grain(a *account) float64 {
	if !s.list.SpendFirst {
		return float64(a.limit.sampleSize(ampleRoom)) // leases report in lumps too
	}
	return float64(a.limit.sampleSize(a.room)) * WholeShare / float64(min(a.room, WholeShare))
}

// noteDemand takes what an ask says of a rate's demand, after the ask has been granted.
// If the bucket is running dry and the nodes believe that there is much more room, they are told at once.
func (s *Shard) noteDemand(a *account, ask *Ask, nowUS int64) {
	if a.recentUS == 0 {
		a.recentUS, a.room = nowUS, ampleRoom // the first request only starts the clock
	} else {
		a.recent += float64(ask.Met)
	}
	if s.list.Partial {
		usual := float64(ask.Usual) / WholeShare
		a.usual, a.nextUsual = max(a.usual, usual), max(a.nextUsual, usual)
		if usual >= listFrom && !a.listed {
			a.tokens, a.spanUS = a.tokens+usual*a.limit.perSecond(), a.spanUS+secondUS
			s.enlist(a)
		}
	}
	if half := a.limit.secondsWorth() / 2; float64(a.level+a.out) >= half {
		if s.list.SpendFirst && a.tokens+a.recent >= half && a.perSecond(nowUS) >= a.limit.perSecond() {
			s.enlist(a) // the sooner it is sampled finely, the less is missed
		}
		return
	}
	if a.tokens+a.recent < 2*leastDemand || a.perSecond(nowUS) < leastDemand {
		return
	}
	switch room, told := a.roomNow(nowUS), min(a.room, WholeShare); {
	case a.listed && a.sampled && nowUS >= a.askFirstUntilUS && a.surges(s.grain(a), nowUS):
		a.fold(s.grain(a), nowUS)
		a.room, a.askFirstUntilUS, s.announcing = a.roomNow(nowUS), nowUS+erraticUS, true
	case !a.listed || 2*room < told || a.room == ampleRoom && room < WholeShare:
		a.fold(s.grain(a), nowUS)
		s.enlist(a)
		forUS := int64(secondUS)
		if calmUS := nowUS - a.askFirstUntilUS; calmUS > steerSeconds*secondUS && calmUS < erraticUS { // it has flooded before
			forUS = erraticUS
		}
		a.room, a.askFirstUntilUS, s.announcing = a.roomNow(nowUS), max(a.askFirstUntilUS, nowUS+forUS), true
	case a.limit.isSmall() && ask.Used > ask.Granted-ask.Returned && room < told*4/5:
		s.announcing = true // its nodes are deciding without answers, and a few requests are much of its burst
	}
}

func (s *Shard) enlist(a *account) {
	if !a.listed {
		a.listed, s.listed = true, append(s.listed, a)
	}
}

// tickDemand is a rate's part of a tick.
func (s *Shard) tickDemand(a *account, nowUS int64) {
	a.fold(s.grain(a), nowUS)
	demand := a.perSecond(nowUS)
	part := demand / a.limit.perSecond()
	if s.list.Partial {
		a.usual, a.nextUsual = max(a.usual, part), max(a.nextUsual, part)
	} else if s.absent == 0 {
		a.usual, a.nextUsual = a.nextUsual, part
	}
	switch {
	case len(a.holders) == 0 || a.reserved == 0 && !s.list.Partial && (demand < leastDemand*listUntil/listFrom || part < listUntil && a.askFirstUntilUS < nowUS):
		if a.listed {
			a.listed, a.room, a.reserved, a.overUS = false, ampleRoom, 0, 0
			s.listed = slices.DeleteFunc(s.listed, func(other *account) bool { return other == a })
		}
	case demand >= leastDemand && part >= listFrom && a.spanUS >= secondUS:
		s.enlist(a)
	}
}

// serveWatch takes the watchlist's part of a call, after its asks, and returns that of the reply.
func (s *Shard) serveWatch(p *peer, ask *WatchAsk, nowUS int64) Watchlist {
	if ask.Version == 0 {
		return Watchlist{}
	}
	if !p.watches {
		p.watches, s.watchers = true, append(s.watchers, p)
		s.greeted++
	}
	s.expected = max(s.expected, ask.Nodes)
	s.rare.recent += float64(ask.Rare)
	s.reviewWatchlist(nowUS)
	if ask.Version == s.list.Version {
		return Watchlist{}
	}
	return s.list
}

// tickWatchlist reports whether there is anything to watch.
func (s *Shard) tickWatchlist(nowUS int64) bool {
	s.rare.fold(1, nowUS)
	s.reviewWatchlist(nowUS)
	s.remindAbsent(nowUS)
	return s.list.SpendFirst || len(s.list.Rates) > 0
}

// reviewWatchlist revises the list if that is due. Nodes get it with their next calls, unless it cannot wait
// or they have had no reason to call.
func (s *Shard) reviewWatchlist(nowUS int64) {
	everyUS := min(max(int64(len(s.listed))*10*millisecondUS, reviseUS), secondUS)
	announce := s.announcing && nowUS-s.announcedUS >= announceUS
	if !announce && nowUS-s.revisedUS < everyUS {
		return
	}
	s.countAbsent(nowUS)
	last := s.list
	s.revise(nowUS)
	if !last.keepsCalling() && s.list.keepsCalling() {
		announce, s.calledUS = true, nowUS
	}
	if announce || s.list.SpendFirst != last.SpendFirst {
		s.announcing, s.announcedUS = false, nowUS
		for _, p := range s.watchers {
			s.pushWatchlist(p)
		}
	}
}

func (s *Shard) pushWatchlist(p *peer) {
	s.push = Reply{Shard: s.id, Fence: s.fence, Seq: p.seq, Grants: s.push.Grants[:0], Right: s.offerTo(p.rightID), Watchlist: s.list}
	s.send(p.name, &s.push)
}

func (s *Shard) revise(nowUS int64) {
	nodes, last := float64(len(s.watchers)), s.list
	if nodes >= crowdNodes && nodes*s.rare.perSecond(nowUS) >= crowdClaims {
		s.crowdedUS = nowUS + crowdUS
	}
	next := Watchlist{
		Version: last.Version, SpendFirst: nowUS < s.crowdedUS && len(s.listed) <= MaxWatched, Partial: nowUS-s.beganUS < learningUS,
		Ceilings: last.Ceilings, LeastSize: last.LeastSize,
	}
	for _, a := range s.listed {
		a.refill(nowUS)
		a.reserve(s.absentPart(a, nowUS), nowUS)
		// Leases are more exact than chance, and cheap where each node meets the key several times a second.
		leased := a.limit.perSecond() >= 2*nodes && a.perSecond(nowUS) > 0.7*a.limit.perSecond()
		if a.perSecond(nowUS) < 0.9*a.limit.perSecond() || a.overUS == 0 {
			a.overUS = nowUS
		}
		a.sampled = next.SpendFirst && !leased && !a.limit.isSmall()
		a.room = a.roomNow(nowUS)
		next.Rates = append(next.Rates, WatchedRate{
			ID: a.key.ID, Room: a.room, Usual: int64(WholeShare * min(a.usual, WholeShare)), AskFirst: leased || nowUS < a.askFirstUntilUS,
		})
	}
	if len(next.Rates) > MaxWatched {
		slices.SortStableFunc(next.Rates, func(a, b WatchedRate) int { return cmp.Compare(a.Room, b.Room) })
		next.Rates = next.Rates[:MaxWatched]
	}
	slices.SortFunc(next.Rates, func(a, b WatchedRate) int { return compareIDs(a.ID, b.ID) })
	if s.id.Global() && next.SpendFirst && (!last.SpendFirst || next.Partial || nowUS-s.ceilingsUS >= ceilingsEveryUS) {
		next.Ceilings, next.LeastSize = s.spentCeilings()
		s.ceilingsUS = nowUS
	}
	if next.SpendFirst != last.SpendFirst || next.Partial != last.Partial || next.LeastSize != last.LeastSize ||
		!slices.Equal(next.Rates, last.Rates) || !slices.Equal(next.Ceilings, last.Ceilings) {
		next.Version++
	}
	s.list, s.revisedUS = next, nowUS
}

// spentCeilings works out [Watchlist.LeastSize], and lists the ceilings for which it is too little.
func (s *Shard) spentCeilings() (listed []WatchedCeiling, leastSize int64) {
	var spent []WatchedCeiling
	smallest := int64(maxDebt)
	add := func(e Saved) {
		if e.Size < int64(len(s.watchers))*unaskedPart*4 || s.adjustmentOf[e.Key] != nil || e.Size >= balanceBase {
			return // no node's part of it is a whole token, or it is on a meter and never spent first
		}
		if smallest = min(smallest, e.Size); e.UpTo < e.Size {
			// A power of two changes seldom, and four times leaves room for what is spent until the next look.
			spent = append(spent, WatchedCeiling{e.ID, min(e.Size, 1<<bits.Len64(uint64(4*min(max(e.Amount, 0), maxDebt))))})
		}
	}
	for _, a := range s.active {
		add(a.entry())
	}
	for _, e := range s.dormant {
		add(e)
	}
	spent = slices.DeleteFunc(spent, func(c WatchedCeiling) bool { return c.LeastSize <= smallest })
	slices.SortFunc(spent, func(a, b WatchedCeiling) int { return cmp.Compare(b.LeastSize, a.LeastSize) })
	if leastSize = smallest; len(spent) > MaxWatched {
		leastSize = spent[MaxWatched].LeastSize
		spent = slices.DeleteFunc(spent, func(c WatchedCeiling) bool { return c.LeastSize <= leastSize })
	}
	// Of a ceiling's periods, the one that needs most comes first and is the one that a node finds.
	slices.SortStableFunc(spent, func(a, b WatchedCeiling) int { return compareIDs(a.ID, b.ID) })
	return spent, leastSize
}

func compareIDs(a, b rules.ID) int { return cmp.Or(cmp.Compare(a.Hi, b.Hi), cmp.Compare(a.Lo, b.Lo)) }
