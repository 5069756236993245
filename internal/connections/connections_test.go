//go:build linux

// These tests need Linux, where all of 127.0.0.0/8 is loopback.
package connections_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/connections"
)

const (
	patience = 30 * time.Second
	files    = 128 // which leaves 96 for connections
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// site answers at once, but at /hold keeps the body open until the client leaves.
type site struct {
	*testing.T
	listener *connections.Listener
	server   *http.Server
}

func newSite(t *testing.T, budget *connections.Budget, kind connections.Kind) *site {
	s := &site{T: t, listener: must(budget.Listen("127.0.0.1:0", kind))}
	s.server = &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/hold" {
			w.(http.Flusher).Flush()
			<-req.Context().Done()
		}
	})}
	s.server.Protocols.SetHTTP1(true)
	s.server.Protocols.SetUnencryptedHTTP2(true)
	s.listener.Watch(s.server)
	t.Cleanup(func() { _ = s.server.Close() })
	return s
}

func (s *site) start() *site {
	go func() { _ = s.server.Serve(s.listener) }()
	return s
}

func (s *site) dial(from string) net.Conn {
	conn := must((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", s.listener.Addr().String()))
	s.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

// ask returns nil if the request got no answer.
func ask(conn net.Conn, path string) *http.Response {
	_, _ = io.WriteString(conn, "GET "+path+" HTTP/1.1\r\nHost: a.test\r\n\r\n")
	res, _ := http.ReadResponse(bufio.NewReader(conn), nil) //nolint:bodyclose // it goes with the connection
	return res
}

func answers(conn net.Conn, path string) bool { return ask(conn, path) != nil } //nolint:bodyclose // as above

func TestIdleConnectionsGiveWayAndRequestsDoNot(t *testing.T) {
	for name, idle := range map[string]func(net.Conn){
		"silent":           func(net.Conn) {},
		"half of a header": func(c net.Conn) { _, _ = io.WriteString(c, "GET / HTTP/1.1\r\n") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			budget := connections.NewBudget(files)
			s := newSite(t, budget, connections.Public).start()
			stream, neighbour := s.dial("127.0.0.2"), s.dial("127.0.0.3")
			answers(stream, "/hold")
			for range 2 * files {
				idle(s.dial("127.0.0.2"))
			}
			eventually(t, "the same address is served", func() bool { return answers(s.dial("127.0.0.2"), "/") })
			if !answers(neighbour, "/") {
				t.Error("another address lost its connection")
			}
			if counts := budget.Counts(); counts.Accepted > counts.Limit || counts.Evicted == 0 || connections.HasUnread(stream) {
				t.Errorf("the counts are %+v, and the stream has ended: %v", counts, connections.HasUnread(stream))
			}
		})
	}
}

func TestOneAddressLeavesRoomForOthersUnlessItIsAProxy(t *testing.T) {
	budget := connections.NewBudget(files)
	budget.SetGateway(connections.Gateway{Trusts: func(a netip.Addr) bool { return a.String() == "127.0.0.9" }, CloseIdleUpstreams: func() {}})
	s, admin := newSite(t, budget, connections.Public).start(), newSite(t, budget, connections.Admin).start()
	held := 0
	for held < files && answers(s.dial("127.0.0.2"), "/hold") {
		held++
	}
	if limit := budget.Counts().Limit; held < limit/2 || held > limit*3/4 {
		t.Fatalf("one address holds %d connections of %d", held, limit)
	}
	if !answers(s.dial("127.0.0.3"), "/hold") {
		t.Error("another address was refused")
	}
	for i := range 17 { // which is all that is left for clients
		if !answers(s.dial("127.0.0.9"), "/hold") {
			t.Fatalf("the proxy's connection %d was refused", i+1)
		}
	}
	if !answers(admin.dial("127.0.0.2"), "/") {
		t.Error("a health check was refused")
	}
}

func TestUpstreamConnectionsCountAndIdleOnesGiveWay(t *testing.T) {
	budget := connections.NewBudget(files)
	s := newSite(t, budget, connections.Public).start()
	upstream := newSite(t, connections.NewBudget(1024), connections.Public).start()
	var dialed []net.Conn
	for {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		conn, err := budget.Dial(ctx, func() (net.Conn, error) { return upstream.dial("127.0.0.1"), nil })
		if cancel(); errors.Is(err, connections.ErrNoRoom) {
			break
		}
		if dialed = append(dialed, conn); len(dialed) > files {
			t.Fatal("there is no bound")
		}
	}
	budget.SetGateway(connections.Gateway{Trusts: func(netip.Addr) bool { return false }, CloseIdleUpstreams: func() {
		for _, conn := range dialed {
			_ = conn.Close()
		}
	}})
	eventually(t, "clients have taken their place", func() bool {
		return answers(s.dial("127.0.0.2"), "/") && budget.Counts().Dialed == 0
	})
}

func TestAnIPv6NetworkIsOneClient(t *testing.T) {
	for address, want := range map[string]string{"2001:db8:0:1ff::7%eth0": "2001:db8:0:100::/56", "::ffff:192.0.2.1": "192.0.2.1/32"} {
		if got := connections.Client(netip.MustParseAddr(address)); got.String() != want {
			t.Errorf("%s is the client %s, want %s", address, got, want)
		}
	}
}

func TestADrainServesTheConnectionsInTheKernelsQueue(t *testing.T) {
	s := newSite(t, connections.NewBudget(files), connections.Public)
	queued := []net.Conn{s.dial("127.0.0.1"), s.dial("127.0.0.1")}
	var draining conc.WaitGroup
	defer draining.Wait()
	draining.Go(func() { s.listener.Drain(t.Context()) })
	s.start()
	for _, conn := range queued {
		eventually(t, "the client is told to close", func() bool {
			res := ask(conn, "/") //nolint:bodyclose // it goes with the connection
			if res == nil {
				t.Fatal("a request got no answer")
			}
			return res.Close
		})
	}
}

func TestADrainUnderLoadLosesNoRequest(t *testing.T) {
	t.Parallel()
	var http2 http.Protocols
	http2.SetUnencryptedHTTP2(true)
	s := newSite(t, connections.NewBudget(4096), connections.Public).start()
	var clients conc.WaitGroup
	for _, transport := range []*http.Transport{{}, {DisableKeepAlives: true}, {Protocols: &http2}} {
		var served atomic.Int64
		for range 4 {
			clients.Go(func() {
				for deadline := time.Now().Add(patience); time.Now().Before(deadline); served.Add(1) {
					res, err := (&http.Client{Transport: transport}).Post("http://"+s.listener.Addr().String(), "", nil) // which is never sent twice
					if err != nil {
						if !errors.Is(err, syscall.ECONNREFUSED) {
							t.Error(err)
						}
						return
					}
					_ = res.Body.Close()
					time.Sleep(time.Millisecond)
				}
			})
		}
		eventually(t, "the load has begun", func() bool { return served.Load() > 20 })
	}
	s.listener.Drain(t.Context())
	clients.Wait()
}
