package gateway

// This file bills a request that another proxy serves by what that proxy then logs about it.
//
// The gateway answers the proxy's question with a token, and the proxy logs the token with the outcome.
// The client and the upstream never see it, so whatever they get into the same log settles nothing.

import (
	"cmp"
	"context"
	"crypto/rand"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/metering"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// A client can send its next request before the log has told of the end of its last. So a request
	// that finds no slot is tried again after each of these waits, which double: 62 ms in all.
	firstSlotRetry, lastSlotRetry = 2 * time.Millisecond, 32 * time.Millisecond

	// stopWait is the age up to which a request's outcome is worth holding up a shutdown for.
	stopWait = 10 * time.Second
)

// Channel is the way by which a proxy's log reaches the gateway.
type Channel string

// The channels.
const (
	Syslog           Channel = "syslog"
	AccessLogService Channel = "access-log-service"
	LogFile          Channel = "file"
)

// LoggedOutcome is how a request ended, as the proxy that served it has logged.
type LoggedOutcome struct {
	Token  string
	Status int // 0 if the client left before there was one
	Bytes  uint64
	Header http.Header // of the response, under canonical keys
	// Undelivered says that the proxy never sent the request on to an upstream.
	Undelivered bool
}

// DecidedAt returns the address at which the proxy asked about the request. It is not valid if that is unknown.
func (o *LoggedOutcome) DecidedAt() netip.AddrPort {
	_, address, _ := strings.Cut(o.Token, "@")
	at, _ := netip.ParseAddrPort(address)
	return at
}

// newToken returns a secret, and the gateway's address so that another gateway can pass the outcome on.
func newToken(askedAt netip.AddrPort) string {
	return rand.Text() + "@" + netip.AddrPortFrom(askedAt.Addr().Unmap(), askedAt.Port()).String()
}

// OpenChannel says that something gives the outcomes of a channel to [Gateway.Amend]. Until then, and
// whenever fault returns an error, a proxy that announces outcomes by that channel is refused with the cause.
func (g *Gateway) OpenChannel(channel Channel, fault func() error) { g.channels.Store(channel, fault) }

// Trusts reports whether a peer is one of the trusted proxies, from which alone outcomes may be taken.
func (g *Gateway) Trusts(peer netip.Addr) bool { return IsTrustedProxy(g.enforcer.Snapshot(), peer) }

// Amend records the outcome of an awaited request, frees its slots and settles its reservations. It reports
// false, and does nothing, if the token is not awaited: it is another gateway's, or its outcome has come before.
func (g *Gateway) Amend(o LoggedOutcome) bool {
	e := g.awaited.take(o.Token)
	if e == nil {
		return false
	}
	r := e.amendment(&o)
	decided := time.UnixMicro(e.Request.TimeUS)
	if e.exchange == nil {
		g.enforcer.SettleLate(&r, decided)
	} else {
		e.exchange.decision.Settle(&r)
	}
	if e.Request.Seq != 0 {
		if err := g.recorder.Append(&r, decided); err != nil {
			g.awaited.countLost()
			g.failureLogged.Do(func() {
				g.log.Error("a request's outcome could not be recorded, so it is not billed; this is logged at most once a second", "request_id", r.RequestID, "error", err)
			})
		}
	}
	if r.TimeUS == 0 {
		r.TimeUS = max(g.now().UnixMicro(), e.Request.TimeUS)
		r.DurationUS = uint64(r.TimeUS - e.Request.TimeUS)
	}
	if e.exchange == nil {
		g.enforcer.ChargeLate(&r)
	} else {
		e.exchange.decision.Finish(&r)
		e.release()
	}
	g.warnOfUnreadMeters(&r)
	return true
}

// amendment returns the record of an outcome, by the rules for a request that the gateway serves itself.
func (a *Awaited) amendment(o *LoggedOutcome) schemas.Record {
	request, status := &a.Request, cmp.Or(o.Status, statusClientLeft)
	r := schemas.Record{
		Kind: schemas.KindAmendment, AmendsStream: request.Stream, AmendsSeq: request.Seq, RequestID: request.RequestID,
		Tenant: request.Tenant, Application: request.Application, Credential: request.Credential, Plan: request.Plan, Tier: request.Tier,
		Service: request.Service, API: request.API, Units: request.Units, Snapshot: request.Snapshot,
		Status: uint64(status), Bytes: o.Bytes, Unbilled: !a.Billable.Has(status),
	}
	if len(a.Meters)+len(a.Dimensions) > 0 {
		metering.FromHeader(&rules.Endpoint{Meters: a.Meters, Dimensions: a.Dimensions}, o.Header, &r)
	}
	// With a lower status the proxy has served the request itself, as from a cache or a file.
	if o.Undelivered && status >= http.StatusBadRequest {
		r.Unbilled, r.UnreadMeters = r.Unbilled || r.Billable(), nil
	} else if r.Unbilled {
		r.MarkUnbilledStatus()
	}
	return r
}

// recordAwaited records an allowed request as awaiting its outcome. If it can, it returns
// the request's entry, which owns the exchange from then on. Otherwise it returns nil.
func (x *exchange) recordAwaited(q *Question) *awaitedEntry {
	x.needsRecord, x.entry = false, schemas.Record{RequestID: x.requestID, AwaitsOutcome: true}
	x.decision.Fill(&x.entry, 0)
	if x.entry.Unbilled = true; !x.write() {
		x.decision.Release()
		return nil
	}
	x.entry.TimeUS = cmp.Or(x.entry.TimeUS, x.decided.UnixMicro())
	route := x.decision.Endpoint()
	return &awaitedEntry{exchange: x, Awaited: Awaited{
		Token: newToken(q.AskedAt), Channel: q.Outcomes, Request: x.entry,
		Billable: x.decision.AwaitOutcome(&x.entry), Meters: route.Meters, Dimensions: route.Dimensions,
	}}
}

// retryForSlot decides a request again, a few times, for as long as a slot is all that it lacks.
// Such a refusal has spent nothing, and is in no counter's report.
func (x *exchange) retryForSlot(request *enforcer.Request) {
	lacksMore := func(l enforcer.LimitState) bool { return l.Refused && l.Counts != rules.Slots }
	d := &x.decision
	for wait := firstSlotRetry; wait <= lastSlotRetry && d.Scope == schemas.ScopeConcurrency && !slices.ContainsFunc(d.Limits, lacksMore); wait *= 2 {
		time.Sleep(wait)
		x.judge(request)
	}
}

// meterHeaders returns the response headers that a route's meters and dimensions are read from.
func meterHeaders(route *rules.Endpoint) (names []string) {
	for _, field := range slices.Concat(route.Meters, route.Dimensions) {
		if field.Header != "" {
			names = append(names, field.Header)
		}
	}
	return names
}

// awaitLastOutcomes waits for the outcomes of the latest requests. A proxy sends each once,
// so one that is sent while no process listens is lost. A file keeps its own.
func (g *Gateway) awaitLastOutcomes(ctx context.Context) {
	// The age goes on from the gateway's clock by the machine's, so the wait ends even if the former stands still.
	from, began := g.now(), time.Now()
	isDue := func(e *awaitedEntry) bool {
		return e.exchange != nil && e.Channel != LogFile && e.age(from)+time.Since(began) < stopWait
	}
	for ctx.Err() == nil && g.awaited.has(isDue) {
		time.Sleep(10 * drainPoll)
	}
}

// Stopped is closed once [Gateway.Shutdown] waits for no more outcomes.
func (g *Gateway) Stopped() <-chan struct{} { return g.cutOff.Done() }
