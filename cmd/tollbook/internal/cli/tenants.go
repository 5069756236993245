package cli

import (
	"cmp"
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) tenantsCommand() *cobra.Command {
	o := objectCommands[api.TenantView]{a, "tenant", "contoso", []string{"plan", "timezone", "name", "external_id"}, func(v api.TenantView) (api.State, []cell) {
		var plans []string
		for _, dated := range v.Plan {
			if !dated.From.IsZero() {
				dated.Plan += " from " + dated.From.String()
			}
			plans = append(plans, dated.Plan)
		}
		return v.State, []cell{text(strings.Join(plans, ", ")), text(cmp.Or(v.Timezone, "UTC")), text(v.Name), text(v.ExternalID)}
	}}
	return group("tenants", "Manage tenants", append(o.all(), &cobra.Command{
		Use: "limits ID", Short: "Show a tenant's limits, and what is left of its ceilings", Args: namesOnly(1),
		Example: `  tollbook tenants limits contoso`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			result, err := client.Get[api.TenantLimits](ctx, c, o.path(args[0])+"/limits", nil)
			if err != nil {
				return err
			}
			t := tenantLimitsTable(result.Limits)
			return show(a, result, t, func(p page) {
				p.line("Tenant %s is on plan %s (%s).", text(result.Tenant), text(result.Plan), result.Tier)
				if !result.Active {
					p.line("It is not served today.")
				}
				listing(t, "It has no limits.")(p)
			})
		}),
	})...)
}

// tenantLimitsTable has a row for each limit, or for each that has used some of it.
func tenantLimitsTable(limits []api.TenantLimit) *table {
	t := newTable("scope", "name", "limit", "application", "credential", "used", "remaining", "resets")
	for _, l := range limits {
		add := func(h api.Holder, used, remaining cell) {
			t.add(text(l.Scope), text(l.Name), text(limitText(l.Limit)), text(h.Application), text(h.Credential), used, remaining, instant(l.Resets))
		}
		for _, h := range l.Holders {
			add(h, number(h.Used), number(h.Remaining))
		}
		if l.Used != nil && l.Remaining != nil {
			add(api.Holder{}, number(*l.Used), number(*l.Remaining))
		} else if len(l.Holders) == 0 {
			add(api.Holder{}, cell{numeric: true}, cell{numeric: true})
		}
	}
	return t
}
