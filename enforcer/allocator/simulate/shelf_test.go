package simulate

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
)

// A 32nd of a node's share of rareCeiling is two requests.
const rareCeiling = 24_000

func rareRules(ceiling int) string {
	return plan("{ceiling: 100000000, per: month}") + fmt.Sprintf(`
services: {s: {routes: [{api: /rare}, {api: /}]}}
rules: {rare: {scope: {service: s, api: /rare, tenant: '*'}, limit: {ceiling: %d, per: month}, mode: ENFORCE}}`, ceiling)
}

// newShelves returns a crowd in which each node has shelved a debt on the ceiling of /rare, and what has been used of that.
func newShelves(t *testing.T) (_ crowd, used int) {
	r := newRig(t, 100, rareRules(rareCeiling))
	r.keepStandby()
	r.keepRecords()
	r.sleep(2 * time.Second)
	c := crowd{r}
	used = c.inTurn(1, "/rare") // nodes spend no ceiling first that is smaller than all that the shard has seen
	c.flood(0, 3*time.Second)
	used += c.inTurn(200, "/rare")
	c.flood(0, 13*time.Second)
	c.want("nodes that owe", c.owingRare(), 100, 100)
	return c, used
}

func (c crowd) owingRare() (nodes int) {
	for _, n := range c.nodes {
		for _, debt := range n.journal.debts {
			if debt.Size <= rareCeiling {
				nodes++
			}
		}
	}
	return nodes
}

// useUpRare has only the last node meet the ceiling, so that no request brings up another's debt.
func (c crowd) useUpRare() (allowed int) {
	for range 4 { // each refusal may set off a recount
		for ; c.ask(len(c.nodes)-1, "/rare"); allowed++ {
			c.sleep(100 * time.Microsecond)
		}
		c.sleep(10 * time.Second)
	}
	return allowed
}

func (c crowd) setRare(ceiling int) {
	c.snapshot = compile(c.t, 2, rareRules(ceiling))
	for _, n := range c.nodes {
		n.enforcer.SetSnapshot(c.snapshot)
		c.stepIfKicked(n)
	}
}

func TestShelvedDebtsCountAndLeaveAllOfACeilingToBeUsed(t *testing.T) {
	someNodes := func(fault func(crowd, int)) func(crowd) {
		return func(c crowd) {
			for node := range 10 {
				fault(c, node)
			}
			c.flood(0, 16*time.Second)
		}
	}
	for name, fault := range map[string]func(crowd){
		"no fault":           func(crowd) {},
		"an allocator dies":  func(c crowd) { c.killAllocator(); c.flood(0, 3*time.Second) },
		"nodes crash":        someNodes(crowd.crashNode),
		"nodes die for good": someNodes(crowd.killNode),
		"nodes die with their allocator": func(c crowd) {
			c.sleep(10 * time.Second)
			c.handOver() // so that the store has their last calls
			c.sleep(time.Second)
			c.killAllocator()
			someNodes(crowd.killNode)(c)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, used := newShelves(t)
			fault(c)
			c.want("admitted", used+c.useUpRare(), rareCeiling, rareCeiling)
		})
	}
}

func TestNoFaultExceedsACeilingWithShelvedDebts(t *testing.T) {
	for seed := range *faultRuns / 100 {
		c, used := newShelves(t)
		c.random = rand.New(rand.NewPCG(seed, 0))
		c.network.Loss, c.network.Repeats = 0.05*c.random.Float64(), 0.1*c.random.Float64()
		some := func() int { return c.random.IntN(3) }
		c.schedule(Faults{
			Restarts: some(), Handovers: some(), Splits: some(), Partitions: some(), Outages: some(),
			Deaths: 5 * some(), Crashes: 5 * some(), Doubt: 0.3 * c.random.Float64(),
		}, 50*time.Second)
		for range 3 {
			used += c.inTurn(c.random.IntN(150), "/rare")
			c.flood(0, 14*time.Second)
		}
		if used += c.useUpRare(); used > rareCeiling || used < rareCeiling*95/100 {
			t.Errorf("seed %d admitted %d", seed, used)
		}
	}
}

func TestALoweredCeilingHasItsShelvedDebtsReportedAtOnce(t *testing.T) {
	c, used := newShelves(t)
	used += c.inTurn(10, "/rare") // these debts are off the shelves again
	c.setRare(250)
	c.sleep(50 * time.Millisecond)
	c.want("nodes that owe", c.owingRare(), 0, 0)
	c.want("admitted", used+c.useUpRare(), 250, 250)
}

func TestADeadNodesShelvedDebtsCountAgainstACeilingThatIsLoweredLater(t *testing.T) {
	c, used := newShelves(t)
	c.sleep(10 * time.Second)
	for node := range 10 {
		c.killNode(node)
	}
	c.setRare(250)
	c.sleep(20 * time.Second)
	c.want("admitted", used+c.useUpRare(), 250, 250)
}

func TestShelvedDebtsHideNoLostRecords(t *testing.T) {
	c, used := newShelves(t)
	for range 100 { // enough for a lease, so that all are reported or held
		if c.ask(0, "/rare") {
			used++
		}
	}
	c.sleep(10 * time.Millisecond)
	n := c.endNode(0)
	c.loseStream(n)
	c.startAfresh(0, n)
	c.flood(0, 25*time.Second)
	c.want("unrecorded", c.unrecorded(), 100, 500)
	c.want("admitted", used+c.useUpRare(), rareCeiling-200, rareCeiling)
}

func TestARestoredStoreAllowsForShelvedDebtsThatWerePaidSinceItsBackup(t *testing.T) {
	c, used := newShelves(t)
	backup, backupUS := c.store, c.nowUS
	for i := range backup.saved {
		backup.saved[i], backup.rights[i] = maps.Clone(backup.saved[i]), maps.Clone(backup.rights[i])
	}
	c.sleep(2 * time.Minute)
	c.want("nodes that owe, in a fleet that has gone quiet", c.owingRare(), 0, 0)
	c.stop(c.owner)
	backup.fence = c.store.fence
	c.store = backup
	c.owner = c.newOwner()
	for i := allocator.RegionShards; i < allocator.Shards; i++ {
		c.owner.shards[i].Rebuild(c.charges(nil, backupUS, c.nowUS), c.nowUS, c.nowUS)
	}
	for _, n := range c.nodes {
		c.connect(n, c.owner)
	}
	c.sleep(time.Second)
	c.want("admitted", used+c.useUpRare(), rareCeiling, rareCeiling)
}

func TestANodeWithShelvedDebtsStopsCleanlyOrServesItsShare(t *testing.T) {
	c, _ := newShelves(t)
	c.flood(0, 55*time.Second)
	c.want("nodes that owe after a minute", c.owingRare(), 100, 100)

	n := c.nodes[0]
	n.leases.Leave(c.nowUS)
	c.stepIfKicked(n)
	c.sleep(200 * time.Millisecond)
	c.want("what a stopping node owes", n.leases.Status(c.nowUS).Owing+len(n.journal.rights)+len(n.journal.debts), 0, 0)

	c.stop(c.owner)
	served := 0
	for c.ask(1, "/rare") {
		served++
	}
	c.want("served in an outage", served, rareCeiling/4/100, rareCeiling/3/100)
}
