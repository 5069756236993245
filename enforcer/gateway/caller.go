package gateway

import (
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	forwardedFor  = "X-Forwarded-For"
	authorization = "Authorization"
)

// IsTrustedProxy reports whether peer is one of the snapshot's trusted proxies.
func IsTrustedProxy(snapshot *rules.Snapshot, peer netip.Addr) bool {
	peer = peer.Unmap().WithZone("")
	for _, network := range snapshot.Settings().TrustedProxies {
		if network.Contains(peer) {
			return true
		}
	}
	return false
}

// callerOf returns a request with the Key, Addr and Tenant of whoever sent the
// header h, whose keys are canonical, over a connection from peer. X-Forwarded-For
// and the tenant header are believed only from a trusted peer.
func callerOf(snapshot *rules.Snapshot, peer netip.Addr, h http.Header) enforcer.Request {
	caller := enforcer.Request{Key: keyOf(snapshot, h), Addr: peer}
	if !IsTrustedProxy(snapshot, peer) {
		return caller
	}
	caller.Addr = clientBehind(snapshot, peer, h[forwardedFor])
	if name := snapshot.TenantHeader(); name != "" {
		// A proxy that adds its line to a client's, and does not replace it, adds it last.
		if lines := h.Values(name); len(lines) > 0 {
			caller.Tenant = strings.Trim(lines[len(lines)-1], " \t")
		}
	}
	return caller
}

// clientBehind returns the client's address from X-Forwarded-For. It reads from the right, where the nearest
// proxy wrote, and stops at the first hop that is not trusted, because the client could have forged anything
// to the left of that. If a hop is not an address, it returns the proxy that wrote the hop.
func clientBehind(snapshot *rules.Snapshot, proxy netip.Addr, lines []string) netip.Addr {
	for _, line := range slices.Backward(lines) {
		for line != "" {
			comma := strings.LastIndexByte(line, ',')
			hop := strings.Trim(line[comma+1:], " \t")
			if line = line[:max(comma, 0)]; hop == "" {
				continue
			}
			addr := parseHop(hop)
			if !addr.IsValid() {
				return proxy
			}
			if !IsTrustedProxy(snapshot, addr) {
				return addr
			}
			proxy = addr
		}
	}
	return proxy
}

// parseHop takes an address with or without a port, and IPv6 with or without brackets.
func parseHop(hop string) netip.Addr {
	if inside, bracketed := strings.CutPrefix(hop, "["); bracketed {
		hop, _, _ = strings.Cut(inside, "]")
	} else if strings.Count(hop, ":") == 1 {
		hop, _, _ = strings.Cut(hop, ":")
	}
	addr, _ := netip.ParseAddr(hop)
	return addr.Unmap().WithZone("")
}

// keyOf returns the key in the first of the snapshot's key headers that has one.
func keyOf(snapshot *rules.Snapshot, h http.Header) string {
	for _, name := range snapshot.KeyHeaders() {
		if key := keyIn(h, name); key != "" {
			return key
		}
	}
	return ""
}

// keyIn returns the value of a header or, of Authorization, its bearer token.
func keyIn(h http.Header, name string) string {
	values := h[name]
	if len(values) == 0 {
		return ""
	}
	if name != authorization {
		return values[0]
	}
	if scheme, key, _ := strings.Cut(values[0], " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimLeft(key, " ")
	}
	return ""
}

// addressOf returns no address for a connection that has none, such as a Unix socket.
func addressOf(req *http.Request) netip.Addr {
	peer, _ := netip.ParseAddrPort(req.RemoteAddr)
	return peer.Addr().WithZone("")
}

// ClientAddress returns the address by which a gateway knows the caller of a
// request that came from peer with this X-Forwarded-For.
func ClientAddress(snapshot *rules.Snapshot, peer netip.Addr, forwardedFor ...string) netip.Addr {
	if !IsTrustedProxy(snapshot, peer) {
		return peer
	}
	return clientBehind(snapshot, peer, forwardedFor)
}

// forwarding is what the upstream may be told about where a request came from.
type forwarding struct {
	trusted              bool
	tenantHeader, tenant string
}

// stripTenantHeaders removes from h every spelling of the tenant header, except the value that identified the
// caller. The service can then never act for another tenant than the one that is charged.
func stripTenantHeaders(snapshot *rules.Snapshot, peer netip.Addr, tenant string, h http.Header) forwarding {
	f := forwarding{trusted: IsTrustedProxy(snapshot, peer), tenantHeader: snapshot.TenantHeader(), tenant: tenant}
	if f.tenantHeader != "" {
		for name := range h {
			if len(name) == len(f.tenantHeader) && strings.EqualFold(withDashes(name), withDashes(f.tenantHeader)) {
				delete(h, name)
			}
		}
		f.setTenant(h)
	}
	return f
}

// withDashes spells a header's name as CGI and frameworks like it read it: they treat _ and - as the same.
func withDashes(name string) string { return strings.ReplaceAll(name, "_", "-") }

func (f *forwarding) setTenant(h http.Header) {
	if f.tenant != "" {
		h.Set(f.tenantHeader, f.tenant)
	}
}

// pass sets the forwarding headers for the upstream: a trusted proxy's, with this
// hop added, or else this hop's alone.
func (f *forwarding) pass(pr *httputil.ProxyRequest) {
	in, out := pr.In.Header, pr.Out.Header
	for name := range out {
		if plain := http.CanonicalHeaderKey(withDashes(name)); (!f.trusted || plain != name) &&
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
	f.setTenant(out) // again, in case Connection named it
}
