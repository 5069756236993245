package server

import (
	"context"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/tollbook/tollbook/internal/loop"
)

// Every series is read at a scrape from what the roles keep anyway. A label takes
// only a fixed list of values or the configuration's services, or is bounded where it is made.

const (
	// queryCacheFor is how long an answer from an engine is reused. /metrics needs no token, so scrapes must not load the engines.
	queryCacheFor = 10 * time.Second
	// queryTimeout is short, so that a scrape still gets the other series while an engine is down.
	queryTimeout = 3 * time.Second
)

// metrics is what /metrics shows.
type metrics struct {
	registry *prometheus.Registry
	logger   *slog.Logger
}

func (m metrics) add(r readings) { m.registry.MustRegister(r) }

// addQuery adds series for which an engine must be asked. Each query is a collector of its own, so a scrape runs them concurrently.
func (m metrics) addQuery(what string, ask func(context.Context, sender) error) {
	m.add((&cachedQuery{task: loop.NewTask(m.logger, "reading "+what), ask: ask}).read)
}

// addPing reports whether an engine answers.
func (m metrics) addPing(what string, ping func(context.Context) error) {
	m.addQuery(what, func(ctx context.Context, _ sender) error { return ping(ctx) })
}

// addTasks reports whether each task's last attempt failed.
func (m metrics) addTasks(tasks ...*loop.Task) {
	for _, task := range tasks {
		m.add(func(send sender) { send.task(task.Name, task.Failing()) })
	}
}

// readings is a collector whose series are found at each scrape.
type readings func(send sender)

type sender func(kind prometheus.ValueType, name, help string, value float64, labels labels)

type labels = prometheus.Labels

const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue

func (readings) Describe(chan<- *prometheus.Desc) {}

func (r readings) Collect(out chan<- prometheus.Metric) {
	r(func(kind prometheus.ValueType, name, help string, value float64, labels labels) {
		// It fails only for a label that is not UTF-8, which is then left out.
		if m, err := prometheus.NewConstMetric(prometheus.NewDesc("tollbook_"+name, help, nil, labels), kind, value); err == nil {
			out <- m
		}
	})
}

// cachedQuery is a collector that has to ask an engine. After a failure it reports only that its task is failing.
type cachedQuery struct {
	task *loop.Task
	ask  func(context.Context, sender) error

	mu      sync.Mutex
	askedAt time.Time
	pending chan answer // nil unless a query is running
	last    answer
}

type answer struct {
	series []func(sender)
	err    error
}

func (q *cachedQuery) read(send sender) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.askedAt) >= queryCacheFor {
		next := q.await()
		q.task.Report(next.err)
		q.last, q.askedAt = next, time.Now()
	}
	if send.task(q.task.Name, q.last.err != nil); q.last.err == nil {
		for _, series := range q.last.series {
			series(send)
		}
	}
}

// await runs the query, and gives up at queryTimeout even if the driver ignores its
// context. It starts no other query until that one has returned.
func (q *cachedQuery) await() answer {
	ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
	defer cancel()
	if q.pending == nil || len(q.pending) > 0 {
		q.pending = make(chan answer, 1)
		go func(out chan<- answer) {
			var a answer
			a.err = q.ask(ctx, func(kind prometheus.ValueType, name, help string, value float64, labels labels) {
				a.series = append(a.series, func(send sender) { send(kind, name, help, value, labels) })
			})
			out <- a
		}(q.pending)
	}
	select {
	case a := <-q.pending:
		q.pending = nil
		return a
	case <-ctx.Done():
		return answer{err: ctx.Err()}
	}
}

func (send sender) task(name string, failing bool) {
	send(gauge, "task_failing", "1 if the last attempt at a repeated task failed. The log says why.", bit(failing), labels{"task": name})
}

func bit(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

// addProcessMetrics adds the series that every role has.
func addProcessMetrics(p *process, h *health, ports *listeners) {
	version := "unknown"
	if build, ok := debug.ReadBuildInfo(); ok {
		version = build.Main.Version
	}
	p.metrics.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), readings(func(send sender) {
		send(gauge, "build_info", "Always 1.", 1, labels{"version": version})
		for _, role := range allRoles {
			if p.opts.has(role) {
				send(gauge, "role", "1 for each role of the process.", 1, labels{"role": string(role)})
			}
		}
		send(gauge, "ready", "1 while /readyz answers 200.", bit(h.whyUnready() == ""), nil)
		if certificate := ports.certificate.Load(); certificate != nil {
			send(gauge, "certificate_expiry_timestamp_seconds", "When the listeners' certificate expires.", float64(certificate.Leaf.NotAfter.Unix()), nil)
		}
	}))
}
