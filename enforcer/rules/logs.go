package rules

import "slices"

// KnowsAddresses reports whether any caller can be known by its address alone,
// which is all that an access log has.
func (s *Snapshot) KnowsAddresses() bool { return s.anonymous != nil || s.networks.size > 0 }

// ChargesBytes reports whether any of a plan's prices charges for the bytes of a route.
func (s *Snapshot) ChargesBytes(plan, api string) bool {
	t := s.plans.get(idOf(plan))
	return t != nil && (slices.Contains(t.byteCharges, "") || slices.Contains(t.byteCharges, api))
}
