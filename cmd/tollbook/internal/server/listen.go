package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/internal/connections"
)

// listeners opens and serves every port of the process, so that none is left without TLS or outside the budget of connections.
type listeners struct {
	*process
	certificate atomic.Pointer[tls.Certificate] // nil without TLS
	budget      *connections.Budget
}

func newListeners(p *process) (*listeners, error) {
	// Go has already raised the soft limit to the hard one.
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return nil, fmt.Errorf("reading the limit on open files: %w", err)
	}
	l := &listeners{process: p, budget: connections.NewBudget(files.Cur)}
	p.metrics.add(func(send sender) {
		counts := l.budget.Counts()
		send(gauge, "connections_limit", "The connections that the limit on open files leaves room for.", float64(counts.Limit), nil)
		for side, open := range map[string]int{"client": counts.Accepted, "upstream": counts.Dialed} {
			send(gauge, "connections", "Open connections, idle ones too.", float64(open), labels{"side": side})
		}
		send(counter, "connections_evicted_total", "Idle connections that were closed to make room.", float64(counts.Evicted), nil)
		send(counter, "connections_refused_total", "New connections for which there was no room.", float64(counts.Refused), nil)
	})
	return l, l.loadCertificate()
}

// port is a listener with the process's TLS, if it has any.
type port struct {
	net.Listener
	plain *connections.Listener
}

// listen opens the port that a flag names, and sets url to where it can be reached from this machine.
func (l *listeners) listen(flag, address string, kind connections.Kind, url *string) (*port, error) {
	listener, err := l.budget.Listen(address, kind)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with %s", err, flag)
	}
	l.onClose(listener.Close)
	at := *listener.Addr().(*net.TCPAddr)
	if at.IP.IsUnspecified() {
		at.IP = net.IPv4(127, 0, 0, 1)
	}
	if *url = l.opts.scheme() + at.String(); l.opts.TLSCert == "" {
		return &port{listener, listener}, nil
	}
	return &port{tls.NewListener(listener, &tls.Config{
		NextProtos:     []string{"h2", "http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return l.certificate.Load(), nil },
	}), listener}, nil
}

func (l *listeners) serve(server *http.Server, at *port) {
	server.ErrorLog = log.New(&httpLog{logger: l.opts.Logger, handshakes: rate.Sometimes{Interval: time.Minute}}, "", 0)
	at.plain.Watch(server)
	l.background(func(context.Context) error {
		if err := server.Serve(at); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
			return err
		}
		return nil
	})
}

// serveAPI serves the admin or the portal listener. A stop cancels their requests: all are safe to repeat, and an import resumes.
func (l *listeners) serveAPI(listener *port, routes http.Handler) {
	requests, cancel := context.WithCancel(context.Background())
	server := &http.Server{
		Handler: withBodyDeadline(routes), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		BaseContext: func(net.Listener) context.Context { return requests },
	}
	l.serve(server, listener)
	l.onShutdown(func(ctx context.Context) error {
		cancel()
		if server.Shutdown(ctx) != nil {
			return server.Close()
		}
		return nil
	})
}

// withBodyDeadline gives a request's body 10 s, unless its route sets another deadline. Even to
// refuse a request, net/http waits for its body, so anyone could hold a connection for ever.
func withBodyDeadline(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(10 * time.Second)) // it fails only where there is no connection
		}
		next.ServeHTTP(w, req)
	}
}

// httpLog logs net/http's errors. It limits failed handshakes, which anyone can cause, and a TCP probe does.
type httpLog struct {
	logger     *slog.Logger
	handshakes rate.Sometimes
}

func (h *httpLog) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if cause, failed := strings.CutPrefix(text, "http: TLS handshake error "); failed {
		h.handshakes.Do(func() { h.logger.Warn("a TLS handshake failed; this is logged at most once a minute", "cause", cause) })
	} else {
		h.logger.Warn(text)
	}
	return len(line), nil
}

const renewEvery = 2 * time.Second

func (l *listeners) loadCertificate() error {
	if l.opts.TLSCert == "" {
		return nil
	}
	pair, err := tls.LoadX509KeyPair(l.opts.TLSCert, l.opts.TLSKey)
	if err != nil {
		return fmt.Errorf("%w: --tls-cert and --tls-key: %w", ErrOptions, err)
	}
	l.certificate.Store(&pair)
	return nil
}

// followCertificate takes up a renewed certificate. While its two files do not
// match, as in the middle of a renewal, the last good one stays in use.
func (l *listeners) followCertificate(announce func() error) {
	if l.opts.TLSCert == "" {
		return
	}
	announced := l.certificate.Load()
	l.repeat("renewing the certificate", renewEvery, func(context.Context) error {
		pair, err := tls.LoadX509KeyPair(l.opts.TLSCert, l.opts.TLSKey)
		if err != nil || slices.EqualFunc(pair.Certificate, announced.Certificate, slices.Equal) {
			return err
		}
		l.certificate.Store(&pair)
		if err := announce(); err != nil {
			return err
		}
		announced = &pair
		l.opts.Logger.Info("a new certificate is in use", "expires", pair.Leaf.NotAfter)
		return nil
	})
}
