package engines

import (
	"syscall"

	"golang.org/x/sys/unix"
)

const userTimeoutMS = 30_000

// setUserTimeout ends a connection whose bytes the other machine does not acknowledge.
// Keep-alives probe only idle ones, so a query sent to a dead primary would wait 15 minutes.
func setUserTimeout(_, _ string, conn syscall.RawConn) error {
	return conn.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, userTimeoutMS) // a Unix socket has no such option
	})
}
