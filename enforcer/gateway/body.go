package gateway

// This file connects a request and its response to the reading of meters from the response's body.

import (
	"errors"
	"net/http"

	"github.com/tollbook/tollbook/enforcer/metering"
)

// meteredBody is what a response needs on a route that has meters or dimensions in the body.
type meteredBody struct {
	chat *metering.ChatRequest // nil unless the gateway may have asked for usage in the client's place
	// fromModel says that the route has a usage format, so its responses end by themselves.
	fromModel bool
	// compressedLater says that a middleware outside the gateway announced its compression before the handler ran.
	// The bytes that pass here are then still plain.
	compressedLater bool

	reader *metering.Body        // set with the response's header
	filter *metering.UsageFilter // nil unless the stream is edited
}

// readsBody reports whether the request was allowed on a route that has meters or dimensions in the body.
func (r *response) readsBody() bool { return r.x.meters != nil && r.x.decision.Endpoint().ReadsBody() }

// prepareRequest makes sure that the response to req will have meters that can be read.
func (r *response) prepareRequest(req *http.Request) error {
	r.x.meters.NoteRequest(req)
	route := r.x.decision.Endpoint()
	chat, err := metering.PrepareRequest(route, req)
	if err == nil {
		r.body = &meteredBody{chat: chat, fromModel: route.Usage != "", compressedLater: len(metering.Encodings(r.Header())) > 0}
	}
	return err
}

var (
	errBodyStalled = errors.New("gateway: the request's body stalled")
	bodyStalled    = plainProblem(http.StatusRequestTimeout, "The rest of the request's body did not come in time.")
)

// refuseBody answers a request whose body could not be read, or could not be used.
func (r *response) refuseBody(err error) {
	refusal, ok := errors.AsType[*metering.RequestError](err)
	switch _, tooLarge := errors.AsType[*http.MaxBytesError](err); {
	case ok:
		r.refuse(plainProblem(refusal.Status, refusal.Detail))
	case errors.Is(err, errBodyStalled):
		r.Header().Set("Connection", "close")
		r.refuse(bodyStalled)
	case errors.Is(err, errNoRoomForBody):
		busy := plainProblem(http.StatusServiceUnavailable, "The gateway is reading too many requests of over 1 MiB to take another. This one is not billed.")
		busy.RetryAfterMS = fullRetryAfterMS
		r.refuse(busy)
	case tooLarge:
		r.refuse(plainProblem(http.StatusRequestEntityTooLarge, "The request's body is too large."))
	case !isCanceled(r.client):
		r.refuse(plainProblem(http.StatusBadRequest, "The request's body could not be read."))
	}
}

// startBody is called with the response's header, which it may change.
func (r *response) startBody(status int, h http.Header) {
	var encodings []string
	if !r.body.compressedLater {
		encodings = metering.Encodings(h)
	}
	r.body.reader = r.x.meters.StartBody(encodings)
	if len(encodings) == 0 && !r.head {
		r.body.filter = r.body.chat.Filter(status, h, unfiltered{r})
	}
}

// unfiltered writes to the client what the filter lets through.
type unfiltered struct{ response *response }

func (u unfiltered) Write(p []byte) (int, error) { return u.response.pass(p) }
