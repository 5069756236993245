package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/client"
)

func statementCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "statement [--period MONTH] [--tenant NAME]",
		Short: "Sum invoices, their credit notes and the corrections that are pending",
		Long: `Sum invoices, their credit notes and the corrections that are pending.

The net is what was invoiced less what was credited, and void invoices count for nothing. A pending
correction is what a tenant's next invoice will charge, or give back, for a closed period.`,
		Example: `  tollbook bill statement --period 2026-11
  tollbook bill statement --tenant contoso`,
		Args: cobra.NoArgs,
	}
	q := query{}
	q.flag(cmd, "period", "only this `month`, such as 2026-11")
	q.flag(cmd, "tenant", "only the tenant of this `name`")
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, _ []string) (billing.Statement, error) {
		return getRecords[billing.Statement](ctx, c, "statement", q.values())
	}, statementView)
}

func statementView(s billing.Statement) view {
	totals := newTable("currency", "invoices", "invoiced", "credited", "net", "pending")
	for _, t := range s.Totals {
		pending := decimal(t.Pending)
		if s.PendingUnknown {
			pending = decimal("")
		}
		totals.add(text(t.Currency), number(t.Invoices), decimal(t.Invoiced), decimal(t.Credited), decimal(t.Net), pending)
	}
	credited := newTable("invoice", "tenant", "total", "credited", "net", "currency")
	for _, n := range s.Credited {
		credited.add(text(n.Invoice), text(n.Tenant), decimal(n.Total), decimal(n.Credited), decimal(n.Net), text(n.Currency))
	}
	pending := newTable("tenant", "period", "amount", "currency")
	for _, c := range s.Pending {
		pending.add(text(c.Tenant), text(c.Period), decimal(c.Amount), text(c.Currency))
	}
	v := view{rows: totals, failure: incompleteUnless(!s.PendingUnknown), text: func(p page) {
		p.listing(totals, "No invoice has been issued.")
		p.section("Credited:", credited)
		p.section("Pending corrections:", pending)
	}}
	if s.PendingUnknown {
		v.after = []string{"The usage could not be read, so pending corrections are left out. The server's log has the cause."}
	}
	return v
}
