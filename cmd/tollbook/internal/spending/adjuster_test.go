package spending

import (
	"database/sql"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

const moneyPlans = `
plans:
  calls: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}
  trial: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1.00", included: 30}]}}
  packaged: {prepaid: true, price: {currency: USD, charges: [{name: Calls, model: package, size: 10, amount: "5.00"}]}}
  capped: {limits: {tenant: {spend: "20.00", per: month}}, price: {currency: USD, charges: [{name: Calls, unit: "1.00", included: 3}]}}
  plain: {price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}
tenants:
`

// rig is an adjuster on real stores, with a clock that stands still. It starts on 11 June, with 20 of 30 days to go.
type rig struct {
	*Adjuster
	t           testing.TB
	books       *consumerstest.Books
	toWarehouse *testengines.Proxy
	watch       *watch
	nowUS       atomic.Int64
	seq         uint64
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func newRig(t testing.TB, db *sql.DB, tenants string) *rig {
	r := &rig{t: t}
	r.nowUS.Store(time.Date(2025, 6, 11, 12, 0, 0, 0, time.UTC).UnixMicro())
	now := func() time.Time { return time.UnixMicro(r.nowUS.Load()) }
	dsn, err := url.Parse(testengines.ClickHouse(t))
	r.check(err)
	r.toWarehouse = testengines.NewProxy(t, dsn.Host)
	dsn.Host = r.toWarehouse.Addr()
	plane, err := control.Open(t.Context(), db)
	r.check(err)
	r.books = consumerstest.Open(t, dsn.String(), db, now)
	ledger, err := billing.Open(t.Context(), db, r.books.Warehouse, r.books.Keeper, plane.Rules, billing.Options{Now: now})
	r.check(err)
	outbox, err := webhook.Open(t.Context(), db, now)
	r.check(err)
	r.Adjuster = &Adjuster{
		Balances: ledger.Balances, Ceilings: r.books.Ceilings, Catalog: r.books.Catalog, Streams: r.books.Streams,
		Rules: plane.Rules, Table: plane.Adjustments, Outbox: outbox, Now: now, Logger: slog.Default(),
	}
	r.watch = newWatch(r.Adjuster)
	r.apply(moneyPlans + tenants)
	return r
}

func (r *rig) apply(text string) {
	cfg, _, err := config.Parse("test.yaml", []byte(text))
	r.check(err)
	_, err = r.Rules.Apply(r.t.Context(), cfg, store.Options{Actor: "test", Now: r.Now()})
	r.check(err)
}

// step runs a pass a second later, and reports whether it stored anything.
func (r *rig) step() bool {
	r.t.Helper()
	before, err := r.Table.Version(r.t.Context())
	r.check(err)
	r.nowUS.Add(1e6)
	r.check(r.pass(r.t.Context(), r.watch))
	after, err := r.Table.Version(r.t.Context())
	r.check(err)
	return after != before
}

func (r *rig) grant(tenant, amount, expires string) {
	r.seq++
	_, _, err := r.Balances.Add(r.t.Context(), billing.GrantRequest{ID: fmt.Sprint(r.seq), Tenant: tenant, Amount: amount, Currency: "USD", Expires: expires, Actor: "test"})
	r.check(err)
}

// use records units, with the gate meters that follow them. With none it is like a line of an imported log.
func (r *rig) use(tenant string, at time.Time, units uint64, gate map[string]uint64) {
	r.seq++
	record := schemas.Record{
		V: schemas.RecordVersion, Stream: "node", Seq: r.seq, TimeUS: at.UnixMicro(), Tenant: tenant, API: "/", Verdict: schemas.Allow, Units: units, Status: 200,
		Meters: map[string]schemas.Quantity{},
	}
	for meter, n := range gate {
		record.Meters[meter] = schemas.Whole(n)
	}
	r.check(r.books.Store.Put(r.t.Context(), []*kgo.Record{consumerstest.Message(record)}))
}

func (r *rig) standing(tenant string) rules.Standing {
	snapshot, err := r.Rules.Snapshot(r.t.Context())
	r.check(err)
	return snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), r.nowUS.Load())
}

// wantLeft compares what a ceiling has left past the books' records, now and from each later time.
func (r *rig) wantLeft(tenant string, q *rules.Quota, want string) {
	r.t.Helper()
	key := enforcer.AdjustmentOf(q, tenant, r.standing(tenant).Calendar, r.nowUS.Load()).Key
	stored, err := r.Table.Get(r.t.Context(), []allocator.Key{key})
	r.check(err)
	a := stored[key]
	left := func(extra int64) string {
		if extra -= a.Counted; !q.IsBalance() {
			extra += int64(q.Size)
		}
		if q.Counts == rules.Money {
			return fmt.Sprint(float64(extra) / price.TicksPerUnit)
		}
		return fmt.Sprint(extra)
	}
	got := []string{left(a.Extra)}
	for _, later := range a.Later {
		got = append(got, left(later.Extra)+" from "+time.UnixMicro(later.FromUS).UTC().Format("Jan 2 15:04"))
	}
	if strings.Join(got, ", ") != want {
		r.t.Fatalf("%s has %q left of %s, want %s", tenant, got, q.Meter, want)
	}
}

var (
	dollars      = rules.BalanceQuota("USD")
	balanceMeter = schemas.BalanceMeter("USD")
)

func TestALargeTopUpLongAgoNoLongerHoldsBackASmallBalance(t *testing.T) {
	t.Parallel()
	r := newRig(t, testengines.SQLite(t), "  ada: {plan: calls}\n")
	r.grant("ada", "900.00", "")
	r.step()
	r.use("ada", r.Now(), 899, map[string]uint64{schemas.BalanceMeter("USD"): 899})
	r.grant("ada", "9.00", "")
	key := balanceAdjustment("ada", "USD", r.nowUS.Load()).Key
	for _, want := range []int64{900e8, 900e8, 10e8} {
		r.step()
		stored, err := r.Table.Get(t.Context(), []allocator.Key{key})
		if r.check(err); stored[key].Reached != want {
			t.Fatalf("on %s silent gateways hold a part of %d ticks, want %d", r.Now(), stored[key].Reached, want)
		}
		r.nowUS.Add(forgetTopUpUS + 2)
	}
}

func TestAdjustmentsFollowRecordsGrantsAndPrices(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		tenants := "  ada: {plan: calls}\n  joiner: {plan: trial, starts: 2025-06-11}\n  boxed: {plan: packaged}\n  thrifty: {plan: capped}\n  other: {plan: plain}\n"
		r := newRig(t, db, tenants)
		r.step()
		if r.watch.watches("other") {
			t.Error("a tenant with no balance and no spend limit is watched")
		}
		included := r.standing("joiner").Tariff.Allowances[0]
		r.wantLeft("joiner", included, "20")

		r.grant("ada", "50.00", "")
		r.grant("ada", "10.00", "2025-06-15")
		r.grant("boxed", "12.00", "")
		r.step()
		r.wantLeft("ada", dollars, "60, 50 from Jun 15 00:00")
		if funds := r.standing("ada").Funds; funds == nil || *funds != (rules.Funds{Granted: 60e8, Reached: 60e8}) {
			t.Fatalf("the funds are %v", funds)
		}
		if r.step() {
			t.Error("a pass with no news stored something")
		}

		r.use("ada", r.Now(), 3, map[string]uint64{balanceMeter: 9})
		r.use("ada", r.Now().Add(-time.Hour), 1, nil)
		r.use("joiner", r.Now(), 5, nil)
		r.use("boxed", r.Now(), 4, map[string]uint64{balanceMeter: 2})
		r.use("thrifty", r.Now(), 5, map[string]uint64{schemas.MeterSpend: 5})
		r.step()
		r.wantLeft("ada", dollars, "56, 50 from Jun 15 00:00")
		r.wantLeft("joiner", included, "15")
		// The rest of a package and one more. Near July, a request may open a package in either month.
		r.wantLeft("boxed", dollars, "8, 2.5 from Jun 30 23:50")
		thrifty := r.standing("thrifty")
		r.wantLeft("thrifty", monthlySpend(&thrifty), "18")

		// Requests in flight hold the last 15 free calls, so another has paid for 2, which the books find free.
		r.grant("joiner", "10.00", "2025-06-20")
		r.use("joiner", r.Now(), 2, map[string]uint64{balanceMeter: 2, included.PaidMeter: 2})
		r.step()
		r.wantLeft("joiner", included, "15, 13 from Jun 20 00:00")
		r.wantLeft("joiner", dollars, "8, -2 from Jun 20 00:00")

		r.apply(strings.Replace(moneyPlans, `unit: "1.00"`, `unit: "2.00"`, 1) + tenants)
		r.step()
		r.wantLeft("ada", dollars, "52, 50 from Jun 15 00:00")

		r.nowUS.Store(time.Date(2025, 7, 1, 0, 0, 0, 0, time.UTC).UnixMicro())
		r.step()
		r.wantLeft("ada", dollars, "50")
		r.wantLeft("boxed", dollars, "5, 0.49999999 from Jul 31 23:50") // 7.00 cannot pay for one in each
		r.wantLeft("joiner", included, "30")
	})
}

func TestAllowancesAndSpendLimitsFollowTheBillingDay(t *testing.T) {
	const tenants = "  joiner: {plan: trial, starts: 2025-06-11, billing_day: 20}\n  thrifty: {plan: capped, billing_day: 20}\n  mover: {plan: trial, starts: 2025-06-01%s}\n"
	r := newRig(t, testengines.SQLite(t), fmt.Sprintf(tenants, ""))
	r.use("thrifty", time.Date(2025, 5, 19, 0, 0, 0, 0, time.UTC), 100, nil)
	r.use("thrifty", time.Date(2025, 5, 25, 0, 0, 0, 0, time.UTC), 8, nil)
	r.step()
	included, capped := r.standing("joiner").Tariff.Allowances[0], r.standing("thrifty")
	r.wantLeft("joiner", included, "9") // 9 of 31 days
	r.wantLeft("thrifty", monthlySpend(&capped), "15")

	r.apply(moneyPlans + fmt.Sprintf(tenants, ", billing_day: 16"))
	r.step()
	r.wantLeft("mover", included, "15")
	r.nowUS.Store(time.Date(2025, 6, 20, 0, 0, 0, 0, time.UTC).UnixMicro())
	r.step()
	r.wantLeft("joiner", included, "30")
	r.wantLeft("mover", included, "30")
	r.wantLeft("thrifty", monthlySpend(&capped), "23")
}

func TestASpendLimitHasRoomForIncludedUnitsOnlyWhereNoOtherChargeCouldTakeIt(t *testing.T) {
	r := newRig(t, testengines.SQLite(t), "  other: {plan: plain}\n")
	text, cases := "plans:\n", map[string][2]string{
		"one":      {`{name: Calls, unit: "1.00", included: 100}, {name: Jobs, event: job, unit: "1.00"}`, "118"},
		"two":      {`{name: Calls, unit: "1.00", included: 100}, {name: Requests, meter: requests, unit: "1.00", included: 11}`, "30"},
		"half":     {`{name: Calls, unit: "1.00", included: 100}, {name: Requests, meter: requests, unit: "1.00"}`, "19"},
		"packaged": {`{name: Calls, model: package, size: 10, amount: "15.00", included: 100}`, "162"},
	}
	tenants := "events: {job: {meters: {seconds: {json: seconds}}}}\ntenants:\n"
	for name, c := range cases {
		text += fmt.Sprintf("  %s: {limits: {tenant: {spend: \"20.00\", per: month}}, price: {currency: USD, charges: [%s]}}\n", name, c[0])
		tenants += fmt.Sprintf("  %s: {plan: %[1]s, starts: 2025-06-01}\n", name)
		r.use(name, r.Now(), 2, map[string]uint64{schemas.MeterSpend: 2})
	}
	r.apply(text + tenants)
	r.step()
	for name, c := range cases {
		standing := r.standing(name)
		r.wantLeft(name, monthlySpend(&standing), c[1])
	}
}

func TestATopUpCountsWhileTheWarehouseIsDown(t *testing.T) {
	r := newRig(t, testengines.SQLite(t), "  ada: {plan: calls}\n  boxed: {plan: packaged}\n  late: {plan: calls}\n")
	r.grant("ada", "5.00", "")
	r.use("ada", r.Now(), 7, nil)
	r.step()
	r.wantLeft("ada", dollars, "-2")
	r.use("ada", r.Now(), 1, nil)

	r.toWarehouse.Refuse()
	r.grant("ada", "10.00", "2025-06-20")
	r.grant("boxed", "7.00", "")
	for _, tenant := range []string{"ada", "ada", "boxed"} {
		r.check(r.addGrants(t.Context(), tenant))
	}
	r.wantLeft("ada", dollars, "8, -2 from Jun 20 00:00")
	r.wantLeft("boxed", dollars, "2") // less a package, since nothing says how much of one is left
	// Here the process that took the grant has died.
	r.grant("late", "3.00", "")
	if err := r.pass(t.Context(), r.watch); err == nil {
		t.Fatal("a pass succeeded with no warehouse")
	}
	r.wantLeft("late", dollars, "3")

	r.toWarehouse.Resume()
	testengines.Eventually(t, "a pass succeeds", func() bool { return r.pass(t.Context(), r.watch) == nil })
	r.wantLeft("ada", dollars, "7, 0 from Jun 20 00:00")
}

func TestNothingAsksTheWarehouseWhereNoTenantNeedsIt(t *testing.T) {
	r := newRig(t, testengines.SQLite(t), "  other: {plan: plain}\n")
	r.use("other", r.Now(), 1, nil)
	r.toWarehouse.Refuse()
	for range 2 {
		if r.step() {
			t.Error("something was stored")
		}
	}
}

// BenchmarkPass has 100,000 prepaid tenants. It times the first look at them all, a pass with no
// news, a top-up until it is stored, and the pass after 100 tenants have each had a request.
func BenchmarkPass(b *testing.B) {
	const tenants, active = 100_000, 100
	var text strings.Builder
	for i := range tenants {
		fmt.Fprintf(&text, "  t%d: {plan: calls}\n", i)
	}
	r := newRig(b, testengines.SQLite(b), text.String())
	timed := func(work func()) float64 {
		began := time.Now()
		work()
		return time.Since(began).Seconds()
	}
	first := timed(func() {
		for r.step(); len(r.watch.backlog) > 0; {
			r.step()
		}
	})
	r.Balances.Changed = r.GrantsChanged
	var idle, topUp, busy float64
	for b.Loop() {
		topUp += timed(func() { r.grant("t0", "1.00", "") })
		r.step()
		for i := range active {
			r.use(fmt.Sprint("t", i), r.Now(), 1, map[string]uint64{balanceMeter: 1})
		}
		busy += timed(func() { r.step() })
		idle += timed(func() { r.step() })
	}
	b.ReportMetric(first, "first-look-s")
	for unit, seconds := range map[string]float64{"idle-ms": idle, "top-up-ms": topUp, "busy-ms": busy} {
		b.ReportMetric(1000*seconds/float64(b.N), unit)
	}
}
