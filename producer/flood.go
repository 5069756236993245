package producer

import (
	"cmp"
	"strings"
	"time"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/schemas"
)

const (
	// A tenant floods if it is refused more than occasionalRefusals times in this window or the last.
	occasionalRefusals = 20
	floodWindow        = time.Minute
	maxWatchedTenants  = 10_000
)

// floodWatch decides which refusals keep their records while the spool is backed up.
type floodWatch struct {
	windowStart       time.Time
	current, previous map[string]int // refusals, by tenant
	// recordedBytes is what tenants' refusals have added to the spool since it backed up.
	recordedBytes int64
}

// occasional notes a refusal, and reports whether its tenant is refused only now and then.
func (w *floodWatch) occasional(tenant string, now time.Time) bool {
	if age := now.Sub(w.windowStart); w.current == nil || age >= floodWindow || age < 0 {
		if age >= 2*floodWindow {
			w.current = nil
		}
		w.windowStart, w.previous, w.current = now, w.current, map[string]int{}
	}
	if _, watched := w.current[tenant]; !watched && !hasRoom(tenant, len(w.current), maxWatchedTenants) {
		return false
	}
	w.current[tenant]++
	return max(w.current[tenant], w.previous[tenant]) <= occasionalRefusals
}

func anonymous(tenant string) bool { return strings.HasPrefix(tenant, schemas.AnonymousPrefix) }

// hasRoom reports whether a table may take another entry for the tenant. Anonymous callers, whose number has
// no bound, may fill only the first half.
func hasRoom(tenant string, used, size int) bool {
	return used < size/2 || used < size && !anonymous(tenant)
}

// refusalCounts holds the refusals that have no record and are in no seal yet. As it
// fills it keeps less detail, so it takes any number of them in about maxBytes of JSON.
type refusalCounts struct {
	maxBytes, bytes int
	counts          []schemas.RefusalCount
	latest          map[schemas.RefusalKey]int // each key's last place in counts
}

// countOverheadBytes is the most JSON that a count has besides its key.
const countOverheadBytes = 96

// add counts a clamped record. While there is room it is counted by its exact key. After that it is counted by
// tenant, and at last only by cause.
func (t *refusalCounts) add(r *schemas.Record) {
	cause := schemas.RefusalKey{Tier: r.Tier, Verdict: r.Verdict, Scope: r.Scope}
	tenant := cause
	tenant.Tenant, tenant.Plan, tenant.Service, tenant.Policy, tenant.Status = r.Tenant, r.Plan, r.Service, r.Policy, uint16(r.Status)
	exact := tenant
	exact.Application, exact.Credential, exact.API = r.Application, r.Credential, r.API

	sameQuarter := func(c *schemas.RefusalCount) bool { return schemas.QuarterOf(c.FirstUS) == schemas.QuarterOf(r.TimeUS) }
	c := t.find(exact)
	switch {
	case c != nil && sameQuarter(c):
	case t.bytes < t.maxBytes/4:
		c = t.insert(exact, r.TimeUS)
	default:
		key := tenant
		if c = cmp.Or(t.find(tenant), c); c == nil && !hasRoom(r.Tenant, t.bytes, t.maxBytes) {
			key, c = cause, t.find(cause) // there are only a few of these, so they need no room
		}
		if c == nil || !sameQuarter(c) && t.bytes < t.maxBytes/2 {
			c = t.insert(key, r.TimeUS)
		}
	}
	c.Requests++
	c.LastUS = max(c.LastUS, r.TimeUS)
}

func (t *refusalCounts) find(key schemas.RefusalKey) *schemas.RefusalCount {
	if i, ok := t.latest[key]; ok {
		return &t.counts[i]
	}
	return nil
}

func (t *refusalCounts) insert(key schemas.RefusalKey, timeUS int64) *schemas.RefusalCount {
	if t.latest == nil {
		t.latest = map[schemas.RefusalKey]int{}
	}
	text, _ := json.Marshal(key) // strings and integers cannot fail
	t.bytes += len(text) + countOverheadBytes
	t.latest[key] = len(t.counts)
	t.counts = append(t.counts, schemas.RefusalCount{RefusalKey: key, FirstUS: timeUS, LastUS: timeUS})
	return &t.counts[len(t.counts)-1]
}

func (t *refusalCounts) reset() { *t = refusalCounts{maxBytes: t.maxBytes} }

// shouldOnlyCount reports whether a tenant's refusal is to be counted and not recorded. The caller holds mu.
func (p *Producer) shouldOnlyCount(r *schemas.Record) bool {
	limits := &p.sender.limits
	if p.sender.spool.Used() < limits.backedUp && !p.sender.disk.Failing() {
		p.flood = floodWatch{}
		return false
	}
	return !p.flood.occasional(r.Tenant, time.UnixMicro(r.TimeUS)) || p.flood.recordedBytes >= limits.refusalBytes || p.sender.full()
}

// maySealCounts reports whether the next seal may carry the refusal counts. The last seal that carried some
// must be verified first, so that an outage of any length leaves only one set of counts in the spool. The
// caller holds mu.
func (p *Producer) maySealCounts() bool {
	p.sender.mu.Lock()
	defer p.sender.mu.Unlock()
	return len(p.counts.counts) > 0 && p.live.verified.Seal >= p.countsSeal
}

// saveCounts keeps a copy of the counts that wait for a seal, for recovery to find.
func (p *Producer) saveCounts() {
	p.mu.Lock()
	counted, sealed := p.counted.Load(), p.sealed.counted
	if counted == sealed || counted == p.savedCounts || p.closed.Load() {
		p.mu.Unlock()
		return
	}
	counts := append([]schemas.RefusalCount(nil), p.counts.counts...)
	p.mu.Unlock()
	if p.log.SaveCounts(sealed, counts) == nil { // after a failure, it is tried again with the next seal
		p.savedCounts = counted
	}
}
