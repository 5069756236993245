package price

import (
	"reflect"
	"slices"
)

// chargeVersion is a charge over the days on which it did not change. It becomes one line.
type chargeVersion struct {
	*Charge
	Span
	position int // in its price
	quantity uint64
	// due is the quantity less what the allowance covers.
	due uint64
}

// chargeHistory is one charge's versions through a month, in order.
type chargeHistory []*chargeVersion

// sameCharge lists the ways to tell that a charge is one of an earlier price or
// plan, the surest first. Both count the same meter. None looks at an amount, so a
// new amount never changes which charges share an allowance.
var sameCharge = []func(a, b *Charge) bool{
	func(a, b *Charge) bool { return a.Code == b.Code && a.Name == b.Name && sameRoutes(a, b) },
	func(a, b *Charge) bool { return a.Code == b.Code && a.Code != "" },
	func(a, b *Charge) bool { return a.Name == b.Name && sameRoutes(a, b) },
	func(a, b *Charge) bool { return a.Name == b.Name },
	sameRoutes,
}

func sameRoutes(a, b *Charge) bool {
	return slices.Equal(slices.Sorted(slices.Values(a.API)), slices.Sorted(slices.Values(b.API)))
}

// chargeHistories follows each charge through the parts of a month.
func chargeHistories(parts []Part) []chargeHistory {
	// The charges of the latest part come first, in its order, so that charges of one name pair up in order.
	var histories []chargeHistory
	for i, p := range parts {
		current := make([]chargeHistory, len(p.Price.Charges))
		for _, same := range sameCharge {
			for j := range current {
				c := &p.Price.Charges[j]
				k := slices.IndexFunc(histories, func(h chargeHistory) bool {
					last := h[len(h)-1].Charge
					return current[j] == nil && last.Counts() == c.Counts() && same(last, c)
				})
				if k >= 0 {
					current[j] = histories[k]
					histories = slices.Delete(histories, k, k+1)
				}
			}
		}
		for j, h := range current {
			c := &p.Price.Charges[j]
			if n := len(h) - 1; n < 0 || !reflect.DeepEqual(h[n].Charge, c) || !h[n].extend(parts, i) {
				h = append(h, &chargeVersion{Charge: c, Span: Span{i, i, p.Price.Currency}, position: j})
			}
			h[len(h)-1].quantity += p.Quantities[j]
			current[j] = h
		}
		histories = append(current, histories...)
	}
	return histories
}
