package overview

import (
	"context"
	"sync"
	"time"

	"github.com/sourcegraph/conc/panics"

	"github.com/tollbook/tollbook/billing"
)

// workers runs work that outlives the request that asked for it.
type workers struct {
	ctx     context.Context
	stop    context.CancelFunc
	mu      sync.Mutex // keeps start apart from close
	running sync.WaitGroup
}

// start calls work even after close, with a context that has ended, so that those who wait for it are told.
func (w *workers) start(work func(context.Context)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() != nil {
		go work(w.ctx)
		return
	}
	w.running.Go(func() { work(w.ctx) })
}

func (w *workers) close() {
	w.mu.Lock()
	w.stop()
	w.mu.Unlock()
	w.running.Wait()
}

// memo keeps the last result of slow work for each of some periods. However many ask, a period's work runs once at a time.
type memo[T any] struct {
	workers *workers
	keep    int
	turn    chan struct{} // one period is worked on at a time, which bounds the memory and the load on the stores

	mu      sync.Mutex
	entries map[billing.Period]*entry[T]
}

type entry[T any] struct {
	last, running *run[T]
	used          time.Time
}

// source is what a result was worked out from.
type source struct {
	// version must be the same for a result to be shown at all.
	version billing.PeriodVersion
	// inputs stands for all else that it depends on. While that is the same too, the result is current. If it is empty, no result stays current.
	inputs string
}

// run is one turn of the work. Its last four fields are set when done is closed.
type run[T any] struct {
	source
	began time.Time
	done  chan struct{}
	ended time.Time
	took  time.Duration // without the wait for its turn, or many quick periods would all pass for slow
	value T
	err   error
}

// restFactor bounds the share of the time that slow work takes, however often a page is loaded.
const restFactor = 10

func newMemo[T any](w *workers, keep int) *memo[T] {
	return &memo[T]{workers: w, keep: keep, turn: make(chan struct{}, 1), entries: map[billing.Period]*entry[T]{}}
}

// reading is a memo's answer. Its value is the zero T unless it is found.
type reading[T any] struct {
	value T
	found bool
	err   error
	// asOf is set if the value may be out of date.
	asOf time.Time
}

func (r reading[T]) freshness(part Part) Freshness {
	switch {
	case r.err != nil:
		return Freshness{Missing: []Missing{{part, r.err.Error()}}}
	case !r.found:
		return Freshness{Missing: []Missing{{Part: part}}}
	}
	return Freshness{AsOf: r.asOf}
}

// get returns a current result or, once the question's patience has run out, the last one. The work then goes on, for the next question.
func (m *memo[T]) get(ctx context.Context, q question, p billing.Period, from source, work func(context.Context) (T, error)) reading[T] {
	for {
		last, running, wait := m.look(q, p, from, work)
		if running == nil {
			return last
		}
		var impatient <-chan time.Time
		if q.patience > 0 {
			impatient = time.After(wait)
		}
		select {
		case <-running.done:
			if running.answers(q, from) {
				return running.reading(q, from)
			}
		case <-impatient:
			return last
		case <-ctx.Done():
			return reading[T]{err: ctx.Err()}
		}
	}
}

// look returns the last result. If a newer one is needed, it also returns the run to wait for, and how long a caller in a hurry should.
func (m *memo[T]) look(q question, p billing.Period, from source, work func(context.Context) (T, error)) (last reading[T], running *run[T], wait time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, slow := m.entry(p), false
	if r := e.last; r != nil && r.version == from.version {
		last, slow = r.reading(q, from), q.patience > 0 && r.took > q.patience
		if r.answers(q, from) || slow && r.err == nil && time.Since(r.ended) < restFactor*r.took {
			return last, nil, 0
		}
	}
	if e.running == nil {
		e.running = m.start(e, from, work)
	}
	if !slow {
		wait = q.patience - max(time.Since(q.asked), time.Since(e.running.began))
	}
	return last, e.running, wait
}

// entry makes room by dropping the one that was used longest ago.
func (m *memo[T]) entry(p billing.Period) *entry[T] {
	if m.entries[p] == nil {
		if len(m.entries) >= m.keep {
			var oldest billing.Period
			for name, e := range m.entries {
				if m.entries[oldest] == nil || e.used.Before(m.entries[oldest].used) {
					oldest = name
				}
			}
			delete(m.entries, oldest)
		}
		m.entries[p] = &entry[T]{}
	}
	m.entries[p].used = time.Now()
	return m.entries[p]
}

func (m *memo[T]) start(e *entry[T], from source, work func(context.Context) (T, error)) *run[T] {
	r := &run[T]{source: from, began: time.Now(), done: make(chan struct{})}
	m.workers.start(func(ctx context.Context) {
		m.turn <- struct{}{}
		started := time.Now()
		ctx, cancel := context.WithTimeout(ctx, partsTimeout)
		// A panic fails the request, as it would in the request's own goroutine, and not the process.
		if panicked := panics.Try(func() { r.value, r.err = work(ctx) }); panicked != nil {
			r.err = panicked.AsError()
		}
		cancel()
		<-m.turn
		m.mu.Lock()
		defer m.mu.Unlock()
		r.ended, r.took, e.last, e.running = time.Now(), time.Since(started), r, nil
		close(r.done)
	})
	return r
}

// forget keeps a period's last result from being shown again.
func (m *memo[T]) forget(p billing.Period) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.entries, p)
}

// answers reports whether a finished run is as good as one begun now.
func (r *run[T]) answers(q question, from source) bool {
	return r.source == from && (r.began.After(q.asked) || r.err == nil && r.inputs != "")
}

func (r *run[T]) reading(q question, from source) reading[T] {
	if r.err != nil {
		return reading[T]{err: r.err}
	}
	found := reading[T]{value: r.value, found: true}
	if !r.answers(q, from) {
		found.asOf = r.began.UTC().Truncate(time.Second)
	}
	return found
}
