package testengines

import (
	"fmt"
	"math/rand/v2"
	"net"
	"testing"
)

// These ports are below the embedded ClickHouse's, and below those that systems
// hand to outgoing connections and to listeners on port 0.
const firstPort, ports = 10000, 5000

// FreeAddr returns a loopback address for a server that must be told its port.
// Until the test ends no other test gets it, in this process or another, so it is
// still free when the server starts or restarts.
func FreeAddr(t testing.TB) string {
	t.Helper()
	addr, err := claimAddr(t.Cleanup)
	must(t, err)
	return addr
}

// sharedAddr is [FreeAddr] for a server that lasts as long as the tests.
func sharedAddr() (string, error) { return claimAddr(atExit) }

// claimAddr marks a port as taken by listening on a second port, at the same place in
// the next range. Every process sees that mark, and a crash cannot leave it behind.
func claimAddr(onEnd func(release func())) (addr string, err error) {
	for range 100 {
		port := firstPort + rand.IntN(ports)
		var claim, probe net.Listener
		if claim, err = listen(port + ports); err != nil {
			continue
		}
		if probe, err = listen(port); err != nil {
			_ = claim.Close()
			continue
		}
		onEnd(func() { _ = claim.Close() })
		return probe.Addr().String(), probe.Close()
	}
	return "", fmt.Errorf("find a free port: %w", err)
}

func listen(port int) (net.Listener, error) {
	return net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port))
}
