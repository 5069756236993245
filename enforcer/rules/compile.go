package rules

import (
	"cmp"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/strictjson"
	"github.com/tollbook/tollbook/schemas"
)

// maxGroup bounds the rules that name the same values, all of which a request must try.
const maxGroup = 64

// Compile returns the snapshot of a whole configuration, or its [Problems].
func Compile(number uint64, cfg *Config) (*Snapshot, error) {
	return new(Snapshot).Apply(number, cfg.Objects())
}

// Apply returns a snapshot with the objects added, replaced or deleted, or the
// [Problems] that it would have. s stays as it was, and may be nil or zero.
//
// The objects may come in any order. Of two with one kind and ID the later
// counts, and deleting what is absent does nothing. The cost follows the
// change: each object copies at most a few 256ths of the snapshot's tables.
func (s *Snapshot) Apply(number uint64, objects []Object) (*Snapshot, error) {
	b := newBuilder(s)
	b.number = number
	objects = latest(objects)
	// All old versions are removed before any new one is added, so that a key can move between two credentials in one change.
	for _, o := range objects {
		if names := o.names(); names != nil {
			b.remove(o.Kind, names)
		} else {
			b.root().failf("there is no %.40q object with the id %.80q in this version", o.Kind, o.ID)
		}
	}
	rules := slices.IndexFunc(objects, func(o Object) bool { return o.Kind == KindRule })
	if rules < 0 {
		rules = len(objects)
	}
	b.addAll(objects[:rules])
	b.syncDefaultService()
	b.addAll(objects[rules:])
	if len(b.problems) == 0 {
		b.checkRemoved()
	}
	if len(b.problems) == 0 && slices.ContainsFunc(objects, func(o Object) bool { return o.Kind == KindPlan }) {
		b.refitContracts()
	}
	if len(b.problems) > 0 {
		return nil, b.problems
	}
	b.index()
	return b.Snapshot, nil
}

// latest sorts objects by kind and ID, and keeps the last of each.
func latest(objects []Object) []Object {
	objects = slices.Clone(objects)
	slices.Reverse(objects)
	slices.SortStableFunc(objects, compareObjects)
	return slices.CompactFunc(objects, func(a, b Object) bool { return a.Kind == b.Kind && a.ID == b.ID })
}

// builder makes a snapshot from a copy of an earlier one.
type builder struct {
	*Snapshot
	problems        Problems
	removed         []removal
	servicesChanged bool
	// sharedTenants lets tenants with the same settings share one value, which then stays in the CPU's cache.
	sharedTenants map[string]*tenant
}

func newBuilder(from *Snapshot) *builder {
	s := new(Snapshot)
	if from != nil {
		*s = *from
	}
	s.settings = cmp.Or(s.settings, newSettings(Settings{}, links{}))
	s.services = slices.Clone(s.services)
	s.plans.markShared()
	s.tenants.markShared()
	s.contracts.markShared()
	s.externalIDs.markShared()
	s.credentials.markShared()
	s.keys.markShared()
	s.networks.markShared()
	s.rules.markShared()
	s.groups.markShared()
	s.symbols.markShared()
	return &builder{Snapshot: s, sharedTenants: map[string]*tenant{}}
}

func (b *builder) root() place { return place{problems: &b.problems} }

func (b *builder) remove(kind Kind, names []string) {
	id := idOf(names...)
	var old links
	switch kind {
	case KindSettings:
		old, b.settings, b.anonymous, b.proxyNamed = b.settings.links, newSettings(Settings{}, links{}), nil, nil
	case KindPlan:
		if t := b.plans.get(id); t != nil {
			old = t.links
			b.plans.set(id, nil)
		}
	case KindTenant:
		if t := b.tenants.get(id); t != nil {
			old = links{append([]ID{symbolOf(kind, names...)}, t.defines...), t.uses}
			b.tenants.set(id, nil)
			if t.contract != nil {
				b.contracts.set(id, nil)
			}
			b.externalIDs.remove(id)
		}
	case KindApplication:
		if own := symbolOf(kind, names...); b.symbols.get(own).defined > 0 {
			old = links{[]ID{own}, []ID{symbolOf(KindTenant, names[0])}}
		}
	case KindCredential:
		if c := b.credentials.get(id); c != nil {
			old.uses = []ID{symbolOf(KindApplication, names[:2]...)}
			b.setCredential(c, nil, -1)
		}
	case KindService:
		if i, found := b.findService(names[0]); found {
			old = b.services[i].links
			b.services, b.servicesChanged = slices.Delete(b.services, i, i+1), true
		}
	case KindRule:
		if r := b.rules.get(id); r != nil {
			old = r.links
			b.removeRule(id, r)
		}
	}
	if len(old.defines)+len(old.uses) > 0 {
		b.unlink(old, place{&b.problems, pathOf(kind, names...)})
	}
}

func (b *builder) addAll(objects []Object) {
	for _, o := range objects {
		if names := o.names(); names != nil && o.Body != nil && len(b.problems) < maxProblems {
			b.add(o, names)
		}
	}
}

// add defines an object's name even if its body is wrong, so that one mistake
// is not reported again by everything that refers to it.
func (b *builder) add(o Object, names []string) {
	p, name := place{&b.problems, pathOf(o.Kind, names...)}, names[len(names)-1]
	if o.Kind != KindRule {
		p.name(name)
	}
	var l links
	if o.Kind != KindCredential && o.Kind != KindRule {
		b.define(&l, symbolOf(o.Kind, names...))
	}
	switch o.Kind {
	case KindSettings:
		if s, ok := decode(p, o, (*Settings).check); ok {
			b.addSettings(p, l, s)
		}
	case KindPlan:
		if plan, ok := decode(p, o, (*Plan).check); ok {
			b.addPlan(p, l, name, plan)
		}
	case KindTenant:
		if t, ok := decode(p, o, func(t *Tenant, p place) { t.check(p, name) }); ok {
			b.addTenant(p, name, t)
		}
	case KindApplication:
		decode(p, o, func(*struct{}, place) {})
		if !b.use(&l, symbolOf(KindTenant, names[0])) {
			p.failf("there is no tenant %q; create it first", names[0])
		}
	case KindCredential:
		if !b.use(&l, symbolOf(KindApplication, names[:2]...)) {
			p.failf("tenant %q has no application %q; create it first", names[0], names[1])
		}
		if c, ok := decode(p, o, (*Credential).check); ok {
			b.addCredential(p, names, c)
		}
	case KindService:
		b.addService(p, l, name, o)
	case KindRule:
		if r, ok := decode(p, o, func(r *Rule, p place) { r.check(p, name) }); ok {
			b.addRule(p, name, r)
		}
	}
}

// decode returns an object's value, and whether it is valid taken alone.
func decode[T any](p place, o Object, check func(*T, place)) (*T, bool) {
	value, before := new(T), len(*p.problems)
	if err := strictjson.Decode(o.Body, value); err != nil {
		p.failf("not a valid %s: %v", o.Kind, err)
	} else {
		check(value, p)
	}
	return value, len(*p.problems) == before && before < maxProblems
}

func (b *builder) addSettings(p place, l links, s *Settings) {
	if s.Anonymous != nil {
		b.usePlan(&l, p.at("anonymous", "plan"), s.Anonymous.Plan)
		b.anonymous = newTenant(&Tenant{Plan: PlanList{{Plan: s.Anonymous.Plan}}})
	}
	if s.Identity != nil && s.Identity.DefaultPlan != "" {
		b.usePlan(&l, p.at("identity", "default_plan"), s.Identity.DefaultPlan)
		b.proxyNamed = newTenant(&Tenant{Plan: PlanList{{Plan: s.Identity.DefaultPlan}}})
	}
	b.settings = newSettings(*s, l)
}

func (b *builder) addPlan(p place, l links, name string, plan *Plan) {
	t := &Terms{
		Plan: name, Tier: cmp.Or(plan.Tier, schemas.Free), OwnKeys: plan.OwnKeys,
		id: idOf(name), quotas: plan.Limits.compile(), billable: plan.Billable, byteCharges: byteCharges(plan.Price), prices: plan.Price,
		tariffs: plan.tariffs(), links: l,
	}
	b.defineLimits(&t.links, p.at("limits"), t.quotas)
	b.plans.set(t.id, t)
}

func (b *builder) addTenant(p place, name string, source *Tenant) {
	var l links // leaves out the tenant's name, so that tenants can share it; remove adds the name back
	t := newTenant(source)
	for i, dated := range source.Plan {
		at := p.at("plan")
		if len(source.Plan) > 1 {
			at = at.index(i).at("plan")
		}
		b.usePlan(&l, at, dated.Plan)
	}
	b.defineLimits(&l, p.at("override"), t.override)
	t.links = l
	b.externalIDs.add(name, source.ExternalID)
	if len(source.Contract) > 0 {
		b.addContract(t, name, source)
		b.tenants.set(idOf(name), t)
		return
	}
	source.Name, source.ExternalID = "", ""
	terms := string(object(KindTenant, "", source).Body)
	b.sharedTenants[terms] = cmp.Or(b.sharedTenants[terms], t)
	b.tenants.set(idOf(name), b.sharedTenants[terms])
}

func (b *builder) addCredential(p place, names []string, source *Credential) {
	c := &credential{Principal: newPrincipal(names[0], names[1], names[2]), bits: -1}
	holders, key := &b.keys, "key_sha256"
	if network := source.CIDR.Prefix; network.IsValid() {
		c.lookup, c.family, c.bits = networkID(network), family(network.Addr()), int16(network.Bits())
		holders, key = &b.networks, "cidr"
	} else {
		hash, _ := hex.DecodeString(source.KeySHA256) // checked already
		c.lookup = keyID(hash)
	}
	if expires := source.Expires; !expires.IsZero() {
		c.expires = &expires
	}
	if other := holders.get(c.lookup); other != nil {
		p.at(key).failf("credential %q of tenant %q, application %q, has the same %s; each needs its own",
			other.Credential, other.Tenant, other.Application, key)
		return
	}
	b.setCredential(c, c, 1)
}

// setCredential points all of c's entries at to, which is c or nil.
func (b *builder) setCredential(c, to *credential, change int32) {
	b.credentials.set(c.ids[1].and(c.Credential), to)
	if c.bits < 0 {
		b.keys.set(c.lookup, to)
		b.checksKeys = true
		return
	}
	b.networks.set(c.lookup, to)
	b.lengths[c.family].counts[c.bits] += change
}

func (s *Snapshot) findService(name string) (int, bool) {
	return slices.BinarySearchFunc(s.services, name, func(svc *service, name string) int { return strings.Compare(svc.name, name) })
}

func (b *builder) addService(p place, l links, name string, o Object) {
	source, valid := decode(p, o, (*Service).check)
	svc := &service{name: name, source: *source}
	svc.unmatched = newEndpoint(name, source.Capacity, Route{API: "/"})
	for _, r := range append([]Route{{API: "/"}}, source.Routes...) {
		b.define(&l, symbolOf(kindRoute, r.API))
		b.define(&l, symbolOf(kindRoute, name, r.API))
	}
	for i, host := range source.Hosts {
		if b.define(&l, symbolOf(kindHost, hostName(host))).defined > 1 {
			p.at("hosts").index(i).failf("host %q is listed twice; a host belongs to one service, whatever its port", host)
		}
	}
	if valid {
		policy := source.compileCORS()
		svc.unmatched.CORS = policy
		for _, r := range source.Routes {
			svc.add(newEndpoint(name, source.Capacity, r).withCORS(policy))
		}
		svc.cacheLiterals(source.Routes)
	}
	svc.links = l
	i, _ := b.findService(name)
	b.services, b.servicesChanged = slices.Insert(b.services, i, svc), true
}

// syncDefaultService adds the built-in service if there is no other, and removes it once there is.
func (b *builder) syncDefaultService() {
	i, found := b.findService(DefaultName)
	switch {
	case len(b.services) == 0:
		b.add(object(KindService, DefaultName, Service{Routes: []Route{{API: "/"}}}), []string{DefaultName})
		b.services[0].builtIn = true
	case len(b.services) > 1 && found && b.services[i].builtIn:
		b.remove(KindService, []string{DefaultName})
	}
}

func (b *builder) addRule(p place, id string, source *Rule) {
	r, scope := newRule(id, source), &source.Scope
	route := symbolOf(kindRoute, scope.API)
	if NamesOne(scope.Service) {
		route = symbolOf(kindRoute, scope.Service, scope.API)
	}
	if NamesOne(scope.Service) && !b.use(&r.links, symbolOf(KindService, scope.Service)) {
		p.at("scope", "service").missingf("there is no service %q; name one from services", scope.Service)
	} else if NamesOne(scope.API) && !b.use(&r.links, route) {
		p.at("scope", "api").missingf(noRoute, scope.API)
	}
	if NamesOne(scope.Plan) {
		b.usePlan(&r.links, p.at("scope", "plan"), scope.Plan)
	}
	if NamesOne(scope.Tenant) && !isAnonymous(scope.Tenant) && !b.use(&r.links, symbolOf(KindTenant, scope.Tenant)) {
		p.at("scope", "tenant").missingf("there is no tenant %q; name one from tenants, or an anonymous one such as ip:198.18.0.1", scope.Tenant)
	}
	if b.defines(kindLimit, id) {
		p.failf("%q is the name of a plan's or tenant's limit; choose another id", id)
	}
	group := b.groupWithout(r)
	if len(group) >= maxGroup {
		p.at("scope").failf("%d rules name these same values already, which is the most; merge or delete some", maxGroup)
		return
	}
	group = append(group, r)
	slices.SortFunc(group, func(a, b *rule) int { return strings.Compare(a.Name, b.Name) })
	b.groups.set(r.group, &group)
	b.rules.set(idOf(id), r)
	b.namedCounts[r.named]++
}

func (b *builder) removeRule(id ID, r *rule) {
	if group := b.groupWithout(r); len(group) > 0 {
		b.groups.set(r.group, &group)
	} else {
		b.groups.set(r.group, nil)
	}
	b.rules.set(id, nil)
	b.namedCounts[r.named]--
}

// groupWithout returns a copy of the other rules in r's group.
func (b *builder) groupWithout(r *rule) []*rule {
	group := b.groups.get(r.group)
	if group == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(*group), func(other *rule) bool { return other == r })
}

// index rebuilds what a request's look-ups go through: the hosts, the sets of fields that rules name, and the networks' lengths.
func (b *builder) index() {
	if b.servicesChanged {
		b.hosts = newHosts(b.services)
	}
	b.named = nil
	for named, n := range b.namedCounts {
		if n > 0 {
			b.named = append(b.named, fields(named))
		}
	}
	for i := range b.lengths {
		lengths := &b.lengths[i]
		lengths.longest = nil
		for bits, n := range slices.Backward(lengths.counts[:]) {
			if n > 0 {
				lengths.longest = append(lengths.longest, bits)
			}
		}
	}
}
