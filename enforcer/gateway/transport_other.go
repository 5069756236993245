//go:build !linux

package gateway

import "syscall"

// bytesAcknowledged needs Linux's TCP_INFO. Elsewhere all that was written counts as sent.
func bytesAcknowledged(syscall.Conn) *int64 { return nil }
