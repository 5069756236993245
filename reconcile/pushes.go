package reconcile

import (
	"context"
	"fmt"

	"github.com/tollbook/tollbook/billing"
)

// Stripe says which of a period's documents have been pushed there, by the ledger's own record.
type Stripe struct {
	Sent    uint64 `json:"sent"`
	Skipped uint64 `json:"skipped"`
	// Rows lists those that are neither. NotPushed counts them before [Options.Rows] cut the list.
	NotPushed uint64         `json:"not_pushed"`
	Rows      []billing.Push `json:"rows"`
}

// listUnpushed fills in r.Stripe, if the period's documents are expected there.
func (r *Report) listUnpushed(ctx context.Context, pushes *billing.Pushes, period billing.Period, rows int) error {
	if used, err := pushes.InUse(ctx, period); err != nil || !used {
		return err
	}
	s := &Stripe{Rows: []billing.Push{}}
	var sample nameSample
	for q := (billing.Query{Period: period, Tenant: r.Tenant, Limit: 1000}); ; {
		page, err := pushes.List(ctx, q)
		if err != nil {
			return err
		}
		for _, push := range page.Documents {
			switch push.State {
			case billing.PushSent:
				s.Sent++
			case billing.PushSkipped:
				s.Skipped++
			case billing.PushWaiting, billing.PushNotQueued:
				sample.add(fmt.Sprintf("%s of %s", push.Name(), push.Tenant))
				if s.NotPushed++; len(s.Rows) < rows {
					s.Rows = append(s.Rows, push)
				}
			}
		}
		if q.After = page.Next; q.After == "" {
			break
		}
	}
	r.Stripe = s
	r.note(s.NotPushed > 0, NotPushed, "Not pushed to Stripe: "+sample.of("document")+".",
		fmt.Sprintf("Run `tollbook bill push --period %s`, which says what keeps each back.", period))
	return nil
}
