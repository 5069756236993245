package connections

import (
	"net"

	"golang.org/x/sys/unix"
)

// ignoreNewConnections makes the kernel drop the first packet of each new connection, and reports whether it will.
// Its client sends that again, and then finds the port closed or another process at it. Without this, one that
// connected between the last accept and the close would be reset, and could not know that its request went unread.
func ignoreNewConnections(socket *net.TCPListener) (ok bool) {
	const flagsOffset, syn, keepAll = 13, 0x02, 1<<32 - 1 // in a TCP header
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: flagsOffset},
		{Code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, K: syn, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: keepAll},
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed socket takes no connections anyway
			ok = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}) == nil
		})
	}
	return ok
}
