//go:build !linux

package engines

import "syscall"

func giveUpOnSilence(_, _ string, _ syscall.RawConn) error { return nil }
