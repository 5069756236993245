package allocator

import (
	"math"
	"slices"
)

// Step sends the calls that are due, and returns when it is next due, or [Never].
// send is called under a lock, and must neither block nor keep the call.
func (n *Node) Step(nowUS int64, send func(*Call)) (nextUS int64) {
	nextUS = Never
	for i := range n.links {
		k := &n.links[i]
		// A due time that is further off than any timer was set before the clock stepped back, so the link
		// runs now.
		if dueUS := k.nextUS.Load(); dueUS <= nowUS || dueUS != Never && dueUS > nowUS+2*batchUS {
			s := step{Node: n, link: k, nowUS: nowUS, send: send}
			s.run()
		}
		nextUS = min(nextUS, k.nextUS.Load())
	}
	return nextUS
}

// step is one turn of one link.
type step struct {
	*Node
	*link
	nowUS int64
	send  func(*Call)
}

func (s *step) run() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.call = Call{Shard: s.id, Fence: s.fence, Snapshot: s.snapshot.Load(), Asks: s.call.Asks[:0], Loads: s.call.Loads[:0]}
	s.latestUS = max(s.latestUS, s.nowUS)
	s.call.ClockUS, s.call.LatestUS = s.nowUS, s.latestUS
	down, greet, firstSeq := s.down(s.nowUS), false, s.seq+1
	nextUS := int64(Never)
	if !down && s.connected {
		nextUS = s.tendShelf()
	}
	if s.sendAll || s.rollCall || s.nowUS >= s.nextBatchUS() || since(s.batchedUS, s.nowUS) == math.MaxInt64 {
		// A regional shard learns from these calls who its nodes are, and which of them are missing.
		greet = s.sendAll && !s.id.Global() || s.mustCall() || s.rollCall
		s.batch(down)
	}
	if !down && s.connected {
		if nextUS = min(nextUS, s.sendUrgent()); s.rollCall {
			s.call.BatchFrom = firstSeq
		}
	}
	s.rollCall = false
	probe := s.unanswered > 0 && since(s.sentUS, s.nowUS) >= probeUS
	if len(s.call.Asks)+len(s.call.Loads) > 0 || s.connected && (probe || !down && (greet || s.rightIsDue())) {
		s.flush()
	}
	if len(s.all) > 0 || s.standby != nil || s.connected && (s.mustCall() || s.unanswered > 0) || slices.ContainsFunc(s.gauges, (*Gauge).isBusy) {
		nextUS = min(nextUS, s.nextBatchUS())
		if s.connected && s.unanswered > 0 {
			nextUS = min(nextUS, s.sentUS+probeUS)
		}
	}
	s.nextUS.Store(nextUS)
}

// batch reports every lease that the shard should hear of, and forgets those that are no longer needed.
func (s *step) batch(down bool) {
	kept := s.all[:0]
	for _, l := range s.all {
		l.advance(&l.limit, s.nowUS)
		l.unasked = l.unasked || s.stopsLeasing(l, s.nowUS)
		spare := s.spare(l)
		l.giveBack(l.waiting + min(l.target, spare))
		if down {
			s.standby.keepDebt(l, s.nowUS)
		}
		busy := l.balance() != 0 || l.open > 0 || l.waiting > 0 || l.hasNews()
		if !s.rollCall && s.shelve(l) || s.done(l, busy, down) {
			l.live.Store(false)
			s.standby.forget(l, s.nowUS)
			delete(s.leases, l.key)
			continue
		}
		kept = append(kept, l)
		if s.connected && !down && (busy && (s.rollCall || !s.defers(l)) || !l.unasked && (l.warm && l.demand+l.lastDemand > 0 || s.sendAll)) {
			s.add(l, spare)
		}
	}
	clear(s.all[len(kept):])
	s.all, s.batchedUS, s.sendAll = kept, s.nowUS, s.sendAll && down && s.connected
	if s.standby != nil {
		s.standby.tick(s.name, s.leaving.Load(), s.nowUS)
	}
	for _, g := range s.gauges {
		if !g.isBusy() {
			continue
		}
		if load := g.report(s.nowUS); s.connected && !down {
			s.call.Loads = append(s.call.Loads, load)
		}
	}
}

func (s *step) spare(l *Lease) int64 {
	if s.leaving.Load() {
		return 0
	}
	return l.spareWanted(s.nowUS)
}

// done reports whether forgetting a lease loses nothing.
func (s *step) done(l *Lease, busy, down bool) bool {
	switch {
	case since(l.wantedUS, s.nowUS) < idleUS || l.open > 0 || l.waiting > 0:
		return false
	case l.limit.Kind == Ceiling:
		return l.journaled == 0 && (!busy || down && l.granted == 0) || s.nowUS > l.limit.ExpiresUS
	case down && l.rationed:
		// A new lease would start with a new allowance.
		return since(l.wantedUS, s.nowUS) > (&bucket{}).untilUS(&l.limit, l.limit.Size+Advance*s.nodes)
	case l.static && l.limit.Kind == Rate && l.left() < l.limit.Size/2 && since(l.wantedUS, s.nowUS) < keepStaticUS:
		return false
	}
	return !busy || down
}

// sendUrgent returns when the first of the leases that stay urgent is due again.
func (s *step) sendUrgent() (nextUS int64) {
	nextUS = Never
	kept := s.queue[:0]
	for _, l := range s.queue {
		l.urgent = l.urgent && l.Live()
		if l.urgent && l.dueUS(s.nowUS) <= s.nowUS {
			s.add(l, s.spare(l))
		}
		l.queued = l.urgent
		if l.queued {
			kept, nextUS = append(kept, l), min(nextUS, l.dueUS(s.nowUS))
		}
	}
	clear(s.queue[len(kept):])
	s.queue = kept
	return nextUS
}

func (s *step) add(l *Lease, spare int64) {
	if l.journaled > 0 && l.waiting == 0 {
		s.resize(l) // the shard takes the size to be that of the node's snapshot, and no request may have met it under that
	}
	s.call.Asks = append(s.call.Asks, l.ask(s.seq+1, s.fence, spare, s.nowUS))
	if l.limit.Kind == Rate {
		s.brief(&s.call.Asks[len(s.call.Asks)-1], l)
	}
	l.urgent = l.waiting > 0 // a lost call is resent early only if a request is waiting for it
	if len(s.call.Asks) == MaxAsks {
		s.flush()
	}
}

func (s *step) flush() {
	s.unanswered++
	if s.unanswered == 1 {
		s.silentUS = s.nowUS
	}
	s.seq++
	s.call.Seq, s.call.Right, s.call.Watch, s.sentUS = s.seq, s.askForRight(), s.watchAsk(), s.nowUS
	s.send(&s.call)
	s.call.Asks, s.call.Loads = s.call.Asks[:0], s.call.Loads[:0]
}
