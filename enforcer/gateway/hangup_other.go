//go:build !linux

package gateway

import "syscall"

// peerHasClosed needs Linux's POLLRDHUP. Elsewhere the request's context is the only sign.
func peerHasClosed(syscall.RawConn) bool { return false }
