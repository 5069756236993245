package cli

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) billCommand() *cobra.Command {
	return group("bill", "Close periods into invoices, and explain them",
		a.quoteCommand(), a.previewCommand(), a.closeCommand(), a.invoicesCommand(), a.explainCommand(), a.creditCommand(), a.exportCommand(),
		a.numbersCommand(), a.confirmCommand())
}

// periodFlags adds --period and --tenant, and checks the period before any engine starts.
func periodFlags(cmd *cobra.Command) (period, tenant *string) {
	period = cmd.Flags().String("period", "", "a `month` such as 2026-11, in each tenant's time zone")
	tenant = cmd.Flags().String("tenant", "", "only the tenant of this `name`")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if cmd.Flags().Changed("tenant") && *tenant == "" {
			return usageError("--tenant is empty; leave it out to mean every tenant")
		}
		if cmd.Flags().Changed("period") {
			_, err = billing.ParsePeriod(*period)
		}
		return err
	}
	return period, tenant
}

// waitFlag adds --wait to a command that has [periodFlags], and returns what gives its query parameter.
func waitFlag(cmd *cobra.Command) func() string {
	wait := cmd.Flags().Duration("wait", 10*time.Second, "how long streams get to deliver what they have written, up to 1h")
	checkPeriod := cmd.PreRunE
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		if *wait < 0 || *wait > time.Hour {
			return usageError("--wait must be from 0s to 1h; to wait longer, run the command again")
		}
		return checkPeriod(cmd, args)
	}
	return func() string { return strconv.FormatInt(wait.Milliseconds(), 10) }
}

func (a *app) previewCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "preview --period MONTH",
		Short:   "Price what has arrived so far, and issue nothing",
		Example: `  tollbook bill preview --period 2026-11 --tenant contoso`,
		Args:    cobra.NoArgs,
	}
	period, tenant := periodFlags(cmd)
	waitMS := waitFlag(cmd)
	required(cmd, "period")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		preview, err := client.Get[billing.Preview](ctx, c, client.Path("/periods/%s/preview", *period), map[string]string{"tenant": *tenant, "wait_ms": waitMS()})
		if err != nil {
			return err
		}
		pages := onePage(preview.Invoices, nil)
		preview.Invoices = []billing.Invoice{}
		err = invoiceOutput[billing.Preview]{
			pages: pages, inFull: *tenant != "", heading: func(p page) { p.previewed(preview, *period) },
			around: func([]billing.CreditNote) billing.Preview { return preview },
		}.show(a)
		if err != nil || preview.Complete {
			return err
		}
		return errIncomplete
	})
	return cmd
}

func (p page) previewed(preview billing.Preview, period string) {
	switch {
	case !preview.Provisional:
		p.line("%s is closed, so these are its invoices.", period)
	case !preview.Complete:
		p.line("PROVISIONAL, and the records are INCOMPLETE:")
		p.gaps(preview.Gaps)
	case !preview.Ended:
		p.line("PROVISIONAL: %s has not ended. Its records are complete so far, and fixed fees are for the whole month.", period)
	default:
		p.line("PROVISIONAL: %s has ended and its records are complete, so it can be closed.", period)
	}
	if preview.Provisional {
		p.line("To close only at these amounts, give `bill close` the flag --preview %s", preview.ID)
	}
	p.line("")
}

func (a *app) invoicesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List invoices and credit notes; with --tenant, line by line",
		Example: `  tollbook bill list --period 2026-11
  tollbook bill list --tenant contoso`,
		Args: cobra.NoArgs,
	}
	period, tenant := periodFlags(cmd)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		return a.showInvoices(listInvoices(ctx, c, *period, *tenant), *tenant != "")
	})
	return cmd
}

func (a *app) showInvoices(pages invoicePages, inFull bool) error {
	return invoiceOutput[api.InvoicePage]{pages: pages, inFull: inFull, around: func(credits []billing.CreditNote) api.InvoicePage {
		return api.InvoicePage{Invoices: []billing.Invoice{}, CreditNotes: credits}
	}}.show(a)
}

func (a *app) creditCommand() *cobra.Command {
	var invoice string
	var credit api.Credit
	cmd := &cobra.Command{
		Use:     "credit --invoice NUMBER --amount AMOUNT --reason TEXT --id KEY",
		Short:   "Issue a credit note against an invoice, once for each --id",
		Example: `  tollbook bill credit --invoice INV-000012 --amount 25.00 --reason "Outage on 3 November" --id TICKET-481`,
		Args:    cobra.NoArgs,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			note, err := client.Call[billing.CreditNote](ctx, c, client.Request{
				Method: http.MethodPost, Path: client.Path("/invoices/%s/credits", invoice), Body: client.JSON(credit),
			})
			if err != nil {
				return incompleteIfRestored(err)
			}
			t := creditTable([]billing.CreditNote{note})
			return show(a, note, t, func(p page) { p.table(t) })
		}),
	}
	cmd.Flags().StringVar(&invoice, "invoice", "", "the invoice's `number`")
	cmd.Flags().StringVar(&credit.Amount, "amount", "", "the `amount` to take off, in the invoice's currency")
	cmd.Flags().StringVar(&credit.Reason, "reason", "", "why; the tenant can read it")
	cmd.Flags().StringVar(&credit.ID, "id", "", "a `key` of your own, such as a ticket's number, which makes a retry safe")
	required(cmd, "invoice", "amount", "reason", "id")
	return cmd
}
