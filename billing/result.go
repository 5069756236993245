package billing

import (
	"time"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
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
	if o := d.done.others; o != nil {
		r.note(Outcome{Others, d.period, StatusAlreadyClosed, o.Named.To})
	}
}

func (r *Result) noteClosed(d *draft) {
	for _, t := range d.tallies {
		r.note(Outcome{t.Tenant, d.period, StatusClosed, t.To})
	}
	if d.others != nil {
		r.note(Outcome{Others, d.period, StatusClosed, d.others.Named.To})
	}
	for _, rev := range d.revisions {
		if rev.usage == nil {
			r.Deferred = append(r.Deferred, rev.period)
		}
	}
}
