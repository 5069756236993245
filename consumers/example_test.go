package consumers_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
)

// Prove a month before trusting its totals.
func Example() {
	var (
		warehouse driver.Conn // from clickhouse.Open
		control   *sql.DB     // SQLite or PostgreSQL
	)
	ctx := context.Background()
	books, err := consumers.Open(ctx, warehouse, control, consumers.Options{})
	if err != nil {
		log.Fatal(err)
	}
	start := time.Date(2026, time.May, 1, 0, 0, 0, 0, time.UTC)
	may := consumers.Range{FromUS: start.UnixMicro(), ToUS: start.AddDate(0, 1, 0).UnixMicro()}

	proof, err := books.Prove(ctx, may, time.Minute)
	if err != nil {
		log.Fatal(err)
	}
	if !proof.Complete {
		for _, gap := range proof.Gaps {
			fmt.Printf("%s: stream %s, from seq %d: %s\n", gap.Cause, gap.Stream, gap.FromSeq, gap.Detail)
		}
		return
	}
	rows, err := books.Usage(ctx, consumers.UsageQuery{Filter: consumers.Filter{Range: may}, By: []string{"tenant"}})
	if err != nil {
		log.Fatal(err)
	}
	for _, row := range rows {
		fmt.Println(row.Get("tenant"), row.Billable.Units)
	}
}
