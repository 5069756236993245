package gateway

// This file lets a web page read a response, and the gateway's headers on it.

import (
	"net/http"
	"slices"
	"strings"

	"github.com/rs/cors"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/schemas"
)

const (
	originHeader     = "Origin"
	corsPrefix       = "Access-Control-"
	allowOrigin      = "Access-Control-Allow-Origin"
	allowCredentials = "Access-Control-Allow-Credentials"
	exposeHeaders    = "Access-Control-Expose-Headers"

	ownExposed = "X-Request-Id, RateLimit-Policy, RateLimit, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Retry-After, WWW-Authenticate"
)

// crossOrigin is what a response's CORS headers depend on.
type crossOrigin struct {
	policy         *cors.Cors // nil if the upstream decides which pages may call
	origin, method string
	// preflighted says that a browser sends this request only once a preflight has allowed its origin.
	preflighted bool
	// implicitTenant says that the caller is a tenant by something that any page in its browser would have too, such as its address.
	implicitTenant bool
}

// newCrossOrigin returns nil if the response needs no CORS headers.
func newCrossOrigin(policy *cors.Cors, req *http.Request, hasKey bool) *crossOrigin {
	origin := req.Header[originHeader]
	if policy == nil && len(origin) == 0 {
		return nil
	}
	c := &crossOrigin{policy: policy, method: req.Method}
	if len(origin) > 0 {
		c.origin = origin[0]
	}
	simpleMethod := req.Method == http.MethodGet || req.Method == http.MethodHead || req.Method == http.MethodPost
	c.preflighted = hasKey || !simpleMethod || strings.HasPrefix(req.Header.Get("Content-Type"), "application/json")
	return c
}

// pageDecided notes the decision on a request that has a crossOrigin.
func (r *response) pageDecided(request *enforcer.Request) {
	x, d := r.x, &r.x.decision
	r.page.implicitTenant = d.Tenant != "" && !strings.HasPrefix(d.Tenant, schemas.AnonymousPrefix)
	if r.page.policy == nil && r.page.preflighted && d.Verdict == schemas.Allow && !d.Exempt {
		x.gateway.preflights.giveBack(request.Addr, x.decided)
	}
}

// stampCORS completes the CORS headers of the response's header h.
func (r *response) stampCORS(h http.Header) {
	switch c := r.page; {
	case c.policy != nil:
		c.applyPolicy(h)
	case r.ownProblem && h[allowOrigin] == nil: // a middleware outside the gateway may have set it
		c.allowRefusal(h)
	}
	// Behind another proxy, the upstream's header is yet to come.
	if h[allowOrigin] != nil || r.asked != nil && r.page.policy == nil {
		addToList(h, exposeHeaders, ownExposed)
	}
}

// applyPolicy replaces the upstream's CORS headers with the policy's. What the upstream exposes stays exposed.
func (c *crossOrigin) applyPolicy(h http.Header) {
	for name := range h {
		if strings.HasPrefix(name, corsPrefix) && name != exposeHeaders {
			delete(h, name)
		}
	}
	out := answerWriter{Answer{Header: http.Header{}}}
	c.policy.HandlerFunc(&out, &http.Request{Method: c.method, Header: http.Header{originHeader: {c.origin}}})
	addCORS(h, out.answer.Header)
}

// allowRefusal lets a page read the gateway's own refusal, where the upstream has had no chance to.
//
// If the request was preflighted, the upstream has allowed its origin already, with cookies if it has any.
// Any site can send other requests, so their refusals are readable only if they tell nothing of a tenant.
func (c *crossOrigin) allowRefusal(h http.Header) {
	switch {
	case c.preflighted:
		h.Set(allowOrigin, c.origin)
		h.Set(allowCredentials, "true")
	case !c.implicitTenant:
		h.Set(allowOrigin, "*")
	}
	addToList(h, "Vary", originHeader)
}

// addCORS copies the CORS headers of from to h, and nothing else.
func addCORS(h, from http.Header) {
	for name, values := range from {
		switch {
		case name == "Vary" || name == exposeHeaders:
			addToList(h, name, values...)
		case strings.HasPrefix(name, corsPrefix):
			h.Set(name, strings.Join(values, ", "))
		}
	}
}

// addToList adds to a header that lists names those that it lacks, and leaves it as one line.
func addToList(h http.Header, header string, lists ...string) {
	var names []string
	for _, list := range slices.Concat(h[header], lists) {
		for name := range strings.SplitSeq(list, ",") {
			if name = strings.TrimSpace(name); name != "" && !hasHeader(names, name) {
				names = append(names, name)
			}
		}
	}
	h.Set(header, strings.Join(names, ", "))
}
