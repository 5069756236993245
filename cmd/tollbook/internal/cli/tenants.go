package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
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
		Use: "limits ID", Short: "Show a tenant's limits, and what is left of its ceilings", Args: namesOnly(1),
		Example: `  tollbook tenants limits contoso`,
	}, get[api.TenantLimits](o.path()+"/limits", nil), limitsView)
	remove := o.delete()
	remove.Short = "Delete a tenant, and revoke its keys and tokens for good; its invoices and usage stay"
	return group("tenants", "Manage tenants", o.list("external-id"), o.get(), signUpCommand(conn), o.put(), remove, o.versions(), o.rollBack(),
		suspendCommand(conn), resumeCommand(conn), limits, capCommand(conn), termsCommand(conn), planCommand(conn), contractCommand(conn))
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

// limitsView has a row for each limit or, where a limit is per application or credential, for each one that has used some of it.
func limitsView(result api.TenantLimits) view {
	t := newTable("scope", "name", "limit", "application", "credential", "used", "remaining", "resets")
	var notes []string
	for _, l := range result.Limits {
		figure := func(n schemas.Quantity) cell {
			if l.Spend != "" {
				return decimal(price.FormatExact(n, result.Currency))
			}
			return number(n.Whole)
		}
		limit := limitText(l.Limit)
		if zone, err := time.LoadLocation(result.Timezone); err == nil && (l.From.In(zone).Day() != 1 || l.Resets.In(zone).Day() != 1) {
			limit = strings.Replace(limit, "a calendar month", "a billing period", 1)
		}
		add := func(h api.Holder, used, remaining cell) {
			t.add(text(l.Scope), text(l.Name), text(limit), text(h.Application), text(h.Credential), used, remaining, timestamp(l.Resets))
			if !h.Unrecorded.IsZero() {
				notes = append(notes, fmt.Sprintf("%s: used includes %s that gateways may have served whose records were lost, which is not billed",
					path.Join(l.Name, h.Application, h.Credential), h.Unrecorded))
			}
		}
		for _, h := range l.Holders {
			add(h, figure(h.Used), figure(h.Remaining))
		}
		if l.Used != nil && l.Remaining != nil {
			add(api.Holder{Unrecorded: l.Unrecorded}, figure(*l.Used), figure(*l.Remaining))
		} else if len(l.Holders) == 0 {
			add(api.Holder{}, cell{numeric: true}, cell{numeric: true})
		}
	}
	return view{rows: t, after: labelled("note", notes), text: func(p page) {
		p.line("Tenant %s is on plan %s (%s).", text(result.Tenant), text(result.Plan), result.Tier)
		if !result.Active {
			p.line("It is not served today.")
		} else if result.Suspended {
			p.line("It is suspended.")
		}
		if slices.ContainsFunc(result.Limits, func(l api.TenantLimit) bool { return l.Spend != "" }) {
			p.line("Spend is in %s.", result.Currency)
		}
		p.listing(t, "It has no limits.")
	}}
}
