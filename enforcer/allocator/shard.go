package allocator

import (
	"math"
	"slices"
	"strings"
)

const (
	// maxKeys is the most keys that a shard keeps before it turns away unlisted ones.
	maxKeys = 1 << 18
	// forgetNodeUS is how long a shard guards against a silent node's delayed calls.
	forgetNodeUS = 3600 * secondUS
	sweepUS      = 60 * secondUS
)

// Shard is one owner's counts of the keys of one shard. It is not safe for concurrent use.
type Shard struct {
	id    ShardID
	fence uint64
	send  func(node string, r *Reply)

	accounts map[Key]*account
	active   []*account    // in an order that is the same in every run
	dormant  map[Key]Saved // keys that nobody holds, and that are not as good as new
	holders  map[holding]*holder
	peers    map[string]*peer
	services map[string]*service
	sweptUS  int64
	nowUS    int64 // as last given

	adjustments
	rights
	withdrawals
	watchlist
	absence
	recounts
	losses

	unsaved    []*account
	saveIsLate bool // a node is waiting for it

	reply, push Reply // reused, to avoid allocating
	asks        int64 // since the last tick
	tickedUS    int64
	stats       Stats
}

// peer is a node, as one shard knows it.
type peer struct {
	name   string
	seenUS int64
	// floor is the last call about a lease that has been forgotten. An earlier one
	// that arrives late must not bring the lease back, with its counts of that time.
	floor   uint64
	holders int
	// The right that its last call named, and that call.
	rightID, rightSeq uint64
	reports
	seq     uint64 // of its last call
	watches bool   // it is one of the shard's watchers
}

type holding struct {
	*account
	*peer
}

// NewShard returns the owner of a shard under a fence that no other has had, with
// what its earlier owners saved. send must neither block nor keep the reply.
func NewShard(id ShardID, fence uint64, saved State, nowUS int64, send func(node string, r *Reply)) *Shard {
	s := &Shard{
		id: id, fence: fence, send: send, sweptUS: nowUS, tickedUS: nowUS, nowUS: nowUS,
		accounts: map[Key]*account{}, dormant: make(map[Key]Saved, len(saved.Entries)), holders: map[holding]*holder{},
		peers: map[string]*peer{}, services: map[string]*service{}, rights: rights{rightsByID: map[uint64]*right{}},
	}
	s.watchlist = watchlist{list: Watchlist{Version: noWatchlist + 1, Partial: true}, rare: demand{recentUS: nowUS}, beganUS: nowUS, revisedUS: nowUS}
	for _, entry := range saved.Entries {
		s.dormant[entry.Key] = entry
	}
	s.loadAdjustments(saved.Adjustments)
	if id.Global() {
		s.ownedSinceUS = nowUS
		s.loadWithdrawals(saved.Entries)
		s.loadLosses(saved)
	}
	for _, r := range saved.Rights {
		s.addRight(r, nowUS)
	}
	for i := range saved.Adjustments {
		s.applyAdjustment(saved.Adjustments[i].Key)
	}
	return s
}

// Serve answers a node's call, unless it is meant for another owner.
func (s *Shard) Serve(node string, c *Call, nowUS int64) {
	if c.Fence != s.fence {
		return
	}
	p := s.peers[node]
	if p == nil {
		p = &peer{name: strings.Clone(node)}
		s.peers[p.name] = p
	}
	p.seenUS, p.seq, s.nowUS = nowUS, max(p.seq, c.Seq), nowUS
	s.takeLaterExtras()
	s.serveRight(p, c, nowUS)
	s.reply = Reply{Shard: s.id, Fence: s.fence, Seq: c.Seq, Grants: s.reply.Grants[:0], Levels: s.reply.Levels[:0]}
	for i := range c.Asks {
		if grant, ok := s.serveAsk(p, c, &c.Asks[i], nowUS); ok {
			s.reply.Grants = append(s.reply.Grants, grant)
		}
	}
	for i := range c.Loads {
		s.reply.Levels = append(s.reply.Levels, s.serveLoad(p, &c.Loads[i], nowUS))
	}
	s.reply.Watchlist = s.serveWatch(p, &c.Watch, nowUS)
	p.hear(c, nowUS)
	s.asks, s.reply.Right = s.asks+int64(len(c.Asks)), s.offerTo(p.rightID)
	s.send(p.name, &s.reply)
}

func (s *Shard) serveAsk(p *peer, c *Call, ask *Ask, nowUS int64) (_ Grant, answered bool) {
	if shardOf(ask.ID, ask.Kind) != s.id {
		return Grant{}, false
	}
	a := s.open(ask, nowUS)
	if a == nil {
		return Grant{Key: ask.Key, Full: true}, true
	}
	h := s.holders[holding{a, p}]
	if h == nil && c.Seq <= p.floor || h != nil && c.Seq <= h.seq || ask.Kind != a.limit.Kind {
		return Grant{}, false
	}
	if h != nil && h.born != ask.Born {
		s.drop(a, h)
		h = nil
	}
	if h == nil {
		h = a.adopt(p, ask)
		s.holders[holding{a, p}] = h
	}
	if a.asks++; a.subject.Policy == "" { // a debt from before a restart comes with no subject
		a.subject = ask.Subject.clone()
	}
	snapshot := c.Snapshot
	if ask.Subject.Policy == "" { // and with the limit of that time
		snapshot = 0
	}
	a.updateLimit(&ask.Limit, snapshot, nowUS)
	if a.limit.Kind == Ceiling {
		s.noteUse(a, h, c, ask)
	}
	level, mayReturn := a.level, a.mayReturn
	a.applyAsk(h, ask, c.Seq, nowUS)
	g := s.grant(a, h)
	switch {
	case a.limit.Kind == Rate:
		s.noteDemand(a, ask, nowUS)
	case a.isBlocked && !g.Pending && (a.level > level || a.mayReturn < mayReturn):
		s.regrant(a)
	}
	if level <= 0 && a.level > 0 && a.limit.Kind == Ceiling && a.subject.Meter != "" {
		s.tellHolders(a, h) // they refuse by themselves while they believe that nothing is left
	}
	// Only a node with a right has any use for a pending grant, or knows what one is.
	return g, !g.Pending || c.Right.ID != 0
}

// grant answers a holder's last ask, and starts what a pending answer waits for.
func (s *Shard) grant(a *account, h *holder) Grant {
	if a.limit.Kind == Ceiling {
		s.withdrawIfDue(a)
		s.updateHeld(a)
	}
	g := a.grant(h)
	if a.limit.Kind == Ceiling {
		s.prepare(a, h)
	}
	if a.limit.Kind != Rate && (a.free() < a.out || h.awaits >= theStandby) && a.targets > 0 {
		s.recall(a, h)
	}
	return g
}

// prepare makes more of a ceiling ready to be granted.
func (s *Shard) prepare(a *account, h *holder) {
	if h.awaits == theStore || a.escrowIsLow() {
		s.saveIsLate = true
		s.markUnsaved(a)
	}
	if s.withdrawIfDue(a); h.awaits == theStandby && h.need > a.free()+a.out || h.awaits == theStore && a.free() < 0 {
		s.withdraw(a)
	}
	if h.awaits >= theStandby && !a.isBlocked {
		a.isBlocked, s.blocked = true, append(s.blocked, a)
	}
	s.hurry(a)
}

// regrant answers those of a ceiling's pending asks that now can be, or whose debts are now stored.
func (s *Shard) regrant(a *account) {
	s.updateHeld(a)
	for _, h := range a.holders {
		if awaited := h.awaits; awaited != nothing {
			if g := s.grant(a, h); !g.Pending || h.peer.rightID != 0 && awaited == theStore && h.awaits != theStore {
				s.pushGrant(h, g)
			}
		}
	}
	s.hurry(a)
}

// recall asks for the spare tokens of a limit that is running out, so that all of
// it can be used before the holders' next batches.
func (s *Shard) recall(a *account, except *holder) {
	for _, h := range a.holders {
		if h.target > 0 && h != except && h.awaits == nothing {
			a.setTarget(h, 0)
			s.pushGrant(h, a.currentGrant(h))
		}
	}
}

// tellHolders tells the nodes what is left of a ceiling, when that has changed by none of their doing.
func (s *Shard) tellHolders(a *account, except *holder) {
	for _, h := range a.holders {
		if h != except && h.weight > 0 && h.awaits == nothing {
			if a.free() < a.out {
				a.setTarget(h, 0)
			}
			s.pushGrant(h, a.currentGrant(h))
		}
	}
}

func (s *Shard) pushGrant(h *holder, g Grant) {
	s.push = Reply{Shard: s.id, Fence: s.fence, Seq: h.seq, Grants: append(s.push.Grants[:0], g), Right: s.offerTo(h.peer.rightID)}
	s.send(h.peer.name, &s.push)
}

// open returns the key's account, or nil if there is no room for it.
func (s *Shard) open(ask *Ask, nowUS int64) *account {
	if a := s.accounts[ask.Key]; a != nil {
		return a
	}
	if _, known := s.dormant[ask.Key]; !known && ask.Subject.Unlisted && len(s.accounts)+len(s.dormant) >= maxKeys {
		return nil
	}
	a := s.wakened(ask.Key, &ask.Limit, nowUS)
	delete(s.dormant, ask.Key)
	s.accounts[ask.Key], s.active = a, append(s.active, a)
	return a
}

// wakened returns the account that a key without one would get.
func (s *Shard) wakened(key Key, limit *Limit, nowUS int64) *account {
	a := newAccount(key, limit, nowUS)
	if saved, known := s.dormant[key]; known {
		a.restore(saved, nowUS)
	}
	if adjustment := s.adjustmentOf[key]; adjustment != nil {
		a.adjust(adjustment, nowUS)
	}
	return a
}

func (s *Shard) drop(a *account, h *holder) {
	a.drop(h)
	h.peer.floor = max(h.peer.floor, h.seq)
	delete(s.holders, holding{a, h.peer})
}

// Tick writes off the leases of silent nodes, and puts away keys that nobody holds.
// Call it every second. It reports false if nothing is left to do until the next call.
func (s *Shard) Tick(nowUS int64) (busy bool) {
	s.nowUS = nowUS
	s.takeLaterExtras()
	asks := map[string]int64{}
	s.active = slices.DeleteFunc(s.active, func(a *account) bool {
		if a.asks > 0 {
			asks[a.subject.owner()] += a.asks
			a.asks = 0
		}
		return s.tickAccount(a, nowUS)
	})
	for name, svc := range s.services {
		if !svc.tick(nowUS) {
			delete(s.services, name)
		}
	}
	s.saveSilentRights(silentRightUS)
	s.divideStandby(nowUS)
	s.releaseStandby()
	s.updateStats(asks, nowUS)
	if nowUS-s.sweptUS >= sweepUS {
		s.sweep(nowUS)
	}
	return s.tickWatchlist(nowUS) || len(s.active)+len(s.services)+len(s.allRights) > 0
}

// tickAccount drops an account's silent holders. If none is left, it makes the account dormant and reports
// true.
func (s *Shard) tickAccount(a *account, nowUS int64) bool {
	a.refill(nowUS)
	expired := a.limit.Kind == Ceiling && nowUS > a.limit.ExpiresUS
	for i := len(a.holders) - 1; i >= 0; i-- {
		switch h := a.holders[i]; {
		case nowUS-h.heardUS < silenceUS:
		case a.limit.Kind == Ceiling && h.outstanding() > 0 && !expired:
			a.markSilent(h) // it stays until it returns its tokens, or its stream ends
		default:
			s.drop(a, h)
		}
	}
	if a.limit.Kind == Rate {
		s.tickDemand(a, nowUS)
	}
	if a.needsSaving(nowUS) {
		s.markUnsaved(a)
	}
	if len(a.holders) > 0 || a.unsaved || a.saving || (a.queued || a.inRound) && !expired {
		return false
	}
	delete(s.accounts, a.key)
	if entry := a.dormantEntry(); entry.ExpiresUS > nowUS {
		s.dormant[a.key] = entry
	}
	return true
}

func (s *Shard) sweep(nowUS int64) {
	s.sweptUS = nowUS
	for key, entry := range s.dormant {
		if entry.ExpiresUS <= nowUS {
			delete(s.dormant, key)
		}
	}
	s.withdrawn = slices.DeleteFunc(s.withdrawn, func(w Withdrawal) bool { return w.ExpiresUS <= nowUS })
	s.sweepLosses()
	s.sweepAdjustments()
	for name, p := range s.peers {
		if p.holders == 0 && nowUS-p.seenUS > forgetNodeUS {
			s.Forget(name)
			delete(s.peers, name)
		}
	}
}

// Stats is a shard's load in the second before its last tick.
type Stats struct {
	Keys          int   `json:"keys"`
	Leases        int   `json:"leases"`
	AsksPerSecond int64 `json:"asks_per_second"`
	// Top is the tenant, or "rule:" and the id of a shared rule, with the most asks.
	Top              string `json:"top"`
	TopAsksPerSecond int64  `json:"top_asks_per_second"`
}

// Stats returns the shard's load.
func (s *Shard) Stats() Stats { return s.stats }

func (s *Shard) updateStats(asks map[string]int64, nowUS int64) {
	perSecond := func(n int64) int64 {
		return int64(math.Round(float64(n) * secondUS / float64(max(nowUS-s.tickedUS, 1))))
	}
	top := ""
	for owner, n := range asks {
		if n > asks[top] || n == asks[top] && owner < top {
			top = owner
		}
	}
	s.stats = Stats{
		Keys: len(s.accounts) + len(s.dormant), Leases: len(s.holders),
		AsksPerSecond: perSecond(s.asks), Top: top, TopAsksPerSecond: perSecond(asks[top]),
	}
	s.asks, s.tickedUS = 0, nowUS
}
