package billing

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/price"
)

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

func (a *amounts) add(invoices []Invoice) *amounts {
	for i := range invoices {
		if inv := &invoices[i]; !inv.Provisional || !inv.To.After(a.now) {
			a.fingerprints = append(a.fingerprints, inv.fingerprint())
			a.totalsMinor[inv.Currency] += inv.TotalMinor
		}
	}
	return a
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

// checkApproved holds a draft against the preview that a close names, if any. The
// commit prices this same draft, so no later change of price can reach the invoices.
func (l *Ledger) checkApproved(ctx context.Context, d *draft, previewID string, result *Result) error {
	if previewID == "" {
		return nil
	}
	others, err := l.notClosing(ctx, d, result)
	if err != nil {
		return err
	}
	all := amountsAt(d.now).add(others)
	for _, t := range d.tallies {
		_, invoices, err := d.bill(t)
		if err != nil {
			return err
		}
		all.add(invoices)
	}
	if all.id() == previewID {
		return nil
	}
	// A close that committed meanwhile may have taken corrections that this draft then missed.
	if pins, _, err := l.numbers(ctx); err != nil {
		return err
	} else if pins != d.lastPin {
		return errClosedMeanwhile
	}
	return fmt.Errorf("%w %.64q, so nothing was issued; they now come to %s. Preview again, with the same period and tenant", ErrNotApproved, previewID, all.totals())
}

// notClosing returns what a preview has for the tenants that this close does not take:
// those that are closed already, and those that it leaves open for want of a proof.
func (l *Ledger) notClosing(ctx context.Context, d *draft, result *Result) ([]Invoice, error) {
	if !slices.ContainsFunc(result.Tenants, func(o Outcome) bool { return o.Status == StatusIncomplete }) {
		return l.issuedBefore(ctx, d)
	}
	whole, err := l.draft(ctx, d.config, d.period, d.tenant)
	if err != nil {
		return nil, err
	}
	whole.provenCorrections = true
	invoices, err := l.soFar(ctx, whole, 0)
	closing := map[string]bool{}
	for _, t := range d.tallies {
		closing[t.Tenant] = true
	}
	return slices.DeleteFunc(invoices, func(inv Invoice) bool { return closing[inv.Tenant] }), err
}
