package rules

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// Subject returns the tenant that an event's subject names, and its plan at a Unix time in microseconds.
//
// The subject is a tenant's id or, failing that, its external_id. With identity.default_plan any
// other name is a tenant on that plan, as it is in a request. A time at which the tenant
// was not served is an error, because no invoice would charge for it.
func (s *Snapshot) Subject(subject string, atUS int64) (tenant string, plan *Terms, err error) {
	tenant, matches := s.TenantNamed(subject)
	if matches > 1 {
		return "", nil, fmt.Errorf("the subject %.80q is the external_id of %d tenants; send the tenant's id, or give each its own", subject, matches)
	} else if matches == 0 {
		return "", nil, fmt.Errorf("unknown tenant: none has the id or external_id %.80q", subject)
	}
	id := idOf(tenant)
	t := cmp.Or(s.tenants.get(id), s.proxyNamed)
	day := func(us int64) string { return time.UnixMicro(us).In(t.Zone).Format(time.DateOnly) }
	switch {
	case atUS < t.startsUS:
		return "", nil, fmt.Errorf("tenant %q starts on %s, so nothing is billed for %s", tenant, day(t.startsUS), day(atUS))
	case atUS >= t.endsUS:
		return "", nil, fmt.Errorf("tenant %q ends on %s, so nothing is billed for %s", tenant, day(t.endsUS), day(atUS))
	}
	return tenant, s.Standing(&Principal{ids: [3]ID{id}}, atUS).Terms, nil
}

// TenantNamed returns the tenant that a name stands for, as in [Snapshot.Subject], if matches is 1.
func (s *Snapshot) TenantNamed(name string) (tenant string, matches int) {
	id := idOf(name)
	if s.tenants.get(id) != nil {
		return name, 1
	}
	switch holders := s.externalIDs.holders.get(id); {
	case holders.count == 1:
		return s.externalIDs.byTenant.get(holders.tenants).tenant, 1
	case holders.count == 0 && s.proxyNamed != nil && IsName(name) && !isAnonymous(name):
		return name, 1
	default:
		return "", holders.count
	}
}

// TenantsWithExternalID returns, in order, the tenants that have an external_id.
func (s *Snapshot) TenantsWithExternalID(external string) (tenants []string) {
	id := idOf(external)
	switch holders := s.externalIDs.holders.get(id); holders.count {
	case 0:
		return nil
	case 1:
		return []string{s.externalIDs.byTenant.get(holders.tenants).tenant}
	}
	for held := range s.externalIDs.byTenant.values() {
		if held.id == id {
			tenants = append(tenants, held.tenant)
		}
	}
	slices.Sort(tenants)
	return tenants
}

// externalIDs finds tenants by their external_id, which several may share.
type externalIDs struct {
	byTenant table[*externalID]
	holders  table[holders] // by the ID of the external_id
}

type externalID struct {
	tenant string
	id     ID
}

// holders is the tenants that have one external_id. It keeps only the XOR of their IDs, so that adding
// and removing cost the same however many there are. With a count of 1, that is the one tenant's ID.
type holders struct {
	count   int
	tenants ID
}

func (x *externalIDs) markShared() {
	x.byTenant.markShared()
	x.holders.markShared()
}

func (x *externalIDs) add(tenant, external string) {
	if external != "" {
		x.byTenant.set(idOf(tenant), &externalID{tenant, idOf(external)})
		x.changeHolders(idOf(external), idOf(tenant), 1)
	}
}

func (x *externalIDs) remove(tenant ID) {
	if external := x.byTenant.get(tenant); external != nil {
		x.byTenant.set(tenant, nil)
		x.changeHolders(external.id, tenant, -1)
	}
}

func (x *externalIDs) changeHolders(external, tenant ID, change int) {
	h := x.holders.get(external)
	x.holders.set(external, holders{h.count + change, ID{h.tenants.Hi ^ tenant.Hi, h.tenants.Lo ^ tenant.Lo}})
}
