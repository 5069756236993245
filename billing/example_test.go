package billing_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/control/store"
)

func ExampleLedger_Close() {
	var (
		control *sql.DB          // the control store
		books   *consumers.Books // from consumers.Open, on that store
		config  *store.Store     // from store.Open, on the same
	)
	ctx := context.Background()
	ledger, err := billing.Open(ctx, control, books, config, billing.Options{})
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
