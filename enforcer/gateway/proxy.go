package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/internal/connections"
)

const (
	defaultDialTimeout = 5 * time.Second
	// defaultResponseTimeout is how long OpenAI's and Anthropic's clients wait for an answer that is not streamed.
	defaultResponseTimeout = 10 * time.Minute
	defaultStallTimeout    = time.Minute
)

// ProxyOptions configure [Gateway.Proxy].
type ProxyOptions struct {
	// Upstream is the URL for services that name none. If it is empty, their requests get 502.
	Upstream string
	// DialTimeout bounds connecting, and again the TLS handshake. It is 5 seconds if 0.
	DialTimeout time.Duration
	// ResponseTimeout is the timeout of routes and services that name none. If 0 it is ten minutes, and a gRPC call has none.
	ResponseTimeout time.Duration
	// StallTimeout bounds the wait for a client to take more of the response or, until
	// that has started, to send more of its body. It is one minute if 0. A body
	// that keeps moving has no deadline, nor has a gRPC call's.
	StallTimeout time.Duration
	// Secrets lists the variables and files that upstream_headers may read: each a name or an absolute path, or the start
	// of one and then *. With =HOST after it, only that host and port may get it. It is [DefaultSecrets] if nil.
	Secrets []string
	// DialWhenRoom, if not nil, bounds the connections to upstreams. It calls dial once there is room for one, and gives up when ctx ends.
	DialWhenRoom func(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error)
}

type proxy struct {
	gateway    *Gateway
	opts       ProxyOptions
	stall      time.Duration
	transports [protocolCount]*http.Transport
	direct     directConns
	reverse    httputil.ReverseProxy // each request runs a copy with its own hooks
	logged     rate.Sometimes

	known    atomic.Pointer[destinations]
	updating sync.Mutex

	heldAhead atomic.Int64 // bytes of responses that slow clients have yet to take
}

// Proxy returns a handler that decides and records each request as
// [Gateway.Wrap] does, and passes those allowed to an upstream of their service.
// Do not wrap it again.
func (g *Gateway) Proxy(opts ProxyOptions) (http.Handler, error) {
	if u, err := url.Parse(opts.Upstream); opts.Upstream != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return nil, errors.New("the upstream is not an http or https URL; give one such as http://127.0.0.1:9000")
	}
	if opts.Secrets == nil {
		opts.Secrets = DefaultSecrets()
	}
	p := &proxy{
		gateway: g, opts: opts, stall: cmp.Or(opts.StallTimeout, defaultStallTimeout), logged: rate.Sometimes{Interval: time.Second},
		reverse: httputil.ReverseProxy{ErrorLog: slog.NewLogLogger(g.log.Handler(), slog.LevelWarn)},
	}
	for over := range protocolCount {
		p.transports[over] = newTransport(over, cmp.Or(opts.DialTimeout, defaultDialTimeout), opts.DialWhenRoom)
	}
	p.known.Store(new(destinations))
	p.destinations() // so that a secret that is missing is logged at the start
	g.reverseProxies.Store(p, nil)
	return g.guard(cmp.Or(opts.Upstream, sameUpstream), p.stall, p), nil
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	r := w.(*response) // Proxy puts nothing between the two
	route := r.x.decision.Endpoint()
	d := p.destinations()[route.Service]
	secrets, ok := d.admit(r, in)
	if !ok {
		return
	}
	r.abortStatus, r.stall = http.StatusBadGateway, p.stall
	if upgrade := in.Header["Upgrade"]; upgrade != nil && httpguts.HeaderValuesContainsToken(upgrade, "h2c") {
		delete(in.Header, "Upgrade") // further requests would pass through the tunnel, undecided and free
	}
	if r.readsBody() && !p.prepare(r, in) {
		return
	}
	over := overHTTP
	if r.call != nil {
		over = overGRPC
		defer r.endBrokenCall()
	}
	proxied := &proxiedRequest{proxy: p, response: r, in: in, secrets: secrets, sender: sender{
		response: r, pool: &d.pool, over: over, transport: p.transports[over], deadline: headerDeadline{timeout: p.timeoutOf(route, d, over)},
	}}
	if over == overHTTP && d.direct && canGoDirect(in) {
		proxied.sender.direct = &p.direct
	}
	defer proxied.end()
	reverse := p.reverse
	reverse.BufferPool = proxied
	reverse.Transport, reverse.Rewrite, reverse.ModifyResponse, reverse.ErrorHandler = &proxied.sender, proxied.rewrite, proxied.answered, proxied.failed
	reverse.ServeHTTP(r, proxied.sender.start(in))
	proxied.returned = true
	proxied.setFinalDeadlines()
}

// prepare is [response.prepareRequest] with a bound on a stall. If it fails, it answers the request.
func (p *proxy) prepare(r *response, in *http.Request) (ok bool) {
	in.Header.Del("Upgrade") // what passes through a tunnel is not read, so it would be free
	body := new(watchedBody)
	if in.Body != nil {
		body.watch(in.Body, r.w, p.stall)
		in.Body = body
	}
	err := r.prepareRequest(in)
	if body.disableDeadline(); body.stalled.Load() { // the rest of the body is watched as it is sent on
		err = errBodyStalled
	}
	if err != nil {
		r.refuseBody(err)
	}
	return err == nil
}

// proxiedRequest holds the reverse proxy's hooks for one request.
type proxiedRequest struct {
	*proxy
	response *response
	in       *http.Request
	secrets  http.Header
	body     watchedBody
	sender   sender
	returned bool // the reverse proxy did, and did not abort the response
}

func (p *proxiedRequest) rewrite(pr *httputil.ProxyRequest) {
	// ReverseProxy drops parameters that it cannot parse, lest it read them
	// differently from the upstream. The gateway reads none.
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	resolveDots(pr.Out.URL)
	p.response.x.forwarding.pass(pr)
	p.response.identity.pass(pr.Out.Header)
	// The id is set again, because a client can have any header dropped by naming it in Connection.
	pr.Out.Header[requestIDHeader] = p.response.headers.requestID()
	if p.secrets != nil {
		setSecrets(pr.Out.Header, p.secrets)
	}
	if pr.Out.Body != nil {
		p.passBody(pr.Out)
	}
}

func (p *proxiedRequest) passBody(out *http.Request) {
	if p.body.watch(out.Body, p.response.w, p.stall); p.response.call != nil {
		p.body.disableDeadline() // a stream may be quiet for any time
	}
	kept := &keptBody{source: &p.body, in: p.in, deadline: &p.sender.deadline}
	p.sender.body, p.response.unreadBody, out.GetBody = kept, false, kept.fromStart
	out.Body, _ = kept.fromStart() // nothing has been read yet
	// Otherwise net/http discards the rest of an HTTP/1 body once the response starts.
	_ = http.NewResponseController(p.response).EnableFullDuplex() // a writer that does not support it is used as it is
}

var errBrokeOff = errors.New("the upstream broke off during a response's body")

// end tells the upstream's health how a response that began has ended.
func (p *proxiedRequest) end() {
	r, s := p.response, &p.sender
	switch {
	case r.upstream == nil && r.tunnel == nil, r.preflight:
	case p.returned:
		s.upstream.completed(s.over)
	case !r.broken && r.client.Err() == nil && !p.body.failed.Load() && !r.heldUpUpstream() && !r.call.pastDeadline():
		s.upstream.failed(s.over, errBrokeOff)
	}
	p.body.disableDeadline()
	s.stop()
}

func (p *proxiedRequest) answered(res *http.Response) error {
	p.response.delivered.Store(true)
	p.body.disableDeadline()
	if res.StatusCode == http.StatusSwitchingProtocols {
		// The reverse proxy adds the upstream's header to the gateway's after the hijack, without calling
		// WriteHeader.
		p.response.headers.dropDuplicates(res.Header)
		p.response.x.readMeters(res.Header)
		return nil
	}
	if p.response.upstream = res; p.response.wait != nil && p.body.ReadCloser != nil {
		p.body.holdFailures(p.response.wait)
	}
	if p.response.wait != nil {
		p.response.readAhead = newReadAheadBody(res, &p.heldAhead)
		res.Body = p.response.readAhead
	}
	if _, typed := res.Header["Content-Type"]; !typed {
		p.response.Header()["Content-Type"] = nil // or net/http would guess one
	}
	p.closeIfBodyUnfinished()
	return nil
}

// closeIfBodyUnfinished gives up the client's connection when the response starts before
// the request's body has ended. In full duplex net/http would otherwise read
// the next request while the transport may still be reading this one.
func (p *proxiedRequest) closeIfBodyUnfinished() {
	if p.bodyUnfinished() {
		p.response.Header().Set("Connection", "close")
	}
}

func (p *proxiedRequest) bodyUnfinished() bool {
	return p.in.ProtoMajor == 1 && p.body.ReadCloser != nil && (!p.body.ended.Load() || p.body.stalled.Load())
}

func (p *proxiedRequest) failed(_ http.ResponseWriter, _ *http.Request, err error) {
	r := p.response
	if r.tunnel != nil {
		return
	}
	p.closeIfBodyUnfinished()
	timeout, _ := errors.AsType[net.Error](err)
	switch {
	case p.body.stalled.Load():
		r.refuse(bodyStalled)
		return
	case isCanceled(r.work), isCanceled(r.client) && p.body.failed.Load():
		// The client has left, which is no fault of the upstream. The middleware picks the status.
		return
	case p.body.failed.Load():
		r.refuseBody(err)
		return
	case errors.Is(err, connections.ErrNoRoom):
		full := plainProblem(http.StatusServiceUnavailable, "The gateway has too many connections open to pass this request on. It is not billed.")
		full.RetryAfterMS = 1000
		r.refuse(full)
	case timeout != nil && timeout.Timeout():
		r.refuse(plainProblem(http.StatusGatewayTimeout, "The upstream service did not answer in time."))
	default:
		r.refuse(plainProblem(http.StatusBadGateway, "The upstream service could not be reached, or gave no valid answer."))
	}
	if p.sender.upstream == nil {
		return // the reverse proxy refused the request itself
	}
	p.logged.Do(func() {
		p.gateway.log.Warn("upstream failed; this is logged at most once a second",
			"upstream", p.sender.upstream.url.Host, "request_id", r.headers.requestID()[0], "error", err)
	})
}

// setFinalDeadlines bounds what net/http still has to read and write once the handler has returned.
func (p *proxiedRequest) setFinalDeadlines() {
	r := p.response
	if r.tunnel != nil {
		return
	}
	if p.bodyUnfinished() {
		p.body.abandon(r.w)
	}
	if r.mayStall(0) {
		r.limitWrite()
	}
}

// resolveDots rewrites a path that has . or .. segments, escaped or not, to the path that was decided on. An
// upstream that did not resolve /files/../cheap would otherwise serve /files/ at the price of /cheap. Other
// paths are not changed.
func resolveDots(u *url.URL) {
	if !strings.Contains(u.Path, "/.") {
		return
	}
	segments, dotted := strings.Split(u.EscapedPath(), "/"), false
	for i, segment := range segments {
		if plain, _ := url.PathUnescape(segment); plain == "." || plain == ".." {
			segments[i], dotted = plain, true
		}
	}
	if !dotted {
		return
	}
	u.RawPath = path.Clean(strings.Join(segments, "/"))
	if u.RawPath != "/" && segments[len(segments)-1] == "" {
		u.RawPath += "/"
	}
	u.Path, _ = url.PathUnescape(u.RawPath) // EscapedPath's escapes are valid
}
