package gateway

import (
	"net/http"
	"net/http/httputil"
	"net/netip"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// forwarding is what may be passed on of a request's word about its own origin.
type forwarding struct {
	trusted              bool
	tenantHeader, tenant string
}

// vet leaves in h no tenant header but the one that named the caller, so that the
// service never acts for another tenant than the one that is charged.
func vet(snapshot *rules.Snapshot, peer netip.Addr, tenant string, h http.Header) forwarding {
	f := forwarding{trusted: trusts(snapshot, peer), tenantHeader: snapshot.TenantHeader(), tenant: tenant}
	if f.tenantHeader != "" {
		for name := range h {
			if len(name) == len(f.tenantHeader) && strings.EqualFold(dashed(name), dashed(f.tenantHeader)) {
				delete(h, name)
			}
		}
		f.nameTenant(h)
	}
	return f
}

// dashed reads a header's name as CGI and its heirs do, to whom _ and - are one.
func dashed(name string) string { return strings.ReplaceAll(name, "_", "-") }

func (f *forwarding) nameTenant(h http.Header) {
	if f.tenant != "" {
		h.Set(f.tenantHeader, f.tenant)
	}
}

// pass sets the forwarding headers for the upstream: a trusted proxy's, with this
// hop added, or else this hop's alone.
func (f *forwarding) pass(pr *httputil.ProxyRequest) {
	in, out := pr.In.Header, pr.Out.Header
	for name := range out {
		if plain := http.CanonicalHeaderKey(dashed(name)); (!f.trusted || plain != name) &&
			(strings.HasPrefix(plain, "X-Forwarded-") || plain == "X-Real-Ip") {
			delete(out, name)
		}
	}
	if !f.trusted {
		pr.SetXForwarded()
		return
	}
	out[forwardedFor] = in[forwardedFor]
	pr.SetXForwarded()
	for _, name := range [...]string{"X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := in[name]; len(values) > 0 {
			out[name] = values
		}
	}
	f.nameTenant(out) // again, in case Connection named it
}
