package reconcile

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
)

// Verdict says whether to sign.
type Verdict string

// The verdicts.
const (
	Clean  Verdict = "clean"  // the books tie out, with no exception
	Review Verdict = "review" // they tie out, with exceptions that a signer should read
	Open   Verdict = "open"   // they tie out so far, and the period is not closed
	Failed Verdict = "failed" // they are incomplete, or do not tie out
)

// Kind names a kind of exception.
type Kind string

// The kinds that fail the books.
const (
	Incomplete Kind = "incomplete"
	Remainder  Kind = "unexplained"
	Altered    Kind = "altered"    // an invoice or a credit note is not as it was issued
	Misstated  Kind = "misstated"  // an invoice is not what the raw records are worth
	Rollups    Kind = "rollups"    // a tenant's rollups are not the sum of its raw records
	Numbering  Kind = "numbering"  // an invoice or a credit note is gone
	Unbalanced Kind = "unbalanced" // a prepaid balance does not roll forward
)

// The kinds that do not.
const (
	NotClosed   Kind = "not_closed"
	Empty       Kind = "empty"
	Lapsed      Kind = "lapsed"
	Restored    Kind = "restored"
	Late        Kind = "late"
	Unpriced    Kind = "unpriced"
	Unread      Kind = "unread"
	NoOutcome   Kind = "no_outcome"
	Differing   Kind = "differing_copies"
	Waived      Kind = "waived"
	Unclean     Kind = "unclean"
	DeadLetters Kind = "dead_letters"
	Quarantined Kind = "quarantined"
	Drifted     Kind = "drift"
	Overshot    Kind = "overshoot"
	NotPushed   Kind = "not_pushed"
	Overdrawn   Kind = "overdrawn"
)

// Exception is all findings of one kind, in words, with what to do about them.
type Exception struct {
	Kind   Kind   `json:"kind"`
	Fails  bool   `json:"fails"`
	Detail string `json:"detail"`
	Action string `json:"action"`
}

// nameSample counts names, and keeps the first few. Equal names must come together.
type nameSample struct {
	count uint64
	first []string
	last  string
}

func (o *nameSample) add(name string) {
	if o.count > 0 && name == o.last {
		return
	}
	o.count, o.last = o.count+1, name
	if len(o.first) < 3 {
		o.first = append(o.first, name)
	}
}

func (o *nameSample) of(noun string) string {
	names := strings.Join(o.first, ", ")
	if o.count > uint64(len(o.first)) {
		names += ", …"
	}
	return fmt.Sprintf("%s (%s)", human.Count(o.count, noun), names)
}

func (r *Report) fail(found bool, kind Kind, detail, action string) {
	if found {
		r.Exceptions = append(r.Exceptions, Exception{kind, true, detail, action})
	}
}

func (r *Report) note(found bool, kind Kind, detail, action string) {
	if found {
		r.Exceptions = append(r.Exceptions, Exception{kind, false, detail, action})
	}
}

func (r *Report) ledgerExceptions(faults map[Kind]*nameSample, lost int64, pending []Amount) {
	const restore = "Restore the control store from a backup, and find out who can write to it."
	r.fail(faults[Altered].count > 0, Altered,
		"The ledger's copy of "+faults[Altered].of("document")+" was changed after issue.", restore)
	r.fail(lost > 0, Numbering, "The numbers of invoices and credit notes have gaps: "+human.Count(lost, "document")+" gone from the ledger.", restore)
	r.fail(faults[Misstated].count > 0, Misstated,
		"For "+faults[Misstated].of("tenant")+", what was invoiced is not what the records are worth.",
		"Settle any other exception first. The table of tenants has the amounts.")
	r.fail(faults[Rollups].count > 0, Rollups,
		"For "+faults[Rollups].of("tenant")+", the rollups that invoices are made from are not the sum of the raw records.",
		"Restore the warehouse from a backup, and find out who can write to it.")

	b := r.Billing
	detail, action := "The period is not closed", fmt.Sprintf("Run `tollbook bill close --period %s`, then reconcile again.", b.Period)
	if !b.Ended {
		detail, action = "The period has not ended everywhere, and is not closed", "Close it when it has ended, then reconcile again."
	}
	if b.OpenTenants > 0 {
		detail += " for " + human.Count(b.OpenTenants, "tenant")
	}
	r.note(!b.Closed, NotClosed, detail+".", action)
	empty := b.Closed && b.Control.Records == b.Control.OtherPeriods
	r.note(empty && b.Invoices == 0, Empty, "There is no record and no invoice.", "Check the period, and the tenant if you named one.")
	r.note(empty && b.Invoices > 0 && r.Tenant == "", Empty, "No tenant has a record in the period, so its invoices charge for no usage.",
		"If there was traffic, import its logs. The next close then adds the corrections.")
	r.note(faults[Lapsed].count > 0, Lapsed, "For "+faults[Lapsed].of("tenant")+", the plan lost its price within the period, and the days after that are free.",
		"If that was not meant, give the plan a price with a `from` date. Days that are closed stay free.")
	r.note(faults[Unpriced].count > 0, Unpriced, "No charge prices some usage of "+faults[Unpriced].of("tenant")+". Over all tenants that is "+b.UnpricedText()+".",
		"Before the close, add a charge in a price with a `from` date. For usage that is meant to be free, give it the price 0.")
	r.note(len(b.Unread) > 0, Unread, "For "+faults[Unread].of("tenant")+", a meter could not be read, and is not billed: "+b.UnreadText()+".",
		"`tollbook history --unread` lists the records. Send what they used as events, if it is known.")
	var amounts []string
	for _, a := range pending {
		amounts = append(amounts, a.Amount+" "+a.Currency)
	}
	detail = "Usage has been excluded or put back, the period was overcharged, a tenant has been dated back into it, or a void has left a correction. That is not invoiced yet, and is worth "
	if late := b.CutOff.Records - min(b.CutOff.Corrected, b.CutOff.Records); late > 0 {
		detail = "Late usage is not invoiced yet: " + human.Count(late, "record") + " after the close, worth "
	}
	r.note(len(pending) > 0, Late, detail+strings.Join(amounts, " and ")+".", "The next close adds the corrections. Accrue them if they are material.")
}

// conclude adds the exceptions of the proof and the counters, and gives the verdict.
func (r *Report) conclude() {
	ledger, p := r.Exceptions, &r.Proof
	r.Exceptions = []Exception{}
	if !r.Complete {
		r.fail(true, Incomplete, fmt.Sprintf("The proof has %s. The first: %s.", human.Count(len(p.Gaps), "gap"), p.Gaps[0].Detail),
			"Run `tollbook verify`, which says how to mend each.")
	}
	r.fail(r.Unexplained != 0, Remainder, "The control totals are out by "+human.Count(max(r.Unexplained, -r.Unexplained), "record")+".",
		"Seals, rollups and raw records disagree. Settle any other exception first.")
	for _, fails := range []bool{true, false} {
		r.Exceptions = append(r.Exceptions, slices.DeleteFunc(slices.Clone(ledger), func(e Exception) bool { return e.Fails != fails })...)
	}

	r.note(len(p.Waivers) > 0, Waived, r.waivedText(), "Read the reasons. What was lost is not billed, unless it turns up.")
	r.Lost.Rows = r.Lost.Rows[:min(len(r.Lost.Rows), MaxRows)]
	r.note(len(p.Unclean) > 0, Unclean, human.Count(len(p.Unclean), "stream")+" ended in a crash.",
		"Requests then in flight have no record, and are not billed.")
	r.note(p.DeadLetters > 0, DeadLetters, human.Count(p.DeadLetters, "message")+", of any time, could not be read.", "See `tollbook deadletters list`.")
	r.note(p.Quarantined > 0, Quarantined, human.Count(p.Quarantined, "record")+" came after retention had frozen the day, and will not be billed.",
		"See `tollbook deadletters list`.")
	r.note(r.MissingOutcomes > 0, NoOutcome, "No outcome has come for "+human.Count(r.MissingOutcomes, "request")+" behind another proxy. They are not billed.",
		"Unless they are still being served, check that the proxy's log reaches the gateway.")
	r.note(r.Totals.DifferingCopies > 0, Differing, human.Count(r.Totals.DifferingCopies, "event")+" came under an earlier one's source and id, with other data. Only the first counts.",
		"`tollbook history --copies differs` lists them. Send any that is not a copy again, under an id of its own.")
	if r.Drift != nil {
		r.note(*r.Drift > 0, Drifted, fmt.Sprintf("Counters and records differ by %s, in %s.", human.Count(*r.Drift, "unit"), human.Count(r.DriftTotalRows, "limit")),
			"Invoices come from records, so no amount is affected.")
	}
	o := &r.Overshoot
	r.note(o.OverTarget > 0, Overshot,
		fmt.Sprintf("%s missed the overshoot target. The worst window was %.2f%% over.", human.Count(o.OverTarget, "limit"), 100*o.Max),
		"What was served is billed like any other usage. The table of limits gives the likely causes.")

	switch {
	case slices.ContainsFunc(r.Exceptions, func(e Exception) bool { return e.Fails }):
		r.Verdict = Failed
	case r.Billing != nil && !r.Billing.Closed:
		r.Verdict = Open
	case len(r.Exceptions) > 0:
		r.Verdict = Review
	default:
		r.Verdict = Clean
	}
}

// restoreExceptions reports a restore that is unconfirmed, and the numbers that
// restores have lost. What those documents were for is lost with them, so they
// are reported for every period that had begun by then.
func (r *Report) restoreExceptions(n billing.Numbering, beganUS int64) {
	if !n.Confirmed {
		r.note(true, Restored, "Invoices and credit notes may have been issued that the ledger lacks: "+n.Restores[len(n.Restores)-1].String()+".",
			"Look up the last numbers in the system that takes the invoices, and run `tollbook bill confirm`.")
		return
	}
	var losses []string
	for _, restore := range n.Restores {
		if len(restore.Lost) > 0 && beganUS < restore.ConfirmedAt.UnixMicro() {
			losses = append(losses, "Issued before a restore, and no longer held: "+restore.LostNumbers()+", as "+restore.ConfirmedBy+" confirmed after "+restore.String()+".")
		}
	}
	r.note(len(losses) > 0, Restored, strings.Join(losses, " "),
		"They are in no figure here. If any is for this period, its tenant may be billed or credited twice: cancel one of the two in the system that takes the invoices.")
}
