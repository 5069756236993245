package webhook

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

const plans = `
anonymous: {plan: team}
plans:
  team: {limits: {tenant: {name: daily, ceiling: 100, per: day}}}
  keyed: {limits: {credential: {ceiling: 1000, per: month, meter: bytes}, application: {ceiling: 2, per: hour, meter: requests}}}
  budgeted: {limits: {credential: {spend: 2, per: day}}, price: {currency: EUR, charges: [{name: Calls, unit: "0.40"}]}}
tenants:
  thrifty: {plan: budgeted}
  contoso: {plan: team, timezone: Europe/Copenhagen}
  costly: {plan: team}
  "'; DROP": {plan: keyed}
`

// watcher is a rig with a warehouse, into which two nodes write in turn.
type watcher struct {
	*rig
	books *consumerstest.Books
	gate  Gate
	seq   uint64
	known map[string]bool
}

func newWatcher(r *rig) *watcher {
	return &watcher{rig: r, books: consumerstest.Open(r.t, testengines.ClickHouse(r.t), r.db, r.now), known: map[string]bool{}}
}

func (w *watcher) apply(yaml string) {
	cfg, _, err := config.Parse("test.yaml", []byte(yaml))
	must(w.config.Apply(w.ctx, must(cfg, err), store.Options{Actor: "test", Now: w.now()}))
}

// call records a request, and delivers the record twice.
func (w *watcher) call(tenant string, units uint64, edits ...func(*schemas.Record)) {
	w.seq++
	record := schemas.Record{
		V: 1, Stream: fmt.Sprint("node", w.seq%2), Seq: w.seq, TimeUS: w.now().UnixMicro(), Tenant: tenant, Application: "web", Credential: "key", Plan: "team",
		API: "/", Verdict: schemas.Allow, Units: units, Status: 404, Snapshot: must(w.config.Snapshot(w.ctx)).Number(),
	}
	for _, edit := range edits {
		edit(&record)
	}
	for range 2 {
		check(w.t, w.books.Store.Put(w.ctx, []*kgo.Record{consumerstest.Message(record)}))
	}
}

func refusedFor(wait time.Duration) func(*schemas.Record) {
	return func(r *schemas.Record) {
		r.Verdict, r.Scope, r.Policy, r.Status, r.RetryAfterMS = schemas.Deny, schemas.ScopeTenant, "daily", 429, uint64(wait.Milliseconds())
	}
}

// wantNew has two processes go for the next turn, and compares the events that are new.
func (w *watcher) wantNew(want ...string) {
	w.t.Helper()
	w.pass(scanEvery)
	var processes conc.WaitGroup
	var scanned [2]bool
	for i := range scanned {
		processes.Go(func() { scanned[i] = must(w.takeTurn(w.ctx, w.books.Ceilings, w.gate, w.config)) })
	}
	processes.Wait()
	var got []string
	for _, d := range w.all() {
		var p payload[ceilingData]
		if check(w.t, json.Unmarshal(d.Body, &p)); !w.known[d.ID] {
			c := p.Data
			used := c.Spent + " of " + c.Spend + " " + c.Currency
			if c.Used != nil {
				used = fmt.Sprintf("%d of %d %s", *c.Used, c.Ceiling, c.Meter)
			}
			got = append(got, fmt.Sprintf("%d%% %s: %s from %s", c.Percent, strings.TrimRight(c.Tenant+"/"+c.Application+"/"+c.Credential, "/"), used, c.From.Format("Jan 2 15:04")))
		}
		w.known[d.ID] = true
	}
	if slices.Sort(got); !slices.Equal(got, want) || scanned[0] == scanned[1] {
		w.t.Fatalf("scanned %v, and found %q; want %q", scanned, got, want)
	}
}

func TestALargeQuarterHourIsWatchedOnceItIsRolledUp(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		w := newWatcher(r)
		w.books.Ceilings.RawLimit = 2
		w.apply(plans)
		for range 3 {
			w.call("contoso", 30)
		}
		w.wantNew()
		w.pass(15 * time.Minute)
		w.wantNew()
		_, err := w.books.Prover.Prove(w.ctx, consumerstest.Between(w.now().Add(-time.Hour).Truncate(time.Hour), w.now().Truncate(15*time.Minute)), 0)
		check(w.t, err)
		w.wantNew("80% contoso: 90 of 100 units from Mar 9 23:00")
	})
}

func TestWhatNoGatewayCountedFillsNoCeiling(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		w := newWatcher(r)
		w.apply(plans)
		left := map[uint64]int64{100: 100, 2: 2, 1000: 1000} // by the ceiling's size
		w.gate = func(_ context.Context, counters []rules.Counter, _ *rules.Standing, _ time.Time) (room []int64, _ error) {
			for _, c := range counters {
				room = append(room, left[c.Quota.Size])
			}
			return room, nil
		}
		w.call("contoso", 500)
		for _, key := range []string{"key", "key~~ci"} {
			w.call("'; DROP", 1, func(r *schemas.Record) { r.Credential, r.Bytes = key, 450 })
		}
		w.wantNew()
		left[100], left[1000] = 15, 0
		w.wantNew("80% '; DROP/web/key: 900 of 1000 bytes from Mar 1 00:00", "80% contoso: 85 of 100 units from Mar 9 23:00")
	})
}

func TestEachThresholdIsOneEvent(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		w := newWatcher(r)
		w.apply(plans)
		w.call("contoso", 79)
		w.call("contoso", 50, func(r *schemas.Record) { r.Status = 502 })
		w.call("ip:192.0.2.1", 100)
		w.call("unknown", 100)
		w.call("costly", 100, func(r *schemas.Record) { r.TimeUS -= 2 * lookBack.Microseconds() })
		w.wantNew()
		w.call("contoso", 1)
		w.wantNew("80% contoso: 80 of 100 units from Mar 9 23:00")
		w.call("contoso", 19)
		w.wantNew()

		// The day ends in Copenhagen while no process looks.
		w.call("contoso", 1)
		w.pass(time.Hour)
		w.call("contoso", 85)
		w.wantNew("100% contoso: 100 of 100 units from Mar 9 23:00", "80% contoso: 85 of 100 units from Mar 10 23:00")

		for _, key := range []string{"one", "two"} {
			w.call("'; DROP", 50, func(r *schemas.Record) { r.Credential, r.Bytes = key, map[string]uint64{"one": 800, "two": 799}[key] })
		}
		w.wantNew("100% '; DROP/web: 2 of 2 requests from Mar 10 23:00", "80% '; DROP/web/one: 800 of 1000 bytes from Mar 1 00:00", "80% '; DROP/web: 2 of 2 requests from Mar 10 23:00")

		for range 4 {
			w.call("thrifty", 1, func(r *schemas.Record) {
				r.V, r.Meters = schemas.RecordVersion, map[string]schemas.Quantity{schemas.MeterSpend: price.OfTicks(40_000_000)}
			})
		}
		w.wantNew("80% thrifty/web/key: 1.60 of 2.00 EUR from Mar 10 00:00")
	})
}

func TestACeilingThatRefusesIsReached(t *testing.T) {
	t.Parallel()
	w := newWatcher(newRig(t, testengines.SQLite(t)))
	check(t, w.Enable(w.ctx))
	w.apply(plans)
	w.call("costly", 90)
	w.call("costly", 30, refusedFor(time.Second))   // its allocator is out of reach
	w.call("costly", 999, refusedFor(24*time.Hour)) // it costs more than the whole ceiling
	w.wantNew("80% costly: 90 of 100 units from Mar 10 00:00")
	w.call("costly", 30, refusedFor(90*time.Minute-scanEvery))
	w.wantNew("100% costly: 90 of 100 units from Mar 10 00:00")

	w.apply(strings.Replace(plans, "ceiling: 100,", "ceiling: 200,", 1))
	w.wantNew()
	w.call("costly", 70)
	w.wantNew("80% costly: 160 of 200 units from Mar 10 00:00")
}
