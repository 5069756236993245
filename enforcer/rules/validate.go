package rules

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Bounds on what may be configured.
const (
	maxNameBytes = 256
	maxAmount    = 999_999_999_999_999 // the largest integer of a structured header field
	maxPer       = 366 * day
	maxRefill    = 10 * maxPer // the longest that an empty bucket may take to fill, so that a wait fits a Duration
	maxLimits    = 16          // in one scope of a plan or override
	maxRoutes    = 10_000
)

func (s *Settings) check(p place) {
	if s.Identity != nil {
		s.Identity.check(p.at("identity"), len(s.TrustedProxies) > 0, len(s.Events) > 0)
	}
	checkEvents(p.at("events"), s.Events)
	if s.Rollout != nil {
		s.Rollout.check(p.at("rollout"))
	}
	if s.Invoicing != nil {
		s.Invoicing.check(p.at("invoicing"))
	}
	if s.Retention != nil && s.Retention.RecordsAfterClose == 0 {
		p.at("retention", "records_after_close").failf("give a time above 0, such as 120d")
	}
}

var statusText = regexp.MustCompile(`^[1-4]([xX]{2}|[0-9]{2})$`)

func (pl *Plan) check(p place) {
	oneOf(p.at("tier"), pl.Tier, schemas.Free, schemas.Paid, schemas.Enterprise)
	pl.Limits.check(p.at("limits"))
	if len(pl.Price) == 0 && pl.Prepaid {
		p.at("prepaid").failf("a prepaid plan needs a price, which says what usage takes from the balance")
	}
	if len(pl.Price) == 0 && slices.ContainsFunc(slices.Concat(pl.Limits.Credential, pl.Limits.Application, pl.Limits.Tenant), func(l Limit) bool { return l.Spend != "" }) {
		p.at("limits").failf("a spend limit needs the plan to have a price")
	}
	pl.Billable.check(p.at("billable"))
	checkOwnKeys(p.at("own_keys"), pl.OwnKeys)
	for i := range pl.Price {
		checkPrice(&pl.Price[i], p.at("price").index(i))
		if i > 0 && !pl.Price[i-1].From.Before(pl.Price[i].From) {
			p.at("price").index(i).at("from").failf("each price after the first needs a from date later than the one before")
		}
	}
}

// scopedLimits is one field of [Limits].
type scopedLimits struct {
	scope  schemas.Scope
	limits []Limit
}

func (ls *Limits) byScope() []scopedLimits {
	return []scopedLimits{
		{schemas.ScopeCredential, ls.Credential}, {schemas.ScopeApplication, ls.Application}, {schemas.ScopeTenant, ls.Tenant},
	}
}

func isScopeName(name string) bool {
	s := schemas.Scope(name)
	return s == schemas.ScopeCredential || s == schemas.ScopeApplication || s == schemas.ScopeTenant
}

func (ls *Limits) check(p place) {
	names := map[string]bool{}
	for _, s := range ls.byScope() {
		if len(s.limits) > maxLimits {
			p.at(string(s.scope)).failf("%d limits are too many; a scope takes at most %d", len(s.limits), maxLimits)
			continue
		}
		for i, l := range s.limits {
			at, name := p.at(string(s.scope)).index(i), cmp.Or(l.Name, string(s.scope))
			l.check(at)
			at.at("name").policy(name)
			sameCeiling := func(m Limit) bool { return m.CeilingSize() > 0 && m.Per == l.Per && m.meter() == l.meter() }
			switch {
			case isScopeName(name) && name != string(s.scope):
				at.at("name").failf("%q is the name of another scope; choose another", name)
			case names[name]:
				at.at("name").failf("another limit here is called %q; give each its own name", name)
			case l.CeilingSize() > 0 && slices.ContainsFunc(s.limits[:i], sameCeiling):
				at.failf("this scope already has a ceiling per %s; keep the lower one", l.Per)
			}
			names[name] = true
		}
	}
}

func (l *Limit) check(p place) {
	set := 0
	for i, n := range []int64{l.Rate, l.Ceiling, l.Concurrency} {
		p.at([]string{"rate", "ceiling", "concurrency"}[i]).amount(n)
		if n != 0 {
			set++
		}
	}
	if l.Spend != "" {
		set++
		p.at("spend").money(l.Spend)
	}
	p.at("burst").amount(l.Burst)
	oneOf(p.at("failMode"), l.FailMode, FailOpen, FailStatic)
	if l.Meter != "" {
		p.at("meter").name(l.Meter)
		p.at("meter").ownMeter(l.Meter)
	}
	switch {
	case set != 1:
		p.failf("a limit takes exactly one of rate, ceiling and concurrency, of at least 1, or spend")
	case l.Rate != 0:
		per := p.at("per").period(l.Per)
		if float64(l.Burst)/float64(l.Rate)*float64(per) > float64(maxRefill) {
			p.at("burst").failf("at this rate a burst of %d takes over 10 years to refill; lower it, or use a ceiling", l.Burst)
		}
	case l.Burst != 0:
		p.at("burst").failf("only a rate has a burst; remove it")
	case l.Spend != "" && l.Meter != "":
		p.at("meter").failf("spend counts the money of every charge; remove meter")
	case l.Concurrency == 0 && l.Per != Hour && l.Per != Day && l.Per != Month:
		p.at("per").failf("a ceiling is per hour, day or month, not %.40q; for other periods use rate", l.Per)
	case l.Concurrency != 0 && (l.Per != "" || l.Meter != ""):
		p.failf("concurrency counts requests in flight; remove per and meter")
	}
}

func (t *Tenant) check(p place, name string) {
	if isAnonymous(name) {
		p.failf("names that start with %q belong to anonymous callers; choose another, and give it a cidr credential", schemas.AnonymousPrefix)
	}
	if len(t.Plan) == 0 {
		p.at("plan").missingf("a tenant needs a plan; name one from plans")
	}
	for i := 1; i < len(t.Plan); i++ {
		if !t.Plan[i-1].From.Before(t.Plan[i].From) {
			p.at("plan").index(i).at("from").failf("each plan after the first needs a from date later than the one before")
		}
	}
	if loadZone(t.Timezone) == nil {
		p.at("timezone").failf("%.60q is not a time zone; use an IANA name, such as Europe/Copenhagen or UTC", t.Timezone)
	}
	if day := t.Day(); day < 1 || day > 31 {
		p.at("billing_day").failf("%d is not a day of the month; use 1 to 31, where 31 is the last day of every month", day)
	}
	if !t.Ends.IsZero() && !t.Starts.Before(t.Ends) {
		p.at("ends").failf("ends is the first day no longer served, so it must be after starts")
	}
	if t.Name != "" {
		p.at("name").name(t.Name)
	}
	if t.ExternalID != "" {
		p.at("external_id").name(t.ExternalID)
	}
	if t.Invoicing != nil {
		t.Invoicing.check(p.at("invoicing"))
	}
	if len(t.Applications) > 0 {
		p.at("applications").failf("applications are objects of their own; send them apart from the tenant")
	}
	t.Override.check(p.at("override"))
	if len(t.Contract) > 0 {
		checkContracts(t.Contract, p.at("contract"))
	}
	if t.OwnCap != "" {
		p.at("own_cap").money(t.OwnCap)
	}
	for currency, f := range t.Funds {
		if f.Reached < 0 || f.Reached > f.Granted || f.Granted > price.MaxTicks {
			p.at("funds", currency).failf("tollbook writes this itself; leave it out")
		}
	}
}

// zones lets tenants share a zone's tables, which take kilobytes.
var zones sync.Map

// loadZone returns nil for a name that is no zone, or that differs between machines.
func loadZone(name string) *time.Location {
	if zone, ok := zones.Load(name); ok {
		return zone.(*time.Location)
	}
	zone, err := time.LoadLocation(name)
	if err != nil || name == "Local" || name == "localtime" || strings.Contains(name, "//") || strings.Contains(name, ".") {
		return nil
	}
	zones.Store(name, zone)
	return zone
}

const emptyKeySHA256 = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

func (c *Credential) check(p place) {
	hash, err := hex.DecodeString(c.KeySHA256)
	switch {
	case (c.KeySHA256 != "") == c.CIDR.IsValid():
		p.failf("a credential takes exactly one of key_sha256 and cidr")
	case c.KeySHA256 != "" && (err != nil || len(hash) != 32):
		// The value is not quoted, because it may be the key itself.
		p.at("key_sha256").failf(`give the key's SHA-256 as 64 hexadecimal digits: printf %%s "$KEY" | sha256sum`)
	case strings.EqualFold(c.KeySHA256, emptyKeySHA256):
		p.at("key_sha256").failf("this is the hash of an empty key; hash the key again")
	case c.CIDR.IsValid() && !c.Expires.IsZero():
		p.at("expires").failf("only a key can expire; remove this, and delete the network when it is no longer to be served")
	}
}

func (s *Service) check(p place) {
	for i, host := range s.Hosts {
		if u, err := url.Parse("//" + host); err != nil || host == "" || u.Host != host || hostName(host) == "" || strings.Contains(host, "*") || len(host) > maxNameBytes {
			p.at("hosts").index(i).failf("%.60q is not a host; write one such as api.example.com, with no wildcard", host)
		}
	}
	s.Upstream.check(p.at("upstream"))
	p.at("timeout").timeout(s.Timeout)
	checkUpstreamHeaders(p.at("upstream_headers"), s.UpstreamHeaders)
	if s.Capacity != nil {
		s.Capacity.check(p.at("capacity"))
	}
	if s.CORS != nil {
		s.CORS.check(p.at("cors"))
	}
	if len(s.Routes) > maxRoutes {
		p.at("routes").failf("%d routes are too many; a service takes at most %d", len(s.Routes), maxRoutes)
		return
	}
	for i := range s.Routes {
		s.Routes[i].check(p.at("routes").index(i))
	}
	checkPatterns(p.at("routes"), s.Routes)
}

func (c *Capacity) check(p place) {
	p.at("concurrency").amount(c.Concurrency)
	p.at("rate").amount(c.Rate)
	switch {
	case c.Rate != 0:
		p.at("per").period(c.Per)
	case c.Per != "" || (c.Concurrency == 0 && c.QueueDelay == 0):
		p.failf("a capacity takes concurrency, rate and per, or queue_delay")
	}
}

func (r *Route) check(p place) {
	if r.Cost != nil {
		p.at("cost").amount(*r.Cost)
	}
	p.at("concurrency").amount(r.Concurrency)
	p.at("timeout").timeout(r.Timeout)
	if r.Exempt && (r.Cost != nil || r.Concurrency != 0 || r.readsResponse()) {
		p.at("exempt").failf("an exempt route is not counted; remove its cost, concurrency, usage, meters and dimensions")
	}
	r.checkFields(p)
}

func (r *Rule) check(p place, id string) {
	p.policy(id)
	if isScopeName(id) {
		p.failf("%q names a plan's limit in responses; choose another id", id)
	}
	for f, value := range r.Scope.Values() {
		if NamesOne(value) {
			p.at("scope", ScopeFields[f]).name(value)
		}
	}
	r.Limit.check(p.at("limit"))
	if r.Limit.Name != "" || r.Limit.FailMode != "" {
		p.at("limit").failf("a rule's limit has the rule's id and failMode; remove name and failMode from it")
	}
	oneOf(p.at("mode"), r.Mode, Shadow, Enforce)
	oneOf(p.at("failMode"), r.FailMode, FailOpen, FailStatic)
	oneOf(p.at("algorithm"), r.Algorithm, TokenBucket, FixedWindow)
	if (r.Algorithm == TokenBucket && r.Limit.Rate == 0) || (r.Algorithm == FixedWindow && r.Limit.CeilingSize() == 0) {
		p.at("algorithm").failf("%s goes with a rate and %s with a ceiling; change it or leave it out", TokenBucket, FixedWindow)
	}
	if r.Priority < -maxAmount || r.Priority > maxAmount {
		p.at("priority").failf("%d is out of range; use at most 15 digits", r.Priority)
	}
}

// checkPatterns leaves syntax and conflicts to net/http, which defines them.
func checkPatterns(list place, routes []Route) {
	mux := http.NewServeMux()
	for i, r := range routes {
		at := list.index(i).at("api")
		method, p := splitPattern(r.API)
		switch {
		case len(r.API) > maxNameBytes || strings.ContainsFunc(r.API, unprintable) || !strings.HasPrefix(p, "/"):
			at.failf(`%.60q is not a route; write an optional method and a path in at most %d bytes, such as "GET /v1/users/{id}"`, r.API, maxNameBytes)
		case method != strings.ToUpper(method):
			at.failf("methods are case-sensitive; write %s", strings.ToUpper(method))
		case strings.Contains(p, "?") || strings.HasSuffix(p, "/*"):
			at.failf("a route has no query and no *; use {name} for one segment, or end it with / for all below")
		case !isClean(p):
			at.failf("paths are cleaned before they are matched, so no request matches %q; remove //, . and ..", p)
		default:
			if err := register(mux, r.API); err != nil {
				at.failf("%v", err)
			}
		}
	}
}

var registeredAt = regexp.MustCompile(` \(registered at .*?:\d+\)`)

// register turns the panic with which ServeMux refuses a pattern into an error.
func register(mux *http.ServeMux, pattern string) (err error) {
	defer func() {
		if refusal := recover(); refusal != nil {
			err = fmt.Errorf("%s", strings.Join(strings.Fields(registeredAt.ReplaceAllString(fmt.Sprint(refusal), "")), " "))
		}
	}()
	mux.Handle(pattern, http.NotFoundHandler())
	return nil
}

func splitPattern(pattern string) (method, p string) {
	if method, p, ok := strings.Cut(pattern, " "); ok {
		return method, strings.TrimLeft(p, " ")
	}
	return "", pattern
}
