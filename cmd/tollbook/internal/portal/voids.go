package portal

import (
	"net/http"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func voidInvoice(p *page) error {
	period, err := periodParam(p)
	if err != nil {
		return err
	}
	number, verb := p.form("number"), p.form("verb")
	if p.form("sure") == "" || verb != "void" && verb != "reissue" {
		return pageError{http.StatusBadRequest, "Choose whether to issue the invoice again, and tick the box."}
	}
	// An invoice is voided once and issued again once, so with this id a double click is a retry.
	void := api.Void{ID: "portal-" + verb + "-" + number, Reason: strings.TrimSpace(p.form("reason")), Reissue: verb == "reissue"}
	if void.Reissue {
		void.Prices = billing.Prices(p.form("prices"))
	}
	_, err = post[billing.VoidResult](p, client.Request{Path: client.Path("/invoices/%s/void", number), Body: client.JSON(void)})
	if client.HasType(err, api.ProblemRestored) {
		return p.redirect(p.To("numbering"))
	} else if err != nil {
		return err
	}
	return p.redirect(p.To("invoice", "period", string(period)))
}
