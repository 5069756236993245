package allocator

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// debts is a journal of only those.
type debts map[Key]int64

func (debts) PutRight(HeldRight) error       { return nil }
func (debts) PutWithdrawal(Withdrawal) error { return nil }
func (d debts) PutDebt(s Spend) error {
	if d[s.Key] = s.Amount; s.Amount == 0 {
		delete(d, s.Key)
	}
	return nil
}

// oneOfMany is a node and one global shard. The replies are made those of a fleet of 500 that spends first,
// so that days of it take seconds.
type oneOfMany struct {
	*Node
	shard         *Shard
	journal       debts
	ceiling       Limit
	replies       []Reply
	nowUS, tickUS int64
	asks          int
}

func newOneOfMany(periodUS int64) *oneOfMany {
	const startUS = 1 << 50
	o := &oneOfMany{Node: NewNode("n", 0), journal: debts{}, ceiling: CeilingLimit(100_000_000, startUS, startUS+periodUS), nowUS: startUS}
	o.shard = NewShard(RegionShards, 1, State{}, o.nowUS, func(_ string, r *Reply) {
		reply := *r
		reply.Grants, reply.Watchlist = slices.Clone(r.Grants), Watchlist{Version: noWatchlist + 1, SpendFirst: true}
		reply.Right.Fraction /= 500
		o.replies = append(o.replies, reply)
	})
	o.KeepStandby(o.journal, Journaled{}, o.nowUS)
	for i := RegionShards + 1; i < Shards; i++ {
		o.links[i].nextUS.Store(Never)
	}
	o.SetSnapshot(1, func(Key, *Subject, int64) int64 { return o.ceiling.Size })
	o.SetOwner(RegionShards, 1, 500, o.nowUS)
	o.sleep(2 * secondUS)
	return o
}

func (o *oneOfMany) sleep(forUS int64) {
	untilUS := o.nowUS + forUS
	for k := &o.links[RegionShards]; k.nextUS.Load() <= untilUS; {
		o.nowUS = max(o.nowUS, k.nextUS.Load())
		o.Step(o.nowUS, func(c *Call) {
			o.asks += len(c.Asks)
			o.shard.Serve("n", c, o.nowUS)
		})
		if o.nowUS-o.tickUS >= minuteUS {
			o.shard.Tick(o.nowUS)
			o.tickUS = o.nowUS
		}
		if change := o.shard.Unsaved(); !change.IsEmpty() {
			o.shard.Saved(change, true, o.nowUS)
		}
		for i := range o.replies {
			o.Hear(&o.replies[i], o.nowUS)
		}
		o.replies = o.replies[:0]
	}
	o.nowUS = untilUS
}

func (o *oneOfMany) spend(tenant int) {
	t := Ticket{Claims: []Claim{{Lease: NewLease(Key{ID: rules.ID{Lo: uint64(tenant)}}, Subject{Policy: "month"}), Limit: o.ceiling, Need: 1}}}
	o.Judge(&t, o.nowUS)
	t.Claims[0].Take = true
	o.Commit(&t, o.nowUS)
}

// charged is what the shard counts as spent of all ceilings.
func (o *oneOfMany) charged() (sum int64) {
	for _, e := range o.shard.dormant {
		sum += e.Amount - e.unspent
	}
	for _, a := range o.shard.active {
		sum += a.spent()
	}
	return sum
}

const monthUS = 31 * 24 * hourUS

func TestAShelfIsBoundedAndAllOfItIsReportedInTheEnd(t *testing.T) {
	for name, c := range map[string]struct {
		begin    func(*oneOfMany)
		withinUS int64
	}{
		"at a stop":       {func(o *oneOfMany) { o.Leave(o.nowUS) }, secondUS},
		"for a roll call": {func(o *oneOfMany) { o.Hear(&Reply{Shard: RegionShards, Fence: 1, RollCall: true}, o.nowUS) }, 65 * secondUS},
		"when idle":       {func(*oneOfMany) {}, idleShelfUS + 2*minuteUS},
		"when lowered": {func(o *oneOfMany) {
			o.SetSnapshot(2, func(Key, *Subject, int64) int64 { return 1000 })
		}, 2 * secondUS},
	} {
		t.Run(name, func(t *testing.T) {
			const tenants = shelfSize + 1000
			o := newOneOfMany(monthUS)
			for tenant := range tenants {
				o.spend(tenant)
				o.sleep(5 * millisecondUS)
			}
			if o.sleep(2 * minuteUS); len(o.journal) != shelfSize || o.asks != tenants-shelfSize || o.Status(o.nowUS).Leases != 0 {
				t.Fatalf("%d debts, after %d asks: %+v", len(o.journal), o.asks, o.Status(o.nowUS))
			}
			c.begin(o)
			if o.sleep(c.withinUS); len(o.journal) != 0 || o.charged() != tenants {
				t.Errorf("%d debts are left, and %d charged", len(o.journal), o.charged())
			}
		})
	}
}

func TestAShelvedDebtIsReportedOnceItIsLargeOrOld(t *testing.T) {
	o := newOneOfMany(monthUS)
	for i := range mostShelved + 1 {
		if o.asks != 0 {
			t.Fatalf("a debt of %d was reported", i)
		}
		o.spend(0)
		o.sleep(2 * minuteUS)
	}
	if o.charged() != mostShelved+1 {
		t.Fatalf("%d was charged", o.charged())
	}

	o.spend(0)
	beganUS := o.nowUS
	o.sleep(2 * minuteUS)
	right := o.shard.allRights[0]
	if right.ShelvedUS != beganUS || right.SinceUS < o.nowUS-renewCallUS-batchUS {
		t.Errorf("with a debt from %d, the right is %+v", beganUS, right.Right)
	}
	for i := range shelfClaims + 1 {
		o.spend(1 + i%1000)
		o.sleep(millisecondUS)
	}
	if o.sleep(2 * minuteUS); o.journal[Key{}] != 0 || right.ShelvedUS == beganUS {
		t.Errorf("the old debt is %d, and the right %+v", o.journal[Key{}], right.Right)
	}
}

func TestAShelvedDebtEndsWithItsCeiling(t *testing.T) {
	o := newOneOfMany(20 * minuteUS)
	o.spend(0)
	if o.sleep(45 * minuteUS); len(o.journal) != 0 || o.asks != 0 {
		t.Errorf("%d debts are left, after %d asks", len(o.journal), o.asks)
	}
}

// BenchmarkShelf gives what ceilings cost once debts grow old as fast as they are made, which takes longer than a whole
// fleet can be simulated. Its node has the traffic of one in simulate's BenchmarkRareKeys, for 12 million requests or 30 days.
// Its shard has every 16th tenant, and none of the 15 most popular, which are the cheapest.
func BenchmarkShelf(b *testing.B) {
	const nodes, keys, keysPerTenant = 500, 1_000_000, 4
	popularity, ours, all := []float64{}, 0.0, 0.0
	for key := range keys {
		if all += 1 / float64(key+1); key/keysPerTenant%RegionShards == RegionShards-1 {
			ours += 1 / float64(key+1)
			popularity = append(popularity, ours)
		}
	}
	for _, perSecond := range []float64{2000, 20_000, 2_000_000} {
		b.Run(fmt.Sprintf("requests=%.0f", perSecond), func(b *testing.B) {
			gapUS := nodes / perSecond * secondUS
			for b.Loop() {
				o, random, requests := newOneOfMany(monthUS), rand.New(rand.NewPCG(1, 1)), 0
				for endUS := o.nowUS + min(int64(12e6*gapUS), 30*24*hourUS); o.nowUS < endUS; requests++ {
					o.sleep(int64(random.ExpFloat64() * gapUS * all / ours))
					key, _ := slices.BinarySearch(popularity, random.Float64()*ours)
					o.spend(key / keysPerTenant)
				}
				b.ReportMetric(float64(o.asks+len(o.journal))/float64(requests), "asks/request") // as if the node then stopped
			}
		})
	}
}
