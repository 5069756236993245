package testengines

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/tollbook/tollbook/internal/engines"
)

// Postgres returns the DSN of an empty database on a real PostgreSQL.
func Postgres(t testing.TB) (dsn string) {
	t.Helper()
	needPostgres(t)
	server, err := sharedPostgres()
	must(t, err)
	name := newDatabaseName()
	_, err = server.admin.ExecContext(t.Context(), "CREATE DATABASE "+name)
	must(t, err)
	return server.dsn(name)
}

// PostgresDB is [Postgres], opened.
func PostgresDB(t testing.TB) *sql.DB {
	t.Helper()
	return openPostgres(t, Postgres(t))
}

func openPostgres(t testing.TB, dsn string) *sql.DB {
	t.Helper()
	db, err := engines.OpenPostgres(dsn)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}

func needPostgres(t testing.TB) {
	t.Helper()
	if useDocker() {
		Need(t)
	} else {
		Need(t, postgresProgram("initdb"), postgresProgram("postgres"))
	}
}

// postgresProgram also looks where Debian puts the server, which is off the PATH.
func postgresProgram(name string) string {
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + name); len(found) > 0 {
		return found[len(found)-1]
	}
	return name
}

type postgresServer struct {
	addr, password string
	admin          *sql.DB
}

func (s *postgresServer) dsn(database string) string {
	return fmt.Sprintf("postgres://tollbook:%s@%s/%s?sslmode=disable", s.password, s.addr, database)
}

var sharedPostgres = sync.OnceValues(func() (s *postgresServer, err error) {
	s = &postgresServer{password: rand.Text()}
	if s.addr, err = sharedAddr(); err != nil {
		return nil, err
	}
	if s.admin, err = engines.OpenPostgres(s.dsn("postgres")); err != nil {
		return nil, err
	}
	atExit(func() { _ = s.admin.Close() })
	var c command
	if useDocker() {
		c, err = containerCommand("postgres", s.addr, s.password, s.admin.PingContext)
	} else {
		c, err = s.initLocal()
	}
	if err != nil {
		return nil, err
	}
	return s, startShared(c)
})

// initLocal creates a cluster, and returns the command that serves it.
func (s *postgresServer) initLocal() (c command, err error) {
	if c.dir, err = sharedDir("postgres"); err != nil {
		return c, err
	}
	passwordFile := filepath.Join(c.dir, "password")
	if err := os.WriteFile(passwordFile, []byte(s.password), 0o600); err != nil {
		return c, err
	}
	if err := c.dropRoot(passwordFile); err != nil {
		return c, err
	}
	initdb := exec.Command(postgresProgram("initdb"), "--pgdata=data", "--no-sync",
		"--username=tollbook", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C")
	initdb.Dir, initdb.SysProcAttr = c.dir, &syscall.SysProcAttr{Credential: c.user}
	if output, err := initdb.CombinedOutput(); err != nil {
		return c, fmt.Errorf("initdb: %w\n%s", err, output)
	}
	host, port, err := net.SplitHostPort(s.addr)
	c.args, c.signal, c.ready = postgresArgs(host, port), "QUIT", s.admin.PingContext
	return c, err
}

func postgresArgs(host, port string) []string {
	return []string{
		postgresProgram("postgres"), "-D", "data", "-h", host, "-p", port, "-k", "",
		"-c", "fsync=off", "-c", "jit=off", "-c", "max_connections=300", "-c", "shared_buffers=32MB",
		// Tests share the server. Another's checkpoint would remove the log that pg_basebackup is about to reserve.
		"-c", "wal_keep_size=1GB",
	}
}

// dropRoot gives the command, its directory and some files to nobody, since PostgreSQL refuses to run as root.
func (c *command) dropRoot(files ...string) (err error) {
	if os.Geteuid() != 0 {
		return nil
	}
	const nobody = 65534
	c.user = &syscall.Credential{Uid: nobody, Gid: nobody}
	for _, path := range append(files, c.dir) {
		err = errors.Join(err, os.Chown(path, nobody, nobody))
	}
	return err
}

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
