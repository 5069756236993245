//go:build !linux

package gateway

import (
	"syscall"
	"time"
)

// bytesAcknowledged needs Linux's TCP_INFO. Elsewhere all that was written counts as sent.
func bytesAcknowledged(syscall.Conn) *int64 { return nil }

// limitUnacknowledged needs Linux's TCP_USER_TIMEOUT.
func limitUnacknowledged(syscall.Conn, time.Duration) {}
