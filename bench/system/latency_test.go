package system

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// reportAddedLatency offers a proxy half of its top rate, and then offers the same to an upstream with no proxy.
func reportAddedLatency(b *testing.B, proxy string, topRate float64) {
	through, straight := paced(b, proxy, topRate/2), paced(b, upstream(b), topRate/2)
	for name, percent := range map[string]int{"added-p50-µs": 50, "added-p99-µs": 99} {
		added := through[len(through)*percent/100] - straight[len(straight)*percent/100]
		b.ReportMetric(float64(added.Microseconds()), name)
	}
}

// paced sends evenly spaced requests over 32 connections in turn, and returns how long each took, the quickest first.
// A request that must wait for its connection's last answer is timed from when it was due.
func paced(b *testing.B, address string, perSecond float64) []time.Duration {
	const connections = 32
	keys, took := shuffledKeys(), make([]time.Duration, int(perSecond*loadFor.Seconds()))
	start := time.Now().Add(100 * time.Millisecond)
	var senders errgroup.Group
	for first := range connections {
		conn, err := net.Dial("tcp", address)
		check(b, err)
		senders.Go(func() error {
			defer func() { _ = conn.Close() }()
			reader := bufio.NewReader(conn)
			for i := first; i < len(took); i += connections {
				began := start.Add(time.Duration(float64(i) / perSecond * float64(time.Second)))
				if early := time.Until(began); early > 0 {
					time.Sleep(early)
					began = time.Now() // a sleep can end a millisecond late, which is not the proxy's doing
				}
				if err := ask(conn, reader, keys[i%len(keys)]); err != nil {
					return err
				}
				took[i] = time.Since(began)
			}
			return nil
		})
	}
	check(b, senders.Wait())
	slices.Sort(took)
	return took
}

func ask(conn net.Conn, reader *bufio.Reader, key string) error {
	if _, err := io.WriteString(conn, "GET /v1/users HTTP/1.1\r\nHost: api\r\nX-Api-Key: "+key+"\r\n\r\n"); err != nil {
		return err
	}
	response, err := http.ReadResponse(reader, nil)
	if err != nil {
		return err
	}
	if err := response.Body.Close(); err != nil || response.StatusCode == http.StatusOK { // closing reads the rest
		return err
	}
	return fmt.Errorf("a request got %s", response.Status)
}
