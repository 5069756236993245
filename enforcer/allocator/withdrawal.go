package allocator

import (
	"cmp"
	"slices"
	"sort"
)

const (
	// MaxWithdrawals bounds those in one reply.
	MaxWithdrawals = 4096
	// hurryUS is how often a shard may press the nodes to confirm withdrawals.
	hurryUS = 100 * millisecondUS
)

// Withdrawal takes away the standby of one ceiling, so that all of it can be granted.
type Withdrawal struct {
	Key
	// Number orders a shard's withdrawals, through all its owners.
	Number uint64
	// UpTo is how much of the ceiling the shard may now grant. If the ceiling is raised past that, the rest has a standby again.
	UpTo      int64
	ExpiresUS int64
}

// withdrawals is a shard's list of them. Nodes are told only of those that the store has.
type withdrawals struct {
	withdrawn           []Withdrawal // by number
	numbered, published uint64
	blocked             []*account // some holder waits for their standby, or for other holders' tokens
}

// heldBack is the part of a ceiling's level that nodes may yet spend as its standby.
type heldBack struct {
	// upTo is what the shard means to withdraw. withdrawnUpTo and withdrawal are what the store has of that.
	upTo, withdrawnUpTo int64
	withdrawal          uint64

	held      int64
	heldAt    heldBasis
	isBlocked bool
}

// heldBasis is all that held was worked out from.
type heldBasis struct {
	rightsChanged, withdrawal uint64
	standby, fullStandby      int64
}

// free is what can be granted now.
func (a *account) free() int64 { return a.level - a.held }

// fullSize is the amount of which a node that has heard of no withdrawal has a standby.
func (a *account) fullSize() int64 {
	if a.limit.IsBalance() {
		return a.reached
	}
	return a.limit.Size
}

// standbySize is the amount of which the other nodes have one. After a withdrawal, a balance
// has a standby only of later grants.
func (a *account) standbySize() int64 {
	switch {
	case a.withdrawnUpTo >= a.limit.Size:
		return 0
	case a.limit.IsBalance():
		return min(a.reached, a.limit.Size-a.withdrawnUpTo)
	}
	return a.limit.Size
}

// nextNumber goes by the clock, so that numbers rise even after the store is put back to a backup.
func (s *Shard) nextNumber() uint64 {
	s.numbered = max(s.numbered+1, uint64(max(s.nowUS, 0)))
	return s.numbered
}

// loadWithdrawals lists those of the saved entries. It adds one for each ceiling that is debited into its standby
// and has none: its owner died in between, or is of a release that kept no standby. Adjusted ceilings are for [Shard.applyAdjustment].
func (s *Shard) loadWithdrawals(entries []Saved) {
	for _, e := range entries {
		s.numbered = max(s.numbered, e.Withdrawal)
	}
	for _, e := range entries {
		if e.Amount > max(e.Size-standbyOf(e.Size), e.UpTo) && s.adjustmentOf[e.Key] == nil {
			e.UpTo, e.Withdrawal = e.Amount, s.nextNumber()
			s.dormant[e.Key] = e
		}
		if e.Withdrawal != 0 {
			s.withdrawn = append(s.withdrawn, Withdrawal{e.Key, e.Withdrawal, e.UpTo, e.ExpiresUS})
		}
	}
	slices.SortFunc(s.withdrawn, func(a, b Withdrawal) int { return cmp.Compare(a.Number, b.Number) })
	s.published = s.numbered
}

func (s *Shard) withdrawalsAfter(heard uint64) RightOffer {
	rest := s.withdrawn[sort.Search(len(s.withdrawn), func(i int) bool { return s.withdrawn[i].Number > heard }):]
	if len(rest) > MaxWithdrawals {
		return RightOffer{After: heard, Withdrawals: rest[:MaxWithdrawals], Through: rest[MaxWithdrawals-1].Number, More: true}
	}
	return RightOffer{After: heard, Withdrawals: rest, Through: s.published}
}

// withdrawIfDue withdraws a ceiling's standby once half of the ceiling is used. A withdrawal is for good,
// so what a recount may yet give back brings one on only if it leaves too little for the standby.
func (s *Shard) withdrawIfDue(a *account) {
	if a.withdrawalIsDue() {
		s.withdraw(a)
	}
}

func (a *account) canWithdraw() bool { return a.upTo < a.limit.Size && standbyOf(a.fullSize()) > 0 }

func (a *account) withdrawalIsDue() bool {
	return a.canWithdraw() && (a.level < standbyOf(a.standbySize()) || a.halfIsUsed())
}

func (a *account) halfIsUsed() bool {
	left, half := a.level+a.out, a.standbySize()/2
	if left > half || a.doubted || a.inRound {
		return false
	}
	for _, h := range a.holders {
		switch {
		case a.subject.Meter != "": // most of a reservation may come back
			left += h.outstanding() - h.out
		case h.weight == 0: // it is silent, so what it holds is not in out
			left += max(h.unaccounted(), 0)
		}
	}
	return left <= half
}

func (s *Shard) withdraw(a *account) {
	if a.canWithdraw() {
		a.upTo, s.saveIsLate = a.limit.Size, true
		s.chargeShelves(a)
		s.markUnsaved(a)
	}
}

// publish lists a withdrawal that the store has taken, in place of the ceiling's last. A balance has one after each top-up, and none expires.
func (s *Shard) publish(a *account, e *Saved) {
	if i, found := slices.BinarySearchFunc(s.withdrawn, a.withdrawal, func(w Withdrawal, n uint64) int { return cmp.Compare(w.Number, n) }); found && s.withdrawn[i].Key == a.key {
		s.withdrawn = slices.Delete(s.withdrawn, i, i+1)
	}
	a.withdrawnUpTo, a.withdrawal, s.published = e.UpTo, e.Withdrawal, e.Withdrawal
	s.withdrawn = append(s.withdrawn, Withdrawal{e.Key, e.Withdrawal, e.UpTo, e.ExpiresUS})
}

// updateHeld works out how much of a ceiling is held back.
func (s *Shard) updateHeld(a *account) {
	basis := heldBasis{s.rightsChanged, a.withdrawal, standbyOf(a.standbySize()), standbyOf(a.fullSize())}
	if basis == a.heldAt {
		return
	}
	if a.held, a.heldAt = basis.standby, basis; basis.standby == basis.fullStandby {
		return
	}
	for _, r := range s.allRights {
		if r.mayUse(a) {
			a.held += shareOf(r.Fraction, basis.fullStandby) - shareOf(r.Fraction, basis.standby)
		}
	}
}

// mayUse reports whether the right's node may have a debt on a withdrawn ceiling, or may yet make one.
func (r *right) mayUse(a *account) bool {
	return r.confirmed < a.withdrawal && !r.lapsed(lapseUS(&a.limit))
}

// hurry tells the nodes of a withdrawal at once if the ceiling is about to need its standby.
// Otherwise they hear of it with their next calls.
func (s *Shard) hurry(a *account) {
	const aheadSeconds, leastTokens = 4, 16
	if a.held == a.heldAt.standby || a.free() > a.weight/(weightPerToken/aheadSeconds)+leastTokens && !a.isBlocked {
		return
	}
	for _, r := range s.allRights {
		toldLately := r.hurriedTo >= a.withdrawal && s.nowUS-r.hurriedUS < hurryUS
		if r.mayUse(a) && !toldLately && s.nowUS-r.seenUS < liveUS && shareOf(r.Fraction, a.heldAt.fullStandby) > 0 {
			r.hurriedTo, r.hurriedUS = s.published, s.nowUS
			s.pushRight(r)
		}
	}
}

// releaseStandby answers the asks that waited for a right to be confirmed or to end, if they now can be.
func (s *Shard) releaseStandby() {
	s.rightsChanged++
	blocked := s.blocked
	s.blocked = nil
	for _, a := range blocked {
		a.isBlocked = false
		s.regrant(a)
	}
}
