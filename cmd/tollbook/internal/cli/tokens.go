package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) tokensCommand() *cobra.Command {
	return group("tokens", "Manage the admin API's tokens", a.createTokenCommand(), a.listTokensCommand(), a.revokeTokenCommand())
}

func (a *app) createTokenCommand() *cobra.Command {
	var grant store.Grant
	role := choice{"", []string{"admin", "owner", "finance", "node", "tenant"}}
	cmd := &cobra.Command{
		Use: "create --role ROLE", Short: "Make a token for the admin API, and show it once", Args: cobra.NoArgs,
		Example: `  tollbook tokens create --role owner --service directory --name directory-ci
  tollbook tokens create --role tenant --tenant contoso --format json`,
	}
	cmd.Flags().Var(&role, "role", "what the token may do")
	cmd.Flags().StringVar(&grant.Name, "name", "", "its `name` in the audit trail; by default one is made up")
	cmd.Flags().StringArrayVar(&grant.Services, "service", nil, "the `name` of an owner's service; repeat it for more")
	cmd.Flags().StringVar(&grant.Tenant, "tenant", "", "the `name` of a tenant token's tenant")
	required(cmd, "role")
	reason := reasonFlag(cmd)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		grant.Role = store.Role(role.value)
		r := post("/tokens", reason)
		r.Body = client.JSON(grant)
		made, err := client.Call[api.NewToken](ctx, c, r)
		if err != nil {
			return err
		}
		a.sayNotices(made.Notices)
		return showSecret(a, made, "token", made.Name, made.Secret)
	})
	return cmd
}

func (a *app) listTokensCommand() *cobra.Command {
	cmd, q := &cobra.Command{
		Use: "list", Short: "List tokens by name", Args: cobra.NoArgs,
		Example: `  tollbook tokens list`,
	}, query{}
	pageFlags(cmd, q)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.Page[store.Token]](ctx, c, "/tokens", q.values())
		if err != nil {
			return err
		}
		defer a.sayNext(result.Next)
		t := tokenTable(result.Items...)
		return show(a, result, t, listing(t, "No token has been made."))
	})
	return cmd
}

func (a *app) revokeTokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "revoke NAME", Short: "End a token at once", Args: namesOnly(1),
		Example: `  tollbook tokens revoke directory-ci`,
	}
	reason := reasonFlag(cmd)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		token, err := client.Call[store.Token](ctx, c, post(client.Path("/tokens/%s/revoke", args[0]), reason))
		if err != nil {
			return err
		}
		t := tokenTable(token)
		return show(a, token, t, listing(t, ""))
	})
	return cmd
}

func tokenTable(tokens ...store.Token) *table {
	t := newTable("name", "role", "services", "tenant", "created", "revoked")
	for _, token := range tokens {
		t.add(text(token.Name), text(token.Role), text(strings.Join(token.Services, ",")), text(token.Tenant), instant(token.Created), instant(token.Revoked))
	}
	return t
}
