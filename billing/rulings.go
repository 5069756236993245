package billing

import (
	"context"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
)

// A record says whether it is billable as its gateway saw it. Two things overrule that when the
// warehouse is read: exclusions, and a change of the statuses that a plan bills.

// BilledStatuses is the statuses that a plan bills for a run of days.
type BilledStatuses struct {
	From     time.Time              `json:"from"`
	To       time.Time              `json:"to"`
	Statuses rules.BillableStatuses `json:"statuses,omitempty" doc:"With none, all below 500 but 401, 403 and 429."`
}

// rulings returns what overrules the roster's records.
func (r *roster) rulings() books.Rulings {
	span := r.span()
	return books.Rulings{
		Exclusions: slices.DeleteFunc(slices.Clone(r.excluded), func(e books.Exclusion) bool { return !e.Overlaps(span) || r.account(e.Tenant) == nil }),
		Statuses:   r.statusRulings(),
	}
}

func (r *roster) statusRulings() books.StatusRulings {
	s, numbers := books.StatusRulings{Tenants: map[string]uint32{}}, map[string]uint32{}
	byParts := map[*Part]uint32{} // most accounts share their parts
	scheduleOf := func(a *Account) uint32 {
		if !slices.ContainsFunc(a.Parts, func(p Part) bool { return p.Billable != nil }) {
			return 0
		}
		if byParts[&a.Parts[0]] == 0 {
			var spans []BilledStatuses
			for _, p := range a.Parts {
				spans = append(spans, p.Billable...)
			}
			key := encode(spans)
			if numbers[key] == 0 {
				s.Schedules = append(s.Schedules, statusSpans(spans))
				numbers[key] = uint32(len(s.Schedules))
			}
			byParts[&a.Parts[0]] = numbers[key]
		}
		return byParts[&a.Parts[0]]
	}
	if r.unlisted != nil {
		s.Anonymous, s.Named = scheduleOf(r.unlisted.Anonymous), scheduleOf(r.unlisted.Named)
	}
	for _, a := range r.accounts {
		if n := scheduleOf(a); n != 0 || s.Anonymous+s.Named != 0 {
			s.Tenants[a.Tenant] = n
		}
	}
	return s
}

func statusSpans(billed []BilledStatuses) (spans []books.StatusSpan) {
	for _, b := range billed {
		span := books.StatusSpan{Range: between(b.From, b.To)}
		for status := range uint16(http.StatusInternalServerError) {
			if b.Statuses.Has(int(status)) {
				span.Statuses = append(span.Statuses, status)
			}
		}
		spans = append(spans, span)
	}
	return spans
}

// Rulings returns those of the period's accounts, with every exclusion that was ever made of their usage.
func (s *PeriodState) Rulings() books.Rulings {
	r := roster{accounts: slices.Concat(s.newcomers, s.Accounts), unlisted: s.unlisted}
	return books.Rulings{Exclusions: s.Exclusions.ever(s.Range), Statuses: r.statusRulings()}
}

// rulingsBehind returns those that one of an invoice's lines was priced with, as of each of some entries of the log of exclusions.
func (l *Ledger) rulingsBehind(ctx context.Context, inv *Invoice, line *Line) (asOf func(seq int64) books.Rulings, err error) {
	a := Account{Tenant: inv.Tenant, From: line.From, To: line.To, Parts: inv.Parts}
	if line.Corrects != "" {
		stored, err := l.wholeAccounts(ctx, line.Corrects, []string{inv.Tenant})
		if err != nil {
			return nil, err
		}
		a.Parts = stored[inv.Tenant].Parts
	}
	log, err := readExclusions(ctx, l.db, `tenant = $1`, inv.Tenant)
	return func(seq int64) books.Rulings {
		return (&roster{accounts: []*Account{&a}, excluded: log.AsOf(seq)}).rulings()
	}, err
}

var billableList = datedList[rules.Plan, rules.DatedStatuses]{
	of:   func(p *rules.Plan) []rules.DatedStatuses { return p.Billable },
	from: func(s *rules.DatedStatuses) civil.Date { return s.From },
	same: func(a, b *rules.DatedStatuses) bool { return slices.Equal(a.Statuses, b.Statuses) },
}

// withBillable sets Billable in the parts whose plans have ever changed it. Gateways have judged the other plans' records rightly.
func (h *configHistory) withBillable(parts []Part, c *calendar) []Part {
	for i := range parts {
		p, versions := &parts[i], h.plans[parts[i].Plan]
		if p.Price == nil || !changesBillable(versions) {
			continue
		}
		for day := range c.dates {
			if !p.holds(c.startsUS[day]) {
				continue
			}
			var statuses rules.BillableStatuses
			if entry := billableList.on(versions, c, day); entry != nil {
				statuses = rules.BillableStatuses(entry.Statuses)
			}
			if n := len(p.Billable); n == 0 || !slices.Equal(p.Billable[n-1].Statuses, statuses) {
				p.Billable = append(p.Billable, BilledStatuses{From: instant(c.startsUS[day]), Statuses: statuses})
			}
			p.Billable[len(p.Billable)-1].To = instant(c.startsUS[day+1])
		}
	}
	return parts
}

func changesBillable(versions timeline[rules.Plan]) bool {
	latest := versions.latest()
	if latest == nil {
		return false
	}
	return slices.ContainsFunc(latest.Billable, func(s rules.DatedStatuses) bool { return !s.From.IsZero() }) ||
		slices.ContainsFunc(versions, func(v version[rules.Plan]) bool {
			return v.value != nil && !reflect.DeepEqual(v.value.Billable, latest.Billable)
		})
}
