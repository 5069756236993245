package billing

import (
	"cmp"
	"slices"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// Stretch is a tenant's usage over a time in which nothing that bears on its balance changes: it lies within one day and
// one price, and no grant starts or ends in it.
type Stretch struct {
	FromUS   int64  `json:"from_us"`
	ToUS     int64  `json:"to_us"`
	Currency string `json:"currency,omitempty"` // empty if the tenant had no price
	Prepaid  bool   `json:"prepaid,omitempty"`
	// Cost is what the stretch adds to its period's usage lines, not rounded.
	Cost schemas.Quantity `json:"cost,omitzero"`
	// Gate has the records' balance and overrun meters.
	Gate map[string]schemas.Quantity `json:"gate,omitempty"`
	// Events and Imports say that some of the cost is due to such usage, which reserved nothing.
	Events  bool `json:"events,omitempty"`
	Imports bool `json:"imports,omitempty"`
	// Included says that gateways served some of it from a plan's included units.
	Included bool `json:"included,omitempty"`

	// Paid and Invoiced are how the cost was met. What they leave of it is owed.
	Paid     []Payment        `json:"paid,omitempty"`
	Invoiced schemas.Quantity `json:"invoiced,omitzero"`
}

// Payment is an amount that was drawn from a grant.
type Payment struct {
	Grant  string           `json:"grant"`
	Amount schemas.Quantity `json:"amount"`
}

// drawn is the part of the cost that is not invoiced.
func (s *Stretch) drawn() schemas.Quantity { return s.Cost.Minus(s.Invoiced) }

// owed is the part of the cost that neither a grant nor an invoice has met.
func (s *Stretch) owed() schemas.Quantity {
	owed := s.drawn()
	for _, p := range s.Paid {
		owed = owed.Minus(p.Amount)
	}
	return owed
}

// reserved is what gateways had set aside for the stretch. A request that held the last included units costs money
// if another, which had to pay, ended first. The balance kept that price back, though no gate meter has it.
func (s *Stretch) reserved() schemas.Quantity {
	charged := s.Gate[schemas.BalanceMeter(s.Currency)]
	if s.Included && !s.Events && !s.Imports && s.Cost.Compare(charged) > 0 {
		charged = s.Cost
	}
	return charged.Minus(s.Gate[schemas.OverrunMeter(s.Currency)])
}

func smaller(a, b schemas.Quantity) schemas.Quantity { return a.Minus(a.Minus(b)) }

// graceUS is how long after its end a grant still pays for what gateways had reserved on it.
const graceUS = int64(7 * 24 * time.Hour / time.Microsecond)

// draw meets what is owed of one tenant's stretches, which are in order. Payments that they have already stand.
// A stretch draws on:
//
//  1. the grants that were live at its time, earliest expiry first;
//  2. those that had ended within graceUS, up to what gateways had reserved for it;
//  3. those that were added later, earliest expiry first.
//
// The rest is invoiced or, on a prepaid plan, stays owed.
func draw(grants []Grant, stretches []*Stretch) {
	byID, byExpiry := make(map[string]*funds, len(grants)), make([]*funds, len(grants))
	var revokedUS []int64
	for i := range grants {
		byExpiry[i] = &funds{Grant: &grants[i], left: grants[i].Amount}
		if byID[grants[i].ID] = byExpiry[i]; !grants[i].RevokedAt.IsZero() {
			revokedUS = append(revokedUS, grants[i].EndUS())
		}
	}
	slices.SortStableFunc(byExpiry, func(a, b *funds) int { return cmp.Compare(a.expiryUS(), b.expiryUS()) })
	// What was taken back has been refunded. So a grant that is added after that does not take over a debt that the other had paid.
	slices.Sort(revokedUS)
	revokedBefore := func(f *funds) int {
		n, _ := slices.BinarySearch(revokedUS, f.startUS()+1)
		return n
	}
	later := slices.Clone(byExpiry)
	slices.SortStableFunc(later, func(a, b *funds) int { return cmp.Compare(revokedBefore(a), revokedBefore(b)) })

	for _, s := range stretches {
		for _, p := range s.Paid {
			if f := byID[p.Grant]; f != nil {
				f.left = f.left.Minus(p.Amount)
			}
		}
	}
	for _, s := range stretches {
		reserved := s.reserved()
		for _, p := range s.Paid {
			if f := byID[p.Grant]; f != nil && f.EndUS() <= s.FromUS {
				reserved = reserved.Minus(p.Amount)
			}
		}
		s.pay(s.owed(), byExpiry, func(g *Grant) bool { return g.startUS() <= s.FromUS && s.FromUS < g.EndUS() })
		s.pay(smaller(s.owed(), reserved), byExpiry, func(g *Grant) bool { return g.EndUS() <= s.FromUS && s.FromUS-graceUS < g.EndUS() })
		s.pay(s.owed(), later, func(g *Grant) bool { return s.FromUS < g.startUS() })
		if !s.Prepaid {
			s.Invoiced = s.Invoiced.Plus(s.owed())
		}
	}
}

// funds is a grant, and what is left of it.
type funds struct {
	*Grant
	left schemas.Quantity
}

// pay draws up to an amount from the grants that may pay, in their order.
func (s *Stretch) pay(amount schemas.Quantity, from []*funds, may func(*Grant) bool) {
	for _, f := range from {
		if amount.IsZero() {
			return
		}
		if !f.left.IsZero() && f.Currency == s.Currency && may(f.Grant) {
			taken := smaller(amount, f.left)
			amount, f.left, s.Paid = amount.Minus(taken), f.left.Minus(taken), withPayment(s.Paid, Payment{f.ID, taken})
		}
	}
}

// withPayment returns a copy of the payments with another added in.
func withPayment(paid []Payment, p Payment) []Payment {
	paid = slices.Clone(paid)
	i := slices.IndexFunc(paid, func(earlier Payment) bool { return earlier.Grant == p.Grant })
	if i < 0 {
		return append(paid, p)
	}
	paid[i].Amount = paid[i].Amount.Plus(p.Amount)
	return paid
}

// carryOver gives a period's stretches, priced again, the payments that a close gave them. Each new stretch lies within one
// old one, or none. Where the cost has risen the rest is owed. Where it has fallen, what was met last is given back first.
func carryOver(was, is []Stretch) {
	next := 0
	for _, old := range was {
		paid, invoiced := slices.Clone(old.Paid), old.Invoiced
		for ; next < len(is) && is[next].FromUS < old.ToUS; next++ {
			s := &is[next]
			if s.FromUS < old.FromUS {
				continue
			}
			for i := range paid {
				if taken := smaller(paid[i].Amount, s.owed()); !taken.IsZero() {
					s.Paid, paid[i].Amount = append(s.Paid, Payment{paid[i].Grant, taken}), paid[i].Amount.Minus(taken)
				}
			}
			s.Invoiced = smaller(invoiced, s.owed())
			invoiced = invoiced.Minus(s.Invoiced)
		}
	}
}
