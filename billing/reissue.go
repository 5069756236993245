package billing

// A reissue is a close of one tenant's period, within the bounds that it had, on the terms and the records of today.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/price"
)

// Prices says how a reissue reads an edit that has no date, and was made after its period began.
// Only the person who made it knows whether it mends a mistake or is a change from then on.
type Prices string

// The choices.
const (
	PricesDated  Prices = "dated"  // it holds from the day on which it was made, as in a close
	PricesLatest Prices = "latest" // it holds for the whole period
)

// reissue is the invoices that replace a void one, ready to be stored.
type reissue struct {
	*staged
	proofs  []proof.Proof
	numbers []string
	// tried is the bill of a dry run, which is not staged.
	tried *bill
}

// ErrUndatedEdit means that a reissue needs a choice of [Prices].
var ErrUndatedEdit = errors.New("a price, a plan or a contract has been edited with no date")

func (v *voiding) discard() {
	if v.reissue != nil {
		v.reissue.discard()
	}
}

func (v *voiding) stageReissue(ctx context.Context, wait time.Duration) error {
	d, tenant := v.draft, v.invoice.Tenant
	// A currency whose invoice stands, or was voided by another request, gets no new one.
	standing, err := d.ledger.Invoices(ctx, Query{Period: d.period, Tenant: tenant, Live: true, Brief: true})
	if err != nil {
		return err
	}
	stands := func(currency string) bool {
		return currency != v.invoice.Currency && slices.ContainsFunc(standing, func(inv Invoice) bool { return inv.Currency == currency })
	}
	stillVoid := slices.DeleteFunc(slices.Clone(v.account.Void), func(currency string) bool { return currency == v.invoice.Currency })
	for _, currency := range currencies(v.account.Billed) {
		if !stands(currency) {
			v.cancel(currency) // only corrections have charged for it
		}
	}

	pin, proofs, err := v.prove(ctx, wait)
	if err != nil {
		return err
	}
	terms, err := v.terms(ctx, pin, stillVoid)
	if err != nil {
		return err
	}
	d.accounts, d.replaces = []*Account{terms}, &v.invoice
	if err := d.prepare(ctx, pin, true, 0); err != nil {
		return err
	}
	leftOut := func(currency string) bool { return stands(currency) || terms.IsVoid(currency) }
	d.carried = map[string][]Line{}
	v.carried = slices.DeleteFunc(v.carried, func(l Line) bool {
		taken := l.Corrects <= d.period && !leftOut(l.Currency)
		if taken {
			d.carried[tenant] = append(d.carried[tenant], l)
		}
		return taken
	})
	v.reissue = &reissue{newStaged(d, pin), proofs, []string{}, nil}
	return d.eachBill(ctx, pin, func(b *bill) error {
		b.invoices = slices.DeleteFunc(b.invoices, func(inv Invoice) bool { return leftOut(inv.Currency) })
		// The account keeps the true-ups of the invoices that stand. A later invoice makes up for those that are left out.
		b.account.TrueUps = append(slices.DeleteFunc(b.account.TrueUps, func(t TrueUp) bool { return leftOut(t.Currency) }), v.account.TrueUps...)
		v.correctStanding(b, stands)
		if v.DryRun {
			v.reissue.tried = b
			return nil
		}
		err := v.reissue.add(b)
		for _, inv := range b.invoices {
			v.reissue.numbers = append(v.reissue.numbers, inv.Number)
		}
		return err
	})
}

func (v *voiding) prove(ctx context.Context, wait time.Duration) (*books.Pin, []proof.Proof, error) {
	d, result := v.draft, newResult()
	d.accounts = []*Account{&v.account}
	proofs, err := d.prove(ctx, &result, wait)
	if err != nil {
		return nil, nil, err
	} else if d.empty() {
		return nil, nil, fmt.Errorf("%w: the records of %s are not proven complete, so nothing was changed; `tollbook reconcile --period %s` says what is missing",
			ErrConflict, d.period, d.period)
	}
	return proof.PinOf(proofs...), proofs, nil
}

// terms returns the account to reissue on. It is [ErrConflict] if the choice of [Prices] matters, and none was made.
func (v *voiding) terms(ctx context.Context, pin *books.Pin, stillVoid []string) (*Account, error) {
	d := v.draft
	days, err := v.account.calendar()
	if err != nil {
		return nil, err
	}
	backdated, err := d.config.backdated()
	if err != nil {
		return nil, err
	}
	dated, latest := d.config.account(d.tenant, days), backdated.account(d.tenant, days)
	dated.Void, latest.Void = stillVoid, stillVoid
	if v.Prices == PricesLatest {
		return latest, nil
	} else if v.Prices == PricesDated || reflect.DeepEqual(dated, latest) {
		return dated, nil
	}
	var costs [2]string
	for i, a := range []*Account{dated, latest} {
		err := d.ledger.measure(ctx, &roster{accounts: []*Account{a}, excluded: d.excluded}, pin, d.tenant, func(t *accountUsage) error {
			lines, err := t.lines()
			sums := amounts{totalsMinor: map[string]int64{}}
			for _, l := range lines {
				sums.totalsMinor[l.Currency] += l.AmountMinor
			}
			costs[i] = sums.totals()
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	if costs[0] == costs[1] {
		return dated, nil
	}
	return nil, fmt.Errorf("%w: %w since %s began, so nothing was changed. "+
		"If the edit mends a mistake, add --prices %s, and the period costs %s. If it holds only from the day on which it was made, add --prices %s, and the period costs %s",
		ErrConflict, ErrUndatedEdit, d.period, PricesLatest, costs[1], PricesDated, costs[0])
}

// backdated returns the history as if every edit had been made when its object was first stored.
func (h *configHistory) backdated() (*configHistory, error) {
	h, err := h.with(nil)
	if err != nil {
		return nil, err
	}
	for name, t := range h.plans {
		h.plans[name] = t.backdated()
	}
	for name, t := range h.tenants {
		h.tenants[name] = t.backdated()
	}
	h.anonymous, h.named = h.anonymous.backdated(), h.named.backdated()
	return h, nil
}

// backdated leaves a final deletion at its time.
func (t timeline[T]) backdated() timeline[T] {
	if len(t) < 2 {
		return t
	}
	t = slices.Clone(t)
	for i := range t {
		if t[i].value != nil || i < len(t)-1 {
			t[i].storedUS = t[0].storedUS
		}
	}
	return t
}

// correctStanding carries, for each currency whose invoice stands, the difference that pricing the period again has made.
func (v *voiding) correctStanding(b *bill, stands func(currency string) bool) {
	lines := v.account.correct(b.account.Billed)
	for i := range lines {
		lines[i].Pin = v.reissue.summary.Pin
	}
	if len(b.drawings) > 0 {
		was, is, a := cmp.Or(v.drawing, &Drawing{}), &b.drawings[0], &b.account
		for _, currency := range currencies(slices.Concat(v.account.Billed, a.Billed)) {
			if paidMinor := is.PaidMinor[currency] - was.PaidMinor[currency]; paidMinor != 0 {
				lines = append(lines, Line{
					Line:     price.Fixed(price.Prepaid, "Paid from the balance for "+string(a.Period), -paidMinor, currency),
					Currency: currency, From: a.From, To: a.To, Corrects: a.Period, Draws: drawsBetween(was, is, currency),
				})
			}
		}
	}
	for _, l := range lines {
		if stands(l.Currency) {
			v.carried = append(v.carried, l.carriedOn(v.invoice.Number))
		}
	}
}
