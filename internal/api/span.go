package api

import (
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers"
)

// Span is a range of time as a caller writes it. The zero Span is all time.
type Span struct {
	From   string `query:"from" doc:"A UTC date or an RFC 3339 time."`
	To     string `query:"to" doc:"Likewise, and exclusive."`
	Period string `query:"period" doc:"A UTC month such as 2026-11, in place of from and to."`
}

// Range returns the span's bounds. Its errors wrap [consumers.ErrBadQuery].
func (s Span) Range() (consumers.Range, error) {
	all := consumers.AllTime()
	from, to := time.UnixMicro(all.FromUS), time.UnixMicro(all.ToUS)
	var err error
	if s.Period != "" {
		if s.From != "" || s.To != "" {
			return all, fmt.Errorf("%w: give a period, or from and to, but not both", consumers.ErrBadQuery)
		}
		if from, err = time.Parse("2006-01", s.Period); err != nil {
			return all, fmt.Errorf("%w: period %.40q is not a month such as 2026-11", consumers.ErrBadQuery, s.Period)
		}
		to = from.AddDate(0, 1, 0)
	}
	if from, err = parseTime("from", s.From, from); err != nil {
		return all, err
	}
	if to, err = parseTime("to", s.To, to); err != nil {
		return all, err
	}
	if s.From != "" && s.To != "" && !from.Before(to) {
		return all, fmt.Errorf("%w: from %s is not before to %s, which is exclusive", consumers.ErrBadQuery, s.From, s.To)
	}
	clamp := func(t time.Time) int64 { return min(max(t.UnixMicro(), all.FromUS), all.ToUS) }
	return consumers.Range{FromUS: clamp(from), ToUS: clamp(to)}, nil
}

func parseTime(name, text string, otherwise time.Time) (time.Time, error) {
	if text == "" {
		return otherwise, nil
	}
	layout := time.RFC3339
	if len(text) == len(time.DateOnly) {
		layout = time.DateOnly
	}
	t, err := time.Parse(layout, text)
	if err != nil {
		return t, fmt.Errorf("%w: %s %.40q is neither a UTC date such as 2026-11-30 nor a time such as 2026-11-30T14:00:00Z", consumers.ErrBadQuery, name, text)
	}
	return t, nil
}
