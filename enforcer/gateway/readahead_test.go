package gateway_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// impatientChat streams at least so many bytes and then its usage. It gives up if one write takes longer than timeout.
func impatientChat(size int, timeout time.Duration, ended chan<- error) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		_, err := io.Copy(io.Discard, req.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		chunk := `data: {"model":"m","choices":[{"text":"` + strings.Repeat("x", 8<<10) + `"}]}` + "\n\n"
		for sent := 0; sent < size && err == nil; sent += len(chunk) {
			_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(timeout))
			_, err = io.WriteString(w, chunk)
		}
		_, last := io.WriteString(w, usageChunk+lastEvent)
		ended <- errors.Join(err, last)
	}
}

func (r *rig) startChat() net.Conn {
	return r.dial("POST /v1/chat/completions HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 29\n\n" + streamedChat)
}

func TestASlowClientDoesNotKeepAnUpstreamFromReportingItsUsage(t *testing.T) {
	t.Parallel()
	const size = 15 << 20 // more than the sockets hold
	for _, readsOn := range []bool{true, false} {
		ended := make(chan error, 1)
		r := newRig(t, chatRoute).proxy(impatientChat(size, 10*time.Second, ended))
		conn := r.startChat()
		if err := <-ended; err != nil {
			t.Fatalf("the upstream broke off: %v", err)
		}
		if !readsOn {
			_ = conn.Close()
		} else if body := must(io.ReadAll(bodyFrom(conn))); len(body) < size || !strings.HasSuffix(string(body), `"}]}`+"\n\n"+lastEvent) {
			t.Errorf("the client got %d bytes", len(body))
		}
		r.wantRead(r.onlyRecord(http.StatusOK), chatUsage)
	}
}

func TestAResponseThatBreaksOffBecauseOfItsClientKeepsItsStatus(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{"past what is read ahead": chatRoute, "with no meters": roomy} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ended := make(chan error, 1)
			r := newRig(t, config).proxyTo(gateway.ProxyOptions{StallTimeout: 6 * time.Second, Upstream: upstream(t, impatientChat(256<<20, 2*time.Second, ended))})
			conn := r.startChat()
			if <-ended == nil {
				t.Fatal("the gateway took the whole response")
			}
			if _, err := io.Copy(io.Discard, bodyFrom(conn)); err == nil {
				t.Error("the client took a part for the whole")
			}
			if record := r.onlyRecord(http.StatusOK); !record.Billable() || config == chatRoute && len(record.UnreadMeters) == 0 {
				t.Errorf("the record is %+v", record)
			}
		})
	}
}
