package price

import (
	"cmp"
	"slices"
	"sort"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/schemas"
)

// A gateway charges each unit at its [Rate]. The books can charge more for it: the unit may start a package, enter
// a tier that has a flat fee, or reprice the month in a volume tier. This file finds how much a gateway may charge
// before the books' cost passes a balance. All its amounts are in ticks.

// Outlook is a month that may get more usage than the books have of it.
type Outlook struct {
	Parts []Part
	Days  int
	// Open has the parts that may get more, by index. For each charge it gives the units that gateways may serve free, or is nil.
	Open map[int][]schemas.Quantity
	// Ahead says that the month has not begun, so the balance has not paid what it costs with no usage.
	Ahead bool
}

// Margin is how far the books' cost of more usage can run ahead of a gateway's. The zero Margin is that of plain unit prices.
type Margin struct {
	fixed   uint64 // is due whatever gateways charge
	factor  uint64 // a tick at the gate is at most this many more in the books
	charges [][]jump
	// only is set if all that gateways can charge for is one kind of package.
	only *packages
}

// jump says that once gateways have charged at ticks for a charge, the books may be excess ahead of them.
type jump struct{ at, excess uint64 }

// packages is a package charge whose next left units are free or paid for.
type packages struct {
	Rate
	left schemas.Quantity
}

// Room returns the most that gateways may charge under a balance. That is more than the balance where the rest
// of a package has been paid for, and is negative only if the balance cannot pay what is due with no more usage.
func (g *Margin) Room(balance int64) int64 {
	left := balance - int64(g.fixed)
	if short := left - int64(g.most(0)); short < 0 {
		return short
	}
	if p := g.only; p != nil {
		affordable := uint64(left) / Ticks(p.Amount.Quantity())
		units := p.left.Plus(schemas.Whole(min(affordable, schemas.MaxQuantity/uint64(p.Size)) * uint64(p.Size)))
		if room := min(p.Cost(units), p.Cost(units.Plus(p.leastUnit()))-1); room < schemas.MaxQuantity-1 {
			return int64(room)
		}
	}
	tooMuch := sort.Search(int(left)/int(1+g.factor)+1, func(room int) bool { return g.most(uint64(room)) > uint64(left) })
	return int64(tooMuch) - 1
}

// most returns the most that the books can charge for usage that gateways charge room for.
func (g *Margin) most(room uint64) uint64 {
	total := room * (1 + g.factor)
	for _, jumps := range g.charges {
		var excess uint64
		for _, j := range jumps {
			if j.at <= room {
				excess = max(excess, j.excess)
			}
		}
		total = min(total+excess, 4*MaxTicks)
	}
	return total
}

// MarginOf returns the margin of a balance in one currency.
func MarginOf(currency string, months []Outlook) (Margin, error) {
	var g Margin
	var a arithmetic
	for _, o := range months {
		f := forecast{arithmetic: &a, Outlook: o, currency: currency}
		if o.Ahead {
			g.fixed = min(g.fixed+a.ticks(f.usageCost(o.Parts)), 2*MaxTicks)
		}
		for _, history := range chargeHistories(o.Parts) {
			f.addCharge(&g, history)
		}
	}
	if len(g.charges) > 1 {
		g.only = nil
	}
	return g, a.err
}

// forecast prices one month with more usage than it has.
type forecast struct {
	*arithmetic
	Outlook
	currency string
}

// opening is one version of a charge that gateways may still charge for.
type opening struct {
	Rate
	version *chargeVersion
	part    int
	free    schemas.Quantity
}

func (f *forecast) addCharge(g *Margin, history chargeHistory) {
	var open []opening
	for _, v := range history {
		o := opening{version: v, part: -1}
		for i := v.First; i <= v.Last && v.Currency == f.currency && len(v.Event) == 0; i++ {
			if free, isOpen := f.Open[i]; isOpen {
				if o.part = i; free != nil {
					o.free = o.free.Plus(free[v.indexIn(f.Parts, i)])
				}
			}
		}
		if o.part >= 0 {
			o.Rate = Rates(&Price{Charges: []Charge{*v.Charge}})[0]
			open = append(open, o)
		}
	}
	if len(open) == 0 {
		return
	}
	m := &month{parts: f.Parts, days: f.Days}
	tables := m.countDue(history)
	o := open[0]
	switch {
	case !slices.ContainsFunc(history, func(v *chargeVersion) bool { return !v.isPlain() }) &&
		!slices.ContainsFunc(open, func(o opening) bool { return !o.free.IsZero() }):
		if !o.PerUnit.IsZero() || len(open) > 1 {
			g.charges = append(g.charges, nil)
		}
	case len(open) > 1 || usedAfter(history, o.version) || poolsFreeTiers(tables, o.version) ||
		!o.Sums() && len(history) > 1 || o.Aggregate == Latest && o.Model == ModelVolume:
		f.addRoughly(g, history, tables, open)
	case o.Model == ModelPackage:
		f.addPackage(g, m, history, o)
	default:
		g.charges = append(g.charges, f.tierJumps(m, history, tables[o.version], o))
	}
	f.note(0, m.err)
}

// isPlain reports whether every unit of the charge costs the same.
func (c *Charge) isPlain() bool { return cmp.Or(c.Model, ModelUnit) == ModelUnit && c.Included == 0 }

// indexIn finds the charge in one of its parts, where it may have another place than in the first.
func (v *chargeVersion) indexIn(parts []Part, part int) int {
	if part == v.First {
		return v.position
	}
	prices := make([]*Price, len(parts))
	for i, p := range parts {
		prices[i] = p.Price
	}
	followed := Follow(prices)
	return followed[slices.IndexFunc(followed, func(indexes []int) bool { return indexes[v.First] == v.position })][part]
}

func usedAfter(history chargeHistory, v *chargeVersion) bool {
	return slices.ContainsFunc(history, func(later *chargeVersion) bool { return later.First > v.First && !later.quantity.IsZero() })
}

// poolsFreeTiers reports whether a version's free tier may be shared with another table's: see [month.poolFreeTiers].
func poolsFreeTiers(tables map[*chargeVersion]*tierTable, v *chargeVersion) bool {
	for _, other := range tables {
		if own := tables[v]; own != nil && other != own && v.Model == ModelGraduated && v.Tiers[0].Unit.Quantity().IsZero() {
			return true
		}
	}
	return false
}

// countDue takes the first steps of pricing a charge, which find what is due of each version and the bounds of its tiers.
func (m *month) countDue(history chargeHistory) map[*chargeVersion]*tierTable {
	for _, v := range history {
		v.split()
	}
	m.spendAllowance(history)
	tables, _ := m.tierTables(history)
	return tables
}

// includedLeft returns how many of a charge's included units the month has not used.
func (m *month) includedLeft(history chargeHistory) schemas.Quantity {
	left := m.included(history)
	for _, v := range history {
		left = left.Minus(v.quantity)
	}
	return left
}

// leastUnit is the least that a request can add to the charge's quantity.
func (c *Charge) leastUnit() schemas.Quantity {
	if c.Of != "" || schemas.IsBuiltIn(c.Counts()) {
		return schemas.Whole(1)
	}
	return schemas.Quantity{Fraction: 1}
}

// tierJumps prices the month with the charge's quantity at each bound ahead, and just past it.
// Between those, no unit costs more than the rate.
func (f *forecast) tierJumps(m *month, history chargeHistory, t *tierTable, o opening) (jumps []jump) {
	now := f.usageCost(f.Parts)
	if !o.free.IsZero() {
		jumps = append(jumps, f.jumpAt(o, o.free, now))
	}
	for i := 0; t != nil && i < len(t.bounds); i++ {
		if t.bounds[i].Compare(t.due) < 0 {
			continue
		}
		more := m.includedLeft(history).Plus(t.bounds[i].Minus(t.due))
		if more.Compare(o.free) < 0 {
			jumps = append(jumps, f.jumpAt(o, more, now))
		}
		jumps = append(jumps, f.jumpAt(o, more.Plus(o.leastUnit()), now))
	}
	return jumps
}

// jumpAt compares the books with the gate after some more units.
func (f *forecast) jumpAt(o opening, more schemas.Quantity, now *apd.Decimal) jump {
	parts, j := slices.Clone(f.Parts), o.version.indexIn(f.Parts, o.part)
	quantities := slices.Clone(parts[o.part].Quantities)
	quantities[j], parts[o.part].Quantities = quantities[j].Plus(more), quantities
	paid := more.Minus(o.free)
	at := o.Cost(paid)
	if at >= MaxTicks || more.Whole >= schemas.MaxQuantity { // no balance reaches it, and no invoice could hold it
		return jump{at: 4 * MaxTicks}
	}
	atGate := f.over(f.apply(exact.Mul, f.exactly(paid), f.exactly(o.PerUnit)), TicksPerUnit)
	return jump{at, f.ticks(f.apply(exact.Sub, f.usageCost(parts), f.plus(now, atGate)))}
}

func (f *forecast) addPackage(g *Margin, m *month, history chargeHistory, o opening) {
	if o.PerUnit.IsZero() {
		return
	}
	var unused schemas.Quantity
	for _, v := range history {
		for _, l := range v.lines {
			if v.Model == ModelPackage {
				_, unused = openPackages(unused, l.due, uint64(v.Size))
			}
		}
	}
	// The free units that gateways still have may themselves open packages.
	opened, left := openPackages(m.includedLeft(history).Plus(unused), o.free, uint64(o.Size))
	g.fixed = min(g.fixed+f.ticks(f.times(f.parse(o.Amount), opened)), 2*MaxTicks)
	first := left.Plus(o.leastUnit())
	g.only = &packages{o.Rate, left}
	atGate := f.over(f.apply(exact.Mul, f.exactly(first), f.exactly(o.PerUnit)), TicksPerUnit)
	g.charges = append(g.charges, []jump{{o.Cost(first), f.ticks(f.apply(exact.Sub, f.parse(o.Amount), atGate))}})
}

// addRoughly is for a charge whose next units can change what its other units cost, as around a change of price.
// It supposes that each unit is charged by every version at its dearest, and that every fee falls due.
func (f *forecast) addRoughly(g *Margin, history chargeHistory, tables map[*chargeVersion]*tierTable, open []opening) {
	var cheapest, free schemas.Quantity
	for _, o := range open {
		if free = free.Plus(o.free); !o.PerUnit.IsZero() && (cheapest.IsZero() || o.PerUnit.Compare(cheapest) < 0) {
			cheapest = o.PerUnit
		}
	}
	var largestPackage uint64
	for _, v := range history {
		largestPackage = max(largestPackage, uint64(v.Size))
	}
	dearest, fees := new(apd.Decimal), new(apd.Decimal)
	for _, v := range history {
		if v.Currency != f.currency {
			continue
		}
		dearest = f.plus(dearest, f.exactly(Rates(&Price{Charges: []Charge{*v.Charge}})[0].PerUnit))
		if v.Model == ModelPackage {
			fees = f.plus(fees, f.times(f.parse(v.Amount), 1+(largestPackage-1)/uint64(v.Size)))
		} else if t := tables[v]; t != nil {
			fees = f.plus(fees, f.tierFees(t, v))
		}
	}
	m := &month{parts: f.Parts, days: f.Days}
	unpaid := f.over(f.apply(exact.Mul, dearest, f.exactly(free.Minus(m.freeLeft(history, tables, open[0].version)))), TicksPerUnit)
	g.fixed = min(g.fixed+f.ticks(unpaid), 2*MaxTicks)
	g.charges = append(g.charges, []jump{{0, f.ticks(fees)}}, nil)
	if !cheapest.IsZero() {
		times := f.ticks(f.over(f.apply(exact.Quo, dearest, f.exactly(cheapest)), TicksPerUnit))
		g.factor = max(g.factor, times-1)
	}
}

// tierFees returns a version's flat fees that are not due yet, and what a dearer volume tier would add to its units.
func (f *forecast) tierFees(t *tierTable, v *chargeVersion) *apd.Decimal {
	reached, _ := slices.BinarySearchFunc(t.bounds, t.due, schemas.Quantity.Compare)
	fees, now, dearest := new(apd.Decimal), v.Tiers[reached].Unit.Quantity(), schemas.Quantity{}
	for i, tier := range v.Tiers {
		if i > reached || i < reached && !v.Sums() && v.Model == ModelVolume {
			if fees = f.plus(fees, f.parse(tier.Flat)); v.Model == ModelVolume && i > reached && tier.Unit.Quantity().Compare(dearest) > 0 {
				dearest = tier.Unit.Quantity()
			}
		}
	}
	return f.plus(fees, f.apply(exact.Mul, f.exactly(dearest.Minus(now)), f.exactly(v.quantity)))
}

// FreeLeft returns, for each charge of one of a month's parts, how many more units would cost nothing.
// Those are the included ones, and those of first tiers that have no price and no fee still to pay.
func FreeLeft(parts []Part, days, part int) ([]schemas.Quantity, error) {
	m, left := &month{parts: parts, days: days}, make([]schemas.Quantity, len(parts[part].Quantities))
	for _, history := range chargeHistories(parts) {
		if i := slices.IndexFunc(history, func(v *chargeVersion) bool { return v.First <= part && part <= v.Last }); i >= 0 {
			left[history[i].indexIn(parts, part)] = m.freeLeft(history, m.countDue(history), history[i])
		}
	}
	return left, m.err
}

func (m *month) freeLeft(history chargeHistory, tables map[*chargeVersion]*tierTable, v *chargeVersion) schemas.Quantity {
	t := tables[v]
	if poolsFreeTiers(tables, v) {
		return m.includedLeft(history).Plus(t.spare)
	}
	var free schemas.Quantity
	for i := 0; v.Model == ModelGraduated && i < len(t.bounds); i++ {
		hasFee := slices.ContainsFunc(t.versions, func(other *chargeVersion) bool { return !other.Tiers[i].Flat.Quantity().IsZero() })
		if !v.Tiers[i].Unit.Quantity().IsZero() || hasFee && i > 0 && t.due.Compare(t.bounds[i-1]) <= 0 {
			break
		}
		free = t.bounds[i].Minus(t.due)
	}
	return m.includedLeft(history).Plus(free)
}

// WidestMargin returns the most by which the books can run ahead of a gateway at one price, whatever has been used.
func WidestMargin(rates []Rate) int64 {
	var a arithmetic
	total := new(apd.Decimal)
	for _, r := range rates {
		if len(r.Event) > 0 {
			continue
		}
		total = a.plus(total, a.parse(r.Amount))
		for i, tier := range r.Tiers {
			if total = a.plus(total, a.parse(tier.Flat)); i > 0 && r.Model == ModelVolume {
				rise := tier.Unit.Quantity().Minus(r.Tiers[i-1].Unit.Quantity())
				total = a.plus(total, a.times(a.exactly(rise), uint64(r.Tiers[i-1].UpTo)))
			}
		}
	}
	return int64(a.ticks(total))
}

// usageCost returns what the usage lines of the month cost in the currency, not rounded.
func (f *forecast) usageCost(parts []Part) *apd.Decimal {
	costs, err := UsageCost(parts, f.Days)
	f.note(0, err)
	return f.exactly(costs[f.currency])
}

// ticks rounds an amount up. It returns 0 for a negative one, and stops at twice [MaxTicks].
func (a *arithmetic) ticks(amount *apd.Decimal) uint64 {
	x := a.times(amount, TicksPerUnit)
	if x.Sign() <= 0 || x.Cmp(whole(2*MaxTicks)) > 0 {
		return uint64(max(x.Sign(), 0)) * 2 * MaxTicks
	}
	a.note(exact.Ceil(x, x))
	return a.round(x, 0).Coeff.Uint64()
}
