package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "List who changed what, newest first", Args: cobra.NoArgs,
		Example: `  tollbook audit --kind rule --from 2026-11-30`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "actor", "only changes by this `name`")
	q.flag(cmd, "kind", "only changes to this `kind` of thing, such as rule or stream")
	q.flag(cmd, "id", "only changes to the thing with this `id`")
	pageFlags(cmd, q)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.AuditPage](ctx, c, "/audit", q.values())
		if err != nil {
			return err
		}
		brief, full := newTable("time", "actor", "action", "kind", "id", "reason"), newTable("time", "actor", "action", "kind", "id", "reason", "before", "after")
		for _, e := range result.Entries {
			row := []cell{instant(e.Time), text(e.Actor), text(e.Action), text(e.Kind), text(e.ID), text(e.Reason)}
			brief.add(row...)
			full.add(append(row, text(string(e.Before)), text(string(e.After)))...)
		}
		defer a.sayNext(result.Next)
		return show(a, result, full, listing(brief, "No changes match."))
	})
	return cmd
}
