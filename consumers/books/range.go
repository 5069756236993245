package books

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

// Overlaps reports whether the ranges share any time.
func (r Range) Overlaps(o Range) bool { return r.FromUS < o.ToUS && o.FromUS < r.ToUS }

// Holds reports whether all of o is within r.
func (r Range) Holds(o Range) bool { return r.FromUS <= o.FromUS && o.ToUS <= r.ToUS }

// DayUS is the length of a UTC day, which is one partition of the raw records.
const DayUS = int64(24 * time.Hour / time.Microsecond)

// DayOf returns the start of the UTC day that holds timeUS.
func DayOf(timeUS int64) int64 { return timeUS - timeUS%DayUS }

// WholeDay returns the UTC day that starts at startUS.
func WholeDay(startUS int64) Range { return Range{startUS, startUS + DayUS} }

// WholeQuarter returns the quarter hour that starts at startUS.
func WholeQuarter(startUS int64) Range { return Range{startUS, startUS + schemas.QuarterUS} }
