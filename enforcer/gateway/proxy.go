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
	// response's header. It is one minute if 0.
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
	logged   rate.Sometimes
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
	p.reverse = httputil.ReverseProxy{
		// With no Proxy set, HTTP_PROXY in the environment has no effect.
		Transport: &http.Transport{
			DialContext:            dialElsewhere(&net.Dialer{Timeout: dialTimeout}),
			TLSHandshakeTimeout:    dialTimeout,
			ResponseHeaderTimeout:  cmp.Or(opts.ResponseTimeout, defaultResponseTimeout),
			ExpectContinueTimeout:  time.Second,
			MaxIdleConns:           4 * idleConns,
			MaxIdleConnsPerHost:    idleConns,
			IdleConnTimeout:        idleConnTimeout,
			MaxResponseHeaderBytes: maxUpstreamHeaderBytes,
			DisableCompression:     true,
			ForceAttemptHTTP2:      true,
		},
		BufferPool: new(copyBuffers),
		ErrorLog:   slog.NewLogLogger(g.log.Handler(), slog.LevelWarn),
	}
	g.transports.Store(p.reverse.Transport, nil)
	return g.Wrap(p), nil
}

var errLoop = errors.New("the upstream is the gateway's own address; name the server that is behind it")

// dialElsewhere refuses the address that the request came in on. One request
// would otherwise go round, and be charged each time, until sockets ran out.
func dialElsewhere(dialer *net.Dialer) func(context.Context, string, string) (net.Conn, error) {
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
	t := &trip{proxy: p, response: r, in: in, upstream: upstream}
	defer t.body.excuse()
	reverse := p.reverse
	reverse.Rewrite, reverse.ModifyResponse, reverse.ErrorHandler = t.rewrite, t.answered, t.failed
	reverse.ServeHTTP(r, in)
	t.leave()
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
			if s.Upstream != "" {
				known.urls[name], _ = url.Parse(s.Upstream) // a snapshot is valid
			}
		}
		p.known.Store(known)
	}
	return known.urls[service]
}

// trip is one request's way to the upstream and back.
type trip struct {
	*proxy
	response *response
	in       *http.Request
	upstream *url.URL
	body     watchedBody
}

func (t *trip) rewrite(pr *httputil.ProxyRequest) {
	// ReverseProxy drops parameters that it cannot parse, lest it read them
	// differently from the upstream. The gateway reads none.
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	resolveDots(pr.Out.URL)
	pr.SetURL(t.upstream)
	t.response.x.forwarding.pass(pr)
	// Again, since a client can have any header dropped by naming it in Connection.
	pr.Out.Header[requestIDHeader] = t.response.headers.requestID()
	if pr.Out.Body != nil {
		t.body.watch(pr.Out.Body, t.response.w, t.stall)
		pr.Out.Body, t.response.unreadBody = &t.body, false
		// Otherwise net/http discards the rest of an HTTP/1 body once the response starts.
		_ = http.NewResponseController(t.response).EnableFullDuplex() // a writer that cannot is used as it is
	}
}

func (t *trip) answered(res *http.Response) error {
	t.body.excuse()
	if res.StatusCode == http.StatusSwitchingProtocols {
		// This header is added to ours after the hijack, out of the writer's sight.
		t.response.headers.dropRivals(res.Header)
		t.response.x.readMeters(res.Header)
		return nil
	}
	t.response.upstream = res
	if _, typed := res.Header["Content-Type"]; !typed {
		t.response.Header()["Content-Type"] = nil // or net/http would guess one
	}
	t.closeIfEarly()
	return nil
}

// closeIfEarly gives up the client's connection when the response starts before
// the request's body has ended. In full duplex net/http would otherwise read
// the next request while the transport may still be reading this one.
func (t *trip) closeIfEarly() {
	if t.early() {
		t.response.Header().Set("Connection", "close")
	}
}

func (t *trip) early() bool {
	return t.in.ProtoMajor == 1 && t.body.ReadCloser != nil && (!t.body.ended.Load() || t.body.stalled.Load())
}

func (t *trip) failed(_ http.ResponseWriter, _ *http.Request, err error) {
	r := t.response
	if r.tunnel != nil {
		return
	}
	t.closeIfEarly()
	timeout, _ := errors.AsType[net.Error](err)
	switch {
	case t.body.stalled.Load():
		r.refuse(plainProblem(http.StatusRequestTimeout, "The rest of the request's body did not come in time."))
		return
	case errors.Is(t.in.Context().Err(), context.Canceled):
		// The client has left, which is no fault of the upstream. The middleware picks the status.
		return
	case t.body.failed.Load():
		r.refuse(plainProblem(http.StatusBadRequest, "The request's body could not be read."))
		return
	case timeout != nil && timeout.Timeout():
		r.refuse(plainProblem(http.StatusGatewayTimeout, "The upstream service did not answer in time."))
	default:
		r.refuse(plainProblem(http.StatusBadGateway, "The upstream service could not be reached, or gave no valid answer."))
	}
	t.logged.Do(func() {
		t.gateway.log.Warn("upstream failed; this is logged at most once a second",
			"upstream", t.upstream.Host, "request_id", r.headers.requestID()[0], "error", err)
	})
}

// leave bounds what net/http still has to read and write once the handler has returned.
func (t *trip) leave() {
	r := t.response
	if r.tunnel != nil {
		return
	}
	if t.early() {
		t.body.abandon(r.w)
	}
	if r.mayStall(0) {
		r.limitWrite()
	}
}

type copyBuffers struct{ pool sync.Pool }

func (c *copyBuffers) Get() []byte {
	if buffer, ok := c.pool.Get().(*[copyBufferBytes]byte); ok {
		return buffer[:]
	}
	return make([]byte, copyBufferBytes)
}

func (c *copyBuffers) Put(buffer []byte) { c.pool.Put((*[copyBufferBytes]byte)(buffer)) }
