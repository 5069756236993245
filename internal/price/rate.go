package price

import (
	"cmp"
	"math/bits"
	"slices"
	"strconv"

	"github.com/cockroachdb/apd/v3"

	"github.com/tollbook/tollbook/schemas"
)

// A gateway counts money in ticks, which are 10^-8 of any currency's main unit.
const (
	TicksPerUnit = 100_000_000
	// MaxTicks bounds a spend limit, and all that a tenant is ever granted in one currency.
	MaxTicks = 5_000_000_000 * TicksPerUnit

	fractionScale   = 1_000_000_000_000_000_000 // of a quantity
	fractionPerTick = fractionScale / TicksPerUnit
)

// Ticks returns an amount in ticks, rounded up. It stops at twice [MaxTicks].
func Ticks(amount schemas.Quantity) uint64 {
	return min(min(amount.Whole, 2*MaxTicks/TicksPerUnit)*TicksPerUnit+(amount.Fraction+fractionPerTick-1)/fractionPerTick, 2*MaxTicks)
}

// OfTicks is the reverse of [Ticks].
func OfTicks(ticks uint64) schemas.Quantity {
	return schemas.Quantity{Whole: ticks / TicksPerUnit, Fraction: ticks % TicksPerUnit * fractionPerTick}
}

// Quantity returns the amount as a number. An empty one is 0.
func (d Decimal) Quantity() schemas.Quantity {
	q, _ := schemas.ParseQuantity(string(d)) // every valid Decimal fits
	return q
}

// FormatExact writes an amount with all its decimals, and with at least those of its currency: "0.40", or "0.0000004".
func FormatExact(amount schemas.Quantity, currency string) string {
	decimals, _ := MinorUnits(currency)
	var a arithmetic
	x, _ := new(apd.Decimal).Reduce(a.exactly(amount))
	return a.round(x, max(decimals, int(-x.Exponent))).Text('f')
}

// Rate is a charge as a gateway prices it, one request at a time: so many units free each period, and then the dearest
// price that a unit can have. A package is spread over its units. Flat fees, and what tiers save, are left to the books.
type Rate struct {
	*Charge
	// Free is the included units, and those of any free first tiers.
	Free uint64
	// Allowance tells the charge's free units from those of its price's other charges.
	Allowance string
	// PerUnit is in ticks, rounded up.
	PerUnit schemas.Quantity
}

// Rates returns one for each of the price's charges, in their order.
func Rates(p *Price) []Rate {
	rates := make([]Rate, len(p.Charges))
	for i := range p.Charges {
		c := &p.Charges[i]
		r := Rate{Charge: c, Free: uint64(c.Included), Allowance: cmp.Or(c.Code, c.Name) + ":" + c.Counts()}
		if slices.ContainsFunc(rates[:i], func(earlier Rate) bool { return earlier.Allowance == r.Allowance }) {
			r.Allowance += ":" + strconv.Itoa(i)
		}
		dearest, units := cmp.Or(c.Unit, c.Amount), uint64(max(c.Size, 1))
		hasFee := false
		for j, tier := range c.Tiers {
			if tier.Unit.Quantity().Compare(dearest.Quantity()) > 0 {
				dearest = tier.Unit
			}
			hasFee = hasFee || j > 0 && !tier.Flat.Quantity().IsZero() // the first tier's is due with no usage
			if c.Model == ModelGraduated && dearest.Quantity().IsZero() && !hasFee && j < len(c.Tiers)-1 {
				r.Free = uint64(c.Included + tier.UpTo)
			}
		}
		if hasFee && dearest.Quantity().IsZero() {
			dearest = "0.00000001" // a tick, so that a gateway stops where the books cannot pay the next fee
		}
		r.PerUnit = ticksPerUnit(dearest, units)
		rates[i] = r
	}
	return rates
}

// ticksPerUnit spreads an amount over some units.
func ticksPerUnit(amount Decimal, units uint64) schemas.Quantity {
	var a arithmetic
	x, up := a.over(a.times(a.parse(amount), TicksPerUnit), units), *exact
	if x.Cmp(whole(schemas.MaxQuantity)) > 0 {
		return schemas.Whole(schemas.MaxQuantity)
	}
	up.Rounding = apd.RoundUp
	a.note(up.Quantize(x, x, -schemas.QuantityPlaces))
	return Decimal(plain(x)).Quantity()
}

// Cost returns what a quantity comes to at the rate, in ticks, rounded up. It stops at [schemas.MaxQuantity], and does not allocate.
func (r *Rate) Cost(q schemas.Quantity) uint64 {
	hi, ticks := bits.Mul64(q.Whole, r.PerUnit.Whole)
	if hi > 0 || ticks >= schemas.MaxQuantity || q.Whole > schemas.MaxQuantity {
		return schemas.MaxQuantity
	}
	if q.Fraction == 0 && r.PerUnit.Fraction == 0 {
		return ticks
	}
	// The other three products are summed in 128 bits, as fractions of a tick.
	hi, lo := bits.Mul64(q.Fraction, r.PerUnit.Fraction)
	hi, lo = 0, divideUp(hi, lo)
	for _, factors := range [...][2]uint64{{q.Whole, r.PerUnit.Fraction}, {q.Fraction, r.PerUnit.Whole}} {
		productHi, productLo := bits.Mul64(factors[0], factors[1])
		var carry uint64
		lo, carry = bits.Add64(lo, productLo, 0)
		hi += productHi + carry
	}
	return min(ticks+divideUp(hi, lo), schemas.MaxQuantity)
}

// divideUp turns a number of fractions into wholes.
func divideUp(hi, lo uint64) uint64 {
	wholes, rest := bits.Div64(hi, lo, fractionScale)
	return wholes + min(rest, 1)
}
