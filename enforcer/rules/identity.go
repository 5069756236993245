package rules

import (
	"net/http"
	"slices"
	"strings"
)

const maxKeyHeaders = 8

// DefaultKeyHeaders are where keys are read unless identity.key_headers says otherwise.
// X-Api-Key is first, since a client that sends both keeps Authorization for the upstream.
func DefaultKeyHeaders() []string { return []string{"X-Api-Key", "Authorization"} }

// KeyHeaders returns the canonical names of the headers that keys are read from, in
// the order in which they are tried. The caller must not change them.
func (s *Snapshot) KeyHeaders() []string { return s.settings.keyHeaders }

// TenantHeader returns the header in which a trusted proxy names the tenant, or "" if none may.
func (s *Snapshot) TenantHeader() string {
	if s.settings.Identity == nil {
		return ""
	}
	return s.settings.Identity.TenantHeader
}

func newSettings(s Settings, l links) *settings {
	names := DefaultKeyHeaders()
	if s.Identity != nil && len(s.Identity.KeyHeaders) > 0 {
		names = nil
		for _, name := range s.Identity.KeyHeaders {
			names = append(names, http.CanonicalHeaderKey(name))
		}
	}
	return &settings{Settings: s, links: l, keyHeaders: names}
}

// transportHeaders are set or removed on the way to the gateway, so a client cannot put a key in them.
var transportHeaders = []string{
	"Connection", "Content-Length", "Forwarded", "Host", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "X-Real-Ip", "X-Request-Id",
}

func (id *Identity) check(p place, hasTrustedProxies bool) {
	if id.TenantHeader != "" || id.DefaultPlan != "" || len(id.KeyHeaders) == 0 {
		p.at("tenant_header").header(id.TenantHeader)
		if !hasTrustedProxies {
			p.missingf("only a trusted proxy may name the tenant; list yours in trusted_proxies")
		}
	}
	if len(id.KeyHeaders) > maxKeyHeaders {
		p.at("key_headers").failf("%d headers are too many; list at most %d", len(id.KeyHeaders), maxKeyHeaders)
	}
	for i, name := range id.KeyHeaders {
		at, canonical := p.at("key_headers").index(i), http.CanonicalHeaderKey(name)
		at.header(name)
		switch {
		case name != "" && strings.EqualFold(name, id.TenantHeader):
			at.failf("%.40q is the tenant_header; keys need a header of their own", name)
		case slices.Contains(transportHeaders, canonical) || strings.HasPrefix(canonical, "X-Forwarded-"):
			at.failf("%.40q is set by proxies, so it cannot carry a key; use one such as X-Api-Key", name)
		}
	}
}
