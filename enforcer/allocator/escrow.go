package allocator

// A rate's level is saved only if its bucket needs longer than slowUS to refill. A quicker
// bucket is full again by the time that another allocator takes over from a dead one.
const slowUS = 5 * secondUS

// Saved is one key's entry in the store, from which the shard's next owner continues.
type Saved struct {
	Key
	// Amount is what has been debited of a ceiling since AtUS, or a rate's level at AtUS.
	Amount    int64
	AtUS      int64
	ExpiresUS int64
	// A ceiling's size, and its [Withdrawal] if it has one.
	Size, UpTo int64
	Withdrawal uint64

	// For a ceiling, unspent is the part of Amount that this owner knows it never granted. For a rate, it is 1
	// if the store lacks this entry.
	unspent int64
	countState
}

// State is what a shard's owners pass on through the store, or a change to that.
type State struct {
	Entries    []Saved
	Rights     []Right
	Unrecorded []Unrecorded
	History    *History // nil if there is none, or no change to it
	// Adjustments are only loaded. The books write them.
	Adjustments []Adjustment
}

// IsEmpty reports whether there is nothing in it.
func (s State) IsEmpty() bool {
	return len(s.Entries)+len(s.Rights)+len(s.Unrecorded) == 0 && s.History == nil
}

// escrow tracks how much of an account's state has been saved in the store.
//
// A ceiling's tokens are debited in the store before they are granted, and the next owner takes all that was
// debited as spent. So no token is granted twice, even if two processes both believe that they own the shard.
// A rate is saved afterwards, and only roughly.
type escrow struct {
	// debited is the least that the store may hold for a ceiling, whatever became of the saves so far.
	debited int64
	// savedFullUS is when a rate's bucket will be full, going by the level that was last saved.
	savedFullUS     int64
	unsaved, saving bool
	// savesStored is the last of savesBegun that the store is known to have taken.
	savesBegun, savesStored uint64
}

// debtIsStored reports whether a holder may be told that its debt is paid, which frees its share of the standby.
// So if the standby is no longer all there, its withdrawal must be stored too.
func (a *account) debtIsStored(h *holder) bool {
	standbyIsSafe := max(a.level, 0) >= a.held || a.withdrawnUpTo >= a.limit.Size
	return standbyIsSafe && (h.debtSave <= a.savesStored || a.spent() <= a.debited)
}

// spent is a ceiling's count, which no adjustment changes.
func (a *account) spent() int64 { return a.most() - a.level }

func (a *account) setSpent(n int64) { a.level = a.most() - min(max(n, 0), maxAmount) }

func (a *account) escrowed() int64 { return max(a.debited-a.spent(), 0) }

// escrowAhead is how far ahead of need a ceiling is debited, which is what the death of its owner can cost the
// tenant. It is two seconds' demand or a thousandth of the ceiling, and at most an eighth of what is left.
func (a *account) escrowAhead() int64 {
	return max(min(max(a.weight/(weightPerToken/2), a.fullSize()/1000), a.level/8), 0)
}

func (a *account) escrowIsLow() bool { return a.debited < a.spent()+a.escrowAhead()/2 }

func (a *account) fullAtUS() int64 { return a.atUS + a.untilUS(&a.limit, a.limit.Size-a.out) }

func (a *account) needsSaving(nowUS int64) bool {
	switch a.limit.Kind {
	case Ceiling:
		return a.escrowIsLow() || a.escrowed() > 2*a.escrowAhead()
	case Rate:
		hundredthUS := (&bucket{}).untilUS(&a.limit, a.limit.Size) / 100
		drift := a.fullAtUS() - max(a.savedFullUS, nowUS)
		return a.fullAtUS()-nowUS > slowUS && max(drift, -drift) > hundredthUS
	}
	return false
}

// entry returns the account's saved form, with nothing debited ahead.
func (a *account) entry() Saved {
	if a.limit.Kind == Ceiling {
		return Saved{Key: a.key, Amount: a.spent(), AtUS: a.fromUS, ExpiresUS: a.limit.ExpiresUS, Size: a.limit.Size, UpTo: a.withdrawnUpTo, Withdrawal: a.withdrawal}
	}
	// Going back to when the last whole token came keeps the fraction.
	return Saved{Key: a.key, Amount: a.level, AtUS: a.atUS - int64(a.part/uint64(a.limit.Rate)), ExpiresUS: a.fullAtUS()}
}

// dormantEntry returns what is to be kept of an account that nobody holds.
func (a *account) dormantEntry() (entry Saved) {
	switch a.limit.Kind {
	case Ceiling:
		entry = a.entry()
		entry.unspent, entry.countState = a.escrowed(), a.countState
		entry.Amount += entry.unspent
	case Rate:
		entry = a.entry()
		if entry.ExpiresUS != a.savedFullUS {
			entry.unspent = 1
		}
	}
	return entry
}

func (a *account) restore(entry Saved, nowUS int64) {
	switch {
	case a.limit.Kind == Ceiling:
		if a.limit.IsBalance() {
			a.raiseBalance(entry.Size)
		}
		a.debited, a.level = entry.Amount, a.most()-entry.Amount+entry.unspent
		a.fromUS, a.countState = entry.AtUS, entry.countState
		a.upTo, a.withdrawnUpTo, a.withdrawal = entry.UpTo, entry.UpTo, entry.Withdrawal
	case a.limit.Kind == Rate && entry.ExpiresUS > nowUS:
		a.level, a.atUS = entry.Amount, min(entry.AtUS, nowUS)
		if entry.unspent == 0 {
			a.savedFullUS = entry.ExpiresUS
		}
	}
}

func (s *Shard) markUnsaved(a *account) {
	if !a.unsaved {
		a.unsaved, s.unsaved = true, append(s.unsaved, a)
	}
}

// SaveIsLate reports whether [Shard.Unsaved] should not wait for the next tick.
func (s *Shard) SaveIsLate() bool { return s.saveIsLate }

// Unsaved returns a change to store, all or nothing. Unless it is empty, call [Shard.Saved] with it before asking
// again. The store must refuse it if a later save, or a later owner, has got there first.
func (s *Shard) Unsaved() State {
	entries := make([]Saved, len(s.unsaved))
	for i, a := range s.unsaved {
		entries[i] = a.entry()
		if a.limit.Kind == Ceiling {
			ahead := a.escrowAhead()
			for _, h := range a.holders {
				if h.awaits != nothing {
					ahead += h.waiting + min(h.want, max(a.maxSpare(), 0))
				}
			}
			entries[i].Amount += max(min(ahead, a.level), 0)
			a.debited = min(a.debited, entries[i].Amount)
			if a.upTo > a.withdrawnUpTo {
				entries[i].UpTo, entries[i].Withdrawal = a.upTo, s.nextNumber()
			}
		}
		a.unsaved, a.saving, a.savesBegun = false, true, a.savesBegun+1
	}
	clear(s.unsaved)
	s.unsaved, s.saveIsLate = s.unsaved[:0], false
	change := State{Entries: entries, Rights: s.takeUnsavedRights()}
	s.takeUnsavedLosses(&change)
	return change
}

// Saved says whether the store is known to have taken a change, and answers the asks that waited for it.
func (s *Shard) Saved(change State, stored bool, nowUS int64) {
	s.nowUS = nowUS
	s.lossesSaved(change, stored)
	for i, entry := range change.Entries {
		a := s.accounts[entry.Key]
		a.saving = false
		switch {
		case !stored:
			s.markUnsaved(a)
		case a.limit.Kind == Rate:
			a.savedFullUS = entry.ExpiresUS
		default:
			if a.debited, a.savesStored = entry.Amount, a.savesBegun; entry.Withdrawal > a.withdrawal {
				s.publish(a, &change.Entries[i])
			}
		}
	}
	// No node hears of its right before all the withdrawals that were saved with it are listed.
	s.rightsSaved(change.Rights, stored)
	for _, entry := range change.Entries {
		if a := s.accounts[entry.Key]; stored && a.limit.Kind == Ceiling {
			s.regrant(a)
		}
	}
}

// Close returns the change that lets the next owner go on exactly where this one
// stops. The shard must not be used afterwards.
func (s *Shard) Close(nowUS int64) State {
	var entries []Saved
	for _, a := range s.active {
		a.refill(nowUS)
		if a.limit.Kind != Slots {
			entries = append(entries, a.entry())
		}
	}
	for _, entry := range s.dormant {
		if entry.unspent > 0 && entry.ExpiresUS > nowUS {
			if s.id.Global() {
				entry.Amount -= entry.unspent
			}
			entry.unspent, entry.countState = 0, countState{}
			entries = append(entries, entry)
		}
	}
	s.nowUS = nowUS
	s.saveSilentRights(0)
	change := State{Entries: entries, Rights: s.takeUnsavedRights()}
	if s.id.Global() {
		s.closeLosses(&change)
	}
	return change
}
