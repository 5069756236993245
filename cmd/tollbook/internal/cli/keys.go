package cli

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

const applicationPath = "/tenants/%s/applications/%s"

func keysCommand(conn *connector, out *printer) *cobra.Command {
	return group("keys", "Manage tenants' API keys", createKeyCommand(conn), listKeysCommand(conn, out), rotateKeyCommand(conn), revokeKeyCommand(conn), deleteKeyCommand(conn))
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
		Example: `  tollbook keys create --tenant contoso --application web --name web-2
  tollbook keys create --tenant contoso --expires 2027-06-30`,
	}
	tenant, reason := tenantFlag(cmd), reasonFlag(cmd)
	application := cmd.Flags().String("application", "", "the `name` of its application, which is made if need be (default \"default\")")
	var request api.KeyRequest
	newKeyFlags(cmd, &request)
	cmd.Flags().StringVar(&request.Shares, "shares", "", "the `name` of a key in the same application whose limits it is to share; a tenant's own key always shares some")
	create := func(ctx context.Context, c *client.Client, _ []string) (api.NewKey, error) {
		return send[api.NewKey](http.MethodPost, applicationPath+"/keys", reason, &request)(ctx, c, []string{*tenant, cmp.Or(*application, rules.DefaultName)})
	}
	return apiCommand(conn, cmd, create, func(made api.NewKey) view { return secretView("key", made.ID, made.Key, made.Notices) })
}

func newKeyFlags(cmd *cobra.Command, request *api.KeyRequest) {
	cmd.Flags().StringVar(&request.Name, "name", "", "the new credential's `name`; by default one is made up")
	expiresFlag(cmd, &request.Expires)
}

func expiresFlag(cmd *cobra.Command, into *rules.Expiry) {
	cmd.Flags().TextVar(into, "expires", rules.Expiry{}, "`when` the new key stops working: a date in the tenant's time zone, or a time such as 2027-06-30T12:00:00Z")
}

// credentialArg's error leaves the argument out, in case the user gave the key itself.
var credentialArg = cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
	if names := namesIn(args[0]); len(names) != 3 || slices.Contains(names, "") {
		return errors.New("give the credential's id as `keys list` shows it, such as contoso/web/web-1")
	}
	return nil
})

func rotateKeyCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rotate TENANT/APPLICATION/NAME", Short: "Make a new API key, and have the old one expire after an overlap", Args: credentialArg,
		Example: `  tollbook keys rotate contoso/web/web-1 --name web-2 --overlap 7d`,
	}
	request, reason := api.RotateRequest{Overlap: new(rules.Duration)}, reasonFlag(cmd)
	newKeyFlags(cmd, &request.KeyRequest)
	cmd.Flags().TextVar(request.Overlap, "overlap", api.DefaultOverlap, "how `long` the old key goes on working")
	rotate := func(ctx context.Context, c *client.Client, args []string) (api.RotatedKey, error) {
		return send[api.RotatedKey](http.MethodPost, applicationPath+"/credentials/%s/rotate", reason, &request)(ctx, c, namesIn(args[0]))
	}
	return apiCommand(conn, cmd, rotate, func(made api.RotatedKey) view {
		return secretView("key", made.ID, made.Key, append(made.Notices, "the old key expires at "+made.OldExpires.Format(time.RFC3339)))
	})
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
		if hasStatus(err, http.StatusForbidden, http.StatusNotFound) { // a tenant's token, or the --portal listener
			return ownKeys(ctx, c, *tenant)
		} else if err != nil {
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
		t := newTable("id", "version", "key_sha256", "cidr", "expires")
		for _, v := range all.Items {
			network, _ := v.CIDR.MarshalText() // never fails, and is empty for none
			t.add(text(v.ID), number(v.Version), text(v.KeySHA256), text(string(network)), text(v.Expires.String()))
		}
		return view{rows: t, ifEmpty: "The tenant has no credentials."}
	})
}

// ownKeys lists what a tenant may know of its credentials.
func ownKeys(ctx context.Context, c *client.Client, tenant string) (api.Page[api.CredentialView], error) {
	list, err := client.Get[api.KeyList](ctx, c, client.Path("/tenants/%s/keys", tenant), nil)
	views := make([]api.CredentialView, len(list.Keys))
	for i, k := range list.Keys {
		views[i].ID, views[i].Version, views[i].CIDR, views[i].Expires = k.ID, k.Version, k.CIDR, rules.ExpiryAt(k.Expires)
	}
	return api.Page[api.CredentialView]{Items: views}, err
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
		Args:    credentialArg,
	}
	reason := reasonFlag(cmd)
	revoke := func(ctx context.Context, c *client.Client, args []string) (api.Revocation, error) {
		return post[api.Revocation](applicationPath+"/credentials/%s/revoke", reason)(ctx, c, namesIn(args[0]))
	}
	return apiCommand(conn, cmd, revoke, func(done api.Revocation) view {
		t := newTable("id", "snapshot", "already").add(text(done.ID), text(done.Snapshot), boolean(done.Already))
		var sharers string
		if len(done.Sharers) > 0 {
			sharers = " The keys that shared its limits are now revoked too: " + printable(strings.Join(done.Sharers, ", ")) + "."
		}
		if done.Already {
			return view{rows: t, text: sentence("The key of %s had been revoked already.%s", text(done.ID), sharers)}
		}
		return view{rows: t, text: sentence("The key of %s is revoked for good, from snapshot %s.%s", text(done.ID), done.Snapshot, sharers)}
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
