package billing

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
)

// CloseRequest asks for a period to be closed.
type CloseRequest struct {
	Period Period
	Tenant string // all if empty
	Actor  string // for the audit trail
	// Preview, if set, is the ID of a [Preview] of the same period and tenant. If the
	// amounts are no longer the same, the close is [ErrNotApproved] and issues nothing.
	Preview string
	// Wait is how long streams get to deliver what they have written.
	Wait time.Duration
	// OmitInvoices leaves [Result.Invoices] empty, for a caller that reads them a page at a time from [Ledger.Invoices].
	OmitInvoices bool
}

var errClosedMeanwhile = errors.New("another close has committed")

// Close invoices each tenant whose period has ended and whose records are
// proven. It commits all of them or none, and leaves the rest open. A
// month from long before the books began is [ErrInvalid], and any close
// after a restore is [ErrRestored] until the last numbers are confirmed.
func (l *Ledger) Close(ctx context.Context, req CloseRequest) (Result, error) {
	if err := l.checkConfirmed(ctx); err != nil {
		return Result{}, fmt.Errorf("closing %s: %w", req.Period, err)
	}
	deadline := time.Now().Add(req.Wait)
	result, err := l.tryClose(ctx, req, deadline)
	// Either error means that someone else got something done, so this cannot spin.
	for errors.Is(err, errClosedMeanwhile) || errors.Is(err, consumers.ErrOvertaken) {
		result, err = l.tryClose(ctx, req, deadline)
	}
	if err == nil && !req.OmitInvoices {
		result.Invoices, err = l.Invoices(ctx, Query{Period: req.Period, Tenant: req.Tenant})
	}
	if err != nil {
		return Result{}, fmt.Errorf("closing %s: %w", req.Period, err)
	}
	slices.SortFunc(result.Tenants, func(a, b Outcome) int { return cmp.Compare(a.Tenant, b.Tenant) })
	return result, nil
}

// correctionWait bounds how long an earlier period's streams can hold up a close.
const correctionWait = 10 * time.Second

// tryClose is the whole way from rollups to invoices: draft, prove, tally and commit.
func (l *Ledger) tryClose(ctx context.Context, req CloseRequest, deadline time.Time) (Result, error) {
	result := newResult()
	d, err := l.draftNow(ctx, req.Period, req.Tenant)
	if err != nil {
		return result, err
	}
	result.noteDone(d)
	result.note(d.leaveUnended()...)

	proofs, err := l.prove(ctx, d, &result, time.Until(deadline))
	if err != nil {
		return result, err
	}
	if d.empty() {
		return result, l.checkApproved(ctx, d, req.Preview, &result)
	}
	if err := l.checkBegun(ctx, d); err != nil {
		return result, err
	}
	if err := l.tally(ctx, d, consumers.PinOf(proofs...), min(time.Until(deadline), correctionWait)); err != nil {
		return result, err
	}
	if err := l.checkApproved(ctx, d, req.Preview, &result); err != nil {
		return result, err
	}
	err = l.issuing(ctx, func(tx *sql.Tx, h *head) error { return l.commit(ctx, tx, h, d, proofs, req.Actor) })
	result.noteClosed(d)
	return result, err
}

// prove leaves on the roster those whose records are proven, and returns proofs that cover them, in order.
func (l *Ledger) prove(ctx context.Context, d *draft, result *Result, wait time.Duration) ([]consumers.Proof, error) {
	if d.empty() {
		return nil, nil
	}
	holds := func(p consumers.Proof) bool { return p.Complete && p.ThroughUS >= p.ToUS }
	whole, err := l.books.Prove(ctx, d.span(), wait)
	if err != nil || holds(whole) {
		return []consumers.Proof{whole}, err
	}
	// A gap near the month's edge is in some zones' periods only, so each stretch between two bounds is proven apart.
	cuts := d.bounds()
	var proofs []consumers.Proof
	for i := 1; i < len(cuts) && !d.empty(); i++ {
		p := whole
		if len(cuts) > 2 {
			if p, err = l.books.Prove(ctx, consumers.Range{FromUS: cuts[i-1], ToUS: cuts[i]}, 0); err != nil {
				return nil, err
			}
		}
		proofs = append(proofs, p)
		if !holds(p) {
			result.Gaps = whole.Gaps
			result.note(d.leave(StatusIncomplete, func(r consumers.Range) bool { return overlap(r, p.Range) })...)
		}
	}
	span := d.span()
	return slices.DeleteFunc(proofs, func(p consumers.Proof) bool { return !overlap(span, p.Range) }), nil
}
