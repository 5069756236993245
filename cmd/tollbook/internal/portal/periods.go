package portal

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/client"
)

// proofWaitMS is a little more than the time between two seals.
const proofWaitMS = "3000"

func periodsPage(p *page) error {
	list, err := get[overview.PeriodList](p, "/periods", params{"after": p.Param("after"), "quick": "true"})
	if err != nil {
		return err
	}
	return render(p, "periods", "Periods", struct {
		*page
		overview.PeriodList
		Current billing.Period
	}{p, list, periodOf(p.today())})
}

type periodData struct {
	*page
	Found overview.Period
	Next  string
}

type invoiceState struct {
	State       overview.InvoiceState
	Label, Tone string
}

// States has the words for each state of an invoice, in the order of a filter's choices.
func (periodData) States() []invoiceState {
	return []invoiceState{
		{overview.Issued, "issued", "good"}, {overview.Ready, "ready to issue", ""}, {overview.NotEnded, "period not ended", ""},
		{overview.Unproven, "records missing", "bad"}, {overview.Void, "void", "warn"},
	}
}

// Filtered reports whether the list of invoices leaves any out.
func (d periodData) Filtered() bool {
	return d.Param("q")+d.Param("state")+d.Param("plan")+d.Param("currency")+d.Param("pending") != ""
}

// Plans lists those that have revenue in the period.
func (d periodData) Plans() (plans []string) {
	for _, m := range d.Found.Money {
		for _, p := range m.Plans {
			plans = append(plans, p.Plan)
		}
	}
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(plans))), func(plan string) bool { return plan == "" })
}

func periodPage(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	query := listParams(p, "state", "plan", "currency", "pending")
	query["quick"] = "true"
	found, err := get[overview.Period](p, "/periods/"+string(period), query)
	if err != nil {
		return err
	}
	return render(p, "period", month(period), periodData{p, found, found.Next})
}

func closePeriod(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	if p.form("sure") == "" {
		return badField("sure", "Tick the box to confirm that the period is to be closed.")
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
	format := cmp.Or(p.Param("format"), "html")
	if format == "html" && p.Param("download") != "" {
		p.offerAs("reconciliation-" + string(period) + ".html")
	}
	return relayExport(p, "/reconcile/file", params{"period": string(period), "format": format, "wait_ms": proofWaitMS})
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
		return badField("sure", "Tick the box to confirm that these are the last numbers.")
	}
	last := billing.LastNumbers{Invoice: p.field("invoice"), CreditNote: p.field("credit_note")}
	_, err := post[billing.Numbering](p, client.Request{Path: "/numbering/confirm", Body: client.JSON(last)})
	if err != nil {
		return err
	}
	return p.redirect(p.To("numbering", "done", "confirm"))
}
