package embedded

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/engines"
)

// awkwardDir has what XML, SQL, URLs, globs and shells treat specially.
func awkwardDir(t *testing.T) string {
	return filepath.Join(t.TempDir(), `my <data> & "it's" 100% [é]?#`)
}

func start(t *testing.T, options Options) (*ClickHouse, driver.Conn) {
	t.Helper()
	server, err := StartClickHouse(t.Context(), options)
	must(t, err)
	t.Cleanup(func() { must(t, server.Close()) })
	return server, connect(t, server.DSN())
}

func connect(t *testing.T, dsn string) driver.Conn {
	t.Helper()
	conn, err := engines.OpenClickHouse(dsn)
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	return conn
}

func storeNumbers(t *testing.T, conn driver.Conn) {
	t.Helper()
	must(t, conn.Exec(t.Context(), "CREATE TABLE kept (n UInt64) ENGINE = MergeTree ORDER BY n SETTINGS fsync_after_insert = 1"))
	must(t, conn.Exec(t.Context(), "CREATE VIEW total AS SELECT sum(n) AS n FROM kept"))
	must(t, conn.Exec(t.Context(), "INSERT INTO kept SELECT number FROM numbers(1000)"))
}

func holdsNumbers(conn driver.Conn) bool {
	var sum uint64
	return conn.QueryRow(context.Background(), "SELECT n FROM total").Scan(&sum) == nil && sum == 499500
}

// running is false for a zombie too: whether an orphan is reaped is up to init.
func running(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) == nil && (err != nil || !strings.Contains(string(stat), ") Z "))
}

func TestDataSurvivesAStopInARelativeAndAwkwardDirectory(t *testing.T) {
	dir := awkwardDir(t)
	t.Chdir(filepath.Dir(dir))
	server, conn := start(t, Options{Dir: filepath.Base(dir)})
	storeNumbers(t, conn)
	must(t, server.Close())
	if running(server.PID()) {
		t.Error("the engine outlived Close")
	}
	if _, conn = start(t, Options{Dir: dir}); !holdsNumbers(conn) {
		t.Error("the rows are gone")
	}
}

func TestOnlyThePasswordOpensTheData(t *testing.T) {
	server, conn := start(t, Options{Dir: t.TempDir()})
	storeNumbers(t, conn)
	for _, login := range []string{"default", "tollbook:wrong"} {
		if holdsNumbers(connect(t, fmt.Sprintf("clickhouse://%s@127.0.0.1:%d", login, server.port))) {
			t.Errorf("%s can read the data", login)
		}
	}
	users, err := os.ReadFile(filepath.Join(server.dir, "users.xml"))
	if must(t, err); strings.Contains(string(users), server.password) {
		t.Error("the password is stored in clear")
	}
}

func TestTheEngineIsRestartedOnTheSameAddress(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, conn := start(t, Options{Dir: t.TempDir(), pingEvery: 100 * time.Millisecond})
			storeNumbers(t, conn)
			first := server.PID()
			must(t, syscall.Kill(first, signal))
			eventually(t, "a new engine has the rows", func() bool { return server.PID() != first && holdsNumbers(conn) })
			if running(first) {
				t.Error("the old engine is still there")
			}
		})
	}
}

func TestABusyEngineIsLeftAloneButStopsWhenAsked(t *testing.T) {
	server, conn := start(t, Options{Dir: t.TempDir(), pingEvery: 100 * time.Millisecond})
	first := server.PID()
	const endless = "SELECT sum(cityHash64(number)) FROM system.numbers_mt SETTINGS max_execution_time = "
	wantError(t, conn.Exec(t.Context(), endless+"3"), "Timeout exceeded")
	if server.PID() != first {
		t.Error("the engine was restarted")
	}

	ended := make(chan error)
	go func() { ended <- conn.Exec(t.Context(), endless+"120") }()
	eventually(t, "the query runs", func() bool {
		var queries uint64
		return conn.QueryRow(t.Context(), "SELECT count() FROM system.processes WHERE query LIKE '%120'").Scan(&queries) == nil && queries > 0
	})
	must(t, server.Close())
	if err := <-ended; err == nil || running(first) {
		t.Errorf("after Close, the query gave %v and running is %v", err, running(first))
	}
}

// startParent runs a process that has an engine, in a process group of its own.
func startParent(t *testing.T, dir string) (parent *exec.Cmd, enginePID int, conn driver.Conn) {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	parent = exec.Command(self)
	parent.Env = append(os.Environ(), parentVariable+"="+dir)
	parent.Stderr = os.Stderr
	parent.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, err := parent.StdinPipe()
	must(t, err)
	stdout, err := parent.StdoutPipe()
	must(t, err)
	must(t, parent.Start())
	t.Cleanup(func() {
		_ = stdin.Close()
		_ = parent.Wait()
	})
	var dsn string
	_, err = fmt.Fscanln(stdout, &enginePID, &dsn)
	must(t, err)
	return parent, enginePID, connect(t, dsn)
}

func TestAKilledParentLeavesNoEngineAndItsSuccessorStartsAtOnce(t *testing.T) {
	dir := t.TempDir()
	parent, enginePID, conn := startParent(t, dir)
	storeNumbers(t, conn)
	if _, err := Lock(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("locking a directory that another process serves: %v", err)
	}
	must(t, parent.Process.Kill())
	_ = parent.Wait()

	if _, _, conn = startParent(t, dir); !holdsNumbers(conn) {
		t.Error("the rows are gone")
	}
	eventually(t, "the first engine is gone", func() bool { return !running(enginePID) })
}

func TestTheEngineOutlastsSignalsMeantForItsParent(t *testing.T) {
	parent, enginePID, conn := startParent(t, t.TempDir())
	must(t, syscall.Kill(-parent.Process.Pid, syscall.SIGINT)) // Ctrl-C
	must(t, syscall.Kill(enginePID, syscall.SIGTERM))          // a service manager
	must(t, syscall.Kill(enginePID, syscall.SIGINT))
	storeNumbers(t, conn)
	if !holdsNumbers(conn) || !running(enginePID) {
		t.Error("the engine stopped")
	}
}

func TestABadLibraryIsNamed(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "text.so", "not a library")
	for file, want := range map[string]string{"missing.so": libraryVariable, ".": "is a directory", "text.so": "load the engine"} {
		t.Setenv(libraryVariable, filepath.Join(dir, file))
		_, err := StartClickHouse(t.Context(), Options{Dir: dir})
		wantError(t, err, want)
	}
}

func BenchmarkStartAndStopClickHouse(b *testing.B) {
	for dir := b.TempDir(); b.Loop(); {
		server, err := StartClickHouse(b.Context(), Options{Dir: dir})
		must(b, err)
		must(b, server.Close())
	}
}
