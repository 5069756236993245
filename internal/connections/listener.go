package connections

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// Kind says how a listener's connections are counted.
type Kind int

// The kinds.
const (
	// Public is for an HTTP server, which must be given to [Listener.Watch].
	Public Kind = iota
	// Admin is like Public, and may also use the descriptors that are kept for health checks.
	Admin
	// ForProxies is for a server that does not tell when its connections are idle, and that serves only trusted
	// proxies. A connection counts as idle until such a proxy has sent something on it.
	ForProxies
)

// Listener accepts the connections that its budget has room for. One that must wait for room holds up
// those behind it, in the kernel's queue. One whose client already has its share is closed.
type Listener struct {
	socket *net.TCPListener
	budget *Budget
	kind   Kind

	closed, draining atomic.Bool
	// lastAccepted is kept always, and lastRequest only while draining.
	lastAccepted, lastRequest atomic.Int64
	acceptEnded               chan struct{}
	endAccept                 func()
}

// Listen opens a TCP port.
func (b *Budget) Listen(address string, kind Kind) (*Listener, error) {
	// A socket of Multipath TCP, which is Go's default, takes no filter: see ignoreNewConnections.
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	socket, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	l := &Listener{socket: socket.(*net.TCPListener), budget: b, kind: kind, acceptEnded: make(chan struct{})}
	l.endAccept = sync.OnceFunc(func() { close(l.acceptEnded) })
	return l, nil
}

// Addr implements [net.Listener].
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// Close implements [net.Listener]. Closing again is no error.
func (l *Listener) Close() error {
	l.closed.Store(true)
	if err := l.socket.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// Accept implements [net.Listener].
func (l *Listener) Accept() (net.Conn, error) {
	for {
		socket, err := l.socket.AcceptTCP()
		if err != nil {
			if errors.Is(err, net.ErrClosed) {
				l.endAccept()
			}
			return nil, err
		}
		l.lastAccepted.Store(now())
		peer := socket.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
		c := &conn{TCPConn: socket, budget: l.budget, listener: l, key: holderKey{Client(peer), l.kind == Admin}, trusted: l.budget.gateway.Load().Trusts(peer)}
		result := l.budget.admit(c)
		for ; result == mustWait && !l.closed.Load(); result = l.budget.admit(c) {
			time.Sleep(retryEvery)
		}
		switch {
		case result != admitted:
			l.budget.countRefusal()
			_ = socket.Close() // nothing was written
		case l.kind == ForProxies && c.trusted:
			return busyOnceRead{c}, nil
		default:
			return c, nil
		}
	}
}

type busyOnceRead struct{ *conn }

func (c busyOnceRead) Read(p []byte) (int, error) {
	n, err := c.conn.Read(p)
	c.idleSince.Store(busy)
	return n, err
}

// connKey is the key of a request's *conn in its context.
type connKey struct{}

// Watch makes a server tell the listener which connections are idle, and ask its clients to close theirs during [Listener.Drain].
// Call it before the server starts. TLS may be between the two.
func (l *Listener) Watch(server *http.Server) {
	handler, connContext, connState := server.Handler, server.ConnContext, server.ConnState
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if l.draining.Load() {
			if l.lastRequest.Store(now()); req.Header["Upgrade"] == nil {
				w.Header().Set("Connection", "close") // over HTTP/2, net/http sends GOAWAY for it
			}
		}
		handler.ServeHTTP(w, req)
	})
	server.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		if connContext != nil {
			ctx = connContext(ctx, c)
		}
		return context.WithValue(ctx, connKey{}, withoutTLS(c))
	}
	server.ConnState = func(accepted net.Conn, state http.ConnState) {
		if connState != nil {
			connState(accepted, state)
		}
		// A connection becomes active only with a whole header, so one that trickles its header stays idle.
		switch c, ok := withoutTLS(accepted).(*conn); {
		case ok && state == http.StateActive:
			c.idleSince.Store(busy)
		case ok && state == http.StateIdle:
			c.used.Store(true)
			c.idleSince.Store(now())
		}
	}
}
