package portal

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// meterTable is billable usage, with a column for each meter.
type meterTable struct {
	Heading string // of the first column
	Meters  []string
	Rows    []meterRow
	More    bool // some rows are left out
}

type meterRow struct {
	Label, Address string
	Records        uint64 // requests and events
	Quantities     []schemas.Quantity
}

func newMeterTable(heading string, rows []books.UsageRow, link func(books.UsageRow) (label, address string)) meterTable {
	t := meterTable{Heading: heading, Meters: books.MetersOf(rows)}
	for _, r := range rows {
		row := meterRow{Records: r.Billable.Requests + r.Billable.Events}
		if row.Label, row.Address = link(r); row.Records == 0 {
			continue
		}
		for _, name := range t.Meters {
			row.Quantities = append(row.Quantities, r.Billable.Meters[name])
		}
		t.Rows = append(t.Rows, row)
	}
	t.Rows, t.More = t.Rows[:min(len(t.Rows), shownRoutes)], len(t.Rows) > shownRoutes
	return t
}

// meteredUsage is what the usage page shows of meters, events and dimensions.
type meteredUsage struct {
	BySource, ByValue meterTable
	Dimensions        []string
	Dimension         string // the one that ByValue is of
	Unread            map[string]uint64
	Copies            uint64
}

// dimensionsOf returns the names of the dimensions that some usage has, in order.
func dimensionsOf(rows []books.UsageRow) (names []string) {
	for _, r := range rows {
		names = append(names, r.DimensionNames...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// addMeters takes the usage by route and type of event, and reads that of one dimension.
func (d *usageData) addMeters(bySource []books.UsageRow) error {
	var total books.Billable
	bySource = slices.DeleteFunc(slices.Clone(bySource), func(r books.UsageRow) bool {
		total.Add(&r.Billable)
		d.Copies += r.Copies
		return r.Billable.Events == 0 && len(r.Billable.Meters)+len(r.Billable.Unread)+len(r.DimensionNames) == 0
	})
	d.Dimensions, d.Unread = dimensionsOf(bySource), total.Unread
	d.BySource = newMeterTable("Route or event", bySource, func(r books.UsageRow) (string, string) {
		return cmp.Or(r.Get("event"), r.Get("api")), d.Over(d.Span, "requests", "service", r.Get("service"), "api", r.Get("api"), "event", r.Get("event"))
	})
	if len(d.Dimensions) == 0 {
		return nil
	}
	if d.Dimension = d.Param("dimension"); !slices.Contains(d.Dimensions, d.Dimension) {
		d.Dimension = d.Dimensions[0]
	}
	by := books.DimensionPrefix + d.Dimension
	byValue, err := get[api.UsagePage](d.page, d.tenantPath("usage"), d.Span.addTo(params{"by": by, "limit": fmt.Sprint(shownRoutes + 2)}))
	// The row with no value has all the usage that the dimension does not apply to.
	rows := slices.DeleteFunc(byValue.Rows, func(r books.UsageRow) bool { return r.Get(by) == "" })
	d.ByValue = newMeterTable(d.Dimension, rows, func(r books.UsageRow) (string, string) {
		return r.Get(by), d.Over(d.Span, "requests", "dimension", d.Dimension+"="+r.Get(by))
	})
	return err
}
