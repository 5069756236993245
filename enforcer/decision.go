package enforcer

import (
	"net/netip"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Request is what a decision depends on.
type Request struct {
	Key  string // the API key presented, if any
	Addr netip.Addr
	// Client names a caller that has no address, as when a log holds host names.
	Client string
	// Tenant is the tenant that a trusted proxy has authenticated. It goes before
	// Key and Addr, so never set it from what a client said.
	Tenant string

	Host   string
	Method string
	Path   string // escaped, as on the wire; a query is ignored
}

// The policies of a refusal with scope auth.
const (
	PolicyNoCredential   = "no-credential"
	PolicyUnknownKey     = "unknown-key"
	PolicyUnknownTenant  = "unknown-tenant"  // named by a proxy, and there is no default plan
	PolicyInactiveTenant = "inactive-tenant" // before its start, or past its end
)

// Decision is the answer to a request. Reuse it: its slices are overwritten by
// the next decision, while its strings stay valid.
type Decision struct {
	Verdict schemas.Verdict
	// Scope and Policy name what refused: of several, the one with the longest wait.
	Scope  schemas.Scope
	Policy string
	// RetryAfter is that wait. If nothing else spends the limits, the same request then passes.
	RetryAfter time.Duration
	// Oversize says that the request costs more than the policy's whole burst or
	// ceiling, so that no wait helps. RetryAfter is then the policy's window.
	Oversize bool

	// The principal is empty if the caller is unknown.
	Tenant, Application, Credential string
	Plan                            string
	Tier                            schemas.Tier

	Service, API string
	Units        uint64 // the route's cost, whatever the verdict
	Exempt       bool   // the route is outside limits and billing
	Snapshot     uint64

	Shadow []string     // the shadow rules that would have refused
	Limits []LimitState // the enforced limits that apply: credential, application, tenant, then rules

	snapshot  *rules.Snapshot
	principal *rules.Principal
	endpoint  *rules.Endpoint
	standing  rules.Standing
	counters  []rules.Counter
	claims    []claim
}

// LimitState is one limit as a decision left it.
type LimitState struct {
	Name      string // printable ASCII, and unique within the decision
	Scope     schemas.Scope
	Quota     uint64        // units per window
	Window    time.Duration // a rate's period, or the length of this calendar period
	Remaining uint64
	// Reset is the wait if the limit refused. Otherwise it is the time until
	// Remaining next rises: 0 for a full bucket.
	Reset   time.Duration
	Refused bool
}

// Fill sets a record's principal, route, verdict, status and snapshot. The
// record shares no memory that the next decision overwrites.
func (d *Decision) Fill(r *schemas.Record, status int) {
	r.Tenant, r.Application, r.Credential, r.Plan, r.Tier = d.Tenant, d.Application, d.Credential, d.Plan, d.Tier
	r.Service, r.API, r.Units = d.Service, d.API, d.Units
	r.Verdict, r.Scope, r.Policy, r.Shadow = d.Verdict, d.Scope, d.Policy, nil
	if len(d.Shadow) > 0 {
		r.Shadow = slices.Clone(d.Shadow)
	}
	r.RetryAfterMS = uint64((d.RetryAfter + time.Millisecond - 1) / time.Millisecond)
	r.Status, r.Snapshot = uint64(max(status, 0)), d.Snapshot
	r.Unbilled = d.Verdict == schemas.Allow && (d.Exempt || !d.standing.Active || !d.standing.Terms.Bills(status))
}

// NeedsResponse says why a gateway that never sees the response cannot serve this
// request, or returns nil. Ask after [Enforcer.Resolve], so that nothing is spent
// on a request that must be turned away.
func (d *Decision) NeedsResponse() error {
	if d.Exempt || !d.standing.Active {
		return nil
	}
	return d.snapshot.NeedsResponse(d.principal, &d.standing, d.endpoint)
}

// claim is a request's hold on one counter.
type claim struct {
	quota   *rules.Quota
	shard   *shard
	counter *counter // valid only while the shard is locked
	life    uint32   // the counter's, when a docket saw it
	shared  bool     // the overflow counter stands in for the caller's own
	refused bool

	// What settle left, so that describe can do its divisions with no lock held:

	left uint64
	part int64 // a bucket's fraction, or the length of a ceiling's period
	atUS int64 // a bucket's clock, or the end of a ceiling's period
}

// makeClaims returns n claims, which still hold what an earlier request left.
func (d *Decision) makeClaims(n int) []claim {
	d.claims = slices.Grow(d.claims[:0], n)[:n]
	return d.claims
}

// begin makes d an allow on the endpoint, for a caller not yet known.
func (d *Decision) begin(snapshot *rules.Snapshot, route *rules.Endpoint) {
	d.Verdict, d.Scope, d.Policy, d.RetryAfter, d.Oversize = schemas.Allow, "", "", 0, false
	d.Service, d.API, d.Units, d.Exempt = route.Service, route.API, route.Cost, route.Exempt
	d.Snapshot, d.Shadow, d.Limits = snapshot.Number(), d.Shadow[:0], d.Limits[:0]
	d.snapshot, d.endpoint = snapshot, route
}

// judge brings every counter up to now, and reaches the verdict.
func (d *Decision) judge(nowUS int64) {
	for i := range d.claims {
		cl := &d.claims[i]
		cl.counter.advance(cl.quota, d.standing.Zone, nowUS)
		cl.refused = cl.counter.available(nowUS) < d.Units && (cl.quota.Shadow || !d.snapshot.EnforceOff())
		if cl.refused && !cl.quota.Shadow {
			d.Verdict = schemas.Deny
		}
	}
}

// settle charges the counters if the request is admitted, and tallies them.
func (d *Decision) settle(nowUS int64) {
	quarterUS := schemas.QuarterOf(nowUS)
	admitted := d.Verdict == schemas.Allow
	for i := range d.claims {
		cl := &d.claims[i]
		c := cl.counter
		if !cl.refused && (admitted || cl.quota.Shadow && d.admittedIfPromoted(cl.quota)) {
			c.take(d.Units, nowUS)
		}
		if !cl.quota.Shadow && !cl.shared {
			if admitted {
				cl.shard.admit(c, cl.quota, d, d.Units, quarterUS)
			} else if cl.refused {
				cl.shard.tally(c, cl.quota, d, quarterUS).refused++
			}
		}
		if cl.left = c.available(nowUS); c.isBucket() {
			cl.part, cl.atUS = int64(c.part), c.atUS
		} else {
			cl.part, cl.atUS = c.toUS-c.spanUS, c.resetUS(d.Units, nowUS)
		}
	}
}

// admittedIfPromoted reports whether the request was refused only by rules that
// the shadow rule would displace.
func (d *Decision) admittedIfPromoted(shadow *rules.Quota) bool {
	for i := range d.claims {
		q := d.claims[i].quota
		if d.claims[i].refused && !q.Shadow && (q.Rivals != shadow.Rivals || q.Priority >= shadow.Priority) {
			return false
		}
	}
	return true
}

// describe turns the settled claims into the decision's public fields.
func (d *Decision) describe(nowUS int64) {
	for i := range d.claims {
		cl := &d.claims[i]
		q := cl.quota
		if q.Shadow {
			if cl.refused {
				d.Shadow = append(d.Shadow, q.Name)
			}
			continue
		}
		d.Limits = append(d.Limits, LimitState{Name: q.Name, Scope: q.Scope, Remaining: cl.left, Refused: cl.refused})
		l := &d.Limits[len(d.Limits)-1]
		if cl.shared {
			_, l.Name = q.Overflow()
		}
		want := cl.left + 1
		if cl.refused {
			want = d.Units
		}
		if q.PerUS == 0 {
			l.Quota, l.Window, l.Reset = q.Size, micros(cl.part), micros(cl.atUS-nowUS)
		} else if l.Quota, l.Window = q.Rate, micros(q.PerUS); want <= q.Size {
			l.Reset = micros(cl.atUS - nowUS + refillUS(want-cl.left, uint64(cl.part), q.Rate, q.PerUS))
		}
		if cl.refused {
			d.blame(l, d.Units > q.Size)
		}
	}
}

// blame names the refusing limit l in the decision, if it is the worst so far.
func (d *Decision) blame(l *LimitState, oversize bool) {
	if oversize {
		l.Reset = l.Window
	}
	if (oversize && !d.Oversize) || (oversize == d.Oversize && l.Reset > d.RetryAfter) {
		d.Scope, d.Policy, d.RetryAfter, d.Oversize = l.Scope, l.Name, l.Reset, oversize
	}
}

func micros(us int64) time.Duration {
	const century = int64(100 * 365 * 24 * time.Hour / time.Microsecond) // only a wild clock gets here
	return time.Duration(min(us, century)) * time.Microsecond
}
