package civil

import (
	"slices"
	"time"
)

// Cycle cuts the calendar into periods that start on one day of each month, or on the last
// day of a month that is too short. Every date is in exactly one. The zero Cycle is the calendar's months.
type Cycle struct {
	Day int // 0 means 1
	// Earlier has the days that the cycle had before, oldest first.
	Earlier []EarlierDay
}

// EarlierDay is the day on which periods started before a date.
type EarlierDay struct {
	Day   int  `json:"day"`
	Until Date `json:"until"`
}

// DayIn returns a day of a month, or the last of a month that is too short. The month may lie outside 1 to 12.
func DayIn(year int, month time.Month, day int) Date {
	last := DateOf(time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC))
	last.Day = min(last.Day, max(day, 1))
	return last
}

// Period returns the first day of the period that holds d, and the first day of the next.
func (c Cycle) Period(d Date) (first, end Date) {
	i := c.earlierAt(d)
	first, end = c.WholePeriod(d)
	if i < len(c.Earlier) && c.Earlier[i].Until.Before(end) {
		end = c.Earlier[i].Until
	}
	if i > 0 && first.Before(c.Earlier[i-1].Until) {
		first = c.Earlier[i-1].Until
	}
	return first, end
}

// WholePeriod is like [Cycle.Period], but gives a period that a change has cut short the end that it would have had.
func (c Cycle) WholePeriod(d Date) (first, end Date) {
	day := c.Day
	if i := c.earlierAt(d); i < len(c.Earlier) {
		day = c.Earlier[i].Day
	}
	if first = DayIn(d.Year, d.Month, day); d.Before(first) {
		return DayIn(d.Year, d.Month-1, day), first
	}
	return first, DayIn(d.Year, d.Month+1, day)
}

// earlierAt returns the index of the earlier day that is in force on d, or len(c.Earlier) for the present one.
func (c Cycle) earlierAt(d Date) (i int) {
	for i < len(c.Earlier) && !d.Before(c.Earlier[i].Until) {
		i++
	}
	return i
}

// Starts reports whether a period starts on d.
func (c Cycle) Starts(d Date) bool {
	first, _ := c.Period(d)
	return first == d
}

// Moved returns the cycle with another day, from the first time that this day comes after today. The period that holds
// that date ends there, and no earlier one changes. It replaces a move that is still ahead.
func (c Cycle) Moved(day int, today Date) Cycle {
	i, was := c.earlierAt(today), c.Day
	if i < len(c.Earlier) {
		was = c.Earlier[i].Day
	}
	_, until := Cycle{Day: day}.Period(today)
	return Cycle{day, append(slices.Clone(c.Earlier[:i]), EarlierDay{max(was, 1), until})}
}
