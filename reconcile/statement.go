package reconcile

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/price"
)

// papers is what the ledger has issued to one tenant.
type papers struct {
	invoices []*billing.Invoice
	credits  []*billing.CreditNote
}

// statement sums the tenants, and keeps the rows that a report lists. It does no I/O.
type statement struct {
	Billing
	standing *billing.Standing
	moments  *moments
	// unread has the tenants of the ledger that have not been added yet.
	unread   map[string]papers
	excesses map[string][]*OvershootRow

	money          map[string]*sums
	accounts, late leaders[AccountRow]
	faults         map[Kind]*offenders
	// raw and rolled count all records now, by the two sources, and stray the tenants for whom those differ.
	raw, rolled uint64
	stray       offenders
}

func newStatement(a *audit, m *moments, overshoots []OvershootRow) *statement {
	byName := func(a, b *AccountRow) int {
		return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Currency, b.Currency))
	}
	credits := a.standing.Credits
	s := &statement{
		Billing: Billing{
			Period: a.period, Ended: a.standing.Ended, Closed: true,
			CreditNotes: credits[:min(len(credits), a.rows)], TotalCreditNotes: uint64(len(credits)),
		},
		standing: a.standing, moments: m, unread: map[string]papers{}, excesses: map[string][]*OvershootRow{},
		money: map[string]*sums{}, faults: map[Kind]*offenders{Misstated: {}, Altered: {}, Rollups: {}, Lapsed: {}},
		accounts: leaders[AccountRow]{keep: a.rows, compare: func(a, b *AccountRow) int {
			return cmp.Or(cmp.Compare(len(b.Faults), len(a.Faults)), cmp.Compare(a.Currency, b.Currency),
				cmp.Compare(b.sums.recomputed+b.sums.open, a.sums.recomputed+a.sums.open), byName(a, b))
		}},
		late: leaders[AccountRow]{keep: a.rows, compare: func(a, b *AccountRow) int {
			return cmp.Or(cmp.Compare(b.LateRecords, a.LateRecords), byName(a, b))
		}},
	}
	for _, account := range slices.Concat(a.standing.Accounts, a.standing.Unlisted) {
		s.Closed = s.Closed && account.Pin != 0
		if account.ClosedAt.After(s.ClosedAt) {
			s.ClosedAt = account.ClosedAt
		}
	}
	for _, account := range a.standing.Accounts {
		s.unread[account.Tenant] = papers{}
	}
	for i := range a.standing.Invoices {
		inv := &a.standing.Invoices[i]
		p := s.unread[inv.Tenant]
		s.unread[inv.Tenant] = papers{append(p.invoices, inv), p.credits}
		if inv.Period == a.period {
			s.Invoices, s.FirstInvoice, s.LastInvoice = s.Invoices+1, cmp.Or(s.FirstInvoice, inv.Number), inv.Number
		}
	}
	for i := range credits {
		p := s.unread[credits[i].Tenant]
		s.unread[credits[i].Tenant] = papers{p.invoices, append(p.credits, &credits[i])}
	}
	for i := range overshoots {
		if row := &overshoots[i]; row.Excess > 0 && row.Tenant != "" {
			s.excesses[row.Tenant] = append(s.excesses[row.Tenant], row)
		}
	}
	return s
}

func (s *statement) addTenant(tenant string, readings []reading) (err error) {
	t := tenantAudit{account: s.standing.Account(tenant), papers: s.unread[tenant]}
	_, listed := s.unread[tenant]
	delete(s.unread, tenant)
	if t.account == nil { // an invoice was edited to name another tenant
		t.account = &billing.Account{Tenant: tenant, Period: s.Period}
	}
	now, bounds := s.moments.now(), t.account.Range()
	within := func(r *reading) bool { return bounds.FromUS <= r.FromUS && r.FromUS < bounds.ToUS }
	raw := func(r *reading) bool { return r.raw && within(r) }

	allRaw, allRolled := viewOf(readings, now, func(r *reading) bool { return r.raw }), viewOf(readings, now, func(r *reading) bool { return r.rolled })
	t.now = viewOf(readings, now, raw)
	all, own := allRaw.totals(), t.now.totals()
	s.raw, s.rolled = s.raw+all.Records, s.rolled+allRolled.totals().Records
	if !allRaw.equal(allRolled) {
		s.stray.add(tenant)
	}
	c := &s.Control
	c.OtherPeriods += all.Records - own.Records
	c.Denied, c.Shed, c.NotBillable = c.Denied+own.Denied, c.Shed+own.Shed, c.NotBillable+own.NotBillable
	if !listed && !slices.ContainsFunc(t.now, func(r reading) bool { return r.known }) {
		return nil // it did not call in this period, or is no tenant
	}

	if lapses(t.account) {
		s.faults[Lapsed].add(tenant)
	}
	if t.account.Pin == 0 {
		s.OpenTenants++
		c.Open += own.Billable
	} else {
		s.ClosedTenants++
		billedAt := s.moments.byPin[t.account.BilledPin]
		t.billed, t.pinned = viewOf(readings, billedAt, raw), viewOf(readings, billedAt, func(r *reading) bool { return r.rolled && within(r) })
		billed, atClose := t.billed.totals(), viewOf(readings, s.moments.byPin[t.account.Pin], raw).totals()
		// On a frozen day, records that were lost and waived after the close leave fewer than there were.
		beyond := func(a, b uint64) uint64 { return a - min(a, b) }
		t.late = beyond(own.Records, atClose.Records)
		s.CutOff.Records, s.CutOff.Corrected = s.CutOff.Records+t.late, s.CutOff.Corrected+beyond(billed.Records, atClose.Records)
		c.Late += beyond(own.Billable, billed.Billable)
		c.split(t.account, t.pinned)
	}
	for _, row := range s.excesses[tenant] {
		if row.Worth, err = worth(t.account, t.now.usage(), row); err != nil {
			return err
		}
	}
	rows, err := t.rows()
	for _, row := range rows {
		s.addRow(row)
	}
	return err
}

// lapses reports whether a plan had a price and then none, as it does when its only price is given a later date.
func lapses(a *billing.Account) bool {
	for i := 1; i < len(a.Parts); i++ {
		if before, p := a.Parts[i-1], a.Parts[i]; before.Plan == p.Plan && before.Price != nil && p.Price == nil {
			return true
		}
	}
	return false
}

func (s *statement) addRow(row *AccountRow) {
	if row.Currency != "" {
		if s.money[row.Currency] == nil {
			s.money[row.Currency] = &sums{}
		}
		s.money[row.Currency].add(row.sums)
		row.Money = row.sums.money(row.Currency)
	}
	for _, kind := range row.Faults {
		if kind != Altered {
			s.faults[kind].add(row.Tenant)
		}
	}
	for _, number := range row.altered {
		s.faults[Altered].add(number)
	}
	if row.Currency != "" || len(row.Faults) > 0 {
		s.accounts.offer(row)
	}
	if row.LateRecords > 0 || len(row.CorrectedOn) > 0 {
		s.late.offer(row)
	}
}

func (s *statement) finish(r *Report) {
	c := &s.Control
	c.Unexplained = int64(c.Records - c.OtherPeriods - c.Denied - c.Shed - c.NotBillable - c.Open - c.Late - c.Unpriced - c.Included - c.Billed)
	s.Rows, s.TotalRows = s.accounts.list(), s.accounts.offered
	s.CutOff.Rows, s.CutOff.TotalRows = s.late.list(), s.late.offered
	r.Billing, r.Unexplained = &s.Billing, cmp.Or(r.Unexplained, c.Unexplained)
	var pending []Amount
	for _, currency := range slices.Sorted(maps.Keys(s.money)) {
		r.Money = append(r.Money, s.money[currency].money(currency))
		if minor := s.money[currency].pending; minor != 0 {
			pending = append(pending, Amount{currency, price.Format(minor, currency)})
		}
	}
	// Rollups that count fewer records than have arrived are only behind.
	if s.raw == s.rolled && s.faults[Rollups].count == 0 {
		s.faults[Rollups] = &s.stray
	}
	r.ledgerExceptions(s.faults, s.standing.Lost, pending)
}
