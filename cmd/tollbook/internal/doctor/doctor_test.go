package doctor

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

var oneMachine = []server.Role{server.Gateway, server.Consumer, server.Control}

// want looks for each "status check: text" at the start of a finding.
func want(t *testing.T, findings []Finding, starts ...string) {
	t.Helper()
	var lines []string
	for _, f := range findings {
		lines = append(lines, fmt.Sprintf("%s %s: %s", f.Status, f.Check, f.Found))
		if (f.Status == OK) != (f.Mend == "") || strings.Contains(f.Found+f.Mend, "hunter2") {
			t.Errorf("%+v", f)
		}
	}
	for _, start := range starts {
		if !slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, start) }) {
			t.Errorf("no %q in:\n%s", start, strings.Join(lines, "\n"))
		}
	}
}

func TestFaultsOfTheMachineAreFoundAndNoFileIsLeft(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TOLLBOOK_LIBCHDB", filepath.Join(dir, "missing.so"))
	want(t, Examine(t.Context(), &server.Options{Roles: oneMachine, Dir: filepath.Join(dir, "not", "yet"), SpoolBytes: 1 << 60, TLSCert: dir}),
		"fail options: TLS needs both", "fail disk: ", "fail certificate: ", "fail clickhouse: TOLLBOOK_LIBCHDB")
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("it left %v", left)
	}

	t.Setenv("TOLLBOOK_LIBCHDB", "")
	t.Setenv("XDG_CACHE_HOME", dir)
	t.Setenv("PATH", dir)
	c := testengines.NewCertificate(t)
	want(t, Examine(t.Context(), &server.Options{Roles: oneMachine, Dir: filepath.Join(c.CertFile, "data"), TLSCert: c.CertFile, TLSKey: c.KeyFile}),
		"ok options: ", "fail disk: "+c.CertFile, "ok certificate: ", "fail clickhouse: the embedded ClickHouse")
}

func TestClockSkewAndCertificateExpiryAreGraded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const day = 24 * time.Hour
		for skew, start := range map[time.Duration]string{
			-2 * time.Second: "ok", -5 * time.Second: "warn : its clock is 2s behind", time.Minute: "fail : its clock is 58s ahead",
		} {
			var r report
			r.compareClock(time.Second, func() (time.Time, error) { // read halfway through a slow round trip
				time.Sleep(2 * time.Second)
				defer time.Sleep(2 * time.Second)
				return time.Now().Add(skew), nil
			})
			want(t, r.list, start)
		}
		for days, start := range map[[2]time.Duration]string{
			{-60, 30}: "ok", {-80, 10}: "warn", {-1, 1}: "ok", {-90, -1}: "fail : it expired", {1, 90}: "fail : it is not valid",
		} {
			var r report
			checkValidity(&r, time.Now().Add(days[0]*day), time.Now().Add(days[1]*day))
			want(t, r.list, start)
		}
	})
}

func TestAKafkaThatHangsIsSaidNotToAnswer(t *testing.T) {
	hung, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = hung.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	var r report
	checkKafka(ctx, &r, &server.Options{Kafka: hung.Addr().String()})
	if len(r.list) != 1 || !strings.Contains(r.list[0].Found, "did not answer in time") {
		t.Errorf("the findings are %+v", r.list)
	}
}

func TestFaultsOfClickHouseAndPostgresAreFound(t *testing.T) {
	closed := testengines.NewProxy(t, "")
	closed.Refuse()
	fleet := server.Options{
		Roles: []server.Role{server.Allocator}, ClickHouse: "clickhouse://user:hunter2@" + closed.Addr(), Postgres: "postgres://user:hunter2@" + closed.Addr(),
	}
	want(t, Examine(t.Context(), &fleet), "fail clickhouse: it cannot be used", "fail postgres: it cannot be used")

	fleet.ClickHouse, fleet.Postgres = testengines.ClickHouse(t), testengines.Postgres(t)
	findings := Examine(t.Context(), &fleet)
	want(t, findings, "ok clickhouse: it is version 26", "ok clickhouse: its clock", "ok postgres: its clock")
	if slices.ContainsFunc(findings, func(f Finding) bool { return f.Status == Fail || strings.Contains(f.Found, "cannot") }) {
		t.Errorf("on sound engines: %+v", findings)
	}

	fleet.ClickHouse = strings.Replace(fleet.ClickHouse, "/test_", "/missing_", 1) + "?cluster=typo"
	fleet.Postgres += "&search_path=none"
	want(t, Examine(t.Context(), &fleet), "warn clickhouse: database missing_", "fail clickhouse: it has no cluster typo",
		"fail postgres: the user cannot create", "warn postgres: a crash can undo") // the tests' server has fsync off

	fleet.Postgres += "&default_transaction_read_only=on"
	want(t, Examine(t.Context(), &fleet), "fail postgres: it takes no writes")
}
