package gateway

import (
	"strings"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Reserve is a [Recorder] that keeps some of its room for tenants, so that anonymous and
// unknown callers cannot take it all. A *producer.Producer is one.
type Reserve interface {
	Recorder
	// Spare is how many bytes are left for callers that are not tenants.
	Spare() int64
	// AdmitUnrecorded is called in place of Admit and Append for a caller for whom
	// nothing is spare. It counts the request, and reports whether it may be served.
	AdmitUnrecorded() bool
}

// paidReserve is a [Reserve] that keeps the last of its room from the free tier too. A *producer.Producer is one.
type paidReserve interface{ PaidOnly() bool }

// paidOnly reports whether all the room that is left is for paid and enterprise plans.
func (g *Gateway) paidOnly(snapshot *rules.Snapshot) bool {
	reserve, ok := g.reserve.(paidReserve)
	return ok && reserve.PaidOnly() && snapshot.HasPaidPlans()
}

// reserved reports whether all the room that is left is the tenants'.
func (g *Gateway) reserved(snapshot *rules.Snapshot) bool {
	return g.reserve != nil && g.reserve.Spare() == 0 && snapshot.HasTenants()
}

// admit reports whether the request may be decided. It comes first so that a request
// which is turned away spends nothing, and the counters still agree with the records.
func (x *exchange) admit(snapshot *rules.Snapshot, asked *enforcer.Request) bool {
	g := x.gateway
	if g.reserved(snapshot) {
		g.enforcer.Resolve(asked, g.now(), &x.decision)
		x.forgone = strings.HasPrefix(x.decision.Tenant, rules.AnonymousPrefix) || x.decision.Tier == schemas.Free && g.paidOnly(snapshot)
		if x.forgone {
			return g.reserve.AdmitUnrecorded()
		}
	}
	return g.recorder.Admit()
}
