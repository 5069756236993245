// Package report lays a reconciliation out for people: as one self-contained
// HTML page, as a workbook, and as the tables that a terminal or a CSV file shows.
//
// It adds no figure of its own and reads no clock, so one reconciliation always
// gives the same bytes. Users' text stays text in both of its formats.
package report

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

// Document is a reconciliation, laid out.
type Document struct {
	*reconcile.Report
	// Title and Scope say what was reconciled. Headline and Summary say whether to sign.
	Title, Scope, Headline, Summary string
	Checks                          []Check
	// Tables has one table for each of [Sections], in that order.
	Tables []*Table
}

// Sections names the tables.
var Sections = []string{
	"exceptions", "checks", "money", "control", "completeness", "streams", "cut_off", "credits", "tenants", "limits", "sheds", "days",
}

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

// New lays r out.
func New(r *reconcile.Report) *Document {
	d := &Document{Report: r, Title: "Reconciliation"}
	d.describe()
	d.Checks = []Check{d.checkProof(), d.checkControl(), d.checkMoney(), d.checkCutOff(), d.checkDrift(), d.checkOvershoot()}
	b := r.Billing
	if b == nil {
		b = &reconcile.Billing{}
	}
	d.Tables = []*Table{
		exceptions(r), checks(d.Checks), money(r), control(r), completeness(r), streams(r),
		cutOff(b), credits(b), tenants(b), limits(r), sheds(r), days(r),
	}
	return d
}

// Table returns the table of one of [Sections].
func (d *Document) Table(section string) *Table { return d.Tables[slices.Index(Sections, section)] }

func moment(timeUS int64) string {
	return time.UnixMicro(timeUS).UTC().Format("2006-01-02 15:04") + " UTC"
}

func (d *Document) describe() {
	scope := []string{"All tenants"}
	if d.Tenant != "" {
		scope[0] = "Tenant " + d.Tenant + " only"
	}
	passed := "The records are complete, and each is accounted for. No invoice was checked; for that, reconcile a period."
	if b := d.Billing; b != nil {
		d.Title += " of " + time.UnixMicro(d.FromUS).UTC().Format("January 2006")
		passed = "The records are complete, each is accounted for, and the invoices are what the records are worth."
		if b.Invoices == 1 {
			scope = append(scope, "invoice "+b.FirstInvoice)
		} else if b.Invoices > 1 {
			scope = append(scope, fmt.Sprintf("%s, %s to %s", human.Count(b.Invoices, "invoice"), b.FirstInvoice, b.LastInvoice))
		}
		if b.Closed {
			scope = append(scope, "closed "+moment(b.ClosedAt.UnixMicro()))
		}
	} else {
		if d.FromUS > 0 {
			scope = append(scope, "from "+moment(d.FromUS))
		}
		if d.ToUS < schemas.MaxTimeUS {
			scope = append(scope, "before "+moment(d.ToUS))
		}
	}
	d.Scope = strings.Join(scope, " · ")

	ready := "Ready to sign"
	if d.Billing == nil {
		ready = "The records tie out"
	}
	switch d.Verdict {
	case reconcile.Clean:
		d.Headline, d.Summary = ready, passed
	case reconcile.Review:
		d.Headline, d.Summary = ready+", with "+human.Count(len(d.Exceptions), "exception")+" to read", strings.Replace(passed, "The records", "Otherwise the records", 1)
	case reconcile.Open:
		d.Headline, d.Summary = "Not ready to sign: the period is not closed", "The records so far are complete, and each is accounted for. Open tenants' amounts are provisional."
	default:
		d.Headline, d.Summary = "Do not sign: the books do not tie out", "The exceptions say what is wrong. Mend them, and reconcile again."
		if !d.Complete {
			d.Headline, d.Summary = "Do not sign: the records are incomplete", "Every figure is only of what has arrived."
		}
	}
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
		c.Outcome, c.Answer = d.outcome(reconcile.Lapsed), human.Count(b.Invoices, "invoice")+" recomputed; nothing unexplained"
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
