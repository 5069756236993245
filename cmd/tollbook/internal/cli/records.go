package cli

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/schemas"
)

func usageCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Total the records",
		Example: `  tollbook usage --period 2026-11
  tollbook usage --tenant contoso --by api,day --zone Europe/Copenhagen --format csv
  tollbook usage --period 2026-11 --by tenant,dimension.model`,
		Args: cobra.NoArgs,
	}
	cmd.AddCommand(excludeCommand(conn), listExclusionsCommand(conn), withdrawExclusionCommand(conn))
	q := filterFlags(cmd)
	q.flag(cmd, "zone", "the IANA time `zone` of --period, of dates, and of hours, days and months (default UTC)")
	for _, name := range []string{"from", "to", "period"} {
		cmd.Flag(name).Usage = strings.Replace(cmd.Flag(name).Usage, "UTC ", "", 1) // --zone says where they are
	}
	by := cmd.Flags().StringSlice("by", []string{"tenant"},
		"what to group by: tenant, application, credential, plan, tier, service, api, event, scope, policy, status, hour, day, month, dimension.NAME")
	fetch := func(ctx context.Context, c *client.Client, _ []string) (api.UsagePage, error) {
		all := api.UsagePage{Rows: []books.UsageRow{}}
		for i, name := range *by {
			(*by)[i] = strings.TrimSpace(name)
		}
		if len(*by) == 0 {
			return all, usageError("--by needs at least one field")
		}
		for after := "0"; after != ""; {
			next, err := getRecords[api.UsagePage](ctx, c, "usage", q.values("by", strings.Join(*by, ","), "after", after))
			if err != nil {
				return all, err
			}
			all.Rows, after = append(all.Rows, next.Rows...), next.Next
		}
		return all, nil
	}
	return apiCommand(conn, cmd, fetch, func(all api.UsagePage) view { return usageView(all.Rows, *by) })
}

// usageView has a column for each meter that any row has, and for events where there are any. People also get a row of totals.
func usageView(rows []books.UsageRow, by []string) view {
	type figure struct {
		name string
		of   func(*books.UsageRow) schemas.Quantity
	}
	var figures []figure
	var all books.UsageRow
	for i := range rows {
		all.Copies += rows[i].Copies
		all.Billable.Add(&rows[i].Billable)
	}
	count := func(shown bool, name string, of func(*books.UsageRow) uint64) {
		if shown {
			figures = append(figures, figure{name, func(r *books.UsageRow) schemas.Quantity { return schemas.Whole(of(r)) }})
		}
	}
	count(true, "allow", func(r *books.UsageRow) uint64 { return r.Allow })
	count(true, "deny", func(r *books.UsageRow) uint64 { return r.Deny })
	count(true, "shed", func(r *books.UsageRow) uint64 { return r.Shed })
	count(true, "billable_requests", func(r *books.UsageRow) uint64 { return r.Billable.Requests })
	count(true, "billable_units", func(r *books.UsageRow) uint64 { return r.Billable.Units })
	count(true, "billable_bytes", func(r *books.UsageRow) uint64 { return r.Billable.Bytes })
	for _, name := range books.MetersOf(rows) {
		figures = append(figures, figure{"billable_" + printable(name), func(r *books.UsageRow) schemas.Quantity { return r.Billable.Meters[name] }})
	}
	count(all.Billable.Events > 0, "events", func(r *books.UsageRow) uint64 { return r.Billable.Events })
	count(all.Copies > 0, "copies", func(r *books.UsageRow) uint64 { return r.Copies })
	for _, name := range slices.Sorted(maps.Keys(all.Billable.Unread)) {
		count(true, "unread_"+printable(name), func(r *books.UsageRow) uint64 { return r.Billable.Unread[name] })
	}

	t, sums := newTable(slices.Clone(by)...), make([]schemas.Quantity, len(figures))
	for _, f := range figures {
		t.columns = append(t.columns, f.name)
	}
	for _, r := range rows {
		var row []cell
		for _, name := range by {
			row = append(row, text(r.Get(name)))
		}
		for i, f := range figures {
			row, sums[i] = append(row, quantity(f.of(&r))), sums[i].Plus(f.of(&r))
		}
		t.add(row...)
	}
	total := append([]cell{text("(total)")}, make([]cell, len(by)-1)...)
	for _, n := range sums {
		total = append(total, quantity(n))
	}
	return view{rows: t, text: func(p page) {
		if len(t.rows) > 1 {
			t.add(total...)
		}
		p.listing(t, "No records match.")
	}}
}

func historyCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history",
		Short: "List single records, newest first",
		Example: `  tollbook history --tenant contoso --verdict deny --limit 20
  tollbook history --request-id ID --format json`,
		Args: cobra.NoArgs,
	}
	q := filterFlags(cmd)
	q.flag(cmd, "request-id", "only the request that was given this `id`")
	q.flag(cmd, "event-id", "only the event with this `id`, and its copies")
	q.flag(cmd, "copies", "only copies of events whose `data` is the same as the first's, or differs: same or differs")
	q.boolFlag(cmd, "unread", "only billable records with a meter that could not be read")
	q.flag(cmd, "stream", "only the stream with this `id`")
	after := q.flag(cmd, "after", "go on from the `next` of the page before")
	limit := cmd.Flags().Int("limit", 100, "the most records to show")
	return apiCommand(conn, cmd, func(ctx context.Context, c *client.Client, _ []string) (books.HistoryPage, error) {
		all := books.HistoryPage{Records: []schemas.Record{}, Next: *after}
		for more := true; more; more = all.Next != "" && len(all.Records) < *limit {
			size := min(*limit-len(all.Records), api.MaxHistory)
			next, err := getRecords[books.HistoryPage](ctx, c, "history", q.values("limit", strconv.Itoa(size), "after", all.Next))
			if err != nil {
				return all, err
			}
			all.Records, all.Next, all.Charged = append(all.Records, next.Records...), next.Next, cmp.Or(all.Charged, next.Charged)
		}
		return all, nil
	}, historyView)
}

// historyView gives people the columns that the records have use for, and scripts all of them.
func historyView(all books.HistoryPage) view {
	ofRequests := []string{"time", "tenant", "credential", "api", "verdict", "scope", "policy", "status", "units", "bytes", "request_id"}
	full := newTable(slices.Concat(ofRequests, []string{"application", "plan", "tier", "service", "billable", "meters", "shadow", "degraded",
		"duration_us", "retry_after_ms", "node", "region", "snapshot", "stream", "seq",
		"kind", "event", "event_source", "event_id", "copy", "dimensions", "unread", "awaits_outcome"})...)
	for _, r := range all.Records {
		full.add(timestampUS(r.TimeUS), text(r.Tenant), text(r.Credential), text(r.API), text(r.Verdict), text(r.Scope), text(r.Policy),
			number(r.Status), number(r.Units), number(r.Bytes), text(r.RequestID),
			text(r.Application), text(r.Plan), text(r.Tier), text(r.Service), boolean(r.Billable()),
			text(human.Pairs(r.Meters)), text(strings.Join(r.Shadow, " ")), boolean(r.Degraded),
			number(r.DurationUS), number(r.RetryAfterMS), text(r.Node), text(r.Region), number(r.Snapshot), text(r.Stream), number(r.Seq),
			text(r.Kind), text(r.EventType), text(r.EventSource), text(r.EventID), text(r.Copy), text(human.Pairs(r.Dimensions)),
			text(strings.Join(r.UnreadMeters, " ")), boolean(r.AwaitsOutcome))
	}
	if !slices.ContainsFunc(all.Records, func(r schemas.Record) bool { return r.Kind != schemas.KindEvent }) {
		ofRequests = ofRequests[:2]
	}
	brief := full.only(append(ofRequests, full.filled("kind", "event", "event_id", "copy", "meters", "unread", "dimensions")...))
	return view{rows: full, next: all.Next, text: func(p page) { p.listing(brief, "No records match.") }}
}
