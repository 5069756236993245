package billing

import (
	"context"

	"github.com/tollbook/tollbook/consumers"
)

// Span returns the range that holds a period in UTC and in the time zone of every
// tenant, closed or open. A proof of it is a proof of every tenant's own month.
func (l *Ledger) Span(ctx context.Context, p Period) (consumers.Range, error) {
	d, err := l.draftNow(ctx, p, "")
	if err != nil {
		return consumers.Range{}, err
	}
	span := union(d.span(), p.utc())
	for _, a := range d.done.accounts {
		span = union(span, a.Range())
	}
	return span, nil
}
