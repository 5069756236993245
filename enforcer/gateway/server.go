package gateway

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"time"
)

const (
	headerTimeout  = 10 * time.Second
	idleTimeout    = 2 * time.Minute
	maxHeaderBytes = 64 << 10

	// cutOffWait is how long Shutdown gives handlers to notice that their
	// connections have been closed.
	cutOffWait = 5 * time.Second
	drainPoll  = 5 * time.Millisecond
)

// NewServer returns a server fit to face the public. A request's header must
// arrive within 10 seconds and 64 KiB, and an idle connection is closed after
// two minutes. Bodies have no deadline, so that they can stream. With this server the
// gateway can tell that a client hung up before its request was read. It takes HTTP/2 with or without TLS.
func (g *Gateway) NewServer(handler http.Handler) *http.Server {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ConnContext:       withSocket,
		ErrorLog:          slog.NewLogLogger(g.log.Handler(), slog.LevelWarn),
	}
	acceptCleartextHTTP2(server)
	return server
}

// Shutdown stops the servers and returns once every request has its record, so
// that the recorder can be closed. Use it in place of [http.Server.Shutdown],
// which knows nothing of hijacked connections.
//
// Requests and WebSockets may finish until ctx is done. Then their connections
// are closed, and they are recorded as cut off. The error, if any, counts the
// handlers that had still not returned five seconds after that.
//
// It also waits for the outcomes of other proxies' latest requests, so keep their channels open until it returns.
func (g *Gateway) Shutdown(ctx context.Context, servers ...*http.Server) error {
	defer g.CloseIdleUpstreams()
	for _, s := range servers {
		_ = s.Shutdown(ctx) // whatever it leaves open is closed below
	}
	g.drain(ctx, func() {})
	g.awaitLastOutcomes(ctx)

	g.beginCutOff()
	for _, s := range servers {
		_ = s.Close() // it reports only on listeners, which are closed already
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cutOffWait)
	defer cancel()
	if left := g.drain(ctx, g.closeTunnels); left > 0 {
		return fmt.Errorf("%d requests have no record: their handlers still ran %v after their connections were closed", left, cutOffWait)
	}
	return nil
}

// drain calls each until no request is in flight or ctx is done, and returns how many are left. It polls, so
// that tracking a request costs only two atomic additions.
func (g *Gateway) drain(ctx context.Context, each func()) int64 {
	tick := time.NewTicker(drainPoll)
	defer tick.Stop()
	for {
		each()
		if left := g.inFlight.Load(); left == 0 || ctx.Err() != nil {
			return left
		}
		select {
		case <-ctx.Done():
		case <-tick.C:
		}
	}
}

// TrustsProxy reports whether peer is one of the configuration's trusted proxies.
func (g *Gateway) TrustsProxy(peer netip.Addr) bool {
	return IsTrustedProxy(g.enforcer.Snapshot(), peer)
}

// CloseIdleUpstreams closes the connections to upstreams that no request is using.
func (g *Gateway) CloseIdleUpstreams() {
	for key := range g.reverseProxies.Range {
		p := key.(*proxy)
		p.direct.closeIdleFor(0)
		for _, t := range p.transports {
			t.CloseIdleConnections()
		}
	}
}

func (g *Gateway) closeTunnels() {
	for t := range g.tunnels.Range {
		_ = t.(*tunnel).Close() // closing writes the record, even if it fails
	}
}
