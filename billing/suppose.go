package billing

// A dry run prices a tenant on a ledger that supposes the change has been stored. Whatever reads a table that
// the change would write lets the supposition amend what it read, and all else is the code of a real estimate.

import "slices"

// supposition is a change to one tenant that is not stored. The zero value, which a real ledger has, changes nothing.
type supposition struct {
	// config takes the place of the stored history.
	config *configHistory
	// grant and exclusion are new, or take the place of the stored one with their id.
	grant     *Grant
	exclusion *Exclusion
	void      *supposedVoid
}

// supposedVoid is what a void would store.
type supposedVoid struct {
	account Account
	drawing *Drawing // or nil
	carried []Line
}

// supposing returns a ledger that is only for reading the one tenant that s is about.
func (l *Ledger) supposing(s supposition) *Ledger {
	other := *l
	other.supposed, other.Balances = s, &Balances{ledger: &other}
	return &other
}

func (s *supposition) withGrant(grants []Grant) []Grant {
	if s.grant == nil {
		return grants
	} else if i := slices.IndexFunc(grants, func(g Grant) bool { return g.ID == s.grant.ID }); i >= 0 {
		grants[i] = *s.grant
		return grants
	}
	return append(grants, *s.grant)
}

func (s *supposition) withExclusion(log ExclusionLog) ExclusionLog {
	if s.exclusion == nil {
		return log
	} else if stored := log.find(s.exclusion.ID); stored != nil {
		*stored = *s.exclusion
		return log
	}
	return append(log, *s.exclusion)
}

// amendAccount replaces a stored account with the one that a void would leave.
func (s *supposition) amendAccount(a *Account) {
	if s.void == nil || a.Period != s.void.account.Period || a.Tenant != s.void.account.Tenant {
		return
	}
	*a = s.void.account
	a.Billed, a.billedTotals = slices.Clone(a.Billed), nil
	for _, currency := range currencies(a.Billed) {
		_, minor := inCurrency(a.Billed, currency)
		a.billedTotals = append(a.billedTotals, billedAmount{currency, minor})
	}
}

// amendDrawing gives a holder that has been measured the drawing that a void would leave.
func (s *supposition) amendDrawing(h *holder) {
	if s.void == nil || s.void.drawing == nil {
		return
	}
	if p := h.period(s.void.account.Period); p != nil {
		p.stored, p.stretches = s.void.drawing, s.void.drawing.Stretches
	}
}

func (s *supposition) amendCarried(carried map[string][]Line) {
	if s.void != nil {
		carried[s.void.account.Tenant] = s.void.carried
	}
}
