package logs

import "testing"

func TestAnImportResumesUnderTheRulesOfItsClaimsVersion(t *testing.T) {
	t.Parallel()
	p := start(t)
	p.apply(`{anonymous: {plan: free}, plans: {free: {}}, services: {api: {routes: [{api: /v1/exports, cost: 10}]}}}`)
	requests := line(0, "192.0.2.1", "/V1/Exports", 200, 1) + line(0, "192.0.2.1", "/", 401, 1) + line(0, "192.0.2.1", "/", 403, 1)

	// The first release claims the lines, and is killed.
	l, err := p.read(t.Context(), files(requests), nil)
	must(t, err)
	_, err = p.claimNewLines(t.Context(), l.files, ImportOptions{})
	l.close()
	must(t, err)
	_, err = p.opts.Control.ExecContext(t.Context(), `UPDATE import_claims SET version = 1`)
	must(t, err)

	// The file has grown by the same three requests, which today cost 10, 0 and 0.
	p.adds(6, requests+requests)
	p.holds(3+1, 3+10, 3+1)
}
