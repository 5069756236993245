package gateway

// This file gets a request ready for the limits that reserve: it reads a model request's own bounds, and makes a
// request wait where a refusal would soon pass.

import (
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/metering"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// wholeBodyWait bounds the time to send a body that is read before the decision.
	wholeBodyWait = 5 * time.Minute
	// So many bodies of over 1 MiB may be held before their decisions, in all and for one tenant.
	maxLongBodies, maxLongBodiesEach = 16, 4

	// turnWait bounds the wait for a tenant's turn. shortWait bounds that for an allocator, and any
	// wait of a request that another proxy holds, since the snippets wait 2 seconds for an answer.
	turnWait, shortWait = 2 * time.Minute, 1500 * time.Millisecond

	firstPause, longestPause = 2 * time.Millisecond, 100 * time.Millisecond
)

var errNoRoomForBody = errors.New("gateway: too many long bodies are being read")

// readBounds sets a request's maxima from its body, if a limit reserves by them. If the body must be refused, the
// request is still decided, with the least bounds, so that it is counted and recorded like any other.
func (r *response) readBounds(req *http.Request, request *enforcer.Request) {
	g, d := r.x.gateway, &r.x.decision
	g.enforcer.Resolve(request, g.now(), d)
	meters, money := d.Reserving()
	if !meters && !money || d.Endpoint().Usage == "" {
		return
	}
	body := new(watchedBody)
	if req.ContentLength != 0 && req.Body != nil {
		body.watch(req.Body, r.w, r.bodyStall)
		req.Body = body
		defer time.AfterFunc(wholeBodyWait, body.interrupt).Stop()
	}
	bounds, err := metering.Bound(d.Endpoint(), req, money, func() error {
		tenant := d.Tenant
		if !r.waitUntil(r.bodyStall, func() bool { return g.longBodies.take(tenant) }) {
			return errNoRoomForBody
		}
		r.longBodyOf = tenant
		return nil
	})
	if body.disableDeadline(); body.stalled.Load() {
		err = errBodyStalled
	}
	if r.badBody, r.unreadBody = err, r.unreadBody && !body.ended.Load(); err != nil {
		bounds = metering.Least
	}
	request.MaxInput, request.MaxOutput = bounds.Input, bounds.Output
}

// freeLongBody gives up the request's place among the long bodies. Once it has been decided, its tenant's limits bound it.
func (r *response) freeLongBody() {
	if r.longBodyOf != "" {
		r.x.gateway.longBodies.give(r.longBodyOf)
		r.longBodyOf = ""
	}
}

// longBodies bounds the memory of requests that no limit has admitted yet.
type longBodies struct {
	mu       sync.Mutex
	all      int
	byTenant map[string]int
}

func (l *longBodies) take(tenant string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.all == maxLongBodies || l.byTenant[tenant] == maxLongBodiesEach {
		return false
	}
	if l.byTenant == nil {
		l.byTenant = map[string]int{}
	}
	l.all++
	l.byTenant[tenant]++
	return true
}

func (l *longBodies) give(tenant string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all--
	if l.byTenant[tenant]--; l.byTenant[tenant] == 0 {
		delete(l.byTenant, tenant)
	}
}

// decideAgain decides a request again, for a bounded time, while it lacks only its turn (see [enforcer.Decision.AwaitsFirstReport]) or
// an answer about money. Neither refusal has spent anything.
func (r *response) decideAgain(request *enforcer.Request) {
	d, limit := &r.x.decision, shortWait
	if d.AwaitsFirstReport() && r.asked == nil {
		limit = turnWait
	}
	r.waitUntil(limit, func() bool {
		r.x.judge(request)
		return !worthWaiting(d)
	})
}

// worthWaiting reports whether a refusal is likely to pass. A burst can empty a small balance faster than its
// allocator can call in what other gateways hold. That is no outage, and a moment later the caller can be served, or told that it must pay.
func worthWaiting(d *enforcer.Decision) bool {
	if d.Scope == schemas.ScopeOutage {
		_, money := d.Reserving()
		return money
	}
	return d.AwaitsFirstReport()
}

// waitUntil tries done, ever less often, and reports whether it became true. It gives up
// after limit, when nobody waits for the answer any more, and at a shutdown's end.
func (r *response) waitUntil(limit time.Duration, done func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := firstPause; !done(); pause = min(2*pause, longestPause) {
		time.Sleep(min(pause, time.Until(deadline)))
		if !time.Now().Before(deadline) || r.x.gateway.cutOff.Err() != nil || r.abandoned() {
			return false
		}
	}
	return true
}

// abandoned reports whether the client, or the proxy that asked for it, has stopped waiting.
func (r *response) abandoned() bool {
	if r.asked != nil {
		return r.asked.GaveUp != nil && r.asked.GaveUp()
	}
	return r.client.Err() != nil || hasLeft(r.client)
}
