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

func vouched(snapshot *rules.Snapshot, req *Request) bool {
	return req.Tenant != "" && snapshot.TenantHeader() != ""
}

// identify finds the caller and its standing, and refuses one that has none.
func (e *Enforcer) identify(req *Request, nowUS int64, d *Decision) {
	var p *rules.Principal
	var anonymous bool
	policy := PolicyUnknownKey
	if vouched(d.snapshot, req) {
		p, policy = e.callers.vouchedFor(req.Tenant), PolicyUnknownTenant
	} else if p, anonymous = d.snapshot.Identify(req.Key, req.Addr); anonymous {
		p = e.callers.anonymous(req.Addr, req.Client)
	} else if req.Key == "" {
		policy = PolicyNoCredential
	}
	if d.principal, d.standing = p, (rules.Standing{}); p != nil {
		d.standing = d.snapshot.Standing(p, nowUS)
	}
	if d.standing.Terms != nil {
		d.Tenant, d.Application, d.Credential = p.Tenant, p.Application, p.Credential
		d.Plan, d.Tier = d.standing.Terms.Plan, d.standing.Terms.Tier
		policy = PolicyInactiveTenant
	} else {
		d.Tenant, d.Application, d.Credential, d.Plan, d.Tier = "", "", "", "", ""
	}
	if !d.standing.Active && !d.Exempt {
		d.Verdict, d.Scope, d.Policy = schemas.Deny, schemas.ScopeAuth, policy
	}
}

const (
	maxClientBytes = 253 // the longest host name
	callerShards   = 16
	minCallers     = 1024
)

// callers remembers the principals that no snapshot holds, so that each is built once.
// Forgetting one costs an allocation and nothing else: counters go by name.
type callers struct {
	seed   maphash.Seed
	most   int // per shard
	shards [callerShards]struct {
		mu    sync.Mutex
		known map[caller]*rules.Principal
		_     [48]byte // a cache line each
	}
}

// caller is an IPv4 address, the first of an IPv6 /64, a host name, or a tenant that a proxy named.
type caller struct {
	addr    netip.Addr
	client  string
	vouched bool
}

func (cs *callers) init(maxKeys int) {
	// A name takes about twice a counter's memory.
	cs.seed, cs.most = maphash.MakeSeed(), max(maxKeys/4, minCallers)/callerShards
	for i := range cs.shards {
		cs.shards[i].known = map[caller]*rules.Principal{}
	}
}

func (cs *callers) vouchedFor(tenant string) *rules.Principal {
	return cs.principal(caller{client: rules.TenantName(tenant), vouched: true})
}

func (cs *callers) anonymous(addr netip.Addr, client string) *rules.Principal {
	var c caller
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

func (cs *callers) principal(c caller) *rules.Principal {
	s := &cs.shards[maphash.Comparable(cs.seed, c.addr.As16())%callerShards^maphash.String(cs.seed, c.client)%callerShards]
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.known[c]
	if p == nil {
		if len(s.known) >= cs.most {
			clear(s.known)
		}
		c.client = strings.Clone(c.client) // it may be part of a buffer that the caller reuses
		if c.vouched {
			p = rules.NamedPrincipal(c.client, rules.VouchedName, rules.VouchedName)
		} else {
			p = rules.NamedPrincipal(rules.AnonymousPrefix+c.name(), rules.AnonymousName, rules.AnonymousName)
		}
		s.known[c] = p
	}
	return p
}

func (c caller) name() string {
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
