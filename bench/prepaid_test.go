package bench

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const reservingConfig = `
services: {s: {routes: [{api: POST /v1/chat/completions, usage: openai}, {api: GET /v1/users}]}}
plans:
  ceiling: {limits: {tenant: {ceiling: 1000000000, per: month}}}
  prepaid:
    prepaid: true
    price:
      currency: USD
      charges:
        - {name: Input, meter: input_tokens, unit: "0.000003"}
        - {name: Cache reads, meter: cached_input_tokens, unit: "0.0000003"}
        - {name: Output, meter: output_tokens, unit: "0.000015"}
`

// BenchmarkReserve is a request's whole cost to the enforcer: its decision, the filling and settling of its record, and its end.
// A prepaid request reserves for 2,000 tokens of input and 1,000 of output, and uses half. The other has one ceiling on units.
// Each of 10,000 tenants makes 100 requests a second.
//
// On leases the allocator's shards run in the same goroutine, so their work and their allocations are in the figures too.
// waits/op is the part of requests that had to wait for their answer, after each tenant's first three.
func BenchmarkReserve(b *testing.B) {
	for _, way := range []string{"alone", "leased"} {
		for _, plan := range []string{"ceiling", "prepaid"} {
			b.Run(way+"/"+plan, func(b *testing.B) { benchmarkReserve(b, plan, way == "leased") })
		}
	}
}

func benchmarkReserve(b *testing.B, plan string, leased bool) {
	const granted = 1_000_000 * price.TicksPerUnit
	cfg, _, err := config.Parse("tollbook.yaml", []byte(reservingConfig))
	if err != nil {
		b.Fatal(err)
	}
	cfg.Tenants = map[string]rules.Tenant{}
	for i := range *keys {
		credentials := map[string]rules.Credential{"c": {KeySHA256: fmt.Sprintf("%x", sha256.Sum256([]byte(key(i))))}}
		cfg.Tenants[fmt.Sprint("tenant", i)] = rules.Tenant{
			Plan: rules.PlanList{{Plan: plan}}, Applications: map[string]rules.Application{"a": {Credentials: credentials}},
			Funds: map[string]rules.Funds{"USD": {Granted: granted, Reached: granted}},
		}
	}
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		b.Fatal(err)
	}
	var shards *localShards
	var opts enforcer.Options
	if leased {
		shards = newLocalShards(start.UnixMicro())
		opts.Leases = shards.node
	}
	e := enforcer.New(snapshot, opts)
	for tenant := range cfg.Tenants {
		a := enforcer.AdjustmentOf(rules.BalanceQuota("USD"), tenant, rules.UTC, start.UnixMicro())
		if a.Extra, a.Reached, a.Limit = granted, granted, allocator.BalanceLimit(granted, granted); leased {
			shards.shards[a.Shard()].Adjust(a, start.UnixMicro())
		} else {
			e.Adjust(a)
		}
	}

	req, meters := enforcer.Request{Method: "GET", Path: "/v1/users"}, map[string]schemas.Quantity(nil)
	if plan == "prepaid" {
		req = enforcer.Request{Method: "POST", Path: "/v1/chat/completions", MaxInput: 2000, MaxOutput: 1000}
		meters = map[string]schemas.Quantity{"input_tokens": schemas.Whole(800), "cached_input_tokens": schemas.Whole(200), "output_tokens": schemas.Whole(500)}
	}
	var d enforcer.Decision
	var record schemas.Record
	requests, waits := 0, 0
	run(b, func(key string, now time.Time) bool {
		req.Key = key
		e.Decide(&req, now, &d)
		if requests++; d.Pending() && requests > 3**keys {
			waits++
		}
		for ; d.Pending(); e.Resume(now, &d) {
			shards.exchange(now.UnixMicro())
		}
		record = schemas.Record{TimeUS: now.UnixMicro(), Meters: meters}
		d.Fill(&record, 200)
		d.Settle(&record)
		if d.Finish(&record); leased && requests%100 == 0 {
			shards.exchange(now.UnixMicro())
		}
		return d.Verdict == schemas.Allow && len(d.Limits) == 1 && !d.Degraded
	})
	if plan == "prepaid" && meters[schemas.BalanceMeter("USD")].String() != "0.00996" {
		b.Fatalf("the request was settled as %v", meters)
	}
	b.ReportMetric(float64(waits)/float64(b.N), "waits/op")
}

// localShards is an allocator for one node, with no network, and with a store that takes every save at once.
type localShards struct {
	node     *allocator.Node
	shards   [allocator.Shards]*allocator.Shard
	calls    []allocator.Call
	tickedUS int64
	nowUS    int64
}

func newLocalShards(nowUS int64) *localShards {
	l := &localShards{node: allocator.NewNode("node", allocator.DefaultWaitBudget), tickedUS: nowUS}
	for id := range allocator.ShardID(allocator.Shards) {
		l.shards[id] = allocator.NewShard(id, 1, allocator.State{}, nowUS, func(_ string, r *allocator.Reply) { l.node.Hear(r, l.nowUS) })
		l.node.SetOwner(id, 1, 1, nowUS)
	}
	return l
}

// exchange answers the calls that the node has due.
func (l *localShards) exchange(nowUS int64) {
	l.nowUS, l.calls = nowUS, l.calls[:0]
	l.node.Step(nowUS, func(c *allocator.Call) {
		l.calls = append(l.calls, *c)
		l.calls[len(l.calls)-1].Asks = slices.Clone(c.Asks)
	})
	for i := range l.calls {
		s := l.shards[l.calls[i].Shard]
		if s.Serve("node", &l.calls[i], nowUS); s.SaveIsLate() {
			s.Saved(s.Unsaved(), true, nowUS)
		}
	}
	if nowUS-l.tickedUS >= time.Second.Microseconds() {
		l.tickedUS = nowUS
		for _, s := range l.shards {
			s.Tick(nowUS)
			if change := s.Unsaved(); !change.IsEmpty() {
				s.Saved(change, true, nowUS)
			}
		}
	}
}
