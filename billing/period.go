package billing

import (
	"cmp"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/schemas"
)

// Period names a tenant's period after the month in which it starts, such as 2026-11. A second one in that month
// is named by its first day, such as 2026-11-15. Names sort in the order of time. Their bounds differ by tenant.
type Period string

const periodLayout = "2006-01"

// ParsePeriod returns the period that text names. Its error wraps [ErrInvalid].
func ParsePeriod(text string) (Period, error) {
	if t := Period(text).Start(); t.Year() < 1970 || t.UnixMicro() >= schemas.MaxTimeUS {
		return "", fmt.Errorf("%w: period %.40q is not a month from 1970 to 2099, such as 2026-11, nor the date of a second period in one", ErrInvalid, text)
	}
	return Period(text), nil
}

func periodAt(timeUS int64) Period { return Period(instant(max(timeUS, 0)).Format(periodLayout)) }

// IsSecond reports whether the period is named by a date.
func (p Period) IsSecond() bool { return len(p) > len(periodLayout) }

// Month returns the month in which the period starts.
func (p Period) Month() Period { return p[:min(len(p), len(periodLayout))] }

// Start returns the first instant in UTC of the month or the date that p is, or the zero time if it is neither.
func (p Period) Start() time.Time {
	layout := periodLayout
	if p.IsSecond() {
		layout = time.DateOnly
	}
	t, _ := time.Parse(layout, string(p))
	return t
}

// Title names the period for people, as November 2026 or 15 November 2026.
func (p Period) Title() string {
	if p.IsSecond() {
		return p.Start().Format("2 January 2006")
	}
	return p.Start().Format("January 2006")
}

// plus counts calendar months on from the period's month.
func (p Period) plus(months int) Period {
	return Period(p.Month().Start().AddDate(0, months, 0).Format(periodLayout))
}

// utc returns the bounds of the period's month in UTC.
func (p Period) utc() books.Range {
	start := p.Month().Start()
	return between(start, start.AddDate(0, 1, 0))
}

// days returns the days of the period's month.
func (p Period) days() Days {
	first := civil.DateOf(p.Month().Start())
	return Days{first, civil.DayIn(first.Year, first.Month+1, 1), civil.DayIn(first.Year, first.Month, 31).Day}
}

// reach returns a range that holds every period that starts in the month, whatever its billing day and time zone.
func (p Period) reach() books.Range { return union(p.widest(), p.plus(1).widest()) }

// widestZoneUS is more than any time zone is from UTC.
const widestZoneUS = int64(15 * time.Hour / time.Microsecond)

// widest returns a range that holds the month in every time zone.
func (p Period) widest() books.Range {
	r := p.utc()
	return books.Range{FromUS: r.FromUS - widestZoneUS, ToUS: r.ToUS + widestZoneUS}
}

// narrowest returns a range that is within the month in every time zone.
func (p Period) narrowest() books.Range {
	r := p.utc()
	return books.Range{FromUS: r.FromUS + widestZoneUS, ToUS: r.ToUS - widestZoneUS}
}

// Days is the dates of a period. End is the first of the next.
type Days struct {
	First civil.Date `json:"first"`
	End   civil.Date `json:"end"`
	// Of is the length of the whole period that a short one is a part of.
	Of int `json:"of"`
}

// calendar is a period's days in one time zone.
type calendar struct {
	period Period
	zone   string
	own    *Days // nil for a calendar month
	dates  []civil.Date
	// fullDays is what days are prorated over.
	fullDays int
	// startsUS has the start of each day, and then the end of the last.
	startsUS []int64
}

func newCalendar(p Period, days Days, zone string) (*calendar, error) {
	location, err := time.LoadLocation(zone)
	if err != nil {
		return nil, err
	}
	c := &calendar{period: p, zone: location.String(), fullDays: days.Of}
	if days != p.days() {
		c.own = &days
	}
	for date := days.First; !days.End.Before(date); date = date.Plus(1) {
		// A few zones had other offsets than whole quarter hours until the 1990s.
		c.startsUS = append(c.startsUS, schemas.QuarterOf(max(date.Midnight(location).UnixMicro(), 0)))
		if date != days.End {
			c.dates = append(c.dates, date)
		}
	}
	return c, nil
}

// calendar returns the account's days, within its bounds.
func (a *Account) calendar() (*calendar, error) {
	c, err := newCalendar(a.Period, *cmp.Or(a.Days, new(a.Period.days())), a.Timezone)
	if err != nil {
		return nil, err
	}
	return c.within(a.Range()), nil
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
