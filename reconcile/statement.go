package reconcile

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
)

// statement sums the tenants' money and control totals, and keeps the rows that a report lists. It does no I/O.
type statement struct {
	Billing
	state   *billing.PeriodState
	moments *moments
	// unread has the tenants of the ledger that have not been added yet.
	unread   map[string]bool
	credits  map[string][]*billing.CreditNote // by tenant
	excesses map[string][]*OvershootRow
	// details is of all that has arrived, and billedDetails of what the invoices and corrections cover.
	details, billedDetails map[string]*billing.Details

	money          map[string]*sums
	accounts, late topRows[AccountRow]
	faults         map[Kind]*nameSample
	// raw and rolled count all records now, by the two sources, and mismatched the tenants for whom those differ.
	raw, rolled uint64
	mismatched  nameSample
}

func newStatement(a *audit, m *moments, overshoots []OvershootRow) *statement {
	byName := func(a, b *AccountRow) int {
		return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Currency, b.Currency))
	}
	credits := a.state.Credits
	s := &statement{
		Billing: Billing{
			Period: a.period, Ended: a.state.Ended, Closed: true,
			Invoices: a.state.Invoices, FirstInvoice: a.state.FirstInvoice, LastInvoice: a.state.LastInvoice,
			CreditNotes: credits[:min(len(credits), a.rows)], TotalCreditNotes: uint64(len(credits)),
		},
		state: a.state, moments: m, unread: map[string]bool{}, credits: map[string][]*billing.CreditNote{}, excesses: map[string][]*OvershootRow{},
		money: map[string]*sums{}, faults: map[Kind]*nameSample{Misstated: {}, Altered: {}, Rollups: {}, Lapsed: {}, Unpriced: {}, Unread: {}},
		accounts: topRows[AccountRow]{keep: a.rows, compare: func(a, b *AccountRow) int {
			return cmp.Or(cmp.Compare(len(b.Faults), len(a.Faults)), cmp.Compare(a.Currency, b.Currency),
				cmp.Compare(b.sums.recomputed+b.sums.open, a.sums.recomputed+a.sums.open), byName(a, b))
		}},
		late: topRows[AccountRow]{keep: a.rows, compare: func(a, b *AccountRow) int {
			return cmp.Or(cmp.Compare(b.LateRecords, a.LateRecords), byName(a, b))
		}},
	}
	for _, account := range slices.Concat(a.state.Accounts, a.state.Unlisted) {
		s.Closed = s.Closed && account.Pin != 0
		if account.ClosedAt.After(s.ClosedAt) {
			s.ClosedAt = account.ClosedAt
		}
	}
	s.listTenants()
	for i := range overshoots {
		if row := &overshoots[i]; row.Excess > 0 && row.Tenant != "" {
			s.excesses[row.Tenant] = append(s.excesses[row.Tenant], row)
		}
	}
	return s
}

// listTenants notes every tenant that has an account, an invoice or a credit note.
func (s *statement) listTenants() {
	for _, account := range s.state.Accounts {
		s.unread[account.Tenant] = true
	}
	for tenant := range s.state.Invoiced() {
		s.unread[tenant] = true
	}
	for i := range s.state.Credits {
		note := &s.state.Credits[i]
		s.unread[note.Tenant], s.credits[note.Tenant] = true, append(s.credits[note.Tenant], note)
	}
}

func (s *statement) addTenant(tenant string, readings []books.Reading, documents billing.Documents) (err error) {
	listed := s.unread[tenant]
	delete(s.unread, tenant)
	account := billing.Account{Tenant: tenant, Period: s.Period}
	if known := s.state.Account(tenant); known != nil { // it is nil if an invoice was edited to name another tenant
		account = *known
	}
	account.Billed = documents.Billed
	t := &tenantAudit{account: &account, invoices: documents.Invoices, credits: s.credits[tenant], drawing: documents.Drawing, readings: readings}
	t.details, t.billedDetails, t.waiting = s.details[tenant], s.billedDetails[tenant], s.state.Carried[tenant]
	t.now = t.own(s.moments.Now(), isRaw, s.moments.excludedAt(s.moments.Now()))
	s.addRecords(t)
	if !listed && !slices.ContainsFunc(t.now, func(r books.Reading) bool { return r.Known }) {
		return nil // it did not call in this period, or is no tenant
	}

	if lapses(t.account) {
		s.faults[Lapsed].add(tenant)
	}
	if t.account.Pin == 0 {
		s.OpenTenants++
		s.Control.Open += t.now.totals().Billable
	} else {
		s.addClosed(t)
	}
	for _, row := range s.excesses[tenant] {
		if row.Worth, err = worth(t.account, t.now.usage(t.details), row); err != nil {
			return err
		}
	}
	rows, err := t.rows()
	for _, row := range rows {
		s.addRow(row)
	}
	if s.Add(t.uncharged); t.uncharged.Suspect {
		s.faults[Unpriced].add(tenant)
	}
	if len(t.uncharged.Unread) > 0 {
		s.faults[Unread].add(tenant)
	}
	return err
}

// addRecords holds all of a tenant's raw records against its rollups, and counts those that this period cannot bill.
func (s *statement) addRecords(t *tenantAudit) {
	now, never := s.moments.Now(), s.moments.excludedAt()
	raw, rolled := viewOf(t.readings, now, isRaw, never), viewOf(t.readings, now, isRolled, never)
	all, own := raw.totals(), t.now.totals()
	s.raw += all.Records
	s.rolled += rolled.totals().Records
	if !raw.equal(rolled) {
		s.mismatched.add(t.account.Tenant)
	}
	s.Control.OtherPeriods += all.Records - own.Records
	s.Control.Denied += own.Denied
	s.Control.Shed += own.Shed
	s.Control.NotBillable += own.NotBillable
	s.Control.Awaited += own.Awaited
	s.Control.Copies += own.Copies
	if len(s.moments.Rulings.Exclusions) > 0 {
		s.Control.Excluded += t.own(now, isRaw, never).totals().Billable - own.Billable
	}
}

// addClosed sorts a closed tenant's records by whether they came before the close, a correction or neither.
func (s *statement) addClosed(t *tenantAudit) {
	closedAt, billedAt := s.moments.byPin[t.account.Pin], s.moments.byPin[t.account.BilledPin]
	excluded := s.moments.excludedAt(billedAt)
	t.billed, t.pinned = t.own(billedAt, isRaw, excluded), t.own(billedAt, isRolled, excluded)
	now, billed, atClose := t.now.totals(), t.billed.totals(), t.own(closedAt, isRaw, excluded).totals()
	// What has been excluded since it was invoiced is counted as excluded, and what has been put back since as late.
	stillPinned := t.pinned
	if len(s.moments.Rulings.Exclusions) > 0 {
		excluded = s.moments.excludedAt(billedAt, s.moments.Now())
		billed, stillPinned = t.own(billedAt, isRaw, excluded).totals(), t.own(billedAt, isRolled, excluded)
	}
	// On a frozen day, records that were lost and waived after the close leave fewer than there were.
	beyond := func(a, b uint64) uint64 { return a - min(a, b) }
	t.late = beyond(now.Records, atClose.Records)

	s.ClosedTenants++
	s.CutOff.Records += t.late
	s.CutOff.Corrected += beyond(billed.Records, atClose.Records)
	s.Control.Late += beyond(now.Billable, billed.Billable)
	s.Control.split(t.account, stillPinned)
}

// lapses reports whether a plan had a price and then none, as it does when its price is removed or postponed.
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
	c.Unexplained = int64(c.Records - c.OtherPeriods - c.Denied - c.Shed - c.NotBillable - c.Awaited - c.Copies - c.Excluded - c.Open - c.Late - c.Voided - c.Unpriced - c.Included - c.Billed)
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
		s.faults[Rollups] = &s.mismatched
	}
	r.ledgerExceptions(s.faults, s.state.Lost, pending)
}
