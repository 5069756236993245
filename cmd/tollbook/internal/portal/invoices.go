package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/client"
)

type invoicesData struct {
	*page
	api.InvoicePage
	Period billing.Period
	// SoFar is Period's provisional invoices. Unclosed is the month before, if that has no invoice yet.
	SoFar    []billing.Invoice
	Unclosed billing.Period
}

// Date writes a date that is the tenant's already, such as a due date.
func (d invoicesData) Date(date civil.Date) string { return d.Day(date.Midnight(d.zone)) }

func invoicesPage(p *page) (err error) {
	current, before := p.periods()
	data := invoicesData{page: p, Period: current}
	// A thousand is over 80 years of months, so one page has them all.
	if data.InvoicePage, err = get[api.InvoicePage](p, p.tenantPath("invoices"), params{"limit": strconv.Itoa(api.MaxInvoices)}); err != nil {
		return err
	}
	slices.Reverse(data.Invoices)
	slices.SortStableFunc(data.Invoices, func(a, b billing.Invoice) int { return cmp.Compare(b.Period, a.Period) })
	if data.SoFar, err = getEstimate(p, data.Period); err != nil {
		return err
	}
	if len(data.SoFar) > 0 && len(data.Invoices) > 0 && data.Invoices[0].Period < before {
		data.Unclosed = before
	}
	return render(p, "invoices", "Invoices", data)
}

// getEstimate returns the provisional invoices of a period. A tenant that has been deleted has none.
func getEstimate(p *page, period billing.Period) ([]billing.Invoice, error) {
	if p.Account.Plan == "" {
		return nil, nil
	}
	estimate, err := get[api.Estimate](p, p.tenantPath(client.Path("estimates/%s", string(period))), nil)
	return estimate.Invoices, err
}

// invoicePage shows a period: its invoices, one for each currency, or else its estimate.
func invoicePage(p *page) (err error) {
	data := invoicesData{page: p}
	if data.Period, err = periodParam(p); err != nil {
		return err
	}
	if data.InvoicePage, err = get[api.InvoicePage](p, p.tenantPath("invoices"), params{"period": string(data.Period)}); err != nil {
		return err
	}
	if len(data.Invoices) == 0 {
		if data.Invoices, err = getEstimate(p, data.Period); err != nil {
			return err
		}
	} else if p.zone, err = time.LoadLocation(data.Invoices[0].Timezone); err != nil { // the tenant may have moved since
		return err
	}
	return render(p, "invoice", month(data.Period), data)
}

func periodParam(p *page) (billing.Period, error) {
	period, err := billing.ParsePeriod(p.r.FormValue("period"))
	if err != nil {
		return "", pageError{http.StatusBadRequest, "Write a month like " + string(periodOf(p.today())) + "."}
	}
	return period, nil
}

func invoiceDocument(p *page) error {
	format := "html"
	if p.wantsCSV() {
		format = "csv"
	}
	return relayExport(p, p.tenantPath("exports"), params{"number": p.Param("number"), "format": format})
}

func linePage(p *page) error {
	query := params{"limit": pageRows, "after": p.Param("after")}
	if p.wantsCSV() {
		query["limit"] = strconv.Itoa(api.MaxHistory)
	}
	e, err := get[billing.Explanation](p, p.tenantPath(client.Path("lines/%s", p.Param("id"))), query)
	if err != nil {
		return err
	}
	if p.zone, err = time.LoadLocation(e.Timezone); err != nil {
		return err
	}
	if p.wantsCSV() {
		return recordsCSV(p, e.Line.ID, e.HistoryPage)
	}
	return render(p, "line", "Line "+e.Line.ID, struct {
		*page
		E billing.Explanation
		books.HistoryPage
	}{p, e, e.HistoryPage})
}
