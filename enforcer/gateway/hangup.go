package gateway

// This file handles clients that hang up. A request that never reached the service is not billed. One that did
// reach it is billed, and on a metered route it runs on to its end, because the service reports the usage
// last.

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// statusClientLeft is nginx's, so that live records agree with imported ones.
const statusClientLeft = 499

const (
	defaultMeterWait = 5 * time.Minute
	// maxModelWaits is how many waits in a row a model's stream gets while it keeps coming. With only one,
	// a client could ask for what it wants and then for a long tail, hang up in between, and pay for nothing.
	maxModelWaits = 12
)

type socketKey struct{}

// withSocket is a server's ConnContext, which lets [hasLeft] ask the kernel about the client.
func withSocket(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	if socket, ok := conn.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			return context.WithValue(ctx, socketKey{}, raw)
		}
	}
	return ctx
}

// hasLeft reports whether the sender of the request with this context has hung up.
// The context alone can be late: net/http starts to watch a connection only as the handler
// starts, and not before the request's body has been read.
func hasLeft(ctx context.Context) bool {
	if isCanceled(ctx) {
		return true
	}
	socket, ok := ctx.Value(socketKey{}).(syscall.RawConn)
	return ok && peerHasClosed(socket)
}

func isCanceled(ctx context.Context) bool { return errors.Is(ctx.Err(), context.Canceled) }

// meterWait keeps a metered request running for a bounded time after its client has left.
type meterWait struct {
	response *response
	gateway  *Gateway
	// ctx is the handler's. It ends when the wait does, and not when the client leaves.
	ctx          context.Context
	cancel       context.CancelFunc
	stopWatching func() bool // for the client to leave

	started sync.Once
	// clientLeft is set if the client left by itself, and was not cut off by a shutdown.
	clientLeft atomic.Bool
	// modelWrote is set whenever some of a model's answer comes.
	modelWrote atomic.Bool
}

// waitForMeters returns the context for the handler.
func (r *response) waitForMeters() context.Context {
	w := &meterWait{response: r, gateway: r.x.gateway}
	if deadline, ok := r.client.Deadline(); ok {
		w.ctx, w.cancel = context.WithDeadline(context.WithoutCancel(r.client), deadline)
	} else {
		w.ctx, w.cancel = context.WithCancel(context.WithoutCancel(r.client))
	}
	r.wait, r.work = w, w.ctx
	w.stopWatching = context.AfterFunc(r.client, func() {
		if isCanceled(r.client) {
			w.start()
		}
	})
	return w.ctx
}

// start begins the wait, unless the service has no request to report on.
func (w *meterWait) start() {
	w.started.Do(func() {
		g := w.gateway
		if w.clientLeft.Store(g.cutOff.Err() == nil); !w.response.delivered.Load() {
			w.cancel()
			return
		}
		// A model may think in silence for as long as two waits, and hanging up must not make that free.
		w.modelWrote.Store(w.response.forModel)
		go w.cancelWhenOver()
	})
}

func (w *meterWait) cancelWhenOver() {
	defer w.cancel()
	for range maxModelWaits {
		select {
		case <-w.ctx.Done():
			return
		case <-w.gateway.cutOff.Done():
			return
		case <-time.After(w.gateway.meterWait):
			if !w.modelWrote.Swap(false) {
				return
			}
		}
	}
}

// discards reports whether the response has nobody to go to, and is read only for its meters.
func (r *response) discards() bool {
	if r.wait == nil || r.ownProblem || !r.broken && !isCanceled(r.client) {
		return false
	}
	r.wait.start()
	return true
}

// discard takes n bytes that are not sent, and so not charged for. It fails once the
// wait is over, which stops a handler that does not watch its context.
func (r *response) discard(n int) (int, error) {
	if err := r.wait.ctx.Err(); err != nil {
		return 0, err
	}
	r.written, r.discarded = r.written+int64(n), r.discarded+int64(n)
	return n, nil
}

// end cleans up once the handler has returned.
func (w *meterWait) end() {
	w.stopWatching()
	w.cancel()
	// A client that has closed only its sending side must not take part of a body for the whole.
	if r := w.response; r.discarded > 0 && r.tunnel == nil {
		_ = http.NewResponseController(r.w).SetWriteDeadline(longAgo) // it fails only where there is no connection
	}
}
