package gateway_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

const (
	stallTimeout = 100 * time.Millisecond
	// halfSent promises ten bytes and sends five.
	halfSent = "POST / HTTP/1.1\nHost: api.test\nContent-Length: 10\nX-Api-Key: "
)

// lastAnswer reads a response, and wants the server to hang up after it.
func (r *rig) lastAnswer(conn net.Conn) answer {
	r.Helper()
	from := bufio.NewReader(conn)
	a := must(readAnswer(http.ReadResponse(from, nil)))
	if _, err := io.Copy(io.Discard, from); err != nil {
		r.Errorf("the connection was not closed: %v", err)
	}
	return a
}

func TestAClientThatStopsSendingIsAnsweredAndDropped(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		key      string
		upstream http.HandlerFunc
		status   int
	}{
		"refused": {"wrong", hello, http.StatusUnauthorized},
		"awaited": {"secret", func(_ http.ResponseWriter, req *http.Request) { _, _ = io.Copy(io.Discard, req.Body) }, http.StatusRequestTimeout},
		"answered early": {"secret", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			w.WriteHeader(http.StatusAccepted)
		}, http.StatusAccepted},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, roomy)
			opts := gateway.ProxyOptions{Upstream: upstream(t, c.upstream)}
			if c.status == http.StatusRequestTimeout {
				opts.StallTimeout = stallTimeout
			}
			r.want(r.lastAnswer(r.proxyTo(opts).dial(halfSent+c.key+"\n\nhello")), c.status)
			r.onlyRecord(uint64(c.status))
		})
	}
	t.Run("forward-auth", func(t *testing.T) {
		t.Parallel()
		r := newRig(t, roomy)
		r.unstarted(r.gateway.ForwardAuth()).Start()
		r.want(r.lastAnswer(r.dial(halfSent+"secret\n\nhello")), http.StatusForbidden)
	})
}

func TestAClientThatStopsReadingIsRecordedAndDropped(t *testing.T) {
	t.Parallel()
	cutOff := make(chan error, 1)
	r := newRig(t, roomy).proxyTo(gateway.ProxyOptions{StallTimeout: stallTimeout, Upstream: upstream(t, func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for chunk, i := make([]byte, 1<<20), 0; err == nil && i < 1024; i++ {
			_, err = w.Write(chunk)
		}
		cutOff <- err
	})})
	r.dial("GET / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\n\n")
	select {
	case err := <-cutOff:
		if err == nil {
			t.Error("the whole gigabyte was taken from the upstream")
		}
	case <-time.After(patience):
		t.Fatal("the upstream is still held")
	}
	r.onlyRecord(http.StatusOK)
}

func TestAnUpstreamsSilenceIsNoStall(t *testing.T) {
	t.Parallel()
	r := newRig(t, roomy)
	server := r.unstarted(must(r.gateway.Proxy(gateway.ProxyOptions{StallTimeout: 5 * stallTimeout, Upstream: upstream(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, 8<<10))
		_ = http.NewResponseController(w).Flush()
		time.Sleep(10 * stallTimeout)
		_, _ = w.Write(make([]byte, 8<<10))
	})})))
	server.EnableHTTP2 = true
	server.StartTLS()
	if a := r.get("/"); a.ProtoMajor != 2 || len(a.body) != 16<<10 {
		t.Errorf("%s gave %d bytes", a.Proto, len(a.body))
	}
}
