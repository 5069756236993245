// Package gateway puts an enforcer in front of a net/http handler or, as a
// reverse proxy, in front of a service.
//
// Every decided response carries the limit headers and a request id. Every
// decided request is recorded exactly once, however it ends, and before the
// client can have the whole response; if it cannot be recorded, the response is
// aborted. The exceptions are exempt routes, refusals of unknown callers
// past a rate, and requests that a filling spool keeps no room for. The last two are
// only counted. A target that has no path is not decided, nor is a browser's preflight.
//
// X-Forwarded-For and the tenant header are believed only from trusted proxies.
package gateway

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway/jwtauth"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/schemas"
)

const (
	defaultUnknownPerSecond = 100
	fullRetryAfterMS        = 5000
)

// Recorder keeps the records. A *producer.Producer is one.
type Recorder interface {
	// Admit reports whether there is room for another request's record. If not,
	// the request gets 503 and is neither decided nor recorded.
	Admit() bool
	// Append stores the record of a request that has just ended, and fills in its
	// version, stream, seq, time, duration, node and region. It must not keep r.
	// For an amendment, decided is the time of the record that it amends.
	Append(r *schemas.Record, decided time.Time) error
	// CountUnknown counts an unknown caller's refusal that gets no record.
	CountUnknown()
}

// rationer is a [Recorder] that rations its last room: first to known tenants, and then to
// paid plans. A *producer.Producer is one.
type rationer interface {
	// Spare is how many bytes are left for callers that are not tenants.
	Spare() int64
	// PaidOnly reports whether the room that is left is too little for the free tier.
	PaidOnly() bool
	// AdmitUnrecorded is called in place of Admit and Append for a caller that may not use
	// the room that is left. It counts the request, and reports whether it may be served.
	AdmitUnrecorded() bool
}

// Options configure a [Gateway]. The zero value is fit for use.
type Options struct {
	// Now is the clock, which must be the recorder's too. If it is nil, both use the system's,
	// whose sudden steps are followed only once they have lasted.
	Now func() time.Time
	// Log is slog.Default() if nil.
	Log *slog.Logger
	// UnknownPerSecond is how many refusals of unknown callers are recorded each
	// second, so that a flood of them cannot fill the spool. It is 100 if 0.
	UnknownPerSecond int
	// MeterWait is how long a request on a route with meters goes on after its client has
	// left, so that its usage can still be reported. It is five minutes if 0. A model's
	// request gets it twice, and again each time that its stream has gone on, up to twelve times in all.
	MeterWait time.Duration
	// SightChanged, if not nil, is called when a proxy's question changes [ProxyState.Sight]. It must not wait.
	SightChanged func()
	// IssuerKeysDir, unless it is "", keeps the public keys of JWT issuers for a restart while one is down.
	IssuerKeysDir string
}

// Gateway decides and records requests. It is safe for concurrent use.
type Gateway struct {
	enforcer *enforcer.Enforcer
	recorder Recorder
	rationer rationer // nil unless the recorder is one
	now      func() time.Time
	log      *slog.Logger
	unknown  *rate.Limiter
	verifier *jwtauth.Verifier

	meterWait time.Duration
	// cutOff is done once Shutdown's grace period has run out.
	cutOff      context.Context
	beginCutOff context.CancelFunc

	idPrefix  string
	lastID    atomic.Uint64
	exchanges sync.Pool

	decisions      decisions
	unavailable    unavailability
	inFlight       atomic.Int64
	longBodies     longBodies
	tunnels        sync.Map // of *tunnel, to nil
	reverseProxies sync.Map // of *proxy, to nil
	failureLogged  rate.Sometimes
	badMeterLogged rate.Sometimes

	preflights preflights

	hasChecker atomic.Bool // a Checker has been made
	proxies    proxyWatch
	awaited    awaitedTable
	channels   sync.Map // of each open Channel, to the func() error that gives its fault
}

// New returns a gateway that decides with e and records with recorder.
func New(e *enforcer.Enforcer, recorder Recorder, opts Options) *Gateway {
	var prefix [8]byte
	_, _ = rand.Read(prefix[:]) // documented never to fail
	perSecond := cmp.Or(opts.UnknownPerSecond, defaultUnknownPerSecond)
	g := &Gateway{
		enforcer: e, recorder: recorder, now: opts.Now, log: cmp.Or(opts.Log, slog.Default()),
		unknown:        rate.NewLimiter(rate.Limit(perSecond), perSecond),
		meterWait:      cmp.Or(opts.MeterWait, defaultMeterWait),
		idPrefix:       hex.EncodeToString(prefix[:]) + "-",
		failureLogged:  rate.Sometimes{Interval: time.Second},
		badMeterLogged: rate.Sometimes{Interval: time.Minute},
	}
	g.cutOff, g.beginCutOff = context.WithCancel(context.Background())
	g.proxies.changed = opts.SightChanged
	g.rationer, _ = recorder.(rationer)
	if g.now == nil {
		g.now = clock.Now
	}
	g.verifier = jwtauth.New(jwtauth.Options{
		Issuers: func() []rules.Issuer { return e.Snapshot().Issuers() }, Now: g.now, Log: g.log, Dir: opts.IssuerKeysDir,
	})
	context.AfterFunc(g.cutOff, g.verifier.Close)
	g.exchanges.New = func() any { return &exchange{gateway: g} }
	return g
}

// Log returns the gateway's logger.
func (g *Gateway) Log() *slog.Logger { return g.log }

// Wrap returns a handler that calls next for the requests that are allowed or
// exempt, with X-Request-Id set in their header, and refuses the others. The
// tenant header is removed unless it named the caller. [CallerFrom] gives next the caller, and
// so do the Tollbook- headers. Unlike a proxy's upstream, next also sees the caller's key or JWT.
//
// Unless the service has cors, next also gets browsers' preflights, with no caller, query or body. Only the
// CORS headers of its answer reach the client.
//
// On a route with meters, a client's leaving neither cancels the request's context nor
// fails a write until [Options.MeterWait] has passed, so that next can still report the usage.
// Where meters are in the body, next sees only the encodings that can be read in Accept-Encoding,
// and with usage: openai, a streamed chat request that asks for usage. Where a limit reserves by a model request's
// bounds, its whole body has been read, and under a balance or a spend limit it names a maximum.
//
// The response's limit headers are keyed as their specification spells them,
// such as "RateLimit", so [http.Header.Get] finds them only on the client's side.
func (g *Gateway) Wrap(next http.Handler) http.Handler {
	return g.guard(sameUpstream, defaultStallTimeout, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r := w.(*response)
		if r.readsBody() {
			if err := r.prepareRequest(req); err != nil {
				r.refuseBody(err)
				return
			}
		}
		r.delivered.Store(true)
		r.serveWithCaller(next, req)
	}))
}

// sameUpstream is the DefaultUpstream of an [enforcer.Request] where one handler or server has no URL of its own.
const sameUpstream = "default"

// guard calls next with a *response, which next must mark as delivered once the service has the request.
// bodyStall bounds a pause in a body that is read before the decision.
func (g *Gateway) guard(defaultUpstream string, bodyStall time.Duration, next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if isPreflight(req) {
			g.servePreflight(w, req, defaultUpstream, next)
			return
		}
		g.inFlight.Add(1)
		x := g.exchanges.Get().(*exchange)
		r := &response{
			w: w, x: x, client: req.Context(), work: req.Context(), bodyStall: bodyStall, call: grpcCallOf(req),
			head: req.Method == http.MethodHead, unreadBody: req.ContentLength != 0, abortStatus: http.StatusInternalServerError,
		}
		returned := false
		defer func() { r.end(returned, recover()) }()

		switch refusal, refused := r.decide(req, defaultUpstream); {
		case refused:
			r.refuse(refusal)
		case r.badBody != nil:
			r.refuseBody(r.badBody)
		case x.needsRecord && hasLeft(r.client):
			r.broken = true
		default:
			req.Header[requestIDHeader] = r.headers.requestID()
			if x.meters != nil {
				req = req.WithContext(context.WithValue(r.waitForMeters(), metersKey{}, x.meters))
			}
			next.ServeHTTP(r, req)
		}
		returned = true
	}
}
