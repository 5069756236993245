package enforcer

import (
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// ceilingSizes lets a node learn that a ceiling has changed, though no request meets it.
func ceilingSizes(snapshot *rules.Snapshot) allocator.Sizes {
	return func(key allocator.Key, s *allocator.Subject, nowUS int64) int64 {
		caller := schemas.Record{TimeUS: nowUS, Tenant: s.Tenant, Application: s.Application, Credential: s.Credential, Service: s.Service, API: s.API}
		for _, c := range CeilingsOf(snapshot, &caller) {
			if c.Key == key {
				return c.Size
			}
		}
		return 0
	}
}
