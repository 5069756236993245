// Package leaks fails a package's tests if they leave a goroutine running.
package leaks

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// exitTimeout is how long goroutines get to end. goleak itself waits under
// a second, which a loaded machine outlasts.
const exitTimeout = 20 * time.Second

// Main runs the tests with run, looks for goroutines that outlive them, and exits.
func Main(m *testing.M, run func(*testing.M) int) {
	code := run(m)
	// Fuzzing leaves a signal handler behind.
	if code != 0 || flag.Lookup("test.fuzz").Value.String() != "" {
		os.Exit(code)
	}
	for deadline := time.Now().Add(exitTimeout); ; {
		err := goleak.Find()
		if err == nil {
			os.Exit(0)
		}
		if time.Now().After(deadline) {
			fmt.Fprintln(os.Stderr, "FAIL:", err)
			os.Exit(1)
		}
	}
}
