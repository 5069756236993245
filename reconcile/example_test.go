package reconcile_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/reconcile"
)

func ExampleRun() {
	var (
		warehouse *books.Warehouse // from books.New
		keeper    *proof.Keeper    // from proof.Open, on that warehouse
	)
	start := time.Date(2026, time.May, 1, 0, 0, 0, 0, time.UTC)
	may := books.Range{FromUS: start.UnixMicro(), ToUS: start.AddDate(0, 1, 0).UnixMicro()}
	report, err := reconcile.Run(context.Background(), warehouse, keeper, may, reconcile.Options{Rows: 10, Wait: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ties out:", report.TiesOut())
	for _, row := range report.Overshoot.Rows {
		fmt.Printf("%s, %s: %.1f%% over at worst\n", row.Tenant, row.Policy, 100*row.Max)
	}
}
