package cli

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

const applicationPath = "/tenants/%s/applications/%s"

func (a *app) keysCommand() *cobra.Command {
	return group("keys", "Manage tenants' API keys", a.createKeyCommand(), a.listKeysCommand(), a.revokeKeyCommand(), a.deleteKeyCommand())
}

func tenantFlag(cmd *cobra.Command) *string {
	tenant := cmd.Flags().String("tenant", "", "the tenant's `name`")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *tenant == "" {
			return usageError("name the tenant with --tenant")
		}
		return nil
	}
	return tenant
}

func (a *app) createKeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "create --tenant T", Short: "Make an API key, and show it once", Args: cobra.NoArgs,
		Example: `  tollbook keys create --tenant contoso --application web --name web-2`,
	}
	tenant, reason := tenantFlag(cmd), reasonFlag(cmd)
	application := cmd.Flags().String("application", "", "the `name` of its application, which is made if need be (default \"default\")")
	name := cmd.Flags().String("name", "", "the credential's `name`; by default one is made up")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		r := post(client.Path(applicationPath+"/keys", *tenant, cmp.Or(*application, rules.DefaultName)), reason)
		r.Body = client.JSON(api.KeyRequest{Name: *name})
		made, err := client.Call[api.NewKey](ctx, c, r)
		if err != nil {
			return err
		}
		a.sayNotices(made.Notices)
		return showSecret(a, made, "key", made.ID, made.Key)
	})
	return cmd
}

func (a *app) listKeysCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list --tenant T", Short: "List a tenant's credentials", Args: cobra.NoArgs,
		Example: `  tollbook keys list --tenant contoso`,
	}
	tenant := tenantFlag(cmd)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		applications, err := everyPage[api.ApplicationView](ctx, c, client.Path("/tenants/%s/applications", *tenant))
		if err != nil {
			return err
		}
		all, t := api.Page[api.CredentialView]{Items: []api.CredentialView{}}, newTable("id", "version", "key_sha256", "cidr")
		for _, application := range applications {
			credentials, err := everyPage[api.CredentialView](ctx, c, client.Path(applicationPath+"/credentials", namesIn(application.ID)...))
			if err != nil {
				return err
			}
			all.Items = append(all.Items, credentials...)
			if len(credentials) == 0 {
				a.say("note: application %s has no credentials", printable(application.ID))
			}
		}
		for _, v := range all.Items {
			network, _ := v.CIDR.MarshalText() // never fails, and is empty for none
			t.add(text(v.ID), number(v.Version), text(v.KeySHA256), text(string(network)))
		}
		return show(a, all, t, listing(t, "The tenant has no credentials."))
	})
	return cmd
}

func everyPage[V any](ctx context.Context, c *client.Client, path string) (items []V, err error) {
	for after := ""; ; {
		page, err := client.Get[api.Page[V]](ctx, c, path, map[string]string{"limit": "1000", "after": after})
		items, after = append(items, page.Items...), page.Next
		if err != nil || after == "" {
			return items, err
		}
	}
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

func (a *app) revokeKeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "revoke TENANT/APPLICATION/NAME", Short: "Revoke an API key, for good",
		Example: `  tollbook keys revoke contoso/web/web-2 --reason leaked`,
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
			// The argument is not quoted, because it may be the key itself.
			if names := namesIn(args[0]); len(names) != 3 || slices.Contains(names, "") {
				return errors.New("give the credential's id as `keys list` shows it, such as contoso/web/web-1")
			}
			return nil
		}),
	}
	reason := reasonFlag(cmd)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		done, err := client.Call[api.Revocation](ctx, c, post(client.Path(applicationPath+"/credentials/%s/revoke", namesIn(args[0])...), reason))
		if err != nil {
			return err
		}
		t := newTable("id", "snapshot", "already")
		t.add(text(done.ID), text(done.Snapshot), text(strconv.FormatBool(done.Already)))
		return show(a, done, t, func(p page) {
			if done.Already {
				p.line("The key of %s had been revoked already.", text(done.ID))
			} else {
				p.line("The key of %s is revoked for good, from snapshot %s.", text(done.ID), done.Snapshot)
			}
		})
	})
	return cmd
}

func (a *app) deleteKeyCommand() *cobra.Command {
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
	w := a.writeFlags(cmd, false)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		path, names := applicationPath, namesIn(args[0])
		if len(names) == 3 {
			path += "/credentials/%s"
		}
		return w.send(ctx, c, client.Path(path, names...), client.Request{Method: http.MethodDelete}, false)
	})
	return cmd
}
