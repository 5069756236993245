package overview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// State is how much of a period is closed.
type State string

// The states.
const (
	Closed       State = "closed"
	PartlyClosed State = "partly_closed"
	Open         State = "open"
)

// Summary is where a period stands.
type Summary struct {
	Period        billing.Period `json:"period"`
	State         State          `json:"state,omitempty" enum:"closed,partly_closed,open" doc:"Absent while that part is missing."`
	ClosedTenants int            `json:"closed_tenants"`
	OpenTenants   int            `json:"open_tenants" doc:"Of those that the configuration lists."`
	Issued        int            `json:"issued" doc:"Invoices, without void ones."`
	NotIssued     int            `json:"not_issued"`
	Ready         int            `json:"ready" doc:"Those that a close would issue now."`
	CanClose      bool           `json:"can_close" doc:"Whether a close would take any tenant now."`
	Obstacles     []Obstacle     `json:"obstacles" doc:"What would keep a close from taking them all."`
	Money         []Money        `json:"money"`
	Freshness
}

// AllInvoices counts those that are issued and those that are not yet.
func (s Summary) AllInvoices() int { return s.Issued + s.NotIssued }

// CorrectionsText says what of the period's due amounts other open periods have too, or is empty.
func (s Summary) CorrectionsText() string {
	var amounts []string
	for _, m := range s.Money {
		if m.Corrections != price.Format(0, m.Currency) {
			amounts = append(amounts, human.Money(m.Corrections)+" "+m.Currency)
		}
	}
	if amounts == nil {
		return ""
	}
	return "What is not invoiced yet includes corrections to earlier periods: " + strings.Join(amounts, ", ") +
		". Each open period shows them, and only the first to close invoices them."
}

// HasRevenue reports whether all the parts that revenue is made of are there.
func (s Summary) HasRevenue() bool {
	return !s.Lacks(PartIssued) && (s.State == Closed || !s.Lacks(PartEstimate))
}

// parts is what has been read of a period.
type parts struct {
	period   billing.Period
	state    reading[billing.CloseState]
	issued   reading[*sheet]
	forecast reading[*forecast]
}

// read leaves out the forecast of a closed period, which has only its proof, unless it is asked for the rows.
func (r *Reader) read(ctx context.Context, q question, from periodMemos, p billing.Period) parts {
	got, version := parts{period: p}, q.index.Version(p)
	readState := func() {
		// A period starts for some tenant only at a quarter hour.
		inputs := fmt.Sprint(q.index.Snapshot, r.now().Unix()/(15*60))
		got.state = r.states.get(ctx, q, p, source{version, inputs}, func(ctx context.Context) (billing.CloseState, error) { return r.ledger.CloseState(ctx, p) })
	}
	sideBySide(func() {
		got.issued = from.issued.get(ctx, q, p, source{version, "nothing else"}, func(ctx context.Context) (*sheet, error) {
			return readIssued(ctx, r.ledger, p, from.withRows)
		})
	}, func() {
		// A period that has never been closed needs its forecast, even if its state is not known yet.
		if readState(); from.withRows || !got.state.value.Done && (got.state.found || !version.HasClose()) {
			got.forecast = from.forecasts.get(ctx, q, p, source{version: version}, func(ctx context.Context) (*forecast, error) {
				return readForecast(ctx, r.ledger, p, from.withRows)
			})
		}
	})
	return got
}

// sheets returns those that were found.
func (p *parts) sheets() (found []*sheet) {
	if p.issued.found {
		found = append(found, p.issued.value)
	}
	if p.forecast.found {
		found = append(found, p.forecast.value.sheet)
	}
	return found
}

func (r *Reader) summary(q question, p *parts) Summary {
	state := p.state.value
	s := Summary{Period: p.period, ClosedTenants: state.Closed, OpenTenants: state.Open, Money: moneyOf(p.sheets()...), Obstacles: []Obstacle{}}
	s.add(p.state.freshness(PartState))
	s.add(p.issued.freshness(PartIssued))
	if p.issued.found {
		s.Issued = p.issued.value.counts[Issued]
	}
	switch {
	case state.Done:
		s.State = Closed
		return s
	case state.Begun:
		s.State = PartlyClosed
	case p.state.found:
		s.State = Open
	}
	s.add(p.forecast.freshness(PartEstimate))
	if f := p.forecast.value; p.forecast.found {
		s.NotIssued, s.CanClose = f.counts[Ready]+f.counts[NotEnded]+f.counts[Unproven], f.Closable && !q.index.Restored
		if s.CanClose {
			s.Ready = f.counts[Ready]
		}
	}
	s.Obstacles = append(s.Obstacles, obstaclesOf(p, q.index, r.now())...)
	return s
}

// PeriodList is periods, newest first.
type PeriodList struct {
	Periods []Summary `json:"periods"`
	Next    string    `json:"next,omitempty"`
	Freshness
}

// Periods lists those of up to so many months before one, or of the last. It has every period that has records, a close or anything due.
func (r *Reader) Periods(ctx context.Context, before billing.Period, months int, quick bool) (PeriodList, error) {
	return askSteadily(ctx, r, quick, func(q question) (PeriodList, error) { return r.listPeriods(ctx, q, before, months), nil })
}

func (r *Reader) listPeriods(ctx context.Context, q question, before billing.Period, months int) PeriodList {
	list := PeriodList{Periods: []Summary{}}
	candidates := slices.DeleteFunc(slices.Clone(q.index.Months), func(m billing.IndexedMonth) bool { return before != "" && m.Period >= before })
	if len(candidates) > months {
		candidates, list.Next = candidates[:months], string(candidates[months-1].Period)
	}
	all := iter.Mapper[billing.IndexedMonth, []Summary]{MaxGoroutines: months}
	list.Periods = append(list.Periods, slices.Concat(all.Map(candidates, func(m *billing.IndexedMonth) []Summary { return r.month(ctx, q, *m) })...)...)
	for i := range list.Periods {
		list.add(list.Periods[i].Freshness)
	}
	return list
}

// month returns the periods to list that start in a month, the last first.
func (r *Reader) month(ctx context.Context, q question, m billing.IndexedMonth) (listed []Summary) {
	first := r.read(ctx, q, r.totals, m.Period)
	for _, p := range slices.Backward(first.state.value.SecondPeriods) {
		if second := r.read(ctx, q, r.totals, p); !p.Start().After(r.now()) || second.state.value.Owing {
			listed = append(listed, r.summary(q, &second))
		}
	}
	// A month that is still to come for all has fees in its estimate, and nothing due.
	s, started := r.summary(q, &first), !m.Period.Start().After(r.now())
	if m.Billed || first.state.value.Owing || started && (s.NotIssued > 0 || len(s.Missing) > 0) {
		listed = append(listed, s)
	}
	return listed
}

// InvoiceQuery picks a period's invoices. Its empty filters match all. With no Sort, issued ones come first, by number.
type InvoiceQuery struct {
	Listing
	State          InvoiceState
	Currency, Plan string
	// Pending keeps the invoices of the tenants that have a pending correction.
	Pending bool
}

// Period is a summary, with a page of the period's invoices.
type Period struct {
	Summary
	Preview       string           `json:"preview,omitempty" doc:"The id of a preview with these amounts, for a close."`
	SecondPeriods []billing.Period `json:"second_periods,omitempty"`
	Proof         *proof.Proof     `json:"proof,omitempty" doc:"Absent while the estimate is missing."`
	ProofSoFar    bool             `json:"proof_so_far,omitempty" doc:"The period is under way, and the proof ends at a recent quarter hour."`
	Pending       []Pending        `json:"pending" doc:"What later invoices will add for the tenants that are closed, by currency."`
	billing.Uncharged
	Invoices []InvoiceEntry `json:"invoices"`
	Paged
}

// Pending is the corrections to a period, in one currency, that are on no invoice yet.
type Pending struct {
	Currency string `json:"currency"`
	Amount   string `json:"amount"`
	Tenants  int    `json:"tenants"`
}

func (r *Reader) readPending(ctx context.Context, q question, p billing.Period) reading[billing.Statement] {
	version := q.index.Version(p)
	if !version.HasClose() {
		return reading[billing.Statement]{found: true}
	}
	return r.statements.get(ctx, q, p, source{version: version}, func(ctx context.Context) (billing.Statement, error) {
		s, err := r.ledger.Statement(ctx, p, "")
		if s.PendingUnknown {
			err = errors.New("the usage could not be read")
		}
		return s, err
	})
}

// addPending gives the period its totals, and returns each tenant's amount by tenant and currency.
func (p *Period) addPending(s billing.Statement) map[[2]string]string {
	amounts, tenants := map[[2]string]string{}, map[string]int{}
	for _, c := range s.Pending {
		amounts[[2]string{c.Tenant, c.Currency}] = c.Amount
		tenants[c.Currency]++
	}
	p.Pending = []Pending{}
	for _, total := range s.Totals {
		if tenants[total.Currency] > 0 {
			p.Pending = append(p.Pending, Pending{total.Currency, total.Pending, tenants[total.Currency]})
		}
	}
	return amounts
}

// Amounts sort within their currency.
var invoiceOrders = map[string]func(a, b *InvoiceEntry) int{
	"name":   func(a, b *InvoiceEntry) int { return cmp.Compare(a.key, b.key) },
	"id":     func(a, b *InvoiceEntry) int { return cmp.Compare(a.Tenant, b.Tenant) },
	"number": func(a, b *InvoiceEntry) int { return cmp.Compare(a.seq, b.seq) },
	"plan":   func(a, b *InvoiceEntry) int { return cmp.Compare(a.Plan, b.Plan) },
	"state":  func(a, b *InvoiceEntry) int { return cmp.Or(cmp.Compare(a.State, b.State), a.Ends.Compare(b.Ends)) },
	"total": func(a, b *InvoiceEntry) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(a.totalMinor, b.totalMinor))
	},
	"credits": func(a, b *InvoiceEntry) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(a.creditsMinor, b.creditsMinor))
	},
	"net": func(a, b *InvoiceEntry) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(a.netMinor, b.netMinor))
	},
}

// Period reads any period, listed or not.
func (r *Reader) Period(ctx context.Context, p billing.Period, pick InvoiceQuery, quick bool) (Period, error) {
	return askSteadily(ctx, r, quick, func(q question) (Period, error) { return r.showPeriod(ctx, q, p, pick) })
}

func (r *Reader) showPeriod(ctx context.Context, q question, p billing.Period, pick InvoiceQuery) (Period, error) {
	var got parts
	var pending reading[billing.Statement]
	sideBySide(func() { got = r.read(ctx, q, r.sheets, p) }, func() { pending = r.readPending(ctx, q, p) })
	if got.state.err != nil {
		return Period{}, got.state.err
	}
	out := Period{Summary: r.summary(q, &got), SecondPeriods: got.state.value.SecondPeriods}
	if out.add(got.forecast.freshness(PartEstimate)); got.forecast.found {
		f := got.forecast.value
		out.Preview, out.Proof, out.ProofSoFar = f.PreviewID, &f.Proof, f.SoFar
	}
	var rows []InvoiceEntry
	for _, s := range got.sheets() {
		out.Add(s.uncharged)
		if len(rows) == 0 {
			rows = s.rows
		} else if len(s.rows) > 0 {
			rows = slices.Concat(rows, s.rows)
		}
	}
	out.add(pending.freshness(PartPending))
	search, corrections := wordsOf(pick.Search), out.addPending(pending.value)
	out.Invoices, out.Paged = pageOf(pick.Listing, rows, func(e *InvoiceEntry) bool {
		return passes(pick.State, e.State) && passes(pick.Currency, e.Currency) && passes(pick.Plan, e.Plan) && search.match(e.key) &&
			(!pick.Pending || corrections[[2]string{e.Tenant, e.Currency}] != "")
	}, invoiceOrders)
	for i := range out.Invoices {
		e := &out.Invoices[i]
		e.Credits, e.Net = price.Format(e.creditsMinor, e.Currency), price.Format(e.netMinor, e.Currency)
		if e.State == Issued {
			e.Pending = corrections[[2]string{e.Tenant, e.Currency}]
		}
	}
	return out, nil
}

// Forget drops a period's estimates, once they are known to be out of date.
func (r *Reader) Forget(p billing.Period) {
	r.sheets.forecasts.forget(p)
	r.totals.forecasts.forget(p)
}
