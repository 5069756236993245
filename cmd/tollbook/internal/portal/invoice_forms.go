package portal

// The forms that change what an issued invoice comes to: a credit and a void.

import (
	"net/http"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

// invoiceOfForm returns the invoice that the form's address names. It must be of the page's tenant, whom the preview names.
func invoiceOfForm(p *page) (billing.Invoice, error) {
	inv, err := get[billing.Invoice](p, client.Path("/invoices/%s", p.Param("number")), nil)
	if err == nil && inv.Tenant != p.Account.Tenant {
		err = pageError{http.StatusNotFound, "This tenant has no such invoice."}
	}
	return inv, err
}

// afterIssuing leads to the invoice's page or, after a restore, to the numbers that must be confirmed first.
func afterIssuing(p *page, inv *billing.Invoice, done string, err error) error {
	if client.HasType(err, api.ProblemRestored) {
		return p.redirect(p.To("numbering"))
	} else if err != nil {
		return err
	}
	return p.redirect(p.To("invoice", "period", string(inv.Period), "done", done))
}

func creditInvoice(p *page) error {
	inv, err := invoiceOfForm(p)
	if err == nil {
		err = giveCredit(p, &inv)
	}
	return afterIssuing(p, &inv, "credit", err)
}

func giveCredit(p *page, inv *billing.Invoice) error {
	if _, err := billing.ReadAmount(p.field("amount"), inv.Currency); err != nil {
		return badField("amount", err.Error())
	}
	send := func(dryRun bool) (api.CreditReceipt, error) {
		credit := api.Credit{ID: p.formID(), Amount: p.field("amount"), Reason: p.field("reason"), DryRun: dryRun}
		return post[api.CreditReceipt](p, client.Request{Path: client.Path("/invoices/%s/credits", inv.Number), Body: client.JSON(credit)})
	}
	tried, err := send(true)
	if err != nil || tried.Effect.Repeated {
		return err
	}
	err = p.confirmedEffect(preview{
		Title: "Credit " + amountIn(tried.Amount, tried.Currency) + " to " + p.tenantName() + "?", Button: "Give the credit",
		Facts:    facts{p.tenantFact(), {"Invoice", inv.Number}, {"Reason", tried.Reason}, {"Net after the credit", amountIn(tried.Effect.Figures[0].After, tried.Currency)}},
		Warnings: []string{"A credit note cannot be taken back, unless its invoice is voided."},
	}, tried.Effect)
	if err == nil {
		_, err = send(false)
	}
	return err
}

func voidInvoice(p *page) error {
	inv, err := invoiceOfForm(p)
	if err == nil {
		err = giveVoid(p, &inv)
	}
	if client.HasType(err, api.ProblemUndatedEdit) {
		return badField("prices", "A price, a plan or a contract was edited with no date after this period began. Choose whether that edit holds for the whole period.")
	}
	return afterIssuing(p, &inv, p.form("verb"), err)
}

func giveVoid(p *page, inv *billing.Invoice) error {
	void := api.Void{ID: p.formID(), Reason: p.field("reason"), Reissue: p.form("verb") == "reissue", DryRun: true}
	if void.Reissue {
		void.Prices = billing.Prices(p.form("prices"))
	} else if p.form("verb") != "void" {
		return badField("verb", "Choose whether to issue the invoice again.")
	}
	if was := inv.Void; was != nil && (was.Reissued || !void.Reissue) {
		return pageError{http.StatusConflict, "Nothing was done, since " + inv.Number + " is now " + was.String() + "."}
	}
	send := func() (billing.VoidResult, error) {
		return post[billing.VoidResult](p, client.Request{Path: client.Path("/invoices/%s/void", inv.Number), Body: client.JSON(void)})
	}
	tried, err := send()
	if err != nil || tried.Effect.Repeated {
		return err
	}
	if err := p.confirmedEffect(voidPreview(p, inv, void, &tried), tried.Effect); err != nil {
		return err
	}
	void.DryRun = false
	_, err = send()
	return err
}

func voidPreview(p *page, inv *billing.Invoice, void api.Void, tried *billing.VoidResult) preview {
	v := preview{Title: "Void " + inv.Number + "?", Button: "Void the invoice", Danger: true, Facts: facts{p.tenantFact(), {"Reason", void.Reason}}}
	if inv.Void != nil {
		v.Title, v.Button = "Issue "+inv.Number+" again?", "Issue it again"
	} else if void.Reissue {
		v.Title, v.Button = "Void "+inv.Number+" and issue it again?", "Void and issue again"
	}
	totals := []string{"Nothing"}
	for i, next := range tried.Invoices {
		totals = append(totals[:i], amountIn(next.Total, next.Currency))
	}
	v.Facts = append(v.Facts, fact{"Invoiced in its place", strings.Join(totals, " and ")})
	for _, n := range tried.CreditNotes {
		if !n.Void {
			v.Facts = append(v.Facts, fact{"Credit note " + n.Number, amountIn(n.Amount, n.Currency) + ", which becomes void too"})
		}
	}
	if tried.Committed {
		v.Warnings = append(v.Warnings, "The tenant's commitment stands, so a true-up may charge this amount again. To forgive it, give a credit instead.")
	}
	v.Warnings = append(v.Warnings, "This cannot be undone.")
	return v
}
