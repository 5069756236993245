package gateway

import (
	"bytes"
	"math"
	"math/bits"
	"net/http"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	requestIDHeader = "X-Request-Id"

	// maxFieldInteger is the largest integer of a structured field (RFC 9651).
	maxFieldInteger = 999_999_999_999_999
)

// ownNames are the headers that the gateway sets: as they are sent, and as
// net/http keys them when a handler or an upstream sets them.
var ownNames = [...]struct{ sent, canonical string }{
	{requestIDHeader, requestIDHeader},
	{"RateLimit-Policy", "Ratelimit-Policy"},
	{"RateLimit", "Ratelimit"},
	{"X-RateLimit-Limit", "X-Ratelimit-Limit"},
	{"X-RateLimit-Remaining", "X-Ratelimit-Remaining"},
	{"X-RateLimit-Reset", "X-Ratelimit-Reset"},
}

// ownHeaders holds the values of the first count of ownNames. They share one
// string and one array, so that a response's headers cost one allocation.
type ownHeaders struct {
	values [len(ownNames)]string
	count  int
}

func (o *ownHeaders) requestID() []string { return o.values[0:1:1] }

// stamp puts the gateway's headers in h, in place of any by the same names.
func (o *ownHeaders) stamp(h http.Header) {
	o.dropDuplicates(h)
	for i := range o.count {
		h[ownNames[i].sent] = o.values[i : i+1 : i+1]
	}
}

func (o *ownHeaders) dropDuplicates(h http.Header) {
	count := o.count
	if count > 1 { // another's figures must not pass for those of the gateway's policy
		count = len(ownNames)
	}
	for i := range count {
		delete(h, ownNames[i].canonical)
	}
}

// format gives the request its id and, if d is not nil and has limits, their headers.
//
// An id is the gateway's random prefix and a counter. Wholly random ones would
// be most of a record's size in the warehouse.
func (x *exchange) format(into *ownHeaders, d *enforcer.Decision) {
	var ends [len(ownNames)]int
	b := strconv.AppendUint(append(x.text[:0], x.gateway.idPrefix...), x.gateway.lastID.Add(1), 16)
	ends[0], into.count = len(b), 1
	if limits := x.shownLimits(d); len(limits) > 0 {
		x.policy.update(limits)
		b = append(b, x.policy.text...)
		ends[1] = len(b)
		into.count = 2
		if l := tightest(limits, d.Policy); l != nil {
			b = x.appendStates(b, limits)
			ends[2] = len(b)
			quota, _ := quotaPerSeconds(l)
			for i, n := range [...]uint64{quota, l.Remaining, roundUp(l.Reset, time.Second)} {
				b = strconv.AppendUint(b, n, 10)
				ends[3+i] = len(b)
			}
			into.count = len(ownNames)
		}
	}
	text, start := string(b), 0
	for i, end := range ends[:into.count] {
		into.values[i], start = text[start:end], end
	}
	x.text, x.requestID = b, into.values[0]
}

// shownLimits returns the limits of a decision as the headers describe them. d may be nil.
//
// The headers have no way to state money. Nor can they state a burst, so a bucket that holds more
// than its rate is shown as full: clients take what is left to be part of the quota.
func (x *exchange) shownLimits(d *enforcer.Decision) []enforcer.LimitState {
	if d == nil {
		return nil
	}
	for i := range d.Limits {
		if l := &d.Limits[i]; l.Counts >= rules.Money || l.Remaining > l.Quota {
			x.shown = x.shown[:0]
			for _, l := range d.Limits {
				if l.Counts < rules.Money {
					quota, _ := quotaPerSeconds(&l)
					l.Remaining = min(l.Remaining, quota)
					x.shown = append(x.shown, l)
				}
			}
			return x.shown
		}
	}
	return d.Limits
}

// appendStates writes the RateLimit header, of the limits whose state is known.
func (x *exchange) appendStates(b []byte, limits []enforcer.LimitState) []byte {
	start := len(b)
	for i := range limits {
		l, name := &limits[i], x.policy.member(i)
		if l.Unknown {
			continue
		}
		if len(b) == start {
			name = bytes.TrimPrefix(name, []byte(", "))
		}
		b = appendParameter(append(b, name...), ";r=", l.Remaining)
		if l.Counts != rules.Slots || l.Refused {
			b = appendParameter(b, ";t=", roundUp(l.Reset, time.Second))
		}
	}
	return b
}

// policyHeader is the RateLimit-Policy header of some limits. It is kept from one
// request to the next, because all the callers on a plan and route have the same.
type policyHeader struct {
	text   []byte
	limits []policyMember
}

// policyMember is one limit, and where text has its name and the comma before that.
type policyMember struct {
	enforcer.LimitState
	nameFrom, nameTo int
}

// update formats the header again from the first limit whose terms differ.
func (p *policyHeader) update(limits []enforcer.LimitState) {
	same := 0
	for same < min(len(limits), len(p.limits)) && sameTerms(&limits[same], &p.limits[same].LimitState) {
		same++
	}
	if same < len(p.limits) {
		p.text, p.limits = p.text[:p.limits[same].nameFrom], p.limits[:same]
	}
	for i := same; i < len(limits); i++ {
		named := appendName(p.text, i, limits[i].Name)
		p.limits = append(p.limits, policyMember{limits[i], len(p.text), len(named)})
		p.text = appendPolicy(named, &limits[i])
	}
}

// sameTerms compares all that [appendPolicy] reads, and the names.
func sameTerms(a, b *enforcer.LimitState) bool {
	return a.Name == b.Name && a.Quota == b.Quota && a.Window == b.Window && a.Counts == b.Counts && a.Meter == b.Meter
}

// member returns what [appendName] wrote for limit i.
func (p *policyHeader) member(i int) []byte { return p.text[p.limits[i].nameFrom:p.limits[i].nameTo] }

// appendName starts member number i of a structured list: a string, which
// validation has kept to printable ASCII.
func appendName(b []byte, i int, name string) []byte {
	if i > 0 {
		b = append(b, ", "...)
	}
	b = append(b, '"')
	for _, c := range []byte(name) {
		if c == '"' || c == '\\' {
			b = append(b, '\\')
		}
		b = append(b, c)
	}
	return append(b, '"')
}

func appendParameter(b []byte, key string, n uint64) []byte {
	return strconv.AppendUint(append(b, key...), n, 10)
}

// appendPolicy names a unit only if the specification has it.
func appendPolicy(b []byte, l *enforcer.LimitState) []byte {
	quota, window := quotaPerSeconds(l)
	b = appendParameter(b, ";q=", quota)
	switch {
	case l.Counts == rules.Slots:
		return append(b, `;qu="concurrent-requests"`...)
	case l.Meter == schemas.MeterBytes:
		b = append(b, `;qu="content-bytes"`...)
	}
	return appendParameter(b, ";w=", window)
}

// quotaPerSeconds restates a limit over whole seconds, which is all that the
// header can say: 5 per 100ms becomes 50 per 1.
func quotaPerSeconds(l *enforcer.LimitState) (quota, seconds uint64) {
	seconds = roundUp(l.Window, time.Second)
	if l.Window%time.Second == 0 {
		return l.Quota, seconds
	}
	hi, lo := bits.Mul64(l.Quota, seconds*uint64(time.Second))
	quota, _ = bits.Div64(hi, lo, uint64(l.Window)) // a window is at least 1ms, so this fits
	return min(quota, maxFieldInteger), seconds
}

// tightest returns the limit that refused or else, of those with least left, the slowest to give
// more. Clients pace their requests by it, so slots and meters come last. It returns nil if that
// may well be a limit whose state is unknown.
func tightest(limits []enforcer.LimitState, refusing string) (best *enforcer.LimitState) {
	leastUnknown := uint64(math.MaxUint64)
	for i := range limits {
		switch l := &limits[i]; {
		case l.Refused && l.Name == refusing:
			return l
		case l.Unknown:
			leastUnknown = min(leastUnknown, l.Quota)
		case best == nil:
			best = l
		case (l.Counts >= rules.Slots) != (best.Counts >= rules.Slots):
			if l.Counts < rules.Slots {
				best = l
			}
		case l.Remaining < best.Remaining, l.Remaining == best.Remaining && l.Reset > best.Reset:
			best = l
		}
	}
	if best != nil && best.Remaining > leastUnknown {
		return nil
	}
	return best
}

func roundUp(d, unit time.Duration) uint64 { return uint64((max(d, 0) + unit - 1) / unit) }
