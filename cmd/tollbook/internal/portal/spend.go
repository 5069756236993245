package portal

// The page that says where a period's money went.

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/spreadsheet"
)

type spendData struct {
	*page
	api.SpendReport
	Periods, Cuts []choice
}

// Heading names what the rows are.
func (d spendData) Heading() string { return strings.TrimPrefix(d.By, books.DimensionPrefix) }

// Label writes a row's key for people.
func (d spendData) Label(key string) string {
	if day, err := time.Parse(time.DateOnly, key); err == nil && d.By == string(books.ByDay) {
		return day.Format("Mon " + dayLayout)
	} else if key == "" && d.By == string(books.ByCredential) {
		return "Events, which have no key"
	}
	return cmp.Or(key, "No "+d.Heading())
}

// Bar shows a row beside the largest.
func (spendData) Bar(s billing.Spend, row billing.SpendRow) meter {
	largest := slices.MaxFunc(s.Rows, func(a, b billing.SpendRow) int { return cmp.Compare(a.AmountMinor, b.AmountMinor) })
	return meter{meterOf(max(row.AmountMinor, 0), largest.AmountMinor).Width, "low"}
}

func spendPage(p *page) (err error) {
	current, last := p.periods()
	period, data := current, spendData{page: p}
	if p.Param("period") != "" {
		if period, err = periodParam(p); err != nil {
			return err
		}
	}
	query := params{"by": p.Param("by"), "limit": strconv.Itoa(shownRoutes)}
	if p.wantsCSV() {
		query["limit"] = strconv.Itoa(api.MaxSpendRows)
	}
	if data.SpendReport, err = get[api.SpendReport](p, p.tenantPath(client.Path("spend/%s", string(period))), query); err != nil {
		return err
	}
	if p.wantsCSV() {
		return p.sendFigures("spend-"+string(period), data.table())
	}
	for _, each := range slices.Compact(slices.Sorted(slices.Values([]billing.Period{current, last, period}))) {
		data.Periods = append(data.Periods, choice{Label: month(each), Address: p.With("period", string(each)), Chosen: each == period})
	}
	cuts := []string{string(books.ByDay), string(books.ByCredential), string(books.ByRoute)}
	if len(data.Currencies) > 0 {
		s := data.Currencies[0]
		usage, err := get[api.UsagePage](p, p.tenantPath("usage"), params{"from": s.From.Format(time.RFC3339), "to": s.To.Format(time.RFC3339), "by": "service,api,event"})
		if err != nil {
			return err
		}
		for _, name := range dimensionsOf(usage.Rows) {
			cuts = append(cuts, books.DimensionPrefix+name)
		}
	}
	for _, by := range cuts {
		data.Cuts = append(data.Cuts, choice{Label: "By " + strings.TrimPrefix(by, books.DimensionPrefix), Address: p.With("by", by), Chosen: by == data.By})
	}
	return render(p, "spend", "Spend", data)
}

// table is the download, whose amounts add up to each currency's total.
func (d spendData) table() [][]string {
	rows := [][]string{{"kind", spreadsheet.Text(d.By), "line", "amount", "currency"}}
	for _, s := range d.Currencies {
		for _, r := range s.Flat() {
			rows = append(rows, []string{r.Kind, spreadsheet.Text(r.Key), spreadsheet.Text(r.Line), r.Amount, s.Currency})
		}
	}
	return rows
}
