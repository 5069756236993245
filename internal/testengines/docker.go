package testengines

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/tollbook/tollbook/internal/engines"
)

// useDocker reports whether external engines run in containers. Setting
// TOLLBOOK_TEST_ENGINES to docker or local decides; otherwise they do where a
// Docker engine is configured or has its usual socket.
func useDocker() bool {
	if choice := os.Getenv("TOLLBOOK_TEST_ENGINES"); choice != "" {
		return choice == "docker"
	}
	_, err := os.Stat("/var/run/docker.sock")
	return err == nil || os.Getenv("DOCKER_HOST") != ""
}

// packageDir is read before any test can change directory.
var packageDir, _ = os.Getwd()

// containerProgram builds the program in ./container. It is a program, and not a
// package, so that no test binary has to link Docker's client.
var containerProgram = sync.OnceValues(func() (string, error) {
	dir, err := sharedDir("container")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "container")
	build := exec.Command("go", "build", "-o", path, "github.com/tollbook/tollbook/internal/testengines/container")
	build.Dir = packageDir
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the container starter: %w\n%s", err, output)
	}
	return path, nil
})

// containerCommand runs an engine in a container that listens on addr.
func containerCommand(engine, addr, password string, ready func(context.Context) error) (command, error) {
	program, err := containerProgram()
	if err != nil {
		return command{}, err
	}
	dir, err := sharedDir(engine)
	return command{args: []string{program, engine, addr, password}, dir: dir, signal: "TERM", ready: ready}, err
}

// startShared runs a server until the last test has ended.
func startShared(c command) error {
	p, err := c.start()
	if err == nil {
		atExit(p.kill)
	}
	return err
}

var containerClickHouse = sync.OnceValues(func() (dsn string, err error) {
	addr, err := sharedAddr()
	if err != nil {
		return "", err
	}
	password := rand.Text()
	dsn = fmt.Sprintf("clickhouse://tollbook:%s@%s/%s", password, addr, engines.Database)
	c, err := containerCommand("clickhouse", addr, password, func(ctx context.Context) error { return engines.EnsureDatabase(ctx, dsn) })
	if err != nil {
		return "", err
	}
	return dsn, startShared(c)
})

// externalClickHouse is a ClickHouse server if Docker can run one.
func externalClickHouse(t testing.TB) (dsn string) {
	t.Helper()
	if !useDocker() {
		return ClickHouse(t)
	}
	server, err := containerClickHouse()
	must(t, err)
	return newClickHouseDatabase(t, server)
}
