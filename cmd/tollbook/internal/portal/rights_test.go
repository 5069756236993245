package portal_test

import (
	"net/url"
	"path/filepath"
	"strings"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
)

// The job stores the rights of two nodes that are gone, since one machine has no allocator to give any.
var _ = job("an admin releases a stopped node's right", func(s *site, b tab) {
	t := b.T
	db := must(engines.OpenSQLite(filepath.Join(s.dir, embedded.ControlFile)))
	t.Cleanup(func() {
		must(db.Exec(`DELETE FROM allocator_rights; DELETE FROM streams WHERE id = 'stopped'`))
		must(0, db.Close())
	})
	must(db.Exec(`
		INSERT INTO streams (id, kind, node, region, from_us, to_us, watermark_us, ended, end_us) VALUES ('stopped', 'live', 'gw-2', '', 1, 0, 2, TRUE, 3);
		INSERT INTO allocator_rights (shard, id, node, fraction, renewed_us, since_us, settled_us)
		VALUES (16, 1, 'stopped', 200000, 1, 1, 0), (17, 1, 'stopped', 100000, 1, 1, 0), (16, 2, 'silent', 100000, 1, 1, 0)`))
	v := withToken(t, s.Address.Admin, s.Token)
	release := func(status int, stream, phrase string) {
		t.Helper()
		v.post(status, "release", url.Values{"csrf": {v.csrf()}, "stream": {stream}, "reason": {"scaled in"}}, phrase)
	}
	v.get(200, "fleet", ">9%<", "a restart or a release", "a restart or a waiver")
	release(409, "silent", "has not ended")
	release(404, "unknown", "has no right")

	b.signIn(s.Address.Admin, s.Token)
	b.submit("Release", "reason", "scaled out")
	b.check("preview", "Nothing has been changed yet", "Stream stopped", "Share of every ceiling 9", "Reason scaled out")
	if b.press("Go back"); b.value("reason") != "scaled out" {
		t.Errorf("the form came back with the reason %q", b.value("reason"))
	}
	b.submit("Release", "reason", "scaled in")
	must(db.Exec(`UPDATE allocator_rights SET fraction = 2 * fraction WHERE node = 'stopped'`))
	b.press("Release the right")
	b.check("preview-changed", "Nothing was done, since this changed after your preview", "Share of every ceiling: was 9")
	b.submitTwice("Release the right")
	b.want("The right is released", "an allocator")
	if trail := s.call(t, "GET /v1/audit?kind=right", ""); strings.Count(trail, `"release"`) != 1 || !strings.Contains(trail, "scaled in") {
		t.Errorf("the audit trail is %s", trail)
	}
})
