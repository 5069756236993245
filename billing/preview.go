package billing

import (
	"context"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
)

// Preview is a period's invoices as they would be if it closed now.
type Preview struct {
	// Provisional says that some tenant is still open. Each such invoice says so too.
	Provisional bool      `json:"provisional"`
	Invoices    []Invoice `json:"invoices"`
	// Ended says that the period is over for every tenant.
	Ended bool `json:"ended"`
	// Complete says that the open tenants' records are proven, up to now. Gaps is what the proof lacks.
	Complete bool            `json:"complete"`
	Gaps     []consumers.Gap `json:"gaps"`
}

// Preview prices what has arrived, for one tenant or all, and issues nothing.
// Tenants that are closed have their real invoices. Streams get up to wait to deliver.
func (l *Ledger) Preview(ctx context.Context, p Period, tenant string, wait time.Duration) (Preview, error) {
	out := Preview{Ended: true, Complete: true, Gaps: []consumers.Gap{}}
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return out, err
	}
	if !d.empty() {
		span := d.span()
		proof, err := l.books.Prove(ctx, span, wait)
		if err != nil {
			return out, err
		}
		out = Preview{Provisional: true, Ended: span.ToUS <= d.now.UnixMicro(), Complete: proof.Complete, Gaps: proof.Gaps}
	}
	out.Invoices, err = l.soFar(ctx, d)
	return out, err
}

// Estimate returns the invoices of [Ledger.Preview] without its proof, which reads every tenant's usage.
func (l *Ledger) Estimate(ctx context.Context, p Period, tenant string) ([]Invoice, error) {
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return nil, err
	}
	return l.soFar(ctx, d)
}

// soFar returns the closed tenants' real invoices, and provisional ones for the others.
func (l *Ledger) soFar(ctx context.Context, d *draft) ([]Invoice, error) {
	if !d.empty() {
		if err := l.tally(ctx, d, nil, 0); err != nil {
			return nil, err
		}
	}
	all, err := l.Invoices(ctx, Query{Period: d.period, Tenant: d.tenant})
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(inv Invoice) bool { return !d.done.has(inv.Tenant) }) // closed since the draft was made
	for _, t := range d.tallies {
		_, invoices, err := d.bill(t)
		if err != nil {
			return nil, err
		}
		all = append(all, invoices...)
	}
	return all, nil
}
