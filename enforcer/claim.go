package enforcer

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// claim is a request's hold on one counter.
type claim struct {
	quota   *rules.Quota
	shard   *shard
	counter *counter // to be read only while the shard is locked
	shared  bool     // the overflow counter stands in for the caller's own
	refused bool
	held    bool // the request is one of the counter's holders

	// What settle left, so that describe can do its divisions with no lock held:

	left uint64
	debt uint64
	part int64 // a bucket's fraction, or the length of a ceiling's period
	atUS int64 // a bucket's clock, or the end of a ceiling's period
}

// makeClaims returns n claims, which still hold what an earlier request left.
func (d *Decision) makeClaims(n int) []claim {
	d.claims = slices.Grow(d.claims[:0], n)[:n]
	return d.claims
}

// need is the room that the request must find in a limit. What a meter will come to
// is not known yet, so any room will do.
func (d *Decision) need(q *rules.Quota) uint64 {
	if q.Counts == rules.Units {
		return d.Units
	}
	return 1
}

// judge brings every counter up to now, and denies the request if one lacks room.
func (d *Decision) judge(nowUS int64) {
	enforcing := !d.snapshot.EnforceOff()
	for i := range d.claims {
		cl := &d.claims[i]
		q := cl.quota
		cl.counter.advance(q, d.standing.Zone, nowUS)
		cl.refused, cl.held = cl.counter.available(nowUS) < d.need(q) && (enforcing || q.Shadow), false
		if cl.refused && !q.Shadow {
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
		c, q, need := cl.counter, cl.quota, d.need(cl.quota)
		switch {
		case cl.refused:
			if cl.tallied() {
				cl.shard.tally(c, q, d, quarterUS).refused++
			}
		case admitted && q.Counts >= rules.Slots:
			c.annex().holders++
			cl.held, d.holds = true, true
		case admitted:
			if c.take(need, nowUS); cl.tallied() {
				cl.shard.admit(c, q, d, need, quarterUS)
			}
		case q.Shadow && q.Counts < rules.Slots && d.Verdict == schemas.Deny && d.admittedIfPromoted(q):
			c.take(need, nowUS)
		}
		if cl.left = c.available(nowUS); c.isBucket() {
			cl.part, cl.atUS, cl.debt = int64(c.part), c.atUS, c.owed()
		} else {
			cl.part, cl.atUS = c.toUS()-c.spanUS, c.resetUS(need, nowUS)
		}
	}
}

// tallied reports whether the claim's counter is in the reports.
func (cl *claim) tallied() bool {
	return !cl.quota.Shadow && !cl.shared && cl.quota.Counts != rules.Slots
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
		d.Limits = slices.Grow(d.Limits, 1)[:len(d.Limits)+1] // every field is set below
		l := &d.Limits[len(d.Limits)-1]
		l.Window, l.Reset = 0, 0
		l.Name, l.Scope, l.Counts, l.Meter, l.Remaining, l.Refused = q.Name, q.Scope, q.Counts, q.Meter, cl.left, cl.refused
		if cl.shared {
			_, l.Name = q.Overflow()
		}
		want := cl.left + 1
		if cl.refused {
			want = d.need(q)
		}
		switch {
		case q.PerUS != 0:
			if l.Quota, l.Window = q.Rate, micros(q.PerUS); want <= q.Size {
				l.Reset = micros(cl.atUS - nowUS + refillUS(want-cl.left+cl.debt, uint64(cl.part), q.Rate, q.PerUS))
			}
		case q.Counts != rules.Slots:
			l.Quota, l.Window, l.Reset = q.Size, micros(cl.part), micros(cl.atUS-nowUS)
		case cl.refused:
			l.Quota, l.Reset = q.Size, slotWait
		default:
			l.Quota = q.Size
		}
		if d.leases != nil && d.ticket.Claims[i].WaitUS > 0 {
			l.Reset = micros(d.ticket.Claims[i].WaitUS)
		}
		if cl.refused {
			d.blame(l, want > q.Size)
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

func micros(us int64) time.Duration { return time.Duration(min(us, centuryUS)) * time.Microsecond }
