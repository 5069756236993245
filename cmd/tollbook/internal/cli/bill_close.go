package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func (a *app) closeCommand() *cobra.Command {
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
	period, tenant := periodFlags(cmd)
	waitMS := waitFlag(cmd)
	due := cmd.Flags().Bool("due", false, "close every period that has ended, oldest first")
	preview := cmd.Flags().String("preview", "", "the `id` of a preview; if the amounts differ from it, nothing is issued")
	closePeriod := a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Call[billing.Result](ctx, c, client.Request{
			Method: http.MethodPost, Path: client.Path("/periods/%s/close", *period),
			Query: map[string]string{"tenant": *tenant, "wait_ms": waitMS(), "omit_invoices": "true", "preview": *preview},
		})
		if err != nil {
			return incompleteIfRestored(err)
		}
		return a.showClose(result, invoicesOf(ctx, c, result, *tenant), *tenant != "")
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *due == (*period != "") {
			return usageError("give either --period, such as --period 2026-11, or --due")
		}
		if cmd.Flags().Changed("preview") && (*preview == "" || *due) {
			return usageError("--preview takes the id that `bill preview` printed, and goes with that --period")
		}
		if *due {
			*period = api.Due
		}
		return closePeriod(cmd, args)
	}
	return cmd
}

// invoicesOf fetches the invoices of a close's periods.
func invoicesOf(ctx context.Context, c *client.Client, result billing.Result, tenant string) invoicePages {
	periods := map[billing.Period]bool{}
	for _, o := range result.Tenants {
		periods[o.Period] = true
	}
	return func(yield func(api.InvoicePage, error) bool) {
		for _, period := range slices.Sorted(maps.Keys(periods)) {
			for page, err := range listInvoices(ctx, c, string(period), tenant) {
				if !yield(api.InvoicePage{Invoices: page.Invoices}, err) {
					return
				}
			}
		}
	}
}

func (a *app) showClose(result billing.Result, pages invoicePages, inFull bool) (err error) {
	if len(result.Tenants) == 0 && a.format.value == "table" {
		_, err = fmt.Fprintln(a.stdout, "No period is due.")
		err = wrote(err)
	} else {
		err = invoiceOutput[billing.Result]{
			pages: pages, inFull: inFull, heading: func(p page) { p.closed(result) },
			around: func([]billing.CreditNote) billing.Result { return result },
		}.show(a)
	}
	if err != nil {
		return err
	}
	for _, period := range result.Deferred {
		a.say("Late records for %s are not proven yet, so a later close will correct it. See: tollbook verify --period %[1]s", period)
	}
	for _, period := range result.Skipped {
		a.say("%s is not due: it is from before the first configuration, and has records only at its edge. To invoice the whole month: tollbook bill close --period %[1]s", period)
	}
	return leftOpen(result)
}

// leftOpen says why a close is not complete, or returns nil.
func leftOpen(result billing.Result) error {
	if result.Complete {
		return nil
	}
	last := slices.MaxFunc(result.Tenants, func(a, b billing.Outcome) int { return a.Ends.Compare(b.Ends) })
	why := string(last.Period) + " has not ended for every tenant; close it again from " + instant(last.Ends).shown
	if i := slices.IndexFunc(result.Tenants, func(o billing.Outcome) bool { return o.Status == billing.StatusIncomplete }); i >= 0 {
		why = string(result.Tenants[i].Period) + " cannot close: the books are incomplete"
		if len(result.Gaps) > 0 {
			why += ": " + describe(result.Gaps[0])
		}
	}
	return exitError{exitIncomplete, errors.New(why)}
}

// closed counts the tenants by status, and names those that are left open.
func (p page) closed(result billing.Result) {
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
			open.add(text(o.Tenant), text(o.Period), text(words(o.Status)), instant(o.Ends))
		}
	}
	for _, g := range groups {
		who := human.Count(listed[g], "tenant")
		if others[g] && listed[g] == 0 {
			who = "every tenant that is not listed"
		}
		p.line("%s %s: %s.", g.period, words(g.status), who)
	}
	p.gaps(result.Gaps)
	p.section("Left open:", open)
	p.line("")
}
