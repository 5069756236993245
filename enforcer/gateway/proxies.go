package gateway

import (
	"net/netip"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// IsTrustedProxy reports whether an address is in the snapshot's trusted_proxies.
func IsTrustedProxy(snapshot *rules.Snapshot, addr netip.Addr) bool { return trusts(snapshot, addr) }

// ClientAddress returns the address by which a gateway knows the caller of a
// request that came from peer with this X-Forwarded-For.
func ClientAddress(snapshot *rules.Snapshot, peer netip.Addr, forwardedFor string) netip.Addr {
	if !trusts(snapshot, peer) {
		return peer
	}
	return clientBehind(snapshot, peer, []string{forwardedFor})
}
