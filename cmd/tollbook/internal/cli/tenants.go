package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func tenantsCommand(conn *connector) *cobra.Command {
	o := objectKind[api.TenantView]{conn, "tenant", "contoso", []string{"plan", "timezone", "name", "external_id"}, func(v api.TenantView) (api.State, []cell) {
		var plans []string
		for _, dated := range v.Plan {
			if !dated.From.IsZero() {
				dated.Plan += " from " + dated.From.String()
			}
			plans = append(plans, dated.Plan)
		}
		return v.State, []cell{text(strings.Join(plans, ", ")), text(cmp.Or(v.Timezone, "UTC")), text(v.Name), text(v.ExternalID)}
	}}
	limits := apiCommand(conn, &cobra.Command{
		Use: "limits ID", Short: "Show a tenant's limits, and what is left of its ceilings", Args: namesOnly(1),
		Example: `  tollbook tenants limits contoso`,
	}, get[api.TenantLimits](o.path()+"/limits", nil), limitsView)
	return group("tenants", "Manage tenants", append(o.commands(), limits, capCommand(conn))...)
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
		add := func(h api.Holder, used, remaining cell) {
			t.add(text(l.Scope), text(l.Name), text(limitText(l.Limit)), text(h.Application), text(h.Credential), used, remaining, timestamp(l.Resets))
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
		}
		if slices.ContainsFunc(result.Limits, func(l api.TenantLimit) bool { return l.Spend != "" }) {
			p.line("Spend is in %s.", result.Currency)
		}
		p.listing(t, "It has no limits.")
	}}
}

const applicationPath = "/tenants/%s/applications/%s"

func keysCommand(conn *connector, out *printer) *cobra.Command {
	return group("keys", "Manage tenants' API keys", createKeyCommand(conn), listKeysCommand(conn, out), revokeKeyCommand(conn), deleteKeyCommand(conn))
}

func tenantFlag(cmd *cobra.Command) *string {
	tenant := cmd.Flags().String("tenant", "", "the tenant's `name`")
	beforeRun(cmd, func([]string) error {
		if *tenant == "" {
			return usageError("name the tenant with --tenant")
		}
		return nil
	})
	return tenant
}

func createKeyCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "create --tenant T", Short: "Make an API key, and show it once", Args: cobra.NoArgs,
		Example: `  tollbook keys create --tenant contoso --application web --name web-2`,
	}
	tenant, reason := tenantFlag(cmd), reasonFlag(cmd)
	application := cmd.Flags().String("application", "", "the `name` of its application, which is made if need be (default \"default\")")
	var request api.KeyRequest
	cmd.Flags().StringVar(&request.Name, "name", "", "the credential's `name`; by default one is made up")
	create := func(ctx context.Context, c *client.Client, _ []string) (api.NewKey, error) {
		return send[api.NewKey](http.MethodPost, applicationPath+"/keys", reason, &request)(ctx, c, []string{*tenant, cmp.Or(*application, rules.DefaultName)})
	}
	return apiCommand(conn, cmd, create, func(made api.NewKey) view { return secretView("key", made.ID, made.Key, made.Notices) })
}

func listKeysCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use: "list --tenant T", Short: "List a tenant's credentials", Args: cobra.NoArgs,
		Example: `  tollbook keys list --tenant contoso`,
	}
	tenant := tenantFlag(cmd)
	fetch := func(ctx context.Context, c *client.Client, _ []string) (api.Page[api.CredentialView], error) {
		all := api.Page[api.CredentialView]{Items: []api.CredentialView{}}
		applications, err := everyPage[api.ApplicationView](ctx, c, client.Path("/tenants/%s/applications", *tenant))
		if err != nil {
			return all, err
		}
		for _, application := range applications {
			credentials, err := everyPage[api.CredentialView](ctx, c, client.Path(applicationPath+"/credentials", namesIn(application.ID)...))
			if err != nil {
				return all, err
			}
			all.Items = append(all.Items, credentials...)
			if len(credentials) == 0 {
				out.say("note: application %s has no credentials", printable(application.ID))
			}
		}
		return all, nil
	}
	return apiCommand(conn, cmd, fetch, func(all api.Page[api.CredentialView]) view {
		t := newTable("id", "version", "key_sha256", "cidr")
		for _, v := range all.Items {
			network, _ := v.CIDR.MarshalText() // never fails, and is empty for none
			t.add(text(v.ID), number(v.Version), text(v.KeySHA256), text(string(network)))
		}
		return view{rows: t, ifEmpty: "The tenant has no credentials."}
	})
}

// namesIn splits an application's or a credential's id. A name that is not escaped is taken as it is.
func namesIn(id string) []string {
	names := strings.Split(id, "/")
	for i, escaped := range names {
		if name, err := url.PathUnescape(escaped); err == nil {
			names[i] = name
		}
	}
	return names
}

func revokeKeyCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "revoke TENANT/APPLICATION/NAME", Short: "Revoke an API key, for good",
		Example: `  tollbook keys revoke contoso/web/web-2 --reason leaked`,
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
			// The error leaves the argument out, in case the user gave the key itself.
			if names := namesIn(args[0]); len(names) != 3 || slices.Contains(names, "") {
				return errors.New("give the credential's id as `keys list` shows it, such as contoso/web/web-1")
			}
			return nil
		}),
	}
	reason := reasonFlag(cmd)
	revoke := func(ctx context.Context, c *client.Client, args []string) (api.Revocation, error) {
		return post[api.Revocation](applicationPath+"/credentials/%s/revoke", reason)(ctx, c, namesIn(args[0]))
	}
	return apiCommand(conn, cmd, revoke, func(done api.Revocation) view {
		t := newTable("id", "snapshot", "already").add(text(done.ID), text(done.Snapshot), boolean(done.Already))
		if done.Already {
			return view{rows: t, text: sentence("The key of %s had been revoked already.", text(done.ID))}
		}
		return view{rows: t, text: sentence("The key of %s is revoked for good, from snapshot %s.", text(done.ID), done.Snapshot)}
	})
}

func deleteKeyCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "delete TENANT/APPLICATION[/NAME]", Short: "Delete a credential, or an application that has none; this is no revocation",
		Example: `  tollbook keys delete contoso/web/office`,
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
			if names := namesIn(args[0]); len(names) < 2 || len(names) > 3 || slices.Contains(names, "") {
				return errors.New("give an id such as contoso/web/web-1, or contoso/web for the application")
			}
			return nil
		}),
	}
	w := writeFlags(cmd, false)
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, args []string) (api.Receipt, error) {
		path, names := applicationPath, namesIn(args[0])
		if len(names) == 3 {
			path += "/credentials/%s"
		}
		return w.call(http.MethodDelete, path, "", false)(ctx, c, names)
	}, receiptView)
}
