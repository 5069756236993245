package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) deadLettersCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the dead letters, each with its cause", Args: cobra.NoArgs,
		Example: `  tollbook deadletters list --limit 10`,
	}
	q := query{}
	pageFlags(list, q)
	list.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.DeadLetterPage](ctx, c, "/deadletters", q.values())
		if err != nil {
			return err
		}
		t := newTable("id", "time", "topic", "partition", "offset", "size", "cause")
		for _, d := range result.DeadLetters {
			t.add(text(d.ID), moment(d.TimeUS), text(d.Topic), number(int(d.Partition)), number(d.Offset), number(d.Size), text(d.Cause))
		}
		defer a.sayNext(result.Next)
		return show(a, result, t, listing(t, "No dead letters."))
	})
	redrive := &cobra.Command{
		Use: "redrive", Short: "Decode the dead letters again, as after an upgrade", Args: cobra.NoArgs,
		Example: `  tollbook deadletters redrive`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := client.Call[api.Redriven](ctx, c, client.Request{Method: http.MethodPost, Path: "/deadletters/redrive"})
			if err != nil {
				return err
			}
			t := newTable("redriven", "remaining")
			t.add(number(result.Redriven), number(result.Remaining))
			return show(a, result, t, func(p page) { p.table(t) })
		}),
	}
	return group("deadletters", "List and redrive messages that could not be counted", list, redrive)
}
