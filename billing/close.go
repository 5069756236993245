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
	// Wait is how long streams get to deliver what they have written.
	Wait time.Duration
}

var errClosedMeanwhile = errors.New("another close has committed")

// Close invoices each tenant whose period has ended and whose records are
// proven. It commits all of them or none, and leaves the rest open.
func (l *Ledger) Close(ctx context.Context, req CloseRequest) (Result, error) {
	deadline := time.Now().Add(req.Wait)
	for {
		result, err := l.tryClose(ctx, req, deadline)
		// Either error means that someone else got something done, so this cannot spin.
		if errors.Is(err, errClosedMeanwhile) || errors.Is(err, consumers.ErrOvertaken) {
			continue
		}
		if err == nil {
			result.Invoices, err = l.Invoices(ctx, Query{Period: req.Period, Tenant: req.Tenant})
		}
		for i := 0; i < len(result.Invoices) && err == nil; i++ {
			err = result.Invoices[i].Check()
		}
		if err != nil {
			return Result{}, fmt.Errorf("closing %s: %w", req.Period, err)
		}
		return result, nil
	}
}

// correctionWait bounds how long an earlier period's streams can hold up a close.
const correctionWait = 10 * time.Second

func (l *Ledger) tryClose(ctx context.Context, req CloseRequest, deadline time.Time) (Result, error) {
	result := newResult()
	config, err := l.history(ctx)
	if err != nil {
		return result, err
	}
	d, err := l.draft(ctx, config, req.Period, req.Tenant)
	if err != nil {
		return result, err
	}
	if err := l.checkClosedTenant(ctx, d); err != nil {
		return result, err
	}
	result.noteDone(d)
	result.leave(d, StatusNotEnded, func(r consumers.Range) bool { return r.ToUS > d.now.UnixMicro() })
	proofs, err := l.prove(ctx, d, &result, time.Until(deadline))
	if err == nil && !d.empty() {
		usage := consumers.PinOf(proofs...)
		if err := l.price(ctx, d, usage, min(time.Until(deadline), correctionWait)); err != nil {
			return result, err
		}
		err = l.inTurn(ctx, func(tx *sql.Tx, h *head) error { return l.commit(ctx, tx, h, d, proofs, req.Actor) })
		result.noteClosed(d)
	}
	slices.SortFunc(result.Tenants, func(a, b Outcome) int { return cmp.Compare(a.Tenant, b.Tenant) })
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
	var cuts []int64
	for _, a := range d.accounts {
		cuts = append(cuts, a.From.UnixMicro(), a.To.UnixMicro())
	}
	if d.others != nil {
		cuts = append(cuts, d.period.utc().FromUS, d.period.utc().ToUS)
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	var proofs []consumers.Proof
	for i := 1; i < len(cuts) && !d.empty(); i++ {
		p := whole
		if len(cuts) > 2 {
			if p, err = l.books.Prove(ctx, consumers.Range{FromUS: cuts[i-1], ToUS: cuts[i]}, 0); err != nil {
				return nil, err
			}
		}
		if proofs = append(proofs, p); !holds(p) {
			result.Gaps = whole.Gaps
			result.leave(d, StatusIncomplete, func(r consumers.Range) bool { return overlap(r, p.Range) })
		}
	}
	span := d.span()
	return slices.DeleteFunc(proofs, func(p consumers.Proof) bool { return !overlap(span, p.Range) }), nil
}
