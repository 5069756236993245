package billing

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

var years = flag.Uint64("years", 1, "how many seeds TestDocumentsNetToWhatIsOwed tries")

// The model uses nothing of the ledger's or of package price. Its amounts are cents, and are multiples of 10, so that nothing is rounded.
type (
	yearTenant struct {
		name       string
		billingDay int
		prepaid    bool
		percentOff int64
		// prices has, by period, each price that starts with one. closed has the price of each period that is closed, or nil if it is void.
		prices map[int]yearPrice
		closed []*yearPrice

		calls      []schemas.Record
		exclusions map[string]books.Filter
		granted    int64
		credited   map[string]int64 // by invoice
	}
	yearPrice struct{ base, unit, included int64 }
)

// start is when the tenant's n'th period begins, counting from January 2016.
func (m *yearTenant) start(n int) time.Time {
	first := time.Date(2016, time.Month(1+n), 1, 0, 0, 0, 0, time.UTC)
	return first.AddDate(0, 0, min(m.billingDay, first.AddDate(0, 1, -1).Day())-1)
}

func (m *yearTenant) priceOf(period int) *yearPrice {
	for ; ; period-- {
		if p, starts := m.prices[period]; starts {
			return &p
		}
	}
}

// cost returns the base fee and the usage of a period, each less its discount.
func (m *yearTenant) cost(period int, p *yearPrice) (base, usage int64) {
	var units int64
	for _, c := range m.calls {
		counts := m.start(period).UnixMicro() <= c.TimeUS && c.TimeUS < m.start(period+1).UnixMicro()
		for _, x := range m.exclusions {
			counts = counts && (c.TimeUS < x.FromUS || c.TimeUS >= x.ToUS || x.Credential != "" && x.Credential != c.Credential)
		}
		if counts {
			units += int64(c.Units)
		}
	}
	return p.base * (100 - m.percentOff) / 100, max(units-p.included, 0) * p.unit * (100 - m.percentOff) / 100
}

func dollars(cents int64) string { return fmt.Sprintf("%d.%02d", cents/100, cents%100) }

// year runs one seed.
type year struct {
	*rig
	random  *rand.Rand
	tenants []*yearTenant
	ids     int
	done    map[string]int // how often each thing has happened
}

func (y *year) id(kind string) string {
	y.ids++
	y.done[kind]++
	return fmt.Sprint(kind, "-", y.ids)
}

func (y *year) sometimes(oneIn int) bool { return y.random.IntN(oneIn) == 0 }

func (y *year) timeIn(from, to time.Time) time.Time {
	return from.Add(time.Duration(y.random.Int64N(int64(to.Sub(from)/time.Second))) * time.Second)
}

func (y *year) newPrice() yearPrice {
	return yearPrice{base: 10 * y.random.Int64N(300), unit: 10 + 10*y.random.Int64N(9), included: y.random.Int64N(2) * y.random.Int64N(60)}
}

func (y *year) configure() {
	var plans, tenants strings.Builder
	for _, m := range y.tenants {
		fmt.Fprintf(&plans, "  %s:\n    prepaid: %t\n    price:\n", m.name, m.prepaid)
		for period := range 20 {
			if p, starts := m.prices[period]; starts {
				fmt.Fprintf(&plans, "      - {from: %s, currency: USD, base: %q, charges: [{name: Calls, unit: %q, included: %d}]}\n",
					m.start(period).Format(time.DateOnly), dollars(p.base), dollars(p.unit), p.included)
			}
		}
		fmt.Fprintf(&tenants, "  %s:\n    plan: %[1]s\n    billing_day: %d\n    starts: %s\n", m.name, m.billingDay, m.start(0).Format(time.DateOnly))
		if m.percentOff > 0 {
			fmt.Fprintf(&tenants, "    contract: {discounts: [{name: Partner, percent: \"%d\"}]}\n", m.percentOff)
		}
	}
	y.apply("plans:\n" + plans.String() + "tenants:\n" + tenants.String())
}

// use records calls of a period, and some late ones of earlier periods.
func (y *year) use(period int) {
	var calls []schemas.Record
	for _, m := range y.tenants {
		for range y.random.IntN(5) {
			of := period
			if period > 0 && y.sometimes(5) {
				of = y.random.IntN(period)
				y.done["late"]++
			}
			c := call(m.name, y.timeIn(m.start(of), m.start(of+1)).Format(time.RFC3339), 1+y.random.Uint64N(50))
			c.Credential = fmt.Sprint("key-", y.random.IntN(2))
			m.calls, calls = append(m.calls, c), append(calls, c)
		}
	}
	slices.SortFunc(calls, func(a, b schemas.Record) int { return int(a.TimeUS - b.TimeUS) })
	y.record(calls...)
}

// meddle does to a tenant what finance does between two closes.
func (y *year) meddle(m *yearTenant) {
	switch closed := len(m.closed); y.random.IntN(12) {
	case 0, 1:
		cents := 100 * (1 + y.random.Int64N(40))
		y.grant(m.name, y.id("grant"), dollars(cents), "")
		m.granted += cents
	case 2:
		from := y.timeIn(m.start(max(closed-2, 0)), m.start(closed+1))
		to := y.timeIn(from, m.start(closed+1)).Add(time.Second)
		x := books.Filter{Tenant: m.name, Range: between(from, to), Credential: []string{"", "key-0"}[y.random.IntN(2)]}
		id := y.id("exclusion")
		_, err := y.Exclusions.Add(y.ctx, ExclusionRequest{ID: id, Reason: "A leak", Actor: "finance", Filter: x})
		check(y.t, err)
		m.exclusions[id] = x
	case 3:
		if ids := slices.Sorted(maps.Keys(m.exclusions)); len(ids) > 0 {
			_, err := y.Exclusions.Withdraw(y.ctx, WithdrawalRequest{ID: ids[0], Reason: "No leak", Actor: "finance"})
			check(y.t, err)
			delete(m.exclusions, ids[0])
			y.done["withdrawal"]++
		}
	case 4, 5:
		if inv := y.someInvoice(m); inv != nil && inv.TotalMinor > m.credited[inv.Number] {
			cents := 1 + y.random.Int64N(inv.TotalMinor-m.credited[inv.Number])
			_, err := y.Credit(y.ctx, CreditRequest{ID: y.id("credit"), Invoice: inv.Number, Amount: dollars(cents), Reason: "An outage", Actor: "finance"})
			check(y.t, err)
			m.credited[inv.Number] += cents
		}
	case 6:
		if inv := y.someInvoice(m); inv != nil {
			req := VoidRequest{ID: y.id("void"), Invoice: inv.Number, Reason: "A mistake", Actor: "finance", Reissue: !y.sometimes(4)}
			period := int(inv.From.Month()) - 1 + 12*(inv.From.Year()-2016)
			if m.closed[period] = nil; req.Reissue {
				req.Prices, m.closed[period] = PricesDated, m.priceOf(period)
			}
			_, err := y.Void(y.ctx, req)
			check(y.t, err)
			delete(m.credited, inv.Number)
		}
	}
}

func (y *year) someInvoice(m *yearTenant) *Invoice {
	invoices, err := y.Invoices(y.ctx, Query{Tenant: m.name, Live: true})
	if check(y.t, err); len(invoices) == 0 {
		return nil
	}
	return &invoices[y.random.IntN(len(invoices))]
}

// compare holds each tenant's documents against the model. It is right just after a close, which leaves no correction pending.
func (y *year) compare() {
	invoices, err := y.Invoices(y.ctx, Query{})
	check(y.t, err)
	notes, err := y.CreditNotes(y.ctx, Query{})
	check(y.t, err)
	net, paid := map[string]int64{}, map[string]int64{}
	for i, inv := range invoices {
		if want := fmt.Sprintf("INV-%06d", i+1); inv.Number != want {
			y.t.Fatalf("%s stands where %s should", inv.Number, want)
		}
		if inv.Void != nil {
			continue
		}
		net[inv.Tenant] += inv.TotalMinor
		for _, l := range inv.Lines {
			if l.Kind == price.Prepaid {
				paid[inv.Tenant] -= l.AmountMinor
			}
		}
	}
	for i, n := range notes {
		if want := fmt.Sprintf("CN-%06d", i+1); n.Number != want {
			y.t.Fatalf("%s stands where %s should", n.Number, want)
		}
		if !n.Void {
			net[n.Tenant] -= n.AmountMinor
		}
	}
	for _, m := range y.tenants {
		var fees, usage, credited int64
		for period, p := range m.closed {
			if p != nil {
				base, used := m.cost(period, p)
				fees, usage = fees+base, usage+used
			}
		}
		for _, cents := range m.credited {
			credited += cents
		}
		// Which of a postpaid tenant's usage its grants pay for depends on the order of events, so the model only bounds that.
		fromBalance := usage
		if !m.prepaid {
			fromBalance = max(min(paid[m.name], m.granted, usage), 0)
		}
		if owed := fees + usage - fromBalance - credited; net[m.name] != owed || paid[m.name] != fromBalance {
			y.t.Fatalf("after %d periods, %s's documents net to %d cents and its balance paid %d; want %d and %d", len(m.closed), m.name, net[m.name], paid[m.name], owed, fromBalance)
		}
		if m.prepaid || m.granted > 0 {
			y.wantBalance(m.name, fmt.Sprintf("%s - %s - 0.00 - 0.00 = %s", dollars(m.granted), dollars(fromBalance), price.Format(m.granted-fromBalance, "USD")))
		}
	}
}

func TestDocumentsNetToWhatIsOwed(t *testing.T) {
	t.Parallel()
	for seed := range *years {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			y := &year{rig: newRig(t, testengines.SQLite(t)), random: rand.New(rand.NewPCG(1+seed, 18)), done: map[string]int{}}
			for i := range 8 {
				y.tenants = append(y.tenants, &yearTenant{
					name: fmt.Sprint("t", i), billingDay: []int{1, 1, 15, 31}[y.random.IntN(4)], prepaid: i%3 == 0, percentOff: int64(10 * y.random.IntN(3)),
					prices: map[int]yearPrice{0: y.newPrice()}, exclusions: map[string]books.Filter{}, credited: map[string]int64{},
				})
			}
			y.set("2016-01-01")
			y.configure()
			for period := range 12 {
				y.nowUS.Store(time.Date(2016, time.Month(3+period), 1, 1, 0, 0, 0, time.UTC).UnixMicro()) // it has ended on every billing day
				for _, m := range y.tenants {
					if y.sometimes(5) { // the date may be that of a closed period, which only a reissue follows
						m.prices[max(period-y.random.IntN(3), 0)] = y.newPrice()
						y.done["price"]++
					}
				}
				y.configure()
				y.use(period)
				for _, m := range y.tenants {
					y.meddle(m)
				}
				if result := y.close(Period(y.tenants[0].start(period).Format("2006-01"))); !result.Complete || len(result.Deferred) > 0 {
					t.Fatalf("period %d is not closed for all: %+v", period, result)
				}
				for _, m := range y.tenants {
					m.closed = append(m.closed, m.priceOf(period))
				}
				if period%4 == 3 {
					y.compare()
				}
			}
			if t.Log(y.done); seed == 0 && len(y.done) < 7 {
				t.Error("the first seed no longer has every kind of event")
			}
		})
	}
}
