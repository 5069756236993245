package allocator

// Most ceilings that a node spends first (unasked.go) it meets too seldom for a report to cover more than one request.
// Such a debt is safe as it is, since the journal has it and the standby covers it. So the node forgets the idle
// lease, and keeps the debt on its shelf, where later requests add to it. It reports the debt
//
//   - when it is no longer small, because it has grown, the ceiling was lowered or the node's right has shrunk;
//   - when the ceiling's standby is withdrawn;
//   - when it is old, which bounds the records that are read in its place if the node dies (settle.go);
//   - with all the others, for a roll call, at a stop, and when the node no longer spends first.
//
// A debt that outlasts its ceiling's period is never reported.

import "cmp"

const (
	// A small debt is at most mostShelved, and at most 1/shelvedPart of the node's share. The first bounds
	// what a shard must assume of a dead node's debts, whatever size the ceiling had.
	mostShelved = 16
	shelvedPart = 2 * unaskedPart
	// shelfSize is the most debts on a shelf. A node has one for each global shard.
	shelfSize = 1 << 14

	// A debt is old once the node has spent shelfClaims more claims first with its shard, or after shelfUS.
	// All are old once it has spent none for idleShelfUS, while other nodes may be writing records.
	shelfClaims = 1 << 17
	shelfUS     = 7 * 24 * hourUS
	idleShelfUS = hourUS

	// A shelf is checked after each new snapshot and every minute, since a plan can also change by the clock.
	// It takes checksPerTurn debts at a time, so that no request waits long for the lock.
	checksPerTurn = 512
	checkTurnUS   = 50 * millisecondUS
	// A stopping node keeps up to leavingDebts reports under way.
	leavingDebts  = 4 * MaxAsks
	leavingTurnUS = 5 * millisecondUS
)

// Sizes returns the size that a ceiling has now, or 0 if its subject does not lead to it.
// The node calls it under its own locks.
type Sizes func(key Key, subject *Subject, nowUS int64) int64

// debtAge is when a shelved debt began, by the node's clock and by its shelf's count of claims.
// It is zero for a debt that has not been shelved.
type debtAge struct{ fromUS, claims int64 }

type shelvedDebt struct {
	Spend
	subject Subject
	debtAge
}

// shelf is part of a [standby].
type shelf struct {
	shelved []shelvedDebt // in an order that is the same in every run
	places  map[Key]int
	// shelvedUS is no later than the start of any unpaid debt that has been shelved. It is 0 if there is none.
	shelvedUS int64
	// claims counts those that were spent first, the last of them at claimedUS.
	claims, claimedUS int64
	// wantedUS is when the shard last had nodes spend first.
	wantedUS int64
	// called says that a roll call waits for the shelf to be empty.
	called bool

	// The check that began at checkUS has yet to see the first unchecked debts. Another follows if checkAgain is set.
	checkUS    int64
	unchecked  int
	checkAgain bool
	// smallUnder is the largest fraction under which a debt was last found small, and checkedUnder that of this check.
	smallUnder, checkedUnder int64
}

func (b *standby) isSmall(debt *Spend, nowUS int64) bool {
	return debt.Amount <= min(mostShelved, b.shareOf(debt.Key, &debt.Limit, nowUS)/shelvedPart)
}

// shelfFits reports whether no debt on the shelf is above the node's share.
func (b *standby) shelfFits() bool {
	return len(b.shelved) == 0 || b.smallUnder <= b.Fraction*shelvedPart
}

func (b *standby) owesNothing() bool { return len(b.debtors)+len(b.shelved) == 0 }

// shelve moves the debt of an idle lease to the shelf, if it may. The lease must then be forgotten.
func (s *step) shelve(l *Lease) bool {
	if !s.defers(l) {
		return false
	}
	b, debt := s.standby, Spend{l.key, l.limit, l.journaled}
	idle := since(l.wantedUS, s.nowUS) >= idleUS && l.open == 0 && l.waiting == 0 && !l.queued
	// Otherwise the shard would go on counting tokens or requests as the lease's.
	settled := l.sentUsed+l.sentReturned == l.granted && l.returned == l.sentReturned && l.sentInFlight == 0
	if !idle || !settled || b.called || len(b.shelved) >= shelfSize ||
		debt.Amount != -l.balance() || !b.isSmall(&debt, s.nowUS) || s.sizeOf(l.key, &l.subject, s.nowUS) != l.limit.Size {
		return false
	}
	age := cmp.Or(l.shelved, debtAge{l.owingUS, b.claims})
	b.places[l.key] = len(b.shelved)
	b.shelved = append(b.shelved, shelvedDebt{debt, l.subject, age})
	b.shelvedUS = earlier(b.shelvedUS, age.fromUS)
	b.smallUnder, b.checkedUnder = max(b.smallUnder, b.Fraction), max(b.checkedUnder, b.Fraction)
	l.journaled = 0 // the journal's entry is now the shelf's
	return true
}

// earlier takes 0 for no time.
func earlier(aUS, bUS int64) int64 { return min(cmp.Or(aUS, bUS), cmp.Or(bUS, aUS)) }

// unshelve gives a new lease its key's debt, if the shelf has one.
func (b *standby) unshelve(l *Lease, nowUS int64) {
	if place, found := b.places[l.key]; found {
		debt := b.remove(place)
		b.noteDebt(l, debt.Amount, nowUS)
		l.used, l.shelved = debt.Amount, debt.debtAge
	}
}

func (b *shelf) remove(place int) shelvedDebt {
	debt, last := b.shelved[place], len(b.shelved)-1
	b.shelved[place], b.places[b.shelved[last].Key] = b.shelved[last], place
	b.shelved[last], b.shelved, b.unchecked = shelvedDebt{}, b.shelved[:last], min(b.unchecked, last)
	delete(b.places, debt.Key)
	return debt
}

// reportShelved has the shard told at once of a key's debt, if the shelf has one.
func (n *Node) reportShelved(k *link, key Key, nowUS int64) {
	if place, found := k.standby.places[key]; found {
		debt := k.standby.shelved[place]
		n.sendSoon(k, n.adopt(k, NewLease(key, debt.subject), &debt.Limit, nowUS), nowUS)
	}
}

func (n *Node) sizeOf(key Key, subject *Subject, nowUS int64) int64 {
	if sizes := n.sizes.Load(); sizes != nil {
		return (*sizes)(key, subject, nowUS)
	}
	return 0
}

// callRoll has the node report all that it holds and owes. Its answer waits until the shelf is empty.
func (n *Node) callRoll(k *link, nowUS int64) {
	if b := k.standby; b != nil && len(b.shelved) > 0 {
		b.called = true
		return
	}
	k.rollCall = true
	n.wake(k, nowUS)
}

// tendShelf is the shelf's part of a step in which the shard is within reach. It returns when it is next due.
func (s *step) tendShelf() (nextUS int64) {
	b := s.standby
	if b == nil {
		return Never
	}
	if s.spendsFirst(s.nowUS) {
		b.wantedUS = s.nowUS
	}
	nextUS, reports := s.checkShelf(), 0
	switch {
	case len(b.shelved) == 0:
	case s.leaving.Load():
		nextUS, reports = s.nowUS+leavingTurnUS, leavingDebts-len(b.debtors)
	case s.nowUS < s.nextBatchUS():
	case b.called || since(b.wantedUS, s.nowUS) > deferUS || since(b.claimedUS, s.nowUS) > idleShelfUS:
		reports = MaxAsks // all nodes may be doing this at once
	}
	for range min(reports, len(b.shelved)) {
		s.reportShelved(s.link, b.shelved[len(b.shelved)-1].Key, s.nowUS)
	}
	if b.called && len(b.shelved) == 0 {
		b.called, s.rollCall = false, true
	}
	return nextUS
}

// checkShelf takes a turn of a check, and returns when the next is due.
func (s *step) checkShelf() (nextUS int64) {
	b := s.standby
	if b.unchecked == 0 {
		if !b.checkAgain && since(b.checkUS, s.nowUS) < minuteUS {
			return Never
		}
		b.checkUS, b.unchecked, b.checkAgain, b.checkedUnder = s.nowUS, len(b.shelved), false, 0
		s.checkDebtors()
	}
	b.checkedUnder = max(b.checkedUnder, b.Fraction)
	for range min(checksPerTurn, b.unchecked) {
		b.unchecked--
		s.checkShelved(b.unchecked)
	}
	if b.unchecked == 0 {
		b.smallUnder, b.shelvedUS = b.checkedUnder, 0
		for i := range b.shelved {
			b.shelvedUS = earlier(b.shelvedUS, b.shelved[i].fromUS)
		}
		for _, l := range b.debtors {
			b.shelvedUS = earlier(b.shelvedUS, l.shelved.fromUS)
		}
	}
	if b.unchecked > 0 || b.checkAgain {
		return s.nowUS + checkTurnUS
	}
	return Never
}

// checkDebtors reports the deferred debts that are not on the shelf, if their ceilings have changed.
func (s *step) checkDebtors() {
	for _, l := range s.standby.debtors {
		if l.journaled > 0 && l.unasked && s.resize(l) {
			s.sendSoon(s.link, l, s.nowUS)
		}
	}
}

// resize gives a lease its ceiling's present size, and reports whether that had changed.
func (s *step) resize(l *Lease) bool {
	limit := l.limit
	if limit.Size = s.sizeOf(l.key, &l.subject, s.nowUS); limit.Size == 0 || limit == l.limit {
		return false
	}
	l.advance(&limit, s.nowUS)
	return true
}

func (s *step) checkShelved(place int) {
	b, debt := s.standby, &s.standby.shelved[place]
	if s.nowUS > debt.ExpiresUS {
		_ = b.journal.PutDebt(Spend{Key: b.remove(place).Key}) // an entry that stays is dropped after the next start
		return
	}
	known := true
	// A period that has ended has no size. Its debt is kept until it expires, since a change of time zone can bring it back.
	if s.nowUS < debt.periodFromUS()+debt.PerUS {
		size := s.sizeOf(debt.Key, &debt.subject, s.nowUS)
		if known = size != 0; known && size != debt.Size {
			debt.Size = size
			known = b.journal.PutDebt(debt.Spend) == nil
		}
	}
	isOld := b.claims-debt.claims > shelfClaims || since(debt.fromUS, s.nowUS) > shelfUS
	if !known || isOld || !b.isSmall(&debt.Spend, s.nowUS) {
		s.reportShelved(s.link, debt.Key, s.nowUS)
	}
}
