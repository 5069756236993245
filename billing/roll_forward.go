package billing

import (
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// RollForward is a balance over a range of whole days.
type RollForward struct {
	Opening Signed
	Flows
	// Closing is not worked out from the flows, but from what each grant had left and what was owed.
	Closing Signed
	// Causes is why Closing is below 0.
	Causes []Cause
}

// Remainder is what the flows do not explain. It is 0 unless a grant has paid more than it held, or is gone.
func (r *RollForward) Remainder() Signed { return r.Opening.Add(r.net()).Sub(r.Closing) }

// RollForward needs the position to have been read with its history.
func (p *Position) RollForward(b *Balance, over books.Range) (r RollForward) {
	for _, e := range b.Entries {
		if e.TimeUS < over.FromUS {
			r.Opening = r.Opening.Add(e.net())
		} else if e.TimeUS < over.ToUS {
			r.Add(e.Flows)
		}
	}
	left, later := map[string]schemas.Quantity{}, map[string]bool{}
	for _, g := range b.Grants {
		switch ended := !g.RevokedAt.IsZero() || g.EndUS() <= p.NowUS; {
		case g.datedUS >= over.ToUS:
			later[g.ID] = true
		case ended && g.EndUS() < over.ToUS:
			left[g.ID] = g.Amount.Minus(g.Unused)
		default:
			left[g.ID] = g.Amount
		}
	}
	debt := func(s *Stretch) schemas.Quantity {
		owed := s.owed()
		for _, paid := range s.Paid {
			if later[paid.Grant] {
				owed = owed.Plus(paid.Amount)
			}
		}
		return owed
	}
	stretches := slices.DeleteFunc(slices.Clone(p.stretches), func(s *Stretch) bool { return s.FromUS >= over.ToUS || s.Currency != b.Currency })
	for _, s := range stretches {
		r.Closing.Minus = r.Closing.Minus.Plus(debt(s))
		for _, paid := range s.Paid {
			left[paid.Grant] = left[paid.Grant].Minus(paid.Amount)
		}
	}
	for _, amount := range left {
		r.Closing.Plus = r.Closing.Plus.Plus(amount)
	}
	if r.Closing.Sign() < 0 {
		r.Causes = causesOfDebt(b.Currency, stretches, debt)
	}
	return r
}
