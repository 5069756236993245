package portal

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/civil"
)

const maxSpanDays = 366

// span is the time that a page covers: whole days in the visit's zone, or a part of them.
type span struct {
	// First and Last are dates, held as midnights in UTC. Both are included.
	First, Last time.Time
	from, to    time.Time
	// Exact says that the address gave instants, as a link from an episode does.
	Exact bool
}

func dateOf(t time.Time) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), 0, 0, 0, 0, time.UTC)
}

func isoDate(date time.Time) string { return date.Format(time.DateOnly) }

func (v *visit) today() time.Time { return dateOf(v.now.In(v.zone)) }

func (v *visit) days(first, last time.Time) span {
	midnight := func(d time.Time) time.Time {
		return civil.Date{Year: d.Year(), Month: d.Month(), Day: d.Day()}.Midnight(v.zone)
	}
	return span{First: first, Last: last, from: midnight(first), to: midnight(last.AddDate(0, 0, 1))}
}

// span reads the dates `from` and `to`, or the instants `since` and `until`. The default is the last 30 days.
func (v *visit) span() (s span, err error) {
	if v.Param("since") != "" {
		since, badSince := strconv.ParseInt(v.Param("since"), 10, 64)
		until, badUntil := strconv.ParseInt(v.Param("until"), 10, 64)
		if badSince != nil || badUntil != nil || since < 0 || until <= since {
			return s, trouble{http.StatusBadRequest, "The times in this address are not whole."}
		}
		s = span{from: time.UnixMicro(since), to: time.UnixMicro(until), Exact: true}
		s.First, s.Last = dateOf(s.from.In(v.zone)), dateOf(time.UnixMicro(until-1).In(v.zone))
	} else {
		last, badLast := time.Parse(time.DateOnly, cmp.Or(v.Param("to"), isoDate(v.today())))
		first, badFirst := time.Parse(time.DateOnly, cmp.Or(v.Param("from"), isoDate(last.AddDate(0, 0, -29))))
		if badFirst != nil || badLast != nil {
			return s, trouble{http.StatusBadRequest, "Write dates like " + isoDate(v.today()) + "."}
		}
		s = v.days(first, last)
	}
	switch {
	case s.Last.Before(s.First):
		return s, trouble{http.StatusBadRequest, "The first day is after the last."}
	case s.First.Year() < 1970 || s.Last.Year() > 2099:
		return s, trouble{http.StatusBadRequest, "Choose dates from 1970 to 2099."}
	case s.length() > maxSpanDays:
		return s, trouble{http.StatusBadRequest, fmt.Sprintf("Choose at most %d days at a time.", maxSpanDays)}
	}
	return s, nil
}

func (s span) length() int { return int(s.Last.Sub(s.First).Hours()/24) + 1 }

// and adds the span to the query of an API call.
func (s span) and(query params) params {
	query["from"], query["to"] = s.from.UTC().Format(time.RFC3339Nano), s.to.UTC().Format(time.RFC3339Nano)
	return query
}

func (s span) fileName(what string) string {
	return what + "-" + isoDate(s.First) + "-to-" + isoDate(s.Last)
}

func (s span) String() string { return dateRange(s.First, s.Last) }

func dateRange(first, last time.Time) string {
	switch {
	case first.Equal(last):
		return last.Format(dayLayout)
	case first.Year() == last.Year():
		return first.Format("2 Jan") + " to " + last.Format(dayLayout)
	}
	return first.Format(dayLayout) + " to " + last.Format(dayLayout)
}

// Covered names a span, to the second if it is exact.
func (v *visit) Covered(s span) string {
	if !s.Exact {
		return s.String()
	}
	first, last := v.Second(s.from.UnixMicro()), v.Second(s.to.UnixMicro()-1)
	if first == last {
		return first
	}
	return first + " to " + strings.TrimPrefix(last, v.Day(s.from)+", ")
}

// Over is [visit.To] for a page that covers the same days as s.
func (v *visit) Over(s span, page string, pairs ...string) string {
	return v.To(page, append([]string{"from", isoDate(s.First), "to", isoDate(s.Last)}, pairs...)...)
}

// During is the address of the requests between two instants, of which the second is exclusive.
func (v *visit) During(fromUS, toUS int64, pairs ...string) string {
	return v.To("requests", append(pairs, "since", strconv.FormatInt(fromUS, 10), "until", strconv.FormatInt(toUS, 10))...)
}

type choice struct {
	Label, Address string
	Chosen         bool
}

// Presets is the spans that take one click.
func (v *visit) Presets(current span) (choices []choice) {
	today, chosen := v.today(), current.Exact
	month := today.AddDate(0, 0, 1-today.Day())
	add := func(label string, first, last time.Time) {
		same := !chosen && first.Equal(current.First) && last.Equal(current.Last)
		chosen = chosen || same
		choices = append(choices, choice{label, v.With("from", isoDate(first), "to", isoDate(last), "since", "", "until", ""), same})
	}
	add("Today", today, today)
	add("7 days", today.AddDate(0, 0, -6), today)
	add("30 days", today.AddDate(0, 0, -29), today)
	add("This month", month, today)
	add("Last month", month.AddDate(0, -1, 0), month.AddDate(0, 0, -1))
	return choices
}
