package portal

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
)

const (
	// A span of up to hourlyDays is charted by the hour.
	hourlyDays     = 3
	shownRoutes    = 50
	latestEpisodes = "3"
)

type routeUsage struct {
	counts
	Service, API string
}

type usageData struct {
	*page
	Span     span
	Total    counts
	Unit     string
	Chart    chart
	Routes   []routeUsage
	Unshown  int // how many routes are left out
	Episodes []books.Episode
	meteredUsage
}

func usagePage(p *page) error {
	s, err := spanOf(p)
	if err != nil {
		return err
	}
	if p.wantsCSV() {
		return usageCSV(p, s)
	}
	data := usageData{page: p, Span: s}
	var overTime, byRoute api.UsagePage
	queries := pool.New().WithErrors().WithFirstError()
	queries.Go(func() (err error) {
		overTime, err = getUsage(p, s, s.unit())
		// A new account's first day would be one thin column in a month.
		if p.Param("from")+p.Param("to") == "" && len(overTime.Rows) == 1 && overTime.Rows[0].Get("day") == isoDate(p.today()) {
			data.Span = p.days(p.today(), p.today())
			overTime, err = getUsage(p, data.Span, data.Span.unit())
		}
		return err
	})
	queries.Go(func() (err error) {
		byRoute, err = getUsage(p, s, "service,api,event")
		return err
	})
	queries.Go(func() error {
		latest, err := get[api.EpisodePage](p, p.tenantPath("episodes"), s.addTo(params{"limit": latestEpisodes}))
		data.Episodes = latest.Episodes
		return err
	})
	if err := queries.Wait(); err != nil {
		return err
	}
	data.addChart(overTime.Rows)
	data.addRoutes(byRoute.Rows)
	if err := data.addMeters(byRoute.Rows); err != nil {
		return err
	}
	return render(p, "usage", "Usage", data)
}

func (d *usageData) addChart(overTime []books.UsageRow) {
	d.Unit = d.Span.unit()
	byKey := map[string]counts{}
	for _, row := range overTime {
		byKey[row.Get(d.Unit)] = countsOf(row)
		d.Total.add(row)
	}
	d.Chart = chartOf(bucketsOf(d.page, d.Span, byKey))
}

// addRoutes lists the busiest routes, and counts the rest.
func (d *usageData) addRoutes(byRoute []books.UsageRow) {
	for _, row := range byRoute {
		if row.Get("event") == "" {
			d.Routes = append(d.Routes, routeUsage{countsOf(row), row.Get("service"), row.Get("api")})
		}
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

func getUsage(p *page, s span, by string) (api.UsagePage, error) {
	return get[api.UsagePage](p, p.tenantPath("usage"), s.addTo(params{"by": by, "zone": p.Zone()}))
}

// bucketsOf returns every hour or day of a span. byKey has the counts of those with requests, by the API's name for each.
func bucketsOf(p *page, s span, byKey map[string]counts) (buckets []bucket) {
	if s.unit() == "day" {
		for day := s.First; !day.After(s.Last); day = day.AddDate(0, 0, 1) {
			buckets = append(buckets, bucket{byKey[isoDate(day)], day.Format("2 Jan"), day.Format("Mon " + dayLayout), p.Over(p.days(day, day), "usage")})
		}
		return buckets
	}
	tick, whole := "15:04", p.days(s.First, s.Last)
	if s.length() > 1 {
		tick = "Mon 15h"
	}
	for t := whole.from.In(p.zone); t.Before(whole.to); t = t.Add(time.Hour) {
		buckets = append(buckets, bucket{byKey[t.Format("2006-01-02T15:00-0700")], t.Format(tick), p.Minute(t), p.During(t.UnixMicro(), t.Add(time.Hour).UnixMicro())})
	}
	return buckets
}

// usageCSV has a column for each meter, and for events if there are any. The page may ask for a dimension too.
func usageCSV(p *page, s span) error {
	by, dimension := s.unit()+",service,api,event", p.Param("dimension")
	if dimension != "" {
		dimension = books.DimensionPrefix + dimension
		by += "," + dimension
	}
	usage, err := getUsage(p, s, by)
	if err != nil {
		return err
	}
	if usage.Next != "" {
		return errTooLong
	}
	meters, hasEvents := books.MetersOf(usage.Rows), slices.ContainsFunc(usage.Rows, func(r books.UsageRow) bool { return r.Get("event") != "" })
	header := []string{s.unit(), "service", "route", "allowed", "denied", "shed", "billable_requests", "billable_units", "billable_bytes"}
	if hasEvents {
		header = append(header, "event", "events")
	}
	if dimension != "" {
		header = append(header, dimension)
	}
	for _, name := range meters {
		header = append(header, "billable_"+name)
	}
	rows := [][]string{header}
	for _, r := range usage.Rows {
		row := []string{r.Get(s.unit()), r.Get("service"), r.Get("api")}
		for _, n := range []uint64{r.Allow, r.Deny, r.Shed, r.Billable.Requests, r.Billable.Units, r.Billable.Bytes} {
			row = append(row, fmt.Sprint(n))
		}
		if hasEvents {
			row = append(row, r.Get("event"), fmt.Sprint(r.Billable.Events))
		}
		if dimension != "" {
			row = append(row, r.Get(dimension))
		}
		for _, name := range meters {
			row = append(row, r.Billable.Meters[name].String())
		}
		rows = append(rows, row)
	}
	return p.sendCSV(s.fileName("usage"), rows)
}
