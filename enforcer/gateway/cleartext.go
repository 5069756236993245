package gateway

import (
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

// acceptCleartextHTTP2 lets a server take HTTP/2 without TLS, as gRPC clients often send it, beside its other protocols.
//
// net/http then waits for a new connection's first bytes before it reads a request. If they are late it cancels the connection's
// context but keeps it open, and a request that still came would pass for one whose client had left. So such a connection is closed.
func acceptCleartextHTTP2(server *http.Server) {
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)

	var silent sync.Map // of net.Conn, to the *time.Timer that closes it
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if _, secure := conn.(*tls.Conn); secure {
			return
		}
		if state == http.StateNew && server.ReadHeaderTimeout > 0 {
			silent.Store(conn, time.AfterFunc(server.ReadHeaderTimeout, func() { _ = conn.Close() }))
		} else if timer, ok := silent.Load(conn); ok {
			timer.(*time.Timer).Stop()
			silent.Delete(conn)
		}
	}
}
