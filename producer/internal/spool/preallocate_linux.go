package spool

import (
	"errors"
	"os"
	"syscall"
)

// preallocate reserves disk space, so that a full disk shows when a segment is
// created and not in the middle of a request.
func preallocate(f *os.File, size int64) error {
	for {
		err := syscall.Fallocate(int(f.Fd()), 0, 0, size)
		switch {
		case errors.Is(err, syscall.EINTR):
		case errors.Is(err, errors.ErrUnsupported):
			return writeZeros(f, size)
		default:
			return os.NewSyscallError("fallocate", err)
		}
	}
}
