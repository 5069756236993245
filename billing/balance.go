package billing

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Balance is a tenant's money in one currency. Granted − Spent − Expired − Revoked is Left − Owed.
type Balance struct {
	Currency                         string
	Granted, Spent, Expired, Revoked schemas.Quantity
	// Left is the unused part of the grants that have not ended. Owed is the part of Spent that no grant has paid.
	Left, Owed schemas.Quantity
	// Gate and Overrun are the sums of the balance and overrun meters, over the records that Spent is for.
	Gate, Overrun schemas.Quantity
	// Grants are in the order in which they were added.
	Grants []GrantState

	// Entries is the balance's history in order, and Causes is why it owes. See [BalanceQuery.History].
	Entries []Entry
	Causes  []Cause
}

// GrantState is a grant, and how much has been drawn from it.
type GrantState struct {
	Grant
	// Unused has expired or been taken back, if the grant has ended.
	Drawn, Unused schemas.Quantity
	// datedUS is its time in the history: when it was added, or else the first usage that it paid for without there being a debt.
	datedUS int64
}

// Entry is one change of a balance.
type Entry struct {
	TimeUS int64
	Flows
}

// Flows is how a balance has changed.
type Flows struct {
	Granted, Spent, Expired, Revoked schemas.Quantity
	// Gate is what gateways counted as spent.
	Gate schemas.Quantity
}

// Add adds other flows to f.
func (f *Flows) Add(o Flows) {
	*f = Flows{f.Granted.Plus(o.Granted), f.Spent.Plus(o.Spent), f.Expired.Plus(o.Expired), f.Revoked.Plus(o.Revoked), f.Gate.Plus(o.Gate)}
}

func (f *Flows) net() Signed { return Signed{f.Granted, f.Spent.Plus(f.Expired).Plus(f.Revoked)} }

// Signed is an exact amount that may be below 0. It is Plus − Minus.
type Signed struct{ Plus, Minus schemas.Quantity }

// Add returns s + o.
func (s Signed) Add(o Signed) Signed { return Signed{s.Plus.Plus(o.Plus), s.Minus.Plus(o.Minus)} }

// Sub returns s − o.
func (s Signed) Sub(o Signed) Signed { return s.Add(Signed{o.Minus, o.Plus}) }

// Sign returns -1, 0 or 1.
func (s Signed) Sign() int { return s.Plus.Compare(s.Minus) }

// Format is like [price.FormatExact].
func (s Signed) Format(currency string) string {
	if s.Sign() < 0 {
		return "-" + price.FormatExact(s.Minus.Minus(s.Plus), currency)
	}
	return price.FormatExact(s.Plus.Minus(s.Minus), currency)
}

// Available returns what can be spent.
func (b *Balance) Available() Signed { return Signed{b.Left, b.Owed} }

// AvailableTicks is [Balance.Available] in ticks, rounded down.
func (b *Balance) AvailableTicks() int64 {
	// What has been granted is a whole number of ticks, so it is the rest that is rounded, and up.
	return int64(price.Ticks(b.Granted)) - int64(price.Ticks(b.Granted.Minus(b.Left).Plus(b.Owed)))
}

// Cause is why a balance is below 0.
type Cause string

// The causes.
const (
	CauseEvents  Cause = "events"
	CauseImports Cause = "imports" // and any other requests that no gateway held to the balance
	CauseOverrun Cause = "overrun" // an upstream reported more than was reserved
	CausePrice   Cause = "price_change"
	// CauseUnenforced is for requests that gateways priced rightly and did not refuse, as while enforcement is off.
	CauseUnenforced Cause = "unenforced"
)

// CausesText lists causes in words.
func CausesText(causes []Cause) string {
	words := make([]string, len(causes))
	for i, c := range causes {
		words[i] = cmp.Or(map[Cause]string{
			CauseOverrun: "usage beyond what was reserved", CausePrice: "a change of price", CauseUnenforced: "requests served while it was not enforced",
		}[c], string(c))
	}
	return strings.Join(words, " and ")
}

// balanceOf sums one currency's grants and stretches, once those have drawn.
func balanceOf(currency string, grants []Grant, stretches []*Stretch, nowUS int64, history bool) Balance {
	b := Balance{Currency: currency}
	index := map[string]int{}
	for _, g := range grants {
		if g.Currency == currency {
			index[g.ID], b.Grants = len(b.Grants), append(b.Grants, GrantState{Grant: g, datedUS: min(g.AddedAt.UnixMicro(), g.EndUS()-1)})
		}
	}
	var total Flows
	note := func(timeUS int64, f Flows) {
		if total.Add(f); history && f != (Flows{}) {
			b.Entries = append(b.Entries, Entry{timeUS, f})
		}
	}
	for _, s := range stretches {
		f := Flows{Gate: s.Gate[schemas.BalanceMeter(currency)]}
		if b.Overrun = b.Overrun.Plus(s.Gate[schemas.OverrunMeter(currency)]); s.Currency == currency {
			f.Spent, b.Owed = s.drawn(), b.Owed.Plus(s.owed())
		}
		note(s.FromUS, f)
		for _, p := range s.Paid {
			if i, known := index[p.Grant]; known {
				g := &b.Grants[i]
				if g.Drawn = g.Drawn.Plus(p.Amount); !s.Prepaid || g.startUS() == 0 {
					g.datedUS = min(g.datedUS, s.FromUS)
				}
			}
		}
	}
	for i := range b.Grants {
		g := &b.Grants[i]
		note(g.datedUS, Flows{Granted: g.Amount})
		switch g.Unused = g.Amount.Minus(g.Drawn); {
		case !g.RevokedAt.IsZero():
			note(g.EndUS(), Flows{Revoked: g.Unused})
		case g.EndUS() <= nowUS:
			note(g.EndUS(), Flows{Expired: g.Unused})
		default:
			b.Left = b.Left.Plus(g.Unused)
		}
	}
	b.Granted, b.Spent, b.Expired, b.Revoked, b.Gate = total.Granted, total.Spent, total.Expired, total.Revoked, total.Gate
	slices.SortStableFunc(b.Entries, func(x, y Entry) int { return cmp.Compare(x.TimeUS, y.TimeUS) })
	if history && b.Available().Sign() < 0 {
		b.Causes = causesOfDebt(currency, stretches, (*Stretch).owed)
	}
	return b
}

// causesOfDebt looks at the stretches that owe. If gateways reserved all of those, then usage that reserved
// nothing came late and took their money, so it goes on to the ones before.
func causesOfDebt(currency string, stretches []*Stretch, debt func(*Stretch) schemas.Quantity) (causes []Cause) {
	note := func(cause Cause, found bool) {
		if found && !slices.Contains(causes, cause) {
			causes = append(causes, cause)
		}
	}
	for _, s := range slices.Backward(stretches) {
		if s.Currency != currency || s.drawn().IsZero() || debt(s).IsZero() && causes != nil {
			continue
		}
		note(CauseEvents, s.Events)
		note(CauseImports, s.Imports)
		note(CauseOverrun, !s.Gate[schemas.OverrunMeter(currency)].IsZero())
		note(CausePrice, !s.Events && !s.Imports && s.Cost.Compare(s.Gate[schemas.BalanceMeter(currency)]) > 0)
	}
	note(CauseUnenforced, causes == nil)
	slices.Sort(causes)
	return causes
}

// paceUS is how far back a balance's pace is taken.
const paceUS = int64(7 * 24 * time.Hour / time.Microsecond)

// pace returns what was spent in each microsecond of late. It is an estimate, so it is a float.
func (b *Balance) pace(nowUS int64) float64 {
	var spent schemas.Quantity
	sinceUS := nowUS - int64(time.Hour/time.Microsecond)
	for _, e := range b.Entries {
		if !e.Spent.IsZero() && e.TimeUS >= nowUS-paceUS {
			spent = spent.Plus(e.Spent)
		}
		if !e.Spent.IsZero() {
			sinceUS = min(sinceUS, max(e.TimeUS, nowUS-paceUS))
		}
	}
	return roughly(spent) / float64(nowUS-sinceUS)
}

func roughly(q schemas.Quantity) float64 {
	return float64(q.Whole) + float64(q.Fraction)/math.Pow10(schemas.QuantityPlaces)
}

// runsOut returns when the last live grant will have been used or have expired, at a pace. It is the zero time for never, or if none is left.
func (b *Balance) runsOut(nowUS int64, pace float64) time.Time {
	live := slices.DeleteFunc(slices.Clone(b.Grants), func(g GrantState) bool { return g.Unused.IsZero() || !g.RevokedAt.IsZero() || g.EndUS() <= nowUS })
	slices.SortStableFunc(live, func(x, y GrantState) int { return cmp.Compare(x.EndUS(), y.EndUS()) })
	atUS := float64(nowUS)
	for _, g := range live {
		atUS = min(atUS+roughly(g.Unused)/pace, float64(g.EndUS()))
	}
	if len(live) == 0 || atUS >= float64(schemas.MaxTimeUS) {
		return time.Time{}
	}
	return instant(int64(atUS)).Truncate(time.Second)
}
