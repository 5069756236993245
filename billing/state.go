package billing

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
)

// PeriodState is what the ledger holds of a period, as of one moment. It has no lines, which [PeriodState.Documents] reads for a few tenants at a time.
type PeriodState struct {
	// Range holds Subject and every account.
	books.Range
	// Subject is the month in UTC. For a second period, or for one tenant with a billing day, it is the accounts' own time.
	Subject books.Range
	// Accounts is in the order of tenants. An open one has the terms that a close
	// would give it now, and a Pin of 0.
	Accounts []*Account
	// Unlisted is the terms of the tenants that have no account of their own.
	Unlisted []*Account
	// Ended says that the period is over for every tenant.
	Ended bool
	// Invoices counts the period's own, which run from FirstInvoice to LastInvoice. [PeriodState.Documents] reads them.
	Invoices                  uint64
	FirstInvoice, LastInvoice string
	Credits                   []CreditNote
	// Carried has, by tenant, the lines for the period that voids have left for a later invoice.
	Carried map[string][]Line
	// Lost counts the numbers, of any period, that were given and whose invoice or credit note is gone.
	// It leaves out those that a [Restore] accounts for.
	Lost int64
	// Exclusions is those of every tenant and period.
	Exclusions ExclusionLog

	ledger *Ledger
	period Period
	voids  int64
	// invoiceSeqs has, by tenant, the period's own invoices and then the later ones that correct it.
	invoiceSeqs map[string][]int64
	unlisted    *unlisted
	// newcomers were listed after the close. A late record of theirs is priced on their own plan.
	newcomers []*Account
}

// Account returns a tenant's account, closed or open. It is nil only for a tenant that was not asked for, or has no such second period.
func (s *PeriodState) Account(tenant string) *Account {
	for _, accounts := range [][]*Account{s.Accounts, s.newcomers} {
		if i, found := slices.BinarySearchFunc(accounts, &Account{Tenant: tenant}, byTenant); found {
			return accounts[i]
		}
	}
	if s.unlisted == nil {
		return nil
	}
	return s.unlisted.account(tenant)
}

// Details reads, by tenant, the usage of detailed charges. Given a pin, it reads that pin's usage for the
// accounts that were last billed from it. Given nil, it reads what has arrived for all.
func (s *PeriodState) Details(ctx context.Context, tenant string, pin *Pin, read DetailReader) (map[string]*Details, error) {
	all := roster{accounts: slices.Concat(s.Accounts, s.newcomers)}
	slices.SortStableFunc(all.accounts, byTenant)
	r := roster{accounts: slices.Clone(all.accounts), unlisted: s.unlisted, leftOut: all.hasAccount, excluded: s.Exclusions.inForce()}
	var usage *books.Pin
	if pin != nil {
		r.excluded = s.Exclusions.AsOf(pin.Exclusions)
		usage, r.accounts = pin.Usage, slices.DeleteFunc(r.accounts, func(a *Account) bool { return a.BilledPin != pin.ID })
		if r.unlisted != nil && r.unlisted.Named.BilledPin != pin.ID {
			r.unlisted = nil
		}
	}
	return r.details(ctx, r.query(usage, tenant), read)
}

// PeriodState reads a period for an audit: for one tenant, or for all.
func (l *Ledger) PeriodState(ctx context.Context, p Period, tenant string) (*PeriodState, error) {
	for {
		before, _, err := l.numbers(ctx)
		if err != nil {
			return nil, err
		}
		s, err := l.periodState(ctx, p, tenant)
		if err != nil {
			return nil, err
		}
		// A close that commits between two of the reads would look like a fault.
		after, lost, err := l.numbers(ctx)
		s.Lost = lost
		if err != nil || after == before {
			return s, err
		}
	}
}

func (l *Ledger) numbers(ctx context.Context) (pins, lost int64, err error) {
	err = l.db.QueryRowContext(ctx, `
		SELECT pins, invoices + credits
			- (SELECT count(*) FROM billing_invoices WHERE seq <= billing_head.invoices)
			- (SELECT count(*) FROM billing_credits WHERE seq <= billing_head.credits)
			- (SELECT CAST(coalesce(sum(last_invoices - held_invoices + last_credits - held_credits), 0) AS BIGINT) FROM billing_restores)
		FROM billing_head`).Scan(&pins, &lost)
	if err != nil {
		return 0, 0, fmt.Errorf("control store: %w", err)
	}
	return pins, lost, nil
}

func (l *Ledger) periodState(ctx context.Context, p Period, tenant string) (*PeriodState, error) {
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	d, err := l.draft(ctx, config, p, tenant)
	if err != nil {
		return nil, err
	}
	if err := d.checkExists(); err != nil {
		return nil, err
	}
	m, err := l.closedPeriod(ctx, p, tenant, true)
	if err != nil {
		return nil, err
	}
	if err := l.amendOverpriced(ctx, config, m); err != nil {
		return nil, err
	}
	s := &PeriodState{
		Accounts: slices.AppendSeq(d.accounts, maps.Values(m.accounts)),
		ledger:   l, period: p, invoiceSeqs: map[string][]int64{}, unlisted: m.unlisted, Exclusions: d.exclusions,
	}
	s.newcomers, err = config.newcomers(m, func(name string) bool { return !m.unlisted.Except[name] && (tenant == "" || name == tenant) })
	if err != nil {
		return nil, err
	}
	for _, a := range s.newcomers {
		if a.amended != nil {
			s.Accounts = append(s.Accounts, a) // it owes whether or not it called
		}
	}
	slices.SortFunc(s.Accounts, byTenant)
	slices.SortFunc(s.newcomers, byTenant)
	if s.unlisted == nil {
		s.unlisted = d.unlisted
	}
	if s.unlisted != nil && (tenant == "" || len(s.Accounts) == 0) {
		s.Unlisted = []*Account{s.unlisted.Anonymous, s.unlisted.Named}
	}
	for _, a := range s.Accounts {
		s.Range = union(s.Range, a.Range())
	}
	if s.Subject = s.Range; !p.IsSecond() && (tenant == "" || len(s.Accounts) == 0 || s.Accounts[0].Days == nil) {
		s.Subject, s.Range = p.utc(), union(s.Range, p.utc())
	}
	s.Ended = d.span().ToUS <= d.now.UnixMicro()

	for _, q := range []Query{{Period: p, Tenant: tenant}, {Corrects: p, Tenant: tenant}} {
		if err := s.indexInvoices(ctx, q); err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
	}
	if s.voids, err = l.countVoids(ctx); err != nil {
		return nil, err
	}
	if s.Carried, err = l.carriedLines(ctx, tenant, "corrects =", p); err != nil {
		return nil, err
	}
	s.Credits, err = l.CreditNotes(ctx, Query{Period: p, Tenant: tenant})
	return s, err
}

func byTenant(a, b *Account) int { return cmp.Compare(a.Tenant, b.Tenant) }

// Span returns the range that holds a month in UTC and every tenant's period of that
// name, closed or open. A proof of it is a proof of them all.
func (l *Ledger) Span(ctx context.Context, p Period) (books.Range, error) {
	d, err := l.draftNow(ctx, p, "")
	if err != nil {
		return books.Range{}, err
	}
	return d.wholeSpan(), nil
}
