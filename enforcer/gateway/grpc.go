package gateway

// This file answers and records gRPC calls, whose HTTP status is 200 however they end.

import (
	"io"
	"maps"
	"net/http"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway/rpcstatus"
)

// grpcCall is what a response needs if its request is a gRPC call.
type grpcCall struct {
	began   time.Time
	timeout string // the client's grpc-timeout

	inGRPC       bool // the response says that it is gRPC too
	codeInHeader bool
	// unframed says that the body is not as gRPC sends one: it has a declared length, or starts with no message's prefix.
	unframed bool
	brokeOff bool // the upstream did, and the trailers are the gateway's
}

// grpcCallOf returns nil for any other request.
func grpcCallOf(req *http.Request) *grpcCall {
	if req.ProtoMajor != 2 || req.Method != http.MethodPost || !rpcstatus.IsGRPC(req.Header.Get("Content-Type")) {
		return nil
	}
	return &grpcCall{began: time.Now(), timeout: req.Header.Get("Grpc-Timeout")}
}

// noteHeader takes the response's header, and returns the status as far as that shows it. c may be nil.
func (c *grpcCall) noteHeader(status int, h http.Header) int {
	if c == nil || status != http.StatusOK || !rpcstatus.IsGRPC(h.Get("Content-Type")) {
		return status
	}
	code := h.Get(rpcstatus.Header)
	c.inGRPC, c.codeInHeader, c.unframed = true, code != "", h.Get("Content-Length") != ""
	if c.codeInHeader {
		return rpcstatus.Status(code)
	}
	return status
}

// noteFirstByte takes the start of the response's body. A message starts with 0 or, if it is compressed, 1.
func (c *grpcCall) noteFirstByte(b byte) { c.unframed = c.unframed || b > 1 }

func (c *grpcCall) ending() rpcstatus.Ending {
	return rpcstatus.Ending{Timeout: c.timeout, Elapsed: time.Since(c.began)}
}

// pastDeadline reports whether the client's own deadline has passed, at which a server resets the stream. c may be nil.
func (c *grpcCall) pastDeadline() bool { return c != nil && c.ending().PastDeadline() }

// callStatus returns the status to record for a call that HTTP would record with status.
func (r *response) callStatus(status int) int {
	c, ending := r.call, r.call.ending()
	switch {
	case !r.delivered.Load():
		return status
	case r.ownProblem && status >= http.StatusInternalServerError && c.pastDeadline():
		return statusClientLeft
	case status != http.StatusOK || !c.inGRPC:
		return status
	}
	ending.Code, ending.Messages = r.callCode(), r.written > r.discarded
	switch {
	case ending.Code != "":
		ending.Canceled = isCanceled(r.work)
	case c.unframed && r.written > 0 && !c.brokeOff:
		return status // a plain HTTP server has repeated the client's Content-Type, which must not make its work free
	default:
		ending.Canceled = r.broken || isCanceled(r.client) || r.heldUpUpstream()
	}
	return ending.Status()
}

// callCode returns the service's grpc-status, or "".
func (r *response) callCode() string {
	h := r.Header()
	switch {
	case r.call.brokeOff:
		return ""
	case r.upstream != nil && r.upstream.Trailer.Get(rpcstatus.Header) != "":
		return r.upstream.Trailer.Get(rpcstatus.Header)
	}
	for _, name := range [...]string{http.TrailerPrefix + rpcstatus.Header, http.TrailerPrefix + "grpc-status"} {
		if values := h[name]; len(values) > 0 {
			return values[0]
		}
	}
	if r.call.codeInHeader && r.written > 0 {
		return "" // it counts in the header only if there is no body
	}
	return h.Get(rpcstatus.Header) // a trailer that was announced is here too
}

// refusal returns a problem in gRPC's terms.
func (c *grpcCall) refusal(p problem) http.Header {
	if p.Status == http.StatusBadGateway && c.pastDeadline() {
		p.Status = http.StatusGatewayTimeout
	}
	return rpcstatus.Refusal{Status: p.Status, Message: p.Detail, Scope: string(p.Scope), RetryAfter: time.Duration(p.RetryAfterMS) * time.Millisecond}.Metadata()
}

// refuseCall answers with only a header, which is gRPC's "trailers-only" and lets a client's retry policy act.
func (r *response) refuseCall(p problem) {
	maps.Copy(r.Header(), r.call.refusal(p))
	if r.asked != nil { // the proxy takes 200 for consent, and makes the call's message of the body
		r.WriteHeader(p.Status)
		_, _ = io.WriteString(r, p.Detail) // it is written to memory
		return
	}
	r.Header().Set("Content-Type", "application/grpc")
	r.WriteHeader(http.StatusOK)
	r.status = p.Status // for the record
}

// endBrokenCall is deferred by the proxy. If the upstream broke off, it ends the call as UNAVAILABLE, which is
// what the client would see with no gateway. The reverse proxy would reset the stream, which reads as INTERNAL.
func (r *response) endBrokenCall() {
	panicked := recover()
	if panicked == nil {
		return
	}
	if panicked != http.ErrAbortHandler || !r.call.inGRPC || r.length >= 0 || r.broken || isCanceled(r.client) { //nolint:errorlint // net/http compares it so
		panic(panicked)
	}
	r.call.brokeOff = true
	for name, values := range r.call.refusal(plainProblem(http.StatusBadGateway, "The upstream service broke off.")) {
		r.Header()[http.TrailerPrefix+name] = values
	}
}
