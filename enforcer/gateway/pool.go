package gateway

// This file spreads a service's requests among its upstreams, and keeps them from those that are dead.
// Health is learned from requests alone: nothing else is ever sent.

import (
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// An upstream that takes requests is dead after so many in a row have had no whole answer.
	failuresToDie = 3
	// A dead upstream gets one request after each pause. The pauses double.
	firstDeadPause, longestDeadPause = time.Second, 10 * time.Second
	// deadReportedFor is how long after its last try a dead upstream is reported. It may have recovered since.
	deadReportedFor = 5 * time.Minute
)

// pool is a service's upstreams.
type pool struct {
	upstreams []*upstream
	turn      atomic.Uint64
}

// upstreamSet has a bit for each of a pool's upstreams, of which there are at most [rules.MaxUpstreams].
type upstreamSet uint64

// pick returns the next upstream that has not been tried, and adds it to those. It is a dead one only
// if that is due a request, or if no other is left. Once all have been tried, it is nil.
func (p *pool) pick(over protocol, tried *upstreamSet) *upstream {
	n := uint64(len(p.upstreams))
	var first uint64
	if n > 1 {
		first = p.turn.Add(1) - 1
	}
	for _, deadToo := range [...]bool{false, true} {
		for skipped := range n {
			i := (first + skipped) % n
			if u := p.upstreams[i]; *tried&(1<<i) == 0 && (deadToo || u.takesRequest(over)) {
				if *tried |= 1 << i; skipped > 0 && !deadToo {
					p.turn.Add(skipped) // or the one after a dead upstream would get its share too
				}
				return u
			}
		}
	}
	return nil
}

type upstream struct {
	gateway *Gateway
	service string
	url     *url.URL
	// health is apart for each protocol. Many servers speak only one, and a client must not get them skipped by using the other.
	health    [protocolCount]health
	idleLimit idleLimit
}

type health struct {
	dead     atomic.Bool
	inARow   atomic.Int64  // failures since the last whole answer
	failures atomic.Uint64 // ever
	answered atomic.Bool   // ever

	mu          sync.Mutex
	pausedSince time.Time
	pause       time.Duration
}

func (h *health) used() bool { return h.answered.Load() || h.failures.Load() > 0 }

// name is the URL's scheme and host. The rest may have a secret in it.
func (u *upstream) name() string {
	return (&url.URL{Scheme: u.url.Scheme, Host: u.url.Host}).String()
}

func (u *upstream) takesRequest(over protocol) bool {
	h := &u.health[over]
	if !h.dead.Load() {
		return true
	}
	now := u.gateway.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if now.Sub(h.pausedSince).Abs() < h.pause {
		return false
	}
	h.pausedSince, h.pause = now, min(2*h.pause, longestDeadPause)
	return true
}

// answered notes the start of a response, whatever its status.
func (u *upstream) answered(over protocol) {
	h := &u.health[over]
	if !h.answered.Load() {
		h.answered.Store(true)
	}
	if h.dead.Load() && h.dead.Swap(false) {
		u.gateway.log.Info("an upstream answers again", "service", u.service, "upstream", u.name(), "protocol", protocolNames[over])
	}
}

// completed notes the end of a whole response.
func (u *upstream) completed(over protocol) {
	if h := &u.health[over]; h.inARow.Load() != 0 {
		h.inARow.Store(0)
	}
}

// failed notes a request that got no whole response. It may be the request that is at fault, so one proves little.
func (u *upstream) failed(over protocol, cause error) { u.countFailure(over, 1, cause) }

// unreachable notes that no working connection could be made.
func (u *upstream) unreachable(over protocol, cause error) {
	u.countFailure(over, failuresToDie, cause)
}

func (u *upstream) countFailure(over protocol, weight int64, cause error) {
	h := &u.health[over]
	h.failures.Add(1)
	h.mu.Lock()
	defer h.mu.Unlock()
	inARow := h.inARow.Add(weight)
	if inARow < failuresToDie || h.dead.Swap(true) {
		return
	}
	// One that starts its answers and never ends them keeps the pause that it had reached.
	if h.pausedSince = u.gateway.now(); inARow-weight < failuresToDie {
		h.pause = firstDeadPause
	}
	u.gateway.log.Warn("an upstream is taken for dead, and is skipped while the service has another",
		"service", u.service, "upstream", u.name(), "protocol", protocolNames[over], "error", cause)
}

// problem says that the upstream is dead, or is nil. A protocol that it has never answered in
// counts only if it has answered in none, or any client could raise an alarm by using the wrong one.
func (u *upstream) problem() error {
	hasAnswered := u.health[overHTTP].answered.Load() || u.health[overGRPC].answered.Load()
	for over := range protocolCount {
		h := &u.health[over]
		h.mu.Lock()
		recent := u.gateway.now().Sub(h.pausedSince).Abs() < deadReportedFor
		h.mu.Unlock()
		if h.dead.Load() && recent && h.answered.Load() == hasAnswered {
			return fmt.Errorf("the upstream %s of service %q is taken for dead", u.name(), u.service)
		}
	}
	return nil
}

// UpstreamState is what the gateway knows of one upstream of a service.
type UpstreamState struct {
	Service, URL string
	Protocol     string // http or grpc
	Dead         bool
	Failures     uint64 // tries that got no whole response
}

// states describes the protocols that the upstream has been used with, or else HTTP.
func (u *upstream) states() (states []UpstreamState) {
	for over := range protocolCount {
		if h := &u.health[over]; h.used() || over == overHTTP && !u.health[overGRPC].used() {
			states = append(states, UpstreamState{u.service, u.name(), protocolNames[over], h.dead.Load(), h.failures.Load()})
		}
	}
	return states
}
