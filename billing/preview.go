package billing

import (
	"context"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
)

// Preview is a period's invoices as they would be if it closed now.
type Preview struct {
	// ID stands for the amounts of the tenants whose period has ended, issued or not. See [CloseRequest.Preview].
	ID string `json:"id"`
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
	deadline := time.Now().Add(wait)
	if !d.empty() {
		span := d.span()
		proof, err := l.books.Prove(ctx, span, wait)
		if err != nil {
			return out, err
		}
		out = Preview{Provisional: true, Ended: span.ToUS <= d.now.UnixMicro(), Complete: proof.Complete, Gaps: proof.Gaps}
	}
	d.provenCorrections = true
	out.Invoices, err = l.soFar(ctx, d, min(time.Until(deadline), correctionWait))
	out.ID = amountsAt(d.now).add(out.Invoices).id()
	return out, err
}

// Estimate returns the invoices of [Ledger.Preview] without its proofs, which read every tenant's usage.
func (l *Ledger) Estimate(ctx context.Context, p Period, tenant string) ([]Invoice, error) {
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return nil, err
	}
	return l.soFar(ctx, d, 0)
}

// soFar returns the closed tenants' real invoices, and provisional ones for the others.
func (l *Ledger) soFar(ctx context.Context, d *draft, wait time.Duration) ([]Invoice, error) {
	if !d.empty() {
		if err := l.tally(ctx, d, nil, wait); err != nil {
			return nil, err
		}
	}
	all, err := l.issuedBefore(ctx, d)
	if err != nil {
		return nil, err
	}
	for _, t := range d.tallies {
		_, invoices, err := d.bill(t)
		if err != nil {
			return nil, err
		}
		all = append(all, invoices...)
	}
	return all, nil
}

// issuedBefore returns the period's invoices, without any that were issued since the draft was made.
func (l *Ledger) issuedBefore(ctx context.Context, d *draft) ([]Invoice, error) {
	issued, err := l.Invoices(ctx, Query{Period: d.period, Tenant: d.tenant})
	return slices.DeleteFunc(issued, func(inv Invoice) bool { return !d.done.has(inv.Tenant) }), err
}
