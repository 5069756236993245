package cli

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) usageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Total the records",
		Example: `  tollbook usage --period 2026-11
  tollbook usage --tenant contoso --by api,day --zone Europe/Copenhagen --format csv`,
		Args: cobra.NoArgs,
	}
	q := filterFlags(cmd)
	q.flag(cmd, "zone", "the IANA time `zone` of --period, of dates, and of hours, days and months (default UTC)")
	for _, name := range []string{"from", "to", "period"} {
		cmd.Flag(name).Usage = strings.Replace(cmd.Flag(name).Usage, "UTC ", "", 1) // --zone says where they are
	}
	by := cmd.Flags().StringSlice("by", []string{"tenant"},
		"what to group by: tenant, application, credential, plan, tier, service, api, scope, policy, status, hour, day, month")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		for i, name := range *by {
			(*by)[i] = strings.TrimSpace(name)
		}
		if len(*by) == 0 {
			return usageError("--by needs at least one field")
		}
		all := api.UsagePage{Rows: []consumers.UsageRow{}}
		for after := "0"; after != ""; {
			next, err := getRecords[api.UsagePage](ctx, c, "usage", q.values("by", strings.Join(*by, ","), "after", after))
			if err != nil {
				return err
			}
			all.Rows, after = append(all.Rows, next.Rows...), next.Next
		}
		t, total := usageTable(all.Rows, *by)
		return show(a, all, t, func(p page) {
			if len(t.rows) > 1 {
				t.add(total...)
			}
			listing(t, "No records match.")(p)
		})
	})
	return cmd
}

// usageTable has a column for each meter that any row has. It also returns a row of totals.
func usageTable(rows []consumers.UsageRow, by []string) (*table, []cell) {
	named := map[string]uint64{}
	for _, r := range rows {
		maps.Copy(named, r.Billable.Meters)
	}
	meters := slices.Sorted(maps.Keys(named))
	t := newTable(slices.Concat(by, []string{"allow", "deny", "shed", "billable_requests", "billable_units", "billable_bytes"})...)
	for _, name := range meters {
		t.columns = append(t.columns, "billable_"+printable(name))
	}
	sums := make([]uint64, len(t.columns)-len(by))
	for _, r := range rows {
		var row []cell
		for _, name := range by {
			row = append(row, text(r.Get(name)))
		}
		figures := []uint64{r.Allow, r.Deny, r.Shed, r.Billable.Requests, r.Billable.Units, r.Billable.Bytes}
		for _, name := range meters {
			figures = append(figures, r.Billable.Meters[name])
		}
		for i, n := range figures {
			row, sums[i] = append(row, number(n)), sums[i]+n
		}
		t.add(row...)
	}
	total := append([]cell{text("(total)")}, make([]cell, len(by)-1)...)
	for _, n := range sums {
		total = append(total, number(n))
	}
	return t, total
}
