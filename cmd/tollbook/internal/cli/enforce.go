package cli

import (
	"context"
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) enforceCommand() *cobra.Command {
	call := func(cmd *cobra.Command, request func() client.Request) *cobra.Command {
		cmd.Args, cmd.RunE = cobra.NoArgs, a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			r := request()
			r.Path = "/enforcement"
			now, err := client.Call[api.Enforcement](ctx, c, r)
			if err != nil {
				return err
			}
			t := newTable("enforce", "snapshot", "propagation")
			t.add(text(fmt.Sprint(now.Enforce)), text(now.Snapshot), text(now.Propagation))
			return show(a, now, t, func(p page) {
				state := "off: requests are recorded, and only bad credentials are refused"
				if now.Enforce {
					state = "on"
				}
				p.line("Enforcement is %s. Propagation of snapshot %s is %s.", state, now.Snapshot, now.Propagation)
			})
		})
		return cmd
	}
	turn := func(use, short string, on bool) *cobra.Command {
		cmd := &cobra.Command{Use: use, Short: short, Example: "  tollbook enforce " + use + ` --reason "INC-42"`}
		reason := reasonFlag(cmd)
		return call(cmd, func() client.Request {
			return client.Request{Method: http.MethodPut, Query: map[string]string{"reason": *reason}, Body: client.JSON(api.Switch{Enforce: on})}
		})
	}
	return group("enforce", "Turn enforcement off or on, everywhere",
		turn("off", "Keep recording, and refuse only bad credentials", false), turn("on", "Enforce limits and shed load again", true),
		call(&cobra.Command{Use: "status", Short: "Say whether enforcement is on", Example: "  tollbook enforce status"},
			func() client.Request { return client.Request{Method: http.MethodGet} }))
}
