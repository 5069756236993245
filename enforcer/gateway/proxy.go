package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	defaultDialTimeout     = 5 * time.Second
	defaultResponseTimeout = time.Minute
	defaultStallTimeout    = time.Minute
	// defaultAnswerTimeout is how long OpenAI's and Anthropic's clients wait for an answer that is not streamed.
	defaultAnswerTimeout = 10 * time.Minute

	// idleConns is generous because net/http's 2 for a host would have a busy
	// proxy open a connection for nearly every request, and run out of ports.
	idleConns              = 1024
	idleConnTimeout        = 50 * time.Second
	maxUpstreamHeaderBytes = 1 << 20
	copyBufferBytes        = 32 << 10
)

// ProxyOptions configure [Gateway.Proxy].
type ProxyOptions struct {
	// Upstream is the URL for services that name none. If it is empty, their requests get 502.
	Upstream string
	// DialTimeout bounds connecting, and again the TLS handshake. It is 5 seconds if 0.
	DialTimeout time.Duration
	// ResponseTimeout bounds the wait from the end of the request's body to the
	// response's header. If 0 it is one minute, or ten on a route with meters in the body.
	ResponseTimeout time.Duration
	// StallTimeout bounds the wait for a client to take more of the response or, until
	// that has started, to send more of its body. It is one minute if 0. A body
	// that keeps moving has no deadline.
	StallTimeout time.Duration
}

type proxy struct {
	gateway  *Gateway
	fallback *url.URL
	stall    time.Duration
	known    atomic.Pointer[upstreams]
	reverse  httputil.ReverseProxy // each request runs a copy with its own hooks
	patient  *http.Transport       // for routes with meters in the body, whose header may come only when all the work is done
	logged   rate.Sometimes

	heldAhead atomic.Int64 // bytes of responses that slow clients have yet to take
}

// Proxy returns a handler that decides and records each request as
// [Gateway.Wrap] does, and passes those allowed to their service's upstream.
// Do not wrap it again.
func (g *Gateway) Proxy(opts ProxyOptions) (http.Handler, error) {
	p := &proxy{gateway: g, stall: cmp.Or(opts.StallTimeout, defaultStallTimeout), logged: rate.Sometimes{Interval: time.Second}}
	if opts.Upstream != "" {
		u, err := url.Parse(opts.Upstream)
		if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return nil, errors.New("the upstream is not an http or https URL; give one such as http://127.0.0.1:9000")
		}
		p.fallback = u
	}
	dialTimeout := cmp.Or(opts.DialTimeout, defaultDialTimeout)
	transport := func(responseTimeout time.Duration) *http.Transport {
		// With no Proxy set, HTTP_PROXY in the environment has no effect.
		t := &http.Transport{
			DialContext:            dialRefusingLoops(&net.Dialer{Timeout: dialTimeout}),
			TLSHandshakeTimeout:    dialTimeout,
			ResponseHeaderTimeout:  cmp.Or(opts.ResponseTimeout, responseTimeout),
			ExpectContinueTimeout:  time.Second,
			MaxIdleConns:           4 * idleConns,
			MaxIdleConnsPerHost:    idleConns,
			IdleConnTimeout:        idleConnTimeout,
			MaxResponseHeaderBytes: maxUpstreamHeaderBytes,
			DisableCompression:     true,
			ForceAttemptHTTP2:      true,
		}
		g.transports.Store(t, nil)
		return t
	}
	p.patient = transport(defaultAnswerTimeout)
	p.reverse = httputil.ReverseProxy{
		Transport:  transport(defaultResponseTimeout),
		BufferPool: new(copyBuffers),
		ErrorLog:   slog.NewLogLogger(g.log.Handler(), slog.LevelWarn),
	}
	return g.guard(cmp.Or(opts.Upstream, sameUpstream), p.stall, p), nil
}

var errLoop = errors.New("the upstream is the gateway's own address; name the server that is behind it")

// dialRefusingLoops refuses to connect to the address that the request came in on. A request would otherwise
// loop through the gateway, and be charged each time, until sockets ran out.
func dialRefusingLoops(dialer *net.Dialer) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if own, ok := ctx.Value(http.LocalAddrContextKey).(net.Addr); err == nil && ok && own.String() == conn.RemoteAddr().String() {
			return nil, errors.Join(errLoop, conn.Close())
		}
		return conn, err
	}
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	r := w.(*response) // Proxy puts nothing between the two
	upstream := cmp.Or(p.upstreamOf(r.x.decision.Service), p.fallback)
	if upstream == nil {
		r.refuse(plainProblem(http.StatusBadGateway, "No upstream is configured for this service."))
		return
	}
	r.abortStatus, r.stall = http.StatusBadGateway, p.stall
	if r.readsBody() && !p.prepare(r, in) {
		return
	}
	proxied := &proxiedRequest{proxy: p, response: r, in: in, upstream: upstream}
	defer proxied.body.disableDeadline()
	reverse := p.reverse
	if r.body != nil {
		reverse.Transport = p.patient
	}
	reverse.Rewrite, reverse.ModifyResponse, reverse.ErrorHandler = proxied.rewrite, proxied.answered, proxied.failed
	sending := &httptrace.ClientTrace{WroteHeaders: func() { r.delivered.Store(true) }}
	reverse.ServeHTTP(r, in.WithContext(httptrace.WithClientTrace(in.Context(), sending)))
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

// upstreams are a snapshot's upstream URLs, by service.
type upstreams struct {
	snapshot *rules.Snapshot
	urls     map[string]*url.URL
}

func (p *proxy) upstreamOf(service string) *url.URL {
	snapshot, known := p.gateway.enforcer.Snapshot(), p.known.Load()
	if known == nil || known.snapshot != snapshot {
		known = &upstreams{snapshot, map[string]*url.URL{}}
		for name, s := range snapshot.Services() {
			if len(s.Upstream) > 0 {
				known.urls[name], _ = url.Parse(s.Upstream[0]) // a snapshot is valid
			}
		}
		p.known.Store(known)
	}
	return known.urls[service]
}

type copyBuffers struct{ pool sync.Pool }

func (c *copyBuffers) Get() []byte {
	if buffer, ok := c.pool.Get().(*[copyBufferBytes]byte); ok {
		return buffer[:]
	}
	return make([]byte, copyBufferBytes)
}

func (c *copyBuffers) Put(buffer []byte) { c.pool.Put((*[copyBufferBytes]byte)(buffer)) }

// proxiedRequest holds the reverse proxy's hooks for one request.
type proxiedRequest struct {
	*proxy
	response *response
	in       *http.Request
	upstream *url.URL
	body     watchedBody
}

func (p *proxiedRequest) rewrite(pr *httputil.ProxyRequest) {
	// ReverseProxy drops parameters that it cannot parse, lest it read them
	// differently from the upstream. The gateway reads none.
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	resolveDots(pr.Out.URL)
	pr.SetURL(p.upstream)
	p.response.x.forwarding.pass(pr)
	// The id is set again, because a client can have any header dropped by naming it in Connection.
	pr.Out.Header[requestIDHeader] = p.response.headers.requestID()
	if pr.Out.Body != nil {
		p.body.watch(pr.Out.Body, p.response.w, p.stall)
		pr.Out.Body, p.response.unreadBody = &p.body, false
		// Otherwise net/http discards the rest of an HTTP/1 body once the response starts.
		_ = http.NewResponseController(p.response).EnableFullDuplex() // a writer that does not support it is used as it is
	}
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
	case timeout != nil && timeout.Timeout():
		r.refuse(plainProblem(http.StatusGatewayTimeout, "The upstream service did not answer in time."))
	default:
		r.refuse(plainProblem(http.StatusBadGateway, "The upstream service could not be reached, or gave no valid answer."))
	}
	p.logged.Do(func() {
		p.gateway.log.Warn("upstream failed; this is logged at most once a second",
			"upstream", p.upstream.Host, "request_id", r.headers.requestID()[0], "error", err)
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
