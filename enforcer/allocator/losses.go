package allocator

// Records can be missing: a disk is lost, or a spool is full. A recount must not give back what they would have
// shown. So after a loss, the next recount of each ceiling that it may concern gives nothing back. It measures
// instead how much of the ceiling is spent without a record, and later recounts leave that much spent.

import "maps"

const (
	// lostAfterUS is how long recounts wait for a stream of which nothing is heard, and which nobody waives.
	// It is under forgetNodeUS, so that the shard still knows what the node may have served.
	lostAfterUS = 50 * minuteUS
	// keepLossUS outlasts every calendar period.
	keepLossUS = 34 * 24 * hourUS
	// unmeasured is an [Unrecorded.Most] that awaits a recount.
	unmeasured = maxDebt
	// unrecordedPerSave keeps a loss that concerns every key from holding up the debits.
	unrecordedPerSave = 4096
)

// Stream is what the proof knows of one node's records.
type Stream struct {
	ID string
	// ThroughUS is the time, on the node's clock, before which the warehouse has all of them.
	ThroughUS int64
	// Ended says that there will be no more. Lost says that the last of them may never come: the stream was
	// waived as lost, or ended in a power cut.
	Ended, Lost bool
	// Abandoned says that an operator, and not a policy, has waived it as lost. Its node is then taken to be dead.
	Abandoned bool
	// Faults rises whenever other records are found to be missing.
	Faults int64
	// Heir is the next stream in the same directory, if there is one.
	Heir string
}

// Unrecorded is how much of a ceiling is spent with no record to show for it, or may be.
type Unrecorded struct {
	Key
	// Least and Most differ if the ceiling was in use while it was recounted. A Most of 0 in a save deletes the entry.
	Least, Most int64
	ExpiresUS   int64
}

// History is what a shard's owners have seen go wrong.
type History struct {
	// Closed says that the last owner saved all that it knew.
	Closed bool `json:"closed"`
	// DeathUS is the last time that an owner left ceilings debited by more than they may have used.
	DeathUS int64 `json:"death_us"`
	// RestoredUS is when the store was last restored in a fleet that may have shelved debts. Shelves counts its nodes.
	RestoredUS int64 `json:"restored_us,omitempty"`
	Shelves    int64 `json:"shelves,omitempty"`
	// Losses has, by stream, those that the stored [Unrecorded] entries allow for.
	Losses map[string]Loss `json:"losses"`
}

// Loss is a [Stream] that lacks records, as it was when the shard noted that.
type Loss struct {
	Lost    bool  `json:"lost"`
	Faults  int64 `json:"faults"`
	NotedUS int64 `json:"noted_us"`
}

// losses is a shard's account of missing records.
type losses struct {
	history        History
	historyUnsaved bool
	noted          map[string]Loss // goes into history once all that it changed has been saved

	unrecorded        map[Key]Unrecorded
	unsavedUnrecorded map[Key]bool
}

func (s *Shard) loadLosses(saved State) {
	s.noted, s.unrecorded, s.unsavedUnrecorded = map[string]Loss{}, map[Key]Unrecorded{}, map[Key]bool{}
	if saved.History != nil {
		s.history = *saved.History
	}
	if !s.history.Closed && len(saved.Entries) > 0 {
		s.history.DeathUS = s.nowUS
	}
	s.history.Closed, s.historyUnsaved = false, true
	maps.Copy(s.noted, s.history.Losses)
	for _, u := range saved.Unrecorded {
		s.unrecorded[u.Key] = u
	}
	for key, e := range s.dormant {
		if e.AtUS <= s.history.DeathUS || s.unrecorded[key].Most == unmeasured {
			e.doubt()
			s.dormant[key] = e
		}
	}
}

// noteLoss compares a stream with what the shard has noted of it.
func (s *Shard) noteLoss(stream *Stream) {
	was, p := s.noted[stream.ID], s.peers[stream.ID]
	if was.Lost == stream.Lost && was.Faults == stream.Faults {
		return
	}
	s.noted[stream.ID], s.historyUnsaved, s.round = Loss{stream.Lost, stream.Faults, s.nowUS}, true, nil
	switch {
	case stream.Faults > was.Faults || stream.Lost && (p == nil || p.verifiedAtUS == 0):
		s.eachCeiling(func(key Key, expiresUS int64, c *countState) { s.unmeasure(key, expiresUS, c) })
	case stream.Lost && p.usedUS >= p.verifiedAtUS:
		// The node has used something since it was last verified. What it still holds is for dropHolders.
		s.eachCeiling(func(key Key, expiresUS int64, c *countState) {
			if c.usedUS >= p.verifiedAtUS {
				s.unmeasure(key, expiresUS, c)
			}
		})
	case !stream.Lost: // it has come back
		if stream.Faults == 0 {
			delete(s.noted, stream.ID)
		}
		s.doubtUnrecorded()
	}
}

// doubtUnrecorded has the ceilings that may lack records recounted.
func (s *Shard) doubtUnrecorded() {
	s.eachCeiling(func(key Key, _ int64, c *countState) {
		if _, lacks := s.unrecorded[key]; lacks {
			c.doubt()
		}
	})
}

// eachCeiling lets visit change the state of every key, in no order.
func (s *Shard) eachCeiling(visit func(key Key, expiresUS int64, c *countState)) {
	for _, a := range s.active {
		visit(a.key, a.limit.ExpiresUS, &a.countState)
	}
	for key, e := range s.dormant {
		visit(key, e.ExpiresUS, &e.countState)
		s.dormant[key] = e
	}
}

func (s *Shard) unmeasure(key Key, expiresUS int64, c *countState) {
	c.doubt()
	s.setUnrecorded(Unrecorded{key, s.unrecorded[key].Least, unmeasured, expiresUS})
}

func (s *Shard) setUnrecorded(u Unrecorded) {
	if was := s.unrecorded[u.Key]; was.Least == u.Least && was.Most == u.Most {
		return
	}
	s.unrecorded[u.Key], s.unsavedUnrecorded[u.Key] = u, true
	if u.Most == 0 {
		delete(s.unrecorded, u.Key)
	}
}

// takeUnsavedLosses adds them to a change.
func (s *Shard) takeUnsavedLosses(change *State) {
	for key := range s.unsavedUnrecorded {
		if len(change.Unrecorded) == unrecordedPerSave {
			break
		}
		u := s.unrecorded[key]
		u.Key = key
		change.Unrecorded = append(change.Unrecorded, u)
		delete(s.unsavedUnrecorded, key)
	}
	if !s.historyUnsaved {
		return
	}
	change.History = new(s.history)
	if s.historyUnsaved = len(s.unsavedUnrecorded) > 0; !s.historyUnsaved {
		change.History.Losses = maps.Clone(s.noted)
	}
}

func (s *Shard) lossesSaved(change State, stored bool) {
	if stored && change.History != nil {
		s.history.Losses = change.History.Losses
	}
	if !stored {
		s.historyUnsaved = s.historyUnsaved || change.History != nil
		for _, u := range change.Unrecorded {
			s.unsavedUnrecorded[u.Key] = true
		}
	}
}

// closeLosses completes an owner's last change. The next owner recounts what this one could not.
func (s *Shard) closeLosses(change *State) {
	s.eachCeiling(func(_ Key, _ int64, c *countState) {
		if c.doubted && c.usedUS != 0 {
			s.history.DeathUS = s.nowUS
		}
	})
	for at, h := range s.holders {
		if h.weight == 0 || at.inRound {
			s.history.DeathUS = s.nowUS
		}
	}
	s.history.Closed, s.historyUnsaved = true, true
	s.takeUnsavedLosses(change)
}

func (s *Shard) sweepLosses() {
	maps.DeleteFunc(s.unrecorded, func(_ Key, u Unrecorded) bool { return u.ExpiresUS <= s.nowUS })
	maps.DeleteFunc(s.noted, func(id string, l Loss) bool {
		_, listed := s.streams[id]
		return !listed && s.nowUS-l.NotedUS > keepLossUS
	})
}
