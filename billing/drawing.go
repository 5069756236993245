package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Drawing is what a tenant's period drew from its balances, as a close or a correction found it.
type Drawing struct {
	V      int    `json:"v"`
	Tenant string `json:"tenant"`
	Period Period `json:"period"`
	books.Range
	Pin int64 `json:"pin"`
	// Changes is the pin's count of changes within the range. While the books have the same, no record is late.
	Changes uint64 `json:"changes"`
	// Exclusions is as in its pin.
	Exclusions int64     `json:"exclusions,omitempty"`
	Stretches  []Stretch `json:"stretches"`
	// PaidMinor is, by currency, what the period's prepaid lines have taken off invoices so far.
	PaidMinor map[string]int64 `json:"paid_minor,omitempty"`
}

// tenantsPerRead bounds the names in one statement.
const tenantsPerRead = 500

// eachDrawing visits the latest drawing of each of some tenants' periods, or of one period.
func (l *Ledger) eachDrawing(ctx context.Context, tenants []string, p Period, each func(*Drawing)) error {
	for some := range slices.Chunk(tenants, tenantsPerRead) {
		var w sqlrows.Where
		sqlrows.In(&w, "tenant", some)
		w.AndIf(p != "", "period =", string(p))
		found, err := sqlrows.Collect(ctx, l.db, func(d *Drawing) []any { return []any{body[Drawing]{d, &d.V}} }, `
			SELECT body FROM billing_drawings AS d WHERE `+w.SQL()+`
			AND pin = (SELECT max(pin) FROM billing_drawings WHERE tenant = d.tenant AND period = d.period)`, w.Args...)
		if err != nil {
			return fmt.Errorf("reading what closed periods drew: %w", err)
		}
		for _, d := range found {
			each(&d)
		}
	}
	return nil
}

// summed returns a copy that gives the same balances in far less memory, but no history.
// The stretches that owe nothing are one for each currency.
func (d Drawing) summed() *Drawing {
	var met, owing []Stretch
	for _, s := range d.Stretches {
		if !s.owed().IsZero() {
			owing = append(owing, s)
			continue
		}
		i := slices.IndexFunc(met, func(sum Stretch) bool { return sum.Currency == s.Currency })
		if i < 0 {
			i, met = len(met), append(met, Stretch{FromUS: d.FromUS, ToUS: d.ToUS, Currency: s.Currency})
		}
		met[i].add(&s)
	}
	d.Stretches = slices.Concat(met, owing)
	return &d
}

// add adds another stretch's amounts to s's.
func (s *Stretch) add(other *Stretch) {
	s.Cost, s.Invoiced = s.Cost.Plus(other.Cost), s.Invoiced.Plus(other.Invoiced)
	for _, p := range other.Paid {
		s.Paid = withPayment(s.Paid, p)
	}
	for meter, n := range other.Gate {
		s.Gate = withAdded(s.Gate, meter, n)
	}
}

// sumOf adds up the stretches of one currency.
func sumOf(stretches []Stretch, currency string) (sum Stretch) {
	for i := range stretches {
		if stretches[i].Currency == currency {
			sum.add(&stretches[i])
		}
	}
	return sum
}

// differs reports whether the period, priced again, has other costs or gate meters than were stored.
func (d *Drawing) differs(repriced []Stretch) bool {
	return !slices.EqualFunc(d.Stretches, repriced, func(a, b Stretch) bool {
		return a.FromUS == b.FromUS && a.Cost == b.Cost && maps.Equal(a.Gate, b.Gate)
	})
}

// closedBounds is a tenant's closed period.
type closedBounds struct {
	books.Range
	unlisted *unlisted // nil unless the tenant was not listed then, and so has no account of its own
	drawing  *Drawing  // nil if the tenant had no balance then
}

// closedPeriods reads which periods are closed for each of some tenants, and what they drew: whole, or else summed.
func (l *Ledger) closedPeriods(ctx context.Context, tenants []string, whole bool) (map[string]map[Period]closedBounds, error) {
	closed := make(map[string]map[Period]closedBounds, len(tenants))
	if len(tenants) == 0 {
		return closed, nil
	}
	others, err := l.closedUnlisted(ctx, `period > $1`, "")
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	for _, tenant := range tenants {
		closed[tenant] = map[Period]closedBounds{}
		for i := range others {
			if o := &others[i]; !o.Except[tenant] {
				closed[tenant][o.Named.Period] = closedBounds{Range: o.Named.Range(), unlisted: o}
			}
		}
	}
	for some := range slices.Chunk(tenants, tenantsPerRead) {
		type row struct {
			tenant string
			period Period
			books.Range
		}
		var w sqlrows.Where
		sqlrows.In(&w, "tenant", some)
		// Naming the periods lets the primary key find the rows.
		rows, err := sqlrows.Collect(ctx, l.db, func(r *row) []any { return []any{&r.tenant, &r.period, &r.FromUS, &r.ToUS} },
			`SELECT tenant, period, from_us, to_us FROM billing_accounts WHERE period IN (SELECT period FROM billing_pins) AND `+w.SQL(), w.Args...)
		if err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
		for _, r := range rows {
			closed[r.tenant][r.period] = closedBounds{Range: r.Range}
		}
	}
	// Drawings are read last, so that none is missing for a close that commits meanwhile.
	return closed, l.eachDrawing(ctx, tenants, "", func(d *Drawing) {
		if !whole {
			d = d.summed()
		}
		closed[d.Tenant][d.Period] = closedBounds{Range: d.Range, drawing: d}
	})
}
