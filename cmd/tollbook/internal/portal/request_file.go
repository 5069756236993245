package portal

// The download of the Requests page, which has every record that its filters match.

import (
	"context"
	"encoding/csv"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/spreadsheet"
	"github.com/tollbook/tollbook/schemas"
)

const meterPrefix = "meter."

// recordColumns is the columns that a file has only if its records need them.
type recordColumns struct {
	kinds              bool
	meters, dimensions []string
	// other is a last column for whatever has none of its own. Only a file of several pages can need it.
	other bool
}

// getInTurn is [get] for one page of a download, which may take longer than a page may.
func getInTurn[T any](p *page, route string, query params) (found T, err error) {
	err = api.InTurn(p.ctx, func(ctx context.Context) error {
		found, err = client.Get[T](ctx, p.site.client, p.tenantPath(route), query)
		return err
	})
	return found, err
}

// requestsCSV sends the records a page at a time.
func requestsCSV(p *page, s span, query params) error {
	query["limit"] = strconv.Itoa(api.MaxHistory)
	found, err := getInTurn[books.HistoryPage](p, "history", query)
	if err != nil {
		return err
	}
	var columns recordColumns
	for _, r := range found.Records {
		columns.add(r.Kind != schemas.KindRequest, slices.AppendSeq(r.UnreadMeters, maps.Keys(r.Meters)), slices.Collect(maps.Keys(r.Dimensions)))
	}
	if columns.other = found.Next != ""; columns.other {
		// The totals name what the later pages will have, unless it is only on records that are not billable.
		totals, err := getInTurn[api.UsagePage](p, "usage", p.days(s.First, s.Last).addTo(params{"by": "event"}))
		if err != nil {
			return err
		}
		for _, row := range totals.Rows {
			columns.add(true, slices.AppendSeq(slices.Collect(maps.Keys(row.Billable.Meters)), maps.Keys(row.Billable.Unread)), row.DimensionNames)
		}
	}
	p.offerAs(s.fileName("requests") + ".csv")
	p.w.Header().Set("Content-Type", "text/csv; charset=utf-8")
	out, rows := csv.NewWriter(p.w), [][]string{columns.header()}
	for {
		for i := range found.Records {
			rows = append(rows, columns.row(p, &found.Records[i]))
		}
		if out.WriteAll(rows) != nil || found.Next == "" {
			return nil // writing fails only if the client has gone
		}
		rows, query["after"] = nil, found.Next
		if found, err = getInTurn[books.HistoryPage](p, "history", query); err != nil {
			_ = out.WriteAll([][]string{{export.Incomplete, "The download failed here, and the rest is missing. Download it again."}})
			_ = http.NewResponseController(p.w).Flush()
			panic(http.ErrAbortHandler) // a short file must not look whole
		}
	}
}

func (c *recordColumns) add(kinds bool, meters, dimensions []string) {
	merged := func(names, more []string) []string {
		for _, name := range more {
			if at, has := slices.BinarySearch(names, name); !has {
				names = slices.Insert(names, at, name)
			}
		}
		return names
	}
	c.kinds, c.meters, c.dimensions = c.kinds || kinds, merged(c.meters, meters), merged(c.dimensions, dimensions)
}

func (c *recordColumns) header() []string {
	header := []string{"time", "request_id", "verdict", "scope", "policy", "application", "credential", "service", "route", "status", "units", "bytes", "billable"}
	if c.kinds {
		header = append(header, "kind", "event", "event_source", "event_id", "copy")
	}
	for _, name := range c.meters {
		header = append(header, meterPrefix+name)
	}
	for _, name := range c.dimensions {
		header = append(header, books.DimensionPrefix+name)
	}
	if c.other {
		header = append(header, "other")
	}
	return header
}

func (c *recordColumns) row(p *page, r *schemas.Record) []string {
	row := []string{
		p.timestamp(r.TimeUS), r.RequestID, string(r.Verdict), string(r.Scope), r.Policy, r.Application, r.Credential, r.Service, r.API,
		fmt.Sprint(r.Status), fmt.Sprint(r.Units), fmt.Sprint(r.Bytes), fmt.Sprint(r.Billable()),
	}
	if c.kinds {
		row = append(row, string(r.Kind), r.EventType, r.EventSource, r.EventID, string(r.Copy))
	}
	cells := map[string]string{}
	for name, n := range r.Meters {
		cells[meterPrefix+name] = n.String()
	}
	for _, name := range r.UnreadMeters {
		cells[meterPrefix+name] = "unread"
	}
	for name, value := range r.Dimensions {
		cells[books.DimensionPrefix+name] = value
	}
	take := func(prefix string, names []string) {
		for _, name := range names {
			row = append(row, cells[prefix+name])
			delete(cells, prefix+name)
		}
	}
	take(meterPrefix, c.meters)
	take(books.DimensionPrefix, c.dimensions)
	if c.other {
		var rest []string
		for _, name := range slices.Sorted(maps.Keys(cells)) {
			rest = append(rest, name+"="+cells[name])
		}
		row = append(row, strings.Join(rest, "; "))
	}
	for i := range row {
		row[i] = spreadsheet.Text(row[i])
	}
	return row
}
