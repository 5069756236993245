package overview

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/price"
)

// InvoiceState says whether an invoice has been issued or, if not, whether a close would issue it.
type InvoiceState string

// The states.
const (
	Issued   InvoiceState = "issued"
	Void     InvoiceState = "void"
	Ready    InvoiceState = "ready"
	NotEnded InvoiceState = "not_ended"
	Unproven InvoiceState = "unproven"
)

var stateAtClose = map[billing.Status]InvoiceState{billing.StatusClosed: Ready, billing.StatusNotEnded: NotEnded, billing.StatusIncomplete: Unproven}

// InvoiceEntry is a row of a period's list of invoices.
type InvoiceEntry struct {
	Number   string       `json:"number,omitempty"`
	Tenant   string       `json:"tenant"`
	Name     string       `json:"name,omitempty"`
	Plan     string       `json:"plan,omitempty" doc:"The last that the tenant had in the period."`
	State    InvoiceState `json:"state" enum:"issued,void,ready,not_ended,unproven"`
	Ends     time.Time    `json:"ends"`
	Currency string       `json:"currency"`
	Total    string       `json:"total"`
	Credits  string       `json:"credits"`
	Net      string       `json:"net" doc:"The total less credit notes, or 0 if it is void."`
	Pending  string       `json:"pending,omitempty" doc:"What the tenant's next invoice will add for the period."`

	seq, totalMinor, creditsMinor, netMinor int64
	key                                     searchKey
}

// sums is one currency's figures, in minor units. See [Money].
type sums struct {
	invoiced, credits, prepaid, voided, due, corrections, estimate int64
	plans                                                          map[string]int64
	// largest has the tenants with the most revenue, in order.
	largest []tenantRevenue
}

type tenantRevenue struct {
	tenant, name, plan string
	minor              int64
}

// largestTenants is how many tenants a period's largest are, in each currency.
const largestTenants = 10

func (s *sums) offer(t tenantRevenue) {
	at, _ := slices.BinarySearchFunc(s.largest, t, func(a, b tenantRevenue) int {
		return cmp.Or(cmp.Compare(b.minor, a.minor), cmp.Compare(a.tenant, b.tenant))
	})
	if at < largestTenants && t.minor > 0 {
		s.largest = slices.Insert(s.largest, at, t)
		s.largest = s.largest[:min(len(s.largest), largestTenants)]
	}
}

// sheet sums some of a period's invoices. It is not changed once it has been read.
type sheet struct {
	withRows  bool
	rows      []InvoiceEntry
	counts    map[InvoiceState]int
	sums      map[string]*sums // by currency
	uncharged billing.Uncharged
}

func newSheet(withRows bool) *sheet {
	return &sheet{withRows: withRows, counts: map[InvoiceState]int{}, sums: map[string]*sums{}}
}

func (s *sheet) in(currency string) *sums {
	if s.sums[currency] == nil {
		s.sums[currency] = &sums{plans: map[string]int64{}}
	}
	return s.sums[currency]
}

func (s *sheet) add(inv *billing.Invoice, state InvoiceState, creditsMinor int64) {
	e := InvoiceEntry{
		Number: inv.Number, Tenant: inv.Tenant, Name: inv.Name, State: state, Ends: inv.To, Currency: inv.Currency, Total: inv.Total,
		seq: inv.Seq(), totalMinor: inv.TotalMinor,
	}
	for _, part := range inv.Parts {
		if part.Price != nil && part.Price.Currency == inv.Currency {
			e.Plan = part.Plan
		}
	}
	s.counts[state]++
	if state == Void {
		s.in(inv.Currency).voided += inv.TotalMinor
	} else {
		e.creditsMinor, e.netMinor = creditsMinor, inv.TotalMinor-creditsMinor
		s.in(inv.Currency).add(inv, e.Plan, creditsMinor)
		s.uncharged.Add(inv.Uncharged)
	}
	if s.withRows {
		e.key = keyOf(inv.Name, inv.Tenant, inv.ExternalID, inv.Number)
		s.rows = append(s.rows, e)
	}
}

// add counts a line as revenue of its own plan. Credit notes, and lines that name no plan, count for the tenant's last.
func (s *sums) add(inv *billing.Invoice, lastPlan string, creditsMinor int64) {
	revenue := -creditsMinor
	s.plans[lastPlan] -= creditsMinor
	for i := range inv.Lines {
		switch l := &inv.Lines[i]; {
		case l.Corrects != "" && inv.Provisional: // each open period would carry the same correction, and only one will
			s.corrections += l.AmountMinor
		case l.Kind == price.Prepaid && !inv.Provisional:
			s.prepaid -= l.AmountMinor
		case l.Kind == price.Prepaid:
		default:
			revenue += l.AmountMinor
			s.plans[cmp.Or(l.Plan, lastPlan)] += l.AmountMinor
		}
	}
	if inv.Provisional {
		s.due, s.estimate = s.due+inv.TotalMinor, s.estimate+revenue
	} else {
		s.invoiced, s.credits = s.invoiced+inv.TotalMinor, s.credits+creditsMinor
	}
	s.offer(tenantRevenue{inv.Tenant, inv.Name, lastPlan, revenue})
}

// readIssued needs only the control store.
func readIssued(ctx context.Context, ledger *billing.Ledger, p billing.Period, withRows bool) (*sheet, error) {
	notes, err := ledger.CreditNotes(ctx, billing.Query{Period: p})
	if err != nil {
		return nil, err
	}
	credits := map[string]int64{}
	for _, n := range notes {
		credits[n.Invoice] += n.AmountMinor
	}
	s := newSheet(withRows)
	return s, ledger.EachInvoice(ctx, billing.Query{Period: p}, func(inv *billing.Invoice) error {
		if inv.Void != nil {
			s.add(inv, Void, 0)
		} else {
			s.add(inv, Issued, credits[inv.Number])
		}
		return nil
	})
}

// forecast is the invoices that have not been issued, and what a close would meet.
type forecast struct {
	billing.Forecast
	*sheet
}

func readForecast(ctx context.Context, ledger *billing.Ledger, p billing.Period, withRows bool) (f *forecast, err error) {
	f = &forecast{sheet: newSheet(withRows)}
	f.Forecast, err = ledger.Forecast(ctx, p, func(inv *billing.Invoice, status billing.Status) { f.add(inv, stateAtClose[status], 0) })
	return f, err
}

// Money is a period's figures in one currency. Void invoices, and the credit notes against them, are only in Voided.
type Money struct {
	Currency    string `json:"currency"`
	Invoiced    string `json:"invoiced" doc:"The totals of the issued invoices."`
	Credits     string `json:"credits"`
	Net         string `json:"net" doc:"Invoiced less credits, as in the reconciliation."`
	Prepaid     string `json:"prepaid" doc:"What balances paid of the issued invoices."`
	Voided      string `json:"voided"`
	Due         string `json:"due" doc:"The totals of the invoices that are not issued yet."`
	Corrections string `json:"corrections" doc:"The part of due that corrects earlier periods. Each open period has it, and only a tenant's next invoice will."`
	Estimate    string `json:"estimate" doc:"Due, before balances pay and without corrections to earlier periods."`
	Revenue     string `json:"revenue" doc:"Net, prepaid and estimate together."`
	// Plans sums to Revenue.
	Plans   []PlanRevenue   `json:"plans" doc:"The revenue by plan, largest first."`
	Largest []TenantRevenue `json:"largest" doc:"The 10 tenants with the most revenue."`
}

// PlanRevenue is one plan's part of a revenue. Plan is empty for corrections to tenants that no longer have a price.
type PlanRevenue struct {
	Plan    string `json:"plan"`
	Revenue string `json:"revenue"`
}

// TenantRevenue is one tenant's part of a revenue.
type TenantRevenue struct {
	Tenant  string `json:"tenant"`
	Name    string `json:"name,omitempty"`
	Plan    string `json:"plan,omitempty"`
	Revenue string `json:"revenue"`
}

// moneyOf adds up sheets, by currency.
func moneyOf(sheets ...*sheet) []Money {
	all := newSheet(false)
	for _, s := range sheets {
		for currency, more := range s.sums {
			all.in(currency).merge(more)
		}
	}
	money := []Money{}
	for _, currency := range slices.Sorted(maps.Keys(all.sums)) {
		money = append(money, all.sums[currency].money(currency))
	}
	return money
}

func (s *sums) merge(o *sums) {
	s.invoiced, s.credits, s.prepaid = s.invoiced+o.invoiced, s.credits+o.credits, s.prepaid+o.prepaid
	s.voided, s.due, s.estimate = s.voided+o.voided, s.due+o.due, s.estimate+o.estimate
	s.corrections += o.corrections
	for plan, minor := range o.plans {
		s.plans[plan] += minor
	}
	for _, t := range o.largest {
		s.offer(t)
	}
}

func (s *sums) money(currency string) Money {
	f := func(minor int64) string { return price.Format(minor, currency) }
	net := s.invoiced - s.credits
	m := Money{
		currency, f(s.invoiced), f(s.credits), f(net), f(s.prepaid), f(s.voided), f(s.due), f(s.corrections), f(s.estimate), f(net + s.prepaid + s.estimate),
		[]PlanRevenue{}, []TenantRevenue{},
	}
	for _, plan := range slices.SortedFunc(maps.Keys(s.plans), func(a, b string) int { return cmp.Or(cmp.Compare(s.plans[b], s.plans[a]), cmp.Compare(a, b)) }) {
		if s.plans[plan] != 0 {
			m.Plans = append(m.Plans, PlanRevenue{plan, f(s.plans[plan])})
		}
	}
	for _, t := range s.largest {
		m.Largest = append(m.Largest, TenantRevenue{t.tenant, t.name, t.plan, f(t.minor)})
	}
	return m
}
