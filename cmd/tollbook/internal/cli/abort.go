package cli

import (
	"os"
	"runtime/debug"
	"syscall"
)

// abortOnCrash makes a panic or a fatal error end the process with SIGABRT. Go
// would exit with 2, which is [exitUsage], and systemd does not restart after that.
func abortOnCrash() {
	debug.SetTraceback("crash")
	if os.Getenv("GOTRACEBACK") == "crash" { // the operator has asked for a core dump
		return
	}
	// A core dump would hold keys and tokens, and delay the restart. Linux ignores
	// a limit of 0 when it pipes dumps to a program, but honours a limit of 1.
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_CORE, &limit) == nil {
		limit.Cur = min(1, limit.Max)
		_ = syscall.Setrlimit(syscall.RLIMIT_CORE, &limit) // a limit within the maximum is never refused
	}
}
