package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const checkerLogInterval = 10 * time.Second

// Question is a request that another proxy holds, and will serve itself if it may.
type Question struct {
	// Peer is the address of the proxy that asks.
	Peer netip.Addr
	// Header has the client's key headers and Authorization, and the proxy's X-Forwarded-For, under
	// canonical keys. Nothing else in it is read but Origin and the headers of a preflight.
	Header http.Header
	// KeyHeaders lists the client's headers that the proxy passes on, or is nil if it passes on all.
	// If keys are read from another, the question is refused: its caller could be anybody.
	KeyHeaders []string
	// Tenant is the tenant that the proxy has authenticated, if any. It counts only
	// where the configuration has a tenant_header.
	Tenant string

	Host   string
	Method string
	Target string // the path and query, as on the wire
	// AnyHost says that the proxy sends the request to the same upstream whatever its Host.
	AnyHost bool
	// Preflights says that the proxy gives the client an [Answer] of 204. Otherwise a preflight is an ordinary request.
	Preflights bool
	// GRPC says that the request is a gRPC call. A refusal then has a gRPC status in its header, and the message as its body.
	GRPC bool
	// PassesForgery says that the client has sent a Tollbook- header, which the proxy may pass to the upstream. The request is refused.
	PassesForgery bool
	// GaveUp, if not nil, reports whether the proxy has stopped waiting for the answer.
	GaveUp func() bool

	// Weighted says that the proxy wants this counted as other than one request.
	// That is refused, since a request costs what its route does.
	Weighted bool

	// Outcomes is the channel by which the proxy will log the request's outcome, or "" if it will not.
	// It must come from the proxy's own configuration: a client that could set it would never be billed.
	Outcomes Channel
	// LoggedHeaders lists the response's headers that the outcome will have, or is nil if it can have any.
	LoggedHeaders []string
	// AskedAt is the gateway's own address on the proxy's connection.
	AskedAt netip.AddrPort
}

// Answer is what a proxy should do with the request that it asked about.
type Answer struct {
	// Status is 200 if the request may pass. Otherwise the Answer is the response for the client.
	Status int
	// Header is for the client either way. Limit headers are keyed as in [Gateway.Wrap].
	Header http.Header
	Body   []byte
	// Tightest is the limit that X-RateLimit-Limit describes, or nil if there is none.
	Tightest *enforcer.LimitState
	// OutcomeToken is for the proxy to log with the outcome, and to show to nobody. It is "" if no outcome
	// is awaited. MeterHeaders are the response's headers that it should log too.
	OutcomeToken string
	MeterHeaders []string
	// Identity has the Tollbook- headers for the upstream, in place of the client's own. It is empty if the caller is not known.
	// Withheld names the client's headers that the upstream is not to get, since they have the caller's key or JWT.
	Identity http.Header
	Withheld []string

	late bool // the proxy had given up
}

// Checker decides for proxies that serve requests themselves. It is safe for concurrent use.
type Checker struct {
	gateway *Gateway
	// These are separate, so that requests from an untrusted peer cannot crowd a fault in the configuration
	// out of the log.
	untrustedLogged, faultLogged rate.Sometimes
}

// NewChecker returns a checker that shares the gateway's counters and recorder.
func (g *Gateway) NewChecker() *Checker {
	g.hasChecker.Store(true)
	return &Checker{
		gateway:         g,
		untrustedLogged: rate.Sometimes{Interval: checkerLogInterval},
		faultLogged:     rate.Sometimes{Interval: checkerLogInterval},
	}
}

// AnswersProxies reports whether the gateway has a [Checker], and so decides requests that another proxy serves.
func (g *Gateway) AnswersProxies() bool { return g.hasChecker.Load() }

// Check decides a request, and records it with status 0 before it returns. If the proxy has
// given up by then, and so will not serve it, the record has status 499 and is not billable.
// If the proxy announces the outcome, an allowed request keeps its slots and reservations, and is billed only by [Gateway.Amend].
//
// It spends and records nothing if the peer is not a trusted proxy (403), the
// path is ambiguous or a forged identity could pass (400), the question is incomplete or the request could not be
// accounted for by what the proxy will tell of its response (500), or the spool is full (503).
func (c *Checker) Check(q Question) Answer {
	if q.Preflights && q.Method == http.MethodOptions {
		if answer, answered := c.preflight(&q); answered {
			return answer
		}
	}
	g := c.gateway
	g.inFlight.Add(1)
	defer g.inFlight.Add(-1)
	g.ExpireOutcomes()
	x := g.exchanges.Get().(*exchange)
	x.needsRecord, x.recordFailed = false, false
	var awaited *awaitedEntry
	defer func() {
		if x.awaitsOutcome = false; awaited != nil {
			g.awaited.add(awaited)
		} else {
			g.exchanges.Put(x)
		}
	}()

	var out answerWriter
	out.answer.Header = http.Header{}
	r := &response{w: &out, x: x, work: context.Background(), asked: &q}
	if q.GRPC {
		r.call = new(grpcCall)
	}
	req, refusal := c.request(x, &q)
	refused := req == nil
	if refused {
		x.format(&r.headers, nil)
		route := g.enforcer.Snapshot().RouteBehind(q.defaultUpstream(), q.Host, q.Method, q.Target)
		r.page = newCrossOrigin(route.CORS, &http.Request{Method: q.Method, Header: q.Header}, false)
	} else {
		refusal, refused = r.decide(req, q.defaultUpstream())
		x.meters = nil // the answer to the proxy is not the response
		status := 0
		if out.answer.late = !refused && x.needsRecord && r.abandoned(); out.answer.late {
			status, refusal, refused = statusClientLeft, plainProblem(http.StatusServiceUnavailable, "The proxy stopped waiting for the gateway's answer."), true
		}
		if x.awaitsOutcome && x.needsRecord && !refused {
			if awaited = x.recordAwaited(&q); awaited != nil {
				out.answer.OutcomeToken, out.answer.MeterHeaders = awaited.Token, meterHeaders(x.decision.Endpoint())
			}
		}
		// Any other request ends now, as far as the gateway will know. A slot is released at once too.
		// The request can hold one only if enforcement is off, or the rules changed after it was resolved.
		if !x.record(status, 0, !out.answer.late) {
			x.recordFailed = false // so that the refusal below is not aborted
			refusal, refused = plainProblem(http.StatusServiceUnavailable, "The gateway could not record this request, so it was not served."), true
			refusal.RetryAfterMS = fullRetryAfterMS
		}
	}
	if refused {
		r.refuse(refusal)
		_ = r.complete(0) // this only sends the held last byte, since the request needs no further record
	} else {
		r.WriteHeader(http.StatusOK)
		names := r.identity // a copy, since nginx's answers are kept for a while and r is large
		out.answer.Identity, out.answer.Withheld = http.Header{}, slices.Collect(names.withheldHeaders)
		names.snapshot = nil
		names.stamp(out.answer.Identity)
	}
	if r.headers.count == len(ownNames) {
		limit := *tightest(x.shownLimits(&x.decision), x.decision.Policy)
		out.answer.Tightest = &limit
	}
	return out.answer
}

// request rebuilds the client's request, or returns nil and why it cannot be decided.
func (c *Checker) request(x *exchange, q *Question) (*http.Request, problem) {
	g := c.gateway
	snapshot := g.enforcer.Snapshot()
	switch {
	case !IsTrustedProxy(snapshot, q.Peer):
		detail := fmt.Sprintf("The proxy at %s may not ask about requests. Add its address to trusted_proxies in tollbook's configuration.", q.Peer)
		if !q.Peer.IsValid() {
			detail = "A proxy with no IP address cannot be in trusted_proxies, so it may not ask about requests. Connect over TCP."
		}
		c.untrustedLogged.Do(func() {
			g.log.Warn("a peer that is not in trusted_proxies asked about a request; this is logged at most every 10 s", "peer", q.Peer)
		})
		return nil, plainProblem(http.StatusForbidden, detail)
	case q.Method == "" || q.Target == "":
		return nil, c.fault("The proxy did not give the request's method and path. Send X-Forwarded-Method and X-Forwarded-Uri or, from Envoy, the descriptor entries method and path.")
	case q.Weighted:
		return nil, c.fault("The proxy set hits_addend, but a request costs what its route does. Remove hits_addend and give the route a cost.")
	case q.PassesForgery:
		return nil, plainProblem(http.StatusBadRequest, "Only the gateway may set "+strings.Join(identityHeaders[:], ", ")+". Send the request without them.")
	}
	target, err := parseTarget(q.Target)
	if err != nil {
		return nil, plainProblem(http.StatusBadRequest, fmt.Sprintf("The request's path %v.", err))
	}
	req := &http.Request{
		Method: q.Method, Host: q.Host, URL: target, RemoteAddr: netip.AddrPortFrom(q.Peer, 0).String(),
		Header: http.Header{forwardedFor: q.Header[forwardedFor], originHeader: q.Header[originHeader], authorization: q.Header[authorization]},
	}
	for _, name := range snapshot.KeyHeaders() {
		req.Header[name] = q.Header[name]
	}
	if name := snapshot.TenantHeader(); name != "" {
		req.Header.Set(name, q.Tenant)
	}
	request := callerOf(snapshot, q.Peer, req.Header)
	request.Host, request.Method, request.Path, request.DefaultUpstream = q.Host, q.Method, target.EscapedPath(), q.defaultUpstream()
	x.bearer = g.checkBearer(snapshot, &request, req.Header, len(snapshot.Issuers()) > 0 && request.Route(snapshot).Exempt)
	x.bearer.applyTo(&request)
	g.enforcer.Resolve(&request, g.now(), &x.decision)
	if name := q.missingKeyHeader(snapshot); name != "" && request.Tenant == "" && !x.decision.Exempt {
		return nil, c.fault(fmt.Sprintf("Keys or tokens are read from %s (identity.key_headers, identity.jwt), but the proxy does not pass that header on. Add it where the comment in the proxy's snippet says.", name))
	}
	g.proxies.noteQuestion(q.Outcomes != "", g.now())
	if x.decision.Exempt {
		return req, problem{}
	}
	// With enforcement off these faults refuse nothing, so that an operator can end the outage that one causes.
	// A request whose outcome cannot come is then billed at the decision.
	channelFault := c.channelFault(q.Outcomes)
	if err := cmp.Or(channelFault, q.cannotMeter(&x.decision)); err != nil && !snapshot.Settings().EnforceOff {
		return nil, c.fault(fmt.Sprintf("The gateway is misconfigured: %v.", err))
	}
	if x.awaitsOutcome = q.Outcomes != "" && channelFault == nil; x.awaitsOutcome && !g.awaited.hasRoom() {
		full := plainProblem(http.StatusServiceUnavailable, "The gateway awaits the outcomes of too many requests to take another. This one used no quota.")
		full.RetryAfterMS = fullRetryAfterMS
		return nil, full
	}
	return req, problem{}
}

// channelFault says why outcomes that are sent by a channel would not arrive, or returns nil.
func (c *Checker) channelFault(channel Channel) error {
	switch fault, open := c.gateway.channels.Load(channel); {
	case open:
		return fault.(func() error)()
	case channel == "":
		return nil
	case channel == LogFile:
		return errors.New("the proxy logs outcomes to a file, but the gateway follows none; give that file to --outcome-log")
	}
	return fmt.Errorf("the proxy sends outcomes by %s, which this gateway does not take", channel)
}

// cannotMeter says why a resolved request needs more of its response than the proxy will tell, or returns nil.
func (q *Question) cannotMeter(d *enforcer.Decision) error {
	if q.Outcomes == "" {
		return d.NeedsResponse(rules.SeesNothing)
	}
	if err := d.NeedsResponse(rules.SeesOutcome); err != nil || q.LoggedHeaders == nil || d.Verdict != schemas.Allow {
		return err
	}
	for _, name := range meterHeaders(d.Endpoint()) {
		if !hasHeader(q.LoggedHeaders, name) {
			return fmt.Errorf("route %q of service %q is metered by the response header %s, which the proxy does not log; add it where the comment in the proxy's snippet says",
				d.API, d.Service, name)
		}
	}
	return nil
}

// hasHeader reports whether a snippet's list has the name of a header.
func hasHeader(list []string, name string) bool {
	return slices.ContainsFunc(list, func(listed string) bool { return strings.EqualFold(strings.TrimSpace(listed), name) })
}

func (q *Question) defaultUpstream() string {
	if q.AnyHost {
		return sameUpstream
	}
	return ""
}

// missingKeyHeader returns a header in which the client may have sent a key that the proxy has dropped, or "".
func (q *Question) missingKeyHeader(snapshot *rules.Snapshot) string {
	if q.KeyHeaders != nil && len(snapshot.Issuers()) > 0 && !hasHeader(q.KeyHeaders, authorization) {
		return authorization
	}
	if q.KeyHeaders == nil || !snapshot.ChecksKeys() {
		return ""
	}
	for _, name := range snapshot.KeyHeaders() {
		if keyIn(q.Header, name) != "" {
			break
		}
		if !hasHeader(q.KeyHeaders, name) {
			return name
		}
	}
	return ""
}

// fault logs and returns a refusal that only an operator can mend. The detail is logged, so it must hold
// nothing that a client sent.
func (c *Checker) fault(detail string) problem {
	c.gateway.proxies.noteFault(detail, c.gateway.enforcer.Snapshot().Number(), c.gateway.now())
	c.faultLogged.Do(func() {
		c.gateway.log.Error("a proxy's request was refused undecided; this is logged at most every 10 s", "cause", detail)
	})
	return plainProblem(http.StatusInternalServerError, detail)
}

// parseTarget refuses the paths that an upstream could read as another route's.
// Our own proxy rewrites them to what it decided; another sends them on as they came.
func parseTarget(target string) (*url.URL, error) {
	u, err := url.ParseRequestURI(target)
	if err != nil {
		return nil, errors.New("is malformed") // err would quote the query, which may hold a secret
	}
	// Caddy would use a client's target such as x:http://host/ for its forward-auth request too. That request
	// would then arrive at /, where the tenant header is believed.
	if u.Scheme != "" {
		return nil, errors.New("is malformed; it must start with a slash")
	}
	if path, _, _ := strings.Cut(target, "?"); strings.ContainsAny(path, `#\`) {
		return nil, errors.New("has a # or a backslash; percent-encode it")
	}
	if strings.Contains(u.Path+"/", "/../") {
		return nil, errors.New("has a .. segment; resolve it first")
	}
	return u, nil
}

// answerWriter captures a response, so that a proxy's answer is made by the same code as a client's.
type answerWriter struct{ answer Answer }

func (w *answerWriter) Header() http.Header    { return w.answer.Header }
func (w *answerWriter) WriteHeader(status int) { w.answer.Status = status }

func (w *answerWriter) Write(p []byte) (int, error) {
	w.answer.Body = append(w.answer.Body, p...)
	return len(p), nil
}
