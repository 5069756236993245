package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func signUpCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "create ID --plan PLAN --id K", Short: "Make a tenant with its first key, once for each K", Args: namesOnly(1),
		Example: `  tollbook tenants create northwind --plan free --external-id cus_42 --id signup-1042`,
	}
	var request api.SignUpRequest
	cmd.Flags().StringVar(&request.ID, "id", "", "your own `id` of this sign-up; a retry with it makes nothing, and shows the same key")
	cmd.Flags().StringVar(&request.Plan, "plan", "", "the `name` of its plan")
	cmd.Flags().StringVar(&request.Name, "name", "", "the `name` that people see")
	cmd.Flags().StringVar(&request.ExternalID, "external-id", "", "its `id` in another system")
	cmd.Flags().StringVar(&request.Timezone, "timezone", "", "its time `zone` (default \"UTC\")")
	cmd.Flags().StringVar(&request.Application, "application", "", "the `name` of the key's application (default \"default\")")
	expiresFlag(cmd, &request.Expires)
	required(cmd, "id")
	required(cmd, "plan")
	reason := reasonFlag(cmd)
	create := func(ctx context.Context, c *client.Client, args []string) (api.SignedUp, error) {
		request.Tenant = args[0]
		return send[api.SignedUp](http.MethodPost, "/signups", reason, &request)(ctx, c, nil)
	}
	return apiCommand(conn, cmd, create, func(made api.SignedUp) view {
		if made.Already {
			made.Notices = append(made.Notices, "this sign-up had been made already, with the same key")
		}
		return secretView("key", made.Credential, made.Key, made.Notices)
	})
}

func suspendCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "suspend ID", Short: "Refuse a tenant's requests until it is resumed; it is billed as before", Args: namesOnly(1),
		Example: `  tollbook tenants suspend contoso --reason "INV-000042 is overdue"`,
	}
	return apiCommand(conn, cmd, post[api.Suspension]("/tenants/%s/suspend", reasonFlag(cmd)), suspensionView)
}

func resumeCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "resume ID", Short: "Serve a suspended tenant again", Args: namesOnly(1),
		Example: `  tollbook tenants resume contoso --reason paid`,
	}
	return apiCommand(conn, cmd, post[api.Suspension]("/tenants/%s/resume", reasonFlag(cmd)), suspensionView)
}

func suspensionView(done api.Suspension) view {
	tenant := text(done.Tenant)
	v := view{rows: newTable("tenant", "suspended", "snapshot", "already").add(tenant, boolean(done.Suspended), text(done.Snapshot), boolean(done.Already))}
	switch {
	case done.Suspended && done.Already:
		v.text = sentence("Tenant %s was suspended already.", tenant)
	case done.Suspended:
		v.text = sentence("Tenant %s is suspended, from snapshot %s.", tenant, done.Snapshot)
	case done.Already:
		v.text = sentence("Tenant %s was not suspended.", tenant)
	default:
		v.text = sentence("Tenant %s is resumed, from snapshot %s.", tenant, done.Snapshot)
	}
	return v
}
