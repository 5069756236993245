package cli

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

func voidCommand(conn *connector) *cobra.Command {
	var invoice string
	var void api.Void
	cmd := &cobra.Command{
		Use:   "void --invoice NUMBER --reason TEXT --id KEY [--reissue]",
		Short: "Void an invoice and, if asked, issue it again, once for each --id",
		Long: `Void an invoice and, if asked, issue it again, once for each --id.

The invoice stays readable, but it and its credit notes count for nothing. With --reissue the period is
priced again from today's prices and records. Without it the tenant owes nothing for the period,
until you run this again with --reissue and another --id.`,
		Example: `  tollbook bill void --invoice INV-000012 --reason "Wrong unit price" --id TICKET-512 --reissue`,
		Args:    cobra.NoArgs,
	}
	cmd.Flags().StringVar(&invoice, "invoice", "", "the invoice's `number`")
	cmd.Flags().StringVar(&void.Reason, "reason", "", "why; the tenant can read it")
	cmd.Flags().StringVar(&void.ID, "id", "", "a `key` of your own, such as a ticket's number, which makes a retry safe")
	cmd.Flags().BoolVar(&void.Reissue, "reissue", false, "issue it again, under the next number")
	prices := &choice{"", []string{string(billing.PricesDated), string(billing.PricesLatest)}}
	cmd.Flags().Var(prices, "prices", "whether an edit with no date holds from the day it was made (dated) or for the whole period (latest); a reissue asks if it matters")
	required(cmd, "invoice")
	dryRunFlag(cmd, &void.DryRun, "reason", "id")
	q := boundedWaitFlag(cmd)
	beforeRun(cmd, func([]string) error {
		if void.Prices = billing.Prices(prices.value); void.Prices != "" && !void.Reissue {
			return usageError("--prices is for a reissue; add --reissue")
		}
		return nil
	})
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, _ []string) (billing.VoidResult, error) {
		return send[billing.VoidResult](http.MethodPost, "/invoices/%s/void", q, &void)(ctx, c, []string{invoice})
	}, func(result billing.VoidResult) view { return voidView(&result, void.Reissue) })
}

func voidView(result *billing.VoidResult, reissued bool) view {
	if result.Effect != nil {
		var remarks []string
		for _, n := range result.CreditNotes {
			remarks = append(remarks, fmt.Sprintf("%s, for %s %s, would count for nothing.", n.Number, n.Amount, n.Currency))
		}
		if result.Committed {
			remarks = append(remarks, "The tenant's commitment stands, so a true-up may charge the amount again.")
		}
		return effectView(result.Effect, remarks...)
	}
	rows := newTable("voided", "reissue", "total", "currency")
	for _, inv := range result.Invoices {
		rows.add(text(result.Voided), text(inv.Number), decimal(inv.Total), text(inv.Currency))
	}
	if len(result.Invoices) == 0 {
		rows.add(text(result.Voided), cell{}, cell{}, cell{})
	}
	carried := newTable("name", "amount", "currency")
	for _, l := range result.Carried {
		carried.add(text(l.Name), decimal(l.Amount), text(l.Currency))
	}
	return view{rows: rows, text: func(p page) {
		switch {
		case result.Committed:
			p.line("%s is void, but the tenant's commitment stands, so a true-up may charge the amount again.", result.Voided)
			p.line("To forgive it, add --reissue with another --id, and credit the new invoice.")
		case !reissued:
			p.line("%s is void, and nothing is owed in its place. To issue it again, add --reissue and use another --id.", result.Voided)
		case len(result.Invoices) == 0:
			p.line("%s is void. Priced again, its period has nothing to invoice.", result.Voided)
		default:
			p.line("%s is void.", result.Voided)
		}
		for i := range result.Invoices {
			p.line("")
			printInvoice(p, &result.Invoices[i])
		}
		p.section("These credit notes fell with it, and count for nothing:", creditTable(result.CreditNotes))
		p.section("For the tenant's next invoice:", carried)
	}}
}

// printStanding says whether an invoice is void, what it replaces, and whom it is from and to.
func printStanding(p page, inv *billing.Invoice) {
	printVoid(p, inv.Void, inv.Replaces)
	party := func(role string, of *rules.Party) {
		if of == nil {
			return
		}
		details := append([]string{of.Name}, strings.FieldsFunc(of.Address, func(r rune) bool { return r == '\n' })...)
		if of.TaxID != "" {
			details = append(details, "tax id "+of.TaxID)
		}
		p.line("%s: %s", role, text(strings.Join(details, ", ")))
	}
	party("Seller", inv.Seller)
	party("Buyer", inv.Buyer)
	if inv.PurchaseOrder != "" {
		p.line("Purchase order: %s", text(inv.PurchaseOrder))
	}
	if inv.Seller != nil && !inv.DueDate.IsZero() {
		p.line("Due: %s", inv.DueDate)
	}
}

func printVoid(p page, void *billing.Void, replaces string) {
	if replaces != "" {
		p.line("It replaces %s, which is void.", replaces)
	}
	if void != nil {
		p.line("It is %s: %s", void, text(void.Reason))
	}
}

// markVoid is a document's number, for people.
func markVoid(number string, void bool) cell {
	c := text(number)
	if void {
		c.shown += " (void)"
	}
	return c
}
