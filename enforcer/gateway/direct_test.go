package gateway_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// scripted is an upstream that answers /next with "next", and any other path with the bytes in first.
// It also writes whatever is sent to later, on its first connection.
func scripted(t *testing.T, first string, later <-chan string) (url string, connections *atomic.Int64) {
	listener, connections := must(net.Listen("tcp", "127.0.0.1:0")), new(atomic.Int64)
	t.Cleanup(func() { _ = listener.Close() })
	serve := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		for reader := bufio.NewReader(conn); ; {
			req, err := http.ReadRequest(reader)
			if err != nil {
				return
			}
			if req.URL.Path == "/next" {
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nnext")
				continue
			}
			_, _ = io.WriteString(conn, first)
			for text := range later {
				_, _ = io.WriteString(conn, text)
			}
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			connections.Add(1)
			go serve(conn)
		}
	}()
	return "http://" + listener.Addr().String(), connections
}

func TestAStoppingServerAsksToCloseEvenAfterEarlyHints(t *testing.T) {
	r := newRig(t, unlimited("upstream: %s", upstream(t, func(w http.ResponseWriter, req *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		hello(w, req)
	})))
	proxy := must(r.gateway.Proxy(gateway.ProxyOptions{}))
	defer r.gateway.CloseIdleUpstreams()
	r.unstarted(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Connection", "close")
		proxy.ServeHTTP(w, req)
	})).Start()
	for _, method := range []string{"GET", "POST"} {
		if a := must(r.try(r.request(method, "/", nil))); a.body != "hello" || !a.Close {
			t.Errorf("%s: got %q, and close is %v", method, a.body, a.Close)
		}
	}
}

func TestNoCallerGetsWhatAnUpstreamSentForAnother(t *testing.T) {
	const (
		hello  = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
		stolen = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nstolen"
	)
	for name, c := range map[string]struct {
		method, first, later string
		status               int
		connections          int64
	}{
		"one answer":                {"GET", hello, "", 200, 1},
		"chunks and a trailer":      {"GET", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nA: b\r\n\r\n", "", 200, 1},
		"hints first":               {"GET", "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + hello, "", 200, 1},
		"two answers at once":       {"GET", hello + stolen, "", 200, 2},
		"a second answer later":     {"GET", hello, stolen, 200, 2},
		"a body for HEAD":           {"HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 44\r\n\r\n" + stolen, "", 200, 2},
		"an answer that says close": {"GET", "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n", "", 204, 2},
		"a switch of protocols":     {"GET", "HTTP/1.1 101 Switching Protocols\r\n\r\n", "", 502, 2},
		"a header past the limit":   {"GET", "HTTP/1.1 200 OK\r\nA: " + strings.Repeat("a", 1<<20) + "\r\n\r\n", "", 502, 2},
	} {
		t.Run(name, func(t *testing.T) {
			later := make(chan string)
			url, connections := scripted(t, c.first, later)
			r := balancing(t, url)
			defer r.gateway.CloseIdleUpstreams()
			if a := must(r.try(r.request(c.method, "/first", nil))); a.StatusCode != c.status {
				t.Errorf("the first answer is %d, want %d", a.StatusCode, c.status)
			}
			if c.later != "" {
				later <- c.later
				later <- "" // which is taken once the text before it has been written
			}
			close(later)
			if a := must(r.try(r.request("GET", "/next", nil))); a.body != "next" || connections.Load() != c.connections {
				t.Errorf("the next caller got %d %q, after %d connections", a.StatusCode, a.body, connections.Load())
			}
		})
	}
}
