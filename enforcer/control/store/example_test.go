package store_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/engines"
)

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "tollbook"))
	defer func() { _ = os.RemoveAll(dir) }()
	db := must(engines.OpenSQLite(filepath.Join(dir, "control.db")))
	defer func() { _ = db.Close() }()
	config := must(control.Open(ctx, db)).Rules

	cfg := rules.Default()
	cfg.Rules = map[string]rules.Rule{"everyone": {Limit: rules.Limit{Rate: 100, Per: "1s"}, Mode: rules.Enforce}}
	applied := must(config.Apply(ctx, cfg, store.Options{Actor: "ci", Now: time.Now()}))
	fmt.Println(applied.Snapshot, applied.Changes[0].Action, string(applied.Changes[0].After))

	promoted := must(config.Promote(ctx, "everyone", store.Options{Actor: "ci", Now: time.Now().Add(time.Hour)}))
	fmt.Println(promoted.Snapshot, promoted.Changes[0].Action, string(promoted.Changes[0].After))
	// Output:
	// 2 create {"scope":{},"limit":{"rate":100,"per":"1s"},"mode":"SHADOW"}
	// 3 promote {"scope":{},"limit":{"rate":100,"per":"1s"},"mode":"ENFORCE"}
}
