package portal

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
)

const (
	// A span of up to hourlyDays is charted by the hour.
	hourlyDays     = 3
	shownRoutes    = 50
	latestEpisodes = "3"
)

type routeUsage struct {
	tally
	Service, API string
}

type usageData struct {
	*visit
	Span     span
	Total    tally
	Unit     string
	Chart    chart
	Routes   []routeUsage
	Unshown  int // routes
	Episodes []consumers.Episode
}

func usagePage(v *visit) error {
	s, err := v.span()
	if err != nil {
		return err
	}
	if v.wantsCSV() {
		return usageCSV(v, s)
	}
	data := usageData{visit: v, Span: s}
	var overTime, byRoute api.UsagePage
	queries := pool.New().WithErrors().WithFirstError()
	queries.Go(func() (err error) {
		overTime, err = v.usage(s, s.unit())
		// A new account's first day would be one thin column in a month.
		if v.Param("from")+v.Param("to") == "" && len(overTime.Rows) == 1 && overTime.Rows[0].Get("day") == isoDate(v.today()) {
			data.Span = v.days(v.today(), v.today())
			overTime, err = v.usage(data.Span, data.Span.unit())
		}
		return err
	})
	queries.Go(func() (err error) {
		byRoute, err = v.usage(s, "service,api")
		return err
	})
	queries.Go(func() error {
		latest, err := get[api.EpisodePage](v, v.own("episodes"), s.and(params{"limit": latestEpisodes}))
		data.Episodes = latest.Episodes
		return err
	})
	if err := queries.Wait(); err != nil {
		return err
	}
	data.addChart(overTime.Rows)
	data.addRoutes(byRoute.Rows)
	return render(v, "usage", "Usage", data)
}

func (d *usageData) addChart(overTime []consumers.UsageRow) {
	d.Unit = d.Span.unit()
	tallies := map[string]tally{}
	for _, row := range overTime {
		tallies[row.Get(d.Unit)] = tallyOf(row)
		d.Total.add(row)
	}
	d.Chart = chartOf(d.buckets(d.Span, tallies))
}

// addRoutes keeps the busiest.
func (d *usageData) addRoutes(byRoute []consumers.UsageRow) {
	for _, row := range byRoute {
		d.Routes = append(d.Routes, routeUsage{tallyOf(row), row.Get("service"), row.Get("api")})
	}
	slices.SortStableFunc(d.Routes, func(a, b routeUsage) int { return cmp.Compare(b.Requests(), a.Requests()) })
	d.Routes, d.Unshown = d.Routes[:min(len(d.Routes), shownRoutes)], max(len(d.Routes)-shownRoutes, 0)
}

func (s span) unit() string {
	if s.length() <= hourlyDays {
		return "hour"
	}
	return "day"
}

func (v *visit) usage(s span, by string) (api.UsagePage, error) {
	return get[api.UsagePage](v, v.own("usage"), s.and(params{"by": by, "zone": v.Zone()}))
}

// buckets has every hour or day of a span, given the tallies of those with requests by the API's keys.
func (v *visit) buckets(s span, tallies map[string]tally) (buckets []bucket) {
	if s.unit() == "day" {
		for day := s.First; !day.After(s.Last); day = day.AddDate(0, 0, 1) {
			buckets = append(buckets, bucket{tallies[isoDate(day)], day.Format("2 Jan"), day.Format("Mon " + dayLayout), v.Over(v.days(day, day), "usage")})
		}
		return buckets
	}
	tick, whole := "15:04", v.days(s.First, s.Last)
	if s.length() > 1 {
		tick = "Mon 15h"
	}
	for t := whole.from.In(v.zone); t.Before(whole.to); t = t.Add(time.Hour) {
		buckets = append(buckets, bucket{tallies[t.Format("2006-01-02T15:00-0700")], t.Format(tick), v.Minute(t), v.During(t.UnixMicro(), t.Add(time.Hour).UnixMicro())})
	}
	return buckets
}

func usageCSV(v *visit, s span) error {
	usage, err := v.usage(s, s.unit()+",service,api")
	if err != nil {
		return err
	}
	if usage.Next != "" {
		return errTooLong
	}
	rows := [][]string{{s.unit(), "service", "route", "allowed", "denied", "shed", "billable_requests", "billable_units", "billable_bytes"}}
	for _, r := range usage.Rows {
		row := []string{r.Get(s.unit()), r.Get("service"), r.Get("api")}
		for _, n := range []uint64{r.Allow, r.Deny, r.Shed, r.Billable.Requests, r.Billable.Units, r.Billable.Bytes} {
			row = append(row, fmt.Sprint(n))
		}
		rows = append(rows, row)
	}
	return v.sendCSV(s.fileName("usage"), rows)
}

func limitsPage(v *visit) error {
	limits, err := get[api.TenantLimits](v, v.own("limits"), nil)
	if err != nil {
		return err
	}
	data := struct {
		*visit
		Ceilings, Rates []api.TenantLimit
	}{visit: v}
	for _, l := range limits.Limits {
		if l.Ceiling > 0 {
			data.Ceilings = append(data.Ceilings, l)
		} else {
			data.Rates = append(data.Rates, l)
		}
	}
	return render(v, "limits", "Limits", data)
}
