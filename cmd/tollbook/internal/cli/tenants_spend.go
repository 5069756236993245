package cli

import (
	"cmp"
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func spendCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "spend ID --period MONTH", Short: "Divide a tenant's invoice or estimate by day, key, route or dimension", Args: namesOnly(1),
		Example: `  tollbook tenants spend contoso --period 2026-11
  tollbook tenants spend contoso --period 2026-11 --by dimension.model --format csv`,
	}
	period := cmd.Flags().String("period", "", "the `month` in which the period starts, such as 2026-11")
	by := cmd.Flags().String("by", "day", "`what` to divide by: day, key, route or dimension.NAME")
	limit := cmd.Flags().Int("limit", 1000, "the most rows, unless they are days; the rest are summed")
	required(cmd, "period")
	fetch := func(ctx context.Context, c *client.Client, args []string) (api.SpendReport, error) {
		return client.Get[api.SpendReport](ctx, c, client.Path("/tenants/%s/spend/%s", args[0], *period), map[string]string{"by": *by, "limit": strconv.Itoa(*limit)})
	}
	return apiCommand(conn, cmd, fetch, func(report api.SpendReport) view {
		t := newTable("kind", report.By, "line", "amount", "currency")
		for _, s := range report.Currencies {
			for _, r := range s.Flat() {
				t.add(text(r.Kind), text(r.Key), text(r.Line), decimal(r.Amount), text(s.Currency))
			}
		}
		return view{rows: t, text: func(p page) {
			for _, s := range report.Currencies {
				p.line("%s for %s comes to %s %s (%s).", report.Period, text(report.Tenant), s.Amount, s.Currency, cmp.Or(s.Invoice, "so far"))
			}
			p.listing(t, "Nothing is charged for this period.")
		}}
	})
}
