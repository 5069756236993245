package enforcer

import (
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/internal/shed"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// service is the load on a service that has a capacity. It passes from one
// snapshot to the next. Its lock is taken after those of shards.
type service struct {
	mu         sync.Mutex
	controller shed.Controller
	// gauge is nil unless the node is one of a fleet. The controller still has the whole capacity then,
	// because it reacts at once, while the fleet's level takes a second or two.
	gauge *allocator.Gauge
}

// servicesOf returns the snapshot's services that have a capacity, with the load that they had.
func (e *Enforcer) servicesOf(snapshot *rules.Snapshot, last map[string]*service) map[string]*service {
	services := map[string]*service{}
	for name, source := range snapshot.Services() {
		c := source.Capacity
		if c == nil {
			continue
		}
		s := last[name]
		if s == nil {
			s = new(service)
		}
		per, _ := c.Per.Duration() // the snapshot has validated it
		var gauge *allocator.Gauge
		if e.leases != nil {
			gauge = e.leases.Gauge(name, c.Concurrency, float64(c.Rate)/max(per.Seconds(), 1e-6))
		}
		s.mu.Lock()
		s.gauge = gauge
		s.controller.SetCapacity(shed.Capacity{
			Concurrency: c.Concurrency, Rate: c.Rate, PerUS: per.Microseconds(), QueueDelayUS: time.Duration(c.QueueDelay).Microseconds(),
		})
		s.mu.Unlock()
		services[name] = s
	}
	if e.leases != nil {
		e.leases.KeepGauges(func(name string) bool { return services[name] != nil })
	}
	return services
}

// ShedLevels says how deep the shedding of each service that has a capacity goes at the time now,
// from 0 to 3. At 1.25 all free requests are shed, and a quarter of the paid ones.
func (e *Enforcer) ShedLevels(now time.Time) map[string]float64 {
	levels := map[string]float64{}
	for name, s := range e.inForce.Load().services {
		s.mu.Lock()
		levels[name] = s.controller.LevelAt(now.UnixMicro())
		s.mu.Unlock()
	}
	return levels
}

func (d *Decision) shedTier() shed.Tier {
	switch d.standing.Terms.Tier {
	case schemas.Enterprise:
		return shed.Enterprise
	case schemas.Paid:
		return shed.Paid
	}
	return shed.Free
}

// admit takes a request that fits its limits. It sheds it if the service has no room, and otherwise counts it as in flight.
func (s *service) admit(d *Decision) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fleetHasRoom := s.gauge == nil || s.gauge.Ask(int(d.shedTier()), d.decidedUS)
	if wait, ok := s.controller.Ask(d.shedTier(), fleetHasRoom, d.decidedUS); !ok && !d.snapshot.EnforceOff() {
		d.Verdict, d.Scope, d.Policy, d.RetryAfter = schemas.Shed, schemas.ScopeOverload, PolicyCapacity, wait
		return
	}
	if s.controller.Start(d.shedTier()); s.gauge != nil {
		s.gauge.Start(d.decidedUS)
	}
	d.served, d.answered = s, false
}

func (s *service) answered(d *Decision, nowUS int64, served bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.controller.Answered(d.shedTier(), shed.Answer{Route: d.endpoint.ID.Lo, WaitedUS: max(nowUS-d.decidedUS, 0), Served: served}, nowUS)
	d.answered = true
}

// end takes the request out of the load. r is its record, or nil.
func (s *service) end(d *Decision, r *schemas.Record) {
	if !d.answered {
		s.answered(d, d.decidedUS, false)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.controller.End(d.shedTier()); s.gauge != nil {
		s.gauge.End(d.endUS(r))
	}
	d.served = nil
}
