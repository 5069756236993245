package billing_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/store"
)

func ExampleLedger_Close() {
	var (
		control   *sql.DB          // the control store
		warehouse *books.Warehouse // from books.New
		keeper    *proof.Keeper    // from proof.Open, on both
		config    *store.Store     // from control.Open, on the control store
	)
	ctx := context.Background()
	ledger, err := billing.Open(ctx, control, warehouse, keeper, config, billing.Options{})
	if err != nil {
		log.Fatal(err)
	}
	result, err := ledger.Close(ctx, billing.CloseRequest{Period: "2026-05", Actor: "month-end", Wait: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	for _, invoice := range result.Invoices {
		fmt.Println(invoice.Number, invoice.Tenant, invoice.Total, invoice.Currency)
	}
	if !result.Complete {
		fmt.Println("some tenants are still open; close again later:", result.Gaps)
	}
}
