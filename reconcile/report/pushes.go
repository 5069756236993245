package report

import (
	"cmp"
	"fmt"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

func notPushed(r *reconcile.Report) *Table {
	s := cmp.Or(r.Stripe, &reconcile.Stripe{})
	t := &Table{
		Name: "not_pushed", Title: "Not pushed to Stripe", IfEmpty: "None.", Keys: 2, Of: s.NotPushed, notable: len(s.Rows),
		Columns: []Column{column("document", "Document"), column("tenant", "Tenant"), column("currency", "Currency"), column("amount", "Amount"), column("why", "Why")},
	}
	for _, p := range s.Rows {
		why := cmp.Or(p.Detail, "its turn has not come")
		if p.State == billing.PushNotQueued {
			why = "it has not been queued"
		}
		t.add(text(p.Name()), text(p.Tenant), text(p.Currency), amount(p.Amount), text(why))
	}
	return t
}

func (d *Document) checkStripe() Check {
	s := d.Stripe
	return Check{"Stripe", d.outcome(reconcile.NotPushed), fmt.Sprintf("%s sent; %d not pushed", human.Count(s.Sent, "document"), s.NotPushed), "not_pushed"}
}
