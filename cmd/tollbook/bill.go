package main

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) billCommand() *cobra.Command {
	return group("bill", "Close periods into invoices, and explain them",
		a.quoteCommand(), a.previewCommand(), a.closeCommand(), a.invoicesCommand(), a.explainCommand(), a.creditCommand(), a.exportCommand())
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
	_ = cmd.MarkFlagRequired("period") // it fails only for a flag that does not exist
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		preview, err := client.Get[billing.Preview](ctx, c, client.Path("/v1/periods/%s/preview", *period), map[string]string{"tenant": *tenant, "wait_ms": waitMS()})
		if err != nil {
			return err
		}
		err = show(a, preview, invoiceRows(preview.Invoices, nil), func(p page) {
			switch {
			case !preview.Provisional:
				p.line("%s is closed, so these are its invoices.", *period)
			case !preview.Complete:
				p.line("PROVISIONAL, and the records are INCOMPLETE:")
				p.gaps(preview.Gaps)
			case !preview.Ended:
				p.line("PROVISIONAL: %s has not ended. Its records are complete so far, and fixed fees are for the whole month.", *period)
			default:
				p.line("PROVISIONAL: %s has ended and its records are complete, so it can be closed.", *period)
			}
			p.line("")
			p.invoices(preview.Invoices, nil, *tenant != "")
		})
		if err != nil || preview.Complete {
			return err
		}
		return errIncomplete
	})
	return cmd
}

func (a *app) closeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "close --period MONTH | --due",
		Short: "Invoice each tenant whose period has ended and is proven complete",
		Long: `Invoice each tenant whose period has ended and is proven complete.

It is safe to retry, to kill, and to run twice at once. It exits 3 while a tenant is left open;
with --due, only if that tenant's month has ended. An invoice cannot be withdrawn, so preview first.`,
		Example: `  tollbook bill close --period 2026-11
  tollbook bill close --due --wait 30m`,
		Args: cobra.NoArgs,
	}
	period, tenant := periodFlags(cmd)
	waitMS := waitFlag(cmd)
	due := cmd.Flags().Bool("due", false, "close every period that has ended, oldest first")
	closePeriod := a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Call[billing.Result](ctx, c, client.Request{
			Method: http.MethodPost, Path: client.Path("/v1/periods/%s/close", *period), Query: map[string]string{"tenant": *tenant, "wait_ms": waitMS()},
		})
		if err != nil {
			return err
		}
		if err := show(a, result, invoiceRows(result.Invoices, nil), func(p page) { p.closed(result, *tenant != "") }); err != nil {
			return err
		}
		for _, period := range result.Deferred {
			a.say("Late records for %s are not proven yet, so a later close will correct it. See: tollbook verify --period %[1]s", period)
		}
		for _, period := range result.Skipped {
			a.say("%s is not due: it is from before the first configuration, and has records only at its edge. To invoice the whole month: tollbook bill close --period %[1]s", period)
		}
		return leftOpen(result)
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *due == (*period != "") {
			return usageError("give either --period, such as --period 2026-11, or --due")
		}
		if *due {
			*period = api.Due
		}
		return closePeriod(cmd, args)
	}
	return cmd
}

// leftOpen says why a close is not complete, or returns nil.
func leftOpen(result billing.Result) error {
	if result.Complete {
		return nil
	}
	last := slices.MaxFunc(result.Tenants, func(a, b billing.Outcome) int { return a.Ends.Compare(b.Ends) })
	why := string(last.Period) + " has not ended for every tenant; close it again from " + moment(last.Ends.UnixMicro()).shown
	if i := slices.IndexFunc(result.Tenants, func(o billing.Outcome) bool { return o.Status == billing.StatusIncomplete }); i >= 0 {
		why = string(result.Tenants[i].Period) + " cannot close: the books are incomplete"
		if len(result.Gaps) > 0 {
			why += ": " + describe(result.Gaps[0])
		}
	}
	return exitError{exitIncomplete, errors.New(why)}
}

// closed counts the tenants by status, names those that are left open, and lists the invoices.
func (p page) closed(result billing.Result, inFull bool) {
	if len(result.Tenants) == 0 {
		p.line("No period is due.")
		return
	}
	type group struct {
		period billing.Period
		status billing.Status
	}
	var groups []group
	listed, others := map[group]int{}, map[group]bool{}
	open := newTable("tenant", "period", "status", "ends")
	for _, o := range result.Tenants {
		g := group{o.Period, o.Status}
		if !slices.Contains(groups, g) {
			groups = append(groups, g)
		}
		if o.Tenant == billing.Others {
			others[g], o.Tenant = true, "(unlisted)"
		} else {
			listed[g]++
		}
		if o.Status == billing.StatusNotEnded || o.Status == billing.StatusIncomplete {
			open.add(text(o.Tenant), text(o.Period), text(words(o.Status)), moment(o.Ends.UnixMicro()))
		}
	}
	for _, g := range groups {
		who := count(listed[g], "tenant")
		if others[g] && listed[g] == 0 {
			who = "every tenant that is not listed"
		}
		p.line("%s %s: %s.", g.period, words(g.status), who)
	}
	p.gaps(result.Gaps)
	p.section("Left open:", open)
	p.line("")
	p.invoices(result.Invoices, nil, inFull)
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
		all := api.InvoicePage{Invoices: []billing.Invoice{}, CreditNotes: []billing.CreditNote{}}
		for more := true; more; more = all.Next != "" {
			next, err := getRecords[api.InvoicePage](ctx, c, "invoices", map[string]string{
				"period": *period, "tenant": *tenant, "limit": strconv.Itoa(api.MaxInvoices), "after": all.Next,
			})
			if err != nil {
				return err
			}
			all.Invoices, all.CreditNotes, all.Next = append(all.Invoices, next.Invoices...), append(all.CreditNotes, next.CreditNotes...), next.Next
		}
		return show(a, all, invoiceRows(all.Invoices, all.CreditNotes), func(p page) { p.invoices(all.Invoices, all.CreditNotes, *tenant != "") })
	})
	return cmd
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
				Method: http.MethodPost, Path: client.Path("/v1/invoices/%s/credits", invoice), Body: client.JSON(credit),
			})
			if err != nil {
				return err
			}
			t := creditTable([]billing.CreditNote{note})
			return show(a, note, t, func(p page) { p.table(t) })
		}),
	}
	cmd.Flags().StringVar(&invoice, "invoice", "", "the invoice's `number`")
	cmd.Flags().StringVar(&credit.Amount, "amount", "", "the `amount` to take off, in the invoice's currency")
	cmd.Flags().StringVar(&credit.Reason, "reason", "", "why; the tenant can read it")
	cmd.Flags().StringVar(&credit.ID, "id", "", "a `key` of your own, such as a ticket's number, which makes a retry safe")
	for _, name := range []string{"invoice", "amount", "reason", "id"} {
		_ = cmd.MarkFlagRequired(name) // it fails only for a flag that does not exist
	}
	return cmd
}
