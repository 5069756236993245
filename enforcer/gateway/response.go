package gateway

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"
)

// headKept is how much of what a handler writes in answer to HEAD is passed on.
// net/http sends none of it, but derives Content-Type from its start and, if it
// all fits a buffer of at most 4 KiB, Content-Length from its size.
const headKept = 4<<10 + 1

var (
	errUnrecorded = errors.New("gateway: the request could not be recorded, so its response is aborted")
	errEnded      = errors.New("gateway: the response was used after its handler returned")
)

// response is the writer that a handler sees. It adds the gateway's headers,
// counts the body, and keeps the client from having the whole response until
// the request is recorded.
//
// A chunked body ends only when the handler returns, so it needs nothing. A
// body with a Content-Length ends with its last byte, which is held back. A
// response with no body ends with its header, which only a flush can send early.
//
// It is not pooled: a handler's stray goroutine must never reach the response
// to another client.
type response struct {
	w       http.ResponseWriter
	x       *exchange // nil once the handler has returned
	headers ownHeaders
	// identity is set once the request is allowed.
	identity identity

	// client is the request's context, and work is the handler's. They differ only on a metered route, where
	// the handler outlives a hang-up.
	client, work context.Context
	wait         *meterWait   // nil unless the route has meters
	body         *meteredBody // nil unless some are in the body
	delivered    atomic.Bool  // the service has been given the request
	discarded    int64        // of the bytes written, those that came after the client had left
	ownProblem   bool         // the gateway itself is answering
	// failedByHangUp says that the handler's 5xx came after its context was canceled.
	failedByHangUp bool

	status     int    // 0 until the final header is written
	length     int64  // of the body that the client expects, or -1 if it cannot tell
	written    int64  // body bytes taken from the handler, held ones included
	held       []byte // taken from the handler and not yet passed on
	last       [1]byte
	head       bool
	unreadBody bool // the request has a body that a refusal would leave to net/http
	broken     bool // a write to the client failed
	closeAfter bool // Connection: close was set before a 1xx
	tunnel     *tunnel
	// upstream is set by the reverse proxy, so that meters can be read from its trailers. A body of known
	// length ends before the proxy copies them.
	upstream *http.Response
	// abortStatus is recorded if the handler gives up on a client that is still there.
	abortStatus int
	// stall is how long a write may wait for the client, or 0 to leave deadlines to the handler.
	stall time.Duration
	// writing is how long such writes have taken in all.
	writing   time.Duration
	readAhead *readAheadBody // nil unless the proxy serves a route with meters

	call      *grpcCall    // nil unless the request is one
	page      *crossOrigin // nil unless the response needs CORS headers
	preflight bool         // the request has no caller, and must get none of the upstream's secrets

	asked    *Question // nil unless another proxy holds the request
	forModel bool      // the route has a usage format
	// These are for a body that is read before the decision: see [response.readBounds].
	bodyStall  time.Duration
	badBody    error
	longBodyOf string // the tenant, while the request has a place among the gateway's longBodies
}

func (r *response) Header() http.Header { return r.w.Header() }

// Unwrap lets an [http.ResponseController] reach deadlines and full duplex.
func (r *response) Unwrap() http.ResponseWriter { return r.w }

func (r *response) WriteHeader(status int) {
	if r.status != 0 || r.tunnel != nil {
		r.w.WriteHeader(status)
		return
	}
	h := r.w.Header()
	if status < 200 && status != http.StatusSwitchingProtocols {
		if h.Get("Connection") == "close" { // as a server that is stopping sets it, for the final response
			r.closeAfter = true
			h.Del("Connection")
		}
		r.w.WriteHeader(status)
		return
	}
	// The gateway's headers are set at the last moment, because until now the handler could overwrite them,
	// and a reverse proxy clears the header after each 1xx.
	if r.closeAfter && status != http.StatusSwitchingProtocols {
		h.Set("Connection", "close")
	}
	if r.headers.stamp(h); r.page != nil {
		r.stampCORS(h)
	}
	if r.x != nil {
		if r.x.answered(r.call.noteHeader(status, h), h); r.body != nil {
			r.startBody(status, h)
		}
	}
	r.w.WriteHeader(status)
	r.status, r.length = status, -1
	r.failedByHangUp = status >= http.StatusInternalServerError && !r.ownProblem && isCanceled(r.work)
	switch declared := h["Content-Length"]; {
	case status == http.StatusSwitchingProtocols:
	case r.head || status == http.StatusNoContent || status == http.StatusNotModified:
		r.length = 0
	case len(declared) > 0:
		if n, err := strconv.ParseInt(declared[0], 10, 64); err == nil && n >= 0 {
			r.length = n
		}
	}
}

func (r *response) Write(p []byte) (int, error) {
	switch {
	case r.tunnel != nil:
		return 0, http.ErrHijacked
	case r.x == nil:
		return 0, errEnded
	case r.status == 0:
		r.WriteHeader(http.StatusOK)
	}
	if r.call != nil && r.written == 0 && len(p) > 0 {
		r.call.noteFirstByte(p[0])
	}
	end := r.written + int64(len(p))
	switch {
	case len(p) == 0:
		return 0, nil
	case r.status == http.StatusNoContent || r.status == http.StatusNotModified:
		return 0, http.ErrBodyNotAllowed
	case r.head:
		r.held = append(r.held, p[:min(len(p), headKept-len(r.held))]...)
		return len(p), nil
	case r.length >= 0 && end > r.length:
		return 0, http.ErrContentLength
	case r.body != nil:
		r.wait.modelWrote.Store(r.body.fromModel)
		if r.body.reader.Scan(p); r.body.filter != nil {
			return r.body.filter.Write(p)
		}
	}
	if end != r.length {
		return r.pass(p)
	}
	if n, err := r.pass(p[:len(p)-1]); err != nil {
		return n, err
	}
	if r.discards() {
		n, err := r.discard(1)
		return len(p) - 1 + n, err
	}
	r.held = append(r.last[:0], p[len(p)-1])
	r.written++
	return len(p), nil
}

func (r *response) pass(p []byte) (int, error) {
	if r.discards() {
		return r.discard(len(p))
	}
	if r.mayStall(len(p)) {
		defer r.limitWrite()()
	}
	n, err := r.w.Write(p)
	r.written += int64(n)
	if r.broken = r.broken || err != nil; err != nil && r.discards() {
		rest, err := r.discard(len(p) - n)
		return n + rest, err
	}
	return n, err
}

func (r *response) Flush() { _ = r.FlushError() }

// FlushError sends what has been written. If that is the whole response, the
// request is recorded now: the handler may be about to wait for the client,
// which would never see an end that was held until the handler returned.
func (r *response) FlushError() error {
	switch {
	case r.tunnel != nil:
		return http.ErrHijacked
	case r.x == nil:
		return errEnded
	case r.status == 0:
		r.WriteHeader(http.StatusOK)
	}
	if r.discards() {
		return r.work.Err()
	}
	if r.written == r.length {
		if err := r.complete(r.endingStatus(true, nil)); err != nil {
			return err
		}
	}
	if r.mayStall(0) {
		defer r.limitWrite()()
	}
	err := http.NewResponseController(r.w).Flush()
	if r.broken = r.broken || err != nil && !errors.Is(err, http.ErrNotSupported); r.discards() {
		return r.work.Err()
	}
	return err
}

// complete records the request, and only then sends the bytes that were held back.
func (r *response) complete(status int) error {
	if r.body != nil && r.body.filter != nil {
		_ = r.body.filter.Close() // it fails only if the client has hung up
	}
	r.x.readMeters(r.Header())
	if r.upstream != nil && r.length > 0 {
		r.x.readMeters(r.upstream.Trailer)
	}
	if !r.record(status) {
		return errUnrecorded
	}
	if len(r.held) > 0 {
		_, _ = r.w.Write(r.held) // the write fails only if the client has hung up
		r.held = nil
	}
	return nil
}

func (r *response) record(status int) bool {
	if r.call != nil {
		status = r.callStatus(status)
	}
	return r.x.record(status, r.written-r.discarded, r.delivered.Load())
}

// end records the request, unless a hijacked connection carries it on, and
// passes on the panic with which the handler ended, if it did.
func (r *response) end(returned bool, panicked any) {
	x, g, t := r.x, r.x.gateway, r.tunnel
	status := r.endingStatus(returned, panicked)
	switch {
	case t != nil && !returned:
		_ = t.end(status) // the handler's panic is the error to report
	case t != nil:
	case !returned:
		x.readMeters(r.Header())
		r.record(status)
	default:
		if r.status == 0 {
			r.WriteHeader(status)
		}
		if r.complete(status) != nil {
			panicked = http.ErrAbortHandler
		}
	}
	if r.wait != nil {
		r.wait.end()
	}
	r.freeLongBody()
	r.x = nil
	if t == nil {
		g.exchanges.Put(x)
		g.inFlight.Add(-1)
	}
	if panicked != nil {
		panic(panicked)
	}
}

// endingStatus is the status for the record, which says whose fault it was if
// the client has no whole response.
func (r *response) endingStatus(returned bool, panicked any) int {
	// A shutdown that only ends the wait for meters has cut no client off.
	cuttingOff := r.x.gateway.cutOff.Err() != nil && (r.wait == nil || !r.wait.clientLeft.Load())
	if r.failedByHangUp && !cuttingOff {
		return statusClientLeft // a 5xx is not billed, so a client could otherwise get work free by hanging up
	}
	if returned && r.status != 0 && !cuttingOff {
		return r.status
	}
	cause, _ := panicked.(error)
	aborted := errors.Is(cause, http.ErrAbortHandler)
	left := r.broken || isCanceled(r.client)
	switch {
	case !returned && !aborted:
		return http.StatusInternalServerError
	case left && cuttingOff && r.status < http.StatusBadRequest:
		return http.StatusServiceUnavailable
	case left:
		return cmp.Or(r.status, statusClientLeft)
	case aborted && r.heldUpUpstream():
		return r.status // a 502 is not billed, so a client could otherwise get work free by reading slowly
	case aborted:
		return r.abortStatus
	}
	return cmp.Or(r.status, http.StatusOK)
}
