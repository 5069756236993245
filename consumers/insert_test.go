package consumers

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestAnInsertOfManyBlocksIsOnePartAndEndsWithItsContext(t *testing.T) {
	server, err := embedded.StartClickHouse(t.Context(), embedded.Options{Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { _ = server.Close() })
	r := newRig(t, server.DSN(), testengines.SQLite(t))
	r.sql(`CREATE TABLE texts (text String) ENGINE = MergeTree ORDER BY ()`)
	rows := make([]string, 50_001)
	rows[len(rows)-1] = "last"
	check(t, insert(r.ctx, r.warehouse, "texts", slices.Chunk(rows, blockRows), scalar("text", func(s *string) string { return strings.ToUpper(*s) })))
	var count, lasts, parts uint64
	check(t, r.warehouse.QueryRow(r.ctx, `SELECT count(), countIf(text = 'LAST'), uniqExact(_part) FROM texts`).Scan(&count, &lasts, &parts))
	if count != 50_001 || lasts != 1 || parts != 1 {
		t.Fatalf("%d rows, %d of them the last, in %d parts", count, lasts, parts)
	}

	// The server stops reading once the insert has begun, and no socket holds 50 MB.
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	stall := sync.OnceFunc(func() {
		_ = syscall.Kill(server.PID(), syscall.SIGSTOP) // or the insert succeeds, which fails the test
		time.AfterFunc(200*time.Millisecond, cancel)
	})
	long := strings.Repeat("x", 1000)
	err = insert(ctx, r.warehouse, "texts", slices.Chunk(rows, blockRows), scalar("text", func(*string) string { stall(); return long }))
	if check(t, syscall.Kill(server.PID(), syscall.SIGCONT)); !errors.Is(err, context.Canceled) {
		t.Fatalf("an insert into a stalled server gave %v", err)
	}
}
