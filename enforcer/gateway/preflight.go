package gateway

// A preflight is a browser's question whether a page may send a request. It never has a credential,
// so it is neither decided nor recorded. Where the upstream must answer it, this file keeps that from being a free request:
// the upstream gets only the question, and the client only the CORS headers of the answer.

import (
	"context"
	"errors"
	"hash/maphash"
	"maps"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/internal/connections"
)

const (
	requestMethod = "Access-Control-Request-Method"
	preflightVary = "Origin, Access-Control-Request-Method, Access-Control-Request-Headers"

	preflightTimeout = 5 * time.Second
	// relayedPreflightTimeout is below the 2 s for which the other proxies' snippets wait.
	relayedPreflightTimeout = 1500 * time.Millisecond

	// An address may have preflightBurst preflights passed on at once, and another each preflightEvery.
	preflightBurst = 100
	preflightEvery = 100 * time.Millisecond
)

// preflightHeaders are all that an upstream gets of a preflight's header.
var preflightHeaders = []string{
	originHeader, requestMethod, "Access-Control-Request-Headers", "Access-Control-Request-Private-Network",
	forwardedFor, "X-Forwarded-Host", "X-Forwarded-Proto",
}

// isPreflight reports whether a browser could have sent req as one. Any other OPTIONS is an ordinary request.
func isPreflight(req *http.Request) bool {
	return req.Method == http.MethodOptions && req.ContentLength == 0 && req.URL.Opaque == "" &&
		req.Header.Get(originHeader) != "" && req.Header.Get(requestMethod) != ""
}

// answerPreflight answers by the service's cors or, if it has none, by asking next, which is as for [Gateway.guard].
// The service is that of the request which the page wants to send.
func (g *Gateway) answerPreflight(req *http.Request, defaultUpstream string, timeout time.Duration, next http.Handler) Answer {
	ctx, cancel := context.WithTimeout(req.Context(), timeout)
	defer cancel()
	req = barePreflight(ctx, req)
	x := g.exchanges.Get().(*exchange)
	x.needsRecord, x.recordFailed, x.countedOnly, x.meters = false, false, false, nil
	out := &preflightWriter{answerWriter: answerWriter{Answer{Header: http.Header{}}}, stop: cancel}
	r := &response{w: out, x: x, client: ctx, work: ctx, preflight: true}
	out.response = r
	defer func() {
		r.x = nil
		g.exchanges.Put(x)
	}()

	snapshot, peer, d := g.enforcer.Snapshot(), addressOf(req), &x.decision
	request := enforcer.Request{
		Addr: ClientAddress(snapshot, peer, req.Header[forwardedFor]...),
		Host: req.Host, Method: req.Header.Get(requestMethod), Path: req.URL.EscapedPath(), DefaultUpstream: defaultUpstream,
	}
	g.enforcer.Resolve(&request, g.now(), d)
	d.Tenant, d.Application, d.Credential, d.Plan = "", "", "", "" // a preflight has no caller, even from a tenant's network
	x.forwarding = forwarding{trusted: IsTrustedProxy(snapshot, peer)}
	x.format(&r.headers, nil)

	switch policy := d.Endpoint().CORS; {
	case policy != nil:
		g.preflights.byCORS.Add(1)
		policy.HandlerFunc(out, req)
	case next == nil: // the service had cors a moment ago
	case g.preflights.take(request.Addr, g.now()):
		g.preflights.byUpstream.Add(1)
		req.Header[requestIDHeader] = r.headers.requestID()
		serveUntilAborted(next, r, req)
	default:
		g.preflights.refused.Add(1)
		tooMany := plainProblem(http.StatusTooManyRequests, "This address has sent too many preflights that no request followed. Retry in 1 s.")
		tooMany.RetryAfterMS = 1000
		r.refuse(tooMany)
	}
	if r.ownProblem {
		_ = r.complete(0) // this only sends the held last byte
		return out.answer
	}
	// The status is always the same, since the upstream's could tell whether a thing exists.
	answer := Answer{Status: http.StatusNoContent, Header: http.Header{requestIDHeader: r.headers.requestID()}}
	if out.answer.Status < http.StatusMultipleChoices {
		addCORS(answer.Header, out.answer.Header)
	}
	addToList(answer.Header, "Vary", preflightVary)
	return answer
}

// barePreflight returns a copy of req with no query, and with no header that could name a caller, another method or a protocol.
func barePreflight(ctx context.Context, req *http.Request) *http.Request {
	bare, target := req.WithContext(ctx), *req.URL
	target.RawQuery, target.ForceQuery, target.User = "", false, nil
	bare.URL, bare.RequestURI, bare.Header, bare.Body, bare.Form = &target, target.RequestURI(), http.Header{}, http.NoBody, nil
	for _, name := range preflightHeaders {
		if values := req.Header[name]; values != nil {
			bare.Header[name] = values
		}
	}
	return bare
}

// serveUntilAborted returns normally if the handler aborts, as a reverse proxy does when it is stopped in a body.
func serveUntilAborted(handler http.Handler, w http.ResponseWriter, req *http.Request) {
	defer func() {
		panicked := recover()
		if cause, _ := panicked.(error); panicked != nil && !errors.Is(cause, http.ErrAbortHandler) {
			panic(panicked)
		}
	}()
	handler.ServeHTTP(w, req)
}

// preflightWriter keeps the header of the answer to a preflight. It stops the handler at the start of a body, unless that is the gateway's own.
type preflightWriter struct {
	answerWriter
	response *response
	stop     context.CancelFunc
}

func (w *preflightWriter) WriteHeader(status int) {
	if w.answer.Status < http.StatusOK {
		w.answer.Status = status
	}
}

func (w *preflightWriter) Write(p []byte) (int, error) {
	if w.response.ownProblem {
		return w.answerWriter.Write(p)
	}
	w.stop()
	return 0, http.ErrBodyNotAllowed
}

func (w *preflightWriter) Flush() { w.stop() }

// servePreflight sends the client the answer to its preflight.
func (g *Gateway) servePreflight(w http.ResponseWriter, req *http.Request, defaultUpstream string, next http.Handler) {
	a := g.answerPreflight(req, defaultUpstream, preflightTimeout, next)
	maps.Copy(w.Header(), a.Header)
	w.WriteHeader(a.Status)
	_, _ = w.Write(a.Body) // the write fails only if the client has hung up
}

// preflight answers a preflight that another proxy holds, if the service has cors or the gateway knows its upstream.
// That proxy cannot be told to pass it on free, because it would pass on the whole request and the whole response.
func (c *Checker) preflight(q *Question) (_ Answer, answered bool) {
	g, snapshot := c.gateway, c.gateway.enforcer.Snapshot()
	target, err := parseTarget(q.Target)
	if err != nil || !IsTrustedProxy(snapshot, q.Peer) {
		return Answer{}, false
	}
	req := &http.Request{Method: q.Method, Host: q.Host, URL: target, RemoteAddr: netip.AddrPortFrom(q.Peer, 0).String(), Header: q.Header}
	if !isPreflight(req) {
		return Answer{}, false
	}
	route := snapshot.RouteBehind(q.defaultUpstream(), q.Host, q.Header.Get(requestMethod), target.EscapedPath())
	p := g.proxyOf(route.Service)
	if route.CORS == nil && p == nil {
		return Answer{}, false
	}
	// The key tells a reverse proxy that it may abort.
	req = req.WithContext(context.WithValue(context.Background(), http.ServerContextKey, new(http.Server)))
	return g.answerPreflight(req, q.defaultUpstream(), relayedPreflightTimeout, p), true
}

// preflights counts them, and bounds the rate at which each address has them passed on.
type preflights struct {
	byCORS, byUpstream, refused atomic.Uint64
	// fullAt has, in microseconds, when each bucket will be full again. Addresses share
	// buckets by a hash that clients cannot predict, so that the memory is fixed.
	fullAt [1 << 14]atomic.Int64
}

var bucketSeed = maphash.MakeSeed()

func (p *preflights) bucket(addr netip.Addr) *atomic.Int64 {
	return &p.fullAt[maphash.Comparable(bucketSeed, connections.Client(addr))%uint64(len(p.fullAt))]
}

func (p *preflights) take(addr netip.Addr, now time.Time) bool {
	bucket, nowUS, eachUS := p.bucket(addr), now.UnixMicro(), preflightEvery.Microseconds()
	for {
		was := bucket.Load()
		next := max(was, nowUS) + eachUS
		switch tokens := (next - nowUS + eachUS - 1) / eachUS; {
		case tokens > 2*preflightBurst: // the clock has been set back
			next = nowUS + eachUS
		case tokens > preflightBurst:
			return false
		}
		if bucket.CompareAndSwap(was, next) {
			return true
		}
	}
}

// giveBack refunds the preflight of a request that was then allowed, so that real pages never run out, however many share an address.
func (p *preflights) giveBack(addr netip.Addr, now time.Time) {
	if bucket := p.bucket(addr); bucket.Load() > now.UnixMicro() {
		bucket.Add(-preflightEvery.Microseconds())
	}
}

// Preflights returns how many were answered by a service's cors, passed on to the upstream or handler, and refused for their rate.
func (g *Gateway) Preflights() (byCORS, byUpstream, refused uint64) {
	return g.preflights.byCORS.Load(), g.preflights.byUpstream.Load(), g.preflights.refused.Load()
}
