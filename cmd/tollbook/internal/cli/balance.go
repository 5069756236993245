package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func balanceCommand(conn *connector) *cobra.Command {
	return group("balance", "Add to tenants' prepaid balances, and show what is left",
		addGrantCommand(conn), showBalanceCommand(conn), balanceHistoryCommand(conn), listBalancesCommand(conn), revokeGrantCommand(conn))
}

// ofTenant adds a required --tenant, and returns a call that gives fetch the tenant and then more as its arguments.
func ofTenant[T any](cmd *cobra.Command, fetch call[T], more ...*string) call[T] {
	tenant := cmd.Flags().String("tenant", "", "the tenant's `name`")
	required(cmd, "tenant")
	return func(ctx context.Context, c *client.Client, _ []string) (T, error) {
		args := []string{*tenant}
		for _, arg := range more {
			args = append(args, *arg)
		}
		return fetch(ctx, c, args)
	}
}

func addGrantCommand(conn *connector) *cobra.Command {
	var grant api.NewGrant
	cmd := &cobra.Command{
		Use:   "add --tenant NAME --amount AMOUNT --currency CODE --id KEY",
		Short: "Add a grant to a tenant's balance, once for each --id",
		Example: `  tollbook balance add --tenant contoso --amount 50.00 --currency USD --id PAY-1042
  tollbook balance add --tenant contoso --amount 10.00 --currency USD --id trial-contoso --expires 2027-03-15`,
		Args: cobra.NoArgs,
	}
	cmd.Flags().StringVar(&grant.Amount, "amount", "", "the `amount` to add")
	cmd.Flags().StringVar(&grant.Currency, "currency", "", "its currency's `code`, which must be that of the tenant's price")
	cmd.Flags().StringVar(&grant.ID, "id", "", "a `key` of your own, such as a payment's number, which makes a retry safe")
	cmd.Flags().StringVar(&grant.Expires, "expires", "", "a `date`, for that day's start in the tenant's time zone, or an RFC 3339 time")
	cmd.Flags().StringVar(&grant.Reason, "reason", "", "why, for the audit trail")
	required(cmd, "amount", "currency")
	dryRunFlag(cmd, &grant.DryRun, "id")
	var repeated bool
	add := func(ctx context.Context, c *client.Client, args []string) (g api.GrantReceipt, err error) {
		if cmd.Flags().Changed("expires") && grant.Expires == "" {
			return g, usageError("--expires is empty; leave it out for a grant that never expires")
		}
		response, err := c.Do(ctx, client.Request{Method: http.MethodPost, Path: client.Path("/tenants/%s/grants", args...), Body: client.JSON(&grant)})
		if err != nil {
			return g, err
		}
		defer func() { _ = response.Body.Close() }()
		repeated = response.Header.Get(api.RepeatedHeader) == "true"
		err = json.NewDecoder(response.Body).Decode(&g)
		return g, err
	}
	return apiCommand(conn, cmd, ofTenant(cmd, add), func(g api.GrantReceipt) view {
		if g.Effect != nil {
			return effectView(g.Effect)
		}
		v := view{rows: newTable("id", "tenant", "amount", "currency", "added_at", "expires_at").
			add(text(g.ID), text(g.Tenant), decimal(g.Amount), text(g.Currency), timestamp(g.AddedAt), timestamp(g.ExpiresAt))}
		note := func(found bool, remark string) {
			if found {
				v.after = append(v.after, remark)
			}
		}
		note(repeated, "This grant had been added already, so nothing has changed.")
		note(!g.RevokedAt.IsZero(), "It has been taken back. To grant the amount again, use another --id.")
		note(!g.ExpiresAt.IsZero() && !g.ExpiresAt.After(g.AddedAt), "Its expiry is in the past, so it pays only for usage from before then.")
		return v
	})
}

func currencyFlag(cmd *cobra.Command) query {
	q := query{}
	q.flag(cmd, "currency", "the balance's currency `code` (default that of the tenant's price)")
	return q
}

func showBalanceCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "show --tenant NAME",
		Short:   "Show a tenant's balance, its grants, and when it will run out",
		Example: `  tollbook balance show --tenant contoso`,
		Args:    cobra.NoArgs,
	}
	return apiCommand(conn, cmd, ofTenant(cmd, get[billing.BalanceSummary]("/tenants/%s/balance", currencyFlag(cmd))), func(b billing.BalanceSummary) view {
		totals := balanceTable(b)
		v := view{rows: totals, text: func(p page) {
			p.table(totals.only([]string{"tenant", "currency", "granted", "spent", "expired", "revoked", "available"}))
			if !b.RunsOut.IsZero() {
				p.line("\nAt its recent pace of %s %s a day, it runs out at %s.", b.DailySpend, b.Currency, b.RunsOut.Format(time.RFC3339))
			}
			if len(b.Causes) > 0 {
				p.line("\nIt is below 0 because of %s. The next grant pays that first.", billing.CausesText(b.Causes))
			}
			grants := grantTable(b.Grants...)
			p.section("Grants:", grants.only(grants.filled(grants.columns...)))
		}}
		if len(b.OtherCurrencies) > 0 {
			v.after = []string{"This tenant also has a balance in " + strings.Join(b.OtherCurrencies, " and ") + ". Name one with --currency."}
		}
		return v
	})
}

func balanceTable(balances ...billing.BalanceSummary) *table {
	t := newTable("tenant", "currency", "granted", "spent", "expired", "revoked", "available", "daily_spend", "runs_out")
	for _, b := range balances {
		t.add(text(b.Tenant), text(b.Currency), decimal(b.Granted), decimal(b.Spent), decimal(b.Expired), decimal(b.Revoked), decimal(b.Available),
			decimal(b.DailySpend), timestamp(b.RunsOut))
	}
	return t
}

func grantTable(grants ...billing.GrantSummary) *table {
	t := newTable("id", "amount", "spent", "expired", "revoked", "available", "added_at", "expires_at", "revoked_at")
	for _, g := range grants {
		t.add(text(g.ID), decimal(g.Amount), decimal(g.Spent), decimal(g.Expired), decimal(g.Revoked), decimal(g.Available),
			timestamp(g.AddedAt), timestamp(g.ExpiresAt), timestamp(g.RevokedAt))
	}
	return t
}

func balanceHistoryCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "history --tenant NAME",
		Short:   "Show a tenant's balance on each day on which it changed",
		Example: `  tollbook balance history --tenant contoso --format csv`,
		Args:    cobra.NoArgs,
	}
	return apiCommand(conn, cmd, ofTenant(cmd, get[billing.BalanceHistory]("/tenants/%s/balance/history", currencyFlag(cmd))), func(h billing.BalanceHistory) view {
		t := newTable("day", "currency", "granted", "spent", "expired", "revoked", "closing")
		for _, d := range h.Days {
			t.add(text(d.Day), text(h.Currency), decimal(d.Granted), decimal(d.Spent), decimal(d.Expired), decimal(d.Revoked), decimal(d.Closing))
		}
		return view{rows: t, ifEmpty: "The balance has never changed.", caption: "Days are in " + h.Timezone + "."}
	})
}

func listBalancesCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the balances of every tenant that has one",
		Example: `  tollbook balance list --format csv`,
		Args:    cobra.NoArgs,
	}
	q := query{}
	q.flag(cmd, "search", "only the tenants with these `words` in their name, id or external id")
	q.flag(cmd, "sort", "a `column`: id, name, granted, spent or available, after a minus sign for descending order")
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, _ []string) (billing.BalancePage, error) {
		all := billing.BalancePage{Balances: []billing.BalanceSummary{}}
		for after := ""; ; {
			page, err := client.Get[billing.BalancePage](ctx, c, "/balances", q.values("limit", "1000", "after", after))
			all.Balances, all.Unpriced, after = append(all.Balances, page.Balances...), append(all.Unpriced, page.Unpriced...), page.Next
			if err != nil || after == "" {
				all.Unpriced = slices.Compact(slices.Sorted(slices.Values(all.Unpriced))) // in the order of a figure, each page has them all
				return all, err
			}
		}
	}, func(all billing.BalancePage) view {
		return view{rows: balanceTable(all.Balances...), ifEmpty: "No tenant has a balance.", after: labelled("left out", all.Unpriced)}
	})
}

func revokeGrantCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "revoke --tenant NAME --id KEY",
		Short: "Take back the unused part of a grant",
		Long: `Take back the unused part of a grant.

The grant ends at once. The command then waits for gateways to stop and to deliver their records, and says how much was
unused. It exits 3 if some records have not arrived. It is safe to run again, and then gives the latest figure.`,
		Example: `  tollbook balance revoke --tenant contoso --id PAY-1042 --reason "Refunded"`,
		Args:    cobra.NoArgs,
	}
	q := boundedWaitFlag(cmd)
	q.flag(cmd, "reason", "why, for the audit trail")
	q.boolFlag(cmd, "dry-run", dryRunUsage)
	id := cmd.Flags().String("id", "", "the `key` that the grant was added with")
	required(cmd, "id")
	return apiCommand(conn, cmd, ofTenant(cmd, post[billing.Revocation]("/tenants/%s/grants/%s/revoke", q), id), func(r billing.Revocation) view {
		if r.Effect != nil {
			return effectView(r.Effect)
		}
		g := r.Grant
		v := view{rows: grantTable(g), failure: incompleteUnless(r.Complete),
			text: sentence("Took back %s %s of grant %s. The other %s had been spent.", g.Revoked, g.Currency, text(g.ID), g.Spent)}
		if !r.Complete {
			v.after = []string{fmt.Sprintf("The grant has ended, but records may still come that draw on it. Run this again before you refund %s.", g.Revoked)}
		}
		return v
	})
}
