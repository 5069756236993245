package enforcer

import (
	"net/netip"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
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
	// Caller is set where the caller has been looked up already, as from a field of a log. Leave Key empty then.
	Caller *Caller
	// Token is set where the caller has sent a JWT, and that has been verified. Leave Key empty then.
	Token *Token

	Host   string
	Method string
	Path   string // escaped, as on the wire; a query is ignored
	// DefaultUpstream names what serves all the services that have no upstream of their own.
	// Leave it empty if each has a different one. See [rules.Snapshot.RouteBehind].
	DefaultUpstream string

	// MaxInput and MaxOutput are the most tokens that a request to a model API can use, or 0 if that is not known.
	MaxInput, MaxOutput uint64
}

// Caller is the outcome of looking up who sent a request.
type Caller struct {
	Principal *rules.Principal // nil if the caller is unknown
	Policy    string           // of the refusal, if it is
}

// Route returns the request's endpoint in a snapshot.
func (r *Request) Route(snapshot *rules.Snapshot) *rules.Endpoint {
	return snapshot.RouteBehind(r.DefaultUpstream, r.Host, r.Method, r.Path)
}

// The policies of a refusal with scope auth.
const (
	PolicyNoCredential    = "no-credential"
	PolicyUnknownKey      = "unknown-key"
	PolicyUnknownTenant   = "unknown-tenant"  // named by a proxy or a token, and there is no default plan
	PolicyInactiveTenant  = "inactive-tenant" // before its start, or past its end
	PolicySuspendedTenant = "suspended-tenant"
	PolicyExpiredKey      = "expired-key"

	PolicyInvalidToken      = "invalid-token"
	PolicyExpiredToken      = "expired-token"
	PolicyAmbiguousTenant   = "ambiguous-tenant"   // a token names an external_id that several tenants have
	PolicyIssuerUnavailable = "issuer-unavailable" // a token cannot be checked without keys that the gateway lacks
)

// PolicyCapacity is the policy of a shed, whose scope is overload.
const PolicyCapacity = "capacity"

// slotWait is the advice to a caller with no slot. Nobody knows when a request will end.
const slotWait = time.Second

// Decision is the answer to a request. Reuse it: its slices are overwritten by
// the next decision, while its strings stay valid. Do not copy one that is not yet
// finished, or its slots would be released twice.
type Decision struct {
	Verdict schemas.Verdict
	// Scope and Policy name what refused: of several, the one with the longest wait. With the
	// scope outage, Policy is the ceiling of which the node cannot know whether it has room.
	Scope  schemas.Scope
	Policy string
	// RetryAfter is that wait. If nothing else spends the limits, the same request
	// then passes. For slots and sheds it can only be advice.
	RetryAfter time.Duration
	// Oversize says that the request costs more than the policy's whole burst or
	// ceiling, so that no wait helps. RetryAfter is then the policy's window.
	Oversize bool
	// Degraded says that some limit was decided with its allocator out of reach.
	Degraded bool

	// The principal is empty if the caller is unknown.
	Tenant, Application, Credential string
	Plan                            string
	Tier                            schemas.Tier

	Service, API string
	Units        uint64 // the route's cost, whatever the verdict
	Exempt       bool   // the route is outside limits and billing
	Snapshot     uint64

	Shadow []string // the shadow rules that would have refused
	// Limits are the enforced limits that apply: credential, application, tenant, the balance, the route's slots, then
	// rules. A ceiling is left out if the node cannot know whether it has room.
	Limits []LimitState

	snapshot  *rules.Snapshot
	principal *rules.Principal
	endpoint  *rules.Endpoint
	standing  rules.Standing
	counters  []rules.Counter
	claims    []claim

	reservation

	enforcer  *Enforcer
	decidedUS int64
	open      bool     // the request was admitted, and has not ended
	holds     bool     // some claim is held until the request ends
	served    *service // counts the request as in flight, if not nil
	answered  bool

	leases *allocator.Node // nil if the claims are on the node's own counters
	ticket allocator.Ticket
	// lowered counts the times that the request has asked for less of an allowance. With allowanceUnknown, one was out of reach.
	lowered          int
	allowanceUnknown bool
}

// LimitState is one limit as a decision left it.
type LimitState struct {
	Name      string // printable ASCII, and unique within the decision
	Scope     schemas.Scope
	Quota     uint64        // units per window
	Window    time.Duration // a rate's period, or the length of this calendar period
	Remaining uint64
	// Unknown says that Remaining and Reset mean nothing: the node has not heard what is left, or its fleet spends without asking first.
	Unknown bool
	// Counts says what Quota and Remaining are in. Slots have no Window.
	Counts rules.Measure
	Meter  string // empty for units and slots
	// Needed is what the request had to reserve, of a limit on a meter or on money.
	Needed uint64
	// Currency is that of a limit on money, whose figures are in ticks. A balance has no Quota, Window or Reset.
	Currency string
	// Reset is the wait if the limit refused. Otherwise it is the time until
	// Remaining next rises: 0 for a full bucket.
	Reset   time.Duration
	Refused bool
	// Estimated says that Remaining may be only this node's share, since an allocator is out of reach.
	Estimated bool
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
	r.Status, r.Snapshot, r.Degraded = uint64(max(status, 0)), d.Snapshot, d.Degraded
	r.Unbilled = d.Verdict == schemas.Allow && (d.Exempt || !d.standing.Active || !d.snapshot.Bills(&d.standing, status))
}

// MarkUnbilledStatus notes it in a filled record if only its status keeps it from being billed. Call it
// for a request that reached its service, once the record has its meters.
func (d *Decision) MarkUnbilledStatus(r *schemas.Record) {
	if r.Unbilled && !d.Exempt && d.standing.Active {
		r.MarkUnbilledStatus()
	}
}

// NeedsResponse says why a gateway with this sight of the response cannot serve the
// request, or returns nil. Ask after [Enforcer.Resolve], so that nothing is spent
// on a request that must be turned away.
func (d *Decision) NeedsResponse(sight rules.Sight) error {
	if d.Exempt || refusalOf(&d.standing) != "" {
		return nil
	}
	return d.snapshot.NeedsResponse(d.principal, &d.standing, d.endpoint, sight)
}

// begin makes d an allow on the endpoint, for a caller not yet known.
func (d *Decision) begin(snapshot *rules.Snapshot, route *rules.Endpoint) {
	d.release(nil)
	d.Verdict, d.Scope, d.Policy, d.RetryAfter, d.Oversize = schemas.Allow, "", "", 0, false
	d.Service, d.API, d.Units, d.Exempt = route.Service, route.API, route.Cost, route.Exempt
	d.Snapshot, d.Shadow, d.Limits = snapshot.Number(), d.Shadow[:0], d.Limits[:0]
	d.snapshot, d.endpoint, d.Degraded, d.leases = snapshot, route, false, nil
	d.route, d.costing, d.settled = nil, nil, false
}

// CallerAccepted reports whether the caller is known and may be served. Only on an exempt route is a request allowed without that.
func (d *Decision) CallerAccepted() bool { return d.Tenant != "" && refusalOf(&d.standing) == "" }

// Endpoint returns the request's route, which the caller must not change.
func (d *Decision) Endpoint() *rules.Endpoint { return d.endpoint }

// AwaitsAnswer reports whether [Decision.Answered] would have any effect. If not, the caller need not read the
// clock for it.
func (d *Decision) AwaitsAnswer() bool { return d.served != nil && !d.answered }

// Answered says that the response to an allowed request starts now, with this
// status. A capacity's queue_delay is measured by it. Only the first call counts.
func (d *Decision) Answered(now time.Time, status int) {
	if d.AwaitsAnswer() {
		d.served.answered(d, now.UnixMicro(), status > 0 && status < 400)
	}
}
