package portal

// The page about one line of an invoice or an estimate.

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/schemas"
)

type lineData struct {
	*page
	E    billing.Explanation
	Next string
}

// shareTable is one of a line's breakdowns. Each row links to the same page, kept to that row.
type shareTable struct {
	Heading string
	Rows    []shareRow
}

type shareRow struct {
	books.Share
	Address string
}

// Shares lists a breakdown, whose keys go in the parameter that is named.
func (d lineData) Shares(heading, parameter string, shares []books.Share) shareTable {
	t := shareTable{Heading: heading}
	for _, s := range shares {
		t.Rows = append(t.Rows, shareRow{s, d.With(parameter, s.Key)})
	}
	return t
}

type chargedRecord struct {
	schemas.Record
	Charged json.Number
}

func (d lineData) Charged() (rows []chargedRecord) {
	for i, r := range d.E.Records {
		rows = append(rows, chargedRecord{r, d.E.Quantities[i]})
	}
	return rows
}

// Unit names what a quantity is of.
func (d lineData) Unit(n json.Number) string {
	if schemas.IsBuiltIn(d.E.Meter) && (n == "1" || n == "-1") {
		return strings.TrimSuffix(d.E.Meter, "s")
	}
	return d.E.Meter
}

// Narrowed reports whether the page is kept to some of the line's breakdown.
func (d lineData) Narrowed() bool { return d.E.Only != billing.Only{} }

func linePage(p *page) error {
	path := p.tenantPath(client.Path("lines/%s", p.Param("id")))
	only := []string{"day", p.Param("day"), "route", p.Param("route"), "credential", p.Param("credential")}
	query := params{"limit": pageRows, "after": p.Param("after")}
	for i := 0; i < len(only); i += 2 {
		query[only[i]] = only[i+1]
	}
	// A download is read as a page first, so that a refusal is shown as one.
	e, err := get[billing.Explanation](p, path, query)
	if err != nil {
		return err
	}
	if p.wantsCSV() {
		// The client would keep the whole file before it sent any, so the API answers the browser itself.
		r, err := http.NewRequestWithContext(p.ctx, http.MethodGet, client.Prefix+path+"/records"+link("", map[string][]string{}, only), http.NoBody)
		if err == nil {
			p.site.api.ServeHTTP(p.w, r)
		}
		return err
	}
	if p.zone, err = time.LoadLocation(e.Timezone); err != nil {
		return err
	}
	return render(p, "line", e.Line.Name, lineData{p, e, e.Next})
}
