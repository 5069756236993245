package api_test

import (
	"fmt"
	"net/http"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
)

func TestWaitingReportsLeaveConnectionsForOthers(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	admin := siteIn(t, dir)
	db := must(engines.OpenSQLite(filepath.Join(dir, embedded.ControlFile)))
	defer func() { _ = db.Close() }()
	writer := must(db.Begin()) // which every report must wait for

	var reports sync.WaitGroup
	for i := range 64 {
		reports.Go(func() {
			body := fmt.Sprintf(`{"stream":"s%d","name":"n","snapshot":1,"mark":"m"}`, i)
			if a := send(http.MethodPut, fmt.Sprint(admin.admin, "/v1/nodes/s", i), nodeToken, body); a.status != http.StatusOK {
				t.Errorf("a report got %d: %s", a.status, a.body)
			}
		})
	}
	time.Sleep(300 * time.Millisecond) // any that are not yet there only make the read easier
	admin.want(http.StatusOK, "GET /v1/rules", "")
	if err := writer.Rollback(); err != nil {
		t.Error(err)
	}
	reports.Wait()
}
