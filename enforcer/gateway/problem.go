package gateway

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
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
	shortfall
	Error *modelError `json:"error,omitempty"`

	challenge string // for WWW-Authenticate
}

// modelError repeats a problem on a model API's route, where OpenAI's and Anthropic's clients look for it.
type modelError struct {
	Message string        `json:"message"`
	Type    string        `json:"type"`
	Code    schemas.Scope `json:"code,omitempty"`
}

// modelErrorTypes are Anthropic's names for statuses.
var modelErrorTypes = map[int]string{
	http.StatusUnauthorized: "authentication_error", http.StatusPaymentRequired: "billing_error", http.StatusTooManyRequests: "rate_limit_error",
	http.StatusForbidden: "permission_error",
}

func (p *problem) repeatForModelClients() {
	kind := "invalid_request_error"
	if p.Status >= http.StatusInternalServerError {
		kind = "api_error"
	}
	p.Error = &modelError{p.Detail, cmp.Or(modelErrorTypes[p.Status], kind), p.Scope}
}

// plainProblem is a problem that means no more than its status.
func plainProblem(status int, detail string) problem {
	return problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Detail: detail}
}

func (r *response) refuse(p problem) {
	if g := r.x.gateway; p.Status == http.StatusServiceUnavailable && !r.abandoned() {
		g.unavailable.add(p.Detail, g.now())
	}
	if r.ownProblem = true; r.call != nil {
		r.refuseCall(p)
		return
	}
	if p.RequestID = r.headers.requestID()[0]; r.forModel {
		p.repeatForModelClients()
	}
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
	_, _ = r.Write(body) // the write fails only if the client has hung up
}

func overQuota(d *enforcer.Decision) problem {
	p := problem{
		Type: typeQuotaExceeded, Title: "Quota exceeded", Status: http.StatusTooManyRequests,
		Scope: d.Scope, RetryAfterMS: roundUp(d.RetryAfter, time.Millisecond),
	}
	for i := range d.Limits {
		if d.Limits[i].Refused {
			p.ViolatedPolicies = append(p.ViolatedPolicies, d.Limits[i].Name)
		}
	}
	switch l := tightest(d.Limits, d.Policy); {
	case l.Counts >= rules.Metered:
		p.explainShortfall(d, l)
	case d.Policy == rules.FirstReportPolicy:
		p.Detail = "This route takes one request at a time from each account until it has shown how much a request uses, and another is in flight. Retry when that has ended."
	case l.Counts == rules.Slots:
		p.Detail = fmt.Sprintf("The limit '%s' allows %d requests at a time, and they are in flight. Retry when one has ended.", d.Policy, l.Quota)
	case l.Estimated && !d.Oversize:
		p.Detail = fmt.Sprintf("What is left of the %s limit '%s' cannot be confirmed just now. Retry in %d s.", d.Scope, d.Policy, roundUp(d.RetryAfter, time.Second))
	case d.Oversize:
		p.Detail = fmt.Sprintf("This request costs %d units, more than the %s limit '%s' ever holds, so waiting will not help.", d.Units, d.Scope, d.Policy)
	default:
		p.Detail = fmt.Sprintf("The %s limit '%s' has no room for this request. Retry in %d s.", d.Scope, d.Policy, roundUp(d.RetryAfter, time.Second))
	}
	return p
}

func overloaded(d *enforcer.Decision) problem {
	return problem{
		Type: typeReducedCapacity, Title: "Temporarily reduced capacity", Status: http.StatusTooManyRequests,
		Scope: d.Scope, ViolatedPolicies: []string{d.Policy}, RetryAfterMS: roundUp(d.RetryAfter, time.Millisecond),
		Detail: fmt.Sprintf("The service is overloaded. This request used no quota and is not billed. Retry in %d s.", roundUp(d.RetryAfter, time.Second)),
	}
}

func cannotCheck(d *enforcer.Decision) problem {
	p := plainProblem(http.StatusServiceUnavailable, fmt.Sprintf(
		"The gateway cannot check the limit '%s' just now, because the servers that count it are out of reach. "+
			"The fault is the service's: this request used no quota and is not billed. Retry in %d s.", d.Policy, roundUp(d.RetryAfter, time.Second)))
	p.Scope, p.RetryAfterMS = d.Scope, roundUp(d.RetryAfter, time.Millisecond)
	return p
}

func unauthorized(d *enforcer.Decision, snapshot *rules.Snapshot, b bearer) problem {
	if d.Policy == enforcer.PolicyIssuerUnavailable {
		return issuerUnavailable()
	}
	if d.Policy == enforcer.PolicySuspendedTenant {
		// Not 401, since the credential is good and another would not help.
		p := plainProblem(http.StatusForbidden, "The account is suspended. Contact the provider of this API to have it resumed.")
		p.Scope, p.ViolatedPolicies = schemas.ScopeAuth, []string{d.Policy}
		return p
	}
	p := plainProblem(http.StatusUnauthorized, "The API key is not valid.")
	p.Scope, p.challenge = schemas.ScopeAuth, `Bearer error="invalid_token"`
	keyHeaders, wantsToken := snapshot.KeyHeaders(), b != bearer{}
	switch d.Policy {
	case enforcer.PolicyNoCredential:
		// RFC 6750 wants no error code where no credential was offered.
		places := slices.Sorted(slices.Values(keyHeaders))
		if i := slices.Index(places, authorization); i >= 0 {
			places[i] += ": Bearer"
		}
		p.Detail, p.challenge = "Send an API key in "+strings.Join(places, ", or in ")+".", "Bearer"
		if wantsToken = len(snapshot.Issuers()) > 0; wantsToken && snapshot.ChecksKeys() {
			p.Detail += " Or send a JWT in Authorization: Bearer."
		} else if wantsToken {
			p.Detail = "Send a JWT in Authorization: Bearer."
		}
	case enforcer.PolicyInvalidToken:
		p.Detail, p.ViolatedPolicies = b.refusal.Detail, []string{d.Policy}
	case enforcer.PolicyExpiredToken:
		p.Detail, p.ViolatedPolicies = "The token has expired. Get a new one.", []string{d.Policy}
	case enforcer.PolicyAmbiguousTenant:
		p.Detail = "The token names more than one account here. Contact the provider of this API."
	case enforcer.PolicyUnknownTenant:
		p.Detail = "The account is not known here."
	case enforcer.PolicyInactiveTenant:
		p.Detail = "The account has not started yet, or has ended."
	case enforcer.PolicyExpiredKey:
		p.Detail, p.ViolatedPolicies = "The API key has expired. Use a newer one.", []string{d.Policy}
	}
	if !wantsToken && !slices.Contains(keyHeaders, authorization) {
		// A Bearer challenge would make the client renew its bearer token, which here is for the upstream and
		// is not what was refused.
		p.challenge = fmt.Sprintf("ApiKey header=%q", keyHeaders[0])
	}
	return p
}
