package gateway

import (
	"net/http"
	"net/netip"
	"strings"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway/jwtauth"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
)

const issuerRetryAfterMS = 5000

// bearer is what came of checking a request's JWT. It is zero if the caller is to be known in another way.
type bearer struct {
	token   *enforcer.Token
	refusal *jwtauth.Refusal
}

// checkBearer checks the bearer token in h as a JWT, unless a trusted proxy has named the caller or the request
// has an API key. With issuers configured, no bearer token is ignored: its sender must not go on as anonymous.
func (g *Gateway) checkBearer(snapshot *rules.Snapshot, request *enforcer.Request, h http.Header, exempt bool) (b bearer) {
	issuers := snapshot.Issuers()
	if len(issuers) == 0 || request.Tenant != "" {
		return bearer{}
	}
	text, hasKey := keyIn(h, authorization), request.Key != "" && snapshot.ChecksKeys()
	if text == "" || hasKey && request.Key != text {
		return bearer{}
	}
	if b.token = g.verifier.Cached(issuers, text); b.token != nil || hasKey && isKey(snapshot, text) {
		return b
	}
	b.token, b.refusal = g.verifier.Verify(text, !exempt)
	return b
}

// isKey reports whether a bearer token is to be taken for an API key. Keys that were made elsewhere may have the shape of a JWT.
func isKey(snapshot *rules.Snapshot, text string) bool {
	if strings.Count(text, ".") != 2 {
		return true
	}
	owner, _ := snapshot.Identify(text, netip.Addr{})
	return owner != nil
}

func (b bearer) applyTo(request *enforcer.Request) {
	if b.token != nil {
		request.Key, request.Token = "", b.token
	} else if b.refusal != nil {
		request.Key, request.Caller = "", &enforcer.Caller{Policy: b.refusal.Policy}
	}
}

// FetchIssuerKeys starts fetching the keys of the JWT issuers that are now configured, and does not wait for them.
// Call it when the rules change. Otherwise the next token starts it, and waits.
func (g *Gateway) FetchIssuerKeys() { g.verifier.Follow() }

// IssuerFetches returns a task for each JWT issuer, which is failing while its keys cannot be fetched.
func (g *Gateway) IssuerFetches() []*loop.Task { return g.verifier.Fetches() }

func issuerUnavailable() problem {
	p := plainProblem(http.StatusServiceUnavailable, "The gateway cannot check the token just now, because it has not got its issuer's keys. "+
		"The fault is the service's: this request used no quota and is not billed.")
	p.RetryAfterMS = issuerRetryAfterMS
	return p
}
