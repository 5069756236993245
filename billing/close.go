package billing

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
)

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

// CloseRequest asks for a period to be closed.
type CloseRequest struct {
	Period Period
	Tenant string // all if empty
	Actor  string // for the audit trail
	// Wait is how long streams get to deliver what they have written.
	Wait time.Duration
}

// Result is the state that a close left.
type Result struct {
	// Complete says that no tenant is left for want of a proof and, unless only
	// what is due was asked for, that none is left at all.
	Complete bool `json:"complete"`
	// Invoices has those of earlier closes too, so a retry returns the same.
	Invoices []Invoice `json:"invoices"`
	Tenants  []Outcome `json:"tenants"`
	// Gaps is what the proof lacks for the incomplete tenants.
	Gaps []consumers.Gap `json:"gaps"`
	// Deferred is the earlier periods whose late records are not proven yet. A later close corrects them.
	Deferred []Period `json:"deferred"`
	// Skipped is the periods that are not due although a priced tenant has records at their edge. See [Ledger.CloseDue].
	Skipped []Period `json:"skipped,omitempty"`
}

func newResult() Result {
	return Result{Complete: true, Invoices: []Invoice{}, Tenants: []Outcome{}, Gaps: []consumers.Gap{}, Deferred: []Period{}}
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

func (r *Result) note(tenant string, p Period, status Status, ends time.Time) {
	r.Tenants = append(r.Tenants, Outcome{tenant, p, status, ends})
	r.Complete = r.Complete && (status == StatusClosed || status == StatusAlreadyClosed)
}

func (r *Result) noteDone(d *draft) {
	if d.tenant != "" {
		if a := d.done.closed(d.tenant); a != nil {
			r.note(d.tenant, d.period, StatusAlreadyClosed, a.To)
		}
		return
	}
	for tenant, a := range d.done.accounts {
		r.note(tenant, d.period, StatusAlreadyClosed, a.To)
	}
	if o := d.done.others; o != nil {
		r.note(Others, d.period, StatusAlreadyClosed, o.Named.To)
	}
}

func (r *Result) noteClosed(d *draft) {
	for _, a := range d.closing {
		r.note(a.Tenant, d.period, StatusClosed, a.To)
	}
	if d.others != nil {
		r.note(Others, d.period, StatusClosed, d.others.Named.To)
	}
	for _, rev := range d.revisions {
		if rev.usage == nil {
			r.Deferred = append(r.Deferred, rev.period)
		}
	}
}

// leave takes off the roster those whose bounds cannot close, and says why.
func (r *Result) leave(d *draft, why Status, cannot func(consumers.Range) bool) {
	d.accounts = slices.DeleteFunc(d.accounts, func(a *Account) bool {
		if !cannot(a.Range()) {
			return false
		}
		if r.note(a.Tenant, d.period, why, a.To); d.others != nil {
			d.others.Except[a.Tenant] = true
		}
		return true
	})
	if d.others != nil && cannot(d.others.Named.Range()) {
		r.note(Others, d.period, why, d.others.Named.To)
		d.others = nil
	}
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

// commit numbers the draft's invoices, and stores them with all that they were made from.
func (l *Ledger) commit(ctx context.Context, tx *sql.Tx, h *head, d *draft, proofs []consumers.Proof, actor string) error {
	if h.pins != d.lastPin {
		return errClosedMeanwhile
	}
	if err := consumers.Recheck(ctx, tx, proofs...); err != nil {
		return err
	}
	w, at := &writer{tx: tx, prepared: map[string]*sql.Stmt{}}, instant(l.opts.Now().UnixMicro())
	newPin := func(p Period, usage *consumers.Pin) int64 {
		h.pins++
		w.pin(ctx, Pin{formatVersion, h.pins, p, at, actor, d.config.snapshot, usage})
		return h.pins
	}
	pin := newPin(d.period, consumers.PinOf(proofs...))
	corrected := map[Period]int64{}
	for _, r := range d.revisions {
		if len(r.applied) > 0 {
			corrected[r.period] = newPin(r.period, r.usage)
		}
		w.revision(ctx, r, corrected[r.period])
	}
	stamp := func(a *Account) { a.Pin, a.BilledPin, a.ClosedAt = pin, pin, at }
	for _, a := range d.closing {
		stamp(a)
		w.account(ctx, a)
	}
	if d.others != nil {
		stamp(d.others.Anonymous)
		stamp(d.others.Named)
		w.exec(ctx, `INSERT INTO billing_others VALUES ($1, $2)`, string(d.period), encode(d.others))
	}
	for i := range d.invoices {
		inv := &d.invoices[i]
		for j := range inv.Lines {
			inv.Lines[j].Pin = corrected[inv.Lines[j].Corrects]
		}
		h.invoices++
		inv.issue(h.invoices, pin, at)
		if w.invoice(ctx, h.invoices, *inv); w.err == nil && l.opts.Issued != nil {
			w.err = l.opts.Issued(ctx, tx, inv)
		}
	}
	if w.err != nil {
		return fmt.Errorf("storing the invoices: %w", w.err)
	}
	return store.AddAudit(ctx, tx, store.AuditEntry{
		Time: at, Actor: actor, Action: "close", Kind: "period", ID: string(d.period), After: []byte(encode(d.summary(pin))),
	})
}

func (w *writer) revision(ctx context.Context, r *revision, pin int64) {
	for _, a := range r.applied {
		a.BilledPin = pin
		w.account(ctx, a)
	}
	if r.usage == nil || r.unsettled {
		return
	}
	activity := r.usage.Activity()
	for _, p := range r.pins {
		w.exec(ctx, `UPDATE billing_pins SET settled = $2 WHERE id = $1`, p.id, int64(activity.In(p.Range)))
	}
}

// summary is what the audit trail keeps of a close.
type summary struct {
	Tenant   string `json:"tenant,omitempty"`
	Tenants  int    `json:"tenants"`
	Invoices int    `json:"invoices"`
	First    string `json:"first,omitempty"`
	Last     string `json:"last,omitempty"`
	Pin      int64  `json:"pin"`
	// Digest is the SHA-256 of the invoices' digests, one after the other.
	Digest string `json:"digest"`
}

func (d *draft) summary(pin int64) summary {
	s := summary{Tenant: d.tenant, Tenants: len(d.closing), Invoices: len(d.invoices), Pin: pin}
	digests := sha256.New()
	for _, inv := range d.invoices {
		s.First, s.Last = cmp.Or(s.First, inv.Number), inv.Number
		digests.Write([]byte(inv.Digest))
	}
	s.Digest = hex.EncodeToString(digests.Sum(nil))
	return s
}
