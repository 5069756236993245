package logs

import (
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// loggedPolicy is the policy of an imported 429. The log does not say which
// limit refused, so the record has no scope.
const loggedPolicy = "logged"

// requestOf finds the caller behind trusted proxies as a gateway does.
func requestOf(e *accesslog.Entry, snapshot *rules.Snapshot) enforcer.Request {
	request := enforcer.Request{Host: e.Host, Method: strings.ToUpper(e.Method), Path: e.Path}
	if addr, err := netip.ParseAddr(e.Client); err == nil {
		if request.Addr = addr.WithZone(""); e.Forwarded != "" {
			request.Addr = gateway.ClientAddress(snapshot, request.Addr, e.Forwarded)
		}
	} else if e.Client != "-" {
		request.Client = strings.ToLower(e.Client)
	}
	return request
}

// requestIDs makes ids that differ only in a counter, and so compress to almost nothing.
type requestIDs struct{ prefix string }

func newRequestIDs(stream string) requestIDs { return requestIDs{stream + "-"} }

func (ids requestIDs) of(n uint64) string {
	var room [64]byte
	return string(strconv.AppendUint(append(room[:0], ids.prefix...), n, 10))
}

// outcome is what an import makes of a request.
type outcome int

const (
	recorded outcome = iota
	// A stranger is a caller that the gateway would have refused with 401. The
	// log says that it was served, so it is recorded, but there is nobody to bill.
	stranger
	exempt // no record
)

// importer makes the records of an import. They depend on nothing but the
// request and the snapshot; see claimVersion.
type importer struct {
	version    uint64 // of the claims that it makes records for
	configured *enforcer.Enforcer
	// open takes every caller as anonymous, which gives a stranger its name.
	open           *enforcer.Enforcer
	decision, name enforcer.Decision
}

func newImporter(snapshot *rules.Snapshot, version uint64) (*importer, error) {
	if version == 1 {
		snapshot = snapshot.AsFirstReleased()
	}
	defaults, err := new(rules.Snapshot).Apply(1, rules.Default().Objects())
	if err != nil {
		return nil, err
	}
	return &importer{version: version, configured: enforcer.New(snapshot, enforcer.Options{}), open: enforcer.New(defaults, enforcer.Options{})}, nil
}

// resolve overwrites r with the request's record, less its id.
func (m *importer) resolve(e *accesslog.Entry, r *schemas.Record) outcome {
	// The plan is that of the moment the record is filed under, as its price will be.
	request, at, d, result := requestOf(e, m.configured.Snapshot()), time.UnixMicro(e.EndUS), &m.decision, recorded
	if m.version == 1 {
		request.Method = e.Method // it did not take "post" for POST
	}
	if m.configured.Resolve(&request, at, d); d.Exempt {
		return exempt
	}
	if d.Verdict != schemas.Allow {
		d.Verdict, d.Scope, d.Policy, result = schemas.Allow, "", "", stranger
	}
	if d.Tenant == "" {
		m.open.Resolve(&request, at, &m.name)
		d.Tenant, d.Application, d.Credential = m.name.Tenant, m.name.Application, m.name.Credential
	}
	*r = schemas.Record{TimeUS: e.EndUS, DurationUS: e.DurationUS, Bytes: e.Bytes}
	if e.Status == http.StatusTooManyRequests {
		d.Verdict, d.Policy, r.Bytes = schemas.Deny, loggedPolicy, 0
	}
	d.Fill(r, int(e.Status)) // marks a stranger unbilled, since it has no active plan
	return result
}
