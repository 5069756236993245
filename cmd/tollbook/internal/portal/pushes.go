package portal

import (
	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/client"
)

// stripePage shows what has become of a period's documents at Stripe.
func stripePage(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	query := listParams(p, "state")
	query["quick"] = "true"
	found, err := get[overview.PushList](p, "/periods/"+string(period)+"/pushes", query)
	if err != nil {
		return err
	}
	return render(p, "stripe", month(period)+" at Stripe", struct {
		*page
		overview.PushList
		Period billing.Period
		HasKey bool
	}{p, found, period, p.site.Push != nil})
}

func pushPeriod(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	if p.form("sure") == "" {
		return badField("sure", "Tick the box to confirm that Stripe is to collect these invoices.")
	}
	if _, err := post[billing.PushSummary](p, client.Request{Path: "/periods/" + string(period) + "/push", Query: params{"background": "true"}}); err != nil {
		return err
	}
	return p.redirect(p.To("stripe", "period", string(period), "done", "push"))
}
