package gateway

import (
	"net/http"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/schemas"
)

// exchange is one request's decision and record. It is pooled, and no handler can reach it.
type exchange struct {
	gateway    *Gateway
	decision   enforcer.Decision
	decided    time.Time
	forwarding forwarding
	requestID  string
	entry      schemas.Record
	meters     *readings // nil unless the request is allowed on a route that has meters
	text       []byte    // room to format headers in

	owed    bool // a record is still to be written
	lost    bool // writing it failed
	forgone bool // it has been counted instead, and is not to be written
}

// decide fills in the headers, and returns the problem to answer with if the request is refused.
func (x *exchange) decide(req *http.Request, defaultUpstream string, headers *ownHeaders) (refusal problem, refused bool) {
	g, d := x.gateway, &x.decision
	snapshot, peer := g.enforcer.Snapshot(), addressOf(req)
	asked := callerOf(snapshot, peer, req.Header)
	x.forwarding = vet(snapshot, peer, asked.Tenant, req.Header)
	asked.Host, asked.Method, asked.Path, asked.DefaultUpstream = req.Host, req.Method, req.URL.EscapedPath(), defaultUpstream
	x.owed, x.lost, x.forgone, x.meters = false, false, false, nil
	// A target such as x:http://host/costly has no path to decide on, and yet a proxy would send on its tail.
	if req.URL.Opaque != "" {
		x.format(headers, nil)
		return plainProblem(http.StatusBadRequest, "The request's target is malformed; send a path that starts with a slash."), true
	}
	// The route is looked up first because an exempt one needs no room in the spool.
	if !asked.Route(snapshot).Exempt && !x.admit(snapshot, &asked) {
		x.format(headers, nil)
		refusal = plainProblem(http.StatusServiceUnavailable, "The gateway cannot record requests just now, so it serves none. This one used no quota.")
		refusal.RetryAfterMS = fullRetryAfterMS
		return refusal, true
	}
	x.decided = g.now()
	for g.enforcer.Decide(&asked, x.decided, d); d.Pending(); g.enforcer.Resume(x.decided, d) {
		x.await()
	}
	x.format(headers, d)
	if x.owed = !d.Exempt; x.owed {
		g.decisions.count(d)
	}
	switch {
	case d.Verdict == schemas.Allow:
		if meters := d.Meters(); len(meters) > 0 {
			x.meters = &readings{declared: meters}
		}
		return problem{}, false
	case d.Verdict == schemas.Shed:
		return overloaded(d), true
	case d.Scope != schemas.ScopeAuth:
		return overQuota(d), true
	case d.Tenant == "" && !x.forgone && (g.reserved(snapshot) || !g.unknown.AllowN(x.decided, 1)):
		x.owed = false
		g.recorder.CountUnknown()
	}
	return unauthorized(d, snapshot.KeyHeaders()), true
}

// await waits until a pending decision can go on, which is then the time of the decision.
func (x *exchange) await() {
	woken, deadline := x.decision.Awaited()
	timer := time.NewTimer(deadline.Sub(x.decided))
	defer timer.Stop()
	select {
	case <-woken:
	case <-timer.C:
	}
	x.decided = x.gateway.now()
}

// answered notes the start of the response.
func (x *exchange) answered(status int, h http.Header) {
	if x.owed && x.decision.AwaitsAnswer() {
		x.decision.Answered(x.gateway.now(), status)
	}
	x.readMeters(h)
}

// record writes the request's record, if one is still owed, and reports whether
// the client may have its response. Every ending of a request comes through here,
// so this is also where its slots are released. A request that was not delivered to the service is not billable.
func (x *exchange) record(status int, bytes int64, delivered bool) bool {
	if !x.owed {
		return !x.lost
	}
	x.owed = false
	x.entry = schemas.Record{Bytes: uint64(bytes), RequestID: x.requestID, Meters: x.meters.close()}
	defer x.finish()
	if x.decision.Fill(&x.entry, status); !delivered && x.entry.Billable() {
		x.entry.Unbilled = true
	}
	if x.forgone {
		return true
	}
	if err := x.gateway.recorder.Append(&x.entry, x.decided); err != nil {
		x.lost = true
		x.gateway.failureLogged.Do(func() {
			x.gateway.log.Error("a request could not be recorded, so its response was aborted; this is logged at most once a second",
				"request_id", x.requestID, "error", err)
		})
	}
	return !x.lost
}

// finish runs once the record has its time, which a restart will charge meters by.
func (x *exchange) finish() {
	if x.entry.TimeUS == 0 {
		x.entry.TimeUS = x.gateway.now().UnixMicro()
	}
	x.decision.Finish(&x.entry)
}
