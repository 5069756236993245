package portal

import (
	"fmt"
	"maps"
	"net/url"
	"strconv"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// location is a page's own URL. It makes the links to other pages.
type location struct {
	path  string
	query url.Values
	// tenant is the tenant that links must name. Even a tenant's own links do, since the browser may sign in as another before one is followed.
	tenant string
}

// Param is a query parameter of the page's own URL.
func (l location) Param(name string) string { return l.query.Get(name) }

func (l location) wantsCSV() bool { return l.Param("format") == "csv" }

// To is the URL of another page about the same tenant. pairs is the names and values of its parameters, in turn.
func (l location) To(name string, pairs ...string) string {
	return link(root+name, url.Values{}, append([]string{"tenant", l.tenant}, pairs...))
}

// With is the URL of the first page of this same list, with some parameters changed.
func (l location) With(pairs ...string) string {
	return link(l.path, l.Keep(), pairs)
}

// Keep is the parameters that a form which filters this list must send again: all but its own fields, which are named.
func (l location) Keep(except ...string) url.Values {
	kept := maps.Clone(l.query)
	if l.tenant != "" {
		kept.Set("tenant", l.tenant)
	}
	for _, name := range append(except, "after", "done") {
		kept.Del(name)
	}
	return kept
}

// sortHeading is the heading of a column, which links to the list in that column's order.
type sortHeading struct {
	Label, Address string
	// Order is "ascending" or "descending" if the list is in this column's order now.
	Order   string
	Figures bool
}

// Sort is the heading of a column of text. It sets the parameter sort to key, or to -key for the reverse order.
func (l location) Sort(key, label string) sortHeading {
	switch l.Param("sort") {
	case key:
		return sortHeading{Label: label, Address: l.With("sort", "-"+key), Order: "ascending"}
	case "-" + key:
		return sortHeading{Label: label, Address: l.With("sort", key), Order: "descending"}
	}
	return sortHeading{Label: label, Address: l.With("sort", key)}
}

// SortFigures is [location.Sort] for a column of figures, which starts with the largest.
func (l location) SortFigures(key, label string) sortHeading {
	heading := l.Sort(key, label)
	if heading.Figures = true; heading.Order == "" {
		heading.Address = l.With("sort", "-"+key)
	}
	return heading
}

// link sets pairs in query, and returns the URL. An empty value removes its parameter.
func link(path string, query url.Values, pairs []string) string {
	for i := 0; i+1 < len(pairs); i += 2 {
		query.Set(pairs[i], pairs[i+1])
		if pairs[i+1] == "" {
			query.Del(pairs[i])
		}
	}
	return (&url.URL{Path: path, RawQuery: query.Encode()}).String()
}

// Over is [location.To] for a page that covers the same days as s.
func (l location) Over(s span, name string, pairs ...string) string {
	return l.To(name, append([]string{"from", isoDate(s.First), "to", isoDate(s.Last)}, pairs...)...)
}

// During is the URL of the requests between two instants, of which the second is exclusive.
func (l location) During(fromUS, toUS int64, pairs ...string) string {
	return l.To("requests", append(pairs, "since", strconv.FormatInt(fromUS, 10), "until", strconv.FormatInt(toUS, 10))...)
}

// Behind is the URL of an episode's requests.
func (l location) Behind(e books.Episode) string {
	return l.During(e.FirstUS, e.LastUS+1, "verdict", string(e.Verdict), "scope", string(e.Scope), "policy", e.Policy, "service", e.Service)
}

// About is the URL of one record's page. It gives the record's time, so that no range has to be searched.
func (l location) About(r schemas.Record) string {
	if r.Kind == schemas.KindEvent {
		return l.To("request", "id", r.EventID, "kind", string(r.Kind), "since", fmt.Sprint(r.TimeUS), "until", fmt.Sprint(r.TimeUS+1))
	}
	return l.To("request", "id", r.RequestID, "since", fmt.Sprint(r.TimeUS), "until", fmt.Sprint(r.TimeUS+1))
}

// Under is the URL of the usage behind a line of an invoice or an estimate.
func (l location) Under(line billing.Line) string { return l.To("line", "id", line.ID) }
