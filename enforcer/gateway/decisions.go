package gateway

import (
	"iter"
	"sync/atomic"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/schemas"
)

// Outcome is a kind of decision. An allow has no scope, and an unknown caller no tier.
type Outcome struct {
	Verdict schemas.Verdict
	Scope   schemas.Scope
	Tier    schemas.Tier
}

// Decisions are counted by scope and tier, since the scope implies the verdict. The most usual of each come
// first, so that the search for them is short.
var (
	scopes = [...]schemas.Scope{"", schemas.ScopeCredential, schemas.ScopeTenant, schemas.ScopeOverload,
		schemas.ScopeApplication, schemas.ScopeRoute, schemas.ScopeConcurrency, schemas.ScopeBalance, schemas.ScopeOutage, schemas.ScopeAuth}
	tiers = [...]schemas.Tier{schemas.Paid, schemas.Free, schemas.Enterprise, ""}
)

// decisions counts every outcome, so that a request pays for one atomic addition.
type decisions [len(scopes)][len(tiers)]atomic.Uint64

func (c *decisions) count(d *enforcer.Decision) {
	scope, tier := 0, 0
	for scope < len(scopes)-1 && scopes[scope] != d.Scope {
		scope++
	}
	for tier < len(tiers)-1 && tiers[tier] != d.Tier {
		tier++
	}
	c[scope][tier].Add(1)
}

// Decisions yields how often each possible outcome has been decided, zeros
// included. Exempt routes are not counted.
func (g *Gateway) Decisions() iter.Seq2[Outcome, uint64] {
	return func(yield func(Outcome, uint64) bool) {
		for i, scope := range scopes {
			verdict := schemas.Deny
			switch scope {
			case "":
				verdict = schemas.Allow
			case schemas.ScopeOverload, schemas.ScopeOutage:
				verdict = schemas.Shed
			}
			for j, tier := range tiers {
				if (tier != "" || scope == schemas.ScopeAuth) && !yield(Outcome{verdict, scope, tier}, g.decisions[i][j].Load()) {
					return
				}
			}
		}
	}
}

// InFlight returns the number of requests that have begun and not ended.
func (g *Gateway) InFlight() int64 { return g.inFlight.Load() }
