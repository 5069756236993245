package consumers

import (
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// Range is the time from FromUS up to, but not including, ToUS.
type Range struct {
	FromUS int64 `json:"from_us"`
	ToUS   int64 `json:"to_us"`
}

// AllTime returns the range that holds every record.
func AllTime() Range { return Range{0, schemas.MaxTimeUS} }

// Quarters returns the smallest range of whole quarter hours that holds r.
func (r Range) Quarters() Range {
	from, to := min(max(r.FromUS, 0), schemas.MaxTimeUS), min(max(r.ToUS, 0), schemas.MaxTimeUS)
	return Range{schemas.QuarterOf(from), schemas.QuarterOf(to + schemas.QuarterUS - 1)}
}

func (r Range) overlaps(o Range) bool { return r.FromUS < o.ToUS && o.FromUS < r.ToUS }

func (r Range) holds(o Range) bool { return r.FromUS <= o.FromUS && o.ToUS <= r.ToUS }

const dayUS = int64(24 * time.Hour / time.Microsecond)

func dayOf(timeUS int64) int64 { return timeUS - timeUS%dayUS }

func wholeDay(dayStartUS int64) Range { return Range{dayStartUS, dayStartUS + dayUS} }

func wholeQuarter(quarterUS int64) Range { return Range{quarterUS, quarterUS + schemas.QuarterUS} }

func formatUS(timeUS int64) string { return time.UnixMicro(timeUS).UTC().Format(time.RFC3339) }
