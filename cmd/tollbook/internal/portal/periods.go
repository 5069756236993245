package portal

import (
	"bytes"
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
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

func tenantsPage(v *visit) error {
	found, err := get[api.Page[api.TenantView]](v, "/tenants", params{"after": v.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(v, "tenants", "Tenants", struct {
		*visit
		api.Page[api.TenantView]
	}{v, found})
}

type periodRow struct {
	tally
	Period         billing.Period
	Open, Invoiced bool
}

// periodsPage lists this month, the last, and those with records.
func periodsPage(v *visit) error {
	usage, err := get[api.UsagePage](v, "/usage", params{"by": "month"})
	if err != nil {
		return err
	}
	current := periodOf(v.today())
	tallies := map[billing.Period]tally{current: {}, periodOf(v.today().AddDate(0, 0, -v.today().Day())): {}}
	for _, row := range usage.Rows {
		tallies[billing.Period(row.Get("month"))] = tallyOf(row)
	}
	periods := slices.Sorted(maps.Keys(tallies))
	slices.Reverse(periods)
	var rows []periodRow
	for _, p := range periods[:min(len(periods), shownPeriods)] {
		issued, err := get[api.InvoicePage](v, "/invoices", params{"period": string(p), "limit": "1"})
		if err != nil {
			return err
		}
		rows = append(rows, periodRow{tallies[p], p, p >= current, len(issued.Invoices) > 0})
	}
	return render(v, "periods", "Periods", struct {
		*visit
		Rows []periodRow
	}{v, rows})
}

type periodData struct {
	*visit
	Period    billing.Period
	Proof     consumers.Proof
	Preview   billing.Preview
	Numbering billing.Numbering
	// Totals has an amount for each currency.
	Totals map[string]string
	Issued int
	Shown  []billing.Invoice
	Next   string
}

func periodPage(v *visit) (err error) {
	data := periodData{visit: v, Totals: map[string]string{}}
	if data.Period, err = v.period(); err != nil {
		return err
	}
	if data.Proof, err = get[consumers.Proof](v, "/verify", params{"period": string(data.Period), "wait_ms": proofWaitMS}); err != nil {
		return err
	}
	if data.Preview, err = get[billing.Preview](v, "/periods/"+string(data.Period)+"/preview", params{"wait_ms": "0"}); err != nil {
		return err
	}
	if data.Numbering, err = get[billing.Numbering](v, "/numbering", nil); err != nil {
		return err
	}
	invoices, minor := data.Preview.Invoices, map[string]int64{}
	for _, inv := range invoices {
		minor[inv.Currency] += inv.TotalMinor
		data.Totals[inv.Currency] = price.Format(minor[inv.Currency], inv.Currency)
		if !inv.Provisional {
			data.Issued++
		}
	}
	skipped, _ := strconv.Atoi(v.Param("after")) // anything else is the first page
	skipped = min(max(skipped, 0), len(invoices))
	data.Shown = invoices[skipped:]
	if len(data.Shown) > shownInvoices {
		data.Shown, data.Next = data.Shown[:shownInvoices], strconv.Itoa(skipped+shownInvoices)
	}
	return render(v, "period", month(data.Period), data)
}

func closePeriod(v *visit) error {
	period, err := v.period()
	if err != nil {
		return err
	}
	if v.r.PostFormValue("sure") == "" {
		return trouble{http.StatusBadRequest, "Tick the box to confirm that the period is to be closed."}
	}
	// A form that names no preview has approved no amounts, so it is refused like one whose amounts have changed.
	approved := cmp.Or(v.r.PostFormValue("preview"), "none")
	result, err := client.Call[billing.Result](v.ctx, v.site.calls, client.Request{
		Method: http.MethodPost, Path: "/periods/" + string(period) + "/close", Query: params{"omit_invoices": "true", "preview": approved},
	})
	done := "close"
	switch {
	case client.HasType(err, api.ProblemNotApproved):
		done = "changed"
	case client.HasType(err, api.ProblemRestored):
		return v.redirect(v.To("numbering"))
	case err != nil:
		return err
	case !result.Complete:
		done = "part"
	}
	return v.redirect(v.To("period", "period", string(period), "done", done))
}

func reportDocument(v *visit) error {
	period, err := v.period()
	if err != nil {
		return err
	}
	found, err := get[reconcile.Report](v, "/reconcile", params{"period": string(period), "wait_ms": proofWaitMS})
	if err != nil {
		return err
	}
	var body bytes.Buffer
	if v.Param("format") == "xlsx" {
		if err := report.New(&found).WriteXLSX(&body); err != nil {
			return err
		}
		return v.sendFile("reconciliation-"+string(period)+".xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", body.Bytes())
	}
	if err := report.New(&found).WriteHTML(&body); err != nil {
		return err
	}
	return v.sendDocument(body.Bytes())
}

func periodExport(v *visit) error {
	return v.relay("/exports", params{"period": v.Param("period"), "format": v.Param("format")})
}
