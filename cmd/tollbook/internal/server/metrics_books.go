package server

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/loop"
)

// watchStores adds what every role with a store has.
func (s *Server) watchStores() {
	reach := func(task string, ping func(context.Context) error) {
		s.watch(task, func(ctx context.Context, _ sender) error { return ping(ctx) })
	}
	if reach("the control store", s.control.PingContext); s.warehouse != nil {
		reach("the warehouse", s.warehouse.Ping)
	}
}

// watchTasks reports whether each task's last attempt failed.
func (s *Server) watchTasks(tasks ...*loop.Task) {
	for _, task := range tasks {
		s.metrics.MustRegister(readings(func(send sender) { send.task(task.Name, task.Failing()) }))
	}
}

// watchBooks adds the state of the whole installation, which every control process reports alike.
func (s *Server) watchBooks(backend *api.Backend) {
	s.watch("the consumers' lag", func(ctx context.Context, send sender) error {
		lag, err := engines.ConsumerLag(ctx, s.broker.options)
		for topic, messages := range lag {
			send(gauge, "consumer_lag_messages", "Messages in Kafka that no consumer has stored.", float64(messages), labels{"topic": topic})
		}
		return err
	})
	s.watch("the proof's lag", func(ctx context.Context, send sender) error {
		watermarksUS, err := s.keeper.Streams.Awaited(ctx)
		nowUS := time.Now().UnixMicro()
		send(gauge, "open_streams", "Gateways' streams that have neither ended nor been waived.", float64(len(watermarksUS)), nil)
		send(gauge, "proof_lag_seconds", "How far the least verified of them is behind.", float64(nowUS-slices.Min(append(watermarksUS, nowUS)))/1e6, nil)
		return err
	})
	s.watch("the dead letters", func(ctx context.Context, send sender) error {
		undecodable, quarantined, err := s.warehouse.DeadLetters.Count(ctx, books.AllTime())
		for cause, count := range map[string]uint64{"undecodable": undecodable, "quarantined": quarantined} {
			send(gauge, "dead_letters", "Messages that could not be counted.", float64(count), labels{"cause": cause})
		}
		return err
	})
	s.watch("the hot tenants", func(ctx context.Context, send sender) error {
		hot, err := backend.HotTenants(ctx)
		// /metrics needs no token, so it names no tenant. At most 33 can have over 3%.
		for i, t := range hot {
			send(gauge, "hot_tenant_share", "A tenant's share of the last minute's requests, if over 3%. The busiest has rank 1.", t.Share, labels{"rank": strconv.Itoa(i + 1)})
		}
		return err
	})
	s.watch("the nodes", s.surveyNodes)
	s.watchCloses(backend)
	if !s.opts.Temporary {
		s.watchLosses()
	}
}

func (s *Server) watchLosses() {
	auditor := proof.NewAuditor(s.keeper.Prover)
	s.onceMigrated(auditor.Run, auditor.Task)
	s.metrics.MustRegister(readings(func(send sender) {
		if days, known := auditor.DaysWithLosses(); known {
			send(gauge, "dates_with_lost_records", "UTC days in which the warehouse has lost or altered records that were verified.", float64(days), nil)
		}
	}))
}

func (s *Server) surveyNodes(ctx context.Context, send sender) error {
	snapshot, fleet, err := s.plane.Nodes.List(ctx, time.Now())
	states := map[nodes.State]int{nodes.Live: 0, nodes.Behind: 0, nodes.Gone: 0, nodes.Stopped: 0}
	var fullest float64
	for _, n := range fleet {
		if states[n.State]++; n.State == nodes.Live || n.State == nodes.Behind {
			fullest = max(fullest, float64(n.SpoolUsedBytes)/float64(max(n.SpoolMaxBytes, 1)))
		}
	}
	for state, count := range states {
		send(gauge, "nodes", "Nodes that have reported in the last 24 hours.", float64(count), labels{"state": string(state)})
	}
	// A Go service that imports a node has no /metrics of ours.
	send(gauge, "fullest_spool_ratio", "The most that a running node has used of its spool's size.", fullest, nil)
	send(gauge, "latest_snapshot", "The number of the latest snapshot.", float64(snapshot), nil)
	return err
}

func (s *Server) watchCloses(backend *api.Backend) {
	closes := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "tollbook_closes_total", Help: "Closes that this process ran."}, []string{"result"})
	done, incomplete, failed := closes.WithLabelValues("done"), closes.WithLabelValues("incomplete"), closes.WithLabelValues("failed")
	s.metrics.MustRegister(closes)
	backend.Closed = func(result billing.Result, err error) {
		switch {
		case err != nil:
			failed.Inc()
		case slices.ContainsFunc(result.Tenants, func(o billing.Outcome) bool { return o.Status == billing.StatusIncomplete }):
			incomplete.Inc()
		default:
			done.Inc()
		}
	}
	s.watch("the last close", func(ctx context.Context, send sender) error {
		entries, _, err := audit.List(ctx, s.control, audit.Query{Kind: "period", Action: "close", Limit: 1})
		for _, last := range entries {
			send(gauge, "last_close_timestamp_seconds", "When a period was last closed for any tenant.", float64(last.Time.Unix()), nil)
		}
		return err
	})
}

func shardMetrics(owner *leaseserver.Server) readings {
	return func(send sender) {
		for _, s := range owner.Stats() {
			shard := labels{"region": s.Region, "shard": strconv.Itoa(int(s.Shard))}
			send(gauge, "shard_keys", "Keys that the shard keeps.", float64(s.Keys), shard)
			send(gauge, "shard_asks_per_second", "Asks that the shard answers.", float64(s.AsksPerSecond), shard)
			send(gauge, "shard_top_asks_per_second", "Those of its busiest principal.", float64(s.TopAsksPerSecond), shard)
		}
	}
}
