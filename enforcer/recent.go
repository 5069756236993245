package enforcer

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// recentUS is the length of a window. "Lately" is the present window and the one before.
	recentUS = 5 * 60 * 1_000_000
	// maxSilent is how many successful responses may lack a meter before that counts as a report of 0.
	// A meter that is seldom there would otherwise keep its route to one request at a time.
	maxSilent = 8
)

// recentUse is how much of one meter a route's requests have lately used.
type recentUse struct {
	// most is 0 until the first report, and then at least 1. It holds until endUS, and after that last does.
	most, last atomic.Uint64
	endUS      atomic.Int64

	mu       sync.Mutex
	window   atomic.Int64
	inWindow atomic.Uint64
	silent   atomic.Uint32
}

// bound returns the most that a request has lately used, or the last report if there was none lately.
// It is 0 if there has never been one.
func (u *recentUse) bound(nowUS int64) uint64 {
	if nowUS >= u.endUS.Load() {
		return u.last.Load()
	}
	return u.most.Load()
}

func (u *recentUse) report(used uint64, nowUS int64) {
	used = max(used, 1)
	if u.last.Load() != used {
		u.last.Store(used)
	}
	window := nowUS / recentUS
	if window == u.window.Load() && used <= u.inWindow.Load() {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	switch was := u.window.Load(); window {
	case was, was - 1: // requests end slightly out of order
		u.inWindow.Store(max(u.inWindow.Load(), used))
		u.most.Store(max(u.most.Load(), used))
		window = was
	case was + 1:
		u.most.Store(max(u.inWindow.Swap(used), used))
	default:
		u.inWindow.Store(used)
		u.most.Store(used)
	}
	u.window.Store(window)
	u.endUS.Store((window + 2) * recentUS)
}

// routeState is what an enforcer keeps for one endpoint of a snapshot.
type routeState struct {
	// meters are the endpoint's, and then bytes. recent has an entry for each.
	meters   []rules.RouteField
	recent   []*recentUse
	costings sync.Map // of *rules.Tariff, to its *costing
}

// routeMeter names a meter of a route in every snapshot.
type routeMeter struct {
	route rules.ID
	meter string
}

func (e *Enforcer) routeState(inForce *ruleset, endpoint *rules.Endpoint) *routeState {
	if state, ok := inForce.routes.Load(endpoint); ok {
		return state.(*routeState)
	}
	state := newRouteState(endpoint)
	for _, m := range state.meters {
		recent, _ := e.recent.LoadOrStore(routeMeter{endpoint.ID, m.Name}, new(recentUse))
		state.recent = append(state.recent, recent.(*recentUse))
	}
	inForce.routes.Store(endpoint, state)
	return state
}

func newRouteState(endpoint *rules.Endpoint) *routeState {
	return &routeState{meters: slices.Concat(endpoint.Meters, []rules.RouteField{{Name: schemas.MeterBytes}})}
}

// index returns a meter's place in meters, or -1.
func (s *routeState) index(meter string) int {
	for i := range s.meters {
		if s.meters[i].Name == meter {
			return i
		}
	}
	return -1
}

// learn takes what a request used. A refusal by the service says nothing of what its work comes to.
func (s *routeState) learn(r *schemas.Record) {
	succeeded := r.Status > 0 && r.Status < 400
	for i := range s.meters {
		name, recent := s.meters[i].Name, s.recent[i]
		_, reported := r.Meters[name]
		switch used := meterQuantity(r, name); {
		case reported && (succeeded || used > 0), name == schemas.MeterBytes && succeeded:
			recent.report(used, r.TimeUS)
		case succeeded && recent.last.Load() == 0 && recent.silent.Add(1) >= maxSilent:
			recent.report(0, r.TimeUS)
		}
	}
}
