package portal

// How the preview of a form that moves money shows the API's dry run.

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
)

// confirmedEffect is [page.confirmed] with a tenant's money before and after. Estimates and balances move with traffic,
// so only the facts are held to at confirmation.
func (p *page) confirmedEffect(v preview, e *billing.Effect) (err error) {
	for _, closed := range e.Closed {
		v.Warnings = append(v.Warnings, month(closed)+" is closed, and keeps its prices. To change them, issue its invoice again afterwards.")
	}
	if e.Moving {
		v.Warnings = append(v.Warnings, "Usage kept arriving, so a change below may include a little of it.")
	}
	if e.Unknown != "" {
		v.Warnings = append(v.Warnings, sentence("estimates, corrections and the balance could not be worked out: "+e.Unknown))
	}
	if v.Detail, err = part("effect", "effect", effectData{p, e}); err != nil {
		return err
	}
	return p.confirmed(v)
}

type effectData struct {
	*page
	Effect *billing.Effect
}

// Label says what a figure is of.
func (effectData) Label(f billing.Figure) string {
	switch f.Kind {
	case billing.FigureInvoice:
		return "Net invoiced for " + month(f.Period)
	case billing.FigureEstimate:
		return "Estimate for " + month(f.Period)
	case billing.FigureCorrection:
		return "Pending correction for " + month(f.Period)
	}
	return "Available balance"
}

// Change writes a figure's difference with its sign.
func (effectData) Change(f billing.Figure) string {
	if isZero(f.Difference) {
		return "None"
	} else if isNegative(f.Difference) {
		return amountIn(f.Difference, f.Currency)
	}
	return "+" + amountIn(f.Difference, f.Currency)
}

func amountIn[Amount ~string](amount Amount, currency string) string {
	return strings.TrimSpace(human.Price(string(amount), currency) + " " + currency)
}

// tenantName is what a preview calls the page's tenant.
func (p *page) tenantName() string { return cmp.Or(p.Account.Name, p.Account.Tenant) }

// tenantFact names the tenant by its id too, since two may share a name.
func (p *page) tenantFact() fact {
	if p.Account.Name == "" {
		return fact{"Tenant", p.Account.Tenant}
	}
	return fact{"Tenant", p.Account.Name + " (" + p.Account.Tenant + ")"}
}

// given leaves out the facts that have no value.
func given(all facts) facts {
	return slices.DeleteFunc(all, func(f fact) bool { return f.Value == "" })
}
