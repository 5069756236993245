package rules

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// IsName reports whether text could name a plan, a tenant or a service.
func IsName(text string) bool { return isText(text) && text != Each }

// Quotas returns the limits of a known tenant's plan with its override, from the
// narrowest scope to the widest. The caller must not change them.
func (st *Standing) Quotas() []*Quota {
	kept := slices.DeleteFunc(slices.Clone(st.Terms.quotas), func(q *Quota) bool { return q.replacedBy(st.tenant.override) })
	return slices.SortedStableFunc(slices.Values(append(kept, st.tenant.override...)), func(a, b *Quota) int { return cmp.Compare(b.by, a.by) })
}

// Each says who has a count of their own under a plan's or an override's limit.
func (q *Quota) Each() schemas.Scope {
	switch {
	case q.by&byCredential != 0:
		return schemas.ScopeCredential
	case q.by&byApplication != 0:
		return schemas.ScopeApplication
	}
	return schemas.ScopeTenant
}
