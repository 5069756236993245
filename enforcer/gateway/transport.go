package gateway

// This file makes the connections to upstreams.

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// idleConns is generous because net/http's 2 for a host would have a busy
	// proxy open a connection for nearly every request, and run out of ports.
	idleConns              = 1024
	idleConnTimeout        = 50 * time.Second
	maxUpstreamHeaderBytes = 1 << 20
	unacknowledgedTimeout  = 20 * time.Second // as in grpc-go
)

// protocol is how a request goes to an upstream.
type protocol int

const (
	overHTTP protocol = iota // HTTP/1.1, or HTTP/2 if TLS agrees on it
	overGRPC                 // HTTP/2, with or without TLS
	protocolCount
)

var protocolNames = [protocolCount]string{"http", "grpc"}

func newTransport(over protocol, dialTimeout time.Duration, whenRoom dialWhenRoom) *http.Transport {
	protocols := new(http.Protocols)
	protocols.SetHTTP2(true)
	protocols.SetHTTP1(over == overHTTP)
	protocols.SetUnencryptedHTTP2(over == overGRPC)
	return &http.Transport{
		Proxy:                  beforeEachConnection,
		Protocols:              protocols,
		DialContext:            dialRefusingLoops(&net.Dialer{Timeout: dialTimeout}, whenRoom),
		TLSHandshakeTimeout:    dialTimeout,
		ExpectContinueTimeout:  time.Second,
		MaxIdleConns:           4 * idleConns,
		MaxIdleConnsPerHost:    idleConns,
		IdleConnTimeout:        idleConnTimeout,
		MaxResponseHeaderBytes: maxUpstreamHeaderBytes,
		DisableCompression:     true,
	}
}

// dialWhenRoom is [ProxyOptions.DialWhenRoom].
type dialWhenRoom func(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error)

func (whenRoom dialWhenRoom) within(ctx context.Context, wait time.Duration, dial func() (net.Conn, error)) (net.Conn, error) {
	if whenRoom == nil {
		return dial()
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	return whenRoom(ctx, dial)
}

var errLoop = errors.New("the upstream is the gateway's own address; name the server that is behind it")

// dialRefusingLoops refuses to connect to the address that the request came in on. A request would otherwise
// loop through the gateway, and be charged each time, until sockets ran out.
func dialRefusingLoops(dialer *net.Dialer, whenRoom dialWhenRoom) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := whenRoom.within(ctx, dialer.Timeout, func() (net.Conn, error) { return dialer.DialContext(ctx, network, address) })
		if err != nil {
			return nil, err
		}
		if own, ok := ctx.Value(http.LocalAddrContextKey).(net.Addr); ok && own.String() == conn.RemoteAddr().String() {
			return nil, errors.Join(errLoop, conn.Close())
		}
		return &upstreamConn{Conn: conn}, nil
	}
}

// upstreamConn is a connection that can tell, once it has failed, whether a request reached the upstream.
//
// An upstream may close an idle connection just as a request is written to it. TCP shows that: the upstream's
// orderly close acknowledges all that it had received, and the request is not among it. A reset shows nothing.
type upstreamConn struct {
	net.Conn
	reading sync.Mutex
	written atomic.Int64
	reset   atomic.Bool // it failed otherwise than by an orderly close

	closing      sync.Once
	acknowledged atomic.Pointer[int64] // bytes, when it was closed; nil if that is not known
}

// connUnder returns the connection under the transport's, and whether it carries HTTP/2, and so other requests too.
func connUnder(conn net.Conn, over protocol) (own *upstreamConn, http2 bool) {
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn().(*upstreamConn), secure.ConnectionState().NegotiatedProtocol == "h2"
	}
	return conn.(*upstreamConn), over == overGRPC
}

// failWhenUnacknowledged makes an HTTP/2 connection fail soon after its host has vanished. It would otherwise take every request
// for a quarter of an hour. HTTP/1 does without, because the kernel also counts the time for which an upstream leaves a body unread.
func (c *upstreamConn) failWhenUnacknowledged() {
	if socket, ok := c.Conn.(syscall.Conn); ok {
		limitUnacknowledged(socket, unacknowledgedTimeout)
	}
}

func (c *upstreamConn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	n, err := c.Conn.Read(p)
	c.note(err)
	return n, err
}

func (c *upstreamConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.written.Add(int64(n))
	c.note(err)
	return n, err
}

// note takes an error. A write gets EPIPE after an orderly close, or after a reset that a read has noted.
func (c *upstreamConn) note(err error) {
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) && !errors.Is(err, syscall.EPIPE) {
		c.reset.Store(true)
	}
}

// CloseWrite lets a tunnel pass on that the client has no more to send.
func (c *upstreamConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (c *upstreamConn) Close() error {
	if socket, ok := c.Conn.(syscall.Conn); ok {
		c.closing.Do(func() { c.acknowledged.Store(bytesAcknowledged(socket)) })
	}
	return c.Conn.Close()
}

// deliveredPast reports whether the upstream may have received more than the first n bytes. Ask only after
// the upstream has ended the connection.
func (c *upstreamConn) deliveredPast(n int64) bool {
	if c.written.Load() == n {
		return false
	}
	acknowledged := c.acknowledged.Load()
	if acknowledged == nil {
		return true
	}
	c.reading.Lock() // the last read may be about to note a reset
	defer c.reading.Unlock()
	return c.reset.Load() || *acknowledged > n
}
