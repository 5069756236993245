package portal

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/jsonstream"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/reconcile/report"
)

const (
	shownPeriods  = 24
	shownInvoices = 100
	// proofWaitMS is a little more than the time between two seals.
	proofWaitMS = "3000"
)

func tenantsPage(p *page) error {
	found, err := get[api.Page[api.TenantView]](p, "/tenants", params{"after": p.Param("after"), "limit": pageRows, "external_id": strings.TrimSpace(p.Param("external_id"))})
	if err != nil {
		return err
	}
	return render(p, "tenants", "Tenants", struct {
		*page
		api.Page[api.TenantView]
	}{p, found})
}

type periodRow struct {
	counts
	Period         billing.Period
	Open, Invoiced bool
}

// periodsPage lists this month, the last, and those with records.
func periodsPage(p *page) error {
	usage, err := get[api.UsagePage](p, "/usage", params{"by": "month"})
	if err != nil {
		return err
	}
	current := periodOf(p.today())
	byPeriod := map[billing.Period]counts{current: {}, p.lastMonth(): {}}
	for _, row := range usage.Rows {
		byPeriod[billing.Period(row.Get("month"))] = countsOf(row)
	}
	periods := slices.Sorted(maps.Keys(byPeriod))
	slices.Reverse(periods)
	var rows []periodRow
	for _, period := range periods[:min(len(periods), shownPeriods)] {
		issued, err := get[api.InvoicePage](p, "/invoices", params{"period": string(period), "limit": "1"})
		if err != nil {
			return err
		}
		rows = append(rows, periodRow{byPeriod[period], period, period >= current, len(issued.Invoices) > 0})
	}
	return render(p, "periods", "Periods", struct {
		*page
		Rows []periodRow
	}{p, rows})
}

type periodData struct {
	*page
	Period    billing.Period
	Proof     proof.Proof
	Preview   billing.Preview
	Numbering billing.Numbering
	// Totals has an amount for each currency.
	Totals map[string]string
	// Invoices counts them all, and Issued those that are not provisional.
	Invoices, Issued int
	Shown            []billing.Invoice
	Next             string
	billing.Uncharged
}

func periodPage(p *page) (err error) {
	data := periodData{page: p, Totals: map[string]string{}}
	if data.Period, err = periodParam(p); err != nil {
		return err
	}
	if data.Proof, err = get[proof.Proof](p, "/verify", params{"period": string(data.Period), "wait_ms": proofWaitMS}); err != nil {
		return err
	}
	if err := data.readPreview(); err != nil {
		return err
	}
	if data.Numbering, err = get[billing.Numbering](p, "/numbering", nil); err != nil {
		return err
	}
	return render(p, "period", month(data.Period), data)
}

// readPreview sums the preview's invoices, and keeps only those that the page shows.
func (d *periodData) readPreview() error {
	response, err := d.site.client.Do(d.ctx, client.Request{Method: http.MethodGet, Path: "/periods/" + string(d.Period) + "/preview", Query: params{"wait_ms": "0"}})
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	skipped, _ := strconv.Atoi(d.Param("after")) // anything else is the first page
	minor := map[string]int64{}
	d.Preview, err = jsonstream.Decode[billing.Preview](response.Body, jsonstream.Arrays{"invoices": func(element json.RawMessage) error {
		var inv billing.Invoice
		if err := json.Unmarshal(element, &inv); err != nil {
			return err
		}
		d.Add(inv.Uncharged)
		minor[inv.Currency] += inv.TotalMinor
		d.Totals[inv.Currency] = price.Format(minor[inv.Currency], inv.Currency)
		if !inv.Provisional {
			d.Issued++
		}
		if len(d.Shown) == shownInvoices {
			d.Next = cmp.Or(d.Next, strconv.Itoa(d.Invoices))
		} else if d.Invoices >= skipped {
			d.Shown = append(d.Shown, inv)
		}
		d.Invoices++
		return nil
	}})
	return err
}

func closePeriod(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	if p.form("sure") == "" {
		return pageError{http.StatusBadRequest, "Tick the box to confirm that the period is to be closed."}
	}
	// A form that names no preview has approved no amounts, so it is refused like one whose amounts have changed.
	approved := cmp.Or(p.form("preview"), "none")
	result, err := post[billing.Result](p, client.Request{
		Path: "/periods/" + string(period) + "/close", Query: params{"omit_invoices": "true", "preview": approved},
	})
	done := "close"
	switch {
	case client.HasType(err, api.ProblemNotApproved):
		done = "changed"
	case client.HasType(err, api.ProblemRestored):
		return p.redirect(p.To("numbering"))
	case err != nil:
		return err
	case !result.Complete:
		done = "part"
	}
	return p.redirect(p.To("period", "period", string(period), "done", done))
}

func reportDocument(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	found, err := get[reconcile.Report](p, "/reconcile", params{"period": string(period), "wait_ms": proofWaitMS})
	if err != nil {
		return err
	}
	var body bytes.Buffer
	if p.Param("format") == "xlsx" {
		if err := report.New(&found).WriteXLSX(&body); err != nil {
			return err
		}
		return p.sendFile("reconciliation-"+string(period)+".xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", body.Bytes())
	}
	if err := report.New(&found).WriteHTML(&body); err != nil {
		return err
	}
	return p.sendDocument(body.Bytes())
}

func periodExport(p *page) error {
	return relayExport(p, "/exports", params{"period": p.Param("period"), "format": p.Param("format")})
}

func numberingPage(p *page) error {
	numbering, err := get[billing.Numbering](p, "/numbering", nil)
	if err != nil {
		return err
	}
	return render(p, "numbering", "Invoice numbers", struct {
		*page
		billing.Numbering
	}{p, numbering})
}

func confirmNumbers(p *page) error {
	if p.form("sure") == "" {
		return pageError{http.StatusBadRequest, "Tick the box to confirm that these are the last numbers."}
	}
	last := billing.LastNumbers{Invoice: strings.TrimSpace(p.form("invoice")), CreditNote: strings.TrimSpace(p.form("credit_note"))}
	_, err := post[billing.Numbering](p, client.Request{Path: "/numbering/confirm", Body: client.JSON(last)})
	if err != nil {
		return err
	}
	return p.redirect(p.To("numbering", "done", "confirm"))
}
