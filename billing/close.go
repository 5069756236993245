package billing

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/rules"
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
	// OmitInvoices leaves [Result.Invoices] empty, for a caller that reads them one at a time from [Ledger.EachInvoice].
	OmitInvoices bool

	// only, if set, picks the accounts to close, and leaves the unlisted tenants open.
	only func(*Account) bool
}

var errClosedMeanwhile = errors.New("another close has committed")

// Close invoices each tenant whose period has ended and whose records are
// proven. It commits all of them or none, and leaves the rest open. A
// month from long before the books began is [ErrInvalid], and any close
// after a restore is [ErrRestored] until the last numbers are confirmed.
func (l *Ledger) Close(ctx context.Context, req CloseRequest) (Result, error) {
	if err := l.Series.checkConfirmed(ctx); err != nil {
		return Result{}, fmt.Errorf("closing %s: %w", req.Period, err)
	}
	deadline := time.Now().Add(req.Wait)
	result, err := l.tryClose(ctx, req, deadline)
	// Either error means that someone else got something done, so this cannot spin.
	for errors.Is(err, errClosedMeanwhile) || errors.Is(err, proof.ErrOvertaken) {
		result, err = l.tryClose(ctx, req, deadline)
	}
	if err == nil && !req.OmitInvoices {
		result.Invoices, err = l.Invoices(ctx, Query{Period: req.Period, Tenant: req.Tenant, Live: true})
	}
	if err != nil {
		return Result{}, fmt.Errorf("closing %s: %w", req.Period, err)
	}
	slices.SortFunc(result.Tenants, func(a, b Outcome) int { return cmp.Compare(a.Tenant, b.Tenant) })
	return result, nil
}

// correctionWait bounds how long an earlier period's streams can hold up a close.
const correctionWait = 10 * time.Second

// tryClose is the whole way from rollups to invoices: draft, prove, stage and commit.
func (l *Ledger) tryClose(ctx context.Context, req CloseRequest, deadline time.Time) (Result, error) {
	result := newResult()
	d, err := l.draftNow(ctx, req.Period, req.Tenant)
	if err != nil {
		return result, err
	}
	result.noteDone(d)
	d.keepOnly(req.only)
	result.SecondPeriods = d.seconds
	result.note(d.leaveUnended()...)

	proofs, err := d.prove(ctx, &result, time.Until(deadline))
	if err != nil {
		return result, err
	}
	if d.empty() {
		return result, d.checkApproved(ctx, req.Preview, &result, amountsAt(d.now), nil)
	}
	if err := d.checkBegun(ctx); err != nil {
		return result, err
	}
	pin := proof.PinOf(proofs...)
	if err := d.prepare(ctx, pin, true, min(time.Until(deadline), correctionWait)); err != nil {
		return result, err
	}
	s, closing := newStaged(d, pin), amountsAt(d.now)
	defer s.discard()
	err = d.eachBill(ctx, pin, func(b *bill) error {
		for i := 0; i < len(b.invoices) && req.Preview != ""; i++ {
			closing.add(&b.invoices[i])
		}
		return s.add(b)
	})
	if err != nil {
		return result, err
	}
	if err := d.checkApproved(ctx, req.Preview, &result, closing, s.closed); err != nil {
		return result, err
	}
	err = l.Series.issue(ctx, func(tx *sql.Tx, h *lastIDs) error { return s.commit(ctx, tx, h, proofs, req.Actor) })
	result.noteClosed(d, s.closed)
	return result, err
}

// prove leaves on the roster those whose records are proven, and returns proofs that cover them, in order.
func (d *draft) prove(ctx context.Context, result *Result, wait time.Duration) ([]proof.Proof, error) {
	if d.empty() {
		return nil, nil
	}
	holds := func(p proof.Proof) bool { return p.Complete && p.ThroughUS >= p.ToUS }
	whole, err := d.ledger.prover.Prove(ctx, d.span(), wait)
	if result.DeadLetters = whole.DeadLetters; err != nil || holds(whole) {
		return []proof.Proof{whole}, err
	}
	// A gap near the month's edge is in some zones' periods only, so each stretch between two bounds is proven apart.
	cuts := d.bounds()
	var proofs []proof.Proof
	for i := 1; i < len(cuts) && !d.empty(); i++ {
		p := whole
		if len(cuts) > 2 {
			if p, err = d.ledger.prover.Prove(ctx, books.Range{FromUS: cuts[i-1], ToUS: cuts[i]}, 0); err != nil {
				return nil, err
			}
		}
		proofs = append(proofs, p)
		if !holds(p) {
			result.Gaps = whole.Gaps
			result.note(d.leave(StatusIncomplete, func(r books.Range) bool { return overlap(r, p.Range) })...)
		}
	}
	span := d.span()
	return slices.DeleteFunc(proofs, func(p proof.Proof) bool { return !overlap(span, p.Range) }), nil
}

// Status is what a close did for a tenant.
type Status string

// The statuses.
const (
	StatusClosed        Status = "closed"
	StatusAlreadyClosed Status = "already_closed"
	StatusNotEnded      Status = "not_ended"
	StatusIncomplete    Status = "incomplete"
)

// Others stands, in an [Outcome], for all the unlisted tenants that have no outcome of their own.
const Others = rules.Each

// Outcome is a tenant's status for a period that ends at Ends.
type Outcome struct {
	Tenant string    `json:"tenant"`
	Period Period    `json:"period"`
	Status Status    `json:"status" enum:"closed,already_closed,not_ended,incomplete"`
	Ends   time.Time `json:"ends"`
}

// Result is the state that a close left.
type Result struct {
	// Complete says that no tenant is left for want of a proof and, unless only
	// what is due was asked for, that none is left at all.
	Complete bool `json:"complete"`
	// Invoices has those of earlier closes too, so a retry returns the same. It leaves out void ones.
	Invoices []Invoice `json:"invoices"`
	Tenants  []Outcome `json:"tenants"`
	// Gaps is what the proof lacks for the incomplete tenants.
	Gaps []proof.Gap `json:"gaps"`
	// DeadLetters counts the messages that await a redrive. They may be usage of this period, and are not billed.
	DeadLetters uint64 `json:"dead_letters,omitempty"`
	// Deferred is the earlier periods whose late records are not proven yet. A later close corrects them.
	Deferred []Period `json:"deferred"`
	// Uncorrected names each tenant and earlier period whose late usage costs more than an invoice can hold, and is not billed.
	Uncorrected []string `json:"uncorrected,omitempty"`
	// Skipped is the periods that are not due although a priced tenant has records at their edge. See [Ledger.CloseDue].
	Skipped []Period `json:"skipped,omitempty"`
	// SecondPeriods start in the month that was asked for, and are still open. Each is closed by its own name.
	SecondPeriods []Period `json:"second_periods,omitempty"`
}

// Periods returns the periods that the close dealt with, in order.
func (r *Result) Periods() []Period {
	periods := map[Period]bool{}
	for _, o := range r.Tenants {
		periods[o.Period] = true
	}
	return slices.Sorted(maps.Keys(periods))
}

func newResult() Result {
	return Result{Complete: true, Invoices: []Invoice{}, Tenants: []Outcome{}, Gaps: []proof.Gap{}, Deferred: []Period{}}
}

func (r *Result) note(outcomes ...Outcome) {
	r.Tenants = append(r.Tenants, outcomes...)
	for _, o := range outcomes {
		r.Complete = r.Complete && (o.Status == StatusClosed || o.Status == StatusAlreadyClosed)
	}
}

func (r *Result) noteDone(d *draft) {
	if d.tenant != "" {
		if a := d.done.closed(d.tenant); a != nil {
			r.note(Outcome{d.tenant, d.period, StatusAlreadyClosed, a.To})
		}
		return
	}
	for tenant, a := range d.done.accounts {
		r.note(Outcome{tenant, d.period, StatusAlreadyClosed, a.To})
	}
	if o := d.done.unlisted; o != nil {
		r.note(Outcome{Others, d.period, StatusAlreadyClosed, o.Named.To})
	}
}

func (r *Result) noteClosed(d *draft, closed []Outcome) {
	r.note(closed...)
	if d.unlisted != nil {
		r.note(Outcome{Others, d.period, StatusClosed, d.unlisted.Named.To})
	}
	for _, rev := range d.revisions {
		r.Uncorrected = append(r.Uncorrected, rev.uncorrected...)
		if rev.usage == nil {
			r.Deferred = append(r.Deferred, rev.period)
		}
	}
}
