package api

import (
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/civil"
)

// Span is a range of time as a caller writes it. The zero Span is all time.
type Span struct {
	From   string `query:"from" doc:"A date or an RFC 3339 time. A date is in UTC, unless the route takes a zone."`
	To     string `query:"to" doc:"Likewise, and exclusive."`
	Period string `query:"period" doc:"A month such as 2026-11, in place of from and to. It is in UTC, unless the route takes a zone."`
}

// Range returns the span's bounds, with dates and months in UTC.
func (s Span) Range() (books.Range, error) { return s.RangeIn("UTC") }

// RangeIn returns the span's bounds, with dates and months in an IANA time zone.
// An empty name means UTC. Its errors wrap [books.ErrBadQuery].
func (s Span) RangeIn(zoneName string) (books.Range, error) {
	all := books.AllTime()
	zone, err := time.LoadLocation(zoneName)
	if err != nil || zone == time.Local {
		return all, fmt.Errorf("%w: %.60q is not an IANA time zone such as Europe/Copenhagen", books.ErrBadQuery, zoneName)
	}
	from, to := time.UnixMicro(all.FromUS), time.UnixMicro(all.ToUS)
	if s.Period != "" {
		if s.From != "" || s.To != "" {
			return all, fmt.Errorf("%w: give a period, or from and to, but not both", books.ErrBadQuery)
		}
		if from, err = time.Parse("2006-01", s.Period); err != nil {
			return all, fmt.Errorf("%w: period %.40q is not a month such as 2026-11", books.ErrBadQuery, s.Period)
		}
		from, to = startOfDay(from, zone), startOfDay(from.AddDate(0, 1, 0), zone)
	}
	if from, err = parseTime("from", s.From, zone, from); err != nil {
		return all, err
	}
	if to, err = parseTime("to", s.To, zone, to); err != nil {
		return all, err
	}
	if s.From != "" && s.To != "" && !from.Before(to) {
		return all, fmt.Errorf("%w: from %s is not before to %s, which is exclusive", books.ErrBadQuery, s.From, s.To)
	}
	clamp := func(t time.Time) int64 { return min(max(t.UnixMicro(), all.FromUS), all.ToUS) }
	return books.Range{FromUS: clamp(from), ToUS: clamp(to)}, nil
}

func parseTime(name, text string, zone *time.Location, otherwise time.Time) (time.Time, error) {
	if text == "" {
		return otherwise, nil
	}
	layout := time.RFC3339
	if len(text) == len(time.DateOnly) {
		layout = time.DateOnly
	}
	t, err := time.Parse(layout, text)
	if err != nil {
		return t, fmt.Errorf("%w: %s %.40q is neither a date such as 2026-11-30 nor a time such as 2026-11-30T14:00:00Z", books.ErrBadQuery, name, text)
	}
	if layout == time.DateOnly {
		return startOfDay(t, zone), nil
	}
	return t, nil
}

// startOfDay returns the first moment of a date in a zone, even where a clock change skips or repeats midnight.
func startOfDay(date time.Time, zone *time.Location) time.Time {
	return civil.Date{Year: date.Year(), Month: date.Month(), Day: date.Day()}.Midnight(zone)
}
