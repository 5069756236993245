package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

func (a *app) reconcileCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "reconcile",
		Short:   "Set the records beside the counters and the limits",
		Example: `  tollbook reconcile --period 2026-11`,
		Args:    cobra.NoArgs,
	}
	q, values := proofFlags(cmd)
	q.flag(cmd, "tenant", "only the tenant of this `name`")
	q.flag(cmd, "rows", "the most `rows` of drift and of overshoot (default 100)")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		report, err := client.Get[reconcile.Report](ctx, c, "/v1/reconcile", values())
		if err != nil {
			return err
		}
		limits := limitsTable(&report)
		err = show(a, report, limits, func(p page) {
			p.reconciliation(&report)
			if p.section("By tenant and limit, worst first:", limits); uint64(len(limits.rows)) < report.Overshoot.TotalRows {
				p.line("Of %s. Raise --rows to see more.", count(report.Overshoot.TotalRows, "row"))
			}
		})
		if err != nil {
			return err
		}
		return tieOut(&report)
	})
	return cmd
}

func tieOut(r *reconcile.Report) error {
	switch {
	case r.TiesOut():
		return nil
	case !r.Complete:
		return errIncomplete
	}
	return exitError{exitIncomplete, fmt.Errorf("the books do not tie out: %s unexplained", count(r.Unexplained, "record"))}
}

func (p page) reconciliation(r *reconcile.Report) {
	p.proof(r.Proof)
	t := r.Totals
	p.line("Records:   %s = %s billable + %s not billable + %s denied + %s shed; %s unexplained",
		number(t.Records), number(t.Billable), number(t.NotBillable), number(t.Denied), number(t.Shed), number(r.Unexplained))
	drift := "unknown, since no counter reported on these records"
	if r.Drift != nil {
		drift = fmt.Sprintf("%s between counters and records, over %s", count(*r.Drift, "unit"), count(r.Coverage.Reported, "request"))
		if r.Coverage.Unknown > 0 {
			drift += fmt.Sprintf("; unknown for %s more", number(r.Coverage.Unknown))
		}
	}
	p.line("Drift:     %s", drift)
	if o := r.Overshoot; o.Windows == 0 {
		p.line("Overshoot: none, since no limit counted these records")
	} else {
		p.line("Overshoot: %s at p99 and %s at worst, over %s", percent(o.P99), percent(o.Max), count(o.Windows, "window"))
	}
}

// limitsTable puts drift and overshoot side by side, for each tenant and limit that either lists.
func limitsTable(r *reconcile.Report) *table {
	drift := map[reconcile.Subject]int64{}
	for _, row := range r.DriftRows {
		drift[row.Subject] += row.Drift
	}
	driftKnown := r.Drift != nil && uint64(len(r.DriftRows)) == r.DriftTotalRows
	t := newTable("tenant", "scope", "policy", "limit", "admitted", "refused", "drift", "overshoot_p99", "overshoot_max")
	blank := cell{numeric: true}
	for _, row := range r.Overshoot.Rows {
		drifted := blank
		if n, listed := drift[row.Subject]; listed || driftKnown {
			drifted = number(n)
		}
		delete(drift, row.Subject)
		t.add(tenantCell(row.Tenant), text(row.Scope), text(row.Policy), text(describeLimit(row.Limit)),
			number(row.Admitted), number(row.Refused), drifted, percent(row.P99), percent(row.Max))
	}
	for _, row := range r.DriftRows {
		if _, left := drift[row.Subject]; left {
			t.add(tenantCell(row.Tenant), text(row.Scope), text(row.Policy), cell{}, number(row.Recorded), blank, number(row.Drift), blank, blank)
		}
	}
	return t
}

func tenantCell(tenant string) cell {
	if tenant == "" {
		return cell{shown: "(shared)"}
	}
	return text(tenant)
}

func describeLimit(l schemas.Limit) string {
	if l.PerUS != 0 {
		per, _ := rules.Duration(time.Duration(l.PerUS) * time.Microsecond).MarshalText() // it cannot fail
		return fmt.Sprintf("%d per %s, burst %d", l.Rate, per, l.Burst)
	}
	period := rules.Month
	if length := time.Duration(l.PeriodToUS-l.PeriodFromUS) * time.Microsecond; length < 12*time.Hour {
		period = rules.Hour
	} else if length < 48*time.Hour {
		period = rules.Day
	}
	return fmt.Sprintf("ceiling %d per %s", l.Ceiling, period)
}
