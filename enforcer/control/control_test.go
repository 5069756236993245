package control_test

import (
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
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
	control.Plane
	db *sql.DB
}

func onBothEngines(t *testing.T, test func(f fixture)) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) { test(fixture{T: t, db: db}.reopened()) })
}

// reopened is another process's view of the same database.
func (f fixture) reopened() fixture {
	f.Plane = must(control.Open(f.Context(), f.db))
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
	return must(f.Rules.Apply(f.Context(), parse(text), opts))
}

func bodies(objects []rules.Object) map[string]string {
	byName := map[string]string{}
	for _, o := range objects {
		byName[string(o.Kind)+" "+o.ID] = string(o.Body)
	}
	return byName
}

// latest returns the newest version of every object, whichever regions have it.
func (f fixture) latest() map[string]string {
	byName := map[string]string{}
	for _, o := range must(f.Rules.Past(f.Context())) {
		name := string(o.Kind) + " " + o.ID
		if byName[name] = string(o.Body); o.Body == nil {
			delete(byName, name)
		}
	}
	return byName
}
