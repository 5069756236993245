package rpcstatus

import (
	"cmp"
	"encoding/base64"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// Refusal is an answer of the gateway's own.
type Refusal struct {
	Status     int // as an HTTP client would get it
	Message    string
	Scope      string        // of the limit that refused, if one did
	RetryAfter time.Duration // 0 if it is not known that waiting helps
}

// codeOfStatus has the statuses that the gateway gives. Any other is INTERNAL.
var codeOfStatus = map[int]uint64{
	http.StatusBadRequest:            invalidArgument,
	http.StatusUnauthorized:          unauthenticated,
	http.StatusPaymentRequired:       resourceExhausted,
	http.StatusForbidden:             permissionDenied,
	http.StatusRequestTimeout:        deadlineExceeded,
	http.StatusRequestEntityTooLarge: resourceExhausted,
	http.StatusUnsupportedMediaType:  invalidArgument,
	http.StatusTooManyRequests:       resourceExhausted,
	http.StatusBadGateway:            unavailable,
	http.StatusServiceUnavailable:    unavailable,
	http.StatusGatewayTimeout:        deadlineExceeded,
}

// Metadata returns the trailers that give a client the refusal.
func (r Refusal) Metadata() http.Header {
	code := cmp.Or(codeOfStatus[r.Status], internal)
	h := http.Header{Header: {strconv.FormatUint(code, 10)}, "Grpc-Message": {url.PathEscape(r.Message)}}

	// The messages are those of google/rpc/status.proto and error_details.proto.
	status := withBytes(withNumber(nil, 1, code), 2, []byte(r.Message))
	if r.RetryAfter > 0 {
		delay := withNumber(withNumber(nil, 1, uint64(r.RetryAfter/time.Second)), 2, uint64(r.RetryAfter%time.Second))
		status = withDetail(status, "RetryInfo", withBytes(nil, 1, delay))
		h.Set("Grpc-Retry-Pushback-Ms", strconv.FormatInt(r.RetryAfter.Milliseconds(), 10))
	} else if r.Status < http.StatusInternalServerError {
		h.Set("Grpc-Retry-Pushback-Ms", "-1") // tells a client's retry policy not to try again
	}
	if r.Scope != "" {
		status = withDetail(status, "ErrorInfo", withBytes(withBytes(nil, 1, []byte(strings.ToUpper(r.Scope))), 2, []byte("tollbook")))
	}
	h.Set("Grpc-Status-Details-Bin", base64.RawStdEncoding.EncodeToString(status))
	return h
}

// withDetail adds a message, as a google.protobuf.Any, to the details of a status.
func withDetail(status []byte, name string, detail []byte) []byte {
	return withBytes(status, 3, withBytes(withBytes(nil, 1, []byte("type.googleapis.com/google.rpc."+name)), 2, detail))
}

func withNumber(message []byte, field protowire.Number, n uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(message, field, protowire.VarintType), n)
}

func withBytes(message []byte, field protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, field, protowire.BytesType), value)
}
