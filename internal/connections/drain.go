package connections

// http.Server.Shutdown loses requests in three ways. Closing the port resets the connections in the kernel's queue.
// It drops a request that it reads afterwards. And it closes idle connections just as their clients reuse them.

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// handshakeWait is how long TCP handshakes that have begun get to end.
	handshakeWait = 200 * time.Millisecond
	// quietWait is how long a listener must have had no request before its idle connections are closed.
	quietWait = time.Second
	// firstRequestWait is how long a new connection gets to send its first request.
	firstRequestWait = 5 * time.Second
)

// StopAccepting closes the port once its server has accepted every connection that a client
// takes to be open, or when ctx is done. The server's Serve then returns [net.ErrClosed].
func (l *Listener) StopAccepting(ctx context.Context) {
	if last := l.lastAccepted.Load(); ignoreNewConnections(l.socket) && last != 0 && now()-last < int64(firstRequestWait) {
		loop.Pause(ctx, handshakeWait, nil)
	}
	for isReadable(l.socket) && ctx.Err() == nil {
		loop.Pause(ctx, time.Millisecond, nil)
	}
	_ = l.socket.Close() // it fails only if it is closed already
	select {
	case <-l.acceptEnded:
	case <-ctx.Done():
	}
}

// Drain stops accepting, and returns once all of the listener's connections are closed, or when ctx is done.
//
// Requests are still served, and each answer tells its client to close the connection. A client that is busy
// thus closes all of its own. The others are closed here, once no client has sent a request for a second.
func (l *Listener) Drain(ctx context.Context) {
	l.StopAccepting(ctx)
	l.draining.Store(true)
	for l.closeIdleIfQuiet() > 0 && ctx.Err() == nil {
		loop.Pause(ctx, searchEvery, nil)
	}
}

// closeIdleIfQuiet returns how many connections were open.
func (l *Listener) closeIdleIfQuiet() (open int) {
	var idle []idleConn
	lastUse := l.lastRequest.Load()
	l.budget.mu.Lock()
	for c := range l.budget.accepted.members {
		if c.listener != l {
			continue
		}
		open++
		switch since := c.idleSince.Load(); {
		case since == busy:
		case c.used.Load() || now()-since >= int64(firstRequestWait):
			idle, lastUse = append(idle, idleConn{c, since}), max(lastUse, since)
		}
	}
	l.budget.mu.Unlock()
	if now()-lastUse < int64(quietWait) {
		return open
	}
	for _, c := range idle {
		if c.claim(c.since) {
			_ = c.Close() // it fails only if it is closed already
		}
	}
	return open
}
