package gateway

// This file keeps a client that has stopped sending or reading from holding a slot or a
// connection. Setting a deadline fails only on a writer that has no connection.

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// unreadBodyWait bounds the wait for a request body that nobody will use. To reuse the connection,
	// net/http reads up to 256 KiB of it before it answers, and sets no deadline for that.
	unreadBodyWait = 2 * time.Second
	// bufferedBytes of a response fit net/http's buffer, so writing them cannot wait.
	bufferedBytes = 2 << 10
)

var longAgo = time.Unix(1, 0)

func abandonBody(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(unreadBodyWait))
}

// mayStall reports whether writing n more bytes needs a deadline.
func (r *response) mayStall(n int) bool { return r.stall != 0 && r.written+int64(n) > bufferedBytes }

// limitWrite sets a deadline, to be lifted after the write: on HTTP/2 it would
// otherwise end a stream that is only waiting for the upstream.
func (r *response) limitWrite() (lift func()) {
	began := time.Now()
	_ = http.NewResponseController(r.w).SetWriteDeadline(began.Add(r.stall))
	return func() {
		r.writing += time.Since(began)
		_ = http.NewResponseController(r.w).SetWriteDeadline(time.Time{})
	}
}

// watchedBody notes how a request's body ended, and ends one that has stalled. The
// transport reads it on a goroutine of its own, which can outlast the handler.
type watchedBody struct {
	io.ReadCloser
	ended, failed, stalled atomic.Bool
	closed                 atomic.Bool // by the gateway, so a read that fails is not the client's doing

	stall   time.Duration
	timer   *time.Timer
	reading sync.Mutex

	mu sync.Mutex
	w  http.ResponseWriter // nil once the deadline is disabled
	// If wait is set, a failed read does not return until held is done. On that error the transport would
	// close the upstream's connection, and the meters that are still to come would be lost.
	wait    *meterWait
	held    context.Context
	release context.CancelFunc
}

func (b *watchedBody) watch(body io.ReadCloser, w http.ResponseWriter, stall time.Duration) {
	b.ReadCloser, b.w, b.stall, b.timer = body, w, stall, time.AfterFunc(time.Hour, b.interrupt)
	b.timer.Stop()
}

// disableDeadline lets the body pause for any length of time from now on, as one side of a two-way stream may.
func (b *watchedBody) disableDeadline() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.w = nil
}

func (b *watchedBody) interrupt() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.w != nil {
		b.stalled.Store(true)
		_ = http.NewResponseController(b.w).SetReadDeadline(longAgo)
	}
}

// abandon gives up on the rest of the body. It first interrupts the transport's read, because net/http lifts
// the deadline if it has to do that itself.
func (b *watchedBody) abandon(w http.ResponseWriter) {
	if http.NewResponseController(w).SetReadDeadline(longAgo) == nil {
		b.reading.Lock()
		defer b.reading.Unlock()
		abandonBody(w)
	}
}

// holdFailures keeps a body that breaks off from ending a metered response that has started.
func (b *watchedBody) holdFailures(wait *meterWait) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.wait = wait
	b.held, b.release = context.WithCancel(wait.ctx)
}

func (b *watchedBody) Close() error {
	b.closed.Store(true)
	b.mu.Lock()
	if b.wait != nil {
		b.release()
	}
	b.mu.Unlock()
	return b.ReadCloser.Close()
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.readInTime(p)
	if b.failed.Load() {
		b.mu.Lock()
		wait, held := b.wait, b.held
		b.mu.Unlock()
		if wait != nil {
			wait.start()
			<-held.Done()
		}
	}
	return n, err
}

func (b *watchedBody) readInTime(p []byte) (int, error) {
	b.reading.Lock()
	defer b.reading.Unlock()
	b.timer.Reset(b.stall)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	if errors.Is(err, io.EOF) {
		b.ended.Store(true)
	} else if err != nil && !b.closed.Load() {
		b.failed.Store(true)
	}
	return n, err
}
