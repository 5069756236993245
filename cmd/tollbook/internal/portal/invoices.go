package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
)

type invoicesData struct {
	*visit
	api.InvoicePage
	Period billing.Period
	// SoFar is Period's provisional invoices. Unclosed is the month before, if that has no invoice yet.
	SoFar    []billing.Invoice
	Unclosed billing.Period
}

func periodOf(date time.Time) billing.Period { return billing.Period(date.Format(periodLayout)) }

func invoicesPage(v *visit) (err error) {
	data := invoicesData{visit: v, Period: periodOf(v.today())}
	// A thousand is over 80 years of months, so one page has them all.
	if data.InvoicePage, err = get[api.InvoicePage](v, v.own("invoices"), params{"limit": strconv.Itoa(api.MaxInvoices)}); err != nil {
		return err
	}
	slices.Reverse(data.Invoices)
	slices.SortStableFunc(data.Invoices, func(a, b billing.Invoice) int { return cmp.Compare(b.Period, a.Period) })
	if data.SoFar, err = v.estimate(data.Period); err != nil {
		return err
	}
	before := periodOf(v.today().AddDate(0, 0, -v.today().Day()))
	if len(data.SoFar) > 0 && len(data.Invoices) > 0 && data.Invoices[0].Period < before {
		data.Unclosed = before
	}
	return render(v, "invoices", "Invoices", data)
}

// estimate has nothing for a tenant that has been deleted.
func (v *visit) estimate(period billing.Period) ([]billing.Invoice, error) {
	if v.Account.Plan == "" {
		return nil, nil
	}
	estimate, err := get[api.Estimate](v, v.own(client.Path("estimates/%s", string(period))), nil)
	return estimate.Invoices, err
}

// invoicePage shows a period: its invoices, one for each currency, or else its estimate.
func invoicePage(v *visit) (err error) {
	data := invoicesData{visit: v}
	if data.Period, err = v.period(); err != nil {
		return err
	}
	if data.InvoicePage, err = get[api.InvoicePage](v, v.own("invoices"), params{"period": string(data.Period)}); err != nil {
		return err
	}
	if len(data.Invoices) == 0 {
		if data.Invoices, err = v.estimate(data.Period); err != nil {
			return err
		}
	} else if v.zone, err = time.LoadLocation(data.Invoices[0].Timezone); err != nil { // the tenant may have moved since
		return err
	}
	return render(v, "invoice", month(data.Period), data)
}

func (v *visit) period() (billing.Period, error) {
	period, err := billing.ParsePeriod(v.r.FormValue("period"))
	if err != nil {
		return "", trouble{http.StatusBadRequest, "Write a month like " + string(periodOf(v.today())) + "."}
	}
	return period, nil
}

// Under is the address of what is behind a line. One that is not issued yet has no
// id, and leads to the allowed requests of its days.
func (v *visit) Under(l billing.Line) string {
	if l.ID != "" {
		return v.To("line", "id", l.ID, "period", v.Param("period"))
	}
	route := ""
	if len(l.APIs) == 1 {
		route = l.APIs[0]
	}
	return v.During(l.From.UnixMicro(), l.To.UnixMicro(), "verdict", "allow", "api", route)
}

func invoiceDocument(v *visit) error {
	format := "html"
	if v.wantsCSV() {
		format = "csv"
	}
	return v.relay(v.own("exports"), params{"number": v.Param("number"), "format": format})
}

func linePage(v *visit) error {
	query := params{"limit": pageRows, "after": v.Param("after")}
	if v.wantsCSV() {
		query["limit"] = strconv.Itoa(api.MaxHistory)
	}
	e, err := get[billing.Explanation](v, v.own(client.Path("lines/%s", v.Param("id"))), query)
	if err != nil {
		return err
	}
	if v.zone, err = time.LoadLocation(e.Timezone); err != nil {
		return err
	}
	if v.wantsCSV() {
		return v.recordsCSV(e.Line.ID, e.HistoryPage)
	}
	return render(v, "line", "Line "+e.Line.ID, struct {
		*visit
		E billing.Explanation
		consumers.HistoryPage
	}{v, e, e.HistoryPage})
}
