package gateway

// This file sends the commonest request, a GET with no body to an http:// upstream, from the request's own goroutine.
// An http.Transport hands each request to two others, which costs a fifth of a bare proxy's CPU. It must, to read
// an answer while a body is still being sent, and so it keeps every other request. Here too, net/http writes and parses.

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/tollbook/tollbook/internal/connections"
)

var errUnaskedSwitch = errors.New("the upstream switched protocols, which the request did not ask for")

// canGoDirect names the methods because [http.Request.Write] does not check one, and over HTTP/2 a client can send any text.
func canGoDirect(in *http.Request) bool {
	return (in.Method == http.MethodGet || in.Method == http.MethodHead) && in.ContentLength == 0 && in.Header["Upgrade"] == nil
}

// tryDirect is one try, on a connection of [directConns].
func (s *sender) tryDirect(out *http.Request) (*http.Response, error) {
	ctx, address := out.Context(), s.upstream.url.Host
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	c := s.direct.take(address)
	var idle time.Duration
	if s.reused = c != nil; s.reused {
		idle = time.Since(c.idleSince)
	} else {
		s.connecting = true
		conn, err := s.dial(ctx)
		if err != nil {
			return nil, err
		}
		c = newDirectConn(conn.(*upstreamConn), address)
	}
	s.connecting, s.connected = false, true
	s.use(c.upstreamConn, idle)
	s.response.delivered.Store(true) // if the try fails, blame looks closer
	body := &directBody{conns: s.direct, conn: c, unwatch: context.AfterFunc(ctx, c.close)}
	res, err := c.exchange(out, s.deadline.timeout)
	if err != nil {
		body.release(false)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, errTimeout
		}
		return nil, cmp.Or(ctx.Err(), err)
	}
	if res.Body == http.NoBody {
		body.release(!res.Close)
	} else {
		body.source, body.ctx, body.reusable, res.Body = res.Body, ctx, !res.Close, body
	}
	return res, nil
}

func (s *sender) dial(ctx context.Context) (net.Conn, error) {
	address, err := httpguts.PunycodeHostPort(net.JoinHostPort(s.upstream.url.Hostname(), cmp.Or(s.upstream.url.Port(), "80")))
	if err != nil {
		return nil, err
	}
	return s.transport.DialContext(ctx, "tcp", address)
}

// directConn is an HTTP/1.1 connection that one request at a time has to itself.
type directConn struct {
	*upstreamConn
	address   string
	limit     io.LimitedReader // bounds a response's header
	reader    *bufio.Reader
	writer    *bufio.Writer
	close     func()
	idleSince time.Time
}

func newDirectConn(conn *upstreamConn, address string) *directConn {
	c := &directConn{upstreamConn: conn, address: address, limit: io.LimitedReader{R: conn}, writer: bufio.NewWriter(conn)}
	c.reader, c.close = bufio.NewReader(&c.limit), func() { _ = conn.Close() } // it fails only if it is closed already
	return c
}

// exchange sends a request, and returns once the header of its final response has come. timeout is 0 for none.
func (c *directConn) exchange(out *http.Request, timeout time.Duration) (*http.Response, error) {
	if timeout > 0 { // setting a deadline fails only on a closed connection, as the write then does
		_ = c.SetDeadline(time.Now().Add(timeout))
		defer func() { _ = c.SetDeadline(time.Time{}) }()
	}
	if err := cmp.Or(out.Write(c.writer), c.writer.Flush()); err != nil {
		return nil, err
	}
	for c.limit.N = maxUpstreamHeaderBytes; ; {
		res, err := http.ReadResponse(c.reader, out)
		switch {
		case err != nil:
			return nil, err
		case res.StatusCode == http.StatusSwitchingProtocols:
			return nil, errUnaskedSwitch
		case res.StatusCode >= http.StatusOK:
			c.limit.N = math.MaxInt64
			return res, nil
		case res.StatusCode >= http.StatusContinue: // the reverse proxy's hook passes it on, and never fails
			_ = httptrace.ContextClientTrace(out.Context()).Got1xxResponse(res.StatusCode, textproto.MIMEHeader(res.Header))
		}
	}
}

// directBody is a response's body, which frees its connection at its end. Close may interrupt a Read.
type directBody struct {
	source   io.Reader
	ctx      context.Context
	conns    *directConns
	conn     *directConn
	unwatch  func() bool // false if the request's end has closed the connection
	reusable bool
	released sync.Once
}

func (b *directBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p) // after io.EOF this no longer touches the connection
	if errors.Is(err, io.EOF) {
		b.release(b.reusable)
	} else if err != nil {
		b.release(false)
		err = cmp.Or(b.ctx.Err(), err)
	}
	return n, err
}

func (b *directBody) Close() error {
	b.release(false)
	return nil
}

func (b *directBody) release(reusable bool) {
	b.released.Do(func() {
		if b.unwatch() && reusable && b.conn.reader.Buffered() == 0 {
			b.conns.put(b.conn)
		} else {
			b.conn.close()
		}
	})
}

// directConns are the idle connections, by address, the longest idle first.
type directConns struct {
	mu    sync.Mutex
	idle  map[string][]*directConn
	sweep *time.Timer // nil while there is none
}

// take returns an idle connection, or nil. It passes over one on which the upstream has
// closed or spoken since its last answer, which would be taken for the next caller's.
func (d *directConns) take(address string) *directConn {
	for {
		d.mu.Lock()
		idle := d.idle[address]
		if len(idle) == 0 {
			d.mu.Unlock()
			return nil
		}
		c := idle[len(idle)-1]
		d.idle[address] = slices.Delete(idle, len(idle)-1, len(idle))
		d.mu.Unlock()
		if !connections.HasUnread(c.Conn) {
			return c
		}
		c.close()
	}
}

func (d *directConns) put(c *directConn) {
	c.idleSince = time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sweep == nil {
		d.idle = map[string][]*directConn{}
		d.sweep = time.AfterFunc(idleConnTimeout, func() { d.closeIdleFor(idleConnTimeout - time.Second) })
	}
	if idle := d.idle[c.address]; len(idle) < idleConns {
		d.idle[c.address] = append(idle, c)
	} else {
		c.close()
	}
}

// closeIdleFor closes the connections that have been idle for so long, and sets the sweep for the oldest of the rest.
func (d *directConns) closeIdleFor(age time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var oldest time.Duration
	for address, idle := range d.idle {
		n := 0
		for ; n < len(idle) && time.Since(idle[n].idleSince) >= age; n++ {
			idle[n].close()
		}
		if n == len(idle) {
			delete(d.idle, address)
			continue
		}
		oldest, d.idle[address] = max(oldest, time.Since(idle[n].idleSince)), slices.Delete(idle, 0, n)
	}
	if len(d.idle) > 0 {
		d.sweep.Reset(idleConnTimeout - oldest)
	} else if d.sweep != nil {
		d.sweep.Stop()
		d.sweep = nil
	}
}
