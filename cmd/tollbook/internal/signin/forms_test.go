package signin_test

import (
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestAFormIsCarriedOutOnceWhicheverProcessesGetIt(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		ctx, now := t.Context(), time.Date(2026, 3, 10, 9, 0, 0, 0, time.UTC)
		issued := must(control.Open(ctx, db)).Tokens
		processes := []*signin.Store{must(signin.Open(ctx, db, issued, "secret")), must(signin.Open(ctx, db, issued, "secret"))}
		errRefused := errors.New("refused")
		if _, err := processes[0].Once(ctx, "session", "form", now, func() ([]byte, error) { return nil, errRefused }); !errors.Is(err, errRefused) {
			t.Fatalf("a refused form gives %v", err)
		}

		var keys atomic.Int64
		makeKey := func() ([]byte, error) { return fmt.Append(nil, "the new key ", keys.Add(1)), nil }
		var sending sync.WaitGroup
		for i := range 8 {
			sending.Go(func() {
				if got, err := processes[i%2].Once(ctx, "session", "form", now, makeKey); string(got) != "the new key 1" {
					t.Errorf("sending %d gets %q, %v", i, got, err)
				}
			})
		}
		sending.Wait()
		var stored string
		must(0, db.QueryRowContext(ctx, `SELECT answer FROM signin_forms`).Scan(&stored))
		if decoded := must(base64.StdEncoding.DecodeString(stored)); strings.Contains(string(decoded), "new key") {
			t.Errorf("the store has %q", decoded)
		}
		if got := must(processes[0].Once(ctx, "another session", "form", now, makeKey)); string(got) != "the new key 2" {
			t.Errorf("another session gets %q", got)
		}
	})
}
