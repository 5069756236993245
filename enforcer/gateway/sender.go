package gateway

// This file gets one request to one of its service's upstreams. It is tried again only if no upstream can have received any of it.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/tollbook/tollbook/internal/connections"
)

// maxStaleConns is how many old HTTP/2 connections a request may fail to be sent on without using up a try.
// HTTP/1 needs no bound, since each such failure closes a connection.
const maxStaleConns = 8

var (
	errNoAnswer = errors.New("the upstream closed the connection without an answer")
	errTimeout  = fmt.Errorf("no response header came within the timeout: %w", os.ErrDeadlineExceeded)
)

// sender is the reverse proxy's transport for one request.
type sender struct {
	response  *response
	pool      *pool
	over      protocol
	transport *http.Transport
	direct    *directConns // nil unless the request goes by [sender.tryDirect], which uses the transport only to dial
	trace     httptrace.ClientTrace
	deadline  headerDeadline
	body      *keptBody // nil if there is none

	upstream *upstream // of the latest try
	tried    upstreamSet
	// These describe the latest try. Only the request's own goroutine uses them.
	connecting, connected, reused bool
	conn                          *upstreamConn // nil unless the try has an HTTP/1 connection
	connOffset                    int64         // of the request, in what was written to conn
	idle                          time.Duration // how long conn had been
}

type senderKey struct{}

// start returns the request with the context to send it with. Call stop once the response has ended.
func (s *sender) start(in *http.Request) *http.Request {
	if s.direct != nil {
		return in
	}
	ctx, cancel := context.WithCancel(in.Context())
	s.deadline.cancel = cancel
	s.trace.GotConn, s.trace.WroteHeaders = s.gotConn, func() { s.response.delivered.Store(true) }
	return in.WithContext(httptrace.WithClientTrace(context.WithValue(ctx, senderKey{}, s), &s.trace))
}

func (s *sender) stop() {
	if s.direct == nil {
		s.deadline.cancel()
	}
}

// RoundTrip sends a request whose URL has only the client's path and query.
func (s *sender) RoundTrip(out *http.Request) (*http.Response, error) {
	target := *out.URL
	s.upstream = s.pool.pick(s.over, &s.tried)
	for stale := 0; ; {
		(&httputil.ProxyRequest{Out: out}).SetURL(s.upstream.url)
		res, err := s.try(out)
		if err == nil {
			s.upstream.answered(s.over)
			return res, nil
		}
		if !s.blame(out.Context(), err) {
			return nil, err
		}
		if s.conn == nil {
			stale++
		}
		if !s.reused || stale > maxStaleConns {
			next := s.pool.pick(s.over, &s.tried)
			if next == nil {
				return nil, err
			}
			s.upstream = next
		}
		out = out.Clone(out.Context()) // the transport may still be looking at the last one
		if *out.URL = target; s.body != nil {
			var lost error
			if out.Body, lost = s.body.fromStart(); lost != nil {
				return nil, err
			}
		}
	}
}

func (s *sender) try(out *http.Request) (*http.Response, error) {
	s.connecting, s.connected, s.reused, s.conn, s.idle = false, false, false, nil, 0
	if s.direct != nil {
		return s.tryDirect(out)
	}
	res, err := s.transport.RoundTrip(out)
	if expired := s.deadline.end(); expired {
		if err == nil {
			_ = res.Body.Close() // it came too late to be read
		}
		return nil, errTimeout
	}
	if err == nil && s.body != nil {
		s.body.forget()
	}
	return res, err
}

// blame tells the upstream's health of a failed try, and reports whether another may follow.
func (s *sender) blame(ctx context.Context, err error) (mayRetry bool) {
	delivered := &s.response.delivered
	switch {
	case errors.Is(err, connections.ErrNoRoom):
		return false
	case errors.Is(err, errTimeout), ctx.Err() != nil && s.connecting:
		s.upstream.failed(s.over, err)
		return false
	case ctx.Err() != nil, s.body != nil && s.body.failed(), s.response.call.pastDeadline():
		return false // the client's doing
	case s.conn != nil:
		if delivered.Store(s.conn.deliveredPast(s.connOffset)); !delivered.Load() || s.conn.reset.Load() {
			s.upstream.idleLimit.learn(s.idle)
		}
	}
	switch {
	case delivered.Load() && s.response.preflight:
		return false // anybody can send one, so it must not get an upstream skipped
	case delivered.Load():
		s.upstream.failed(s.over, err)
		return false
	case !s.reused && (s.connecting || s.connected): // with neither, the transport found the request invalid
		s.upstream.unreachable(s.over, err)
	}
	return true
}

// beforeEachConnection is the transport's Proxy, the only hook that can stop it from sending a request again.
// By itself it repeats a GET, or any request with an Idempotency-Key, after the upstream may have done the work.
// Over HTTP/2 it repeats only what the upstream has said that it did not take.
func beforeEachConnection(req *http.Request) (*url.URL, error) {
	s := req.Context().Value(senderKey{}).(*sender)
	if s.conn != nil {
		return nil, errNoAnswer
	}
	s.deadline.end()
	s.response.delivered.Store(false)
	s.connecting, s.reused = true, false
	return nil, nil //nolint:nilnil // no proxy is used, whatever HTTP_PROXY says
}

func (s *sender) gotConn(info httptrace.GotConnInfo) {
	s.connecting, s.connected, s.reused = false, true, info.Reused
	if conn, http2 := connUnder(info.Conn, s.over); !http2 {
		s.use(conn, info.IdleTime)
	} else if !info.Reused {
		conn.failWhenUnacknowledged()
	}
	s.deadline.begin()
}

// use notes the HTTP/1 connection of a try. If the upstream may be about to close it, it is closed
// now, so that the try fails with nothing sent and another follows.
func (s *sender) use(conn *upstreamConn, idle time.Duration) {
	if s.conn, s.connOffset = conn, conn.written.Load(); s.upstream.idleLimit.isNear(idle) {
		_ = conn.Close() // it fails only if it is closed already
	} else {
		s.idle = idle
	}
}

// headerDeadline cancels a request whose upstream is silent for too long before the response's header. It
// stands still while the client's body is waited for, and starts again whenever more of that comes.
type headerDeadline struct {
	timeout time.Duration // 0 for none
	cancel  context.CancelFunc

	mu              sync.Mutex
	timer           *time.Timer
	active, expired bool
}

func (d *headerDeadline) begin() {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch d.active = d.timeout > 0; {
	case !d.active:
	case d.timer == nil:
		d.timer = time.AfterFunc(d.timeout, d.expire)
	default:
		d.timer.Reset(d.timeout)
	}
}

func (d *headerDeadline) setPaused(paused bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.active && paused {
		d.timer.Stop()
	} else if d.active {
		d.timer.Reset(d.timeout)
	}
}

func (d *headerDeadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.active {
		d.expired = true
		d.cancel()
	}
}

// end reports whether the deadline had passed.
func (d *headerDeadline) end() (expired bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.active {
		d.active = false
		d.timer.Stop()
	}
	return d.expired
}
