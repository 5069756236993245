package price_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func usageCost(t rapid.TB, months []price.Outlook) (total schemas.Quantity) {
	for _, o := range months {
		costs, err := price.UsageCost(o.Parts, o.Days)
		if err != nil {
			t.Fatal(err)
		}
		total = total.Plus(costs["USD"])
	}
	return total
}

func marginOf(t rapid.TB, months ...price.Outlook) *price.Margin {
	margin, err := price.MarginOf("USD", months)
	if err != nil {
		t.Fatal(err)
	}
	return &margin
}

func freeLeft(t rapid.TB, o price.Outlook, part int) []schemas.Quantity {
	left, err := price.FreeLeft(o.Parts, o.Days, part)
	if err != nil {
		t.Fatal(err)
	}
	return left
}

// drawGatedPrice draws charges that all have a rate, since no gateway counts one that has none.
func drawGatedPrice(t *rapid.T, aggregate price.Aggregate, meter string) *price.Price {
	p := &price.Price{Currency: "USD"}
	for i := range rapid.IntRange(1, 2).Draw(t, "charges") {
		c := rapid.Custom(drawCharge).Filter(func(c price.Charge) bool {
			return !price.Rates(&price.Price{Charges: []price.Charge{c}})[0].PerUnit.IsZero()
		}).Draw(t, "charge")
		if c.Name, c.Aggregate, c.Meter = fmt.Sprint("Charge ", i), aggregate, meter; aggregate == price.Unique {
			c.Meter, c.Of = "", "user"
		}
		p.Charges = append(p.Charges, c)
	}
	return p
}

// drawOutlooks draws a month that may have changes of price behind and ahead, and perhaps the start of the next.
func drawOutlooks(t *rapid.T) []price.Outlook {
	aggregate := rapid.SampledFrom([]price.Aggregate{price.Sum, price.Sum, price.Sum, price.Max, price.Latest, price.Unique}).Draw(t, "aggregate")
	meter := rapid.SampledFrom([]string{"", "seconds"}).Draw(t, "meter")
	o := price.Outlook{Days: rapid.IntRange(0, 3).Draw(t, "days not served"), Open: map[int][]schemas.Quantity{}}
	parts := rapid.IntRange(1, 3).Draw(t, "parts")
	today := rapid.IntRange(0, parts-1).Draw(t, "today")
	for i := range parts {
		p := price.Part{Price: drawGatedPrice(t, aggregate, meter), Days: rapid.IntRange(1, 9).Draw(t, "days"), Continues: true}
		if p.Quantities = make([]schemas.Quantity, len(p.Price.Charges)); i == today || i < today && (aggregate == price.Sum || aggregate == price.Unique) {
			p.Quantities = wholes(rapid.SliceOfN(rapid.Uint64Range(0, 70), len(p.Quantities), len(p.Quantities)).Draw(t, "used")...)
		}
		o.Parts, o.Days = append(o.Parts, p), o.Days+p.Days
	}
	for i := range parts {
		if adds := aggregate == price.Sum || aggregate == price.Unique; i == today || adds && rapid.IntRange(0, 3).Draw(t, "open") == 3 {
			o.Open[i] = nil
		}
	}
	if !rapid.Bool().Draw(t, "next month") {
		return []price.Outlook{o}
	}
	last := o.Parts[parts-1].Price
	next := price.Part{Price: last, Days: 30, Quantities: make([]schemas.Quantity, len(last.Charges))}
	return []price.Outlook{o, {Parts: []price.Part{next}, Days: 30, Open: map[int][]schemas.Quantity{0: nil}, Ahead: true}}
}

func TestWhatAGatewayAdmitsNeverCostsMoreThanTheBalance(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		months := drawOutlooks(t)
		type place struct{ month, part, charge int }
		var open []place
		for m, o := range months {
			for i, p := range o.Parts {
				if _, isOpen := o.Open[i]; !isOpen {
					continue
				}
				o.Open[i] = freeLeft(t, o, i)
				for j := range p.Quantities {
					// Requests in flight may hold free units that the books have given to others.
					o.Open[i][j] = o.Open[i][j].Plus(schemas.Whole(rapid.SampledFrom([]uint64{0, 0, 0, 1, 25}).Draw(t, "held")))
					open = append(open, place{m, i, j})
				}
			}
		}
		balance := rapid.Int64Range(0, 100_000).Draw(t, "balance") * rapid.SampledFrom([]int64{1e4, 1e6, 1e8}).Draw(t, "scale")
		room := marginOf(t, months...).Room(balance)
		limit := usageCost(t, months[:1]).Plus(price.OfTicks(uint64(balance)))
		for i := 0; i < 20 && room >= 0; i++ {
			at := rapid.SampledFrom(open).Draw(t, "charge")
			part := months[at.month].Parts[at.part]
			rate, free, used := price.Rates(part.Price)[at.charge], &months[at.month].Open[at.part][at.charge], &part.Quantities[at.charge]
			q := schemas.Whole(rapid.Uint64Range(0, 120).Draw(t, "quantity"))
			if rate.Meter != "" {
				q.Fraction = rapid.SampledFrom([]uint64{0, 1, 5e17}).Draw(t, "fraction")
			}
			// A request that does not fit is cut down, so that runs end close to their room.
			for int64(rate.Cost(q.Minus(*free))) > room {
				q = q.Minus(schemas.Whole(1))
			}
			room, *free = room-int64(rate.Cost(q.Minus(*free))), free.Minus(q)
			switch {
			case rate.Aggregate == price.Latest, rate.Aggregate == price.Max && q.Compare(*used) > 0:
				*used = q
			case rate.Aggregate != price.Max:
				*used = used.Plus(q)
			}
			if cost := usageCost(t, months); cost.Compare(limit) > 0 {
				t.Fatalf("the cost has reached %s, and the balance pays for %s", cost, limit)
			}
		}
	})
}

func TestFreeUnitsCostNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		months := drawOutlooks(t)[:1]
		o, before := months[0], usageCost(t, months)
		part := len(o.Parts) - 1
		for j, left := range freeLeft(t, o, part) {
			o.Parts[part].Quantities[j] = o.Parts[part].Quantities[j].Plus(left)
		}
		if after := usageCost(t, months); after.Compare(before) > 0 {
			t.Fatalf("the cost rose from %s to %s", before, after)
		}
	})
}

// Requests of one unit are served until the gate refuses, the books catch up, and so on until it refuses at once.
func TestABalanceCanBeSpentToItsEnd(t *testing.T) {
	for _, c := range []struct {
		charges, balance string
		wantUnits        uint64
	}{
		{`{"unit":"0.01"}`, "5.00", 500},
		{`{"unit":"0.01","included":1000}`, "0", 1000},
		{`{"model":"package","size":1000,"amount":"5.00"}`, "5.00", 1000},
		{`{"model":"package","size":1000,"amount":"5.00","included":10}`, "14.99", 2010},
		{`{"model":"package","size":3,"amount":"5.00"}`, "10.00", 6},
		{`{"model":"package","size":1000,"amount":"5.00"}`, "4.99", 0},
		{`{"model":"package","size":1000,"amount":"5.00"},{"event":"job","unit":"1"}`, "5.00", 1000},
		{`{"model":"graduated","tiers":[{"up_to":100,"unit":"0.01"},{"unit":"0.01","flat":"2"}]}`, "3.00", 100},
		{`{"model":"graduated","tiers":[{"up_to":100,"unit":"0.01"},{"unit":"0.01","flat":"2"}]}`, "3.01", 101},
		{`{"model":"graduated","tiers":[{"up_to":100},{"up_to":200,"unit":"0.02"},{"unit":"0.01"}]}`, "5.00", 499},
		{`{"model":"volume","tiers":[{"up_to":100,"unit":"0.01"},{"unit":"0.02"}]}`, "2.02", 101},
		{`{"model":"volume","tiers":[{"up_to":100,"unit":"0.02"},{"unit":"0.01"}]}`, "5.00", 499},
	} {
		var p price.Price
		if err := json.Unmarshal([]byte(`{"currency":"USD","charges":[`+c.charges+`]}`), &p); err != nil {
			t.Fatal(err)
		}
		used, rate := make([]schemas.Quantity, len(p.Charges)), price.Rates(&p)[0]
		o := price.Outlook{Parts: []price.Part{{Price: &p, Days: 30, Quantities: used}}, Days: 30}
		for before := []schemas.Quantity(nil); !slices.Equal(before, used); {
			before, o.Open = slices.Clone(used), map[int][]schemas.Quantity{0: freeLeft(t, o, 0)}
			balance := int64(price.Ticks(price.Decimal(c.balance).Quantity())) - int64(price.Ticks(usageCost(t, []price.Outlook{o})))
			if balance < 0 {
				t.Fatalf("%s: %s units overdraw %s", c.charges, used[0], c.balance)
			}
			used[0].Whole += uint64(max(marginOf(t, o).Room(balance), 0))/rate.Cost(schemas.Whole(1)) + o.Open[0][0].Whole
		}
		if used[0].Whole != c.wantUnits {
			t.Errorf("%s: %s buys %s units, want %d", c.charges, c.balance, used[0], c.wantUnits)
		}
	}
}

func TestPlainUnitPricesHaveNoMargin(t *testing.T) {
	part := func(unit price.Decimal) price.Part {
		charges := []price.Charge{{Name: "Calls", Unit: unit}, {Name: "Tokens", Meter: "tokens", Unit: "0.0000004", Included: 500}}
		return price.Part{Price: &price.Price{Currency: "USD", Base: "9", Charges: charges}, Days: 15, Quantities: wholes(7, 3), Continues: true}
	}
	o := price.Outlook{Parts: []price.Part{part("0.01"), part("0.03")}, Days: 30}
	o.Open = map[int][]schemas.Quantity{0: nil, 1: freeLeft(t, o, 1)}
	for _, balance := range []int64{-5, 0, 1, price.MaxTicks} {
		if room := marginOf(t, o).Room(balance); room != balance {
			t.Errorf("a balance of %d has a room of %d", balance, room)
		}
	}
}
