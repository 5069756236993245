package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

type invoicesData struct {
	*page
	api.InvoicePage
	Period billing.Period
	// SoFar is Period's provisional invoices. Unclosed is the month before, if something is owed for that and it has no invoice yet.
	SoFar    []billing.Invoice
	Unclosed billing.Period
	// Statement is of all the tenant's periods in a list, and of Period on its page.
	Statement billing.Statement
	// Correctors is the later invoices that correct Period, each with only those lines.
	Correctors []billing.Invoice
}

// CreditsOf lists the credit notes that count against an invoice.
func (d invoicesData) CreditsOf(number string) []billing.CreditNote {
	return slices.DeleteFunc(slices.Clone(d.CreditNotes), func(n billing.CreditNote) bool { return n.Invoice != number || n.Void })
}

// readCorrections reads what has changed for an invoiced period since its close.
func (d *invoicesData) readCorrections() (err error) {
	if d.Statement, err = get[billing.Statement](d.page, d.tenantPath("statement"), params{"period": string(d.Period)}); err != nil {
		return err
	}
	later, err := client.Call[api.InvoicePage](d.ctx, d.site.client, client.Request{
		Method: http.MethodGet, Path: d.tenantPath("invoices"), Query: params{"limit": strconv.Itoa(api.MaxInvoices)}, Header: map[string]string{"Prefer": api.PreferBrief},
	})
	for _, inv := range later.Invoices {
		inv.Lines = slices.DeleteFunc(inv.Lines, func(l billing.Line) bool { return l.Corrects != d.Period })
		if len(inv.Lines) > 0 && inv.Void == nil && inv.Period != d.Period {
			d.Correctors = append(d.Correctors, inv)
		}
	}
	return err
}

func invoicesPage(p *page) (err error) {
	current, before := p.periods()
	data := invoicesData{page: p, Period: current}
	// A thousand is over 80 years of months, so one page has them all.
	if data.InvoicePage, err = get[api.InvoicePage](p, p.tenantPath("invoices"), params{"limit": strconv.Itoa(api.MaxInvoices)}); err != nil {
		return err
	}
	slices.Reverse(data.Invoices)
	slices.SortStableFunc(data.Invoices, func(a, b billing.Invoice) int { return cmp.Compare(b.Period, a.Period) })
	if data.Statement, err = get[billing.Statement](p, p.tenantPath("statement"), nil); err != nil {
		return err
	}
	if data.SoFar, err = getEstimate(p, data.Period); err != nil {
		return err
	}
	if len(data.Invoices) == 0 || data.Invoices[0].Period < before {
		owed, err := getEstimate(p, before)
		if err != nil {
			return err
		} else if len(owed) > 0 {
			data.Unclosed = before
		}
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
	slices.Reverse(data.Invoices) // a reissue comes before the void invoice that it replaces
	if err := data.readCorrections(); err != nil {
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
