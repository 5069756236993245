package gateway

import (
	"bufio"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
)

const endOfHeader = "\r\n\r\n"

// tunnel is a hijacked connection, usually a WebSocket. It may outlive its
// handler, so it takes over the exchange, and records the request when it is closed.
type tunnel struct {
	net.Conn
	x      *exchange
	status int
	ended  sync.Once

	writing sync.Mutex
	// matched is how much of endOfHeader has gone by. A handler that hijacks
	// before WriteHeader writes the header itself, and that is not body.
	matched int
	written atomic.Int64
}

// Hijack hands over the connection, with the gateway's headers in Header for a
// handler that goes on to write them itself.
func (r *response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	switch {
	case r.tunnel != nil:
		return nil, nil, http.ErrHijacked
	case r.x == nil:
		return nil, nil, errEnded
	case r.status != 0 && r.written == r.length:
		// Hijacking flushes, and this response is already whole.
		if err := r.FlushError(); err != nil {
			return nil, nil, err
		}
	}
	conn, buffered, err := http.NewResponseController(r.w).Hijack()
	if err != nil {
		return nil, nil, err
	}
	t := &tunnel{Conn: conn, x: r.x, status: r.status, matched: len(endOfHeader)}
	t.written.Store(r.written)
	if r.status == 0 {
		t.status, t.matched = http.StatusSwitchingProtocols, 0
		r.headers.stamp(r.w.Header())
		r.x.answered(t.status, r.w.Header())
	}
	r.tunnel = t
	r.x.gateway.tunnels.Store(t, nil)
	_ = buffered.Flush() // a broken connection fails the handler's next write too
	buffered.Writer.Reset(t)
	return t, buffered, nil
}

func (t *tunnel) Write(p []byte) (int, error) {
	t.writing.Lock()
	defer t.writing.Unlock()
	body := p
	for ; t.matched < len(endOfHeader) && len(body) > 0; body = body[1:] {
		if body[0] == endOfHeader[t.matched] {
			t.matched++
		} else {
			t.matched = 0
		}
	}
	// Counted first, because the peer can answer these bytes by closing, and so
	// cause the record, before Write has returned.
	t.written.Add(int64(len(body)))
	n, err := t.Conn.Write(p)
	t.written.Add(-int64(min(len(p)-n, len(body))))
	return n, err
}

// Close records the request, and only then lets the client see the end.
func (t *tunnel) Close() error { return t.end(t.status) }

func (t *tunnel) end(status int) error {
	t.ended.Do(func() {
		g := t.x.gateway
		t.x.record(status, t.written.Load(), true)
		g.tunnels.Delete(t)
		g.inFlight.Add(-1)
	})
	return t.Conn.Close()
}
