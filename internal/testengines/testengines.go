// Package testengines gives tests real engines: embedded ones, and Apache Kafka
// and PostgreSQL. Each engine starts at first use, is shared by the tests of one
// binary, and dies with it. Each call returns clean state of its own.
//
// A package that uses it needs
//
//	func TestMain(m *testing.M) { testengines.Main(m) }
package testengines

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/embedded"
)

// Main runs the tests, stops the shared engines and exits.
func Main(m *testing.M) {
	embedded.RunChild()
	os.Exit(Run(m))
}

// Run is [Main] for a TestMain that has more to do. That TestMain must begin
// with [embedded.RunChild].
func Run(m *testing.M) int {
	defer func() {
		shared.Lock()
		defer shared.Unlock()
		for _, stop := range slices.Backward(shared.stops) {
			stop()
		}
	}()
	return m.Run()
}

var shared struct {
	sync.Mutex
	stops []func()
}

// atExit runs stop after the last test, latest first.
func atExit(stop func()) {
	shared.Lock()
	defer shared.Unlock()
	shared.stops = append(shared.stops, stop)
}

// sharedDir returns a new directory that lasts as long as the tests.
func sharedDir(engine string) (string, error) {
	dir, err := os.MkdirTemp("", "tollbook-test-"+engine+"-")
	if err == nil {
		atExit(func() { _ = os.RemoveAll(dir) })
	}
	return dir, err
}

var databases atomic.Int64

func newDatabaseName() string { return fmt.Sprintf("test_%d", databases.Add(1)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Need skips the test by name if a program is missing, and fails it if CI is set.
// With -short it always skips.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out external engines and clusters")
	}
	for _, program := range programs {
		if _, err := exec.LookPath(program); err == nil {
			continue
		}
		if os.Getenv("CI") != "" {
			t.Fatalf("%s is not installed, and CI may not skip", program)
		}
		t.Skipf("%s is not installed", program)
	}
}

// Eventually polls until a condition holds, and fails the test after three minutes. After a slow check, such
// as a command or a query, it rests for longer, which leaves the processor to the work that it awaits.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); ; {
		began := time.Now()
		if holds() {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(min(10*time.Millisecond+2*time.Since(began), 500*time.Millisecond))
	}
}
