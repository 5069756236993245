package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
)

func contractCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "contract ID (--file FILE | --remove)", Short: "Set or remove a tenant's contract, and leave the rest of it as it is", Args: namesOnly(1),
		Long: `Set or remove a tenant's contract, and leave the rest of it as it is.

The file is YAML or JSON, and holds what a config file has under the tenant's "contract": one contract, or a list.`,
		Example: `  tollbook tenants contract contoso --file contoso-2027.yaml --reason "Order form 118"
  tollbook tenants contract contoso --remove`,
	}
	path, remove := cmd.Flags().String("file", "", "the contract's `file`"), cmd.Flags().Bool("remove", false, "put the tenant back on its plan's prices")
	q := reasonFlag(cmd)
	q.boolFlag(cmd, "force", forceUsage)
	var wanted api.TenantView
	beforeRun(cmd, func([]string) error {
		if *remove == (*path != "") {
			return usageError("give either --file or --remove")
		}
		if *remove {
			return nil
		}
		content, err := readStart(*path, config.MaxBytes+1)
		if err != nil {
			return usageError("%w", err)
		}
		wanted.Contract, err = config.ParseContracts(*path, content)
		return err
	})
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, args []string) (api.Receipt, error) {
		object := client.Path("/tenants/%s", args[0])
		tenant, err := client.Get[api.TenantView](ctx, c, object, nil)
		if err != nil {
			return api.Receipt{}, err
		}
		tenant.Contract = wanted.Contract
		return client.Call[api.Receipt](ctx, c, client.Request{
			Method: http.MethodPut, Path: object, Query: q.values(), Header: map[string]string{"If-Match": api.ETag(tenant.Version)}, Body: client.JSON(tenant),
		})
	}, receiptView)
}
