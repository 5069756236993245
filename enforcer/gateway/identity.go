package gateway

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Caller is who sent a request, by the names that its record has.
type Caller struct {
	Tenant, Application, Credential string
	Plan                            string
}

// CallerFrom returns the caller of the request whose context is ctx, in a handler that [Gateway.Wrap] has wrapped.
// There is none on an exempt route, unless the request would have been accepted from its caller on any other.
func CallerFrom(ctx context.Context) (_ Caller, ok bool) {
	if c, ok := ctx.Value(callerKey{}).(*callerContext); ok {
		return c.caller, true
	}
	return Caller{}, false
}

type callerKey struct{}

// callerContext does the work of context.WithValue with one allocation.
type callerContext struct {
	context.Context
	caller Caller
}

func (c *callerContext) Value(key any) any {
	if key == (callerKey{}) {
		return c
	}
	return c.Context.Value(key)
}

const identityPrefix = "Tollbook-"

// identityHeaders tell the upstream who the caller is.
var identityHeaders = [...]string{identityPrefix + "Tenant", identityPrefix + "Application", identityPrefix + "Credential", identityPrefix + "Plan"}

// identity is what the service learns of an allowed request's caller.
type identity struct {
	values [len(identityHeaders)]string // all "" if the caller is not known
	// withheld has a bit for each of the snapshot's key headers that has the caller's credential, and above
	// those withheldToken. It is 0 if the service may have the credential.
	withheld uint16
	snapshot *rules.Snapshot
}

const withheldToken = 1 << 15

// identify notes an allowed request's caller and where its credential is, and drops what the client itself said of who it is.
func (id *identity) identify(snapshot *rules.Snapshot, request *enforcer.Request, d *enforcer.Decision, req *http.Request) {
	if dropIdentityHeaders(req.Header); req.Trailer != nil && req.Body != nil {
		dropIdentityHeaders(req.Trailer)
		req.Body = &trailerFilter{req.Body, req.Trailer}
	}
	if d.CallerAccepted() {
		id.values = [...]string{headerText(d.Tenant), headerText(d.Application), headerText(d.Credential), headerText(d.Plan)}
	}
	var credential string
	switch id.snapshot = snapshot; {
	case snapshot.ForwardsKey(d.Service):
		return
	case request.Token != nil:
		id.withheld, credential = withheldToken, keyIn(req.Header, authorization)
	case request.Key != "" && request.Tenant == "" && d.Tenant != "" && snapshot.ChecksKeys():
		credential = request.Key
	default:
		return
	}
	// Some clients send one key in several headers.
	for i, name := range snapshot.KeyHeaders() {
		if keyIn(req.Header, name) == credential {
			id.withheld |= 1 << i
		}
	}
}

// stamp puts the caller's names in h. The values share the identity's array, so that none is allocated.
func (id *identity) stamp(h http.Header) {
	if id.values[0] != "" {
		for i, name := range identityHeaders {
			h[name] = id.values[i : i+1 : i+1]
		}
	}
}

// withheldHeaders yields the headers that the upstream is not to get, each once.
func (id *identity) withheldHeaders(yield func(name string) bool) {
	if id.withheld == 0 || id.withheld&withheldToken != 0 && !yield(authorization) {
		return
	}
	for i, name := range id.snapshot.KeyHeaders() {
		if id.withheld&(1<<i) != 0 && (name != authorization || id.withheld&withheldToken == 0) && !yield(name) {
			return
		}
	}
}

// pass edits the header of a request to the upstream. Call it once the headers that Connection names are gone.
func (id *identity) pass(out http.Header) {
	for name := range id.withheldHeaders {
		delete(out, name)
	}
	id.stamp(out)
}

// serveWithCaller calls a handler with the caller in the request's context and header.
func (r *response) serveWithCaller(next http.Handler, req *http.Request) {
	d := &r.x.decision
	if r.identity.stamp(req.Header); !d.CallerAccepted() {
		next.ServeHTTP(r, req)
		return
	}
	inner := req.WithContext(&callerContext{req.Context(), Caller{d.Tenant, d.Application, d.Credential, d.Plan}})
	// net/http deletes a form's temporary files, and outer middleware reads the pattern, only from the request that it made.
	defer func() { req.MultipartForm, req.Pattern = inner.MultipartForm, inner.Pattern }()
	next.ServeHTTP(r, inner)
}

func hasIdentityHeader(h http.Header) bool {
	for name := range h {
		if isIdentityHeader(name) {
			return true
		}
	}
	return false
}

func dropIdentityHeaders(h http.Header) {
	for name := range h {
		if isIdentityHeader(name) {
			delete(h, name)
		}
	}
}

// isIdentityHeader accepts any character for the dash, since CGI and frameworks like it read Tollbook_Plan and Tollbook.Plan as Tollbook-Plan.
func isIdentityHeader(name string) bool {
	const dash = len(identityPrefix) - 1
	return len(name) > dash && name[0]|0x20 == 't' && strings.EqualFold(name[:dash], identityPrefix[:dash]) &&
		slices.ContainsFunc(identityHeaders[:], func(own string) bool { return strings.EqualFold(name[dash+1:], own[dash+1:]) })
}

// trailerFilter drops identity headers from a request's trailer, which net/http fills in as the body ends.
type trailerFilter struct {
	io.ReadCloser
	trailer http.Header
}

func (f *trailerFilter) Read(p []byte) (int, error) {
	n, err := f.ReadCloser.Read(p)
	if err != nil {
		dropIdentityHeaders(f.trailer)
	}
	return n, err
}

// headerText percent-encodes what a header could not carry unchanged: bytes outside printable ASCII, a space at either end, and % itself.
func headerText(name string) string {
	var encoded []byte // nil until a byte needs it
	for i := range len(name) {
		switch c := name[i]; {
		case c > ' ' && c <= '~' && c != '%', c == ' ' && i > 0 && i < len(name)-1:
			if encoded != nil {
				encoded = append(encoded, c)
			}
		case encoded == nil:
			encoded = fmt.Appendf([]byte(name[:i]), "%%%02X", c)
		default:
			encoded = fmt.Appendf(encoded, "%%%02X", c)
		}
	}
	if encoded == nil {
		return name
	}
	return string(encoded)
}
