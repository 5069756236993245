package billing

import (
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/internal/price"
)

// Statement is what issued invoices come to after their credit notes, and what later invoices will add for their periods.
// Void invoices, and their credit notes, count for nothing.
type Statement struct {
	Totals   []NetTotal          `json:"totals" doc:"One for each currency."`
	Credited []InvoiceNet        `json:"credited" doc:"The invoices that have credit notes."`
	Pending  []PendingCorrection `json:"pending"`
	// PendingUnknown keeps invoices readable while the warehouse is down.
	PendingUnknown bool `json:"pending_unknown,omitempty" doc:"The usage could not be read, so pending corrections are left out."`
}

// NetTotal is a [Statement] in one currency. Net is Invoiced less Credited. Pending is not in it.
type NetTotal struct {
	Currency string `json:"currency"`
	Invoices int    `json:"invoices"`
	Invoiced string `json:"invoiced"`
	Credited string `json:"credited"`
	Net      string `json:"net"`
	Pending  string `json:"pending"`
}

// InvoiceNet is an invoice less its credit notes.
type InvoiceNet struct {
	Invoice  string `json:"invoice"`
	Tenant   string `json:"tenant"`
	Currency string `json:"currency"`
	Total    string `json:"total"`
	Credited string `json:"credited"`
	Net      string `json:"net"`
}

// PendingCorrection is what a tenant's next invoice will charge for a closed period, after what its balance pays. It may be below 0.
type PendingCorrection struct {
	Tenant      string `json:"tenant"`
	Period      Period `json:"period"`
	Currency    string `json:"currency"`
	Amount      string `json:"amount"`
	AmountMinor int64  `json:"amount_minor"`
	Lines       []Line `json:"lines,omitempty" doc:"Only in one tenant's statement."`
}

// NetOf returns the net of an invoice that the statement covers, or that is void.
func (s Statement) NetOf(inv Invoice) InvoiceNet {
	if i := slices.IndexFunc(s.Credited, func(n InvoiceNet) bool { return n.Invoice == inv.Number }); i >= 0 {
		return s.Credited[i]
	}
	net := netOf(&inv, 0)
	if inv.Void != nil {
		net.Net = net.Credited
	}
	return net
}

func netOf(inv *Invoice, creditedMinor int64) InvoiceNet {
	return InvoiceNet{inv.Number, inv.Tenant, inv.Currency, inv.Total, price.Format(creditedMinor, inv.Currency), price.Format(inv.TotalMinor-creditedMinor, inv.Currency)}
}

// Statement sums the invoices of a period and a tenant. Either may be empty, for all.
func (l *Ledger) Statement(ctx context.Context, p Period, tenant string) (Statement, error) {
	s := Statement{Totals: []NetTotal{}, Credited: []InvoiceNet{}, Pending: []PendingCorrection{}}
	q := Query{Period: p, Tenant: tenant, Live: true, Brief: true}
	notes, err := l.CreditNotes(ctx, q)
	if err != nil {
		return s, err
	}
	creditedMinor := map[string]int64{} // by invoice
	for _, n := range notes {
		creditedMinor[n.Invoice] += n.AmountMinor
	}
	type sum struct {
		invoices                                   int
		invoicedMinor, creditedMinor, pendingMinor int64
	}
	sums := map[string]sum{}
	err = l.EachInvoice(ctx, q, func(inv *Invoice) error {
		was, credited := sums[inv.Currency], creditedMinor[inv.Number]
		sums[inv.Currency] = sum{was.invoices + 1, was.invoicedMinor + inv.TotalMinor, was.creditedMinor + credited, 0}
		if credited != 0 {
			s.Credited = append(s.Credited, netOf(inv, credited))
		}
		return nil
	})
	if err != nil {
		return s, err
	}
	pending, err := l.pendingLines(ctx, p, tenant)
	if s.PendingUnknown = err != nil; err == nil {
		s.Pending = pendingCorrections(pending, tenant != "")
	} else if ctx.Err() != nil {
		return s, err
	} else {
		l.opts.Logger.Warn("pending corrections could not be worked out", "period", p, "tenant", tenant, "error", err)
	}
	for _, c := range s.Pending {
		total := sums[c.Currency]
		total.pendingMinor += c.AmountMinor
		sums[c.Currency] = total
	}
	for _, currency := range slices.Sorted(maps.Keys(sums)) {
		t, f := sums[currency], func(minor int64) string { return price.Format(minor, currency) }
		s.Totals = append(s.Totals, NetTotal{currency, t.invoices, f(t.invoicedMinor), f(t.creditedMinor), f(t.invoicedMinor - t.creditedMinor), f(t.pendingMinor)})
	}
	return s, nil
}

func pendingCorrections(byTenant map[string][]Line, withLines bool) []PendingCorrection {
	pending := []PendingCorrection{}
	for _, tenant := range slices.Sorted(maps.Keys(byTenant)) {
		byPeriod := map[Period][]Line{}
		for _, l := range byTenant[tenant] {
			byPeriod[l.Corrects] = append(byPeriod[l.Corrects], l)
		}
		for _, p := range slices.Sorted(maps.Keys(byPeriod)) {
			for _, currency := range currencies(byPeriod[p]) {
				lines, minor := inCurrency(byPeriod[p], currency)
				if !withLines {
					lines = nil
				}
				pending = append(pending, PendingCorrection{tenant, p, currency, price.Format(minor, currency), minor, lines})
			}
		}
	}
	return pending
}

// pendingLines returns, by tenant, the lines that the next invoices will have for a closed period or, given none, for any.
// They are those of an estimate of a month that has not begun, and so is open for everyone.
func (l *Ledger) pendingLines(ctx context.Context, p Period, tenant string) (map[string][]Line, error) {
	config, err := l.ownConfig(ctx)
	if err != nil {
		return nil, err
	}
	d, err := l.draft(ctx, config, periodAt(l.opts.Now().UnixMicro()+widestZoneUS).plus(1), tenant)
	if err != nil {
		return nil, err
	}
	d.onlyCorrecting = p
	if err := d.findCorrections(ctx, false, 0); err != nil {
		return nil, err
	}
	owed := func(tenant string) bool {
		return len(d.carried[tenant]) > 0 || slices.ContainsFunc(d.revisions, func(r *revision) bool { return r.owing[tenant] != nil })
	}
	if len(d.carried) == 0 && !slices.ContainsFunc(d.revisions, func(r *revision) bool { return len(r.owing)+len(r.unchanged) > 0 }) {
		return nil, nil
	}
	if err := d.prepareBills(ctx, nil); err != nil {
		return nil, err
	}
	d.accounts, d.unlisted = slices.DeleteFunc(d.accounts, func(a *Account) bool { return !owed(a.Tenant) }), nil
	if d.empty() {
		return nil, nil
	}
	pending := map[string][]Line{}
	return pending, d.eachBill(ctx, nil, func(b *bill) error {
		for _, inv := range b.invoices {
			for _, line := range inv.Lines {
				if line.Corrects != "" && (p == "" || line.Corrects == p) {
					pending[inv.Tenant] = append(pending[inv.Tenant], line)
				}
			}
		}
		return nil
	})
}
