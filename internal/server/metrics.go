package server

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/server"
	"github.com/tollbook/tollbook/internal/api"
)

// hotFor is how long the hot tenants are kept, since /metrics needs no token and they cost a query.
const hotFor = 10 * time.Second

// readings is a collector whose series are found at each scrape.
type readings func(send sender)

type sender func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels)

func (readings) Describe(chan<- *prometheus.Desc) {}

func (r readings) Collect(out chan<- prometheus.Metric) {
	r(func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		// It fails only for a label that is not UTF-8, which is then left out.
		if m, err := prometheus.NewConstMetric(prometheus.NewDesc("tollbook_"+name, help, nil, labels), kind, value); err == nil {
			out <- m
		}
	})
}

const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue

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

func shardMetrics(owner *server.Server) readings {
	return func(send sender) {
		for _, s := range owner.Stats() {
			labels := prometheus.Labels{"region": s.Region, "shard": strconv.Itoa(int(s.Shard))}
			send(gauge, "shard_keys", "Keys that the shard keeps.", float64(s.Keys), labels)
			send(gauge, "shard_asks_per_second", "Asks that the shard answers.", float64(s.AsksPerSecond), labels)
			send(gauge, "shard_top_asks_per_second", "Those of its busiest principal.", float64(s.TopAsksPerSecond), labels)
		}
	}
}

func hotMetrics(backend *api.Backend) readings {
	var mu sync.Mutex
	var hot []consumers.TenantShare
	var askedAt time.Time
	return func(send sender) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(askedAt) >= hotFor {
			hot, _ = backend.HotTenants(context.Background()) // with the warehouse down there is no series
			askedAt = time.Now()
		}
		for _, t := range hot {
			send(gauge, "hot_tenant_share", "A tenant's share of the last minute's requests, if over 3%.", t.Share, prometheus.Labels{"tenant": t.Tenant})
		}
	}
}
