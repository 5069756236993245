package cli

import (
	"cmp"
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func tenantsCommand(conn *connector) *cobra.Command {
	o := objectKind[api.TenantView]{conn, "tenant", "contoso", []string{"plan", "timezone", "name", "external_id"}, func(v api.TenantView) (api.State, []cell) {
		plan := text(plansText(v.Plan))
		if v.Suspended {
			plan.shown += " (suspended)"
		}
		return v.State, []cell{plan, text(cmp.Or(v.Timezone, "UTC")), text(v.Name), text(v.ExternalID)}
	}}
	limits := apiCommand(conn, &cobra.Command{
		Use: "limits ID", Short: "Show every limit that applies to a tenant, and what is left of each", Args: namesOnly(1),
		Example: `  tollbook tenants limits contoso`,
	}, get[api.TenantLimits](o.path()+"/limits", nil), limitsView)
	remove := o.delete()
	remove.Short = "Delete a tenant, and revoke its keys and tokens for good; its invoices and usage stay"
	return group("tenants", "Manage tenants", o.list("external-id"), findTenantsCommand(conn), attentionCommand(conn), o.get(), signUpCommand(conn), o.put(), remove, o.versions(), o.rollBack(),
		suspendCommand(conn), resumeCommand(conn), limits, spendCommand(conn), capCommand(conn), termsCommand(conn), planCommand(conn), contractCommand(conn))
}

func capCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "cap ID (--spend AMOUNT | --remove)", Short: "Set or remove the monthly spend limit that a tenant chooses itself", Args: namesOnly(1),
		Example: `  tollbook tenants cap contoso --spend 100.00
  tollbook tenants cap contoso --remove`,
	}
	var request api.CapRequest
	cmd.Flags().StringVar(&request.Spend, "spend", "", "the `amount` that a month's usage may cost, in the currency of the tenant's price")
	remove, reason := cmd.Flags().Bool("remove", false, "remove the cap, so that only the plan's limits hold"), reasonFlag(cmd)
	beforeRun(cmd, func([]string) error {
		if *remove == (request.Spend != "") {
			return usageError("give either --spend or --remove")
		}
		return nil
	})
	change := func(ctx context.Context, c *client.Client, args []string) (api.CapReceipt, error) {
		if *remove {
			return send[api.CapReceipt, struct{}](http.MethodDelete, "/tenants/%s/cap", reason, nil)(ctx, c, args)
		}
		return send[api.CapReceipt](http.MethodPut, "/tenants/%s/cap", reason, &request)(ctx, c, args)
	}
	return apiCommand(conn, cmd, change, func(done api.CapReceipt) view {
		t := newTable("tenant", "currency", "own_cap", "plan_cap", "snapshot").
			add(text(done.Tenant), text(done.Currency), decimal(string(done.OwnCap)), decimal(string(done.PlanCap)), text(done.Snapshot))
		if done.OwnCap == "" {
			return view{rows: t, text: sentence("Tenant %s has no cap of its own.", text(done.Tenant))}
		}
		return view{rows: t, text: sentence("Tenant %s may spend %s %s a month.", text(done.Tenant), done.OwnCap, done.Currency)}
	})
}
