package allocator

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	tiers = 3 // free, paid, enterprise
	milli = 1000
)

// Gauge is a node's traffic to a service, and the level at which the fleet sheds it.
// A capacity is not split among the nodes, since a small share of it is often full by
// chance. Each node instead sheds the same fraction of the same tier.
type Gauge struct {
	node *Node
	link *link

	mu      sync.Mutex
	load    Load // whole requests since fromUS
	fromUS  int64
	running int64
	busyUS  int64 // the integral of running, up to atUS
	atUS    int64
	told    bool // the last report had some traffic

	level   int64
	heardUS int64
	dither  uint64
}

// Gauge returns the gauge of a service, which is reported from now on. A bound of 0 is none.
func (n *Node) Gauge(service string, concurrency int64, perSecond float64) *Gauge {
	k := &n.links[shardOf(rules.ID(xxh3.HashString128(service)), Rate)]
	k.mu.Lock()
	defer k.mu.Unlock()
	g := k.gauge(service)
	if g == nil {
		g = &Gauge{node: n, link: k, load: Load{Service: service}, dither: xxh3.HashString(n.name)}
		k.gauges = append(k.gauges, g)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.load.Concurrency, g.load.PerSecond = concurrency*milli, int64(min(math.Ceil(perSecond*milli), maxAmount))
	return g
}

// KeepGauges stops the reports of the services that keep does not want.
func (n *Node) KeepGauges(keep func(service string) bool) {
	for i := range RegionShards {
		k := &n.links[i]
		k.mu.Lock()
		k.gauges = slices.DeleteFunc(k.gauges, func(g *Gauge) bool { return !keep(g.load.Service) })
		k.mu.Unlock()
	}
}

func (k *link) gauge(service string) *Gauge {
	if i := slices.IndexFunc(k.gauges, func(g *Gauge) bool { return g.load.Service == service }); i >= 0 {
		return k.gauges[i]
	}
	return nil
}

// Ask counts a request of a tier, from 0 for free, and reports whether the fleet's level lets it in.
func (g *Gauge) Ask(tier int, nowUS int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	// The link's lock cannot be taken here, since the caller may hold it. If a concurrent Step overwrites this
	// time, the next request sets it again.
	if g.link.nextUS.CompareAndSwap(Never, nowUS) {
		g.node.kicks.Raise()
	}
	if !g.busy() {
		g.fromUS, g.atUS = nowUS, nowUS
	}
	g.load.Asked[tier]++
	part := g.level - int64(tier)*milli
	if part <= 0 || since(g.heardUS, nowUS) > silenceUS {
		return true
	}
	g.dither += 0x9E3779B97F4A7C15 // steps of the golden ratio spread more evenly than chance
	return int64(g.dither>>32*milli>>32) >= part
}

// Start counts a request that is served.
func (g *Gauge) Start(nowUS int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.integrate(nowUS)
	g.load.Served++
	g.running++
}

// End counts its end.
func (g *Gauge) End(nowUS int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.integrate(nowUS)
	g.running--
}

func (g *Gauge) integrate(nowUS int64) {
	if elapsedUS := since(g.atUS, nowUS); elapsedUS > 0 {
		g.busyUS, g.atUS = g.busyUS+g.running*min(elapsedUS, silenceUS), nowUS
	}
}

func (g *Gauge) hear(level, nowUS int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.level, g.heardUS = level, nowUS
}

// busy reports whether the gauge has anything to report. The caller holds mu.
func (g *Gauge) busy() bool { return g.running > 0 || g.load.Asked != [tiers]int64{} || g.told }

func (g *Gauge) isBusy() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.busy()
}

func (g *Gauge) report(nowUS int64) Load {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.integrate(nowUS)
	// A batch that comes early must not make a few requests look like a flood.
	load, elapsedUS := g.load, min(max(since(g.fromUS, nowUS), batchUS/2), silenceUS)
	for tier := range load.Asked {
		load.Asked[tier] = load.Asked[tier] * milli * secondUS / elapsedUS
	}
	load.Served, load.InFlight = load.Served*milli*secondUS/elapsedUS, g.busyUS*milli/elapsedUS
	g.told = load.Asked != [tiers]int64{} || load.InFlight > 0
	g.load.Asked, g.load.Served, g.busyUS, g.fromUS = [tiers]int64{}, 0, 0, nowUS
	return load
}

// service is the fleet's traffic to a service.
type service struct {
	reports map[*peer]report
	total   Load
	// latency is the seconds that a request takes when it does not queue.
	latency  float64
	shedding bool
}

type report struct {
	Load
	heardUS int64
}

func (s *Shard) serveLoad(p *peer, load *Load, nowUS int64) Level {
	svc := s.services[load.Service]
	if svc == nil {
		svc = &service{reports: map[*peer]report{}}
		s.services[strings.Clone(load.Service)] = svc
	}
	svc.add(svc.reports[p].Load, -1)
	svc.add(*load, 1)
	svc.total.Concurrency, svc.total.PerSecond = load.Concurrency, load.PerSecond
	svc.reports[p] = report{Load{Asked: load.Asked, Served: load.Served, InFlight: load.InFlight}, nowUS}
	return Level{load.Service, int64(svc.level() * milli)}
}

func (svc *service) add(load Load, sign int64) {
	for tier, n := range load.Asked {
		svc.total.Asked[tier] += sign * n
	}
	svc.total.Served += sign * load.Served
	svc.total.InFlight += sign * load.InFlight
}

// measuredLatency follows from Little's law.
func (svc *service) measuredLatency() float64 {
	return float64(svc.total.InFlight) / float64(max(svc.total.Served, milli))
}

// tick reports whether any node still serves the service.
//
// An overloaded service queues, which makes requests slow without making it any
// weaker. So the latency falls at once, and rises by a little each second: by
// more while shedding has not brought the service down to its capacity.
func (svc *service) tick(nowUS int64) bool {
	for p, r := range svc.reports {
		if nowUS-r.heardUS >= silenceUS {
			svc.add(r.Load, -1)
			delete(svc.reports, p)
		}
	}
	rise := 1.05
	switch {
	case !svc.shedding:
		rise = 2
	case svc.total.InFlight > svc.total.Concurrency*5/4:
		rise = 1.25
	}
	if measured := svc.measuredLatency(); measured > 0 {
		svc.latency = min(measured, cmp.Or(svc.latency*rise, measured))
	}
	return len(svc.reports) > 0
}

// level lets in the tiers from the top, until they fill the capacity.
func (svc *service) level() float64 {
	room := math.Inf(1) // requests a second
	if svc.total.PerSecond > 0 {
		room = float64(svc.total.PerSecond) / milli
	}
	if latency := min(svc.latency, svc.measuredLatency()); svc.total.Concurrency > 0 && latency > 0 {
		room = min(room, float64(svc.total.Concurrency)/milli/latency)
	}
	// A second's arrivals pass their mean now and then, by some multiples of its square root.
	chance, asked := 2*math.Sqrt(room)+1, svc.total.Asked
	svc.shedding = float64(asked[0]+asked[1]+asked[2])/milli > room+chance
	if !svc.shedding {
		return 0
	}
	for tier := tiers - 1; tier >= 0; tier-- {
		demand, slack := float64(asked[tier])/milli, chance*float64(tier)
		if demand > 0 && demand > room+slack {
			return float64(tier) + 1 - max(room, 0)/demand
		}
		room -= demand
	}
	return 0
}
