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
	"strings"
	"time"

	"golang.org/x/time/rate"
)

// listen opens every port of the process, so that none is left without TLS.
func (s *Server) listen(flag, address string, url *string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with %s", err, flag)
	}
	s.onClose(func() error {
		_ = listener.Close() // its server has usually closed it by now
		return nil
	})
	at := *listener.Addr().(*net.TCPAddr)
	if at.IP.IsUnspecified() {
		at.IP = net.IPv4(127, 0, 0, 1)
	}
	if *url = s.scheme() + at.String(); s.opts.TLSCert == "" {
		return listener, nil
	}
	return tls.NewListener(listener, &tls.Config{
		NextProtos:     []string{"h2", "http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.certificate.Load(), nil },
	}), nil
}

func (s *Server) scheme() string {
	if s.opts.TLSCert != "" {
		return "https://"
	}
	return "http://"
}

func (s *Server) serve(server *http.Server, listener net.Listener) {
	server.ErrorLog = log.New(&httpLog{logger: s.opts.Logger, handshakes: rate.Sometimes{Interval: time.Minute}}, "", 0)
	s.background(func(context.Context) error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
}

// serveAdmin cancels the API's requests at a stop: all are safe to repeat, and an import resumes.
func (s *Server) serveAdmin(listener net.Listener, routes http.Handler) {
	requests, cancel := context.WithCancel(context.Background())
	server := &http.Server{
		Handler: hurryBodies(routes), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		BaseContext: func(net.Listener) context.Context { return requests },
	}
	s.serve(server, listener)
	s.onShutdown(func(ctx context.Context) error {
		cancel()
		if server.Shutdown(ctx) != nil {
			return server.Close()
		}
		return nil
	})
}

// hurryBodies gives a request's body 10 s, unless its route sets another deadline. Even to
// refuse a request, net/http waits for its body, so anyone could hold a connection for ever.
func hurryBodies(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(10 * time.Second)) // it fails only where there is no connection
		}
		next.ServeHTTP(w, req)
	}
}

// httpLog takes net/http's complaints. Anyone can cause one by failing a handshake, as a TCP probe does.
type httpLog struct {
	logger     *slog.Logger
	handshakes rate.Sometimes
}

func (l *httpLog) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if cause, failed := strings.CutPrefix(text, "http: TLS handshake error "); failed {
		l.handshakes.Do(func() { l.logger.Warn("a TLS handshake failed; this is logged at most once a minute", "cause", cause) })
	} else {
		l.logger.Warn(text)
	}
	return len(line), nil
}
