package allocator

// A node that has fallen silent may have debts that it never reported. Its right to the standby
// is freed only after its records have been charged in their place.

import "slices"

const (
	// silentRightUS is how long a node may go without calling before its right counts as silent.
	silentRightUS = renewCallUS + silenceUS
	// lastRecordsUS is how far past its last verified seal a silent stream may have records.
	lastRecordsUS = hourUS
)

// Settlement is a silent right of which some can now be freed.
type Settlement struct {
	Right
	// The right's debts are among the records of Streams from its SinceUS up to ToUS, and from its ShelvedUS up to its SinceUS.
	Streams []string
	ToUS    int64

	throughUS int64 // [Never] ends the right
	lost      bool  // some of the records may be missing
}

// Settlements lists the rights to settle: those whose time has run out, those whose last stream is abandoned, those whose
// directory has a new right, and those of the released nodes, which an operator says will not be back. streams is as for [Shard.Review].
func (s *Shard) Settlements(streams []Stream, released []string, nowUS int64) (due []Settlement) {
	var byID map[string]Stream
	var deliveredUS int64 // records reach the warehouse, if this is recent
	for _, r := range s.allRights {
		if nowUS-r.seenUS < silentRightUS {
			continue
		}
		if byID == nil {
			byID = make(map[string]Stream, len(streams))
			for _, stream := range streams {
				byID[stream.ID], deliveredUS = stream, max(deliveredUS, stream.ThroughUS)
			}
		}
		d, last, running := Settlement{Right: r.Right}, Stream{Heir: r.Node}, false
		replaced := false
		for !replaced && last.Heir != "" && !slices.Contains(d.Streams, last.Heir) {
			d.Streams = append(d.Streams, last.Heir)
			last = byID[last.Heir]
			d.ToUS = max(d.ToUS, last.ThroughUS+lastRecordsUS)
			// An heir that is cut off from this shard may be using the right. Its records are waited for while they come.
			running = running || !last.Ended && !last.Lost && nowUS-last.ThroughUS < renewEveryUS && last.ThroughUS < r.LapsesUS()
			// An heir with a right of its own has discarded this one, as after a power cut. Its records are no debts of this one.
			replaced = last.Heir != "" && slices.ContainsFunc(s.allRights, func(own *right) bool { return own.Node == last.Heir })
		}
		switch {
		case running:
			continue
		case last.Abandoned || (last.Ended || last.Lost) && (replaced || slices.Contains(released, r.Node)):
			d.throughUS = Never
		case min(nowUS, deliveredUS) >= r.LapsesUS():
			d.throughUS = r.LapsesUS()
		default:
			continue
		}
		// An heir that has called without the right, perhaps for a full disk, has been served by grants.
		d.Streams = slices.DeleteFunc(d.Streams, func(id string) bool { return id != r.Node && s.peers[id] != nil })
		d.ToUS, d.lost = min(d.ToUS, d.throughUS), last.Lost || !last.Ended
		due = append(due, d)
	}
	return due
}

// Settle charges what the settlement's records spent, and frees what has lapsed of the right. earlier is what those
// before its SinceUS spent. It does nothing if the node has called since the right was listed.
func (s *Shard) Settle(d Settlement, earlier, charges []Charge, nowUS int64) {
	r := s.rightsByID[d.ID]
	if r == nil || r.Right != d.Right {
		return
	}
	s.nowUS = nowUS
	for i := range earlier {
		if c := &earlier[i]; s.owns(c) {
			s.chargeShelved(c)
		}
	}
	p := s.peers[r.Node]
	for i := range charges {
		c := &charges[i]
		if !s.owns(c) {
			continue
		}
		// A node goes into debt only when it has no tokens, and those that it held are spent already.
		debt := c.Amount
		if h := s.holders[holding{s.accounts[c.Key], p}]; h != nil {
			inFlight := min(h.inFlight, debt)
			held := min(max(h.unaccounted(), 0), debt-inFlight)
			h.inFlight, h.used, debt = h.inFlight-inFlight, h.used+held, debt-inFlight-held
		}
		a := s.charge(c, debt)
		if a.queued = true; d.lost {
			s.round = nil
			s.unmeasure(a.key, a.limit.ExpiresUS, &a.countState)
		}
	}
	if r.SinceUS, r.ShelvedUS, r.SettledUS = d.throughUS, 0, d.throughUS; r.lapsed(longestLapseUS) {
		s.endRight(r, nowUS)
		return
	}
	s.saveRight(r)
	s.releaseStandby()
}

// chargeShelved charges as much of a node's earlier use of a ceiling as may have been on its shelf. The records do not
// say how much of it the node had reported, so a recount must give that back. It is no recent use, which a loss of
// the node's last records would keep from being given back.
func (s *Shard) chargeShelved(c *Charge) {
	if c.Subject.Meter != "" { // it is never spent first
		return
	}
	a := s.open(&Ask{Key: c.Key, Limit: c.Limit, Subject: &Subject{}}, s.nowUS)
	usedUS := a.usedUS
	s.charge(c, min(c.Amount, mostShelved)).usedUS = usedUS
}

// A restored store lacks the payments since its backup of debts that were shelved before it, and the records of
// that time do not show them. Any ceiling of that period may concern any node. Until its withdrawal the standby has room
// for the doubt, so it is charged then, for a recount to give back.

// doubtShelves notes a restore, and charges the ceilings that are withdrawn already.
func (s *Shard) doubtShelves() {
	if len(s.allRights) < crowdNodes {
		return
	}
	if s.nowUS-s.history.RestoredUS > keepLossUS {
		s.history.Shelves = 0
	}
	s.history.RestoredUS, s.history.Shelves, s.historyUnsaved = s.nowUS, s.history.Shelves+int64(len(s.allRights)), true
	for _, w := range s.withdrawn {
		if e, dormant := s.dormant[w.Key]; dormant {
			s.chargeShelves(s.open(&Ask{Key: w.Key, Limit: Limit{Kind: Ceiling, Size: e.Size, ExpiresUS: e.ExpiresUS}, Subject: &Subject{}}, s.nowUS))
		}
	}
}

// chargeShelves charges a ceiling what all the shelves may have had of it at the last restore.
func (s *Shard) chargeShelves(a *account) {
	if most := min(s.history.Shelves*mostShelved, standbyOf(a.limit.Size)/shelvedPart); most > 0 && a.fromUS <= s.history.RestoredUS && a.subject.Meter == "" {
		a.level, a.rebuilt, a.usedUS = a.level-most, a.rebuilt+most, s.nowUS
		a.doubt()
		s.markUnsaved(a)
	}
}

// saveSilentRights stores how far each node that has just fallen silent had reported. The next
// owner would otherwise charge its records from the last renewal on.
func (s *Shard) saveSilentRights(silentForUS int64) {
	for _, r := range s.allRights {
		if r.SinceUS != r.storedSinceUS && s.nowUS-r.seenUS >= silentForUS {
			s.saveRight(r)
		}
	}
}
