package cli

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) portalCommand() *cobra.Command {
	link := &cobra.Command{
		Use: "link", Short: "Print a short-lived link that signs in to the portal", Args: cobra.NoArgs,
		Long: `Print a short-lived link that signs in to the portal.

Whoever opens it is the tenant that --tenant names or, without that, has your own token's role.`,
		Example: `  tollbook portal link
  tollbook portal link --tenant contoso --for 1h`,
	}
	tenant := link.Flags().String("tenant", "", "the `name` of the tenant to sign in as")
	life := link.Flags().Duration("for", 5*time.Minute, "how long the link lasts")
	link.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		if *life < time.Second || *life > signin.MaxLinkLife {
			return usageError("--for takes 1s to 24h, not %v", *life)
		}
		r := client.Request{Method: http.MethodPost, Path: "/links", Query: map[string]string{"seconds": strconv.Itoa(int(life.Seconds()))}}
		if *tenant != "" {
			r.Path = client.Path("/tenants/%s/links", *tenant)
		} else if link.Flags().Changed("tenant") { // an unset variable must not hand a tenant the admin's link
			return usageError("--tenant is empty; leave it out for a link with your own role")
		}
		made, err := client.Call[api.Link](ctx, c, r)
		if err != nil {
			return err
		}
		t := newTable("url", "expires")
		t.add(text(made.URL), instant(made.Expires))
		return show(a, made, t, func(p page) {
			a.say("This link signs in whoever opens it, until %s.", made.Expires.Format(time.RFC3339))
			p.line("%s", made.URL)
		})
	})
	return group("portal", "Sign in to the portal", link)
}
