package allocator

// The standby lets nodes serve a ceiling while they cannot get its tokens.
//
// A shard holds back a part of every ceiling, its standby. Each node has a right to a fraction of every
// standby, and may go into debt on a ceiling by that much, even on one that the shard has never heard of.
// The fractions add up to at most one, so grants and debts together never exceed the ceiling.
//
// When half of a ceiling is used, the shard withdraws its standby (withdrawal.go). It grants a node's part
// of it only once that node has confirmed the withdrawal and paid its debt, or once its right has lapsed.

import (
	"math/bits"
	"slices"
)

const (
	// StandbyPercent is how much of every ceiling is held back.
	StandbyPercent = 45
	// promisedFraction, divided among the live nodes, gives each a quarter of a ceiling divided likewise.
	// The rest of the standby is room for new nodes, and for the rights of dead ones.
	promisedFraction = WholeShare*25/StandbyPercent + 1

	renewEveryUS = 5 * minuteUS
	// liveUS is how long after its last call a node counts as live.
	liveUS = 3 * renewCallUS
	// lapseSlackUS covers a reply's delay and a clock's drift, by which a node may count its right from later than the shard does.
	lapseSlackUS   = 2 * minuteUS
	longestLapseUS = 7 * 24 * hourUS
)

// lapsesUS are how long a right lasts unrenewed, for ceilings of an hour, a day and a month.
// That is about a quarter of the period, as long as the share lasts at the ceiling's own pace.
var lapsesUS = [...]int64{20 * minuteUS, 6 * hourUS, longestLapseUS}

func lapseUS(ceiling *Limit) int64 {
	switch {
	case ceiling.PerUS == 0 || ceiling.PerUS > 48*hourUS:
		return lapsesUS[2]
	case ceiling.PerUS > 2*hourUS:
		return lapsesUS[1]
	}
	return lapsesUS[0]
}

func standbyOf(size int64) int64 { return shareOf(WholeShare*StandbyPercent/100, size) }

// shareOf takes a fraction, in millionths, of an amount. It rounds down.
func shareOf(fraction, amount int64) int64 {
	hi, lo := bits.Mul64(uint64(fraction), uint64(amount))
	share, _ := bits.Div64(hi, lo, WholeShare)
	return int64(share)
}

// Right is a node's right to the standby of one shard's ceilings, as the store has it.
type Right struct {
	ID uint64
	// Node is the last to have called with it. One that restarts in the same directory inherits the right.
	Node string
	// Fraction is the most that the node may hold of each standby, in millionths.
	Fraction  int64
	RenewedUS int64
	// SinceUS is when the node's unpaid debts may have begun, on its own clock. All that it admitted before then has been charged,
	// except up to [mostShelved] of each ceiling since ShelvedUS, if that is not 0.
	SinceUS, ShelvedUS int64
	// SettledUS is how far [Shard.Settle] has got.
	SettledUS int64
	// Ended is set in a save that deletes the right.
	Ended bool
}

func (r *Right) lapsed(afterUS int64) bool { return r.SettledUS >= r.RenewedUS+afterUS+lapseSlackUS }

// LapsesUS is the next time through which [Shard.Settle] would free some of the right.
func (r *Right) LapsesUS() int64 {
	next := slices.IndexFunc(lapsesUS[:], func(afterUS int64) bool { return !r.lapsed(afterUS) })
	return r.RenewedUS + lapsesUS[next] + lapseSlackUS
}

// right is a right as its shard keeps it. A node is told only of what the store is known to have.
type right struct {
	Right
	// offer is the fraction that the node is told to hold. Fraction comes down to it once the node's debts fit.
	offer           int64
	version         uint64
	storedRenewedUS int64
	storedSinceUS   int64

	seenUS           int64
	seq              uint64 // of Node's last call
	heard, confirmed uint64 // withdrawals
	unsaved          bool
	growing          bool // Fraction is to be offered once it is stored
	// hurriedTo is the last withdrawal that the node was sent unasked, at hurriedUS.
	hurriedTo uint64
	hurriedUS int64
}

// rights is a shard's side of the standby.
type rights struct {
	rightsByID    map[uint64]*right
	allRights     []*right // in an order that is the same in every run
	unsavedRights []*right
	versions      uint64
	// rightsChanged counts what may change the amount that is held back of a withdrawn ceiling.
	rightsChanged uint64
}

func (s *Shard) addRight(saved Right, nowUS int64) *right {
	s.versions++
	r := &right{Right: saved, offer: saved.Fraction, version: s.versions, storedRenewedUS: saved.RenewedUS, storedSinceUS: saved.SinceUS, seenUS: nowUS}
	s.rightsByID[r.ID], s.allRights = r, append(s.allRights, r)
	return r
}

func (s *Shard) saveRight(r *right) {
	if s.saveIsLate = true; !r.unsaved {
		r.unsaved, s.unsavedRights = true, append(s.unsavedRights, r)
	}
}

func (s *Shard) endRight(r *right, nowUS int64) {
	r.Ended = true
	delete(s.rightsByID, r.ID)
	s.allRights = slices.DeleteFunc(s.allRights, func(other *right) bool { return other == r })
	s.saveRight(r)
	s.divideStandby(nowUS)
	s.releaseStandby()
}

// serveRight takes the standby's part of a call.
func (s *Shard) serveRight(p *peer, c *Call, nowUS int64) {
	ask := &c.Right
	if ask.ID == 0 || !s.id.Global() || c.Seq <= p.rightSeq {
		return
	}
	p.rightSeq, p.rightID, s.numbered = c.Seq, ask.ID, max(s.numbered, ask.Heard)
	r := s.rightsByID[ask.ID]
	if ask.Stage == Returned {
		if r != nil {
			s.endRight(r, nowUS)
		}
		return
	}
	divide := r == nil || nowUS-r.seenUS >= liveUS
	if r == nil {
		r = s.addRight(Right{ID: ask.ID}, nowUS)
		r.confirmed = s.published // the node can use the right only once it has these
	}
	r.seenUS, r.seq, r.heard = nowUS, c.Seq, ask.Heard
	r.SinceUS, r.ShelvedUS = c.ClockUS-ask.OwingUS, ask.ShelvedUS
	if ageUS := nowUS - r.RenewedUS; r.Node != p.name || ageUS >= renewEveryUS || ask.Stage == Stopping && ageUS >= secondUS {
		r.Node, r.RenewedUS, r.SettledUS = p.name, nowUS, 0
		s.saveRight(r)
	}
	if ask.Version == r.version && r.offer < r.Fraction && !r.growing {
		r.Fraction, divide = r.offer, true
		s.saveRight(r)
	}
	if divide {
		s.divideStandby(nowUS)
	}
	if ask.Confirmed > r.confirmed {
		r.confirmed = ask.Confirmed
		s.releaseStandby()
	}
}

// divideStandby gives each live node the promised fraction, as far as there is room. One that has up to a quarter
// more keeps it, so that a node more or less in a large fleet changes no other right.
func (s *Shard) divideStandby(nowUS int64) {
	live, room := int64(0), int64(WholeShare)
	for _, r := range s.allRights {
		if room -= r.Fraction; nowUS-r.seenUS < liveUS {
			live++
		}
	}
	least := promisedFraction/max(live, 1) + 1
	target := least + least/10
	for _, r := range s.allRights {
		switch {
		case nowUS-r.seenUS >= liveUS || r.growing:
		case r.offer > least+least/4:
			s.offer(r, target)
		case r.offer < least && (room > 0 || r.Fraction > r.offer):
			more := max(min(target-r.Fraction, room), 0)
			r.Fraction, room, r.growing = r.Fraction+more, room-more, true
			s.rightsChanged++
			s.saveRight(r)
		}
	}
}

func (s *Shard) offer(r *right, fraction int64) {
	s.versions++
	r.offer, r.version = fraction, s.versions
	s.pushRight(r)
}

func (s *Shard) pushRight(r *right) {
	if r.seq != 0 { // it has called this owner
		s.push = Reply{Shard: s.id, Fence: s.fence, Seq: r.seq, Grants: s.push.Grants[:0], Right: s.offerTo(r.ID)}
		s.send(r.Node, &s.push)
	}
}

// offerTo returns the standby's part of a reply to the node with this right.
func (s *Shard) offerTo(id uint64) RightOffer {
	r := s.rightsByID[id]
	if r == nil {
		return RightOffer{Version: s.versions}
	}
	offer := s.withdrawalsAfter(r.heard)
	offer.Version, offer.Fraction, offer.AgeUS = r.version, r.offer, max(s.nowUS-r.storedRenewedUS, 0)
	return offer
}

func (s *Shard) takeUnsavedRights() (saved []Right) {
	for _, r := range s.unsavedRights {
		if r.unsaved = false; !r.Ended || s.rightsByID[r.ID] == nil {
			saved = append(saved, r.Right)
		}
	}
	s.unsavedRights = nil
	return saved
}

// rightsSaved tells the nodes of the rights that are now in the store.
func (s *Shard) rightsSaved(saved []Right, stored bool) {
	for _, row := range saved {
		r := s.rightsByID[row.ID]
		if stored && r != nil {
			r.storedSinceUS = row.SinceUS
		}
		switch {
		case !stored && row.Ended && r == nil:
			s.saveRight(&right{Right: row})
		case r == nil || row.Ended:
		case !stored:
			s.saveRight(r)
		case r.growing && row.Fraction == r.Fraction:
			r.growing, r.storedRenewedUS = false, row.RenewedUS
			s.offer(r, r.Fraction)
		case row.RenewedUS > r.storedRenewedUS:
			r.storedRenewedUS = row.RenewedUS
			s.pushRight(r)
		}
	}
}
