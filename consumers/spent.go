package consumers

import (
	"cmp"
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Whole reports whether a stream has ended, and [Books.Spent] finds every request that it answered.
// That is not proven of one that was waived, served requests unrecorded or had its clock set back,
// nor of one that crashed, unless recovery found it intact.
func (b *Books) Whole(ctx context.Context, stream string) (bool, error) {
	streams, err := loadStreams(ctx, b.control, `id = $1`, stream)
	if len(streams) != 1 {
		return false, err
	}
	s := &streams[0]
	return s.Ended && (!s.Unclean || s.intact) && !s.Waived && s.Unrecorded == 0 && s.rewoundFromUS == 0, err
}

// Spent totals a meter of a stream's allowed records from a time on. The empty meter is units.
func (b *Books) Spent(ctx context.Context, stream string, of schemas.Selector, meter string, sinceUS int64) (total uint64, err error) {
	var q bindings
	conditions := equalities(&q, [][2]string{
		{"stream", stream}, {"verdict", string(schemas.Allow)}, {"tenant", of.Tenant}, {"application", of.Application},
		{"credential", of.Credential}, {"plan", of.Plan}, {"service", of.Service}, {"api", of.API},
	})
	err = b.ask(ctx, &q, `WITH toUInt64(1) AS requests SELECT sum(`+q.quantity(cmp.Or(meter, "units"))+`)
		FROM counted_records WHERE `+q.between(Range{sinceUS, schemas.MaxTimeUS})+conditions,
		func(row driver.Rows) error { return row.Scan(&total) })
	return total, err
}
