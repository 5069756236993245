package billing

// What a search of tenants and documents reads.

import (
	"context"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

// KnownTenant is a tenant that the configuration lists, or that has an invoice.
type KnownTenant struct {
	ID, Name, ExternalID string
	// Former has its earlier names and external ids, which its invoices may bear.
	Former []string
	// Listed says that the configuration has it now, and Deleted that it once did.
	Listed, Deleted bool
}

// KnownTenants returns them in no order.
func (l *Ledger) KnownTenants(ctx context.Context) ([]KnownTenant, error) {
	config, err := l.Balances.configNow(ctx)
	if err != nil {
		return nil, err
	}
	ids, err := sqlrows.Collect(ctx, l.db, sqlrows.One[string], `SELECT DISTINCT tenant FROM billing_invoices`)
	if err != nil {
		return nil, err
	}
	ids = slices.DeleteFunc(ids, func(id string) bool { return config.tenants[id].exists() })
	for id, versions := range config.tenants {
		if versions.exists() {
			ids = append(ids, id)
		}
	}
	known := make([]KnownTenant, len(ids))
	for i, id := range ids {
		k, versions := KnownTenant{ID: id}, config.tenants[id]
		if t := versions.latest(); t != nil {
			k.Name, k.ExternalID, k.Listed, k.Deleted = t.Name, t.ExternalID, versions.exists(), !versions.exists()
		}
		for _, v := range versions {
			if v.value == nil {
				continue
			}
			for _, label := range []string{v.value.Name, v.value.ExternalID} {
				if label != "" && label != k.Name && label != k.ExternalID && !slices.Contains(k.Former, label) {
					k.Former = append(k.Former, label)
				}
			}
		}
		known[i] = k
	}
	return known, nil
}

// exists reports whether there is a version, and the last is no deletion.
func (t timeline[T]) exists() bool { return len(t) > 0 && t[len(t)-1].value != nil }

// LastInvoiceSeq is the place of the last invoice in the series. It rises with each that is issued.
func (l *Ledger) LastInvoiceSeq(ctx context.Context) (seq int64, err error) {
	if err := l.db.QueryRowContext(ctx, `SELECT invoices FROM billing_head`).Scan(&seq); err != nil {
		return 0, fmt.Errorf("control store: %w", err)
	}
	return seq, nil
}

// DocumentsAt returns the invoice and the credit note with a place in their series, whatever their prefixes, as far as they exist.
func (l *Ledger) DocumentsAt(ctx context.Context, seq int64) ([]Invoice, []CreditNote, error) {
	invoices, err := intact(l.selectInvoices(ctx, true, `SELECT `+invoiceColumns+` FROM billing_invoices WHERE seq = $1`, seq))
	if err != nil {
		return nil, nil, err
	}
	notes, err := creditNotes(ctx, l.db, `seq = $1`, seq)
	return invoices, notes, err
}

// LatestDocuments returns up to limit of some tenants' invoices, newest first, and the credit notes against those. The invoices are as [Query.Brief] says.
func (l *Ledger) LatestDocuments(ctx context.Context, tenants []string, limit int) ([]Invoice, []CreditNote, error) {
	if len(tenants) == 0 {
		return nil, nil, nil
	}
	var w sqlrows.Where
	sqlrows.In(&w, "tenant", tenants)
	latest := fmt.Sprintf(` FROM billing_invoices WHERE %s ORDER BY seq DESC LIMIT %d`, w.SQL(), limit)
	invoices, err := intact(l.selectInvoices(ctx, true, `SELECT `+invoiceColumns+latest, w.Args...))
	if err != nil {
		return nil, nil, err
	}
	notes, err := creditNotes(ctx, l.db, `invoice IN (SELECT seq`+latest+`)`, w.Args...)
	return invoices, notes, err
}

// Seq returns an issued invoice's place in the series, by which numbers sort whatever their prefixes.
func (inv *Invoice) Seq() int64 { return inv.seq() }
