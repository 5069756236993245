package cli

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

// These commands give access to the admin API and the portal, and show what was done with it.

func tokensCommand(conn *connector) *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List tokens by name", Args: cobra.NoArgs,
		Example: `  tollbook tokens list`,
	}
	revoke := &cobra.Command{
		Use: "revoke NAME", Short: "End a token at once", Args: namesOnly(1),
		Example: `  tollbook tokens revoke directory-ci`,
	}
	return group("tokens", "Manage the admin API's tokens", createTokenCommand(conn),
		apiCommand(conn, list, get[api.Page[tokens.Token]]("/tokens", pageFlags(list, query{})), func(result api.Page[tokens.Token]) view {
			return view{rows: tokenTable(result.Items...), ifEmpty: "No token has been made.", next: result.Next}
		}),
		apiCommand(conn, revoke, post[tokens.Token]("/tokens/%s/revoke", reasonFlag(revoke)), func(token tokens.Token) view {
			return view{rows: tokenTable(token)}
		}))
}

func createTokenCommand(conn *connector) *cobra.Command {
	var grant tokens.Grant
	role := choice{"", []string{"admin", "owner", "finance", "ingest", "node", "tenant", "provisioner"}}
	cmd := &cobra.Command{
		Use: "create --role ROLE", Short: "Make a token for the admin API, and show it once", Args: cobra.NoArgs,
		Example: `  tollbook tokens create --role owner --service directory --name directory-ci
  tollbook tokens create --role tenant --tenant contoso --format json
  tollbook tokens create --role provisioner --plan free --name sign-up`,
	}
	cmd.Flags().Var(&role, "role", "what the token may do")
	cmd.Flags().StringVar(&grant.Name, "name", "", "its `name` in the audit trail; by default one is made up")
	cmd.Flags().StringArrayVar(&grant.Services, "service", nil, "the `name` of an owner's service; repeat it for more")
	cmd.Flags().StringVar(&grant.Tenant, "tenant", "", "the `name` of a tenant token's tenant")
	cmd.Flags().StringArrayVar(&grant.Plans, "plan", nil, "the `name` of a plan that a provisioner may give; repeat it for more, or leave it out for any")
	required(cmd, "role")
	beforeRun(cmd, func([]string) error {
		grant.Role = tokens.Role(role.value)
		return nil
	})
	return apiCommand(conn, cmd, send[api.NewToken](http.MethodPost, "/tokens", reasonFlag(cmd), &grant), func(made api.NewToken) view {
		return secretView("token", made.Name, made.Secret, made.Notices)
	})
}

func tokenTable(list ...tokens.Token) *table {
	t := newTable("name", "role", "services", "tenant", "created", "revoked", "plans")
	for _, token := range list {
		t.add(text(token.Name), text(token.Role), text(strings.Join(token.Services, ",")), text(token.Tenant), timestamp(token.Created), timestamp(token.Revoked),
			text(strings.Join(token.Plans, ",")))
	}
	return t
}

func portalCommand(conn *connector) *cobra.Command {
	link := &cobra.Command{
		Use: "link", Short: "Print a short-lived link that signs in to the portal", Args: cobra.NoArgs,
		Long: `Print a short-lived link that signs in to the portal.

Whoever opens it is the tenant that --tenant names or, without that, has your own token's role.`,
		Example: `  tollbook portal link
  tollbook portal link --tenant contoso --for 1h`,
	}
	tenant := link.Flags().String("tenant", "", "the `name` of the tenant to sign in as")
	keys := link.Flags().Bool("keys", false, "let the tenant change its keys, if its plan has own_keys")
	life := link.Flags().Duration("for", 5*time.Minute, "how long the link lasts")
	create := func(ctx context.Context, c *client.Client, _ []string) (api.Link, error) {
		if *life < time.Second || *life > signin.MaxLinkLife {
			return api.Link{}, usageError("--for takes 1s to 24h, not %v", *life)
		}
		r := client.Request{Method: http.MethodPost, Path: "/links", Query: map[string]string{"seconds": strconv.Itoa(int(life.Seconds()))}}
		switch {
		case *tenant != "":
			r.Path = client.Path("/tenants/%s/links", *tenant)
			if *keys {
				r.Query["keys"] = "true"
			}
		case *keys:
			return api.Link{}, usageError("--keys needs --tenant")
		case link.Flags().Changed("tenant"): // an unset variable must not hand a tenant the admin's link
			return api.Link{}, usageError("--tenant is empty; leave it out for a link with your own role")
		}
		return client.Call[api.Link](ctx, c, r)
	}
	return group("portal", "Sign in to the portal", apiCommand(conn, link, create, func(made api.Link) view {
		return view{
			rows: newTable("url", "expires").add(text(made.URL), timestamp(made.Expires)), text: sentence("%s", made.URL),
			caption: "This link signs in whoever opens it, until " + made.Expires.Format(time.RFC3339) + ".",
		}
	}))
}

func auditCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "List who changed what, newest first", Args: cobra.NoArgs,
		Example: `  tollbook audit --kind rule --from 2026-11-30`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "actor", "only changes by this `name`")
	q.flag(cmd, "kind", "only changes to this `kind` of thing, such as rule or stream")
	q.flag(cmd, "id", "only changes to the thing with this `id`")
	return apiCommand(conn, cmd, get[api.AuditPage]("/audit", pageFlags(cmd, q)), func(result api.AuditPage) view {
		brief, full := newTable("time", "actor", "action", "kind", "id", "reason"), newTable("time", "actor", "action", "kind", "id", "reason", "before", "after")
		for _, e := range result.Entries {
			row := []cell{timestamp(e.Time), text(e.Actor), text(e.Action), text(e.Kind), text(e.ID), text(e.Reason)}
			brief.add(row...)
			full.add(append(row, text(string(e.Before)), text(string(e.After)))...)
		}
		return view{rows: full, next: result.Next, text: func(p page) { p.listing(brief, "No changes match.") }}
	})
}
