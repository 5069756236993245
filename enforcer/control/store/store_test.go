package store_test

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

var (
	noon = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	ada  = store.Options{Actor: "ada", Reason: "launch", Now: noon}
)

const base = `
plans: {team: {limits: {credential: {rate: 5, per: 1s}}}}
tenants: {contoso: {plan: team, applications: {web: {credentials: {office: {cidr: 198.18.7.0/24}}}}}}
`

func withRule(rate int, mode string) string {
	return base + fmt.Sprintf("rules: {cap: {scope: {tenant: contoso}, limit: {rate: %d, per: 1s}, mode: %s}}\n", rate, mode)
}

type fixture struct {
	*testing.T
	*store.Store
	db *sql.DB
}

func onBothEngines(t *testing.T, test func(f fixture)) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) { test(fixture{T: t, db: db}.reopened()) })
}

// reopened is another process's view of the same database.
func (f fixture) reopened() fixture {
	f.Store = must(control.Open(f.Context(), f.db)).Rules
	return f
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func parse(text string) *rules.Config {
	cfg, _, err := config.Parse("test", []byte(text))
	return must(cfg, err)
}

func (f fixture) apply(text string, opts store.Options) store.Result {
	return must(f.Apply(f.Context(), parse(text), opts))
}

func (f fixture) wantChanges(got store.Result, snapshot uint64, want ...string) {
	f.Helper()
	var changes []string
	for _, c := range got.Changes {
		changes = append(changes, fmt.Sprintf("%s %s %s v%d", c.Action, c.Kind, c.ID, c.Version))
	}
	if got.Snapshot != snapshot || !slices.Equal(changes, want) {
		f.Fatalf("got snapshot %d with %q, want %d with %q", got.Snapshot, changes, snapshot, want)
	}
}

func (f fixture) wantNotice(got store.Result, want string) {
	f.Helper()
	if all := strings.Join(got.Notices, "\n"); !strings.Contains(all, want) || (want == "") != (all == "") {
		f.Fatalf("got notices %q, want %q", all, want)
	}
}

func (f fixture) changes(since uint64) (uint64, map[string]string) {
	number, objects, err := store.ChangesSince(f.Context(), f.db, since)
	return number, bodies(must(objects, err))
}

func bodies(objects []rules.Object) map[string]string {
	byName := map[string]string{}
	for _, o := range objects {
		byName[string(o.Kind)+" "+o.ID] = string(o.Body)
	}
	return byName
}

func (f fixture) wantMode(want rules.Mode) {
	f.Helper()
	_, objects := f.changes(0)
	var rule rules.Rule
	if err := json.Unmarshal([]byte(objects["rule cap"]), &rule); err != nil || rule.Mode != want {
		f.Fatalf("the rule's mode is %q (%v), want %s", rule.Mode, err, want)
	}
}

func (f fixture) audit(q audit.Query) []audit.Entry {
	entries, _, err := audit.List(f.Context(), f.db, q)
	return must(entries, err)
}

func TestANewStoreHoldsTheDefaultsUntilTheFirstApply(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		if number, objects := f.reopened().changes(0); number != 1 || !maps.Equal(objects, bodies(rules.Default().Objects())) {
			f.Fatalf("snapshot %d holds %v", number, objects)
		}
		dry := ada
		dry.DryRun = true
		f.wantChanges(must(f.Apply(f.Context(), rules.Default(), dry)), 1)
		f.wantChanges(f.apply(base, ada), 2, "create plan team v1", "update settings settings v2", "create tenant contoso v1",
			"create application contoso/web v1", "create credential contoso/web/office v1", "delete plan default v2")
		if _, objects := f.changes(0); !maps.Equal(objects, bodies(parse(base).Objects())) {
			f.Fatalf("the store holds %v", objects)
		}
	})
}

func TestApplyChangesOnlyWhatDiffers(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(base, ada)
		before, entries := must(f.Snapshot(f.Context())), len(f.audit(audit.Query{}))
		f.wantChanges(f.apply(base, ada), 2)
		raised, dry := strings.Replace(base, "rate: 5", "rate: 6", 1), ada
		dry.DryRun = true
		f.wantChanges(f.apply(raised, dry), 2, "update plan team v2")
		if must(f.Snapshot(f.Context())) != before || len(f.audit(audit.Query{})) != entries {
			f.Fatal("an apply with no difference, or a dry run, left a trace")
		}
		f.wantChanges(f.reopened().apply(raised, ada), 3, "update plan team v2")
		if number, objects := f.changes(2); number != 3 || len(objects) != 1 || !strings.Contains(objects["plan team"], `"rate":6`) {
			f.Fatalf("snapshot %d changed %v", number, objects)
		}
		if got := must(f.Snapshot(f.Context())).Number(); got != 3 {
			f.Fatalf("another process's change is not seen: snapshot %d", got)
		}
		if _, _, err := store.ChangesSince(f.Context(), f.db, 4); !errors.Is(err, sqlrows.ErrNotFound) {
			f.Fatalf("changes since the future: %v", err)
		}
	})
}

func TestPruneLeavesATombstoneAndVersionsCountOn(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(withRule(1, "SHADOW"), ada)
		kept := f.apply(base, ada)
		f.wantChanges(kept, 2)
		f.wantNotice(kept, `still in force: rule "cap"`)
		prune := ada
		prune.Prune = true
		f.wantChanges(f.apply(base, prune), 3, "delete rule cap v2")
		if _, objects := f.changes(2); !maps.Equal(objects, map[string]string{"rule cap": ""}) {
			f.Fatalf("the delta is %v", objects)
		}
		f.wantChanges(f.apply(base, prune), 3)
		f.wantChanges(f.apply(withRule(1, "SHADOW"), ada), 4, "create rule cap v3")
	})
}

func TestSnapshotAtIsTheConfigurationOfThatTime(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		prune := ada
		prune.Prune = true
		for _, text := range []string{base, strings.Replace(base, "contoso", "fabrikam", 1), "plans: {team: }", base} {
			f.apply(text, prune)
		}
		for i, want := range []string{"", "contoso", "fabrikam", "", "contoso"} {
			snapshot, got := must(f.SnapshotAt(f.Context(), uint64(i+1))), ""
			if caller, _ := snapshot.Identify("", netip.MustParseAddr("198.18.7.1")); caller != nil {
				got = caller.Tenant
			}
			if got != want || snapshot.Number() != uint64(i+1) {
				f.Errorf("in snapshot %d the network is %q's, want %q's", snapshot.Number(), got, want)
			}
		}
		if _, err := f.SnapshotAt(f.Context(), 6); !errors.Is(err, sqlrows.ErrNotFound) {
			f.Errorf("a snapshot to come: %v", err)
		}
	})
}

func TestAnApplyThatBreaksWhatStaysIsRefusedWhole(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(base, ada)
		// Valid alone, but its network belongs to a credential that is not pruned.
		_, err := f.Apply(f.Context(), parse(strings.Replace(base, "contoso", "fabrikam", 1)), ada)
		if _, ok := errors.AsType[rules.Problems](err); !ok {
			f.Fatalf("got %v, want problems", err)
		}
		if number, objects := f.changes(2); number != 2 || len(objects) != 0 || len(f.audit(audit.Query{ID: "fabrikam"})) != 0 {
			f.Fatalf("snapshot %d has %v", number, objects)
		}
		if _, err := f.Apply(f.Context(), parse(withRule(1, "")), store.Options{Now: noon}); err == nil {
			f.Fatal("a change with no actor was taken")
		}
	})
}

func TestARuleIsBornInShadowAndStaysPromoted(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		at := func(minutes time.Duration) store.Options {
			return store.Options{Actor: "bo", Now: noon.Add(minutes * time.Minute)}
		}
		f.wantNotice(f.apply(withRule(1, "ENFORCE"), at(0)), `rule "cap" is written as ENFORCE but is in SHADOW`)
		f.apply(withRule(2, "ENFORCE"), at(5))
		if _, err := f.Promote(f.Context(), "cap", at(14)); !errors.Is(err, store.ErrTooEarly) || !strings.Contains(err.Error(), "in 1m0s") {
			f.Fatalf("nine minutes after an edit: %v", err)
		}
		f.wantChanges(f.apply(withRule(2, "ENFORCE"), at(15)), 3)
		f.wantMode(rules.Shadow)
		f.wantChanges(must(f.Promote(f.Context(), "cap", at(15))), 4, "promote rule cap v3")
		f.wantChanges(must(f.Promote(f.Context(), "cap", at(15))), 4)
		for _, mode := range []string{"", "ENFORCE"} {
			again := f.apply(withRule(2, mode), at(16))
			f.wantChanges(again, 4)
			f.wantNotice(again, "")
		}

		f.wantChanges(f.apply(withRule(2, "SHADOW"), at(20)), 5, "update rule cap v4")
		must(f.Promote(f.Context(), "cap", at(30)))
		f.wantNotice(f.apply(withRule(2, "SHADOW"), at(31)), "stays enforced")
		f.wantMode(rules.Enforce)
		if _, err := f.Promote(f.Context(), "other", at(31)); !errors.Is(err, sqlrows.ErrNotFound) {
			f.Fatalf("an unknown rule: %v", err)
		}
	})
}

func TestShadowCanBeSkipped(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.wantNotice(f.apply(withRule(1, "ENFORCE")+"shadow_for: 0s", ada), "")
		f.wantMode(rules.Enforce)
		asWritten := ada
		asWritten.AsWritten, asWritten.Prune = true, true
		f.apply(withRule(1, ""), asWritten)
		f.wantMode(rules.Shadow)
		f.wantNotice(f.apply(withRule(1, "ENFORCE"), asWritten), "")
		f.wantMode(rules.Enforce)
	})
}

func TestWritersTakeTurnsAndAFollowerMissesNothing(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		const writers, each = 4, 8
		f.apply(base, ada)
		var group conc.WaitGroup
		for w := range writers {
			process := f.reopened()
			group.Go(func() {
				for i := range each {
					process.apply(fmt.Sprintf("plans: {p%d-%d: }", w, i), ada)
				}
			})
		}
		at, followed := f.changes(0)
		for deadline := time.Now().Add(time.Minute); at < 2+writers*each && time.Now().Before(deadline); {
			number, objects := f.changes(at)
			if len(objects) != int(number-at) {
				f.Errorf("from %d to %d came %d objects", at, number, len(objects))
			}
			maps.Copy(followed, objects)
			at = number
		}
		group.Wait()
		if number, all := f.changes(0); number != 2+writers*each || !maps.Equal(followed, all) {
			f.Fatalf("at %d the follower has %d of %d objects", number, len(followed), len(all))
		}
	})
}

func TestAuditPagesFiltersAndJoinsATransaction(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(base, ada)
		waiver := audit.Entry{Time: noon.Add(time.Hour), Actor: "'; DROP", Action: "waive", Kind: "stream", ID: "7c1e", Reason: "disk lost"}
		for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
			tx := must(f.db.BeginTx(f.Context(), nil))
			if err := errors.Join(audit.Add(f.Context(), tx, waiver), end(tx)); err != nil {
				f.Fatal(err)
			}
		}
		waiver.Seq = 7
		for _, q := range []audit.Query{{Actor: waiver.Actor}, {Action: "waive"}, {From: waiver.Time}} {
			if got := f.audit(q); !reflect.DeepEqual(got, []audit.Entry{waiver}) {
				f.Errorf("%+v gives %+v", q, got)
			}
		}
		want := audit.Entry{Seq: 2, Time: noon, Actor: "ada", Action: audit.Updated, Kind: "settings", ID: "settings",
			Before: []byte(`{"anonymous":{"plan":"default"}}`), After: []byte(`{}`), Reason: "launch", Snapshot: 2}
		if got := f.audit(audit.Query{Kind: "settings", ID: "settings", To: waiver.Time}); !reflect.DeepEqual(got, []audit.Entry{want}) {
			f.Errorf("got %+v", got)
		}
		var seqs []uint64
		for q := (audit.Query{Limit: 3}); ; {
			page, next, err := audit.List(f.Context(), f.db, q)
			for _, e := range must(page, err) {
				seqs = append(seqs, e.Seq)
			}
			if q.Before = next; next == 0 {
				break
			}
		}
		if !slices.Equal(seqs, []uint64{7, 6, 5, 4, 3, 2, 1}) {
			f.Errorf("the pages hold %v", seqs)
		}
	})
}
