package cli

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func billCommand(conn *connector, out *printer) *cobra.Command {
	return group("bill", "Close periods into invoices, and explain them",
		periodsCommand(conn), periodCommand(conn), revenueCommand(conn),
		quoteCommand(out), previewCommand(conn, out), conn.issuing(closeCommand(conn, out)), invoicesCommand(conn, out), explainCommand(conn), statementCommand(conn),
		conn.issuing(creditCommand(conn)), conn.issuing(voidCommand(conn)), pushCommand(conn), exportCommand(conn, out), numbersCommand(conn), confirmCommand(conn))
}

// periodFlags adds --period, and --tenant as a parameter of q.
func periodFlags(cmd *cobra.Command, q query) (period, tenant *string) {
	period = cmd.Flags().String("period", "", "each tenant's period that starts in a `month` such as 2026-11, or the date of a second one")
	tenant = q.flag(cmd, "tenant", "only the tenant of this `name`")
	beforeRun(cmd, func([]string) (err error) {
		if cmd.Flags().Changed("tenant") && *tenant == "" {
			return usageError("--tenant is empty; leave it out to mean every tenant")
		}
		if cmd.Flags().Changed("period") {
			_, err = billing.ParsePeriod(*period)
		}
		return err
	})
	return period, tenant
}

// boundedWaitFlag adds the --wait of a preview or a close.
func boundedWaitFlag(cmd *cobra.Command) query {
	q := query{}
	wait := q.waitFlag(cmd, "how long streams get to deliver what they have written, up to 1h")
	beforeRun(cmd, func([]string) error {
		if *wait < 0 || *wait > time.Hour {
			return usageError("--wait must be from 0s to 1h; to wait longer, run the command again")
		}
		return nil
	})
	return q
}

func previewCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "preview --period MONTH [--config FILE]",
		Short: "Price what has arrived so far, and issue nothing",
		Long: `Price what has arrived so far, and issue nothing.

With --config, it prices the month again under the file's plans and contracts, and shows who would
pay more or less. The month may be open or closed, and the file is not stored.`,
		Example: `  tollbook bill preview --period 2026-11 --tenant contoso
  tollbook bill preview --period 2026-11 --config new-prices.yaml`,
		Args: cobra.NoArgs,
	}
	q := boundedWaitFlag(cmd)
	period, tenant := periodFlags(cmd, q)
	required(cmd, "period")
	other := cmd.Flags().String("config", "", "compare with the prices in this config `file`, which need only have what changes")
	on := q.flag(cmd, "on", "with --config, price every day as the file would price this `date`")
	beforeRun(cmd, func([]string) error {
		if *other == "" && (*on != "" || cmd.Flags().Changed("config")) {
			return usageError("give --config the file with the other prices")
		}
		return nil
	})
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, _ []string) error {
		if *other != "" {
			return comparePrices(ctx, c, out, *period, *other, q)
		}
		response, err := c.Do(ctx, client.Request{Method: http.MethodGet, Path: client.Path("/periods/%s/preview", *period), Query: q.values()})
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		var invoices spilledInvoices
		defer invoices.Close()
		preview, err := readWithInvoices[billing.Preview](response.Body, &invoices)
		if err != nil {
			return err
		}
		err = invoiceOutput[billing.Preview]{
			pages: invoices.pages(nil), inFull: *tenant != "", heading: func(p page) { printPreviewStatus(p, preview, *period) },
			envelope: func([]billing.CreditNote) billing.Preview { return preview },
		}.show(out)
		return cmp.Or(err, incompleteUnless(preview.Complete))
	})
}

func printPreviewStatus(p page, preview billing.Preview, period string) {
	switch {
	case !preview.Provisional:
		p.line("%s is closed, so these are its invoices.", period)
	case !preview.Complete:
		p.line("PROVISIONAL, and the records are INCOMPLETE:")
		printGaps(p, preview.Gaps)
	case !preview.Ended:
		p.line("PROVISIONAL: %s has not ended. Its records are complete so far, and fixed fees are for the whole month.", period)
	default:
		p.line("PROVISIONAL: %s has ended and its records are complete, so it can be closed.", period)
	}
	printDeadLetters(p, preview.DeadLetters)
	printSecondPeriods(p, preview.SecondPeriods, "preview")
	if preview.Provisional && preview.Ended { // the id leaves out tenants whose month is still running
		p.line("To close only at these amounts, give `bill close` the flag --preview %s", preview.ID)
	}
	p.line("")
}

func closeCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "close --period MONTH | --due",
		Short: "Invoice each tenant whose period has ended and is proven complete",
		Long: `Invoice each tenant whose period has ended and is proven complete.

It is safe to retry, to kill, and to run twice at once. It exits 3 while a tenant is left open;
with --due, only if that tenant's month has ended. An invoice cannot be withdrawn, so preview first,
and give the preview's id to --preview.`,
		Example: `  tollbook bill close --period 2026-11 --preview 5f0c1e9a7b3d42c68e1f0a9b7c5d3e21
  tollbook bill close --due --wait 30m`,
		Args: cobra.NoArgs,
	}
	q := boundedWaitFlag(cmd)
	period, tenant := periodFlags(cmd, q)
	due := cmd.Flags().Bool("due", false, "close every period that has ended, oldest first")
	preview := q.flag(cmd, "preview", "the `id` of a preview; if the amounts differ from it, nothing is issued")
	beforeRun(cmd, func([]string) error {
		if *due == (*period != "") {
			return usageError("give either --period, such as --period 2026-11, or --due")
		}
		if cmd.Flags().Changed("preview") && (*preview == "" || *due) {
			return usageError("--preview takes the id that `bill preview` printed, and goes with that --period")
		}
		if *due {
			*period = api.Due
		}
		return nil
	})
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Call[billing.Result](ctx, c, client.Request{
			Method: http.MethodPost, Path: client.Path("/periods/%s/close", *period), Query: q.values("omit_invoices", "true"),
		})
		if err != nil {
			return err
		}
		return showClose(out, result, invoicesOf(ctx, c, out, result, *tenant), *tenant != "")
	})
}

// invoicesOf fetches the invoices of a close's periods, but for the void ones.
func invoicesOf(ctx context.Context, c *client.Client, out *printer, result billing.Result, tenant string) invoicePages {
	return func(yield func(api.InvoicePage, error) bool) {
		for _, period := range result.Periods() {
			for page, err := range listInvoices(ctx, c, out, string(period), tenant) {
				live := slices.DeleteFunc(page.Invoices, func(inv billing.Invoice) bool { return inv.Void != nil })
				if !yield(api.InvoicePage{Invoices: live}, err) {
					return
				}
			}
		}
	}
}

func showClose(out *printer, result billing.Result, pages invoicePages, inFull bool) (err error) {
	if len(result.Tenants) == 0 && out.format.value == "table" {
		err = out.write([]byte("No period is due.\n"))
	} else {
		err = invoiceOutput[billing.Result]{
			pages: pages, inFull: inFull, heading: func(p page) { printCloseStatus(p, result) },
			envelope: func([]billing.CreditNote) billing.Result { return result },
		}.show(out)
	}
	if err != nil {
		return err
	}
	for _, period := range result.Deferred {
		out.say("Late records for %s are not proven yet, so a later close will correct it. See: tollbook verify --period %[1]s", period)
	}
	for _, why := range result.Uncorrected {
		out.say("Late usage is not billed: %s.", why)
	}
	for _, period := range result.Skipped {
		out.say("%s is not due: it is from before the first configuration, and has records only at its edge. To invoice the whole month: tollbook bill close --period %[1]s", period)
	}
	return closeFailure(result)
}

// closeFailure says why a close is not complete, or returns nil.
func closeFailure(result billing.Result) error {
	if result.Complete {
		return nil
	}
	last := slices.MaxFunc(result.Tenants, func(a, b billing.Outcome) int { return a.Ends.Compare(b.Ends) })
	why := string(last.Period) + " has not ended for every tenant; close it again from " + timestamp(last.Ends).shown
	if i := slices.IndexFunc(result.Tenants, func(o billing.Outcome) bool { return o.Status == billing.StatusIncomplete }); i >= 0 {
		why = string(result.Tenants[i].Period) + " cannot close: the books are incomplete"
		if len(result.Gaps) > 0 {
			why += ": " + describeGap(result.Gaps[0])
		}
	}
	return exitError{exitIncomplete, errors.New(why)}
}

// printCloseStatus counts the tenants by status, and names those that are left open.
func printCloseStatus(p page, result billing.Result) {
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
		// With billing days, most tenants' periods are under way whenever those that are due are closed.
		if o.Status == billing.StatusNotEnded && !result.Complete || o.Status == billing.StatusIncomplete {
			open.add(text(o.Tenant), text(o.Period), text(statusText(o.Status)), timestamp(o.Ends))
		}
	}
	for _, g := range groups {
		who := human.Count(listed[g], "tenant")
		if others[g] && listed[g] == 0 {
			who = "every tenant that is not listed"
		}
		p.line("%s %s: %s.", g.period, statusText(g.status), who)
	}
	printGaps(p, result.Gaps)
	printDeadLetters(p, result.DeadLetters)
	printSecondPeriods(p, result.SecondPeriods, "close")
	p.section("Left open:", open)
	p.line("")
}

func printSecondPeriods(p page, periods []billing.Period, command string) {
	for _, period := range periods {
		p.line("Some tenants have a second period in this month: tollbook bill %s --period %s", command, period)
	}
}

func printDeadLetters(p page, n uint64) {
	if n > 0 {
		p.line("NOT BILLED: %s, which may be usage of this period; see `tollbook deadletters list`.", human.Count(n, "dead letter"))
	}
}

func statusText(status billing.Status) string { return strings.ReplaceAll(string(status), "_", " ") }

func invoicesCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List invoices and credit notes; with --tenant, line by line",
		Example: `  tollbook bill list --period 2026-11
  tollbook bill list --tenant contoso`,
		Args: cobra.NoArgs,
	}
	period, tenant := periodFlags(cmd, query{})
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, _ []string) error {
		return showInvoices(out, listInvoices(ctx, c, out, *period, *tenant), *tenant != "")
	})
}

func creditCommand(conn *connector) *cobra.Command {
	var invoice string
	var credit api.Credit
	cmd := &cobra.Command{
		Use:     "credit --invoice NUMBER --amount AMOUNT --reason TEXT --id KEY",
		Short:   "Issue a credit note against an invoice, once for each --id",
		Example: `  tollbook bill credit --invoice INV-000012 --amount 25.00 --reason "Outage on 3 November" --id TICKET-481`,
		Args:    cobra.NoArgs,
	}
	cmd.Flags().StringVar(&invoice, "invoice", "", "the invoice's `number`")
	cmd.Flags().StringVar(&credit.Amount, "amount", "", "the `amount` to take off, in the invoice's currency")
	cmd.Flags().StringVar(&credit.Reason, "reason", "", "why; the tenant can read it")
	cmd.Flags().StringVar(&credit.ID, "id", "", "a `key` of your own, such as a ticket's number, which makes a retry safe")
	required(cmd, "invoice", "amount")
	dryRunFlag(cmd, &credit.DryRun, "reason", "id")
	issue := func(ctx context.Context, c *client.Client, _ []string) (api.CreditReceipt, error) {
		return send[api.CreditReceipt](http.MethodPost, "/invoices/%s/credits", nil, &credit)(ctx, c, []string{invoice})
	}
	return apiCommand(conn, cmd, issue, func(r api.CreditReceipt) view {
		if r.Effect != nil {
			return effectView(r.Effect)
		}
		return view{rows: creditTable([]billing.CreditNote{r.CreditNote})}
	})
}

func numbersCommand(conn *connector) *cobra.Command {
	return apiCommand(conn, &cobra.Command{
		Use:     "numbers",
		Short:   "Show the last numbers of invoices and credit notes, and any restores",
		Example: `  tollbook bill numbers`,
		Args:    cobra.NoArgs,
	}, get[billing.Numbering]("/numbering", nil), numberingView)
}

func confirmCommand(conn *connector) *cobra.Command {
	var last billing.LastNumbers
	cmd := &cobra.Command{
		Use:   "confirm --last-invoice NUMBER --last-credit-note NUMBER",
		Short: "After a restore, confirm the last numbers that were issued",
		Long: `After a restore, confirm the last numbers that were issued.

A backup knows nothing of what was issued after it, so take the numbers from the system that
received the invoices. Numbering goes on after them, and cannot be moved back.`,
		Example: `  tollbook bill confirm --last-invoice INV-000412 --last-credit-note none`,
		Args:    cobra.NoArgs,
	}
	cmd.Flags().StringVar(&last.Invoice, "last-invoice", "", "the `number` of the last invoice that was ever issued, or none")
	cmd.Flags().StringVar(&last.CreditNote, "last-credit-note", "", "the `number` of the last credit note that was ever issued, or none")
	required(cmd, "last-invoice", "last-credit-note")
	return apiCommand(conn, cmd, send[billing.Numbering](http.MethodPost, "/numbering/confirm", nil, &last), numberingView)
}

func numberingView(n billing.Numbering) view {
	series := newTable("series", "last", "witnessed")
	series.add(text("invoices"), text(n.Last.Invoice), text(n.Witnessed.Invoice))
	series.add(text("credit notes"), text(n.Last.CreditNote), text(n.Witnessed.CreditNote))
	restores := newTable("time", "confirmed_by", "issued_and_lost", "cause")
	for _, r := range n.Restores {
		restores.add(timestamp(r.Time), text(r.ConfirmedBy), text(r.LostNumbers()), text(r.Cause))
	}
	v := view{rows: series, text: func(p page) {
		p.table(series)
		p.section("Restores:", restores)
	}}
	if !n.Confirmed {
		v.failure = exitError{exitIncomplete, errors.New("nothing is issued until the last numbers are confirmed; see `tollbook bill confirm --help`")}
	}
	return v
}
