package server

import (
	"context"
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
	// surveyFor is how long an answer from an engine is kept, since /metrics needs no token.
	surveyFor = 10 * time.Second
	// surveyTimeout keeps an engine that is down from hiding the other series.
	surveyTimeout = 3 * time.Second
)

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

// survey is a collector that has to ask an engine. After a failure it says only that.
type survey struct {
	task *loop.Task
	ask  func(context.Context, sender) error

	mu      sync.Mutex
	askedAt time.Time
	pending chan answer // nil unless a question is out
	last    answer
}

type answer struct {
	series []func(sender)
	err    error
}

// watch adds a survey. Each has a collector of its own, so that they wait side by side.
func (s *Server) watch(what string, ask func(context.Context, sender) error) {
	s.metrics.MustRegister(readings((&survey{task: loop.NewTask(s.opts.Logger, "reading "+what), ask: ask}).read))
}

func (v *survey) read(send sender) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if time.Since(v.askedAt) >= surveyFor {
		next := v.await()
		v.task.Report(next.err)
		v.last, v.askedAt = next, time.Now()
	}
	if send.task(v.task.Name, v.last.err != nil); v.last.err == nil {
		for _, series := range v.last.series {
			series(send)
		}
	}
}

// await leaves behind a driver that ignores its context, and asks nothing more until that has returned.
func (v *survey) await() answer {
	ctx, cancel := context.WithTimeout(context.Background(), surveyTimeout)
	defer cancel()
	if v.pending == nil || len(v.pending) > 0 {
		v.pending = make(chan answer, 1)
		go func(out chan<- answer) {
			var a answer
			a.err = v.ask(ctx, func(kind prometheus.ValueType, name, help string, value float64, labels labels) {
				a.series = append(a.series, func(send sender) { send(kind, name, help, value, labels) })
			})
			out <- a
		}(v.pending)
	}
	select {
	case a := <-v.pending:
		v.pending = nil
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

// watchProcess adds what every role has.
func (s *Server) watchProcess() {
	version := "unknown"
	if build, ok := debug.ReadBuildInfo(); ok {
		version = build.Main.Version
	}
	s.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), readings(func(send sender) {
		send(gauge, "build_info", "Always 1.", 1, labels{"version": version})
		for _, role := range allRoles {
			if s.opts.has(role) {
				send(gauge, "role", "1 for each role of the process.", 1, labels{"role": string(role)})
			}
		}
		send(gauge, "ready", "1 while /readyz answers 200.", bit(s.whyUnready() == ""), nil)
		if certificate := s.certificate.Load(); certificate != nil {
			send(gauge, "certificate_expiry_timestamp_seconds", "When the listeners' certificate expires.", float64(certificate.Leaf.NotAfter.Unix()), nil)
		}
	}))
}
