package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

// Outcome is how a check came out.
type Outcome string

// The outcomes.
const (
	Pass     Outcome = "pass"
	Look     Outcome = "review"
	Fail     Outcome = "fail"
	Untested Outcome = "untested"
)

// Check is one question that a signer asks, and its answer.
type Check struct {
	Name    string
	Outcome Outcome
	Answer  string
	// Section is the table with the figures behind it.
	Section string
}

// outcome is the worst that these kinds of exception make it.
func (d *Document) outcome(kinds ...reconcile.Kind) Outcome {
	for _, e := range d.Exceptions {
		if slices.Contains(kinds, e.Kind) && e.Fails {
			return Fail
		} else if slices.Contains(kinds, e.Kind) {
			return Look
		}
	}
	return Pass
}

func (d *Document) checkProof() Check {
	p := &d.Proof
	return Check{
		"Completeness", d.outcome(reconcile.Incomplete, reconcile.Empty, reconcile.Waived, reconcile.Unclean, reconcile.DeadLetters, reconcile.Quarantined),
		fmt.Sprintf("%s of %s; %s, %s", human.Count(p.Records, "record"), human.Count(p.Streams, "stream"), human.Count(len(p.Gaps), "gap"), human.Count(len(p.Waivers), "waiver")),
		"completeness",
	}
}

func (d *Document) checkControl() Check {
	c := Check{"Control totals", d.outcome(reconcile.Remainder, reconcile.Rollups), human.Count(d.Unexplained, "record") + " unexplained", "control"}
	if c.Outcome == Fail && d.Unexplained == 0 {
		c.Answer = "Rollups differ from the raw records"
	}
	return c
}

func (d *Document) checkMoney() Check {
	c := Check{"Money", d.outcome(reconcile.Altered, reconcile.Misstated, reconcile.Numbering), "", "money"}
	var unexplained []string
	for _, m := range d.Money {
		if left := amount(m.Unexplained); !left.Zero() {
			unexplained = append(unexplained, left.Shown+" "+m.Currency)
		}
	}
	switch b := d.Billing; {
	case b == nil:
		c.Outcome, c.Answer = Untested, "Checked only for a period"
	case len(unexplained) > 0:
		c.Answer = strings.Join(unexplained, " and ") + " unexplained"
	case c.Outcome == Fail:
		c.Answer = "The totals agree, but single invoices do not"
	case !b.Closed:
		c.Outcome, c.Answer = Untested, "Not closed; "+human.Count(b.Invoices, "invoice")+" so far"
	default:
		c.Outcome, c.Answer = d.outcome(reconcile.Lapsed, reconcile.Restored), human.Count(b.Invoices, "invoice")+" recomputed; nothing unexplained"
		if n := len(d.Coverage.Frozen); n > 0 {
			c.Answer += "; " + human.Count(n, "day") + " from rollups"
		}
	}
	return c
}

func (d *Document) checkCutOff() Check {
	c := Check{"Cut-off", d.outcome(reconcile.Late), "Nothing arrived after the close", "cut_off"}
	switch b := d.Billing; {
	case b == nil:
		c.Outcome, c.Answer = Untested, "Checked only for a period"
	case b.CutOff.Records > 0:
		c.Answer = fmt.Sprintf("%s arrived after the close; %s corrected", human.Count(b.CutOff.Records, "record"), human.Number(b.CutOff.Corrected))
		if c.Outcome == Pass && b.CutOff.Corrected < b.CutOff.Records {
			c.Answer += ", and nothing more is due"
		}
	case !b.Closed:
		c.Outcome, c.Answer = Untested, "Not closed"
	}
	return c
}

func (d *Document) checkDrift() Check {
	c := Check{"Drift", Untested, "No counter reported on these records", "limits"}
	if d.Drift != nil {
		c.Outcome, c.Answer = d.outcome(reconcile.Drifted), human.Count(*d.Drift, "unit")+" between counters and records"
		if d.Coverage.Unknown > 0 {
			c.Answer += "; unknown for " + human.Count(d.Coverage.Unknown, "request")
		}
	} else if len(d.Coverage.Frozen) > 0 {
		c.Answer = "Retention has dropped the raw records"
	}
	return c
}

func (d *Document) checkOvershoot() Check {
	c := Check{"Overshoot", Untested, "No limit counted these records", "limits"}
	if o := &d.Overshoot; o.Windows > 0 {
		c.Outcome = d.outcome(reconcile.Overshot)
		c.Answer = fmt.Sprintf("%s at p99 (target %g%%); %s at worst", human.Percent(o.P99), 100*o.Target, human.Percent(o.Max))
	} else if len(d.Coverage.Frozen) > 0 {
		c.Answer = "Retention has dropped the raw records"
	}
	return c
}

var outcomeWords = map[Outcome]string{Pass: "Pass", Look: "Review", Fail: "Fail", Untested: "Not tested"}

func outcomeOf(e reconcile.Exception) Outcome {
	if e.Fails {
		return Fail
	}
	return Look
}
