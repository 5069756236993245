package gateway

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// bytesAcknowledged returns how many bytes the other end of a dialed connection has received, or nil if the kernel does not say.
func bytesAcknowledged(conn syscall.Conn) (n *int64) {
	withDescriptor(conn, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.Bytes_acked > 0 {
			n = new(int64(info.Bytes_acked) - 1) // the SYN counts as one
		}
	})
	return n
}

func limitUnacknowledged(conn syscall.Conn, limit time.Duration) {
	withDescriptor(conn, func(fd int) {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds())) // the connection works without it
	})
}

// withDescriptor does nothing on a closed connection.
func withDescriptor(conn syscall.Conn, use func(fd int)) {
	if socket, err := conn.SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { use(int(fd)) })
	}
}
