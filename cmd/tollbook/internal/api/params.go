package api

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
)

// Span is a range of time as a caller writes it. The zero Span is all time.
type Span struct {
	From   string `query:"from" doc:"A date or an RFC 3339 time. A date is in UTC, unless the route takes a zone."`
	To     string `query:"to" doc:"Likewise, and exclusive."`
	Period string `query:"period" doc:"A month such as 2026-11, in place of from and to. It is in UTC, unless the route takes a zone. For one tenant with a billing_day it is that tenant's period, and may be the date of a second one."`
}

// Range returns the span's bounds, with dates and months in UTC.
func (s Span) Range() (books.Range, error) { return s.RangeIn("UTC") }

// RangeIn returns the span's bounds, with dates and months in an IANA time zone.
// An empty name means UTC. Its errors wrap [books.ErrBadQuery].
func (s Span) RangeIn(zoneName string) (books.Range, error) {
	all := books.AllTime()
	zone, err := loadZone(zoneName)
	if err != nil {
		return all, err
	}
	from, to := time.UnixMicro(all.FromUS), time.UnixMicro(all.ToUS)
	if s.Period != "" {
		if s.From != "" || s.To != "" {
			return all, fmt.Errorf("%w: give a period, or from and to, but not both", books.ErrBadQuery)
		}
		if billing.Period(s.Period).IsSecond() && !billing.Period(s.Period).Start().IsZero() {
			return all, fmt.Errorf("%w: period %s is a date, which names only one tenant's second period in a month; name that tenant, or give a month such as 2026-11", books.ErrBadQuery, s.Period)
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

// Check reports what [Span.RangeIn] does, but lets through the date of a second period, which only the ledger can judge.
func (s Span) Check(zoneName string) error {
	if period, err := billing.ParsePeriod(s.Period); err == nil {
		s.Period = string(period.Month())
	}
	_, err := s.RangeIn(zoneName)
	return err
}

// rangeFor is [Span.RangeIn], but a period is the tenant's own if that has had a billing day.
func (s Span) rangeFor(ctx context.Context, ledger *billing.Ledger, tenant, zoneName string) (books.Range, error) {
	if period, err := billing.ParsePeriod(s.Period); err == nil && tenant != "" && s.Check(zoneName) == nil {
		own, err := ledger.OwnPeriods(ctx, tenant, period.Month())
		if i := slices.IndexFunc(own, func(b billing.Bounds) bool { return b.Period == period }); i >= 0 {
			return own[i].Range(), nil
		} else if err != nil {
			return books.Range{}, err
		}
	}
	return s.RangeIn(zoneName)
}

// loadZone takes an IANA name, or an empty one for UTC.
func loadZone(name string) (*time.Location, error) {
	zone, err := time.LoadLocation(name)
	if err != nil || zone == time.Local {
		return nil, fmt.Errorf("%w: %.60q is not an IANA time zone such as Europe/Copenhagen", books.ErrBadQuery, name)
	}
	return zone, nil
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

// ObjectID is the id of the object that a path names. In a list's path, that is the items' parent.
type ObjectID struct{ id string }

// Resolve is called by huma before the handler.
func (o *ObjectID) Resolve(ctx huma.Context) []error {
	switch id, application, credential := ctx.Param("id"), ctx.Param("application"), ctx.Param("credential"); {
	case credential != "":
		o.id = rules.ChildID(id, application, credential)
	case application != "":
		o.id = rules.ChildID(id, application)
	default:
		o.id = id
	}
	return nil
}

// Paging asks for a page of a list.
type Paging struct {
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After string `query:"after" maxLength:"4096" doc:"The next of the page before."`
}

// ReasonParam is the reason for a change.
type ReasonParam struct {
	Reason string `query:"reason" maxLength:"1000" doc:"Why, for the audit trail."`
}

// EffectParam asks for the preview of a change to a tenant's money, on a route that has no body.
type EffectParam struct {
	DryRun bool `query:"dry_run" doc:"Only say what it would do to the tenant's money. It then needs no reason."`
}

// ForceParams is the parameters of a change that may tighten what is enforced.
type ForceParams struct {
	ReasonParam
	Force bool `query:"force" doc:"Tighten an enforced rule with no time in shadow, or add what a forward-auth node cannot serve. It takes an admin and a reason."`
}

// cursor is the next of a page that is keyed by number. The last page has 0, and no next.
func cursor(next uint64) string {
	if next == 0 {
		return ""
	}
	return strconv.FormatUint(next, 10)
}
