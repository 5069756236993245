package portal

import (
	"fmt"
	"net/http"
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
		return requestsCSV(p, s, query)
	}
	found, err := get[books.HistoryPage](p, p.tenantPath("history"), query)
	if err != nil {
		return err
	}
	return render(p, "requests", "Requests", struct {
		*page
		Span    span
		Filters []activeFilter
		books.HistoryPage
	}{p, s, activeFilters(p, s), found})
}
