package server

import (
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/producer"
)

func nodeMetrics(n *node.Node) readings {
	return func(send sender) {
		for o, count := range n.Decisions() {
			send(counter, "decisions_total", "Requests decided.", float64(count), labels{"verdict": string(o.Verdict), "scope": string(o.Scope), "tier": string(o.Tier)})
		}
		send(gauge, "requests_in_flight", "Requests that have begun and not ended.", float64(n.InFlight()), nil)
		s := n.Status()
		for service, level := range s.ShedLevels {
			send(gauge, "shed_level", "From 0 to 3. At 1.25 all free requests are shed, and a quarter of the paid ones.", level, labels{"service": service})
		}
		send(gauge, "snapshot", "The number of the snapshot in force.", float64(s.Snapshot), nil)
		send(gauge, "snapshot_age_seconds", "Time since that was last known to be the latest.", time.Since(s.Confirmed).Seconds(), nil)
		send(gauge, "snapshot_rejected", "1 if a later snapshot is not valid on this node.", bit(s.Rejected != 0), nil)
		spoolMetrics(send, s.Spool)
	}
}

func spoolMetrics(send sender, s producer.Status) {
	send(gauge, "spool_used_bytes", "What the spool holds.", float64(s.UsedBytes), nil)
	send(gauge, "spool_full_bytes", "What it holds when it is full, which is less than --spool-size.", float64(s.FullBytes), nil)
	send(gauge, "spool_age_seconds", "How long the oldest unverified seal has waited.", s.Waited.Seconds(), nil)
	send(gauge, "spool_earlier_streams", "Streams of earlier runs that are not verified to their end.", float64(s.EarlierStreams), nil)
	send(counter, "records_written_total", "Records written to the spool.", float64(s.Written.Seq), nil)
	send(counter, "records_verified_total", "Those that the warehouse is known to hold.", float64(s.Verified.Seq), nil)
	for cause, count := range map[string]uint64{"refused": s.Refused, "unrecorded": s.Unrecorded, "unknown": s.Unknown, "counted": s.Counted} {
		send(counter, "requests_without_record_total", "Refused by a full spool, served unrecorded, from a flood of unknown callers, or counted in a tenant's flood of refusals.", float64(count), labels{"cause": cause})
	}
	for name, failing := range s.Failing {
		send.task(name, failing)
	}
}

func leaseMetrics(leases *allocator.Node) readings {
	return func(send sender) {
		s := leases.Status(time.Now().UnixMicro())
		send(counter, "lease_decisions_total", "Requests decided on leases.", float64(s.Decisions), nil)
		send(counter, "lease_waits_total", "Decisions that waited for an allocator.", float64(s.Waits), nil)
		send(counter, "lease_timeouts_total", "Decisions that waited in vain.", float64(s.Timeouts), nil)
		send(counter, "lease_degraded_total", "Decisions made with an allocator out of reach.", float64(s.Degraded), nil)
		send(gauge, "leases", "Leases that the node holds.", float64(s.Leases), nil)
		send(gauge, "lease_shards_down", "Shards that the node cannot reach.", float64(s.ShardsDown), nil)
	}
}
