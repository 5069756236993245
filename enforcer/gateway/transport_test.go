package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
)

// HideClosesUntilAWrite makes the proxy learn that an upstream has closed an idle connection only once it has
// written a request to it, as when the two cross on a network. It returns a count of such connections.
func HideClosesUntilAWrite(g *Gateway) (count func() int64) {
	var hidden atomic.Int64
	for _, t := range transportsOf(g) {
		t.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return &upstreamConn{Conn: &lateClose{TCPConn: conn.(*net.TCPConn), hidden: &hidden, woken: make(chan struct{}, 1)}}, nil
		}
	}
	return hidden.Load
}

func transportsOf(g *Gateway) (all []*http.Transport) {
	for p := range g.reverseProxies.Range {
		all = append(all, p.(*proxy).transports[:]...)
	}
	return all
}

type lateClose struct {
	*net.TCPConn
	hidden          *atomic.Int64
	answered, ended atomic.Bool
	woken           chan struct{}
}

func (c *lateClose) wake() {
	select {
	case c.woken <- struct{}{}:
	default:
	}
}

func (c *lateClose) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if c.answered.Store(true); errors.Is(err, io.EOF) {
		c.ended.Store(true)
		c.hidden.Add(1)
		<-c.woken
	}
	return n, err
}

func (c *lateClose) Write(p []byte) (int, error) {
	if c.answered.Load() {
		defer c.wake()
	}
	return c.TCPConn.Write(p)
}

// SyscallConn keeps the kernel from being asked about the close before a read has met it.
func (c *lateClose) SyscallConn() (syscall.RawConn, error) {
	if !c.ended.Load() {
		return nil, errors.ErrUnsupported
	}
	return c.TCPConn.SyscallConn()
}

func (c *lateClose) Close() error {
	c.wake()
	return c.TCPConn.Close()
}

// TrustUpstreams makes the proxy trust these authorities. Call it before the first request.
func TrustUpstreams(g *Gateway, roots *x509.CertPool) {
	for _, t := range transportsOf(g) {
		t.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
}
