package server

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/sourcegraph/conc"
	"github.com/sourcegraph/conc/panics"

	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/internal/loop"
)

// process is what the parts of a server share. Each part registers its background
// work and its cleanup here as it starts, and so they stop in reverse order.
type process struct {
	opts    Options
	metrics metrics
	closers []func() error
	failed  chan error
}

func (p *process) close() (err error) {
	for _, closer := range slices.Backward(p.closers) {
		err = errors.Join(err, closer())
	}
	p.closers = nil
	return err
}

// onClose adds a step to close. The steps run in reverse order.
func (p *process) onClose(closer func() error) { p.closers = append(p.closers, closer) }

// background runs work until its turn comes in close. An error or a panic from it fails the process.
func (p *process) background(work func(context.Context) error) {
	ctx, stop := context.WithCancel(context.Background())
	var running conc.WaitGroup
	running.Go(func() {
		var err error
		if panicked := panics.Try(func() { err = work(ctx) }); panicked != nil {
			err = panicked.AsError()
		}
		if err != nil && ctx.Err() == nil {
			select {
			case p.failed <- err:
			default:
			}
		}
	})
	p.onClose(func() error {
		stop()
		running.Wait()
		return nil
	})
}

// onShutdown is onClose for a server's graceful stop. Call it after starting the server in
// the background, so that close stops the server before it waits for it.
func (p *process) onShutdown(shutdown func(context.Context) error) {
	p.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
		defer cancel()
		return shutdown(ctx)
	})
}

// repeat runs work in the background at an interval. A failure is logged and shown in /metrics, and ends nothing.
func (p *process) repeat(name string, every time.Duration, work func(context.Context) error) {
	task := loop.NewTask(p.opts.Logger, name)
	p.metrics.addTasks(task)
	p.background(func(ctx context.Context) error {
		for loop.Pause(ctx, every, nil) {
			if err := work(ctx); ctx.Err() == nil {
				task.Report(err)
			}
		}
		return nil
	})
}

// health is whether the process should be sent requests.
type health struct {
	unready atomic.Pointer[string] // why not, or ""
	// refusing is the gateway's node, if that refuses requests which it cannot record.
	refusing atomic.Pointer[node.Node]
}

func (h *health) setUnready(why string) { h.unready.Store(&why) }

// routes returns a mux with the routes that every role has, and that need no token.
func (h *health) routes(m metrics) *http.ServeMux {
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if why := h.whyUnready(); why != "" {
			http.Error(w, why, http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ready\n")
	})
	return routes
}

// whyUnready returns "" if the process is ready. It gives only causes that another process would not
// share: an engine that is down, or the spools that then fill, would take the whole fleet out at once.
func (h *health) whyUnready() string {
	if why := *h.unready.Load(); why != "" {
		return why
	}
	if n := h.refusing.Load(); n != nil && n.Status().Spool.DiskFailed {
		return "the spool's disk refuses writes, so requests get 503"
	}
	return ""
}
