package cli

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func excludeCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exclude --tenant NAME --from TIME --to TIME --reason TEXT --id KEY",
		Short: "Take usage out of billing, once for each --id",
		Long: `Take usage out of billing, once for each --id.

The records stay as they are, so usage and history still show them. An open period does not bill them, and a closed
one is corrected on the tenant's next invoice. Records that arrive later and match are excluded too.`,
		Example: `  tollbook usage exclude --tenant contoso --credential web-1 --from 2026-11-03T09:12:00Z --to 2026-11-04 --dry-run
  tollbook usage exclude --tenant contoso --event-id job-4711 --reason "Sent bytes as gigabytes" --id SUP-208`,
		Args: cobra.NoArgs,
	}
	var e api.NewExclusion
	flags := []struct {
		into        *string
		name, usage string
	}{
		{&e.Tenant, "tenant", "the tenant's `name`"},
		{&e.From, "from", "the first date or RFC 3339 `time`"},
		{&e.To, "to", "the date or `time` before which it ends"},
		{&e.Period, "period", "a `month` such as 2026-11, in place of --from and --to"},
		{&e.Zone, "zone", "the IANA time `zone` of --period and of dates (default UTC)"},
		{&e.Application, "application", "only the application of this `name`"},
		{&e.Credential, "credential", "only the credential of this `name`"},
		{&e.Service, "service", "only the service of this `name`"},
		{&e.API, "api", "only the route of this `pattern`"},
		{&e.Verdict, "verdict", "only this `verdict`: allow takes requests and leaves events"},
		{&e.Event, "event", "only events of this `type`"},
		{&e.Dimension, "dimension", "only records with this value of a dimension, given as `name=value`"},
		{&e.EventID, "event-id", "only the event with this `id`, which needs no --from or --to"},
		{&e.EventSource, "event-source", "that event's `source`, if several have used its id"},
		{&e.Reason, "reason", "why, for the audit trail"},
		{&e.ID, "id", "a `key` of your own, such as a ticket's number, which makes a retry safe"},
	}
	for _, f := range flags {
		cmd.Flags().StringVar(f.into, f.name, "", f.usage)
	}
	cmd.Flags().BoolVar(&e.DryRun, "dry-run", false, "only show what it is worth, and the tenant's money before and after")
	required(cmd, "tenant")
	beforeRun(cmd, func([]string) error {
		for _, f := range flags { // an unset shell variable must not widen an exclusion
			if cmd.Flags().Changed(f.name) && *f.into == "" {
				return usageError("--%s is empty; give it a value, or leave it out", f.name)
			}
		}
		if !e.DryRun && (e.ID == "" || e.Reason == "") {
			return usageError("give --reason and --id, or --dry-run")
		}
		return nil
	})
	return apiCommand(conn, cmd, send[billing.ExclusionResult](http.MethodPost, "/exclusions", nil, &e), func(r billing.ExclusionResult) view {
		switch {
		case r.Withdrawal != nil:
			return worthView(r, "Withdrawn, and so billed:", "This exclusion has been withdrawn. To exclude the usage again, use another --id.")
		case r.Repeated:
			return worthView(r, "Excluded", "This exclusion had been made already, so nothing has changed.")
		case r.DryRun:
			return worthAndEffectView(r, "Would exclude")
		}
		return worthView(r, "Excluded")
	})
}

func worthAndEffectView(r billing.ExclusionResult, would string) view {
	effect := effectView(r.Effect)
	v := worthView(r, would, effect.after...)
	worth := v.text
	v.text = func(p page) {
		worth(p)
		p.line("")
		effect.text(p)
	}
	return v
}

// worthView says what was done to how many records, and what they are worth in each period.
func worthView(r billing.ExclusionResult, done string, remarks ...string) view {
	t := newTable("period", "closed", "worth", "currency")
	for _, w := range r.Worth {
		worth := decimal(w.Amount)
		if w.TooLarge {
			worth = text("more than an invoice can hold")
		}
		t.add(text(w.Period), boolean(w.Closed), worth, text(w.Currency))
	}
	if r.Records == 0 {
		remarks = append(remarks, "No billable record matches so far, beyond those that other exclusions take. Check the filters with `tollbook usage`.")
	}
	if !r.DryRun && !r.Repeated && slices.ContainsFunc(r.Worth, func(w billing.PeriodWorth) bool { return w.Closed }) {
		remarks = append(remarks, "The tenant's next invoice corrects each closed period.")
	}
	return view{rows: t, after: remarks, text: func(p page) {
		when := "from " + timestamp(r.From).String() + " to " + timestamp(r.To).String()
		if r.EventID != "" {
			when = "at " + timestamp(r.From).String()
		}
		p.line("%s %s of %s, %s.", done, human.Count(r.Records, "billable record"), text(r.Tenant), when)
		p.section("Worth:", t)
	}}
}

func listExclusionsCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "exclusions",
		Short:   "List the exclusions, the latest first",
		Example: `  tollbook usage exclusions --tenant contoso`,
		Args:    cobra.NoArgs,
	}
	q := query{}
	q.flag(cmd, "tenant", "only those of the tenant of this `name`")
	fetch := func(ctx context.Context, c *client.Client, _ []string) (billing.ExclusionPage, error) {
		all := billing.ExclusionPage{Exclusions: []billing.Exclusion{}}
		for after := "0"; after != ""; {
			next, err := client.Call[billing.ExclusionPage](ctx, c, client.Request{Method: http.MethodGet, Path: "/exclusions", Query: q.values("after", after, "limit", "1000")})
			if err != nil {
				return all, err
			}
			all.Exclusions, after = append(all.Exclusions, next.Exclusions...), next.Next
		}
		return all, nil
	}
	return apiCommand(conn, cmd, fetch, func(all billing.ExclusionPage) view {
		t := newTable("id", "tenant", "from", "to", "only", "reason", "added_at", "withdrawn_at")
		for _, e := range all.Exclusions {
			var withdrawn cell
			if e.Withdrawal != nil {
				withdrawn = timestamp(e.Withdrawal.Time)
			}
			t.add(text(e.ID), text(e.Tenant), timestamp(e.From), timestamp(e.To), text(strings.Join(e.Filters(), ", ")), text(e.Reason), timestamp(e.AddedAt), withdrawn)
		}
		return view{rows: t, text: func(p page) { p.listing(t, "No usage has been excluded.") }}
	})
}

func withdrawExclusionCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "withdraw --id KEY --reason TEXT",
		Short:   "Withdraw an exclusion, so that its usage is billed after all",
		Example: `  tollbook usage withdraw --id SUP-208 --reason "The customer did make these calls"`,
		Args:    cobra.NoArgs,
	}
	q := reasonFlag(cmd)
	id := cmd.Flags().String("id", "", "the `key` that the exclusion was made with")
	required(cmd, "id")
	requiredUnlessDry(cmd, q.boolFlag(cmd, "dry-run", dryRunUsage), "reason")
	withdraw := func(ctx context.Context, c *client.Client, _ []string) (billing.ExclusionResult, error) {
		return post[billing.ExclusionResult]("/exclusions/%s/withdraw", q)(ctx, c, []string{*id})
	}
	return apiCommand(conn, cmd, withdraw, func(r billing.ExclusionResult) view {
		if r.Repeated {
			return worthView(r, "Put back", "This exclusion had been withdrawn already, so nothing has changed.")
		} else if r.DryRun {
			return worthAndEffectView(r, "Would put back")
		}
		return worthView(r, "Put back")
	})
}
