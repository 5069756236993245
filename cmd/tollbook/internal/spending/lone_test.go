package spending

import (
	"context"
	"testing"

	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestALoneNodeStartsWithWhatWasImportedWhileItWasDown(t *testing.T) {
	r := newRig(t, testengines.SQLite(t), "  ada: {plan: trial, starts: 2025-06-01}\n")
	r.use("ada", r.Now(), 28, nil)
	stop := loop.Start(func(ctx context.Context) { r.Run(ctx, loop.NewTask(r.Logger, "adjusting")) })
	defer stop()
	r.awaitFirstPass(t.Context())
	r.wantLeft("ada", r.standing("ada").Tariff.Allowances[0], "2")
}
