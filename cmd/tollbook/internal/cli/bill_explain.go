package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

func explainCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain LINE",
		Short: "Show the days, routes, credentials and records behind a line of an invoice or an estimate",
		Example: `  tollbook bill explain INV-000012.2
  tollbook bill explain INV-000012.2 --all --format csv`,
		Args: namesOnly(1),
	}
	limit := cmd.Flags().Int("limit", 100, "the most records to show")
	all := cmd.Flags().Bool("all", false, "show every record")
	after := cmd.Flags().String("after", "", "go on from the `next` of the page before")
	tenant := cmd.Flags().String("tenant", "", "the line's tenant, which a tenant's token and an estimate's line must `name`")
	only := query{}
	only.flag(cmd, "day", "only this `day` of the line, such as 2026-11-30")
	only.flag(cmd, "route", "only this `route` of the line")
	only.flag(cmd, "credential", "only this `application/credential` of the line")
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, args []string) error {
		path := client.Path("/lines/%s", args[0])
		if *tenant != "" {
			path = client.Path("/tenants/%s/lines/%s", *tenant, args[0])
		}
		if *all && *after == "" && conn.out.format.value == "csv" {
			return streamRecords(ctx, c, conn.out, client.Request{Method: http.MethodGet, Path: path + "/records", Query: only.values()})
		} else if *all {
			*limit = math.MaxInt
		}
		read := func(after string, have int) (billing.Explanation, error) {
			return client.Get[billing.Explanation](ctx, c, path, only.values("limit", strconv.Itoa(min(*limit-have, api.MaxHistory)), "after", after))
		}
		e, err := read(*after, 0)
		for err == nil && e.Next != "" && len(e.Records) < *limit {
			var next billing.Explanation
			next, err = read(e.Next, len(e.Records))
			e.Records, e.Quantities, e.Next = append(e.Records, next.Records...), append(e.Quantities, next.Quantities...), next.Next
		}
		if err != nil {
			return err
		}
		return show(conn.out, e, explanationView(e))
	})
}

func streamRecords(ctx context.Context, c *client.Client, out *printer, r client.Request) error {
	response, err := c.Do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if _, err := io.Copy(out.stdout, response.Body); errors.Is(err, syscall.EPIPE) {
		return asOutputError(err)
	} else if err != nil {
		return fmt.Errorf("the records were cut short, and do not add up to the line: %w", err)
	}
	return nil
}

func explanationView(e billing.Explanation) view {
	records := newTable("time", "application", "credential", "api", "status", "quantity", "request_id", "stream", "seq", "event", "event_id", "dimensions")
	for i, r := range e.Records {
		records.add(timestampUS(r.TimeUS), text(r.Application), text(r.Credential), text(r.API), number(r.Status), quantity(e.Quantities[i]),
			text(r.RequestID), text(r.Stream), number(r.Seq), text(r.EventType), text(r.EventID), text(human.Pairs(r.Dimensions)))
	}
	v := view{rows: records, next: e.Next, text: func(p page) {
		p.line("%s for %s, in %s (%s)", cmp.Or(e.Invoice, "The estimate"), text(e.Tenant), e.Line.Currency, e.Timezone)
		printVoid(p, e.Void, e.Replaces)
		line := newLineTable()
		line.addInvoiced(e.Line, e.Timezone)
		printLines(p, line)
		if e.Part != nil {
			p.line("\nPlan %s, for %d of the month's %d days.", text(e.Part.Plan), e.Part.Days, e.Part.Of)
		}
		if e.Meter == "" {
			p.line("No records are behind this line.")
		}
		printShares(p, "day", &e, e.Days)
		printShares(p, "route", &e, e.Routes)
		printShares(p, "credential", &e, e.Credentials)
		p.section("Records, newest first:", records.only(records.filled(records.columns...)))
	}}
	if len(e.Retired) > 0 {
		v.after = []string{"Retention has dropped the records of " + strings.Join(e.Retired, ", ") + " (UTC). The days, routes and credentials still count them."}
	}
	return v
}

func printShares(p page, key string, e *billing.Explanation, shares []books.Share) {
	t := newTable(key, "requests", "quantity")
	var requests int64
	for _, s := range shares {
		t.add(text(s.Key), number(s.Requests), quantity(s.Quantity))
		requests += s.Requests
	}
	if len(shares) > 1 && e.Aggregate == "" {
		t.add(text("(total)"), number(requests), quantity(books.SumOf(shares)))
	}
	what := map[price.Aggregate]string{"": "Billable", price.Max: "Greatest", price.Latest: "Latest", price.Unique: "Distinct values of"}[e.Aggregate]
	p.section(what+" "+printable(e.Meter)+", by "+key+":", t)
}
