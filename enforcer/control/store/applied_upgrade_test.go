package store_test

import (
	"database/sql"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/testengines"
)

const servedByRelease = `
trusted_proxies: 10.0.0.0/8
anonymous: {plan: free}
shadow_for: 1s
plans: {free: {}, team: {tier: paid}}
tenants:
  contoso: {plan: free, name: Contoso}
  leaver: {plan: free}
rules:
  cap: {limit: {rate: 5, per: 1s}, mode: SHADOW}
`

// onReleasedStore opens a store in which the released binary served that file, and applied
// it with the services mail and spare. The API then gave contoso a plan and an external id,
// made the tenant signup with a key, promoted cap, and turned enforcement off.
func onReleasedStore(t *testing.T, test func(f fixture)) {
	released := fstest.MapFS{}
	for _, path := range must(filepath.Glob("../controldb/migrations/0000[1-4]_*.sql")) {
		released[filepath.Base(path)] = &fstest.MapFile{Data: must(os.ReadFile(path))}
	}
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		if err := migrate.Up(t.Context(), db, "rules", released); err != nil {
			t.Fatal(err)
		}
		must(db.ExecContext(t.Context(), string(must(os.ReadFile("testdata/released.sql")))))
		test(fixture{T: t, db: db}.reopened().reopened())
	})
}

func TestAServerOfTheLastReleaseRestartsOnItsFile(t *testing.T) {
	onReleasedStore(t, func(f fixture) {
		opts := from("tollbook.yaml")
		opts.Serving = true
		f.wantChanges(must(f.Follow(f.Context(), parse(servedByRelease), opts)), 8)
		edited := strings.NewReplacer("  leaver: {plan: free}\n", "", "anonymous: {plan: free}\n", "", "rate: 5", "rate: 6", ", name: Contoso", "").Replace(servedByRelease)
		f.wantChanges(must(f.Follow(f.Context(), parse(edited), opts)), 9,
			"update settings settings v4", "update tenant contoso v3", "update rule cap v3", "delete tenant leaver v2")
		f.wantBody(rules.KindTenant, "contoso", `{"plan":[{"plan":"team"}],"external_id":"cus_1"}`)
		f.wantSettings(`{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"enforce_off":true}`)
		f.wantMode(rules.Enforce)
	})
}

func TestAStoreOfTheLastReleaseKnowsWhatFilesMade(t *testing.T) {
	onReleasedStore(t, func(f fixture) {
		_, err := f.try(strings.Replace(servedByRelease, "contoso: {plan: free", "contoso: {plan: gold", 1), from("tollbook.yaml"))
		f.wantConflict(err, `tenant "contoso", plan`)
		f.wantChanges(f.apply("plans: {free: {}}", from("plan.yaml")), 8)
		f.wantChanges(f.apply(servedByRelease+"services: {mail: {}}", pruning("tollbook.yaml")), 9, "delete service spare v2")
	})
}
