//go:build !linux

package engines

import "syscall"

func setUserTimeout(_, _ string, _ syscall.RawConn) error { return nil }
