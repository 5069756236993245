package envoy

// After this process has been frozen, a connection holds calls that Envoy has long given up
// on, and further back the frames that cancel them. gRPC starts each call as it reads it, so
// the call would be billed before its cancellation was read. This file lets it wait for that.

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"

	"github.com/tollbook/tollbook/internal/connections"
)

const (
	// After longPause without a read, the bytes that come next may be old. It is well below the snippet's timeout.
	longPause = 500 * time.Millisecond
	// With the socket empty, a read that waits for emptyAfter has found nothing buffered by TLS either.
	// It is what a call after an idle pause loses.
	emptyAfter = time.Millisecond
	// maxCatchUp ends the wait on a connection that is too busy ever to be empty.
	maxCatchUp = 250 * time.Millisecond
)

// backlogConn knows when it has been read up to the present. It is its own AuthInfo,
// which is the way that gRPC offers from a connection to its calls.
type backlogConn struct {
	net.Conn
	lastRead time.Time
	backlog  atomic.Pointer[backlog] // the latest
}

type backlog struct {
	read chan struct{} // closed by end
	end  func()
}

func (*backlogConn) AuthType() string { return "insecure" }

// Read is called by one goroutine, which has handled all whole frames of the reads before.
func (c *backlogConn) Read(p []byte) (int, error) {
	if b := c.backlog.Load(); b != nil {
		select {
		case <-b.read:
		default:
			if !connections.HasUnread(c.Conn) { // on a busy machine the timer could beat a read that has bytes to return
				defer time.AfterFunc(emptyAfter, b.end).Stop()
			}
		}
	}
	n, err := c.Conn.Read(p)
	now := time.Now()
	if now.Sub(c.lastRead) >= longPause && n > 0 {
		read := make(chan struct{})
		b := &backlog{read, sync.OnceFunc(func() { close(read) })}
		time.AfterFunc(maxCatchUp, b.end)
		c.backlog.Store(b)
	}
	c.lastRead = now
	return n, err
}

// awaitBacklog returns once the call's context has any cancellation that was sent before the call was read.
func awaitBacklog(ctx context.Context, from *peer.Peer) {
	if conn, ok := from.AuthInfo.(*backlogConn); ok {
		if b := conn.backlog.Load(); b != nil {
			select {
			case <-b.read:
			case <-ctx.Done():
			}
		}
	}
}

// backlogCredentials make each connection a [backlogConn]. TLS, if any, is the listener's.
type backlogCredentials struct {
	credentials.TransportCredentials
}

func newBacklogCredentials() backlogCredentials {
	return backlogCredentials{insecure.NewCredentials()}
}

func (backlogCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn := &backlogConn{Conn: raw}
	return conn, conn, nil
}
