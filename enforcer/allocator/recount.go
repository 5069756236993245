package allocator

// A shard errs toward the limit. What a dead owner had debited ahead stays spent, as does what a dead node held,
// and a debt can be charged twice around a crash. A recount gives all of that back, going by the records.
//
// It takes four steps, for many ceilings at once:
//
//  1. Every running node has told this owner of all its leases, so none can get tokens from an earlier owner.
//     The shard marks how much of each ceiling should have a record: what is spent, less what nodes hold, and
//     less their requests in flight.
//  2. Every node's stream is verified past its last call before the mark. The records are counted.
//  3. If records may be missing (losses.go), every node reports again, so that none of its debts hides that.
//  4. What was marked and has no record is given back, less what the missing records may have spent.
//
// No two clocks are compared. Counting too many records only gives back less.
//
// A prepaid plan's balance and included units must agree with the books, which charge every record and nothing else. So they are
// also charged what the records show beyond the mark, and what a waived stream may have served is given back.

import (
	"maps"
	"slices"
)

const (
	// keysPerRound bounds what one shard asks of the warehouse at a time.
	keysPerRound = 1024
	// A ceiling that is in use while it is recounted gets only part back. It is
	// recounted again when it has been quiet for quietUS, up to maxRecounts in all, and when it is used up.
	quietUS     = 2 * secondUS
	maxRecounts = 3
)

// Question asks how much of a ceiling the records from FromUS up to ToUS have spent.
type Question struct {
	Subject
	FromUS, ToUS int64
}

// Charge is an amount of a ceiling that records show as spent.
type Charge struct {
	Spend
	Subject Subject
}

// Shard returns the one that has the ceiling.
func (c *Charge) Shard() ShardID { return shardOf(c.ID, Ceiling) }

// countState is what an owner knows of how exact a ceiling's count is. It is not saved.
type countState struct {
	usedUS   int64 // when a node last reported a use
	rebuilt  int64 // charged by [Shard.Rebuild] since the last recount
	doubted  bool  // something has happened that calls for a recount
	exact    bool  // nothing has happened since a recount of a quiet ceiling
	refused  bool  // a request has found too little left since the last recount
	raised   bool  // records have raised the count, perhaps for debts that are yet to be reported
	recounts uint8 // left before it is used up
}

func (c *countState) doubt() { c.doubted, c.exact, c.recounts = true, false, maxRecounts }

// reports is what a node has told this owner, for recounts. Times whose names end in AtUS are on the shard's clock.
type reports struct {
	latestUS int64 // the highest [Call.LatestUS]
	usedUS   int64 // when it last reported a use of any ceiling
	// Its calls from unbrokenSeq to lastSeq have all arrived.
	unbrokenSeq, lastSeq uint64
	// wholeAtUS is when a batch of its calls last arrived whole, or 0.
	wholeAtUS int64
	// All that it had reported as ended by verifiedAtUS has a verified record. The same will
	// hold for awaitedAtUS once its stream has passed awaitedUS.
	verifiedAtUS, awaitedAtUS, awaitedUS int64
}

func (r *reports) hear(c *Call, nowUS int64) {
	if c.Seq <= r.lastSeq {
		r.latestUS = max(r.latestUS, c.LatestUS)
		return
	}
	if c.Seq != r.lastSeq+1 {
		r.unbrokenSeq = c.Seq
	}
	r.lastSeq, r.latestUS = c.Seq, max(r.latestUS, c.LatestUS)
	if c.BatchFrom != 0 && c.BatchFrom >= r.unbrokenSeq {
		r.wholeAtUS = nowUS
	}
}

// follow takes how far the node's stream is verified.
func (r *reports) follow(throughUS, nowUS int64) {
	if r.awaitedAtUS != 0 && throughUS > r.awaitedUS {
		r.verifiedAtUS, r.awaitedAtUS = r.awaitedAtUS, 0
	}
	if r.awaitedAtUS == 0 && r.wholeAtUS != 0 {
		r.awaitedAtUS, r.awaitedUS = nowUS, r.latestUS
	}
}

// recounts is a shard's side of them.
type recounts struct {
	ownedSinceUS int64
	streams      map[string]Stream // as of the last review
	// unwaived says that one of them is taken for lost only because it has long been silent.
	unwaived bool
	round    *round
	// rebuilt has what [Shard.Rebuild] has charged each key. It is nil unless the store was restored.
	rebuilt map[Key]int64
}

// round is one recount of some ceilings.
type round struct {
	marks    []mark
	markedUS int64
	// latestUS has, for each stream that was known at the mark, the time that it must be verified past.
	latestUS map[string]int64
	toUS     int64 // is past all of those
	// answeredUS is when the marks got their recorded, or 0.
	answeredUS int64
}

type mark struct {
	*account
	used, recorded int64
	inFlight       bool
}

// Watched names the streams that [Shard.Review] must be given even if they ended long ago.
func (s *Shard) Watched() []string {
	names := slices.AppendSeq(slices.Collect(maps.Keys(s.peers)), maps.Keys(s.noted))
	for _, r := range s.allRights {
		names = append(names, r.Node)
	}
	return names
}

// Recounting reports whether a recount is under way.
func (s *Shard) Recounting() bool { return s.round != nil }

// Review moves recounts on. Call it every second or two, with every stream that is open, has just ended, has lacked
// records in the last month, or is [Shard.Watched]. If it returns questions, give [Shard.Answer] what the records say.
func (s *Shard) Review(streams []Stream, nowUS int64) []Question {
	if s.nowUS = nowUS; nowUS-s.ownedSinceUS < silenceUS { // nodes are still finding this owner
		return nil
	}
	s.takeStreams(streams)
	s.dropHolders()
	s.dropForgotten()
	if r := s.round; r != nil && !r.knows(s.streams) {
		s.round = nil // an earlier owner may have served the newcomer
	}
	if s.round == nil {
		s.startRound()
	}
	switch r := s.round; {
	case r == nil:
	case r.answeredUS != 0:
		if s.callRoll(r.answeredUS) {
			s.finishRound()
		}
	case r.isVerified(s.streams):
		questions := make([]Question, len(r.marks))
		for i, m := range r.marks {
			questions[i] = Question{m.subject, m.fromUS, r.toUS}
		}
		return questions
	}
	return nil
}

// Answer takes the totals for the questions of the last [Shard.Review], in their order.
func (s *Shard) Answer(recorded []int64, nowUS int64) {
	r, lacking := s.round, false
	if s.nowUS = nowUS; r == nil {
		return
	}
	for i := range r.marks {
		r.marks[i].recorded = min(recorded[i], maxAmount)
		lacking = lacking || s.unrecorded[r.marks[i].key].Most > 0
	}
	if r.answeredUS = nowUS; !lacking || s.callRoll(nowUS) {
		s.finishRound()
	}
}

// takeStreams decides which streams are lost, and notes their losses. Afterwards Ended is set in all that are not waited for.
func (s *Shard) takeStreams(streams []Stream) {
	s.streams = make(map[string]Stream, len(streams))
	for name := range s.peers { // it may not have registered yet
		s.streams[name] = Stream{ID: name}
	}
	for _, stream := range streams {
		s.streams[stream.ID] = stream
	}
	unwaived := false
	for id, stream := range s.streams {
		p, silentUS := s.peers[id], int64(Never)
		if p != nil {
			silentUS = s.nowUS - p.seenUS
		}
		if !stream.Ended {
			// A node's right is settled first, and one that still calls may go on serving, whoever has waived it.
			waived := stream.Lost && silentUS >= silentRightUS
			stream.Lost = waived || min(silentUS, s.nowUS-stream.ThroughUS) >= lostAfterUS
			stream.Ended, unwaived = stream.Lost, unwaived || stream.Lost && !waived
		}
		s.streams[id] = stream
		s.noteLoss(&stream)
		switch {
		case p == nil:
		case stream.Lost:
			p.wholeAtUS, p.verifiedAtUS, p.awaitedAtUS = 0, 0, 0 // in case it comes back
		default:
			p.follow(stream.ThroughUS, s.nowUS)
		}
	}
	if s.unwaived && !unwaived {
		s.doubtUnrecorded()
	}
	s.unwaived = unwaived
}

// dropHolders lets go of the leases of nodes that are gone. What they held is now for a recount.
func (s *Shard) dropHolders() {
	held := false
	for name, p := range s.peers {
		held = held || p.holders > 0 && s.streams[name].Ended
	}
	if !held {
		return
	}
	for _, a := range s.active {
		for i := len(a.holders) - 1; i >= 0; i-- {
			h := a.holders[i]
			stream := s.streams[h.peer.name]
			if !stream.Ended {
				continue
			}
			if h.outstanding() > 0 {
				a.doubt()
				if a.queued = true; stream.Lost {
					s.round = nil
					s.unmeasure(a.key, a.limit.ExpiresUS, &a.countState)
				}
			}
			s.drop(a, h)
		}
	}
}

// dropForgotten lets go of the leases of a used-up ceiling that their running nodes no longer have, as when a last grant was lost on its way.
func (s *Shard) dropForgotten() {
	for _, a := range s.active {
		for i := len(a.holders) - 1; i >= 0 && a.refused; i-- {
			switch h, forgottenUS := a.holders[i], a.holders[i].heardUS+idleUS+silenceUS; {
			case h.peer.wholeAtUS > forgottenUS:
				a.doubt()
				a.queued = true
				s.drop(a, h)
			case h.peer.seenUS > forgottenUS && s.nowUS-h.peer.seenUS < silentRightUS:
				s.pushRollCall(h.peer)
			}
		}
	}
}

// callRoll reports whether every running node has told of all its leases since a time. It asks those that have not.
func (s *Shard) callRoll(sinceUS int64) (all bool) {
	all = true
	for _, id := range slices.Sorted(maps.Keys(s.streams)) {
		p := s.peers[id]
		if s.streams[id].Ended || p != nil && p.wholeAtUS > sinceUS {
			continue
		}
		if all = false; p != nil {
			s.pushRollCall(p)
		}
	}
	return all
}

func (s *Shard) pushRollCall(p *peer) {
	s.push = Reply{Shard: s.id, Fence: s.fence, Seq: p.lastSeq, Grants: s.push.Grants[:0], Right: s.offerTo(p.rightID), RollCall: true}
	s.send(p.name, &s.push)
}

// needsRecount is false for a ceiling that no request has named, since the shard cannot tell which records are its own.
func (a *account) needsRecount(nowUS int64) bool {
	switch {
	case a.subject.Policy == "" || a.fromUS == 0 || a.exact:
		return false
	case a.doubted:
		return true
	case nowUS-a.usedUS < quietUS:
		return false
	}
	return a.recounts > 0 || a.refused || slices.ContainsFunc(a.holders, func(h *holder) bool { return a.level+a.out < h.need })
}

func (s *Shard) startRound() {
	var due []*account
	for _, a := range s.active {
		if a.inRound { // of a round that was given up
			a.inRound, a.queued, a.doubted = false, true, true
		}
		if !a.needsRecount(s.nowUS) {
			a.queued = false
		} else if len(due) < keysPerRound {
			due = append(due, a)
		}
	}
	if len(due) == 0 || !s.callRoll(0) {
		return
	}
	r := &round{markedUS: s.nowUS, toUS: s.nowUS, latestUS: make(map[string]int64, len(s.streams))}
	for id, stream := range s.streams {
		r.latestUS[id] = stream.ThroughUS
		if !stream.Ended {
			r.latestUS[id] = s.peers[id].latestUS
		}
		r.toUS = max(r.toUS, r.latestUS[id]+1)
	}
	for _, a := range due {
		m := mark{account: a, used: a.spent()}
		for _, h := range a.holders {
			m.used, m.inFlight = m.used-h.outstanding(), m.inFlight || h.inFlight > 0
		}
		a.inRound, a.queued, a.doubted, a.refused = true, false, false, false
		r.marks = append(r.marks, m)
	}
	s.round = r
}

func (r *round) knows(streams map[string]Stream) bool {
	for id := range streams {
		if _, known := r.latestUS[id]; !known {
			return false
		}
	}
	return true
}

// isVerified wants a batch's time to spare. If a clock is set back, its stream's last seal can be that much later than LatestUS.
func (r *round) isVerified(streams map[string]Stream) bool {
	for id, stream := range streams {
		if !stream.Ended && stream.ThroughUS <= r.latestUS[id]+batchUS {
			return false
		}
	}
	return true
}

func (s *Shard) finishRound() {
	r := s.round
	s.round = nil
	for _, m := range r.marks {
		a := m.account
		if s.accounts[a.key] != a { // its period is over
			continue
		}
		unspent := max(m.used-m.recorded-s.measure(m), 0)
		if a.followsBooks() && m.recorded > m.used {
			unspent, a.raised = m.used-m.recorded, true
		}
		a.level += unspent
		a.inRound, a.rebuilt, a.recounts = false, 0, a.recounts-min(a.recounts, 1)
		a.exact = !a.doubted && !m.inFlight && a.usedUS < r.markedUS
		if unspent != 0 {
			s.markUnsaved(a)
			s.levelMoved(a)
		}
	}
}

// measure narrows down how much of a ceiling is spent without a record, and returns the most that it can be.
func (s *Shard) measure(m mark) int64 {
	u, lacks := s.unrecorded[m.key]
	if !lacks {
		return 0
	}
	used := m.spent()
	for _, h := range m.holders {
		used -= max(h.unaccounted(), 0)
	}
	switch {
	case len(s.noted) == 0, // every lost stream has come back whole
		m.followsBooks() && !s.unwaived:
		u.Least, u.Most = 0, 0
	case u.Most == unmeasured: // what a rebuild has charged comes from records, and may have been charged already
		u.Least, u.Most = max(m.used-m.rebuilt-m.recorded, u.Least), max(used-m.rebuilt-m.recorded, u.Least)
	}
	u.Most = max(min(u.Most, used-m.recorded), 0)
	u.Least = min(max(u.Least, m.used-m.rebuilt-m.recorded), u.Most)
	s.setUnrecorded(u)
	return u.Most
}

// noteUse takes what a recount needs of an ask for a ceiling. Call it before the ask is applied.
func (s *Shard) noteUse(a *account, h *holder, c *Call, ask *Ask) {
	inFlight := min(max(ask.InFlight, 0), ask.Used)
	if c.LatestUS == 0 { // the node is of a release that sends neither
		inFlight = 0
	}
	if s.rebuilt != nil && h.seq == 0 && h.peer.wholeAtUS == 0 {
		a.level -= inFlight // the restored store may lack their debit, and they have no records yet
	}
	if a.followsBooks() && h.seq == 0 && s.noted[h.peer.name].Lost {
		// A recount may have given back all that the node held, which it can still spend or return.
		a.level -= inFlight + max(ask.Granted-ask.Used-ask.Returned, 0)
		a.doubt()
	}
	if ask.Used+ask.Returned > ask.Granted {
		a.noteDebt(h, ask)
	}
	if ask.Used != h.used || inFlight != h.inFlight {
		a.usedUS, h.peer.usedUS, a.exact = s.nowUS, s.nowUS, false
	}
	h.inFlight = inFlight
	a.notePeriod(&ask.Limit)
}

// notePeriod keeps the earliest start, since a tenant's change of time zone moves it and resets nothing.
func (a *account) notePeriod(ceiling *Limit) {
	if fromUS := ceiling.periodFromUS(); ceiling.PerUS != 0 && (a.fromUS == 0 || fromUS < a.fromUS) {
		a.fromUS = fromUS
	}
}

// charge spends an amount that no node has reported, and has the ceiling recounted.
func (s *Shard) charge(c *Charge, amount int64) *account {
	a := s.open(&Ask{Key: c.Key, Limit: c.Limit, Subject: &Subject{}}, s.nowUS)
	if a.subject.Policy == "" {
		a.subject = c.Subject
	}
	a.notePeriod(&c.Limit)
	a.setSpent(a.spent() + amount)
	a.usedUS = s.nowUS
	a.doubt()
	s.withdrawIfDue(a)
	s.markUnsaved(a)
	return a
}

func (s *Shard) owns(c *Charge) bool { return c.Shard() == s.id && c.ExpiresUS > s.nowUS }

// Rebuild is for a shard that was loaded from a restored store. It charges what the records show to have been spent
// since that store's last save, up to throughUS. Call it before the shard serves, and again if more of those records
// arrive: only the increase is charged.
func (s *Shard) Rebuild(charges []Charge, throughUS, nowUS int64) {
	if s.nowUS, s.round = nowUS, nil; s.rebuilt == nil {
		s.rebuilt = map[Key]int64{}
		s.doubtShelves()
		for _, r := range s.allRights {
			r.SinceUS = throughUS
			s.saveRight(r)
		}
	}
	for i := range charges {
		if c := &charges[i]; s.owns(c) && c.Amount > s.rebuilt[c.Key] {
			more := c.Amount - s.rebuilt[c.Key]
			s.charge(c, more).rebuilt += more
			s.rebuilt[c.Key] = c.Amount
		}
	}
}
