package gateway

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// bytesAcknowledged returns how many bytes the other end of a dialed connection has received, or nil if the kernel does not say.
func bytesAcknowledged(conn syscall.Conn) (n *int64) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return nil
	}
	_ = socket.Control(func(fd uintptr) { // it fails only on a closed connection
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.Bytes_acked > 0 {
			n = new(int64(info.Bytes_acked) - 1) // the SYN counts as one
		}
	})
	return n
}
