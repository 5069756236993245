package server

import (
	"io"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

// oneConn is a listener that has one connection to give.
type oneConn struct {
	net.Conn
	given bool
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.given {
		return nil, net.ErrClosed
	}
	l.given = true
	return l.Conn, nil
}

func (l *oneConn) Addr() net.Addr { return l.LocalAddr() }
func (l *oneConn) Close() error   { return nil }

func TestABodyThatNeverComesHoldsUpNoRefusal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, conn := net.Pipe()
		defer func() { _ = client.Close() }()
		_ = client.SetDeadline(time.Now().Add(time.Minute))
		_ = (&http.Server{Handler: withBodyDeadline(http.NotFoundHandler())}).Serve(&oneConn{Conn: conn})
		_, _ = io.WriteString(client, "POST / HTTP/1.1\r\nHost: admin.test\r\nContent-Length: 10\r\n\r\n")
		answer, err := io.ReadAll(client)
		if err != nil || len(answer) == 0 {
			t.Errorf("got %q, and then %v", answer, err)
		}
	})
}
