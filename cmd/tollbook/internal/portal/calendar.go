package portal

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/civil"
)

const (
	dayLayout    = "2 Jan 2006"
	periodLayout = "2006-01"
)

// calendar writes times for a page, in the zone of the tenant that the page is about, or else in UTC.
type calendar struct {
	now  time.Time
	zone *time.Location
}

func (c calendar) Zone() string { return c.zone.String() }

// Local is a record's time in the page's zone.
func (c calendar) Local(us int64) time.Time  { return time.UnixMicro(us).In(c.zone) }
func (c calendar) Day(t time.Time) string    { return t.In(c.zone).Format(dayLayout) }
func (c calendar) Minute(t time.Time) string { return t.In(c.zone).Format(dayLayout + ", 15:04") }
func (c calendar) Second(us int64) string    { return c.Local(us).Format(dayLayout + ", 15:04:05") }
func (c calendar) Since(us int64) string     { return roundedDuration(c.now.Sub(time.UnixMicro(us))) }
func (c calendar) Until(t time.Time) string  { return roundedDuration(t.Sub(c.now)) }

// Days names the days of a range that excludes its end.
func (c calendar) Days(from, to time.Time) string {
	return dateRange(dateOf(from.In(c.zone)), dateOf(to.Add(-time.Second).In(c.zone)))
}

// Between is "14:02 to 14:09", for a line whose first day is named elsewhere.
func (c calendar) Between(firstUS, lastUS int64) string {
	first, last := c.Local(firstUS), c.Local(lastUS)
	switch from, to := first.Format("15:04"), last.Format("15:04"); {
	case !dateOf(first).Equal(dateOf(last)):
		return from + " to " + last.Format("2 Jan, 15:04")
	case from == to:
		return "At " + from
	default:
		return from + " to " + to
	}
}

// timestamp is a record's time to the microsecond, for a CSV file.
func (c calendar) timestamp(us int64) string {
	return c.Local(us).Format("2006-01-02T15:04:05.000000Z07:00")
}

// Covered names a span, to the second if it is exact.
func (c calendar) Covered(s span) string {
	if !s.Exact {
		return s.String()
	}
	first, last := c.Second(s.from.UnixMicro()), c.Second(s.to.UnixMicro()-1)
	if first == last {
		return first
	}
	return first + " to " + strings.TrimPrefix(last, c.Day(s.from)+", ")
}

func (c calendar) today() time.Time { return dateOf(c.now.In(c.zone)) }

// days returns the span from the start of one date to the end of another.
func (c calendar) days(first, last time.Time) span {
	midnight := func(d time.Time) time.Time {
		return civil.Date{Year: d.Year(), Month: d.Month(), Day: d.Day()}.Midnight(c.zone)
	}
	return span{First: first, Last: last, from: midnight(first), to: midnight(last.AddDate(0, 0, 1))}
}

// dateOf returns the date that t has in its own zone, as a midnight in UTC.
func dateOf(t time.Time) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), 0, 0, 0, 0, time.UTC)
}

func isoDate(date time.Time) string { return date.Format(time.DateOnly) }

func dateRange(first, last time.Time) string {
	switch {
	case first.Equal(last):
		return last.Format(dayLayout)
	case first.Year() == last.Year():
		return first.Format("2 Jan") + " to " + last.Format(dayLayout)
	}
	return first.Format(dayLayout) + " to " + last.Format(dayLayout)
}

func periodOf(date time.Time) billing.Period { return billing.Period(date.Format(periodLayout)) }

func month(p billing.Period) string { return p.Title() }

// periods returns the running period of the page's tenant, and the one before.
func (p *page) periods() (current, last billing.Period) {
	if a := p.Account; a.Period != nil {
		return a.Period.Period, a.LastPeriod.Period
	}
	return periodOf(p.today()), p.lastMonth()
}

func (c calendar) lastMonth() billing.Period {
	return periodOf(c.today().AddDate(0, 0, -c.today().Day()))
}

const maxSpanDays = 366

// span is the time that a page covers: whole days in the page's zone, or a part of them.
type span struct {
	// First and Last are dates, held as midnights in UTC. Both are included.
	First, Last time.Time
	from, to    time.Time
	// Exact says that the URL gave instants, as a link from an episode does.
	Exact bool
}

// spanOf reads the dates `from` and `to`, or the instants `since` and `until`. The default is the last 30 days.
func spanOf(p *page) (s span, err error) {
	if p.Param("since") != "" {
		since, badSince := strconv.ParseInt(p.Param("since"), 10, 64)
		until, badUntil := strconv.ParseInt(p.Param("until"), 10, 64)
		if badSince != nil || badUntil != nil || since < 0 || until <= since {
			return s, pageError{http.StatusBadRequest, "The times in this address are not whole."}
		}
		s = span{from: time.UnixMicro(since), to: time.UnixMicro(until), Exact: true}
		s.First, s.Last = dateOf(s.from.In(p.zone)), dateOf(time.UnixMicro(until-1).In(p.zone))
	} else {
		last, badLast := time.Parse(time.DateOnly, cmp.Or(p.Param("to"), isoDate(p.today())))
		first, badFirst := time.Parse(time.DateOnly, cmp.Or(p.Param("from"), isoDate(last.AddDate(0, 0, -29))))
		if badFirst != nil || badLast != nil {
			return s, pageError{http.StatusBadRequest, "Write dates like " + isoDate(p.today()) + "."}
		}
		s = p.days(first, last)
	}
	switch {
	case s.Last.Before(s.First):
		return s, pageError{http.StatusBadRequest, "The first day is after the last."}
	case s.First.Year() < 1970 || s.Last.Year() > 2099:
		return s, pageError{http.StatusBadRequest, "Choose dates from 1970 to 2099."}
	case s.length() > maxSpanDays:
		return s, pageError{http.StatusBadRequest, fmt.Sprintf("Choose at most %d days at a time.", maxSpanDays)}
	}
	return s, nil
}

func (s span) length() int { return int(s.Last.Sub(s.First).Hours()/24) + 1 }

// addTo adds the span to the query of an API call.
func (s span) addTo(query params) params {
	query["from"], query["to"] = s.from.UTC().Format(time.RFC3339Nano), s.to.UTC().Format(time.RFC3339Nano)
	return query
}

func (s span) fileName(what string) string {
	return what + "-" + isoDate(s.First) + "-to-" + isoDate(s.Last)
}

func (s span) String() string { return dateRange(s.First, s.Last) }

type choice struct {
	Label, Address string
	Chosen         bool
}

// Presets is the links to common spans, such as the last 7 days.
func (p *page) Presets(current span) (choices []choice) {
	today, chosen := p.today(), current.Exact
	month := today.AddDate(0, 0, 1-today.Day())
	add := func(label string, first, last time.Time) {
		same := !chosen && first.Equal(current.First) && last.Equal(current.Last)
		chosen = chosen || same
		choices = append(choices, choice{label, p.With("from", isoDate(first), "to", isoDate(last), "since", "", "until", ""), same})
	}
	add("Today", today, today)
	add("7 days", today.AddDate(0, 0, -6), today)
	add("30 days", today.AddDate(0, 0, -29), today)
	if this, last := p.Account.Period, p.Account.LastPeriod; this != nil && !this.From.After(p.now) {
		add("This period", dateOf(this.From.In(p.zone)), today)
		add("Last period", dateOf(last.From.In(p.zone)), dateOf(last.To.Add(-time.Second).In(p.zone)))
		return choices
	}
	add("This month", month, today)
	add("Last month", month.AddDate(0, -1, 0), month.AddDate(0, 0, -1))
	return choices
}
