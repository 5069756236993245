//go:build !linux

package clock

import "time"

// BootID identifies the machine's present boot. It is empty, because only Linux is asked.
func BootID() string { return "" }

func uptime() time.Duration { return time.Since(started) }
