package billing

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Part is a run of days on one plan at one price.
type Part struct {
	Plan string    `json:"plan"`
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	price.Share
	Price *price.Price `json:"price,omitempty"` // nil if the plan had none. It has the tenant's contract in it.
	// Discounts hold on all of the part's days.
	Discounts []price.Discount `json:"discounts,omitempty"`
	// IfSeen marks days on which the tenant was not listed. They cost nothing,
	// not even a base, unless it has a record on one of them.
	IfSeen bool `json:"if_seen,omitempty"`
	// Prepaid marks days whose usage is all drawn from the balance, even past 0.
	Prepaid bool `json:"prepaid,omitempty"`
	// Billable is set if the plan has ever changed the statuses that it bills. It then overrules what the records say.
	Billable []BilledStatuses `json:"billable,omitempty"`
}

func (p *Part) holds(timeUS int64) bool {
	return p.From.UnixMicro() <= timeUS && timeUS < p.To.UnixMicro()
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
	// Days is nil for a calendar month.
	Days *Days `json:"days,omitempty"`
	// Parts leaves out days on which the tenant was not served.
	Parts []Part `json:"parts"`
	// Commitment is the one that the period counts toward, or nil.
	Commitment *Commitment `json:"commitment,omitempty"`
	// TrueUps is the commit lines on the period's own invoices. They are no part of Billed.
	TrueUps []TrueUp `json:"true_ups,omitempty"`
	// Pin is the usage that the period was closed with, at ClosedAt.
	Pin      int64     `json:"pin"`
	ClosedAt time.Time `json:"closed_at"`
	// Billed is the period's lines as of BilledPin: those of its invoices, with every correction so far.
	// An account that was read with the rest of its period has billedTotals in their place. See [PeriodState.Documents].
	Billed    []Line `json:"billed"`
	BilledPin int64  `json:"billed_pin"`
	// Void lists the currencies whose invoice is void and has not been issued again. The period costs nothing in those.
	Void []string `json:"void,omitempty"`

	billedTotals []billedAmount
	// amended is the terms that the next close would put in their place, or nil. See amend.go.
	amended *Account
	// credits is the credit notes on the period's invoices. It is loaded only where the period may have been overcharged.
	credits []CreditNote
}

// Range returns the account's bounds.
func (a *Account) Range() books.Range { return between(a.From, a.To) }

// Cuts returns the moments at which the account's parts and bounds begin and end, in order.
func (a *Account) Cuts() []int64 {
	cuts := []int64{a.From.UnixMicro()}
	for _, p := range a.Parts {
		cuts = append(cuts, p.From.UnixMicro(), p.To.UnixMicro())
	}
	if a.amended != nil {
		cuts = append(cuts, a.amended.Cuts()...)
	}
	cuts = append(cuts, a.To.UnixMicro())
	slices.Sort(cuts)
	return slices.Compact(cuts)
}

func (a *Account) priced() bool {
	return slices.ContainsFunc(a.Parts, func(p Part) bool { return p.Price != nil }) || a.amended != nil && a.amended.priced()
}

// Usage is what an account is priced from.
type Usage struct {
	// No row of Sums may reach across one of [Account.Cuts]. One outside every part costs nothing.
	Sums    []books.Metered
	Details *Details
}

// Price prices the period on the terms that it was last billed on.
func (a *Account) Price(usage Usage) ([]Line, error) { return a.usageOf(usage).lines() }

// UsageCost is like [Account.Price], but gives what the usage lines come to in each currency after their discounts, not rounded.
func (a *Account) UsageCost(usage Usage) (map[string]schemas.Quantity, error) {
	charged, parts := a.usageOf(usage).charged()
	if len(charged) == 0 {
		return nil, nil
	}
	return a.lessVoid(price.UsageCost(parts, charged[0].Of))
}

// Due is like [Account.Price], but gives the lines that the next close would correct the period to, and what they leave out.
func (a *Account) Due(usage Usage) ([]Line, Uncharged, error) {
	t := a.usageOf(usage)
	_, lines, err := t.due()
	return lines, t.uncharged, err
}

// Amended reports whether [Account.Due] may differ from [Account.Price] on the same usage.
func (a *Account) Amended() bool { return a.amended != nil }

// accountUsage gathers an account's usage into a quantity for each charge of each part.
type accountUsage struct {
	*Account
	parts     []price.Part // only their quantities are set
	uncharged Uncharged
	// called says that the tenant has a record in the period, and seen that one is in an IfSeen part.
	called, seen bool
	records      uint64        // the billable ones
	amendment    *accountUsage // of the amended terms, if there are any
}

func (a *Account) usageOf(usage Usage) *accountUsage {
	t := &accountUsage{Account: a, parts: make([]price.Part, len(a.Parts))}
	for i, p := range a.Parts {
		if p.Price != nil {
			t.parts[i].Quantities = make([]schemas.Quantity, len(p.Price.Charges))
		}
	}
	for i := range usage.Sums {
		t.add(&usage.Sums[i])
	}
	details := cmp.Or(usage.Details, &Details{})
	for at, split := range details.quantities {
		p := &t.parts[at.part]
		if p.Quantities[at.charge] = split.total; p.ByValue == nil {
			p.ByValue = map[int]map[string]schemas.Quantity{}
		}
		p.ByValue[at.charge] = split.byValue
	}
	t.uncharged.Add(Uncharged{Unpriced: details.unpriced, Suspect: len(details.unpriced) > 0})
	if a.amended != nil {
		t.amendment = a.amended.usageOf(Usage{usage.Sums, details.amendment})
	}
	return t
}

func (t *accountUsage) add(u *books.Metered) {
	if t.From.UnixMicro() <= u.FromUS && u.FromUS < t.To.UnixMicro() {
		t.called, t.records = true, t.records+u.Requests+u.Events
	}
	for i := range t.Parts {
		p := &t.Parts[i]
		if !p.holds(u.FromUS) {
			continue
		}
		if t.seen = t.seen || p.IfSeen; p.Price == nil {
			continue
		}
		for j, n := range t.parts[i].Quantities {
			if c := &p.Price.Charges[j]; !c.Detailed() && c.Covers(u.API, u.Event) {
				t.parts[i].Quantities[j] = n.Plus(u.Of(c.Counts()))
			}
		}
		t.uncharged.addUncovered(p.Price, u)
		t.uncharged.Add(Uncharged{Unread: u.Unread})
	}
}

// charged returns the parts that cost something, and each of them as package price takes it.
func (t *accountUsage) charged() (charged []Part, parts []price.Part) {
	for i, p := range t.Parts {
		if p.Price == nil || p.IfSeen && !t.seen {
			continue
		}
		n := len(charged) - 1
		continues := n >= 0 && charged[n].Plan == p.Plan && charged[n].To.Equal(p.From)
		part := t.parts[i]
		part.Price, part.Discounts, part.Days, part.Continues = p.Price, p.Discounts, p.Days, continues
		charged, parts = append(charged, p), append(parts, part)
	}
	return charged, parts
}

func (t *accountUsage) lines() (lines []Line, err error) {
	charged, parts := t.charged()
	together := len(parts)
	if t.V == partsApartVersion {
		together = 1
	}
	for i := 0; i < len(parts); i += together {
		priced, err := price.Month(parts[i:i+together], charged[i].Of)
		if err != nil {
			return nil, fmt.Errorf("pricing %s for tenant %q: %w; if a record is wrong, `tollbook usage exclude` takes it out", t.Period, t.Tenant, err)
		}
		for _, l := range priced {
			first, last := charged[i+l.First], charged[i+l.Last]
			lines = append(lines, Line{Line: l.Line, Plan: last.Plan, From: first.From, To: last.To, Currency: l.Currency})
		}
	}
	return slices.DeleteFunc(lines, func(l Line) bool { return t.IsVoid(l.Currency) }), nil
}
