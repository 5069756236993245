package billing

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
)

// shown returns the figure that the ledger's ordinary readers give now.
func (r *rig) shown(tenant string, f Figure) string {
	r.t.Helper()
	s, err := r.Statement(r.ctx, f.Period, tenant)
	check(r.t, err)
	switch {
	case f.Kind == FigureBalance:
		b, err := r.Balances.Show(r.ctx, tenant, f.Currency)
		check(r.t, err)
		return b.Available
	case f.Kind == FigureEstimate:
		invoices, err := r.Estimate(r.ctx, f.Period, tenant)
		check(r.t, err)
		_, minor := inCurrency(slices.DeleteFunc(invoices[0].Lines, func(l Line) bool { return l.Corrects != "" }), f.Currency)
		return price.Format(minor, f.Currency)
	case len(s.Totals) == 0:
		return "0.00"
	case f.Kind == FigureInvoice:
		return s.Totals[0].Net
	}
	return s.Totals[0].Pending
}

// wantEffect holds a dry run's figures to the ledger before and after the real change.
func (r *rig) wantEffect(e *Effect, change func(), want ...string) {
	r.t.Helper()
	var got []string
	for _, f := range e.Figures {
		got = append(got, strings.Join(strings.Fields(fmt.Sprintf("%s %s %s>%s", f.Kind, f.Period, f.Before, f.After)), " "))
		if is := r.shown(e.Tenant, f); is != f.Before {
			r.t.Errorf("after the dry run of %+v the ledger has %s", f, is)
		}
	}
	if !slices.Equal(got, want) || e.Unknown != "" || e.Moving {
		r.t.Errorf("the effect is %q (%s), want %q", got, e.Unknown, want)
	}
	change()
	for _, f := range e.Figures {
		if is := r.shown(e.Tenant, f); is != f.After {
			r.t.Errorf("%+v was foretold, and the ledger has %s", f, is)
		}
	}
}

func TestADryRunForetellsEachChangeAndStoresNothing(t *testing.T) {
	onBothStores(t, foretellEachChange)
}

func foretellEachChange(t *testing.T, r *rig) {
	r.set("2016-03-01")
	r.apply(`
plans:
  small: {price: {currency: USD, base: "10", charges: [{name: Calls, code: C, unit: "1"}]}}
tenants: {acme: {plan: small}, other: {plan: small}}`)
	r.grant("acme", "g", "5.00", "")
	r.record(call("acme", "2016-03-10", 20), call("acme", "2016-03-20", 4), call("acme", "2016-04-01T08:00:00Z", 30), call("other", "2016-03-10", 1))
	r.set("2016-04-02")
	invoice := r.close("2016-03").Invoices[0].Number

	credit := CreditRequest{Invoice: invoice, Amount: "$ 4", Actor: "finance"}
	_, e, err := r.TryCredit(r.ctx, credit)
	check(t, err)
	r.wantEffect(e, func() {
		credit.ID, credit.Reason = "c", "outage"
		_, err := r.Credit(r.ctx, credit)
		check(t, err)
	}, "invoice 2016-03 29.00>25.00")
	if note, e, err := r.TryCredit(r.ctx, credit); err != nil || !e.Repeated || note.Number != "CN-000001" {
		t.Errorf("a credit that has been given is tried as %+v, %+v, %v", note, e, err)
	}

	exclusion := ExclusionRequest{Actor: "finance", DryRun: true, Filter: books.Filter{Tenant: "acme", Range: between(at("2016-03-15"), at("2016-03-25"))}}
	tried, err := r.Exclusions.Add(r.ctx, exclusion)
	check(t, err)
	r.wantEffect(tried.Effect, func() {
		exclusion.ID, exclusion.Reason, exclusion.DryRun = "x", "a leak", false
		_, err := r.Exclusions.Add(r.ctx, exclusion)
		check(t, err)
	}, "estimate 2016-04 40.00>40.00", "correction 2016-03 0.00>-4.00", "balance 0.00>0.00")
	s, err := r.Statement(r.ctx, "2016-03", "")
	if want := (NetTotal{"USD", 2, "40.00", "4.00", "36.00", "-4.00"}); err != nil || !slices.Equal(s.Totals, []NetTotal{want}) || len(s.Pending) != 1 || s.Credited[0].Net != "25.00" {
		t.Errorf("the period's statement is %+v (%v), want %+v", s, err, want)
	}

	for _, step := range []struct {
		reissue bool
		want    []string
	}{
		{true, []string{"invoice 2016-03 25.00>25.00", "correction 2016-03 -4.00>0.00"}},
		{false, []string{"invoice 2016-03 25.00>0.00", "estimate 2016-04 40.00>35.00"}},
		{true, []string{"invoice 2016-03 0.00>25.00", "estimate 2016-04 35.00>40.00"}},
	} {
		tried, err := r.Void(r.ctx, VoidRequest{Invoice: invoice, Reissue: step.reissue, DryRun: true})
		check(t, err)
		r.wantEffect(tried.Effect, func() {
			if done := r.void(invoice, fmt.Sprint(invoice, step.reissue), step.reissue); step.reissue {
				invoice = done.Invoices[0].Number
			}
		}, step.want...)
	}

	_, e, err = r.Balances.Try(r.ctx, GrantRequest{Tenant: "other", Amount: "1,000", Currency: "usd"})
	check(t, err)
	r.wantEffect(e, func() { r.grant("other", "g2", "1000", "") }, "estimate 2016-04 10.00>10.00", "balance 0.00>1000.00")

	terms := rules.Object{Kind: rules.KindTenant, ID: "acme", Body: []byte(`{"plan":"small","contract":{"from":"2016-03-01","base":"7","charges":{"code":"C","unit":"0.5"}}}`)}
	e, err = r.EffectOfTerms(r.ctx, terms)
	check(t, err)
	r.wantEffect(e, func() {
		_, err := r.rules.Put(r.ctx, terms, store.Options{Actor: "finance", Now: r.opts.Now()})
		check(t, err)
	}, "estimate 2016-04 40.00>22.00", "estimate 2016-05 10.00>7.00", "balance 0.00>0.00")
	if !slices.Equal(e.Closed, []Period{"2016-03"}) || len(e.Figures[0].Lines) != 2 {
		t.Errorf("the contract's effect is %+v", e)
	}

	tried, err = r.Exclusions.Withdraw(r.ctx, WithdrawalRequest{ID: "x", DryRun: true})
	check(t, err)
	r.wantEffect(tried.Effect, func() {
		_, err := r.Exclusions.Withdraw(r.ctx, WithdrawalRequest{ID: "x", Reason: "no leak", Actor: "finance"})
		check(t, err)
	}, "estimate 2016-04 22.00>22.00", "correction 2016-03 0.00>4.00", "balance 0.00>0.00")

	r.record(call("other", "2016-04-01T09:00:00Z", 7))
	revoke := RevokeRequest{ID: "g2", Tenant: "other", Actor: "finance", DryRun: true}
	taken, err := r.Balances.Revoke(r.ctx, revoke)
	check(t, err)
	r.wantEffect(taken.Effect, func() {
		revoke.DryRun = false
		if done, err := r.Balances.Revoke(r.ctx, revoke); err != nil || done.Grant != taken.Grant {
			t.Errorf("%+v was foretold, and %+v taken back (%v)", taken.Grant, done.Grant, err)
		}
	}, "estimate 2016-04 10.00>10.00", "balance 993.00>0.00")
	revoke.DryRun = true
	if again, err := r.Balances.Revoke(r.ctx, revoke); err != nil || !again.Effect.Repeated {
		t.Errorf("a grant that has been taken back is tried as %+v, %v", again, err)
	}
}
