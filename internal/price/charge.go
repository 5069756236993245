package price

import (
	"cmp"
	"math"
	"slices"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/schemas"
)

// addCharge adds the lines of each version of a charge. They share its allowance, tiers and packages, in their order.
func (m *month) addCharge(history chargeHistory) {
	for _, v := range history {
		v.split()
	}
	m.spendAllowance(history)
	tables, tieredDays := m.tierTables(history)
	// Amounts are kept times tieredDays, because a flat fee is a mean over those days.
	total := newRunningTotal(max(tieredDays, 1))
	var unusedInPackage schemas.Quantity
	for _, v := range history {
		for _, l := range v.lines {
			var amount *apd.Decimal
			switch l.Model {
			case ModelUnit:
				amount = m.times(m.cost(v.Unit, l.due), total.divisor)
			case ModelPackage:
				var packages uint64
				packages, unusedInPackage = openPackages(unusedInPackage, l.due, uint64(v.Size))
				l.Tiers = []Tier{{Size: uint64(v.Size), Quantity: Count(packages), UnitPrice: string(v.Amount)}}
				amount = m.priceTier(&l.Tiers[0], new(apd.Decimal), total.divisor)
			default:
				l.Tiers, amount = m.priceTiers(tables[v], v, l.due, total.divisor)
			}
			l.UnitPrice = m.unitPrice(v, l, amount, total.divisor)
			l.AmountMinor = total.add(&m.arithmetic, amount, v.Currency)
			m.addExact(item{v.Currency, Usage, v.Code}, amount, total.divisor)
			l.Amount = Format(l.AmountMinor, v.Currency)
			m.add(MonthLine{l.Line, v.Span, v.position})
		}
	}
	for currency, sum := range total.sums {
		m.usage[currency] = m.plus(cmp.Or(m.usage[currency], new(apd.Decimal)), m.over(sum, total.divisor))
	}
}

// openPackages returns how many packages a quantity starts after using what is unused, and what is unused then.
func openPackages(unused, quantity schemas.Quantity, size uint64) (packages uint64, left schemas.Quantity) {
	short := quantity.Minus(unused)
	left = unused.Minus(quantity).Plus(schemas.Whole((size - short.Ceil()%size) % size)).Plus(schemas.Whole(short.Ceil()).Minus(short))
	return short.Ceil()/size + min(short.Ceil()%size, 1), left
}

// included pools the versions' prorated included units.
func (m *month) included(history chargeHistory) schemas.Quantity {
	unitDays := new(apd.Decimal)
	for _, v := range history {
		unitDays = m.plus(unitDays, m.times(whole(uint64(v.Included)), m.daysIn(v.Span)))
	}
	return schemas.Whole(m.prorated(unitDays, m.days))
}

// spendAllowance gives the included units to the month's first usage.
func (m *month) spendAllowance(history chargeHistory) {
	left := m.included(history)
	for _, v := range history {
		m.exactly(v.quantity)
		for _, l := range v.lines {
			l.due = l.Quantity.Minus(left)
			l.Included, left = Quantity{l.Quantity.Minus(l.due)}, left.Minus(l.Quantity.Quantity)
		}
	}
}

// unitPrice is the one price of a line's units or, where there is none, their average.
func (m *month) unitPrice(v *chargeVersion, l *versionLine, amount *apd.Decimal, divisor uint64) string {
	switch tiers := l.Tiers; {
	case len(tiers) == 0:
		return string(v.Unit)
	case len(tiers) == 1 && tiers[0].Size == 0 && m.parse(Decimal(tiers[0].Flat)).IsZero():
		return tiers[0].UnitPrice
	case l.due.IsZero():
		return "0"
	}
	return plain(m.round(m.apply(exact.Quo, m.over(amount, divisor), m.exactly(l.due)), averageDecimals))
}

// averageDecimals is how finely a line shows a price that is an average.
const averageDecimals = 12

// tierTable is the versions of a charge that have the same tier bounds, whatever
// their prices. Their usage counts toward the bounds together.
type tierTable struct {
	versions chargeHistory
	bounds   []schemas.Quantity // prorated; the last tier has none
	due      schemas.Quantity   // of all the versions
	// spare is what the tables that pool their free first tiers have left of them.
	spare schemas.Quantity
	// counted is the units on the lines so far, and entered the tiers whose flat fees those lines bear.
	counted schemas.Quantity
	entered int
}

// tierTables returns the table of each version that has tiers, and the days of all of them.
func (m *month) tierTables(history chargeHistory) (byVersion map[*chargeVersion]*tierTable, days uint64) {
	var tables []*tierTable
	byVersion = map[*chargeVersion]*tierTable{}
	for _, v := range history {
		if len(v.Tiers) == 0 {
			continue
		}
		i := slices.IndexFunc(tables, func(t *tierTable) bool {
			first := t.versions[0]
			return first.Currency == v.Currency && first.Model == v.Model &&
				slices.EqualFunc(first.Tiers, v.Tiers, func(a, b TierTerms) bool { return a.UpTo == b.UpTo })
		})
		if i < 0 {
			i, tables = len(tables), append(tables, &tierTable{})
		}
		t := tables[i]
		t.versions, byVersion[v] = append(t.versions, v), t
		for _, l := range v.lines {
			t.due = t.due.Plus(l.due)
		}
	}
	for _, t := range tables {
		var tableDays uint64
		for _, v := range t.versions {
			tableDays += m.daysIn(v.Span)
		}
		tiers := t.versions[0].Tiers
		for _, tier := range tiers[:len(tiers)-1] {
			t.bounds = append(t.bounds, schemas.Whole(m.prorated(m.times(whole(uint64(tier.UpTo)), tableDays), m.days)))
		}
		days += tableDays
	}
	m.poolFreeTiers(tables)
	return byVersion, days
}

// poolFreeTiers treats a free first tier as the allowance that it is: what one
// table leaves of it moves up the bounds of another that has run out.
func (m *month) poolFreeTiers(tables []*tierTable) {
	tables = slices.DeleteFunc(slices.Clone(tables), func(t *tierTable) bool {
		return len(t.bounds) == 0 || slices.ContainsFunc(t.versions, func(v *chargeVersion) bool {
			return v.Model != ModelGraduated || !m.parse(v.Tiers[0].Unit).IsZero()
		})
	})
	var spare schemas.Quantity
	for _, t := range tables {
		spare = spare.Plus(t.bounds[0].Minus(t.due))
	}
	for _, t := range tables {
		taken := smaller(spare, t.due.Minus(t.bounds[0]))
		for i := range t.bounds {
			t.bounds[i] = t.bounds[i].Plus(taken)
		}
		spare = spare.Minus(taken)
	}
	for _, t := range tables {
		t.spare = spare
	}
}

func smaller(a, b schemas.Quantity) schemas.Quantity { return a.Minus(a.Minus(b)) }

// priceTiers spreads a line's units over its table's tiers, going on from the
// lines before. It returns their amount times divisor. The first tier is always entered.
func (m *month) priceTiers(t *tierTable, v *chargeVersion, due schemas.Quantity, divisor uint64) (tiers []Tier, amount *apd.Decimal) {
	from, to := t.counted, t.counted.Plus(due)
	reach := to
	if v.Model == ModelVolume {
		reach = t.due
	}
	last, _ := slices.BinarySearchFunc(t.bounds, reach, schemas.Quantity.Compare)
	amount = new(apd.Decimal)
	var below schemas.Quantity
	for i := range last + 1 {
		tier, bound := Tier{UnitPrice: string(cmp.Or(v.Tiers[i].Unit, "0"))}, schemas.Whole(math.MaxUint64)
		if i < len(t.bounds) {
			tier.UpTo, bound = t.bounds[i].Ceil(), t.bounds[i]
		}
		tier.Quantity, below = Quantity{smaller(to, bound).Minus(below).Minus(smaller(from, bound).Minus(below))}, bound
		if v.Model == ModelVolume {
			if i < last {
				continue
			}
			tier.Quantity = Quantity{due}
		}
		flatDays := new(apd.Decimal)
		if i >= t.entered {
			flatDays, tier.Flat = m.flatFee(t, i, divisor)
		}
		amount = m.plus(amount, m.priceTier(&tier, flatDays, divisor))
		tiers = append(tiers, tier)
	}
	t.counted, t.entered = to, last+1
	return tiers, amount
}

// flatFee returns the sum of a tier's fee over its table's days, and the mean of that over so many days.
func (m *month) flatFee(t *tierTable, tier int, days uint64) (flatDays *apd.Decimal, mean string) {
	flatDays = new(apd.Decimal)
	for _, v := range t.versions {
		flatDays = m.plus(flatDays, m.times(m.parse(v.Tiers[tier].Flat), m.daysIn(v.Span)))
	}
	if written := t.versions[0].Tiers[tier].Flat; flatDays.Cmp(m.times(m.parse(written), days)) == 0 {
		return flatDays, string(written)
	}
	return flatDays, plain(m.round(m.over(flatDays, days), averageDecimals))
}

// priceTier sets the amount that a tier shows, and returns its exact amount times divisor.
func (m *month) priceTier(t *Tier, flatDays *apd.Decimal, divisor uint64) *apd.Decimal {
	units := m.cost(Decimal(t.UnitPrice), t.Quantity.Quantity)
	t.Amount = plain(m.plus(units, m.parse(Decimal(t.Flat))))
	return m.plus(m.times(units, divisor), flatDays)
}
