package cli

// The commands about all tenants at once: periods, revenue, search, and who needs attention.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/client"
)

// missingParts is the failure of a command that could print only some of its result, or nil.
func missingParts(f overview.Freshness) error {
	var errs []error
	for _, m := range f.Missing {
		errs = append(errs, fmt.Errorf("the figures lack the part %q: %s", m.Part, printable(m.Error)))
	}
	return errors.Join(errs...)
}

func monthsFlags(cmd *cobra.Command) query {
	q := query{}
	q.flag(cmd, "limit", "the most `months` to show (default 240)")
	q.flag(cmd, "after", "go on from the `next` of the page before")
	return q
}

func periodsCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "periods", Short: "List the periods as closed, partly closed or open, and say why one cannot close", Args: cobra.NoArgs,
		Example: `  tollbook bill periods`,
	}
	return apiCommand(conn, cmd, get[overview.PeriodList]("/periods", monthsFlags(cmd)), func(list overview.PeriodList) view {
		rows := periodsTable(list.Periods...)
		return view{rows: rows, next: list.Next, failure: missingParts(list.Freshness), text: func(p page) {
			p.listing(rows, "")
			printRemarks(p, list.Periods...)
		}}
	})
}

func periodsTable(periods ...overview.Summary) *table {
	t := newTable("period", "state", "issued", "not_issued", "currency", "invoiced", "credits", "net", "prepaid", "due", "revenue")
	for _, s := range periods {
		money := s.Money
		if len(money) == 0 {
			money = []overview.Money{{}}
		}
		for _, m := range money {
			t.add(text(s.Period), text(s.State), number(s.Issued), number(s.NotIssued), text(m.Currency),
				decimal(m.Invoiced), decimal(m.Credits), decimal(m.Net), decimal(m.Prepaid), decimal(m.Due), decimal(m.Revenue))
		}
	}
	return t
}

func printRemarks(p page, periods ...overview.Summary) {
	for _, s := range periods {
		if remark := s.CorrectionsText(); remark != "" {
			p.line("\n%s: %s", s.Period, remark)
		}
		for _, o := range s.Obstacles {
			p.line("\n%s cannot close for %s.\n  %s %s", s.Period, printable(o.Whom()), printable(o.Why), o.When)
		}
	}
}

// listFlags adds the flags of a list that is sorted by one of some columns.
func listFlags(cmd *cobra.Command, columns string) query {
	q := pageFlags(cmd, query{})
	q.flag(cmd, "sort", "the `column` to sort by, after a minus sign for descending order: "+columns)
	q.flag(cmd, "plan", "only the plan of this `name`")
	return q
}

func periodCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "period MONTH", Short: "Show a period, and search or sort its invoices, issued or not", Args: namesOnly(1),
		Example: `  tollbook bill period 2026-11 --sort=-total --limit 10
  tollbook bill period 2026-11 --state unproven`,
	}
	q := listFlags(cmd, "name, id, number, plan, state, total, credits or net")
	q.flag(cmd, "search", "only invoices with these `words` in their tenant's name, id or external id, or in their number")
	q.flag(cmd, "state", "only invoices in this `state`: issued, void, ready, not_ended or unproven")
	q.flag(cmd, "currency", "only invoices in this `currency`")
	q.boolFlag(cmd, "pending", "only the invoices of tenants that have a pending correction")
	return apiCommand(conn, cmd, get[overview.Period]("/periods/%s", q), func(found overview.Period) view {
		rows := newTable("tenant", "name", "number", "plan", "state", "currency", "total", "credits", "net", "pending")
		for _, e := range found.Invoices {
			rows.add(text(e.Tenant), text(e.Name), text(e.Number), text(e.Plan), text(e.State), text(e.Currency), decimal(e.Total), decimal(e.Credits), decimal(e.Net), decimal(e.Pending))
		}
		return view{rows: rows, next: found.Next, failure: missingParts(found.Freshness), text: func(p page) {
			p.listing(periodsTable(found.Summary), "")
			printRemarks(p, found.Summary)
			p.line("")
			p.listing(rows, "No invoice matches.")
		}}
	})
}

func revenueCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "revenue", Short: "Show each period's revenue by plan, or its largest tenants", Args: cobra.NoArgs,
		Long: `Show each period's revenue by plan, or its largest tenants.

Revenue is the invoices' totals, less credit notes and void invoices, plus what balances paid.
A period that is not closed has an estimate for its open tenants.`,
		Example: `  tollbook bill revenue
  tollbook bill revenue --by tenant --limit 1`,
	}
	by := &choice{"plan", []string{"plan", "tenant"}}
	cmd.Flags().Var(by, "by", "a row for each plan, or for each of the 10 largest tenants")
	return apiCommand(conn, cmd, get[overview.PeriodList]("/periods", monthsFlags(cmd)), func(list overview.PeriodList) view {
		plans, tenants := newTable("period", "plan", "currency", "revenue", "estimate"), newTable("period", "tenant", "name", "plan", "currency", "revenue", "estimate")
		for _, s := range list.Periods {
			estimate := boolean(s.State != overview.Closed)
			for _, m := range s.Money {
				for _, p := range m.Plans {
					plans.add(text(s.Period), text(p.Plan), text(m.Currency), decimal(p.Revenue), estimate)
				}
				for _, t := range m.Largest {
					tenants.add(text(s.Period), text(t.Tenant), text(t.Name), text(t.Plan), text(m.Currency), decimal(t.Revenue), estimate)
				}
			}
		}
		rows := map[string]*table{"plan": plans, "tenant": tenants}[by.value]
		return view{rows: rows, ifEmpty: "There is no revenue.", next: list.Next, failure: missingParts(list.Freshness)}
	})
}

// withWords is a call whose arguments, joined by spaces, are one parameter.
func withWords[T any](path, parameter string, q query) call[T] {
	return func(ctx context.Context, c *client.Client, args []string) (T, error) {
		return client.Get[T](ctx, c, path, q.values(parameter, strings.Join(args, " ")))
	}
}

func tenantEntries(entries []overview.TenantEntry) *table {
	t := newTable("tenant", "name", "external_id", "plan", "status")
	for _, e := range entries {
		t.add(text(e.Tenant), text(e.Name), text(e.ExternalID), text(e.Plan), text(e.Status))
	}
	return t
}

func findTenantsCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "find [WORD]...", Short: "Search, filter and sort tenants, and those that remain only on invoices",
		Example: `  tollbook tenants find contoso ltd
  tollbook tenants find --status suspended --sort plan`,
	}
	q := listFlags(cmd, "name, id, external_id, plan or status")
	q.flag(cmd, "status", "only this `status`: active, suspended, inactive, deleted or unlisted")
	return apiCommand(conn, cmd, withWords[overview.TenantList]("/directory", "search", q), func(list overview.TenantList) view {
		return view{rows: tenantEntries(list.Tenants), ifEmpty: "No tenant matches.", next: list.Next}
	})
}

func searchCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "search WORD...", Short: "Find tenants, invoices and credit notes by name, id, external id or number", Args: cobra.MinimumNArgs(1),
		Example: `  tollbook search contoso
  tollbook search INV-000012`,
	}
	return apiCommand(conn, cmd, withWords[overview.Found]("/search", "text", nil), func(found overview.Found) view {
		rows := newTable("kind", "number", "tenant", "name", "period", "currency", "amount", "status")
		addDocuments := func(documents []overview.Document) {
			for _, d := range documents {
				status := map[bool]string{false: "issued", true: "void"}[d.Void]
				rows.add(text(d.Kind), text(d.Number), text(d.Tenant), text(d.Name), text(d.Period), text(d.Currency), decimal(d.Amount), text(status))
			}
		}
		addDocuments(found.Numbered)
		for _, e := range found.Tenants {
			rows.add(text("tenant"), cell{}, text(e.Tenant), text(e.Name), cell{}, cell{}, decimal(""), text(e.Status))
		}
		addDocuments(found.Documents)
		v := view{rows: rows, ifEmpty: "Nothing matches."}
		if found.Matched > len(found.Tenants) {
			v.after = append(v.after, fmt.Sprintf("%s tenants match. `tollbook tenants find` lists them all.", number(found.Matched)))
		}
		if found.MoreDocuments {
			v.after = append(v.after, "There are older invoices. `tollbook bill invoices --tenant` lists them all.")
		}
		return v
	})
}

func attentionCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "attention", Short: "List the tenants that are near a limit or out of balance", Args: cobra.NoArgs,
		Example: `  tollbook tenants attention`,
	}
	return apiCommand(conn, cmd, get[overview.Attention]("/attention", nil), func(a overview.Attention) view {
		rows := newTable("tenant", "name", "state", "limit", "used", "remaining", "unit", "until")
		for _, b := range a.Balances.Tenants {
			rows.add(text(b.Tenant), text(b.Name), text(b.State), text("balance"), decimal(""), decimal(b.Available), text(b.Currency), timestamp(b.RunsOut))
		}
		for _, l := range a.Limits.Tenants {
			rows.add(text(l.Tenant), text(l.Name), text("near_limit"), text(l.Limit.Name), percent(l.Share), quantity(l.Remaining), text(cmp.Or(l.Currency, l.Limit.Meter, "units")), timestamp(l.Resets))
		}
		v := view{rows: rows, failure: missingParts(a.Freshness), after: labelled("note", a.Balances.Unpriced)}
		if v.failure == nil {
			v.ifEmpty = "No tenant is near a limit or out of balance."
		}
		if a.Limits.More || a.Balances.Total > len(a.Balances.Tenants) {
			v.after = append(v.after, "There are more. Each list has the 100 most pressing.")
		}
		return v
	})
}
