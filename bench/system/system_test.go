// Package system measures tollbook beside peers that are programs: Redis,
// Gubernator, nginx and ClickHouse's Kafka engine. A benchmark skips where its
// program is not on the PATH.
package system

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tollbook/tollbook/internal/testengines"
)

var keyCount = flag.Int("keys", 10_000, "how many keys the benchmarks use, each with a tenant of its own")

func TestMain(m *testing.M) {
	runBareProxy()
	testengines.Main(m)
}

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// shuffledKeys is the order in which every side gets its keys.
func shuffledKeys() []string {
	keys := make([]string, *keyCount)
	for i, k := range everyKey() {
		keys[i] = key(k)
	}
	return keys
}

func everyKey() []int { return rand.New(rand.NewPCG(1, 2)).Perm(*keyCount) }

func key(i int) string { return fmt.Sprintf("key_%028d", i) }

// fourLimits is a config file in which GET /v1/users meets four limits that never refuse, for some of the keys.
func fourLimits(keys []int) []byte {
	const limit = "{rate: 1000000, per: 1s}"
	text := fmt.Appendf(nil, `shadow_for: 0s
plans: {team: {tier: paid, limits: {credential: %[1]s, application: %[1]s, tenant: %[1]s}}}
services: {users: {routes: [{api: GET /v1/users}, {api: /}]}}
rules: {users: {scope: {api: GET /v1/users, tenant: "*"}, limit: %[1]s, mode: ENFORCE}}
tenants:
`, limit)
	for _, i := range keys {
		text = fmt.Appendf(text, " tenant-%d: {plan: team, applications: {web: {credentials: {key-%[1]d: {key_sha256: %x}}}}}\n", i, sha256.Sum256([]byte(key(i))))
	}
	return text
}

func writeFile(b *testing.B, name string, content []byte) (path string) {
	path = filepath.Join(b.TempDir(), name)
	check(b, os.WriteFile(path, content, 0o600))
	return path
}

// start runs a server until the benchmark ends, and waits until it listens.
func start(b *testing.B, address string, cmd *exec.Cmd) {
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	check(b, cmd.Start())
	b.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		if _ = cmd.Wait(); b.Failed() {
			b.Logf("%s:\n%.4000s", cmd.Path, &output)
		}
	})
	testengines.Eventually(b, cmd.Path+" listens", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
}

func run(b *testing.B, program string, args ...string) (output string) {
	b.Helper()
	out, err := exec.CommandContext(b.Context(), program, args...).CombinedOutput()
	if err != nil {
		b.Fatalf("%s %s: %v\n%s", program, args[0], err, out)
	}
	return string(out)
}

// residentMB reads a field of a process's status, such as VmRSS or VmHWM, on Linux.
func residentMB(b *testing.B, pid int, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	check(b, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	var kb float64
	_, err = fmt.Sscan(rest, &kb)
	check(b, err)
	return kb * 1024 / 1e6
}

// cpuSeconds is what some processes have used so far, on Linux.
func cpuSeconds(b *testing.B, pids ...int) (seconds float64) {
	for _, pid := range pids {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		check(b, err)
		var user, system float64
		_, err = fmt.Sscan(strings.Join(strings.Fields(string(stat))[13:15], " "), &user, &system)
		check(b, err)
		seconds += (user + system) / 100
	}
	return seconds
}
