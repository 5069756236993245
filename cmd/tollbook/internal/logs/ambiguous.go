package logs

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

// AmbiguousError says that a log and the configuration together do not tell what
// to bill. A record cannot be changed later, so the run records nothing.
type AmbiguousError struct {
	File  string
	Line  uint64 // 0 if the cause is not in one line
	Cause string
}

func (e *AmbiguousError) Error() string {
	where := e.File
	if e.Line != 0 {
		where += fmt.Sprintf(":%d", e.Line)
	}
	return where + ": " + e.Cause + ". Nothing was recorded"
}

const (
	causeClientList = "the client is ambiguous: the line has a list of addresses, and trusted_proxies is not set. " +
		"List your proxies there, and the client is the rightmost address that is not one of them"
	causeUnsized   = "the line gives no response size, and the plan %q charges for bytes. Log it as body_bytes_sent, size or bytes_sent"
	causeNoMethod  = "the line has a path but no method, so its route is ambiguous. Log it as request_method or method"
	causeNoCallers = "the configuration has no cidr credential and no anonymous plan, so no request of a log could ever be billed. " +
		"Add one of them first, or name the field that has the caller with --tenant-field or --key-field"
	causeSharedID = "the caller's field holds the external_id of several tenants. Give each its own"

	causeOpenSize = "the last line has no line ending, so its size may lack digits, and its plan charges for bytes; " +
		"import the file again when it has grown, or end it with a newline"
	causeOpenCaller = "the last line has no line ending, so it may lack some of the caller's field; " +
		"import the file again when it has grown, or end it with a newline"
	causeOpenForwarded = "the last line has no line ending, so it may lack its X-Forwarded-For; " +
		"import the file again when it has grown, or end it with a newline"
)

// checkLines returns an [*AmbiguousError] if one of n requests, from first on, could be billed only by guessing.
func (res *resolver) checkLines(ctx context.Context, f *accesslog.File, first, n uint64) error {
	ambiguous := accesslog.Unsized | accesslog.NoMethod
	if len(res.configured.Snapshot().Settings().TrustedProxies) == 0 {
		ambiguous |= accesslog.ClientList
	}
	if f.Flags&ambiguous == 0 && !f.HasCaller {
		return nil
	}
	var r schemas.Record
	for e, err := range f.Entries(ctx, first, n) {
		if err != nil {
			return err
		}
		switch found := e.Flags & ambiguous; {
		case res.callers.isShared(e.Caller):
			return &AmbiguousError{File: f.Name, Line: e.Line, Cause: causeSharedID}
		case found == 0 || res.resolve(e, &r) == exempt:
		case found&accesslog.ClientList != 0 && e.Caller == "":
			return &AmbiguousError{File: f.Name, Line: e.Line, Cause: causeClientList}
		case found&accesslog.NoMethod != 0 && res.methodMatters(e):
			return &AmbiguousError{File: f.Name, Line: e.Line, Cause: causeNoMethod}
		case found&accesslog.Unsized != 0 && res.chargesBytes(&r):
			return &AmbiguousError{File: f.Name, Line: e.Line, Cause: fmt.Sprintf(causeUnsized, r.Plan)}
		}
	}
	return nil
}

// methodMatters reports whether a usual method would give the request's path another route than no method does.
func (res *resolver) methodMatters(e *accesslog.Entry) bool {
	snapshot := res.configured.Snapshot()
	without := snapshot.Route(e.Host, "", e.Path)
	return slices.ContainsFunc([]string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}, func(method string) bool {
		return snapshot.Route(e.Host, method, e.Path) != without
	})
}

func (res *resolver) chargesBytes(r *schemas.Record) bool {
	return r.Billable() && res.configured.Snapshot().ChargesBytes(r.Tenant, r.Plan, r.API)
}

// claimable returns how many of a file's requests may be claimed now. That is all
// of them, unless the last may be half written in a way that would change its
// bill. Such a line is held back for a later import.
func (p *plan) claimable(ctx context.Context, f *accesslog.File) (uint64, error) {
	if !f.OpenEnded {
		return f.Requests, nil
	}
	last, err := f.Entry(ctx, f.Requests-1)
	if err != nil {
		return 0, err
	}
	if cause := p.resolver.whyHoldBack(f, last); cause != "" {
		p.heldBack[f.Whole] = SkippedLine{File: f.Name, Line: last.Line, Cause: cause}
		return f.Requests - 1, nil
	}
	return f.Requests, nil
}

// whyHoldBack returns why a last line with no line ending must wait for a later import, or "" if it need not.
func (res *resolver) whyHoldBack(f *accesslog.File, last *accesslog.Entry) string {
	var r schemas.Record
	peer, _ := netip.ParseAddr(last.Client) // a host name gives the zero address, which is never trusted
	switch {
	case res.resolve(last, &r) == exempt:
	case last.Flags&accesslog.OpenSize != 0 && res.chargesBytes(&r):
		return causeOpenSize
	case last.Flags&accesslog.OpenCaller != 0:
		return causeOpenCaller
	case last.Flags&accesslog.OpenForwarded != 0 && last.Caller == "" && f.Whole.HasForwarded && gateway.IsTrustedProxy(res.configured.Snapshot(), peer):
		return causeOpenForwarded
	}
	return ""
}
