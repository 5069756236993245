package gateway

import (
	"net/http"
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

// trusts reports whether peer is one of the snapshot's trusted proxies.
func trusts(snapshot *rules.Snapshot, peer netip.Addr) bool {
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
	if !trusts(snapshot, peer) {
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

// clientBehind walks X-Forwarded-For from the right, where the nearest proxy
// wrote, to the first hop that is not trusted. All that is left of that one is the
// client's own word. A hop that is no address ends the walk at the proxy that wrote it.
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
			if !trusts(snapshot, addr) {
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
