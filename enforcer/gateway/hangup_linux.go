package gateway

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// peerHasClosed sees the end of a connection even behind bytes that have not been read yet.
func peerHasClosed(socket syscall.RawConn) (closed bool) {
	err := socket.Control(func(fd uintptr) {
		polled := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
		n, err := unix.Poll(polled[:], 0)
		closed = err == nil && n > 0
	})
	return closed || err != nil
}
