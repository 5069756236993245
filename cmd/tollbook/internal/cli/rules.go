package cli

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func (a *app) rulesCommand() *cobra.Command {
	o := objectCommands[api.RuleView]{a, "rule", "exports-per-tenant", []string{"mode", "priority", "limit", "scope"}, func(v api.RuleView) (api.State, []cell) {
		return v.State, []cell{text(v.Mode), number(v.Priority), text(limitText(v.Limit)), text(scopeText(v.Scope))}
	}}
	promote := &cobra.Command{
		Use: "promote ID", Short: "Enforce a rule that has been in shadow for long enough", Args: namesOnly(1),
		Example: `  tollbook rules promote exports-per-tenant`,
	}
	w := a.writeFlags(promote, true)
	promote.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		return w.send(ctx, c, o.path(args[0]), client.Request{Method: http.MethodPost, Path: "/promote"}, false)
	})
	return group("rules", "Manage rules", append(o.all("service"), promote, a.impactCommand())...)
}

func limitText(l rules.Limit) string {
	meter := ""
	if l.Meter != "" {
		meter = " " + l.Meter
	}
	switch {
	case l.Concurrency > 0:
		return fmt.Sprintf("%d in flight", l.Concurrency)
	case l.Ceiling > 0:
		return fmt.Sprintf("%d%s a calendar %s", l.Ceiling, meter, l.Per)
	case l.Burst > 0 && l.Burst != l.Rate:
		return fmt.Sprintf("%d%s per %s, burst %d", l.Rate, meter, l.Per, l.Burst)
	}
	return fmt.Sprintf("%d%s per %s", l.Rate, meter, l.Per)
}

func scopeText(s rules.RuleScope) string {
	var fields []string
	for _, f := range [][2]string{
		{"service", s.Service}, {"api", s.API}, {"plan", s.Plan}, {"tenant", s.Tenant}, {"application", s.Application}, {"credential", s.Credential},
	} {
		if f[1] != "" {
			fields = append(fields, f[0]+"="+f[1])
		}
	}
	if len(fields) == 0 {
		return "(all)"
	}
	return strings.Join(fields, ", ")
}

func (a *app) impactCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "impact ID", Short: "Show whom a shadow rule would have throttled", Args: namesOnly(1),
		Example: `  tollbook rules impact exports-per-tenant`,
		Long: `Show whom a shadow rule would have throttled.

It covers the rule's last version in shadow or, given a span, every version in that time.
The records of a replay have the log's times, so they need a span.`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "limit", "the most `rows` to show (default 100)")
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		report, err := client.Get[api.ImpactReport](ctx, c, client.Path("/rules/%s/impact", args[0]), q.values())
		if err != nil {
			return err
		}
		t := newTable("tenant", "application", "credential", "requests", "would_throttle", "first", "last")
		for _, r := range report.Rows {
			t.add(text(r.Tenant), text(r.Application), text(r.Credential), number(r.Requests), number(r.WouldThrottle), moment(r.FirstUS), moment(r.LastUS))
		}
		return show(a, report, t, func(p page) {
			if report.ShadowVersion != 0 {
				p.line("Version %d went into shadow at %s.", report.ShadowVersion, instant(report.Since))
			}
			p.line("It would have throttled %s of %s in its scope, from %s.", number(report.WouldThrottle), human.Count(report.Requests, "request"), human.Count(report.Callers, "credential"))
			p.section("Most throttled:", t)
		})
	})
	return cmd
}
