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
	"exceptions", "checks", "money", "control", "completeness", "streams", "lost", "cut_off", "uncharged", "credits", "tenants", "limits", "sheds", "days",
	"roll_forward", "balances", "not_pushed",
}

// New lays r out.
func New(r *reconcile.Report) *Document {
	d := &Document{Report: r, Title: "Reconciliation"}
	d.describe()
	d.Checks = []Check{d.checkProof(), d.checkControl(), d.checkMoney(), d.checkCutOff(), d.checkDrift(), d.checkOvershoot()}
	if r.Balances != nil {
		d.Checks = append(d.Checks, d.checkBalances())
	}
	if r.Stripe != nil {
		d.Checks = append(d.Checks, d.checkStripe())
	}
	b := r.Billing
	if b == nil {
		b = &reconcile.Billing{}
	}
	d.Tables = []*Table{
		exceptions(r), checks(d.Checks), money(r), control(r), completeness(r), streams(r), lost(r),
		cutOff(b), uncharged(b), credits(b), tenants(b), limits(r), sheds(r), days(r), rollForward(r), balances(r), notPushed(r),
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
		d.Title += " of " + b.Period.Title()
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
