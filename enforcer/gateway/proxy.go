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
	return g.guard(cmp.Or(opts.Upstream, sameUpstream), p), nil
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
	sending := &httptrace.ClientTrace{WroteHeaders: func() { r.delivered.Store(true) }}
	reverse.ServeHTTP(r, in.WithContext(httptrace.WithClientTrace(in.Context(), sending)))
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

type copyBuffers struct{ pool sync.Pool }

func (c *copyBuffers) Get() []byte {
	if buffer, ok := c.pool.Get().(*[copyBufferBytes]byte); ok {
		return buffer[:]
	}
	return make([]byte, copyBufferBytes)
}

func (c *copyBuffers) Put(buffer []byte) { c.pool.Put((*[copyBufferBytes]byte)(buffer)) }
