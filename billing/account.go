package billing

import (
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing/price"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Part is a run of days on one plan at one price. Each is priced on its own.
type Part struct {
	Plan string    `json:"plan"`
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	price.Share
	Price *rules.Price `json:"price,omitempty"` // nil if the plan had none
	// IfSeen marks days on which the tenant was not listed. They cost nothing,
	// not even a base, unless it has a record on one of them.
	IfSeen bool `json:"if_seen,omitempty"`
}

// Account is one tenant's period: its bounds and prices, which a close fixes
// for good, and how much of it has been invoiced.
type Account struct {
	V        int       `json:"v"`
	Tenant   string    `json:"tenant"`
	Period   Period    `json:"period"`
	Timezone string    `json:"timezone"`
	From     time.Time `json:"from"`
	To       time.Time `json:"to"`
	// Parts leaves out days on which the tenant was not served.
	Parts []Part `json:"parts"`
	// Pin is the usage that the period was closed with, at ClosedAt.
	Pin      int64     `json:"pin"`
	ClosedAt time.Time `json:"closed_at"`
	// Billed is the period's lines as of BilledPin: those of its invoices, with every correction so far.
	Billed    []Line `json:"billed"`
	BilledPin int64  `json:"billed_pin"`
}

// Range returns the account's bounds.
func (a *Account) Range() consumers.Range { return between(a.From, a.To) }

// Cuts returns the moments at which the account's parts and bounds begin and end, in order.
func (a *Account) Cuts() []int64 {
	cuts := []int64{a.From.UnixMicro()}
	for _, p := range a.Parts {
		cuts = append(cuts, p.From.UnixMicro(), p.To.UnixMicro())
	}
	return slices.Compact(append(cuts, a.To.UnixMicro()))
}

func (a *Account) priced() bool {
	return slices.ContainsFunc(a.Parts, func(p Part) bool { return p.Price != nil })
}

// Price prices the period from the given usage, with the account's prices. No
// row may reach across one of [Account.Cuts]; one outside every part costs nothing.
func (a *Account) Price(usage []consumers.Metered) ([]Line, error) {
	t := newTally(a)
	for _, u := range usage {
		t.add(u)
	}
	return t.lines()
}

// tally gathers an account's usage into a quantity for each charge of each part.
type tally struct {
	*Account
	quantities [][]uint64
	// called says that the tenant has a record in the period, and seen that one is in an IfSeen part.
	called, seen bool
}

func newTally(a *Account) *tally {
	t := &tally{Account: a, quantities: make([][]uint64, len(a.Parts))}
	for i, p := range a.Parts {
		if p.Price != nil {
			t.quantities[i] = make([]uint64, len(p.Price.Charges))
		}
	}
	return t
}

func (t *tally) add(u consumers.Metered) {
	t.called = t.called || t.From.UnixMicro() <= u.FromUS && u.FromUS < t.To.UnixMicro()
	for i, p := range t.Parts {
		if u.FromUS < p.From.UnixMicro() || u.FromUS >= p.To.UnixMicro() {
			continue
		}
		t.seen = t.seen || p.IfSeen
		for j := range t.quantities[i] {
			if c := &p.Price.Charges[j]; c.Covers(u.API) {
				t.quantities[i][j] += u.Of(c.Counts())
			}
		}
	}
}

func (t *tally) lines() (lines []Line, err error) {
	for i, p := range t.Parts {
		if p.Price == nil || p.IfSeen && !t.seen {
			continue
		}
		priced, _, err := price.Lines(p.Price, p.Share, t.quantities[i])
		if err != nil {
			return nil, fmt.Errorf("pricing %s for tenant %q on plan %q: %w", t.Period, t.Tenant, p.Plan, err)
		}
		for _, l := range priced {
			lines = append(lines, Line{Line: l, Plan: p.Plan, From: p.From, To: p.To, Currency: p.Price.Currency})
		}
	}
	return lines, nil
}
