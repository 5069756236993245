package simulate

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/schemas"
)

var prepaidRuns = flag.Uint64("prepaid-runs", 20, "how many seeds TestNoFaultOverdrawsABalance tries")

// trade runs 40 s of requests, top-ups and faults, and counts the requests by their verdicts.
func trade(t *testing.T, seed uint64, verdicts map[schemas.Verdict]int) *shop {
	const span = 40 * time.Second
	random, scenario := rand.New(rand.NewPCG(seed, 3)), faulty(seed)
	s := newShop(t, scenario.Nodes, random.Int64N(2)*random.Int64N(50_000), scenario.Network, seed)
	s.adjustmentLagUS, s.snapshotLagUS = 1+random.Int64N(3*secondUS), 1+random.Int64N(3*secondUS)
	s.schedule(scenario.Faults, span)

	requests, largest := 100<<random.IntN(4), int64(100)<<random.IntN(8)
	within := func() int64 { return random.Int64N(span.Microseconds()) }
	for range requests {
		most, node := 1+random.Int64N(largest>>random.IntN(6)), random.IntN(len(s.nodes))
		used := [...]int64{most, random.Int64N(most), random.Int64N(most), most / 20, -1}[random.IntN(5)]
		lasting := time.Duration(random.Int64N(int64(scenario.Faults.Lasting + 50*time.Millisecond)))
		s.after(within(), func() { s.call(node, most, used, lasting, func(o Outcome) { verdicts[o.Verdict]++ }) })
	}
	// The grants come to about half of what the requests would use.
	topUps := 1 + random.IntN(5)
	for i := range topUps {
		atUS := min(int64(i), 1) * within()
		for range 1 + random.IntN(2) {
			tokens, ends := 1+random.Int64N(int64(requests)*largest/20/int64(topUps)), random.IntN(5)
			lastsUS := within() / 2
			s.after(atUS+random.Int64N(10_000), func() {
				this := len(s.grants)
				if ends == 0 {
					s.topUp(tokens, s.nowUS+lastsUS)
				} else if s.topUp(tokens, allocator.Never); ends == 1 { // it is taken back
					s.after(lastsUS, func() { s.grants[this].endUS = s.nowUS; s.publish() })
				}
			})
		}
	}
	s.sleep(span)
	s.network.Loss, s.network.Repeats, s.store.doubt = 0, 0, 0
	s.sleep(span/2 + time.Duration(honourUS)*time.Microsecond)
	if random.IntN(2) == 0 {
		s.topUp(largest*10, allocator.Never)
	}
	return s
}

func TestNoFaultOverdrawsABalance(t *testing.T) {
	verdicts := map[schemas.Verdict]int{}
	var granted, honoured, mostLeft int64
	leastSpent, emptied := 1.0, 0
	for seed := range *prepaidRuns {
		denied := verdicts[schemas.Deny]
		s := trade(t, seed, verdicts)
		if verdicts[schemas.Deny] > denied {
			emptied++
		}
		had := s.left(s.position(s.records(true)))
		// The books free what the gate charged too much, and a refusal sets off a recount.
		for idle := 0; idle < 2; s.sleep(10 * time.Second) {
			if idle++; s.buyAll(max(had/dearToken/3, 1), s.random.IntN(len(s.nodes)), s.random.IntN(len(s.nodes))) > 0 {
				idle = 0
			}
		}
		p := s.position(s.records(true))
		left := s.left(p)
		if p.overdrawn > 0 || left >= dearToken {
			t.Errorf("seed %d overdrew %d ticks, and left %d of %d", seed, p.overdrawn, left, had)
		}
		granted, honoured, mostLeft = granted+s.funds.Granted, honoured+p.honoured, max(mostLeft, left)
		if had >= 1000*dearToken {
			leastSpent = min(leastSpent, 1-float64(left)/float64(had))
		}
	}
	t.Logf("requests: %v; %d runs refused some for want of money; %.3f%% of all grants was drawn just after their end", verdicts, emptied, 100*float64(honoured)/float64(granted))
	t.Logf("at most %d ticks could not be spent, where a token costs %d; of a balance of 1,000 tokens or more, at least %.4f%% could", mostLeft, dearToken, 100*leastSpent)
	if emptied < int(*prepaidRuns)/3 {
		t.Error("too few runs came near enough to an empty balance to test it")
	}
}

func quietShop(t *testing.T, nodes int, included int64) *shop {
	return newShop(t, nodes, included, DefaultNetwork(), 1)
}

func (s *shop) wantTokens(what string, got, least, most int64) {
	s.t.Helper()
	s.want(what, int(got), int(least), int(most))
}

func TestIncludedTokensAreServedWithNoBalance(t *testing.T) {
	s := quietShop(t, 3, 1000)
	s.wantTokens("with no grant", s.buyAll(64, s.all()...), 1000, 1000)
	s.topUp(100, allocator.Never)
	s.sleep(10 * time.Millisecond)
	s.wantTokens("after a top-up", s.buyAll(64, s.all()...), 100, 100)
}

func TestATopUpIsUsableAtOnceWhereItWasRefused(t *testing.T) {
	s := quietShop(t, 5, 0)
	s.snapshotLagUS = 60 * secondUS
	for range 3 {
		s.buyAll(1, s.all()...)
		s.topUp(50, allocator.Never)
		s.sleep(5 * time.Millisecond)
		for node := range s.nodes {
			if !s.buy(node, 10) {
				t.Fatalf("node %d: %+v", node, s.last)
			}
		}
	}
}

func TestABalanceHasAStandbyAfterEachTopUp(t *testing.T) {
	s := quietShop(t, 2, 0)
	s.adjustmentLagUS = 200_000
	for _, tokens := range []int64{100_000, 8000, 80, 8000} {
		s.topUp(tokens, allocator.Never)
		s.begin(0, 1, 0, 0) // it may hear of the grant before the allocator does
		s.sleep(5 * time.Second)
		end := outages["of the allocator"](s.rig)
		s.sleep(2 * time.Second)
		first, second := s.buyAll(tokens/16, 0), s.buyAll(tokens/16, 1)
		s.wantTokens("on one node in an outage", min(first, second), tokens/4/2, tokens*45/100/2)
		end()
		s.sleep(15 * time.Second)
		s.wantTokens("in all", first+second+s.buyAll(tokens/16, 0, 1), tokens, tokens)
		s.sleep(5 * time.Second)
	}
}

func TestASilentNodeHoldsBackItsShareOfOneTopUp(t *testing.T) {
	s := quietShop(t, 4, 0)
	s.nodes[3].cutUntilUS = s.nowUS + 3600*secondUS
	var bought int64
	for range 10 {
		s.topUp(10_000, allocator.Never)
		s.sleep(time.Second)
		bought += s.buyAll(1024, 0, 1, 2)
		s.sleep(5 * time.Second)
	}
	s.wantTokens("held back", 100_000-bought, 1, 11_000*45/100/4)
}

func TestANodeThatIsAheadOfItsAllocatorOverdrawsNothing(t *testing.T) {
	s := quietShop(t, 2, 0)
	s.adjustmentLagUS = 1 << 50
	s.topUp(1000, allocator.Never)
	var bought int64
	for range 20 {
		s.sleep(15 * time.Second)
		s.nodes[0].cutUntilUS = s.nowUS + 5*secondUS
		bought += s.buyAll(16, 0)
	}
	s.wantTokens("from its standby, again and again", bought, 1, 450)
}

func TestAnEndedGrantIsTakenFromEveryNode(t *testing.T) {
	for _, dormant := range []bool{true, false} {
		s := quietShop(t, 2, 0)
		endUS := s.nowUS + 30*secondUS
		s.topUp(100_000, endUS)
		s.sleep(time.Second)
		s.adjustmentLagUS = 1 << 50 // the books say no more
		for !dormant && s.nowUS < endUS {
			s.buy(0, 10)
			s.sleep(200 * time.Millisecond)
		}
		s.RunUntil(endUS + secondUS + 50_000)
		outages["of the network"](s.rig)
		s.wantTokens("from leases and the standby", s.buyAll(16, 0, 1), 0, 0)
	}
}

func TestALargeReservationGetsTheOtherNodesTokens(t *testing.T) {
	s := quietShop(t, 4, 0)
	s.topUp(10_000, allocator.Never)
	s.sleep(time.Second)
	s.buy(0, 6000)
	for range 10 {
		for node := range 3 {
			s.begin(node, 100, 10, 0)
		}
	}
	if s.buy(3, 3701) || s.last.Verdict != schemas.Deny || s.last.Limits[0].Remaining != 3700*dearToken {
		t.Errorf("one token too many: %+v", s.last)
	}
	s.sleep(2 * time.Second)
	for range 10 {
		for node := range 3 {
			s.begin(node, 100, 10, 0)
		}
	}
	if !s.buy(3, 3400) {
		t.Errorf("all that is left: %+v", s.last)
	}
}

func TestWhatOneNodeSettlesLowerIsAtOnceAnothers(t *testing.T) {
	s := quietShop(t, 3, 0)
	s.topUp(1000, allocator.Never)
	s.sleep(time.Second)
	for i := range int64(100) {
		if !s.begin(int(i), 1000-i, 1, 0) {
			t.Fatalf("request %d: %+v", i, s.last)
		}
	}
}

func TestAGatewayKilledInMidStreamLeavesNoReservation(t *testing.T) {
	for name, kill := range map[string]func(*Fleet, int){"crashed": (*Fleet).crashNode, "replaced": (*Fleet).killNode, "lost with its disk": (*Fleet).loseNode} {
		for _, onStandby := range []bool{false, true} {
			s := quietShop(t, 2, 0)
			s.topUp(10_000, allocator.Never)
			if s.sleep(time.Second); onStandby {
				s.nodes[0].cutUntilUS = s.nowUS + 2*secondUS
			}
			if !s.begin(0, 1000, 1000, time.Minute) || !s.begin(1, 2000, 500, 5*time.Minute) {
				t.Fatalf("%s: %+v", name, s.last)
			}
			kill(s.Fleet, 0)
			s.sleep(30 * time.Second)
			bought := s.buyAll(1024, 0, 1)
			s.sleep(15 * time.Second)
			s.wantTokens(name+", beside a stream that goes on", bought+s.buyAll(1024, 0, 1), 8000, 8000)
			s.sleep(5 * time.Minute)
			s.wantTokens(name+", after that stream", s.buyAll(1024, 0, 1), 1500, 1500)
		}
	}
}

func TestABalanceThatWasUsedBeforeTheFleetBeganIsNotGivenAgain(t *testing.T) {
	s := quietShop(t, 2, 0)
	s.topUp(10_000, allocator.Never)
	s.sleep(time.Second)
	s.buy(0, 3000)
	s.sleep(15 * time.Second)
	s.killAllocator()
	clear(s.store.saved[s.store.adjustments[0].Shard()])
	s.sleep(2 * time.Second)
	s.wantTokens("left", s.buyAll(1024, 0, 1), 7000, 7000)
}

func TestCountsOfMoneyDoNotOverflow(t *testing.T) {
	const mostAtOnce = schemas.MaxQuantity / dearToken
	s := quietShop(t, 2, 0)
	s.topUp(499*mostAtOnce, allocator.Never)
	s.sleep(time.Second)
	end := outages["of the network"](s.rig)
	var fromStandby int64
	for s.buy(0, mostAtOnce) && fromStandby < 499 {
		fromStandby++
	}
	s.wantTokens("the largest requests in an outage", fromStandby, 499/4/2, 499*45/100/2)
	end()
	s.sleep(15 * time.Second)
	// Each wave takes most of the balance and gives it back, so the lease's counts pass 2^60.
	for wave := range 8 {
		for range 300 {
			if !s.begin(0, mostAtOnce, 0, 5*time.Second) {
				t.Fatalf("wave %d: %+v", wave, s.last)
			}
		}
		s.sleep(6 * time.Second)
	}
}

func TestARefundOfARateIsNoSecondBurst(t *testing.T) {
	r := newRig(t, 1, plan("{meter: tokens, rate: 1000, per: 10s}")+"services: {s: {routes: [{api: /, meters: {tokens: {header: X-Tokens, reserve: 500}}}]}}")
	r.want("that each give back all at once", r.inTurn(20, "/"), 20, 20)
	r.sleep(2 * time.Second)
	r.hold = 20 * time.Second
	r.want("long ones that will use nothing", r.inTurn(5, "/"), 2, 2)
	r.sleep(19 * time.Second)
	r.want("when the bucket is full again", r.inTurn(5, "/"), 2, 2)
	r.sleep(2 * time.Second)
	r.want("after the first have ended", r.inTurn(5, "/"), 0, 0)
}
