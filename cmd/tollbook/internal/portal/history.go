package portal

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

const (
	pageRows = "50"
	// maxEpisodePages bounds a download, at 100 episodes a page.
	maxEpisodePages = 20
)

var errTooLong = pageError{http.StatusBadRequest, "That is too much for one file. Choose fewer days."}

func refusalsPage(p *page) error {
	s, err := spanOf(p)
	if err != nil {
		return err
	}
	query := s.addTo(params{"verdict": p.Param("verdict"), "after": p.Param("after")})
	if p.wantsCSV() {
		return refusalsCSV(p, s, query)
	}
	found, err := get[api.EpisodePage](p, p.tenantPath("episodes"), query)
	if err != nil {
		return err
	}
	return render(p, "refusals", "Refusals", struct {
		*page
		Span span
		api.EpisodePage
	}{p, s, found})
}

func refusalsCSV(p *page, s span, query params) error {
	rows := [][]string{{"first", "last", "verdict", "requests", "scope", "policy", "service"}}
	query["limit"] = "100"
	for range maxEpisodePages {
		found, err := get[api.EpisodePage](p, p.tenantPath("episodes"), query)
		if err != nil {
			return err
		}
		for _, e := range found.Episodes {
			rows = append(rows, []string{p.timestamp(e.FirstUS), p.timestamp(e.LastUS), string(e.Verdict), fmt.Sprint(e.Requests), string(e.Scope), e.Policy, e.Service})
		}
		query["after"] = found.Next
		if found.Next == "" {
			return p.sendCSV(s.fileName("refusals"), rows)
		}
	}
	return errTooLong
}

// requestFilters are the parameters that narrow the Requests page. Those that are not typed come from a link, such as an episode's.
var requestFilters = []struct {
	name, label string
	typed       bool
}{
	{"verdict", "", false}, {"service", "service ", false}, {"scope", "cause ", false}, {"policy", "limit ", false}, {"api", "route ", true},
	{"application", "application ", true}, {"credential", "credential ", true}, {"event", "event ", true}, {"dimension", "", true},
}

// activeFilter is a filter that is in force, and the URL of the list without it.
type activeFilter struct{ Text, Without string }

func activeFilters(p *page, s span) (active []activeFilter) {
	if s.Exact {
		active = append(active, activeFilter{p.Covered(s), p.With("since", "", "until", "", "from", isoDate(s.First), "to", isoDate(s.Last))})
	}
	for _, f := range requestFilters {
		value := strings.TrimSpace(p.Param(f.name))
		if f.name == "verdict" {
			value = pastTense(schemas.Verdict(value))
		}
		if value != "" {
			active = append(active, activeFilter{f.label + value, p.With(f.name, "")})
		}
	}
	return active
}

func requestsPage(p *page) error {
	s, err := spanOf(p)
	if err != nil {
		return err
	}
	query := s.addTo(params{"limit": pageRows})
	query["after"] = p.Param("after")
	for _, f := range requestFilters {
		query[f.name] = p.Param(f.name)
		if f.typed {
			query[f.name] = strings.TrimSpace(query[f.name])
		}
	}
	if p.wantsCSV() {
		query["limit"] = strconv.Itoa(api.MaxHistory)
	}
	found, err := get[books.HistoryPage](p, p.tenantPath("history"), query)
	if err != nil {
		return err
	}
	if p.wantsCSV() {
		return recordsCSV(p, s.fileName("requests"), found)
	}
	return render(p, "requests", "Requests", struct {
		*page
		Span    span
		Filters []activeFilter
		books.HistoryPage
	}{p, s, activeFilters(p, s), found})
}

// recordsCSV sends a page of records. If there are more, the file's name says so.
func recordsCSV(p *page, name string, found books.HistoryPage) error {
	if found.Next != "" {
		name += fmt.Sprintf("-newest-%d-only", len(found.Records))
	}
	// Events, meters and dimensions get columns only where the records have them.
	meters, dimensions, hasKinds := map[string]schemas.Quantity{}, map[string]string{}, false
	for _, r := range found.Records {
		maps.Copy(meters, r.Meters)
		maps.Copy(dimensions, r.Dimensions)
		for _, name := range r.UnreadMeters {
			meters[name] = schemas.Quantity{}
		}
		hasKinds = hasKinds || r.Kind != schemas.KindRequest
	}
	meterNames, dimensionNames := schemas.SortedNames(nil, meters), schemas.SortedNames(nil, dimensions)
	header := []string{"time", "request_id", "verdict", "scope", "policy", "application", "credential", "service", "route", "status", "units", "bytes", "billable"}
	if hasKinds {
		header = append(header, "kind", "event", "event_source", "event_id", "copy")
	}
	for _, name := range meterNames {
		header = append(header, "meter."+name)
	}
	for _, name := range dimensionNames {
		header = append(header, books.DimensionPrefix+name)
	}
	rows := [][]string{header}
	for _, r := range found.Records {
		row := []string{
			p.timestamp(r.TimeUS), r.RequestID, string(r.Verdict), string(r.Scope), r.Policy, r.Application, r.Credential, r.Service, r.API,
			fmt.Sprint(r.Status), fmt.Sprint(r.Units), fmt.Sprint(r.Bytes), fmt.Sprint(r.Billable()),
		}
		if hasKinds {
			row = append(row, string(r.Kind), r.EventType, r.EventSource, r.EventID, string(r.Copy))
		}
		for _, name := range meterNames {
			row = append(row, meterCell(&r, name))
		}
		for _, name := range dimensionNames {
			row = append(row, r.Dimensions[name])
		}
		rows = append(rows, row)
	}
	return p.sendCSV(name, rows)
}

func meterCell(r *schemas.Record, meter string) string {
	if n, read := r.Meters[meter]; read {
		return n.String()
	} else if slices.Contains(r.UnreadMeters, meter) {
		return "unread"
	}
	return ""
}
