// Package rpcstatus translates between gRPC's statuses and HTTP's, by which requests are recorded and billed.
// It links no gRPC runtime.
package rpcstatus

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Header is the trailer that has a call's code. An answer with no messages may have it in its header.
const Header = "Grpc-Status"

// The codes that the gateway gives or looks for.
const (
	invalidArgument   = 3
	deadlineExceeded  = 4
	permissionDenied  = 7
	resourceExhausted = 8
	internal          = 13
	unavailable       = 14
	unauthenticated   = 16
)

// clientLeft is nginx's status, which gRPC too gives to CANCELLED.
const clientLeft = 499

// statusOfCode is the HTTP mapping of google/rpc/code.proto.
var statusOfCode = [...]int{
	0:  http.StatusOK,
	1:  clientLeft,                     // CANCELLED
	2:  http.StatusInternalServerError, // UNKNOWN
	3:  http.StatusBadRequest,          // INVALID_ARGUMENT
	4:  http.StatusGatewayTimeout,      // DEADLINE_EXCEEDED
	5:  http.StatusNotFound,            // NOT_FOUND
	6:  http.StatusConflict,            // ALREADY_EXISTS
	7:  http.StatusForbidden,           // PERMISSION_DENIED
	8:  http.StatusTooManyRequests,     // RESOURCE_EXHAUSTED
	9:  http.StatusBadRequest,          // FAILED_PRECONDITION
	10: http.StatusConflict,            // ABORTED
	11: http.StatusBadRequest,          // OUT_OF_RANGE
	12: http.StatusNotImplemented,      // UNIMPLEMENTED
	13: http.StatusInternalServerError, // INTERNAL
	14: http.StatusServiceUnavailable,  // UNAVAILABLE
	15: http.StatusInternalServerError, // DATA_LOSS
	16: http.StatusUnauthorized,        // UNAUTHENTICATED
}

// IsGRPC reports whether a Content-Type is gRPC's. gRPC-Web's is not.
func IsGRPC(contentType string) bool {
	rest, ok := strings.CutPrefix(contentType, "application/grpc")
	return ok && (rest == "" || rest[0] == '+' || rest[0] == ';')
}

// Status returns the HTTP status of a grpc-status. One that is no code counts as UNKNOWN.
func Status(code string) int {
	if n, err := strconv.ParseUint(code, 10, 8); err == nil && int(n) < len(statusOfCode) {
		return statusOfCode[n]
	}
	return http.StatusInternalServerError
}

// Ending is how a call ended that reached its server.
type Ending struct {
	Code     string // the server's grpc-status, or "" if it gave none
	Messages bool   // the client was sent some
	Canceled bool   // by the client, before the server ended the call
	Timeout  string // the client's grpc-timeout
	Elapsed  time.Duration
}

// Status returns the status to record. A call with no code has broken off, which is 502.
//
// A 5xx is not billed, so a client must not be able to cause one by canceling or by choosing a short deadline.
// Such a call is recorded as HTTP is when the client hangs up: 499, or 200 once it has had some of the answer.
func (e Ending) Status() int {
	status := http.StatusBadGateway
	if e.Code != "" {
		status = Status(e.Code)
	}
	switch {
	case status < clientLeft, !e.Canceled && !e.PastDeadline():
		return status
	case e.Messages:
		return http.StatusOK
	}
	return clientLeft
}

var timeoutUnits = map[byte]string{'H': "h", 'M': "m", 'S': "s", 'm': "ms", 'u': "us", 'n': "ns"}

// PastDeadline reports whether the call ran out of the time that its client gave it.
func (e Ending) PastDeadline() bool {
	last := len(e.Timeout) - 1
	if last < 1 {
		return false
	}
	limit, err := time.ParseDuration(e.Timeout[:last] + timeoutUnits[e.Timeout[last]])
	if e.Code == strconv.Itoa(deadlineExceeded) {
		limit -= limit / 10 // a server may give up a little early, to leave time for its answer
	}
	return err == nil && e.Elapsed >= limit
}
