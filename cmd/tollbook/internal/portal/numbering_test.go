package portal_test

import (
	"io"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/tollbook/tollbook/internal/embedded"
)

func TestFinanceConfirmsTheNumbersAfterARestore(t *testing.T) {
	archive, dir := filepath.Join(t.TempDir(), "april.backup"), t.TempDir()
	must(0, os.WriteFile(archive, []byte(booksIn(t, t.TempDir()).call(t, "POST /v1/backups", "")), 0o600))
	must(0, embedded.Restore(t.Context(), archive, embedded.Options{Dir: dir, Progress: io.Discard, Logger: slog.New(slog.DiscardHandler)}))
	s := booksIn(t, dir)
	finance := withToken(t, s.Address.Admin, s.token(t, `{"name":"month-end","role":"finance"}`))
	finance.get(200, "period?period=2015-05", "Confirm the last invoice numbers")
	finance.post(200, "close", url.Values{"csrf": {finance.csrf()}, "period": {"2015-05"}, "sure": {"on"}}, "to be confirmed", "april.backup")
	t.Run("in Chromium", func(t *testing.T) {
		b := newTab(t)
		b.signIn(s.Address.Admin, s.token(t, `{"role":"finance"}`))
		b.open(s.Address.Admin + "/portal/period?period=2015-05")
		b.press("Confirm the last invoice numbers")
		b.check("numbering", "Confirm the last numbers", "april.backup")
	})

	form := url.Values{"csrf": {finance.csrf()}, "invoice": {"12"}, "credit_note": {"none"}, "sure": {"on"}}
	finance.post(400, "confirm", form, "a number such as INV-000012")
	form.Set("invoice", "INV-000012")
	finance.post(200, "confirm", form, "The numbers are confirmed", "INV-000001 to INV-000012", "month-end")
	finance.post(200, "close", closeForm(finance, "4,905.50"), "INV-000013")
}
