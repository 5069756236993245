// Package civil has the days of the calendar, which belong to no time zone.
package civil

import (
	"cmp"
	"fmt"
	"time"
	_ "time/tzdata" // days must turn over on machines with no zone files
)

// Date is a day of the calendar, in no time zone. The zero Date is no date.
type Date struct {
	Year  int
	Month time.Month
	Day   int
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Date) UnmarshalText(text []byte) error {
	t, err := time.Parse(time.DateOnly, string(text))
	if err != nil {
		return fmt.Errorf("%.40q is not a date; write year, month and day, such as 2026-03-15", text)
	}
	d.Year, d.Month, d.Day = t.Date()
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Date) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// String writes the date as 2026-03-15.
func (d Date) String() string { return fmt.Sprintf("%04d-%02d-%02d", d.Year, d.Month, d.Day) }

// IsZero reports whether there is no date.
func (d Date) IsZero() bool { return d == Date{} }

// Before reports whether d is an earlier day than e.
func (d Date) Before(e Date) bool {
	return cmp.Or(cmp.Compare(d.Year, e.Year), cmp.Compare(d.Month, e.Month), cmp.Compare(d.Day, e.Day)) < 0
}

// DateOf returns the date that t has in its own zone.
func DateOf(t time.Time) (d Date) {
	d.Year, d.Month, d.Day = t.Date()
	return d
}

// Plus returns the date so many days later.
func (d Date) Plus(days int) Date {
	return DateOf(time.Date(d.Year, d.Month, d.Day+days, 0, 0, 0, 0, time.UTC))
}

// DaysUntil counts the days from d up to e.
func (d Date) DaysUntil(e Date) int {
	return int(e.Midnight(time.UTC).Sub(d.Midnight(time.UTC)) / (24 * time.Hour))
}

// Midnight returns the first instant of the day in zone, also where a change
// of clocks skips midnight or repeats it.
func (d Date) Midnight(zone *time.Location) time.Time {
	t := time.Date(d.Year, d.Month, d.Day, 0, 0, 0, 0, zone)
	start, end := t.ZoneBounds()
	if t.Hour() > 12 { // skipped, and time.Date chose the evening before
		return end
	}
	if before := start.Add(-time.Second); !start.IsZero() && t.Sub(start) < 24*time.Hour && before.Day() == t.Day() {
		_, earlier := before.Zone()
		_, later := t.Zone()
		return t.Add(time.Duration(later-earlier) * time.Second) // repeated, and time.Date chose the second
	}
	return t
}
