package logs

import (
	"net/http"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// loggedPolicy is the policy of an imported 429. The log does not say which
// limit refused, so the record has no scope.
const loggedPolicy = "logged"

// requestID is the id of a stream's nth request. Ids that differ only in a counter compress to almost nothing.
func requestID(stream string, n uint64) string {
	var room [64]byte
	return string(strconv.AppendUint(append(append(room[:0], stream...), '-'), n, 10))
}

// outcome is what an import makes of a request.
type outcome int

const (
	recorded outcome = iota
	// The gateway would have refused an unknown caller with 401. The log says that
	// its request was served, so the request is recorded, but there is nobody to bill.
	unknownCaller
	exempt // no record
)

// resolver makes the records of an import. They depend on nothing but the
// request, the snapshot and the options; see claimVersion.
type resolver struct {
	version    uint64 // of the claims whose records these are
	callers    callers
	configured *enforcer.Enforcer
	// anonymous has the default configuration, which accepts every caller. It names the unknown ones.
	anonymous      *enforcer.Enforcer
	decision, name enforcer.Decision
}

func newResolver(snapshot *rules.Snapshot, version uint64, byKey bool) (*resolver, error) {
	if version == 1 {
		snapshot = snapshot.AsFirstReleased()
	}
	defaults, err := new(rules.Snapshot).Apply(1, rules.Default().Objects())
	if err != nil {
		return nil, err
	}
	// Nothing is counted, so this bounds only the callers' names that are kept. A name is
	// quicker to build again than to find in a table that outgrows the processor's cache.
	opts := enforcer.Options{MaxKeys: 1 << 14}
	return &resolver{version: version, callers: callers{snapshot, byKey}, configured: enforcer.New(snapshot, opts), anonymous: enforcer.New(defaults, opts)}, nil
}

// resolve overwrites r with the request's record, less its id.
func (res *resolver) resolve(e *accesslog.Entry, r *schemas.Record) outcome {
	// The plan is the one in force at the record's time, which also picks its price.
	request, at, d, result := res.callers.request(e), time.UnixMicro(e.EndUS), &res.decision, recorded
	if res.version == 1 {
		request.Method = e.Method // version 1 did not take "post" for POST
	}
	if res.configured.Resolve(&request, at, d); d.Exempt {
		return exempt
	}
	if d.Verdict != schemas.Allow {
		// The log says that the request was served, so a suspension or a key's expiry does not keep it from being billed.
		if d.Policy != enforcer.PolicySuspendedTenant && d.Policy != enforcer.PolicyExpiredKey {
			result = unknownCaller
		}
		d.Verdict, d.Scope, d.Policy = schemas.Allow, "", ""
	}
	if d.Tenant == "" {
		request.Caller = nil // an unknown value may be a secret, so the address names the caller
		res.anonymous.Resolve(&request, at, &res.name)
		d.Tenant, d.Application, d.Credential = res.name.Tenant, res.name.Application, res.name.Credential
	}
	*r = schemas.Record{TimeUS: e.EndUS, DurationUS: e.DurationUS, Bytes: e.Bytes}
	if e.Status == http.StatusTooManyRequests {
		d.Verdict, d.Policy, r.Bytes = schemas.Deny, loggedPolicy, 0
	}
	fillAsLogged(r, d, e) // marks an unknown caller unbilled, since it has no active plan
	if e.Flags&accesslog.Unserved == 0 && res.version > 3 {
		d.MarkUnbilledStatus(r)
	}
	return result
}

func fillAsLogged(r *schemas.Record, d *enforcer.Decision, e *accesslog.Entry) {
	if d.Fill(r, int(e.Status)); e.Flags&accesslog.Unserved != 0 {
		r.Unbilled = true
	}
}
