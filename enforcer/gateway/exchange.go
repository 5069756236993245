package gateway

import (
	"net/http"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/metering"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// exchange is one request's decision and record. It is pooled, and no handler can reach it.
type exchange struct {
	gateway    *Gateway
	decision   enforcer.Decision
	decided    time.Time
	forwarding forwarding
	bearer     bearer
	requestID  string
	entry      schemas.Record
	meters     *metering.Reading // nil unless the request is allowed on a route that has meters or dimensions
	text       []byte            // room to format headers in
	policy     policyHeader
	shown      []enforcer.LimitState // room for the limits that the headers describe

	needsRecord  bool // the request's record has yet to be written
	recordFailed bool // the recorder could not write the record
	countedOnly  bool // the spool keeps its room for other callers, so the request is counted but not recorded
	// awaitsOutcome says that another proxy will serve the request, and then log its outcome.
	awaitsOutcome bool
}

// decide fills in the headers, and returns the problem to answer with if the request is refused.
func (r *response) decide(req *http.Request, defaultUpstream string) (refusal problem, refused bool) {
	x, headers := r.x, &r.headers
	g, d := x.gateway, &x.decision
	snapshot, peer := g.enforcer.Snapshot(), addressOf(req)
	request := callerOf(snapshot, peer, req.Header)
	x.forwarding = stripTenantHeaders(snapshot, peer, request.Tenant, req.Header)
	request.Host, request.Method, request.Path, request.DefaultUpstream = req.Host, req.Method, req.URL.EscapedPath(), defaultUpstream
	x.needsRecord, x.recordFailed, x.countedOnly, x.meters = false, false, false, nil
	// A target such as x:http://host/costly has no path to decide on, yet a proxy would forward the part after
	// the colon.
	if req.URL.Opaque != "" {
		x.format(headers, nil)
		return plainProblem(http.StatusBadRequest, "The request's target is malformed; send a path that starts with a slash."), true
	}
	// The route is looked up first because an exempt one needs no room in the spool.
	route := request.Route(snapshot)
	if r.asked == nil { // a Checker has done this already
		x.bearer = g.checkBearer(snapshot, &request, req.Header, route.Exempt)
	}
	x.bearer.applyTo(&request)
	r.page = newCrossOrigin(route.CORS, req, request.Key != "" || x.bearer != bearer{})
	if r.forModel = route.Usage != ""; !route.Exempt && !x.admit(snapshot, &request) {
		x.format(headers, nil)
		refusal = plainProblem(http.StatusServiceUnavailable, "The gateway cannot record requests just now, so it serves none. This one used no quota.")
		refusal.RetryAfterMS = fullRetryAfterMS
		return refusal, true
	}
	if r.forModel && r.asked == nil {
		r.readBounds(req, &request)
	}
	if x.judge(&request); x.awaitsOutcome {
		x.retryForSlot(&request)
	}
	if d.Verdict != schemas.Allow && worthWaiting(d) {
		r.decideAgain(&request)
	}
	if r.freeLongBody(); r.page != nil {
		r.pageDecided(&request)
	}
	x.format(headers, d)
	if x.needsRecord = !d.Exempt; x.needsRecord {
		g.decisions.count(d)
	}
	switch {
	case d.Verdict == schemas.Allow:
		r.identity.identify(snapshot, &request, d, req)
		if route := d.Endpoint(); route.ReadsResponse() {
			x.meters = metering.NewReading(route)
		}
		return problem{}, false
	case d.Scope == schemas.ScopeOutage:
		return cannotCheck(d), true
	case d.Verdict == schemas.Shed:
		return overloaded(d), true
	case d.Scope != schemas.ScopeAuth:
		return overQuota(d), true
	case d.Tenant == "" && !x.countedOnly && (g.tenantsOnly(snapshot) || !g.unknown.AllowN(x.decided, 1)):
		x.needsRecord = false
		g.recorder.CountUnknown()
	}
	return unauthorized(d, snapshot, x.bearer), true
}

// judge has the enforcer decide the request now.
func (x *exchange) judge(request *enforcer.Request) {
	e, d := x.gateway.enforcer, &x.decision
	x.decided = x.gateway.now()
	for e.Decide(request, x.decided, d); d.Pending(); e.Resume(x.decided, d) {
		x.await()
	}
}

// await waits until a pending decision can go on, and moves the time of the decision to then.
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
	if x.needsRecord && x.decision.AwaitsAnswer() {
		x.decision.Answered(x.gateway.now(), status)
	}
	x.readMeters(h)
}

// record writes the request's record, if one is still owed, and reports whether
// the client may have its response. Every ending of a request comes through here,
// so this is also where its slots are released and its reservations settled. A request that was not delivered to the service is not billable.
func (x *exchange) record(status int, bytes int64, delivered bool) bool {
	if !x.needsRecord {
		return !x.recordFailed
	}
	x.needsRecord = false
	x.entry = schemas.Record{Bytes: uint64(bytes), RequestID: x.requestID}
	defer x.finish()
	if x.decision.Fill(&x.entry, status); !delivered && x.entry.Billable() {
		x.entry.Unbilled = true
	}
	if x.meters != nil {
		x.closeMeters(delivered)
	}
	if delivered {
		x.decision.MarkUnbilledStatus(&x.entry)
	}
	x.decision.Settle(&x.entry)
	return x.write()
}

// write gives the request's record to the recorder, and reports whether the request may be served.
func (x *exchange) write() bool {
	if x.countedOnly {
		return true
	}
	if err := x.gateway.recorder.Append(&x.entry, x.decided); err != nil {
		x.recordFailed = true
		x.gateway.failureLogged.Do(func() {
			x.gateway.log.Error("a request could not be recorded, so its response was aborted; this is logged at most once a second",
				"request_id", x.requestID, "error", err)
		})
	}
	return !x.recordFailed
}

// finish ends the decision. It runs after the record has been given its time, because a restart charges meters
// by that same time.
func (x *exchange) finish() {
	if x.entry.TimeUS == 0 {
		x.entry.TimeUS = x.gateway.now().UnixMicro()
	}
	x.decision.Finish(&x.entry)
}

// admit reports whether the recorder has room for the request. It runs before the decision, so that a request
// that is turned away spends nothing, and the counters still agree with the records.
func (x *exchange) admit(snapshot *rules.Snapshot, request *enforcer.Request) bool {
	g := x.gateway
	if g.tenantsOnly(snapshot) {
		g.enforcer.Resolve(request, g.now(), &x.decision)
		x.countedOnly = strings.HasPrefix(x.decision.Tenant, schemas.AnonymousPrefix) ||
			x.decision.Tier == schemas.Free && g.rationer.PaidOnly() && snapshot.HasPaidPlans()
		if x.countedOnly {
			return g.rationer.AdmitUnrecorded()
		}
	}
	return g.recorder.Admit()
}

// tenantsOnly reports whether the recorder's remaining room is kept for known tenants.
func (g *Gateway) tenantsOnly(snapshot *rules.Snapshot) bool {
	return g.rationer != nil && g.rationer.Spare() == 0 && snapshot.HasTenants()
}
