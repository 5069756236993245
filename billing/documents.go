package billing

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"iter"
	"maps"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Documents is the large part of a tenant's period.
type Documents struct {
	// Billed is that of its [Account].
	Billed []Line
	// Invoices has the period's own, and then the later ones that correct it. One that was edited is marked Altered.
	Invoices []Invoice
	// Drawing is what the period drew from balances, as of Billed, or nil.
	Drawing *Drawing
}

// ErrCorrectedMeanwhile means that a close or a void may have corrected a period since its [PeriodState] was read. Read that again.
var ErrCorrectedMeanwhile = errors.New("a close has corrected the period meanwhile")

// indexInvoices notes whose each invoice is. It goes by the body, since that is what the tenant is shown.
func (s *PeriodState) indexInvoices(ctx context.Context, q Query) error {
	query, args, err := q.page(`seq, body`)
	if err != nil {
		return err
	}
	type heading struct {
		V              int
		Number, Tenant string
		Period         Period
	}
	return sqlrows.Each(ctx, s.ledger.db, query, args, func(rows *sql.Rows) error {
		var seq int64
		var inv heading
		err := rows.Scan(&seq, body[heading]{&inv, &inv.V})
		s.invoiceSeqs[inv.Tenant] = append(s.invoiceSeqs[inv.Tenant], seq)
		if inv.Period == s.period {
			s.Invoices++
			s.FirstInvoice, s.LastInvoice = cmp.Or(s.FirstInvoice, inv.Number), inv.Number
		}
		return err
	})
}

// Invoiced yields, in no order, the tenants that have an invoice of the period or one that corrects it.
func (s *PeriodState) Invoiced() iter.Seq[string] { return maps.Keys(s.invoiceSeqs) }

// Documents reads the documents of up to a few hundred tenants, as they were when s was read.
func (s *PeriodState) Documents(ctx context.Context, tenants []string) (map[string]Documents, error) {
	var billed []string
	var seqs []int64
	for _, tenant := range tenants {
		if a := s.Account(tenant); a != nil && len(a.billedTotals) > 0 {
			billed = append(billed, tenant)
		}
		seqs = append(seqs, s.invoiceSeqs[tenant]...)
	}
	found := map[string]Documents{}
	if len(billed) > 0 {
		accounts, err := s.ledger.wholeAccounts(ctx, s.period, billed)
		if err != nil {
			return nil, err
		}
		for tenant, a := range accounts {
			if a.BilledPin != s.Account(tenant).BilledPin {
				return nil, ErrCorrectedMeanwhile
			}
			found[tenant] = Documents{Billed: a.Billed}
		}
	}
	corrected := false
	err := s.ledger.eachDrawing(ctx, billed, s.period, func(d *Drawing) {
		found[d.Tenant], corrected = Documents{Billed: found[d.Tenant].Billed, Drawing: d}, corrected || d.Pin > s.Account(d.Tenant).BilledPin
	})
	if err != nil {
		return nil, err
	} else if corrected {
		return nil, ErrCorrectedMeanwhile
	}
	if len(seqs) == 0 {
		return found, s.checkNoNewVoid(ctx)
	}
	var w sqlrows.Where
	sqlrows.In(&w, "seq", seqs)
	invoices, err := s.ledger.selectInvoices(ctx, false, `SELECT `+invoiceColumns+` FROM billing_invoices WHERE `+w.SQL()+` ORDER BY seq`, w.Args...)
	for _, inv := range invoices {
		d := found[inv.Tenant]
		found[inv.Tenant] = Documents{d.Billed, append(d.Invoices, inv), d.Drawing}
	}
	return found, cmp.Or(err, s.checkNoNewVoid(ctx))
}

func (s *PeriodState) checkNoNewVoid(ctx context.Context) error {
	n, err := s.ledger.countVoids(ctx)
	if err == nil && n != s.voids {
		return ErrCorrectedMeanwhile
	}
	return err
}
