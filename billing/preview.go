package billing

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/price"
)

// Preview is a period's invoices as they would be if it closed now.
type Preview struct {
	// ID stands for the amounts of the tenants whose period has ended, issued or not. See [CloseRequest.Preview].
	ID string `json:"id"`
	// Provisional says that some tenant is still open. Each such invoice says so too.
	Provisional bool      `json:"provisional"`
	Invoices    []Invoice `json:"invoices"`
	// Ended says that the period is over for every tenant.
	Ended bool `json:"ended"`
	// Complete says that the open tenants' records are proven, up to now. Gaps is what the proof lacks.
	Complete bool        `json:"complete"`
	Gaps     []proof.Gap `json:"gaps"`
	// DeadLetters counts the messages that await a redrive. They may be usage of this period, and are not billed.
	DeadLetters uint64 `json:"dead_letters,omitempty"`
	// SecondPeriods start in the same month, for some tenants. Each is previewed by its own name.
	SecondPeriods []Period `json:"second_periods,omitempty"`
}

// Preview prices what has arrived, for one tenant or all, and issues nothing.
// Tenants that are closed have their real invoices. Streams get up to wait to deliver.
func (l *Ledger) Preview(ctx context.Context, p Period, tenant string, wait time.Duration) (Preview, error) {
	invoices := []Invoice{}
	out, err := l.PreviewEach(ctx, p, tenant, wait, appendTo(&invoices))
	out.Invoices = invoices
	return out, err
}

func appendTo(invoices *[]Invoice) func(*Invoice) error {
	return func(inv *Invoice) error {
		*invoices = append(*invoices, *inv)
		return nil
	}
}

// PreviewEach is [Ledger.Preview] for any number of tenants. It hands each invoice to a function, and leaves
// [Preview.Invoices] empty. The invoices are an answer only if it returns nil.
func (l *Ledger) PreviewEach(ctx context.Context, p Period, tenant string, wait time.Duration, each func(*Invoice) error) (Preview, error) {
	out := Preview{Ended: true, Complete: true, Gaps: []proof.Gap{}}
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return out, err
	}
	deadline := time.Now().Add(wait)
	if !d.empty() {
		span := d.span()
		proof, err := l.prover.Prove(ctx, span, wait)
		if err != nil {
			return out, err
		}
		out = Preview{Provisional: true, Ended: span.ToUS <= d.now.UnixMicro(), Complete: proof.Complete, Gaps: proof.Gaps, DeadLetters: proof.DeadLetters}
	}
	out.SecondPeriods = slices.Compact(slices.Sorted(slices.Values(slices.Concat(d.seconds, d.closedSeconds))))
	all := amountsAt(d.now)
	err = d.eachInvoice(ctx, true, min(time.Until(deadline), correctionWait), func(inv *Invoice) error {
		all.add(inv)
		return each(inv)
	})
	out.Invoices, out.ID = []Invoice{}, all.id()
	return out, err
}

// Estimate returns the invoices of [Ledger.Preview] without its proofs, which read every tenant's usage.
func (l *Ledger) Estimate(ctx context.Context, p Period, tenant string) ([]Invoice, error) {
	d, err := l.draftNow(ctx, p, tenant)
	if err != nil {
		return nil, err
	}
	invoices := []Invoice{}
	err = d.eachInvoice(ctx, false, 0, appendTo(&invoices))
	for i := range invoices {
		if invoices[i].Provisional {
			invoices[i].nameLines()
		}
	}
	return invoices, err
}

// eachInvoice visits the closed tenants' real invoices, and then provisional ones for the others.
// provenCorrections leaves out the corrections that a close would defer.
func (d *draft) eachInvoice(ctx context.Context, provenCorrections bool, wait time.Duration, each func(*Invoice) error) error {
	if err := d.eachIssued(ctx, each); err != nil || d.empty() {
		return err
	}
	if err := d.prepare(ctx, nil, provenCorrections, wait); err != nil {
		return err
	}
	return d.eachBill(ctx, nil, func(b *bill) (err error) {
		for i := 0; i < len(b.invoices) && err == nil; i++ {
			err = each(&b.invoices[i])
		}
		return err
	})
}

// eachIssued visits the period's invoices, without the void ones and any that were issued since the draft was made.
func (d *draft) eachIssued(ctx context.Context, each func(*Invoice) error) error {
	return d.ledger.EachInvoice(ctx, Query{Period: d.period, Tenant: d.tenant, Live: true}, func(inv *Invoice) error {
		if !d.done.has(inv.Tenant) {
			return nil
		}
		return each(inv)
	})
}

// ErrNotApproved means that a close would not issue the amounts of the preview that it names.
var ErrNotApproved = errors.New("the amounts are not those of the preview")

// fingerprint is a digest of who owes what on an invoice, line by line. It leaves
// out numbers and times of issue, so an invoice has the same one as its preview.
//
// Stored keys are made from it, so a change here makes an invoice that is issued again after a restore look new.
func (inv *Invoice) fingerprint() string {
	text := fmt.Sprintf("%q %q %q", inv.Tenant, inv.Period, inv.Currency)
	for _, l := range inv.Lines {
		text += fmt.Sprintf("\n%q %q %q %d", l.Kind, l.Name, l.Corrects, l.AmountMinor)
	}
	return shortDigest(text)
}

func shortDigest(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return fmt.Sprintf("%x", sum[:16])
}

// amounts collects the invoices that a preview's id stands for: those that are
// issued, and those that could be because their tenant's period has ended.
type amounts struct {
	now          time.Time
	fingerprints []string
	totalsMinor  map[string]int64 // by currency
}

func amountsAt(now time.Time) *amounts { return &amounts{now: now, totalsMinor: map[string]int64{}} }

func (a *amounts) add(inv *Invoice) {
	if !inv.Provisional || !inv.To.After(a.now) {
		a.fingerprints = append(a.fingerprints, inv.fingerprint())
		a.totalsMinor[inv.Currency] += inv.TotalMinor
	}
}

func (a *amounts) id() string {
	slices.Sort(a.fingerprints)
	return shortDigest(a.fingerprints...)
}

func (a *amounts) totals() string {
	var totals []string
	for _, currency := range slices.Sorted(maps.Keys(a.totalsMinor)) {
		totals = append(totals, price.Format(a.totalsMinor[currency], currency)+" "+currency)
	}
	if totals == nil {
		return "nothing"
	}
	return strings.Join(totals, " and ")
}

// checkApproved holds a close against the preview that it names, if any. all has the amounts of the tenants in
// closing, which are the very ones that the commit stores, so no later change of price can reach the invoices.
func (d *draft) checkApproved(ctx context.Context, previewID string, result *Result, all *amounts, closing []Outcome) error {
	if previewID == "" {
		return nil
	}
	err := d.eachNotClosing(ctx, result, closing, func(inv *Invoice) error {
		all.add(inv)
		return nil
	})
	if err != nil {
		return err
	}
	if all.id() == previewID {
		return nil
	}
	// A close that committed meanwhile may have taken corrections that this draft then missed.
	if pins, _, err := d.ledger.numbers(ctx); err != nil {
		return err
	} else if pins != d.last.pins {
		return errClosedMeanwhile
	}
	return fmt.Errorf("%w %.64q, so nothing was issued; they now come to %s. Preview again, with the same period and tenant", ErrNotApproved, previewID, all.totals())
}

// eachNotClosing visits what a preview has for the tenants that this close does not take:
// those that are closed already, and those that it leaves open for want of a proof.
func (d *draft) eachNotClosing(ctx context.Context, result *Result, closing []Outcome, each func(*Invoice) error) error {
	if !slices.ContainsFunc(result.Tenants, func(o Outcome) bool { return o.Status == StatusIncomplete }) {
		return d.eachIssued(ctx, each)
	}
	whole, err := d.ledger.draft(ctx, d.config, d.period, d.tenant)
	if err != nil {
		return err
	}
	return whole.eachInvoice(ctx, true, 0, func(inv *Invoice) error {
		if _, found := slices.BinarySearchFunc(closing, inv.Tenant, func(o Outcome, tenant string) int { return cmp.Compare(o.Tenant, tenant) }); found {
			return nil
		}
		return each(inv)
	})
}
