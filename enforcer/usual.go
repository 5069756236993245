package enforcer

import (
	"math"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// admitUsual does the work of judge, settle and describe for the request that most
// are: each limit counts units, is enforced, and has room. For any other it
// spends nothing, and returns false.
func (d *Decision) admitUsual(nowUS int64) bool {
	claims, units, quarterUS := d.claims, d.Units, schemas.QuarterOf(nowUS)
	for i := range claims {
		q, c := claims[i].quota, claims[i].counter
		if q.Shadow || q.Counts != rules.Units || c.size != q.Size ||
			c.stamp != stampOf(q, quarterUS) || units == 0 || units > uint64(math.MaxUint32-c.pending) {
			return false
		}
		if c.isBucket() {
			if c.rate != q.Rate || c.spanUS != q.PerUS {
				return false
			}
			if c.refill(nowUS); c.whole <= units {
				return false
			}
		} else if nowUS < c.spanUS || nowUS >= c.toUS() || c.whole+units > c.size {
			return false
		}
	}
	d.Limits = slices.Grow(d.Limits, len(claims))[:len(claims)]
	for i := range claims {
		q, c, l := claims[i].quota, claims[i].counter, &d.Limits[i]
		c.pending += uint32(units)
		l.Name, l.Scope, l.Counts, l.Meter, l.Refused = q.Name, q.Scope, rules.Units, "", false
		if c.isBucket() {
			c.whole -= units
			l.Quota, l.Window, l.Remaining = c.rate, micros(c.spanUS), c.whole
			l.Reset = micros(c.atUS - nowUS + int64((uint64(c.spanUS)-c.part+c.rate-1)/c.rate))
		} else {
			c.whole, c.atUS = c.whole+units, max(c.atUS, nowUS)
			l.Quota, l.Window, l.Remaining, l.Reset = c.size, micros(c.toUS()-c.spanUS), c.size-c.whole, micros(c.toUS()-nowUS)
		}
	}
	return true
}
