package portal

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/schemas"
)

const (
	pageRows   = "50"
	recentDays = 2
	// maxEpisodePages bounds a download, at 100 episodes a page.
	maxEpisodePages = 20
)

var errTooLong = trouble{http.StatusBadRequest, "That is too much for one file. Choose fewer days."}

func refusalsPage(v *visit) error {
	s, err := v.span()
	if err != nil {
		return err
	}
	query := s.and(params{"verdict": v.Param("verdict"), "after": v.Param("after")})
	if v.wantsCSV() {
		return refusalsCSV(v, s, query)
	}
	found, err := get[api.EpisodePage](v, v.own("episodes"), query)
	if err != nil {
		return err
	}
	return render(v, "refusals", "Refusals", struct {
		*visit
		Span span
		api.EpisodePage
	}{v, s, found})
}

// Behind is the address of an episode's requests.
func (v *visit) Behind(e consumers.Episode) string {
	return v.During(e.FirstUS, e.LastUS+1, "verdict", string(e.Verdict), "scope", string(e.Scope), "policy", e.Policy, "service", e.Service)
}

func (v *visit) exactly(us int64) string {
	return v.Local(us).Format("2006-01-02T15:04:05.000000Z07:00")
}

func refusalsCSV(v *visit, s span, query params) error {
	rows := [][]string{{"first", "last", "verdict", "requests", "scope", "policy", "service"}}
	query["limit"] = "100"
	for range maxEpisodePages {
		found, err := get[api.EpisodePage](v, v.own("episodes"), query)
		if err != nil {
			return err
		}
		for _, e := range found.Episodes {
			rows = append(rows, []string{v.exactly(e.FirstUS), v.exactly(e.LastUS), string(e.Verdict), fmt.Sprint(e.Requests), string(e.Scope), e.Policy, e.Service})
		}
		query["after"] = found.Next
		if found.Next == "" {
			return v.sendCSV(s.fileName("refusals"), rows)
		}
	}
	return errTooLong
}

func requestsPage(v *visit) error {
	s, err := v.span()
	if err != nil {
		return err
	}
	query := s.and(params{"limit": pageRows})
	for _, name := range []string{"verdict", "api", "application", "credential", "service", "scope", "policy", "after"} {
		query[name] = v.Param(name)
	}
	if v.wantsCSV() {
		query["limit"] = strconv.Itoa(api.MaxHistory)
	}
	found, err := get[consumers.HistoryPage](v, v.own("history"), query)
	if err != nil {
		return err
	}
	if v.wantsCSV() {
		return v.recordsCSV(s.fileName("requests"), found)
	}
	return render(v, "requests", "Requests", struct {
		*visit
		Span span
		consumers.HistoryPage
	}{v, s, found})
}

// recordsCSV says in the file's name if there were more.
func (v *visit) recordsCSV(name string, found consumers.HistoryPage) error {
	if found.Next != "" {
		name += fmt.Sprintf("-newest-%d-only", len(found.Records))
	}
	rows := [][]string{{"time", "request_id", "verdict", "scope", "policy", "application", "credential", "service", "route", "status", "units", "bytes", "billable"}}
	for _, r := range found.Records {
		rows = append(rows, []string{
			v.exactly(r.TimeUS), r.RequestID, string(r.Verdict), string(r.Scope), r.Policy, r.Application, r.Credential, r.Service, r.API,
			fmt.Sprint(r.Status), fmt.Sprint(r.Units), fmt.Sprint(r.Bytes), fmt.Sprint(r.Billable()),
		})
	}
	return v.sendCSV(name, rows)
}

// About is the address of one record's page. Its time spares the search.
func (v *visit) About(r schemas.Record) string {
	return v.To("request", "id", r.RequestID, "since", fmt.Sprint(r.TimeUS), "until", fmt.Sprint(r.TimeUS+1))
}

// requestPage lists, since nothing keeps two records from having one id.
func requestPage(v *visit) error {
	s, err := v.span()
	if err != nil {
		return err
	}
	id := strings.TrimSpace(v.Param("id"))
	if id == "" {
		return v.redirect(v.To("requests"))
	}
	search := func(s span) (consumers.HistoryPage, error) {
		return get[consumers.HistoryPage](v, v.own("history"), s.and(params{"request_id": id, "limit": "20"}))
	}
	// An id has no index, and most that are asked for are recent.
	var found consumers.HistoryPage
	if s.length() > recentDays {
		found, err = search(v.days(s.Last.AddDate(0, 0, 1-recentDays), s.Last))
	}
	if err == nil && len(found.Records) == 0 {
		found, err = search(s)
	}
	if err != nil {
		return err
	}
	return render(v, "request", "Request", struct {
		*visit
		Span span
		ID   string
		consumers.HistoryPage
	}{v, s, id, found})
}
