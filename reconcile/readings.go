package reconcile

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
)

func isRaw(r *books.Reading) bool    { return r.Raw }
func isRolled(r *books.Reading) bool { return r.Rolled }

// read gives each tenant's readings to each. The slice is valid only during the call.
func (a *audit) read(ctx context.Context, m *moments, waivers []proof.Waiver, frozen []time.Time, each func(string, []books.Reading) error) error {
	q := m.ReadingsQuery
	q.Range, q.Tenant, q.Frozen, q.Cuts = a.Range, a.tenant, frozen, map[string][]int64{}
	for _, account := range a.state.Unlisted {
		q.OtherCuts = append(q.OtherCuts, account.Cuts()...)
	}
	for _, account := range a.state.Accounts {
		q.Cuts[account.Tenant] = account.Cuts()
	}
	for _, w := range waivers {
		q.Waived = append(q.Waived, w.Stream)
	}
	var readings []books.Reading
	err := a.warehouse.Audit.Readings(ctx, &q, func(r books.Reading) (err error) {
		if len(readings) > 0 && readings[0].Tenant != r.Tenant {
			err = each(readings[0].Tenant, readings)
			readings = readings[:0]
		}
		readings = append(readings, r)
		return err
	})
	if err != nil || len(readings) == 0 {
		return err
	}
	return each(readings[0].Tenant, readings)
}

func readingTotals(r *books.Reading) Totals {
	return Totals{Records: r.Records, Billable: r.Requests, NotBillable: r.NotBillable, Denied: r.Denied, Shed: r.Shed}
}

// view is a tenant's usage at one moment, with one reading for each stretch and route.
type view []books.Reading

// viewOf sums the readings that keep picks, of those held at a moment. They are in the order of stretch and route.
func viewOf(readings []books.Reading, moment uint32, keep func(*books.Reading) bool) (v view) {
	for _, r := range readings {
		if moment < r.First || r.Last < moment || !keep(&r) {
			continue
		}
		if n := len(v); n == 0 || v[n-1].FromUS != r.FromUS || v[n-1].API != r.API {
			v = append(v, books.Reading{Metered: books.Metered{Tenant: r.Tenant, FromUS: r.FromUS, API: r.API}})
		}
		sum := &v[len(v)-1]
		sum.Records, sum.Denied, sum.Shed, sum.NotBillable = sum.Records+r.Records, sum.Denied+r.Denied, sum.Shed+r.Shed, sum.NotBillable+r.NotBillable
		sum.Known, sum.Requests, sum.Units, sum.Bytes = sum.Known || r.Known, sum.Requests+r.Requests, sum.Units+r.Units, sum.Bytes+r.Bytes
		for name, n := range r.Meters {
			if sum.Meters == nil {
				sum.Meters = map[string]uint64{}
			}
			sum.Meters[name] += n
		}
	}
	return v
}

func (v view) equal(other view) bool {
	return slices.EqualFunc(v, other, func(a, b books.Reading) bool {
		return a.FromUS == b.FromUS && a.API == b.API && readingTotals(&a) == readingTotals(&b) && a.Known == b.Known &&
			a.Units == b.Units && a.Bytes == b.Bytes && maps.Equal(a.Meters, b.Meters)
	})
}

func (v view) totals() (sum Totals) {
	for i := range v {
		sum.add(readingTotals(&v[i]))
	}
	return sum
}

// usage is the view as an account prices it.
func (v view) usage() (usage []books.Metered) {
	for i := range v {
		if v[i].Known {
			usage = append(usage, v[i].Metered)
		}
	}
	return usage
}
