package server

import (
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tollbook/tollbook/producer"
)

func (s *Server) healthRoutes() *http.ServeMux {
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(s.metrics, promhttp.HandlerOpts{}))
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if why := s.whyUnready(); why != "" {
			http.Error(w, why, http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ready\n")
	})
	return routes
}

// whyUnready gives only causes that another process would not share. An engine
// that is down, or the spools that then fill, would take the whole fleet out at once.
func (s *Server) whyUnready() string {
	if why := s.unready.Load(); why != nil {
		return *why
	}
	if s.node != nil && s.opts.WhenFull == producer.Refuse && s.node.Status().Spool.DiskFailed {
		return "the spool's disk refuses writes, so requests get 503"
	}
	return ""
}
