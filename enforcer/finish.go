package enforcer

import (
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Meters returns the route's own meters, which the caller must not change.
func (d *Decision) Meters() []rules.RouteMeter { return d.endpoint.Meters }

// AwaitsAnswer reports whether [Decision.Answered] would count, which spares other
// requests a reading of the clock.
func (d *Decision) AwaitsAnswer() bool { return d.served != nil && !d.answered }

// Answered says that the response to an allowed request starts now, with this
// status. A capacity's queue_delay is measured by it. Only the first call counts.
func (d *Decision) Answered(now time.Time, status int) {
	if d.AwaitsAnswer() {
		d.served.answered(d, now.UnixMicro(), status > 0 && status < 400)
	}
}

// Finish ends the request: it releases its slots and its place in the service's
// load, and charges the limits that count a meter. r is its record, of which the
// time, bytes and meters are read, so that a restart charges just the same.
//
// Call it for every decision, however the request ends. A second call does nothing.
// Deciding again with d releases what it still holds, and charges no meter.
func (d *Decision) Finish(r *schemas.Record) {
	if d.AwaitsAnswer() {
		d.served.answered(d, r.TimeUS, false)
	}
	d.release(r)
}

// release gives back what d holds. It goes by the counters themselves, so no change
// of rules can come between a slot and its release. r may be nil.
func (d *Decision) release(r *schemas.Record) {
	if d.served != nil {
		d.served.end(d, r)
	}
	if d.Pending() {
		d.abandon()
	}
	if !d.holds {
		return
	}
	d.holds = false
	for i := range d.claims {
		if cl := &d.claims[i]; cl.held {
			if used := d.letGo(cl, r); d.leases != nil {
				d.leases.Finish(&d.ticket.Claims[i], int64(used), d.endUS(r))
			}
		}
	}
}

// letGo ends the request's hold on a counter, and returns how much of its meter was used, if it has one.
func (d *Decision) letGo(cl *claim, r *schemas.Record) (used uint64) {
	cl.shard.mu.Lock()
	defer cl.shard.mu.Unlock()
	if cl.counter.annex().holders--; r == nil || cl.quota.Counts != rules.Metered {
		return 0
	}
	if used = reading(r, cl.quota.Meter); d.leases == nil {
		cl.counter.charge(used, d.decidedUS, r.TimeUS)
	}
	if cl.tallied() {
		cl.shard.admit(cl.counter, cl.quota, d, used, schemas.QuarterOf(d.decidedUS))
	}
	return used
}

// endUS is when the request ended. r is its record, or nil.
func (d *Decision) endUS(r *schemas.Record) int64 {
	if r == nil {
		return d.decidedUS
	}
	return r.TimeUS
}

func reading(r *schemas.Record, meter string) uint64 {
	if meter == schemas.MeterBytes {
		return min(r.Bytes, schemas.MaxQuantity)
	}
	return min(r.Meters[meter], schemas.MaxQuantity)
}
