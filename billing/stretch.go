package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// PeriodUsage is a tenant's period so far. Its sums and its gate meters are of the same records.
type PeriodUsage struct {
	Account *Account
	// Parts are those that cost something, with their quantities, in a month of so many Days. Their prices are those that gateways charge.
	Parts []price.Part
	Days  int
	// Today is the index in Parts of the one that holds now, or -1.
	Today int
	// Cost is that of the usage lines after their discounts, by currency, not rounded.
	Cost map[string]schemas.Quantity
	Gate map[string]schemas.Quantity

	charged []Part // goes with Parts
}

// periodCosts is a period cut into stretches, and priced.
type periodCosts struct {
	usage PeriodUsage
	// stretches leaves out those with no cost and no gate meter.
	stretches []Stretch
	err       error // the usage cannot be priced
}

// costReader gathers one account's usage by stretch.
type costReader struct {
	account *Account
	// pinned is what a close has stored of the period, if any.
	pinned []Stretch
	cuts   []int64
	// These have an entry for each stretch.
	stretches  []Stretch
	parts      []int                // the index of its part, or -1
	quantities [][]schemas.Quantity // of that part's charges, or nil for no usage

	seen bool // as in accountUsage
	gate map[string]schemas.Quantity
}

func newCostReader(a *Account, grants []Grant, pinned []Stretch) (*costReader, error) {
	days, err := a.calendar()
	if err != nil {
		return nil, err
	}
	cuts := slices.Concat(a.Cuts(), days.startsUS)
	for i := range grants {
		g := &grants[i]
		cuts = append(cuts, g.startUS(), g.EndUS(), min(g.EndUS(), schemas.MaxTimeUS)+graceUS)
	}
	for _, s := range pinned {
		cuts = append(cuts, s.FromUS, s.ToUS)
	}
	cuts = slices.DeleteFunc(cuts, func(us int64) bool { return us < a.From.UnixMicro() || us > a.To.UnixMicro() })
	slices.Sort(cuts)
	r := &costReader{account: a, pinned: pinned, cuts: slices.Compact(cuts), gate: map[string]schemas.Quantity{}}
	for i, toUS := range r.cuts[1:] {
		s := Stretch{FromUS: r.cuts[i], ToUS: toUS}
		part := slices.IndexFunc(a.Parts, func(p Part) bool { return p.Price != nil && p.holds(s.FromUS) })
		if part >= 0 {
			s.Currency, s.Prepaid = a.Parts[part].Price.Currency, a.Parts[part].Prepaid
		}
		r.stretches, r.parts, r.quantities = append(r.stretches, s), append(r.parts, part), append(r.quantities, nil)
	}
	return r, nil
}

// readCosts reads the readers' usage, from a pin or else from what has arrived. They are of one period, in the order of tenants.
func (l *Ledger) readCosts(ctx context.Context, readers []*costReader, pin *books.Pin, excluded []books.Exclusion) ([]periodCosts, error) {
	q := books.MeteredQuery{Pin: pin, Cuts: map[string][]int64{}}
	byTenant, filtered := map[string]*costReader{}, map[string]bool{}
	var unsummed roster
	all := roster{excluded: excluded}
	for _, r := range readers {
		a := r.account
		all.accounts = append(all.accounts, a)
		byTenant[a.Tenant], q.Cuts[a.Tenant], q.Range = r, r.cuts, union(q.Range, a.Range())
		for _, p := range a.Parts {
			for j := 0; p.Price != nil && j < len(p.Price.Charges); j++ {
				for name := range p.Price.Charges[j].Where {
					filtered[name] = true
				}
			}
		}
		if apart := r.unsummed(); apart != nil {
			unsummed.accounts = append(unsummed.accounts, apart)
		}
	}
	q.Rulings = all.rulings()
	dimensions := slices.Sorted(maps.Keys(filtered))
	if err := l.usage.Stretches(ctx, q, dimensions, func(u *books.StretchUsage) { byTenant[u.Tenant].add(u, dimensions) }); err != nil {
		return nil, err
	}
	// These are read second, so a record that arrives meanwhile has its cost counted before its gate meters, which is the safe order.
	details, err := unsummed.details(ctx, q, func(ctx context.Context, q books.DetailQuery, each func(*books.Detail)) error {
		q.ExactCuts = true
		return l.usage.Details(ctx, q, each)
	})
	if err != nil {
		return nil, err
	}
	for tenant, d := range details {
		for at, split := range d.quantities {
			byTenant[tenant].addQuantity(at.part, at.charge, split.total)
		}
	}
	frozen, err := l.catalog.FrozenDays(ctx, q.Range)
	costs := make([]periodCosts, len(readers))
	for i, r := range readers {
		costs[i] = r.finish(frozen)
	}
	return costs, err
}

// unsummed returns an account with a part for each stretch, and only the charges that are no sums. It is nil if there are none.
func (r *costReader) unsummed() *Account {
	prices, found := make([]*price.Price, len(r.account.Parts)), false
	for i, p := range r.account.Parts {
		if p.Price == nil || !slices.ContainsFunc(p.Price.Charges, func(c price.Charge) bool { return !c.Sums() }) {
			continue
		}
		prices[i], found = &price.Price{Charges: make([]price.Charge, len(p.Price.Charges))}, true
		for j, c := range p.Price.Charges {
			if !c.Sums() {
				prices[i].Charges[j] = c
			}
		}
	}
	if !found {
		return nil
	}
	a := &Account{Tenant: r.account.Tenant, From: r.account.From, To: r.account.To, Parts: make([]Part, len(r.stretches))}
	for i, s := range r.stretches {
		if a.Parts[i] = (Part{From: instant(s.FromUS), To: instant(s.ToUS)}); r.parts[i] >= 0 {
			a.Parts[i].Price = prices[r.parts[i]]
		}
	}
	return a
}

func (r *costReader) add(u *books.StretchUsage, dimensions []string) {
	i, found := slices.BinarySearch(r.cuts[:len(r.stretches)], u.FromUS)
	if !found {
		return // it is of the period before or after
	}
	s := &r.stretches[i]
	for meter, n := range u.Gate {
		if r.gate[meter] = r.gate[meter].Plus(n); schemas.IsBalanceMeter(meter) || strings.HasPrefix(meter, schemas.OverrunMeter("")) {
			s.Gate = withAdded(s.Gate, meter, n)
		}
		s.Included = s.Included || strings.HasPrefix(meter, schemas.IncludedMeter(""))
	}
	r.seen = r.seen || slices.ContainsFunc(r.account.Parts, func(p Part) bool { return p.IfSeen && p.holds(u.FromUS) })
	if r.parts[i] < 0 {
		return
	}
	dimension := func(name string) string { return u.Values[slices.Index(dimensions, name)] }
	charges := r.account.Parts[r.parts[i]].Price.Charges
	for j := range charges {
		c := &charges[j]
		n := u.Of(c.Counts())
		if c.Of != "" {
			n = schemas.Whole(u.Requests + u.Events)
		}
		if n.IsZero() || !c.Covers(u.API, u.Event) || !c.Where.Matches(dimension) {
			continue
		}
		s.Events, s.Imports = s.Events || u.Event != "", s.Imports || u.Event == "" && len(u.Gate) == 0
		if c.Sums() {
			r.addQuantity(i, j, n)
		}
	}
}

func withAdded(sums map[string]schemas.Quantity, key string, n schemas.Quantity) map[string]schemas.Quantity {
	if sums == nil {
		sums = map[string]schemas.Quantity{}
	}
	sums[key] = sums[key].Plus(n)
	return sums
}

func (r *costReader) addQuantity(stretch, charge int, n schemas.Quantity) {
	if r.quantities[stretch] == nil {
		r.quantities[stretch] = make([]schemas.Quantity, len(r.account.Parts[r.parts[stretch]].Price.Charges))
	}
	r.quantities[stretch][charge] = r.quantities[stretch][charge].Plus(n)
}

// finish prices the period up to the end of each stretch. A stretch costs what it adds.
func (r *costReader) finish(frozen []time.Time) periodCosts {
	t := r.account.usageOf(Usage{})
	t.seen = r.seen
	u := PeriodUsage{Account: r.account, Gate: r.gate}
	if u.charged, u.Parts = t.charged(); len(u.charged) > 0 { // Parts shares its quantities with t
		u.Days = u.charged[0].Of
	}
	soFar := make([]schemas.Quantity, len(r.stretches))
	for i, quantities := range r.quantities {
		for j, n := range quantities {
			sum := &t.parts[r.parts[i]].Quantities[j]
			*sum = sum.Plus(n)
		}
		if i == 0 || quantities != nil {
			var err error
			if u.Cost, err = r.account.lessVoid(price.UsageCost(u.Parts, u.Days)); err != nil && r.account.Pin != 0 {
				return periodCosts{usage: u, stretches: r.pinned} // no close will correct it either
			} else if err != nil {
				return periodCosts{usage: u, err: fmt.Errorf("pricing %s for tenant %q: %w", r.account.Period, r.account.Tenant, err)}
			}
		}
		soFar[i] = u.Cost[r.stretches[i].Currency]
	}
	for currency, total := range u.Cost {
		r.spread(currency, soFar, total)
	}
	r.keepFrozenCuts(frozen)
	r.noteTakenUnits()
	u.Parts = price.AtGate(u.Parts)
	stretches := slices.DeleteFunc(r.stretches, func(s Stretch) bool { return s.Cost.IsZero() && s.Gate == nil })
	carryOver(r.pinned, stretches)
	return periodCosts{usage: u, stretches: slices.Clone(stretches)}
}

// noteTakenUnits marks the requests that gateways served as included, and that cost money because events or imports had used those units.
func (r *costReader) noteTakenUnits() {
	var events, imports bool
	for i := range r.stretches {
		if s := &r.stretches[i]; s.Cost.IsZero() {
			events, imports = events || s.Events, imports || s.Imports
		} else if s.Included && s.Cost.Compare(s.Gate[schemas.BalanceMeter(s.Currency)]) > 0 {
			s.Events, s.Imports = s.Events || events, s.Imports || imports
		}
	}
}

// spread turns one currency's running cost into the cost of each stretch. Where the running cost falls,
// as it does when a volume tier is reached, the saving comes off the stretches just before.
func (r *costReader) spread(currency string, soFar []schemas.Quantity, total schemas.Quantity) {
	var next *Stretch
	for i := range slices.Backward(r.stretches) {
		s := &r.stretches[i]
		if s.Currency != currency {
			continue
		}
		if next != nil {
			total = smaller(total, soFar[i])
			next.Cost = next.Cost.Minus(total)
		}
		s.Cost, next = total, s
	}
}

// keepFrozenCuts makes up for the records that retention has dropped. A quarter hour with cuts in it now counts
// as wholly before the first of them, so the stretches after those get back the cost that a close gave them.
func (r *costReader) keepFrozenCuts(frozen []time.Time) {
	againstPinned := func(s *Stretch) (short, beyond schemas.Quantity) {
		var pinned schemas.Quantity
		if i := slices.IndexFunc(r.pinned, func(old Stretch) bool { return old.FromUS == s.FromUS }); i >= 0 {
			pinned = r.pinned[i].Cost
		}
		return pinned.Minus(s.Cost), s.Cost.Minus(pinned)
	}
	for i := range r.stretches {
		after, quarterUS := &r.stretches[i], schemas.QuarterOf(r.stretches[i].FromUS)
		if after.FromUS == quarterUS || !books.IsFrozen(frozen, quarterUS) {
			continue
		}
		before := &r.stretches[slices.IndexFunc(r.stretches, func(s Stretch) bool { return s.ToUS > quarterUS })]
		short, _ := againstPinned(after)
		_, beyond := againstPinned(before)
		moved := smaller(short, beyond)
		before.Cost, after.Cost = before.Cost.Minus(moved), after.Cost.Plus(moved)
	}
}
