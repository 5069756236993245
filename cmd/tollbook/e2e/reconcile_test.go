package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/internal/engines"
)

func TestEditedInvoiceGivesAReportAndExit3(t *testing.T) {
	inParallel(t)
	data, page := filepath.Join(t.TempDir(), "books"), filepath.Join(t.TempDir(), "march.html")
	run := func(want int, args ...string) string {
		t.Helper()
		stdout, code := tollbook(t, append(args, "--data", data)...)
		if code != want {
			t.Fatalf("%v exited with %d, want %d:\n%s", args, code, want, stdout)
		}
		return stdout
	}
	run(0, "replay", "../../../deploy/example/access.log", "--config", "../../../deploy/example/tollbook.yaml")
	run(0, "bill", "close", "--period", "2026-03")
	control, err := engines.OpenSQLite(filepath.Join(data, "control.db"))
	check(t, err)
	_, err = control.ExecContext(t.Context(), `UPDATE billing_invoices SET body = replace(body, ':4900', ':3900') WHERE tenant = 'contoso'`)
	check(t, err)
	check(t, control.Close())

	stdout := run(3, "reconcile", "--period", "2026-03", "--format", "table", "--out", page)
	written, err := os.ReadFile(page)
	check(t, err)
	for _, want := range []string{"Do not sign", "1 document (INV-000001)", "1 tenant (contoso)", "-10.00"} {
		if !strings.Contains(stdout, want) || !strings.Contains(string(written), want) {
			t.Errorf("the page or this output lacks %q:\n%s", want, stdout)
		}
	}
}
