package enforcer

import (
	"hash/maphash"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Resolve finds the principal, route and cost as Decide does, and touches no
// counter. The verdict is deny only for scope auth.
func (e *Enforcer) Resolve(req *Request, now time.Time, d *Decision) {
	snapshot := e.Snapshot()
	d.begin(snapshot, req.Route(snapshot))
	e.identify(req, now.UnixMicro(), d)
}

func namedByProxy(snapshot *rules.Snapshot, req *Request) bool {
	return req.Tenant != "" && snapshot.TenantHeader() != ""
}

// identify finds the caller and its standing, and refuses one that has none.
func (e *Enforcer) identify(req *Request, nowUS int64, d *Decision) {
	var p *rules.Principal
	var anonymous bool
	policy := PolicyUnknownKey
	if req.Caller != nil {
		p, policy = req.Caller.Principal, req.Caller.Policy
	} else if req.Token != nil {
		p, policy = req.Token.principal(d.snapshot, nowUS)
	} else if namedByProxy(d.snapshot, req) {
		p, policy = e.principals.proxyTenant(req.Tenant), PolicyUnknownTenant
	} else if p, anonymous = d.snapshot.Identify(req.Key, req.Addr); anonymous {
		p = e.principals.anonymous(req.Addr, req.Client)
	} else if req.Key == "" {
		policy = PolicyNoCredential
	}
	if d.principal, d.standing = p, (rules.Standing{}); p != nil {
		d.standing = d.snapshot.Standing(p, nowUS)
	}
	if d.standing.Terms != nil {
		d.Tenant, d.Application, d.Credential = p.Tenant, p.Application, p.Credential
		d.Plan, d.Tier = d.standing.Terms.Plan, d.standing.Terms.Tier
		policy = refusalOf(&d.standing)
	} else {
		d.Tenant, d.Application, d.Credential, d.Plan, d.Tier = "", "", "", "", ""
	}
	if (d.standing.Terms == nil || policy != "") && !d.Exempt {
		d.Verdict, d.Scope, d.Policy = schemas.Deny, schemas.ScopeAuth, policy
	}
}

// refusalOf returns the policy that refuses a known caller, or "". The holder of an expired key
// is not told of a suspension, since it may no longer be the tenant.
func refusalOf(st *rules.Standing) string {
	switch {
	case !st.Active:
		return PolicyInactiveTenant
	case st.KeyExpired:
		return PolicyExpiredKey
	case st.Suspended:
		return PolicySuspendedTenant
	}
	return ""
}

const (
	maxClientBytes  = 253 // the longest host name
	principalShards = 16
	minPrincipals   = 1024
)

// principals keeps the principals that no snapshot has, such as anonymous callers, so that each is built once.
// Forgetting one costs only an allocation, because counters are found by name.
type principals struct {
	seed   maphash.Seed
	most   int // per shard
	shards [principalShards]struct {
		mu    sync.Mutex
		known map[callerKey]*rules.Principal
		_     [48]byte // a cache line each
	}
}

// callerKey is an IPv4 address, the first of an IPv6 /64, a host name, or a tenant that a proxy named.
type callerKey struct {
	addr         netip.Addr
	client       string
	namedByProxy bool
}

func (cs *principals) init(maxKeys int) {
	// A name takes about twice a counter's memory.
	cs.seed, cs.most = maphash.MakeSeed(), max(maxKeys/4, minPrincipals)/principalShards
	for i := range cs.shards {
		cs.shards[i].known = map[callerKey]*rules.Principal{}
	}
}

func (cs *principals) proxyTenant(tenant string) *rules.Principal {
	return cs.principal(callerKey{client: rules.TenantName(tenant), namedByProxy: true})
}

func (cs *principals) anonymous(addr netip.Addr, client string) *rules.Principal {
	var c callerKey
	switch addr = addr.Unmap(); {
	case addr.Is4():
		c.addr = addr
	case addr.Is6():
		network, _ := addr.Prefix(64) // fits any IPv6 address
		c.addr = network.Addr()
	default:
		c.client = client[:min(len(client), maxClientBytes)]
	}
	return cs.principal(c)
}

func (cs *principals) principal(c callerKey) *rules.Principal {
	s := &cs.shards[maphash.Comparable(cs.seed, c.addr.As16())%principalShards^maphash.String(cs.seed, c.client)%principalShards]
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.known[c]
	if p == nil {
		if len(s.known) >= cs.most {
			clear(s.known)
		}
		c.client = strings.Clone(c.client) // it may be part of a buffer that the caller reuses
		if c.namedByProxy {
			p = rules.NamedPrincipal(c.client, rules.ProxyName, rules.ProxyName)
		} else {
			p = rules.NamedPrincipal(schemas.AnonymousPrefix+c.name(), rules.AnonymousName, rules.AnonymousName)
		}
		s.known[c] = p
	}
	return p
}

func (c callerKey) name() string {
	switch {
	case c.addr.Is4():
		return c.addr.String()
	case c.addr.Is6():
		return c.addr.String() + "/64"
	case c.client == "":
		return "unknown"
	}
	return strings.ToValidUTF8(c.client, "\uFFFD") // as its records will have it
}
