package allocator

// A shard keeps the last [Adjustment] of each of its ceilings. One moves the ceiling's level and leaves its count, which
// is all that is saved, as it is.
//
// A balance's standby is sized by its grants, of which nodes hear through their snapshots and the shard through the
// adjustment, in either order. A node that is behind is covered by [Adjustment.Reached]. One that is ahead has a larger
// share only by a part of the grants that the shard has not heard of, and so cannot hand out.

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// adjustments is a shard's side of them.
type adjustments struct {
	adjustmentOf map[Key]*Adjustment
	// laterUS is no later than the next time at which some Extra changes by itself.
	laterUS int64
}

// adjusted is what an account has taken from its adjustment.
type adjusted struct {
	extra int64
	// reached is the most that any node may take a balance to have been after its last top-up.
	reached int64
}

// most is what a ceiling's count may reach. For other limits it is the size.
func (a *account) most() int64 {
	if a.limit.IsBalance() {
		return a.extra
	}
	return a.limit.Size + a.extra
}

// followsBooks reports whether the ceiling is a prepaid plan's balance, or its included units.
func (a *account) followsBooks() bool {
	return a.limit.IsBalance() || a.subject.Policy == rules.BalancePolicy && schemas.IsGateMeter(a.subject.Meter)
}

func (a *account) adjust(adjustment *Adjustment, nowUS int64) {
	spent := a.spent()
	a.extra = min(max(adjustment.ExtraAt(nowUS), -maxAmount), maxAmount)
	if limit := &adjustment.Limit; a.limit.IsBalance() {
		size := a.limit.Size
		a.limit.Size, a.reached = limit.Size, min(max(adjustment.Reached, limit.Size-limit.Floor), maxAmount)
		a.raiseBalance(size)
	}
	if a.subject.Policy == "" {
		a.subject = adjustment.Subject
	}
	a.notePeriod(&adjustment.Limit)
	if spent < adjustment.Counted { // it was spent before the fleet began, or a node has yet to report it
		spent = min(adjustment.Counted, maxAmount)
		for _, h := range a.holders {
			spent = min(spent+h.outstanding(), maxAmount)
		}
		a.raised = true
		a.doubt()
	}
	a.setSpent(spent)
}

// raiseBalance allows for nodes that know of grants that the adjustment lacks.
func (a *account) raiseBalance(size int64) {
	if more := size - a.limit.Size; more > 0 {
		a.limit.Size, a.reached = size, min(a.reached+more, maxAmount)
	}
}

// noteDebt takes an ask that has a debt on a ceiling, before it is applied.
func (a *account) noteDebt(h *holder, ask *Ask) {
	// Paying the debt frees the node's share again. Until then the shard waits for the adjustment, since
	// going by the node would withdraw the new standby for lack of the money that is on its way.
	if a.limit.IsBalance() {
		a.raiseBalance(ask.Size)
	}
	if a.raised && h.weight == 0 { // the node was out of reach, and its records may have been charged for this debt
		a.doubt()
	}
}

func (s *Shard) loadAdjustments(list []Adjustment) {
	s.adjustments = adjustments{adjustmentOf: make(map[Key]*Adjustment, len(list)), laterUS: Never}
	for _, adjustment := range list {
		s.keepAdjustment(adjustment)
	}
}

func (s *Shard) keepAdjustment(adjustment Adjustment) (kept bool) {
	last := s.adjustmentOf[adjustment.Key]
	if adjustment.Shard() != s.id || adjustment.Limit.ExpiresUS <= s.nowUS || last != nil && last.Version > adjustment.Version {
		return false
	}
	s.adjustmentOf[adjustment.Key] = &adjustment
	s.awaitLater(&adjustment)
	return true
}

func (s *Shard) awaitLater(adjustment *Adjustment) {
	for _, later := range adjustment.Later {
		if later.FromUS > s.nowUS {
			s.laterUS = min(s.laterUS, later.FromUS)
		}
	}
}

// Adjust replaces a ceiling's adjustment, unless the shard has a later version. Nodes that hold the ceiling are told at once.
func (s *Shard) Adjust(adjustment Adjustment, nowUS int64) {
	s.nowUS = nowUS
	if s.takeLaterExtras(); s.keepAdjustment(adjustment) {
		s.applyAdjustment(adjustment.Key)
	}
}

// applyAdjustment brings a ceiling up to date with its adjustment. A dormant one is opened only to withdraw its standby.
func (s *Shard) applyAdjustment(key Key) {
	adjustment, a := s.adjustmentOf[key], s.accounts[key]
	switch {
	case adjustment == nil:
	case a != nil:
		level := a.level
		if a.adjust(adjustment, s.nowUS); a.level != level {
			s.levelMoved(a)
		} else {
			s.withdrawIfDue(a)
		}
	case s.wakened(key, &adjustment.Limit, s.nowUS).withdrawalIsDue():
		s.withdraw(s.open(&Ask{Key: key, Limit: adjustment.Limit, Subject: &Subject{}}, s.nowUS))
	}
}

// levelMoved acts on a change to a ceiling's level that no node has made.
func (s *Shard) levelMoved(a *account) {
	s.withdrawIfDue(a)
	s.updateHeld(a)
	s.tellHolders(a, nil)
	s.regrant(a)
}

// takeLaterExtras applies those whose time has come.
func (s *Shard) takeLaterExtras() {
	if s.nowUS < s.laterUS {
		return
	}
	fromUS := s.laterUS
	s.laterUS = Never
	var due []Key
	for key, adjustment := range s.adjustmentOf {
		s.awaitLater(adjustment)
		if slices.ContainsFunc(adjustment.Later, func(l LaterExtra) bool { return l.FromUS >= fromUS && l.FromUS <= s.nowUS }) {
			due = append(due, key)
		}
	}
	slices.SortFunc(due, func(a, b Key) int { return cmp.Or(compareIDs(a.ID, b.ID), cmp.Compare(a.Period, b.Period)) })
	for _, key := range due {
		s.applyAdjustment(key)
	}
}

func (s *Shard) sweepAdjustments() {
	maps.DeleteFunc(s.adjustmentOf, func(_ Key, a *Adjustment) bool { return a.Limit.ExpiresUS <= s.nowUS })
}
