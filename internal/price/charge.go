package price

import (
	"cmp"
	"math"
	"slices"

	"github.com/cockroachdb/apd/v3"
)

// addCharge adds a line for each version of a charge.
func (m *month) addCharge(history chargeHistory) {
	m.spendAllowance(history)
	tables, tieredDays := m.tierTables(history)
	// Amounts are kept times tieredDays, because a flat fee is a mean over those days.
	total := newRunningTotal(max(tieredDays, 1))
	var unusedInPackage uint64
	for _, v := range history {
		l := Line{
			Kind: Usage, Name: v.Name, Code: v.Code, Quantity: v.quantity, Meter: v.Counts(), APIs: v.API,
			Model: cmp.Or(v.Model, ModelUnit), Included: v.quantity - v.due,
		}
		var amount *apd.Decimal
		switch l.Model {
		case ModelUnit:
			amount = m.times(m.times(m.parse(v.Unit), v.due), total.divisor)
		case ModelPackage:
			size, short := uint64(v.Size), v.due-min(v.due, unusedInPackage)
			unusedInPackage = unusedInPackage - (v.due - short) + (size-short%size)%size
			l.Tiers = []Tier{{Size: size, Quantity: short/size + min(short%size, 1), UnitPrice: string(v.Amount)}}
			amount = m.priceTier(&l.Tiers[0], new(apd.Decimal), total.divisor)
		default:
			l.Tiers, amount = m.priceTiers(tables[v], v, total.divisor)
		}
		l.UnitPrice = m.unitPrice(v, l.Tiers, amount, total.divisor)
		l.AmountMinor = total.add(&m.arithmetic, amount, v.Currency)
		l.Amount = Format(l.AmountMinor, v.Currency)
		m.add(MonthLine{l, v.Span, v.position})
	}
}

// spendAllowance pools the versions' prorated included units, and gives them to the month's first usage.
func (m *month) spendAllowance(history chargeHistory) {
	unitDays := new(apd.Decimal)
	for _, v := range history {
		unitDays = m.plus(unitDays, m.times(whole(uint64(v.Included)), m.daysIn(v.Span)))
	}
	left := m.prorated(unitDays, m.days)
	for _, v := range history {
		free := min(left, v.quantity)
		v.due, left = v.quantity-free, left-free
	}
}

// unitPrice is the one price of a line's units or, where there is none, their average.
func (m *month) unitPrice(v *chargeVersion, tiers []Tier, amount *apd.Decimal, divisor uint64) string {
	switch {
	case len(tiers) == 0:
		return string(v.Unit)
	case len(tiers) == 1 && tiers[0].Size == 0 && m.parse(Decimal(tiers[0].Flat)).IsZero():
		return tiers[0].UnitPrice
	case v.due == 0:
		return "0"
	}
	return plain(m.round(m.over(m.over(amount, divisor), v.due), averageDecimals))
}

// averageDecimals is how finely a line shows a price that is an average.
const averageDecimals = 12

// tierTable is the versions of a charge that have the same tier bounds, whatever
// their prices. Their usage counts toward the bounds together.
type tierTable struct {
	versions chargeHistory
	bounds   []uint64 // prorated; the last tier has none
	due      uint64   // of all the versions
	// counted is the units on the lines so far, and entered the tiers whose flat fees those lines bear.
	counted uint64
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
		t.versions, t.due, byVersion[v] = append(t.versions, v), t.due+v.due, t
	}
	for _, t := range tables {
		var tableDays uint64
		for _, v := range t.versions {
			tableDays += m.daysIn(v.Span)
		}
		tiers := t.versions[0].Tiers
		for _, tier := range tiers[:len(tiers)-1] {
			t.bounds = append(t.bounds, m.prorated(m.times(whole(uint64(tier.UpTo)), tableDays), m.days))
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
	var spare uint64
	for _, t := range tables {
		spare += t.bounds[0] - min(t.bounds[0], t.due)
	}
	for _, t := range tables {
		taken := min(spare, t.due-min(t.due, t.bounds[0]))
		for i := range t.bounds {
			t.bounds[i] += taken
		}
		spare -= taken
	}
}

// priceTiers spreads a version's units over its table's tiers, going on from the
// lines before. It returns their amount times divisor. The first tier is always entered.
func (m *month) priceTiers(t *tierTable, v *chargeVersion, divisor uint64) (tiers []Tier, amount *apd.Decimal) {
	from, to, reach := t.counted, t.counted+v.due, t.counted+v.due
	if v.Model == ModelVolume {
		reach = t.due
	}
	last, _ := slices.BinarySearch(t.bounds, reach)
	amount = new(apd.Decimal)
	var below uint64
	for i := range last + 1 {
		tier, bound := Tier{UnitPrice: string(cmp.Or(v.Tiers[i].Unit, "0"))}, uint64(math.MaxUint64)
		if i < len(t.bounds) {
			tier.UpTo, bound = t.bounds[i], t.bounds[i]
		}
		tier.Quantity, below = min(max(to, below), bound)-min(max(from, below), bound), bound
		if v.Model == ModelVolume {
			if i < last {
				continue
			}
			tier.Quantity = v.due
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
	units := m.times(m.parse(Decimal(t.UnitPrice)), t.Quantity)
	t.Amount = plain(m.plus(units, m.parse(Decimal(t.Flat))))
	return m.plus(m.times(units, divisor), flatDays)
}
