package cli

import (
	"context"
	"net/http"
	"os"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

// webhookFlags adds serve's flags, and returns what gives their endpoint, or nil.
// The secret has no flag, since other users can read a command line.
func webhookFlags(cmd *cobra.Command) func() (*webhook.Endpoint, error) {
	address := cmd.Flags().String("webhook-url", "", "the `URL` that the control role tells of closed invoices and filling ceilings")
	path := cmd.Flags().String("webhook-secret-file", "", "a `file` with the secret that signs webhooks, in place of TOLLBOOK_WEBHOOK_SECRET")
	return func() (*webhook.Endpoint, error) {
		secret := os.Getenv("TOLLBOOK_WEBHOOK_SECRET")
		if *address == "" && *path == "" && secret == "" {
			return nil, nil
		}
		if *address == "" {
			return nil, usageError("there is a webhook secret, but no --webhook-url")
		}
		if *path != "" {
			text, err := readStart(*path, 4096)
			if err != nil {
				// The path is not quoted, in case it is the secret by mistake.
				return nil, usageError("--webhook-secret-file does not name a file that can be read")
			}
			secret = string(text)
		}
		endpoint, err := webhook.NewEndpoint(*address, secret)
		if err != nil {
			return nil, usageError("%w", err)
		}
		return endpoint, nil
	}
}

func (a *app) webhooksCommand() *cobra.Command {
	return group("webhooks", "List webhook deliveries, and send them again", a.deliveriesCommand(), a.retryCommand())
}

func (a *app) deliveriesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List events and what came of them, newest first",
		Example: `  tollbook webhooks list --state failed`,
		Args:    cobra.NoArgs,
	}
	q := query{}
	q.flag(cmd, "state", "only this `state`: pending, delivered or failed")
	q.flag(cmd, "tenant", "only the tenant of this `name`")
	pageFlags(cmd, q)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		found, err := client.Get[webhook.Page](ctx, c, "/webhooks", q.values())
		if err != nil {
			return err
		}
		t := newTable("id", "type", "tenant", "created_at", "state", "attempts", "next_at", "result")
		for _, d := range found.Deliveries {
			t.add(text(d.ID), text(d.Type), text(d.Tenant), instant(d.CreatedAt), text(d.State), number(d.Attempts), instant(d.NextAt), text(d.Result))
		}
		defer a.sayNext(found.Next)
		return show(a, found, t, listing(t, "No events."))
	})
	return cmd
}

func (a *app) retryCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "retry [ID]",
		Short: "Send every failed event again, or one event whatever its state",
		Example: `  tollbook webhooks retry
  tollbook webhooks retry msg_5b0e2a6c41d79f38a1c07e94d2b6f013`,
		Args: cobra.MaximumNArgs(1),
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			path := "/webhooks/retry"
			if len(args) == 1 {
				if args[0] == "" {
					return usageError("the id is empty; leave it out to mean every failed event")
				}
				path = client.Path("/webhooks/%s/retry", args[0])
			}
			result, err := client.Call[api.Retried](ctx, c, client.Request{Method: http.MethodPost, Path: path})
			if err != nil {
				return err
			}
			t := newTable("retried")
			t.add(number(result.Retried))
			return show(a, result, t, func(p page) { p.line("Queued %s again.", human.Count(result.Retried, "event")) })
		}),
	}
}
