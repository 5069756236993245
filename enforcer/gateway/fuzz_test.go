package gateway

import (
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules"
)

func compiled(f *testing.F, cfg *rules.Config) *rules.Snapshot {
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		f.Fatal(err)
	}
	return snapshot
}

// FuzzForwardedFor wants nothing that a client writes to change whom a trusted proxy named.
func FuzzForwardedFor(f *testing.F) {
	snapshot := compiled(f, &rules.Config{Settings: rules.Settings{TrustedProxies: []rules.CIDR{{Prefix: netip.MustParsePrefix("10.0.0.0/8")}}}})
	proxy, client := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("198.18.0.1")
	f.Add("198.18.0.9:80, [2001:db8::1]:443,\t::ffff:10.0.0.2\nunknown, [fd00::1%eth0")
	f.Fuzz(func(t *testing.T, forged string) {
		from := func(peer netip.Addr, lines string) netip.Addr {
			return callerOf(snapshot, peer, http.Header{forwardedFor: strings.Split(lines, "\n")}).Addr
		}
		if direct, behind := from(client, forged), from(proxy, forged+", 198.18.0.1, 10.0.0.2"); direct != client || behind != client {
			t.Fatalf("the caller is %s, and behind proxies %s", direct, behind)
		}
		if got := from(proxy, forged); !got.IsValid() || got.Is4In6() || got.Zone() != "" {
			t.Fatalf("the caller is %s", got)
		}
	})
}

// FuzzTarget wants no dot segment to reach an upstream, which might read it as another route.
func FuzzTarget(f *testing.F) {
	f.Add("/files/%2e%2E/cheap/?a=/../b")
	f.Add("/files/a%2F..//./b")
	f.Fuzz(func(t *testing.T, target string) {
		if u, err := parseTarget(target); err == nil && strings.Contains(u.Path+"/", "/../") {
			t.Fatalf("forward-auth takes %q", u.Path)
		}
		u, err := url.ParseRequestURI(target)
		if err != nil || u.Opaque != "" {
			return
		}
		resolveDots(u)
		for segment := range strings.SplitSeq(u.EscapedPath(), "/") {
			if plain, err := url.PathUnescape(segment); err != nil || plain == "." || plain == ".." {
				t.Fatalf("the upstream gets %q", u.EscapedPath())
			}
		}
	})
}
