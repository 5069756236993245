package logs

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
)

func TestAnImportBillsWhatWasServedAndAReplayJudgesByTheLogsTime(t *testing.T) {
	t.Parallel()
	p, byKey := start(t), ReadOptions{KeyField: "user"}
	snapshot := p.apply(fmt.Sprintf(`{plans: {team: {}}, tenants: {
  acme: {plan: team, applications: {web: {credentials: {main: {key_sha256: "%x", expires: "2024-03-10T09:00:11Z"}}}}},
  late: {plan: team, suspended: true, applications: {web: {credentials: {main: {key_sha256: "%x"}}}}}}}`, sha256.Sum256([]byte("A")), sha256.Sum256([]byte("L"))))
	imported, err := p.importWith(byKey, userLine(20, "A", 1)+userLine(21, "L", 2))
	must(t, err)
	if p.holds(2, 2, 3); len(imported.Warnings) > 0 {
		t.Errorf("the import warns: %q", imported.Warnings)
	}
	replayed, err := p.Replay(t.Context(), files(userLine(10, "A", 1)+userLine(11, "A", 1)+userLine(12, "L", 1)), snapshot, ReplayOptions{ReadOptions: byKey})
	must(t, err)
	var got []string
	for _, r := range p.records(replayed.Streams[0]) {
		got = append(got, fmt.Sprint(r.Status, " ", r.Policy))
	}
	if want := []string{"200 ", "401 expired-key", "403 suspended-tenant"}; !slices.Equal(got, want) {
		t.Errorf("the replay gave %q", got)
	}
}
