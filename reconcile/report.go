package reconcile

import (
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/schemas"
)

// Report is the reconciliation of one range.
type Report struct {
	books.Range
	Tenant string `json:"tenant,omitempty"`

	Verdict Verdict `json:"verdict" enum:"clean,review,open,failed"`
	// Exceptions has one entry for each kind of finding, those that fail the books first.
	Exceptions []Exception `json:"exceptions"`

	// Complete is the proof's verdict. Without it, every figure is only of what has arrived.
	Complete bool        `json:"complete"`
	Proof    proof.Proof `json:"proof"`
	Lost     Lost        `json:"lost"`

	Totals Totals `json:"totals"`
	// Days splits Totals by UTC day, and Tiers by tier, in the order of shedding.
	Days  []DayTotals  `json:"days"`
	Tiers []TierTotals `json:"tiers"`
	// MissingOutcomes is the part of Totals.Awaited whose outcome has not come. Those requests are not billed.
	MissingOutcomes uint64 `json:"missing_outcomes,omitempty"`
	// Unexplained is the records that the proof found, less those that the usage
	// totals account for, over all tenants. If those agree it is [Control.Unexplained]. It must be 0.
	Unexplained int64 `json:"unexplained"`

	// Drift sums the absolute differences between counters and records, so that
	// opposite errors cannot cancel. It is nil when nothing could be compared.
	Drift *uint64 `json:"drift"`
	// DriftRows lists the tenants and limits that drifted, largest first.
	// DriftTotalRows counts them before [Options.Rows] cut the list.
	DriftRows      []DriftRow `json:"drift_rows"`
	DriftTotalRows uint64     `json:"drift_total_rows"`
	Coverage       Coverage   `json:"coverage"`

	Overshoot Overshoot `json:"overshoot"`

	// Money has a row for each currency. Only [RunPeriod] gives it, and Billing.
	Money   []Money  `json:"money"`
	Billing *Billing `json:"billing,omitempty"`
	// Balances is nil unless some tenant has a balance in the period.
	Balances *Balances `json:"balances,omitempty"`
	// Stripe is nil unless the period's documents are expected there.
	Stripe *Stripe `json:"stripe,omitempty"`
}

// TiesOut reports whether the books are complete, every record is accounted for
// and every invoice is borne out. Drift and overshoot have no part in that, and
// neither has a period that is still open.
func (r *Report) TiesOut() bool { return r.Complete && r.Unexplained == 0 && r.Verdict != Failed }

// Shorten cuts each list to what [Options.Rows] would have left of it.
func (r *Report) Shorten(rows int) {
	cut(&r.DriftRows, rows)
	cut(&r.Overshoot.Rows, rows)
	if b := r.Billing; b != nil {
		cut(&b.Rows, rows)
		cut(&b.CutOff.Rows, rows)
		cut(&b.CreditNotes, rows)
	}
	if r.Balances != nil {
		cut(&r.Balances.Rows, rows)
	}
	if r.Stripe != nil {
		cut(&r.Stripe.Rows, rows)
	}
}

func cut[Row any](list *[]Row, rows int) { *list = (*list)[:min(len(*list), rows)] }

// Totals splits the records by what became of them. Records is the sum of the next six.
type Totals struct {
	Records     uint64 `json:"records"`
	Billable    uint64 `json:"billable"`
	NotBillable uint64 `json:"not_billable"` // allowed all the same
	Denied      uint64 `json:"denied"`
	Shed        uint64 `json:"shed"`
	// Awaited requests had their outcomes reported by another proxy. Each outcome is a record too, and that is what is billable.
	Awaited uint64 `json:"awaited,omitempty"`
	// Copies are events that repeat an earlier one's source and id.
	Copies uint64 `json:"copies,omitempty"`
	// Events is a part of Billable, and DifferingCopies of Copies.
	Events          uint64 `json:"events,omitempty"`
	DifferingCopies uint64 `json:"differing_copies,omitempty"`
	// These refusals came in floods and have no records, so they are in none of the above.
	CountedDenied uint64 `json:"counted_denied,omitempty"`
	CountedShed   uint64 `json:"counted_shed,omitempty"`
}

// ShedShare is the part of all requests, recorded or only counted, that was shed.
func (t Totals) ShedShare() float64 {
	return float64(t.Shed+t.CountedShed) / float64(max(t.Records-t.Awaited-t.Copies-t.Events+t.CountedDenied+t.CountedShed, 1))
}

func (t *Totals) add(more Totals) {
	*t = Totals{
		t.Records + more.Records, t.Billable + more.Billable, t.NotBillable + more.NotBillable, t.Denied + more.Denied, t.Shed + more.Shed,
		t.Awaited + more.Awaited, t.Copies + more.Copies, t.Events + more.Events, t.DifferingCopies + more.DifferingCopies,
		t.CountedDenied + more.CountedDenied, t.CountedShed + more.CountedShed,
	}
}

// DayTotals is the records of one UTC day, such as 2026-11-30.
type DayTotals struct {
	Day string `json:"day"`
	Totals
}

// TierTotals is the records of one tier. Unknown callers have an empty tier.
type TierTotals struct {
	Tier string `json:"tier"`
	Totals
}

// Coverage splits the requests decided in the range by whether counter reports speak for them.
type Coverage struct {
	// Reported records lie within a counter report that arrived whole.
	Reported uint64 `json:"reported"`
	// Unknown records await a report, or lost theirs. They add no drift.
	Unknown uint64 `json:"unknown"`
	// Imported records passed no counter.
	Imported uint64 `json:"imported"`
	// Uncertain is no count of records. It sums the differences between counters
	// and records that were left out of Drift because they have an innocent
	// reading, such as a request in flight or a limit that came into force midway.
	Uncertain uint64 `json:"uncertain"`
	// Frozen lists the UTC days whose raw records are gone. They have neither drift nor overshoot.
	Frozen []time.Time `json:"frozen"`
}

// Subject names one limit of one tenant. Tenant is empty for a rule that several tenants share.
type Subject struct {
	Tenant string        `json:"tenant"`
	Scope  schemas.Scope `json:"scope"`
	Policy string        `json:"policy"`
}

// DriftRow sets a limit's counters against the records, in units or in Meter.
type DriftRow struct {
	Subject
	Meter    string `json:"meter,omitempty"`
	Counted  uint64 `json:"counted"`
	Recorded uint64 `json:"recorded"`
	// Drift is Counted minus Recorded. Absolute sums the size of that
	// difference over each key, stream and quarter hour.
	Drift    int64  `json:"drift"`
	Absolute uint64 `json:"absolute"`
	// Cause is that of the largest of those differences.
	Cause Cause `json:"cause,omitempty"`
}

// Overshoot is how far the records exceed the limits then in force, as a
// fraction of what those allowed: 0.02 is 2%.
type Overshoot struct {
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
	// Target is the most that a rate limit's P99 should be. A ceiling should not be passed at all.
	// OverTarget counts the rows that miss theirs.
	Target     float64 `json:"target"`
	OverTarget uint64  `json:"over_target"`
	// Windows counts the windows with traffic, over which P99 and Max are taken.
	Windows uint64 `json:"windows"`
	// Rows has the worst first, and then the most refused. TotalRows counts them
	// before [Options.Rows] cut the list.
	Rows      []OvershootRow `json:"rows"`
	TotalRows uint64         `json:"total_rows"`
}

// OvershootRow is the overshoot of one limit, over all of a tenant's keys.
type OvershootRow struct {
	Subject
	// Limit was in force during the worst window.
	Limit    schemas.Limit `json:"limit"`
	Admitted uint64        `json:"admitted"` // by the records, in units or the limit's meter
	Refused  uint64        `json:"refused"`  // requests, by the counters
	P99      float64       `json:"p99"`
	Max      float64       `json:"max"`
	// Worst is the window that came closest to its allowance, or passed it
	// furthest. It is nil if nothing was admitted.
	Worst *Window `json:"worst"`

	OverTarget bool `json:"over_target,omitempty"`
	// Excess is what was admitted beyond the allowance, summed over the windows
	// of whichever length gives most. Cause is that of the worst window.
	Excess uint64 `json:"excess,omitempty"`
	Cause  Cause  `json:"cause,omitempty"`
	// Worth is how much less the tenant's period would cost without the excess.
	Worth []Amount `json:"worth,omitempty"`
}

// Window is what one key was admitted in a span of time, and what its limit allowed.
type Window struct {
	Key      schemas.Selector `json:"key"`
	StartUS  int64            `json:"start_us"`
	LengthUS int64            `json:"length_us"`
	Admitted uint64           `json:"admitted"`
	Allowed  float64          `json:"allowed"`
	// Region is empty for a ceiling, which all regions share.
	Region string `json:"region,omitempty"`
}
