package testengines

import (
	"bytes"
	"context"
	"net"
	"net/url"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/tollbook/tollbook/internal/engines"
)

// DumpPostgres runs pg_dump on a database of [Postgres]. Each call of restore loads that dump into a new database, and returns its DSN.
func DumpPostgres(t testing.TB, dsn string) (restore func() string) {
	t.Helper()
	needLocalPostgres(t, "pg_dump", "pg_restore")
	dump, err := exec.Command(postgresProgram("pg_dump"), "--format=custom", "--dbname="+dsn).Output()
	must(t, err)
	return func() string {
		t.Helper()
		restored := Postgres(t)
		load := exec.Command(postgresProgram("pg_restore"), "--dbname="+restored)
		load.Stdin = bytes.NewReader(dump)
		if output, err := load.CombinedOutput(); err != nil {
			t.Fatalf("pg_restore: %v\n%s", err, output)
		}
		return restored
	}
}

// PostgresStandby copies the server of a database of [Postgres] as a standby that
// receives nothing more. promote makes it a primary, and returns the database's DSN there.
func PostgresStandby(t testing.TB, dsn string) (promote func() string) {
	t.Helper()
	needLocalPostgres(t, "pg_basebackup")
	dir, err := sharedDir("standby")
	must(t, err)
	c := command{dir: dir, signal: "QUIT"}
	must(t, c.dropRoot())
	backup := exec.Command(postgresProgram("pg_basebackup"), "--dbname="+dsn, "--pgdata=data", "--checkpoint=fast", "--no-sync")
	backup.Dir, backup.SysProcAttr = dir, &syscall.SysProcAttr{Credential: c.user}
	if output, err := backup.CombinedOutput(); err != nil {
		t.Fatalf("pg_basebackup: %v\n%s", err, output)
	}
	must(t, os.WriteFile(dir+"/data/standby.signal", nil, 0o644))

	return func() string {
		t.Helper()
		address, err := url.Parse(dsn)
		must(t, err)
		address.Host = FreeAddr(t)
		standby, err := engines.OpenPostgres(address.String() + "&target_session_attrs=prefer-standby")
		must(t, err)
		defer func() { must(t, standby.Close()) }()
		host, port, err := net.SplitHostPort(address.Host)
		must(t, err)
		c.args, c.ready = postgresArgs(host, port), standby.PingContext
		server, err := c.start()
		must(t, err)
		t.Cleanup(server.kill)
		_, err = standby.ExecContext(context.Background(), `SELECT pg_promote()`)
		must(t, err)
		return address.String()
	}
}

// needLocalPostgres skips a test that needs PostgreSQL's programs in the server's own version.
func needLocalPostgres(t testing.TB, programs ...string) {
	t.Helper()
	if useDocker() {
		t.Skip("this test needs a local PostgreSQL; set TOLLBOOK_TEST_ENGINES=local")
	}
	for _, program := range programs {
		Need(t, postgresProgram(program))
	}
}
