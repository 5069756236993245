package simulate

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// The prepaid plan's prices, in ticks. The gate charges every paid token at the dearer one.
const (
	dearToken, cheapToken = 1000, 600
	dearTokens            = 200_000
)

// honourUS is how long after a grant's end a request may be admitted on it. That covers the longest of the faults, one after another.
const honourUS = 25 * secondUS

// shop is a fleet that sells tokens to one prepaid tenant, with books of its own that stand for the ledger and its keeper.
type shop struct {
	*rig
	included  int64
	grants    []grant
	funds     rules.Funds
	reached   int64
	allowance allocator.Adjustment
	version   int64
	// The most that an adjustment takes to reach the allocator, and a snapshot to reach a node that is not cut off.
	adjustmentLagUS, snapshotLagUS int64
}

type grant struct{ amount, addedUS, endUS int64 }

func newShop(t *testing.T, nodes int, included int64, network Network, seed uint64) *shop {
	snapshot := compile(t, 1, fmt.Sprintf(`
plans: {p: {prepaid: true, price: {currency: USD, charges: [
  {name: Tokens, meter: output_tokens, included: %d, model: graduated, tiers: [{up_to: %d, unit: "0.00001"}, {unit: "0.000006"}]}]}}}
tenants: {contoso: {plan: p}}
services: {s: {routes: [{api: /, usage: openai}]}}`, included, dearTokens))
	s := &shop{rig: &rig{Fleet: NewFleet(snapshot, nodes, network, seed, start.UnixMicro()), t: t}, included: included, adjustmentLagUS: 1, snapshotLagUS: 1}
	s.keepStandby()
	s.keepRecords()
	var keep func()
	keep = func() {
		s.after(secondUS, keep)
		s.publish()
	}
	s.after(secondUS, keep)
	s.sleep(2 * time.Second)
	return s
}

// call sends a request that may use most tokens. If it is admitted it uses some, or with fewer than none it fails.
func (s *shop) call(node int, most, used int64, lasting time.Duration, done func(Outcome)) {
	s.Decide(node%len(s.nodes), &enforcer.Request{Tenant: "contoso", Method: "POST", Path: "/", MaxInput: 1, MaxOutput: uint64(most)}, func(o Outcome) {
		if done(o); o.Verdict != schemas.Allow {
			o.Finish(&schemas.Record{TimeUS: o.NodeUS})
			return
		}
		s.holdAndAnswer(lasting, func(d *enforcer.Decision, r *schemas.Record) {
			status := http.StatusOK
			if used < 0 {
				status = http.StatusBadGateway
			}
			d.Fill(r, status)
			r.Meters = map[string]schemas.Quantity{rules.MeterOutputTokens: schemas.Whole(uint64(max(used, 0)))}
			r.RecordedUS, r.DurationUS = s.nowUS, uint64(lasting.Microseconds()) // the books go by the true time
		})
	})
}

// buy waits for the verdict on a request that uses all its tokens, and for its end.
func (s *shop) buy(node int, tokens int64) bool { return s.begin(node, tokens, tokens, 0) }

func (s *shop) begin(node int, most, used int64, lasting time.Duration) (allowed bool) {
	s.call(node, most, used, lasting, func(o Outcome) {
		allowed, s.last = o.Verdict == schemas.Allow, enforcer.Decision{Verdict: o.Verdict, Limits: slices.Clone(o.Limits)}
	})
	s.Drain()
	s.sleep(3 * time.Millisecond)
	return allowed
}

// buyAll has some nodes buy in ever smaller lots, until each is refused one token.
func (s *shop) buyAll(most int64, nodes ...int) (tokens int64) {
	for ; most > 0; most /= 4 {
		for _, node := range nodes {
			for s.buy(node, most) {
				tokens += most
			}
		}
		if most > 1 {
			most = max(most, 4)
		}
	}
	return tokens
}

func (s *shop) all() (nodes []int) {
	for i := range s.nodes {
		nodes = append(nodes, i)
	}
	return nodes
}

// topUp adds a grant that is worth some tokens at the dearer price.
func (s *shop) topUp(tokens, endUS int64) {
	s.grants = append(s.grants, grant{tokens * dearToken, s.nowUS, endUS})
	s.publish()
}

func cost(tokens int64) int64 {
	return max(min(tokens, dearTokens), 0)*dearToken + max(tokens-dearTokens, 0)*cheapToken
}

// position is what some records and the grants come to.
type position struct {
	unused []int64 // of each grant
	// overdrawn is the cost that no grant covered at its time, and honoured what grants that had just ended did.
	overdrawn, honoured int64
	tokens              int64
	// The sums of the gate's meters.
	gate, free int64
}

func (s *shop) position(records []schemas.Record) position {
	p, order := position{}, make([]int, len(s.grants))
	reserved := make([]int64, len(s.grants)) // what gateways had reserved for the records since each grant's end, which the books honour
	for i, g := range s.grants {
		p.unused, order[i] = append(p.unused, g.amount), i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(s.grants[a].endUS, s.grants[b].endUS) })
	for i := range records {
		r := &records[i]
		tokens := taken(r, rules.MeterOutputTokens)
		owed := cost(p.tokens+tokens-s.included) - cost(p.tokens-s.included)
		p.tokens, p.gate, p.free = p.tokens+tokens, p.gate+taken(r, balanceMeter), p.free+taken(r, includedMeter)
		for j, g := range s.grants {
			if g.endUS <= r.RecordedUS {
				reserved[j] += taken(r, balanceMeter) + taken(r, includedMeter)*dearToken
			}
		}
		for _, ended := range []bool{false, true} {
			for _, j := range order {
				if g := s.grants[j]; g.addedUS <= r.RecordedUS && ended == (g.endUS <= r.RecordedUS) && r.RecordedUS-int64(r.DurationUS)-honourUS < g.endUS {
					drawn := min(owed, p.unused[j])
					if ended {
						drawn = min(drawn, reserved[j])
						p.honoured, reserved[j] = p.honoured+drawn, reserved[j]-drawn
					}
					owed, p.unused[j] = owed-drawn, p.unused[j]-drawn
				}
			}
		}
		p.overdrawn += owed
	}
	return p
}

var balanceMeter, includedMeter = schemas.BalanceMeter("USD"), schemas.IncludedMeter("Tokens:" + rules.MeterOutputTokens)

// records returns those that are verified, or all, in the order of their true times.
func (s *shop) records(all bool) (records []schemas.Record) {
	for _, stream := range s.streams {
		if records = append(records, stream.records[:stream.verified]...); all {
			records = append(records, stream.records[stream.verified:]...)
		}
	}
	slices.SortStableFunc(records, func(a, b schemas.Record) int { return cmp.Compare(a.RecordedUS, b.RecordedUS) })
	return records
}

func (s *shop) left(p position) (ticks int64) {
	for i, g := range s.grants {
		if g.endUS > s.nowUS {
			ticks += p.unused[i]
		}
	}
	return ticks - p.overdrawn
}

// publish does the keeper's work: it turns the verified records into adjustments, and new grants into funds.
func (s *shop) publish() {
	if s.nowUS < s.store.downUntilUS {
		return
	}
	p := s.position(s.records(false))
	funds := rules.Funds{Reached: max(s.left(p), 0)}
	for _, g := range s.grants {
		funds.Granted += g.amount
	}
	if funds.Granted != s.funds.Granted {
		s.setFunds(funds)
	}
	s.version++
	balance := enforcer.AdjustmentOf(rules.BalanceQuota("USD"), "contoso", rules.UTC, s.nowUS)
	balance.Limit, balance.Reached = allocator.BalanceLimit(s.funds.Granted, s.funds.Reached), s.reached
	balance.Extra, balance.Counted, balance.Version = s.left(p)+p.gate, p.gate, s.version
	// Gateways may still give away tokens that the books have counted as free already, so their price is kept back.
	booksFree := max(s.included-p.tokens, 0)
	gateFree := max(s.included+s.allowance.ExtraAt(s.nowUS)-p.free, booksFree)
	balance.Extra -= cost(p.tokens+gateFree-s.included) - cost(p.tokens-s.included)
	for _, g := range s.grants {
		if g.endUS > s.nowUS && g.endUS != allocator.Never {
			later := allocator.LaterExtra{FromUS: g.endUS, Extra: balance.Extra}
			for j, other := range s.grants {
				if other.endUS > s.nowUS && other.endUS <= g.endUS {
					later.Extra -= p.unused[j]
				}
			}
			balance.Later = append(balance.Later, later)
		}
	}
	slices.SortFunc(balance.Later, func(a, b allocator.LaterExtra) int { return cmp.Compare(a.FromUS, b.FromUS) })
	s.store.adjustments = []allocator.Adjustment{balance}
	for _, q := range s.snapshot.Standing(rules.NamedPrincipal("contoso", "", ""), s.nowUS).Tariff.Allowances {
		allowance := enforcer.AdjustmentOf(q, "contoso", rules.UTC, s.nowUS)
		allowance.Extra, allowance.Counted, allowance.Version = p.free+gateFree-s.included, p.free, s.version
		for _, step := range append([]allocator.LaterExtra{{Extra: balance.Extra}}, balance.Later...) {
			if step.Extra < p.gate { // from then on the balance cannot pay for them
				allowance.Later = []allocator.LaterExtra{{FromUS: step.FromUS, Extra: p.free + booksFree - s.included}}
				break
			}
		}
		s.allowance, s.store.adjustments = allowance, append(s.store.adjustments, allowance)
	}
	o, written := s.owner, s.store.adjustments // an owner that has been replaced hears no more
	s.after(s.random.Int64N(s.adjustmentLagUS), func() {
		for _, a := range written {
			if !o.dead {
				o.shards[a.Shard()].Adjust(a, s.nowUS)
				o.save(a.Shard())
			}
		}
	})
}

func (s *shop) setFunds(funds rules.Funds) {
	s.funds, s.reached = funds, max(s.reached, funds.Reached)
	body, err := json.Marshal(rules.Tenant{Plan: rules.PlanList{{Plan: "p"}}, Funds: map[string]rules.Funds{"USD": funds}})
	if err != nil {
		s.t.Fatal(err)
	}
	snapshot, err := s.snapshot.Apply(s.snapshot.Number()+1, []rules.Object{{Kind: rules.KindTenant, ID: "contoso", Body: body}})
	if err != nil {
		s.t.Fatal(err)
	}
	s.snapshot = snapshot
	for _, n := range s.nodes {
		s.after(max(n.cutUntilUS-s.nowUS, 0)+s.random.Int64N(s.snapshotLagUS), func() {
			if !n.dead && n.enforcer.Snapshot().Number() < snapshot.Number() {
				n.enforcer.SetSnapshot(snapshot)
				s.stepIfKicked(n)
			}
		})
	}
}
