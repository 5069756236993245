package billing

import (
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/schemas"
)

// Period is a calendar month, such as 2026-11. Its bounds differ by tenant.
type Period string

const periodLayout = "2006-01"

// ParsePeriod returns the period that text names. Its error wraps [ErrInvalid].
func ParsePeriod(text string) (Period, error) {
	t, err := time.Parse(periodLayout, text)
	if err != nil || t.Year() < 1970 || t.UnixMicro() >= schemas.MaxTimeUS {
		return "", fmt.Errorf("%w: period %.40q is not a month from 1970 to 2099, such as 2026-11", ErrInvalid, text)
	}
	return Period(text), nil
}

func periodAt(timeUS int64) Period { return Period(instant(max(timeUS, 0)).Format(periodLayout)) }

// Start returns the first instant of the month in UTC, or the zero time if p is no month.
func (p Period) Start() time.Time {
	t, _ := time.Parse(periodLayout, string(p))
	return t
}

func (p Period) plus(months int) Period {
	return Period(p.Start().AddDate(0, months, 0).Format(periodLayout))
}

// utc returns the period's bounds for a tenant with no time zone.
func (p Period) utc() books.Range {
	return books.Range{FromUS: p.Start().UnixMicro(), ToUS: p.plus(1).Start().UnixMicro()}
}

// widestZoneUS is more than any time zone is from UTC.
const widestZoneUS = int64(15 * time.Hour / time.Microsecond)

// widest returns a range that holds the period in every time zone.
func (p Period) widest() books.Range {
	r := p.utc()
	return books.Range{FromUS: r.FromUS - widestZoneUS, ToUS: r.ToUS + widestZoneUS}
}

// narrowest returns a range that is within the period in every time zone.
func (p Period) narrowest() books.Range {
	r := p.utc()
	return books.Range{FromUS: r.FromUS + widestZoneUS, ToUS: r.ToUS - widestZoneUS}
}

// calendar is a period's days in one time zone.
type calendar struct {
	period Period
	zone   string
	dates  []civil.Date
	// startsUS has the start of each day, and then the end of the last.
	startsUS []int64
}

func newCalendar(p Period, zone string) (*calendar, error) {
	location, err := time.LoadLocation(zone)
	if err != nil {
		return nil, err
	}
	c := &calendar{period: p, zone: location.String()}
	for day, end := p.Start(), p.plus(1).Start(); !day.After(end); day = day.AddDate(0, 0, 1) {
		date := civil.Date{Year: day.Year(), Month: day.Month(), Day: day.Day()}
		// A few zones had other offsets than whole quarter hours until the 1990s.
		c.startsUS = append(c.startsUS, schemas.QuarterOf(max(date.Midnight(location).UnixMicro(), 0)))
		if day.Before(end) {
			c.dates = append(c.dates, date)
		}
	}
	return c, nil
}

func (c *calendar) span() books.Range {
	return books.Range{FromUS: c.startsUS[0], ToUS: c.startsUS[len(c.dates)]}
}

// within returns the calendar with its first and last days cut or stretched to r.
func (c calendar) within(r books.Range) *calendar {
	starts := make([]int64, len(c.startsUS))
	for i, start := range c.startsUS {
		starts[i] = min(max(start, r.FromUS), r.ToUS)
	}
	starts[0], starts[len(c.dates)] = r.FromUS, r.ToUS
	c.startsUS = starts
	return &c
}

func union(a, b books.Range) books.Range {
	if a == (books.Range{}) {
		return b
	}
	return books.Range{FromUS: min(a.FromUS, b.FromUS), ToUS: max(a.ToUS, b.ToUS)}
}

func overlap(a, b books.Range) bool { return a.FromUS < b.ToUS && b.FromUS < a.ToUS }

func between(from, to time.Time) books.Range {
	return books.Range{FromUS: from.UnixMicro(), ToUS: to.UnixMicro()}
}
