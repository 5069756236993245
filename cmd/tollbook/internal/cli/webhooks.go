package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func webhooksCommand(conn *connector) *cobra.Command {
	return group("webhooks", "List webhook deliveries, and send them again", deliveriesCommand(conn), retryCommand(conn))
}

func deliveriesCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List events and what came of them, newest first",
		Example: `  tollbook webhooks list --state failed`,
		Args:    cobra.NoArgs,
	}
	q := query{}
	q.flag(cmd, "state", "only this `state`: pending, delivered or failed")
	q.flag(cmd, "tenant", "only the tenant of this `name`")
	return apiCommand(conn, cmd, get[webhook.Page]("/webhooks", pageFlags(cmd, q)), func(found webhook.Page) view {
		t := newTable("id", "type", "tenant", "created_at", "state", "attempts", "next_at", "result")
		for _, d := range found.Deliveries {
			t.add(text(d.ID), text(d.Type), text(d.Tenant), timestamp(d.CreatedAt), text(d.State), number(d.Attempts), timestamp(d.NextAt), text(d.Result))
		}
		return view{rows: t, ifEmpty: "No events.", next: found.Next}
	})
}

func retryCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retry [ID]",
		Short: "Send every failed event again, or one event whatever its state",
		Example: `  tollbook webhooks retry
  tollbook webhooks retry msg_5b0e2a6c41d79f38a1c07e94d2b6f013`,
		Args: cobra.MaximumNArgs(1),
	}
	retry := func(ctx context.Context, c *client.Client, args []string) (api.Retried, error) {
		path := "/webhooks/retry"
		if len(args) == 1 {
			if args[0] == "" {
				return api.Retried{}, usageError("the id is empty; leave it out to mean every failed event")
			}
			path = client.Path("/webhooks/%s/retry", args[0])
		}
		return client.Call[api.Retried](ctx, c, client.Request{Method: http.MethodPost, Path: path})
	}
	return apiCommand(conn, cmd, retry, func(result api.Retried) view {
		return view{rows: newTable("retried").add(number(result.Retried)), text: sentence("Queued %s again.", human.Count(result.Retried, "event"))}
	})
}
