package gateway

import (
	"net/http"
	"strconv"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/schemas"
)

const (
	typeQuotaExceeded   = "https://iana.org/assignments/http-problem-types#quota-exceeded"
	typeReducedCapacity = "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity"
)

// problem is the body of every response that the gateway makes itself (RFC 9457).
type problem struct {
	Type             string        `json:"type"`
	Title            string        `json:"title"`
	Status           int           `json:"status"`
	Detail           string        `json:"detail"`
	Scope            schemas.Scope `json:"scope,omitempty"`
	ViolatedPolicies []string      `json:"violated-policies,omitempty"`
	RetryAfterMS     uint64        `json:"retry_after_ms,omitempty"`
	RequestID        string        `json:"request_id"`

	challenge string // for WWW-Authenticate
}

// plainProblem is a problem that means no more than its status.
func plainProblem(status int, detail string) problem {
	return problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Detail: detail}
}

func (r *response) refuse(p problem) {
	p.RequestID = r.headers.requestID()[0]
	body, _ := json.Append(make([]byte, 0, 512), &p, json.EscapeHTML) // strings and integers cannot fail
	body = append(body, '\n')

	if r.unreadBody {
		abandonBody(r.w)
	}
	h := r.Header()
	h.Set("Content-Type", "application/problem+json")
	h.Set("Content-Length", strconv.Itoa(len(body)))
	h.Set("Cache-Control", "no-store")
	if p.challenge != "" {
		h.Set("WWW-Authenticate", p.challenge)
	}
	if p.RetryAfterMS > 0 {
		h.Set("Retry-After", strconv.FormatUint((p.RetryAfterMS+999)/1000, 10))
	}
	r.WriteHeader(p.Status)
	_, _ = r.Write(body) // a client that has left is past helping
}
