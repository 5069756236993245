package embedded

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// parentVariable makes this binary a stand-in for tollbook, on the directory it names.
const parentVariable = "EMBEDDED_TEST_PARENT"

func TestMain(m *testing.M) {
	RunChild()
	if dir := os.Getenv(parentVariable); dir != "" {
		if err := runParent(dir); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	m.Run()
}

// runParent prints its engine's PID and DSN, and runs until its input closes.
func runParent(dir string) error {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT) // as a server that drains does
	lock, err := Lock(dir)
	if err != nil {
		return err
	}
	server, err := StartClickHouse(context.Background(), Options{Dir: dir})
	if err != nil {
		return err
	}
	fmt.Println(server.PID(), server.DSN())
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, server.Close(), lock.Close())
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one that says %q", err, text)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func write(t *testing.T, dir, name, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
	must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
}

func exists(path ...string) bool {
	_, err := os.Lstat(filepath.Join(path...))
	return err == nil
}

func TestLockIsPrivateAndExclusive(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "data")
	lock, err := Lock(dir)
	must(t, err)
	info, err := os.Stat(dir)
	if must(t, err); info.Mode().Perm() != 0o700 {
		t.Errorf("the directory has mode %v", info.Mode())
	}
	if _, err := Lock(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("a second lock: %v", err)
	}
	write(t, dir, "tmp/backup-123/control.db", "left by a killed backup")
	must(t, lock.Close())

	lock, err = Lock(dir)
	must(t, err)
	if exists(dir, "tmp/backup-123") {
		t.Error("a killed backup's files are still there")
	}
	must(t, lock.Close())
}

func TestLockRefusesWhatItCannotServe(t *testing.T) {
	for _, c := range []struct{ file, content, want string }{
		{layoutFile, "2\n", "upgrade tollbook"},
		{layoutFile, "two columns", "does not hold a version"},
		{layoutFile, restoring, "restore again"},
		{"broker/main.go", "package broker", "is not tollbook's"},
	} {
		dir := t.TempDir()
		write(t, dir, c.file, c.content)
		_, err := Lock(dir)
		wantError(t, err, c.want)
	}
}
