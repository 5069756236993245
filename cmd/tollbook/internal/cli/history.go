package cli

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/schemas"
)

func (a *app) historyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history",
		Short: "List single records, newest first",
		Example: `  tollbook history --tenant contoso --verdict deny --limit 20
  tollbook history --request-id ID --format json`,
		Args: cobra.NoArgs,
	}
	q := filterFlags(cmd)
	q.flag(cmd, "request-id", "only the request that was given this `id`")
	q.flag(cmd, "stream", "only the stream with this `id`")
	q.flag(cmd, "after", "go on from the `next` of the page before")
	limit := cmd.Flags().Int("limit", 100, "the most records to show")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		all := consumers.HistoryPage{Records: []schemas.Record{}, Next: *q["after"]}
		for more := true; more; more = all.Next != "" && len(all.Records) < *limit {
			size := min(*limit-len(all.Records), api.MaxHistory)
			next, err := getRecords[consumers.HistoryPage](ctx, c, "history", q.values("limit", strconv.Itoa(size), "after", all.Next))
			if err != nil {
				return err
			}
			all.Records, all.Next = append(all.Records, next.Records...), next.Next
		}
		brief := newTable("time", "tenant", "credential", "api", "verdict", "scope", "policy", "status", "units", "bytes", "request_id")
		full := newTable(slices.Concat(brief.columns, []string{"application", "plan", "tier", "service", "billable", "meters", "shadow", "degraded",
			"duration_us", "retry_after_ms", "node", "region", "snapshot", "stream", "seq"})...)
		for _, r := range all.Records {
			var meters []string
			for _, name := range r.MeterNames(nil) {
				meters = append(meters, name+"="+number(r.Meters[name]).exact)
			}
			row := []cell{moment(r.TimeUS), text(r.Tenant), text(r.Credential), text(r.API), text(r.Verdict), text(r.Scope), text(r.Policy),
				number(r.Status), number(r.Units), number(r.Bytes), text(r.RequestID)}
			brief.add(row...)
			full.add(append(row, text(r.Application), text(r.Plan), text(r.Tier), text(r.Service), text(strconv.FormatBool(r.Billable())),
				text(strings.Join(meters, " ")), text(strings.Join(r.Shadow, " ")), text(strconv.FormatBool(r.Degraded)),
				number(r.DurationUS), number(r.RetryAfterMS), text(r.Node), text(r.Region), number(r.Snapshot), text(r.Stream), number(r.Seq))...)
		}
		defer a.sayNext(all.Next)
		return show(a, all, full, listing(brief, "No records match."))
	})
	return cmd
}
