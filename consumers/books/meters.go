package books

import (
	"cmp"
	"maps"
	"math"
	"math/big"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// A record has each meter as a whole part and a fraction. Rollups have an amount, which is a whole number of 10^-18.
const (
	amountOfOne = `toUInt256(1000000000000000000)`
	// recordAmounts is a record's meters as amounts.
	recordAmounts = `arrayMap((n, fraction) -> n * ` + amountOfOne + ` + fraction, meter_values, arrayResize(meter_fractions, length(meter_values)))`
	// recordWholes is a record's meters, rounded up.
	recordWholes = `arrayMap((n, fraction) -> toUInt64(n + (fraction > 0)), meter_values, arrayResize(meter_fractions, length(meter_values)))`
	// recordLatests has each amount in its low 128 bits, under the record's two times and its seq. The greatest is then the latest.
	recordLatests = `arrayMap(amount -> amount + bitShiftLeft(bitShiftLeft(toUInt256(time_us), 76)
		+ bitShiftLeft(toUInt256(intDiv(if(recorded_us = 0, time_us, recorded_us), 1000)), 34) + bitAnd(seq, 17179869183), 128), ` + recordAmounts + `)`
)

// limitCounts is a row's meters as limits count them: money in ticks, and the others rounded up in each record.
func limitCounts(wholes, amounts string) string {
	return `arrayMap((name, n, amount) -> if(name = '` + schemas.MeterSpend + `' OR startsWith(name, '` + schemas.BalanceMeter("") + `'),
		toUInt64(intDiv(amount, 10000000000)), n), meter_names, ` + wholes + `, ` + amounts + `)`
}

var (
	oneAsAmount = new(big.Int).Exp(big.NewInt(10), big.NewInt(schemas.QuantityPlaces), nil)
	low128      = new(big.Int).Sub(new(big.Int).Lsh(big.NewInt(1), 128), big.NewInt(1))
)

// quantityOf converts an amount. One that is too large becomes the largest quantity, which no price takes.
func quantityOf(amount *big.Int) schemas.Quantity {
	var whole, fraction big.Int
	if whole.QuoRem(amount, oneAsAmount, &fraction); !whole.IsUint64() {
		return schemas.Whole(math.MaxUint64)
	}
	return schemas.Quantity{Whole: whole.Uint64(), Fraction: fraction.Uint64()}
}

// Billable is what an invoice may charge for.
type Billable struct {
	Requests uint64                      `json:"requests"`
	Units    uint64                      `json:"units"`
	Bytes    uint64                      `json:"bytes"`
	Events   uint64                      `json:"events,omitempty"`
	Meters   map[string]schemas.Quantity `json:"meters,omitempty"`
	Unread   map[string]uint64           `json:"unread,omitempty" doc:"By meter, the records in which it was expected and could not be read."`
	// Gate has the sums of the gate meters, which are not usage, and so are not in Meters.
	Gate map[string]schemas.Quantity `json:"-"`
}

// setMeters divides sums between Meters and Gate. It takes over the map.
func (b *Billable) setMeters(sums map[string]schemas.Quantity) { b.Meters, b.Gate = splitGate(sums) }

// splitGate takes the gate meters out of meters. An empty result is nil.
func splitGate(meters map[string]schemas.Quantity) (usage, gate map[string]schemas.Quantity) {
	for name, n := range meters {
		if schemas.IsGateMeter(name) {
			gate = addTo(gate, name, n)
			delete(meters, name)
		}
	}
	if len(meters) == 0 {
		return nil, gate
	}
	return meters, gate
}

func addTo(sums map[string]schemas.Quantity, name string, n schemas.Quantity) map[string]schemas.Quantity {
	if sums == nil {
		sums = map[string]schemas.Quantity{}
	}
	sums[name] = sums[name].Plus(n)
	return sums
}

// AllMeters returns Meters and Gate together, as a record has them.
func (b *Billable) AllMeters() map[string]schemas.Quantity {
	all := make(map[string]schemas.Quantity, len(b.Meters)+len(b.Gate))
	maps.Copy(all, b.Meters)
	maps.Copy(all, b.Gate)
	return all
}

// Taken returns what b takes of a limit on a meter, which for money is in ticks. With no meter it is the units.
func (b *Billable) Taken(meter string) uint64 {
	switch {
	case schemas.IsMoneyMeter(meter):
		return price.Ticks(b.Gate[meter])
	case schemas.IsGateMeter(meter):
		return b.Gate[meter].Ceil()
	}
	return b.Of(cmp.Or(meter, schemas.MeterUnits)).Ceil()
}

// Of returns the quantity of a meter that is usage.
func (b *Billable) Of(meter string) schemas.Quantity {
	switch meter {
	case schemas.MeterRequests:
		return schemas.Whole(b.Requests)
	case schemas.MeterUnits:
		return schemas.Whole(b.Units)
	case schemas.MeterBytes:
		return schemas.Whole(b.Bytes)
	case schemas.MeterEvents: // a route may have a meter of this name
		return b.Meters[meter].Plus(schemas.Whole(b.Events))
	}
	return b.Meters[meter]
}

// Add adds other's usage to b's.
func (b *Billable) Add(other *Billable) {
	b.Requests, b.Units, b.Bytes, b.Events = b.Requests+other.Requests, b.Units+other.Units, b.Bytes+other.Bytes, b.Events+other.Events
	for name, n := range other.Meters {
		b.Meters = addTo(b.Meters, name, n)
	}
	for name, n := range other.Gate {
		b.Gate = addTo(b.Gate, name, n)
	}
	for name, n := range other.Unread {
		if b.Unread == nil {
			b.Unread = map[string]uint64{}
		}
		b.Unread[name] += n
	}
}

// billableSums selects, from rows in the shape of rollups, what [billableColumns] receives.
const billableSums = `sumIf(requests, billable AND kind != 'event'), sumIf(units, billable), sumIf(bytes, billable), sumIf(requests, billable AND kind = 'event'),
	(sumMapIf(meter_names, meter_amounts, billable) AS meter_sums).1, meter_sums.2,
	(sumMapIf(unread_meters, arrayWithConstant(length(unread_meters), requests), billable) AS unread_sums).1, unread_sums.2`

// billableColumns receives a [Billable].
type billableColumns struct {
	Billable
	meters, unread []string
	amounts        []*big.Int
	counts         []uint64
}

func (c *billableColumns) after(into ...any) []any {
	return append(into, &c.Requests, &c.Units, &c.Bytes, &c.Events, &c.meters, &c.amounts, &c.unread, &c.counts)
}

func (c *billableColumns) value() Billable {
	c.setMeters(zip(c.meters, func(i int) schemas.Quantity { return quantityOf(c.amounts[i]) }))
	c.Unread = zip(c.unread, func(i int) uint64 { return c.counts[i] })
	return c.Billable
}
