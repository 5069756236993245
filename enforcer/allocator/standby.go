package allocator

import (
	"math"
	"slices"

	"github.com/zeebo/xxh3"
)

const (
	// renewCallUS is the longest that a node with a right goes without calling the shard.
	renewCallUS = 10 * secondUS
	// retryRightUS is how long a node does without a right after its journal has failed.
	retryRightUS = minuteUS
)

// Journal keeps a node's use of the standby through a restart. A write must outlive the process once it has
// returned. The node calls it under its own locks, from several goroutines.
type Journal interface {
	// PutRight replaces the right from that shard. One with no ID deletes it.
	PutRight(HeldRight) error
	// PutWithdrawal replaces that key's. One with an UpTo of 0 deletes it.
	PutWithdrawal(Withdrawal) error
	// PutDebt replaces that key's. One with an Amount of 0 deletes it.
	PutDebt(Spend) error
}

// Journaled is all that a [Journal] holds.
type Journaled struct {
	Rights      []HeldRight
	Withdrawals []Withdrawal
	Debts       []Spend
}

// HeldRight is a [Right] as its node knows it.
type HeldRight struct {
	Shard ShardID
	ID    uint64
	// Fence and Version are those of the last offer, so that an earlier one cannot replace it.
	Fence, Version uint64
	Fraction       int64
	RenewedUS      int64 // on the node's clock
}

// Spend is an amount of a ceiling that a node has admitted without a grant.
type Spend struct {
	Key
	Limit
	Amount int64
}

// standby is a node's side of one shard's standby: see rights.go. The link's lock guards it.
type standby struct {
	journal Journal
	HeldRight
	journaled HeldRight
	// fitted is the last Version under which no debt was above the node's share.
	fitted uint64

	withdrawn map[Key]Withdrawal
	heard     uint64 // the number of the last withdrawal, with none missing before it
	unpaid    []unpaidDebt
	debtors   []*Lease // those that have a debt in the journal, or had one at the last batch
	owingUS   int64    // when the oldest of those debts began
	sweptUS   int64
	shelf

	// A right that has been dropped is still the node's on the shard, until a call has returned it.
	dropped    bool
	returnSeq  uint64 // the first such call
	returnedUS int64  // when it was answered

	sent      RightAsk
	sentFence uint64
}

// unpaidDebt keeps a node from confirming a withdrawal, until the shard has stored the debt that it had then.
type unpaidDebt struct {
	lease       *Lease
	withdrawal  uint64
	paidGranted int64 // the lease's granted, once that debt is paid
}

// KeepStandby has the node take a right to the standby of ceilings. It goes on from what an earlier
// node left in the journal. Call it before any other method.
func (n *Node) KeepStandby(journal Journal, left Journaled, nowUS int64) {
	for i := RegionShards; i < Shards; i++ {
		k := &n.links[i]
		k.standby = &standby{journal: journal, HeldRight: HeldRight{Shard: k.id}, withdrawn: map[Key]Withdrawal{}, sweptUS: nowUS}
		k.standby.places = map[Key]int{}
		k.batchedUS = nowUS
		n.wake(k, nowUS)
	}
	for _, right := range left.Rights {
		b := n.links[right.Shard].standby
		b.HeldRight, b.journaled = right, right
	}
	for _, w := range left.Withdrawals {
		n.links[shardOf(w.ID, Ceiling)].standby.withdrawn[w.Key] = w
	}
	for _, debt := range left.Debts {
		k := &n.links[shardOf(debt.ID, Ceiling)]
		if debt.IsBalance() { // the journal does not say how large its standby was
			debt.Floor = debt.Size
		}
		l := n.adopt(k, NewLease(debt.Key, Subject{}), &debt.Limit, nowUS)
		l.used = debt.Amount
		// The debt is reported at once. Unless it was on the shelf, it began after the right's last renewal.
		k.standby.noteDebt(l, debt.Amount, max(k.standby.RenewedUS-renewEveryUS, nowUS-longestLapseUS))
	}
}

// share is how far the node may go into debt on a ceiling. A nil standby has no share.
func (b *standby) share(l *Lease, nowUS int64) int64 { return b.shareOf(l.key, &l.limit, nowUS) }

func (b *standby) shareOf(key Key, ceiling *Limit, nowUS int64) int64 {
	if b == nil || since(b.RenewedUS, nowUS) >= lapseUS(ceiling) {
		return 0
	}
	rest := max(ceiling.Size-b.withdrawn[key].UpTo, 0)
	if ceiling.IsBalance() { // see [account.standbySize]
		return shareOf(b.Fraction, standbyOf(min(ceiling.Size-ceiling.Floor, rest)))
	}
	return shareOf(b.Fraction, min(standbyOf(ceiling.Size), rest))
}

// fraction is the right's, until it has lapsed for every ceiling.
func (b *standby) fraction(nowUS int64) int64 {
	if b == nil || since(b.RenewedUS, nowUS) >= longestLapseUS {
		return 0
	}
	return b.Fraction
}

func (b *standby) covers(l *Lease, need, nowUS int64) bool {
	return need-l.balance() <= b.share(l, nowUS)
}

// reserve reports whether a request may be admitted on debt. If so, the journal has that debt.
func (b *standby) reserve(l *Lease, need, nowUS int64) bool {
	debt := need - l.balance()
	return b.covers(l, need, nowUS) && (debt <= l.journaled || b.putDebt(l, debt, nowUS))
}

func (b *standby) putDebt(l *Lease, debt, nowUS int64) bool {
	if b.journal.PutDebt(Spend{l.key, l.limit, debt}) != nil {
		return false
	}
	b.noteDebt(l, debt, nowUS)
	return true
}

func (b *standby) noteDebt(l *Lease, debt, nowUS int64) {
	if l.journaled == 0 {
		l.owingUS, l.shelved = nowUS, debtAge{}
	}
	if l.journaled = debt; debt > 0 && !l.debtor {
		if len(b.debtors) == 0 || nowUS < b.owingUS {
			b.owingUS = nowUS
		}
		l.debtor, b.debtors = true, append(b.debtors, l)
	}
}

// updateDebt has the journal follow a debt that has been paid, or that a request has settled for more or less.
func (b *standby) updateDebt(l *Lease, nowUS int64) {
	if debt := max(-l.balance(), 0); l.journaled != 0 && debt != l.journaled {
		b.putDebt(l, debt, nowUS) // after a failure, the next batch tries again
	}
}

// keepDebt journals a debt that no request has reserved: a meter's, or one made while the ceiling was not enforced.
func (b *standby) keepDebt(l *Lease, nowUS int64) {
	if b != nil && l.journaled == 0 && l.balance() < 0 {
		b.putDebt(l, -l.balance(), nowUS) // after a failure, the next batch tries again
	}
}

// forget lets go of a lease that is over, and of any debt that its period ended with.
func (b *standby) forget(l *Lease, nowUS int64) {
	if l.journaled != 0 {
		b.putDebt(l, 0, nowUS) // an entry that stays is dropped after the next start
	}
	l.journaled = 0
}

// review looks over the debts.
func (b *standby) review(nowUS int64) {
	fit := b.shelfFits()
	b.owingUS = nowUS
	b.debtors = slices.DeleteFunc(b.debtors, func(l *Lease) bool {
		b.updateDebt(l, nowUS)
		if l.debtor = l.journaled > 0; l.debtor {
			b.owingUS, fit = min(b.owingUS, l.owingUS), fit && l.journaled <= shareOf(b.Fraction, standbyOf(l.limit.Size-l.limit.Floor))
		}
		return !l.debtor
	})
	if fit {
		b.fitted = b.Version
	}
	if b.owesNothing() {
		b.shelvedUS = 0
	}
}

// tick is the standby's part of a batch.
func (b *standby) tick(node string, leaving bool, nowUS int64) {
	b.review(nowUS)
	if !leaving && (b.ID == 0 || b.returnedUS != 0 && since(b.returnedUS, nowUS) > retryRightUS) {
		// The journal has the ID before the shard does, so that a crash leaves no right without an heir.
		right := HeldRight{Shard: b.Shard, ID: xxh3.HashStringSeed(node, uint64(nowUS))%maxAmount | 1}
		if b.journal.PutRight(right) == nil {
			b.HeldRight, b.journaled, b.heard, b.dropped, b.returnSeq, b.returnedUS = right, right, 0, false, 0, 0
		}
	}
	if since(b.sweptUS, nowUS) >= sweepUS {
		b.sweptUS = nowUS
		for key, w := range b.withdrawn {
			if w.ExpiresUS < nowUS && b.journal.PutWithdrawal(Withdrawal{Key: key}) == nil {
				delete(b.withdrawn, key)
			}
		}
	}
}

// withdraw stops the use of a key's standby. It reports whether that will outlive a restart.
func (b *standby) withdraw(w Withdrawal) bool {
	if w.UpTo <= b.withdrawn[w.Key].UpTo || b.dropped {
		return true
	}
	if b.journal.PutWithdrawal(w) != nil {
		return b.drop()
	}
	b.withdrawn[w.Key] = w
	return true
}

// drop ends the node's use of its right, and reports whether that will outlive a restart.
func (b *standby) drop() bool {
	b.Fraction = 0
	b.dropped = b.journal.PutRight(HeldRight{Shard: b.Shard}) == nil
	return b.dropped
}

// hearStandby takes the standby's part of a reply, after its grants.
func (n *Node) hearStandby(k *link, r *Reply, nowUS int64) {
	b, offer := k.standby, &r.Right
	if b == nil || b.ID == 0 {
		return
	}
	if b.returnSeq != 0 && r.Seq >= b.returnSeq && b.returnedUS == 0 {
		b.returnedUS = nowUS
	}
	if !b.dropped {
		b.takeOffer(offer, r.Fence, n.hearWithdrawals(k, offer, nowUS), nowUS)
	}
	if n.leaving.Load() && !b.dropped {
		// A fresh renewal shows that the store is up, so that the next node in this directory can get a right of its own.
		if b.review(nowUS); b.owesNothing() && (b.Fraction == 0 || since(b.RenewedUS, nowUS) < 2*secondUS) {
			b.drop()
		}
	}
	if n.rightHasNews(k) {
		n.wake(k, nowUS)
	}
}

// hearWithdrawals reports whether the node now has all that the shard had.
func (n *Node) hearWithdrawals(k *link, offer *RightOffer, nowUS int64) (all bool) {
	b := k.standby
	if offer.After > b.heard {
		return false
	}
	for _, w := range offer.Withdrawals {
		if !b.withdraw(w) {
			return false
		}
		n.reportShelved(k, w.Key, nowUS)
		if l := k.leases[w.Key]; l != nil && l.balance() < 0 && w.Number > b.heard {
			b.unpaid = append(b.unpaid, unpaidDebt{l, w.Number, l.used + l.returned})
			n.sendSoon(k, l, nowUS)
		}
	}
	b.heard = max(b.heard, offer.Through)
	return !offer.More && !b.dropped
}

// takeOffer takes a smaller fraction at once. A larger one, or a renewal, counts only with all the withdrawals:
// the shard may have handed out the standby of those keys since the node last had that much.
func (b *standby) takeOffer(offer *RightOffer, fence uint64, hasWithdrawals bool, nowUS int64) {
	if b.dropped || fence < b.Fence || fence == b.Fence && offer.Version < b.Version {
		return
	}
	right := b.HeldRight
	right.Fence, right.Version, right.Fraction = fence, offer.Version, min(offer.Fraction, b.Fraction)
	if hasWithdrawals {
		right.Fraction, right.RenewedUS = offer.Fraction, nowUS-offer.AgeUS
	}
	// A renewal's time wavers with each reply's delay, which is not worth a write.
	same := b.journaled
	if same.RenewedUS = right.RenewedUS; same != right || since(b.journaled.RenewedUS, right.RenewedUS) > minuteUS {
		if b.journal.PutRight(right) != nil {
			b.Fraction = min(b.Fraction, right.Fraction)
			return
		}
		b.journaled = right
	}
	isNew := right.Fence != b.Fence || right.Version != b.Version
	if b.HeldRight = right; isNew {
		b.fitted, b.checkAgain = 0, b.checkAgain || b.smallUnder > b.Fraction
		b.review(nowUS)
	}
}

// rightAsk is the standby's part of a call, but for the age of the debts.
func (n *Node) rightAsk(k *link) RightAsk {
	b := k.standby
	b.unpaid = slices.DeleteFunc(b.unpaid, func(u unpaidDebt) bool {
		return u.lease.granted >= u.paidGranted || u.lease.balance() >= 0 || !u.lease.Live()
	})
	ask := RightAsk{ID: b.ID, Heard: b.heard, Confirmed: b.heard}
	if len(b.unpaid) > 0 {
		ask.Confirmed = min(b.unpaid[0].withdrawal-1, b.heard)
	}
	if b.Fence == k.fence {
		ask.Version = b.fitted
	}
	switch {
	case b.dropped && b.owesNothing():
		ask.Stage = Returned
	case n.leaving.Load():
		ask.Stage = Stopping
	}
	return ask
}

func (n *Node) rightHasNews(k *link) bool {
	b := k.standby
	return b != nil && b.ID != 0 && (b.sentFence != k.fence || b.sent != n.rightAsk(k))
}

// rightIsDue reports whether the link should call, even with nothing to ask.
func (s *step) rightIsDue() bool {
	return s.rightHasNews(s.link) || s.standby != nil && since(s.sentUS, s.nowUS) >= renewCallUS
}

// askForRight returns the standby's part of the call with the link's present seq.
func (s *step) askForRight() RightAsk {
	b := s.standby
	if b == nil {
		return RightAsk{}
	}
	b.sent, b.sentFence = s.rightAsk(s.link), s.fence
	if b.sent.Stage == Returned && b.returnSeq == 0 {
		b.returnSeq = s.seq
	}
	ask := b.sent
	if ask.ShelvedUS = b.shelvedUS; len(b.debtors) > 0 {
		ask.OwingUS = min(since(b.owingUS, s.nowUS), math.MaxInt64/2)
	}
	return ask
}
