package gateway

import (
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
)

// trip is one request's way to the upstream and back.
type trip struct {
	*proxy
	response *response
	in       *http.Request
	upstream *url.URL
	body     watchedBody
}

func (t *trip) rewrite(pr *httputil.ProxyRequest) {
	// ReverseProxy drops parameters that it cannot parse, lest it read them
	// differently from the upstream. The gateway reads none.
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	resolveDots(pr.Out.URL)
	pr.SetURL(t.upstream)
	t.response.x.forwarding.pass(pr)
	// Again, since a client can have any header dropped by naming it in Connection.
	pr.Out.Header[requestIDHeader] = t.response.headers.requestID()
	if pr.Out.Body != nil {
		t.body.watch(pr.Out.Body, t.response.w, t.stall)
		pr.Out.Body, t.response.unreadBody = &t.body, false
		// Otherwise net/http discards the rest of an HTTP/1 body once the response starts.
		_ = http.NewResponseController(t.response).EnableFullDuplex() // a writer that cannot is used as it is
	}
}

func (t *trip) answered(res *http.Response) error {
	t.response.delivered.Store(true)
	t.body.excuse()
	if res.StatusCode == http.StatusSwitchingProtocols {
		// This header is added to ours after the hijack, out of the writer's sight.
		t.response.headers.dropRivals(res.Header)
		t.response.x.readMeters(res.Header)
		return nil
	}
	if t.response.upstream = res; t.response.wait != nil && t.body.ReadCloser != nil {
		t.body.holdFailures(t.response.wait)
	}
	if _, typed := res.Header["Content-Type"]; !typed {
		t.response.Header()["Content-Type"] = nil // or net/http would guess one
	}
	t.closeIfEarly()
	return nil
}

// closeIfEarly gives up the client's connection when the response starts before
// the request's body has ended. In full duplex net/http would otherwise read
// the next request while the transport may still be reading this one.
func (t *trip) closeIfEarly() {
	if t.early() {
		t.response.Header().Set("Connection", "close")
	}
}

func (t *trip) early() bool {
	return t.in.ProtoMajor == 1 && t.body.ReadCloser != nil && (!t.body.ended.Load() || t.body.stalled.Load())
}

func (t *trip) failed(_ http.ResponseWriter, _ *http.Request, err error) {
	r := t.response
	if r.tunnel != nil {
		return
	}
	t.closeIfEarly()
	timeout, _ := errors.AsType[net.Error](err)
	switch {
	case t.body.stalled.Load():
		r.refuse(plainProblem(http.StatusRequestTimeout, "The rest of the request's body did not come in time."))
		return
	case isCanceled(r.work), isCanceled(r.client) && t.body.failed.Load():
		// The client has left, which is no fault of the upstream. The middleware picks the status.
		return
	case t.body.failed.Load():
		r.refuse(plainProblem(http.StatusBadRequest, "The request's body could not be read."))
		return
	case timeout != nil && timeout.Timeout():
		r.refuse(plainProblem(http.StatusGatewayTimeout, "The upstream service did not answer in time."))
	default:
		r.refuse(plainProblem(http.StatusBadGateway, "The upstream service could not be reached, or gave no valid answer."))
	}
	t.logged.Do(func() {
		t.gateway.log.Warn("upstream failed; this is logged at most once a second",
			"upstream", t.upstream.Host, "request_id", r.headers.requestID()[0], "error", err)
	})
}

// leave bounds what net/http still has to read and write once the handler has returned.
func (t *trip) leave() {
	r := t.response
	if r.tunnel != nil {
		return
	}
	if t.early() {
		t.body.abandon(r.w)
	}
	if r.mayStall(0) {
		r.limitWrite()
	}
}
