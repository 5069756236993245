package cli

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func rulesCommand(conn *connector) *cobra.Command {
	o := objectKind[api.RuleView]{conn, "rule", "exports-per-tenant", []string{"mode", "priority", "limit", "scope"}, func(v api.RuleView) (api.State, []cell) {
		mode, limit := text(v.Mode), text(limitText(v.Limit))
		if e := v.Effect; e != nil && (e.Deleted || (e.Refuses == api.RefusesAll) != (v.Mode == rules.Enforce) || e.Refuses == api.RefusesSome) {
			mode.shown += " (" + e.Label + ")"
		}
		if v.FailMode == rules.FailStatic {
			limit.shown += ", failMode STATIC"
		}
		return v.State, []cell{mode, number(v.Priority), limit, text(scopeText(v.Scope))}
	}}
	q := query{}
	list := o.listBy(q, "service")
	q.flag(list, "search", "only those with this `text` in their id")
	q.boolFlag(list, "deleted", "list the deleted rules instead, which rollback can bring back")
	promote := &cobra.Command{
		Use: "promote ID", Short: "Enforce a rule that has been in shadow for long enough", Args: namesOnly(1),
		Example: `  tollbook rules promote exports-per-tenant`,
	}
	apiCommand(conn, promote, o.change(promote, writeFlags(promote, true), http.MethodPost, "/promote", false), receiptView)
	return group("rules", "Manage rules", list, getRuleCommand(o), o.put(), o.delete(), o.versions(), o.rollBack(), promote, impactCommand(conn), refusalsCommand(conn))
}

func getRuleCommand(o objectKind[api.RuleView]) *cobra.Command {
	cmd, q := &cobra.Command{
		Use: "get ID", Short: "Show a rule and what it does now; with --format json, all of it, as put takes it", Args: namesOnly(1),
		Example: o.example("get ID --format json"),
	}, query{}
	q.boolFlag(cmd, "deleted", "show it even if it is deleted, as it last was")
	return apiCommand(o.conn, cmd, get[api.RuleView](o.path(), q), func(v api.RuleView) view {
		t := o.table(v)
		return view{rows: t, text: func(p page) {
			p.table(t)
			if e := v.Effect; e != nil { // an older server gives none
				p.line("\n%s", printable(strings.Join(append([]string{e.Verdict()}, e.Causes...), " ")))
				p.section("Outranked by:", rivalsTable(e.OutrankedBy))
				p.section("When enforced, it outranks:", rivalsTable(e.Outranks))
			}
		}}
	})
}

func rivalsTable(rivals []store.Rival) *table {
	t := newTable("rule", "limit", "shared_requests")
	for _, r := range rivals {
		t.add(text(r.ID), text(limitText(r.Limit)), text(scopeText(r.Shared)))
	}
	return t
}

func limitText(l rules.Limit) string {
	meter := ""
	if l.Meter != "" {
		meter = " " + l.Meter
	}
	switch {
	case l.Concurrency > 0:
		return fmt.Sprintf("%d in flight", l.Concurrency)
	case l.Spend != "":
		return fmt.Sprintf("spend %s a calendar %s", l.Spend, l.Per)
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

func impactCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "impact ID", Short: "Show whom a shadow rule would have throttled", Args: namesOnly(1),
		Example: `  tollbook rules impact exports-per-tenant`,
		Long: `Show whom a shadow rule would have throttled.

It covers the rule's last version in shadow, in the regions that have it. Given a span, it counts
every request in the rule's scope in that time, even from when the rule was not in shadow.
The records of a replay have the log's times, so they need a span.`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "limit", "the most `rows` to show (default 100)")
	return apiCommand(conn, cmd, get[api.ImpactReport]("/rules/%s/impact", q), func(report api.ImpactReport) view {
		t := newTable("tenant", "application", "credential", "requests", "would_throttle", "first", "last")
		for _, r := range report.Rows {
			t.add(text(r.Tenant), text(r.Application), text(r.Credential), number(r.Requests), number(r.WouldThrottle), timestampUS(r.FirstUS), timestampUS(r.LastUS))
		}
		return view{rows: t, text: func(p page) {
			if report.ShadowVersion != 0 {
				p.line("Version %d went into shadow at %s.", report.ShadowVersion, timestamp(report.Since))
			}
			switch {
			case report.ShadowVersion == 0 && q.values()["from"]+q.values()["to"]+q.values()["period"] == "":
				p.line("It has no time in shadow to report on. `tollbook rules refusals` shows whom it refuses.")
			case report.Requests == 0:
				p.line("It has seen no request in its scope, so nothing is known of its impact.")
			default:
				p.line("It would have throttled %s of %s in its scope, from %s.", number(report.WouldThrottle), human.Count(report.Requests, "request"), human.Count(report.Callers, "credential"))
			}
			if report.Unreached > 0 {
				p.line("That leaves out %s in regions that its rollout had not reached.", human.Count(report.Unreached, "request"))
			}
			p.section("Most throttled:", t)
		}}
	})
}

func refusalsCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "refusals ID", Short: "Show whom a rule has refused, by default in the last 15 minutes", Args: namesOnly(1),
		Example: `  tollbook rules refusals exports-per-tenant`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "limit", "the most `rows` to show (default 100)")
	return apiCommand(conn, cmd, get[api.RefusalReport]("/rules/%s/refusals", q), func(report api.RefusalReport) view {
		t := newTable("tenant", "application", "credential", "refused", "first", "last")
		for _, r := range report.Rows {
			t.add(text(r.Tenant), text(r.Application), text(r.Credential), number(r.Requests), timestampUS(r.FirstUS), timestampUS(r.LastUS))
		}
		return view{rows: t, text: func(p page) {
			when := "in that time"
			if !report.Since.IsZero() {
				when = "since " + timestamp(report.Since).shown
			}
			p.line("It refused %s %s, from %s.", human.Count(report.Requests, "request"), when, human.Count(report.Callers, "credential"))
			p.section("Most refused:", t)
		}}
	})
}

func rolloutsCommand(conn *connector) *cobra.Command {
	list, q := &cobra.Command{
		Use: "list", Short: "List the rollouts under way, newest first", Args: cobra.NoArgs,
		Example: `  tollbook rollouts list --state all`,
	}, query{}
	q.flag(list, "state", "those in this `state` instead: running, paused, halted, complete, superseded, rolled-back or all")
	q.flag(list, "service", "only those of the service of this `name`")
	apiCommand(conn, list, get[api.RolloutPage]("/rollouts", pageFlags(list, q)), func(result api.RolloutPage) view {
		v := rolloutsView(result.Rollouts...)
		v.next = result.Next
		return v
	})
	return group("rollouts", "Follow and steer rule changes on their way through the regions", list,
		steerCommand(conn, "pause", "Keep a rollout from further waves"),
		steerCommand(conn, "resume", "Let a paused or halted rollout go on; this overrules a halt for refusals"),
		steerCommand(conn, "rollback", "Give a rollout's rules their earlier versions, everywhere at once, unless they have been edited since"))
}

func steerCommand(conn *connector, verb, short string) *cobra.Command {
	cmd := &cobra.Command{
		Use: verb + " ROLLOUT", Short: short, Args: namesOnly(1),
		Example: "  tollbook rollouts " + verb + ` 812 --reason "INC-42"`,
	}
	q := reasonFlag(cmd)
	if verb == "rollback" {
		q.boolFlag(cmd, "force", forceUsage)
	}
	steer := func(ctx context.Context, c *client.Client, args []string) (api.Steered, error) {
		if strings.Trim(args[0], "0123456789") != "" {
			return api.Steered{}, usageError("%.40q is not a rollout's number; `tollbook rollouts list` shows them", args[0])
		}
		return post[api.Steered]("/rollouts/%s/"+verb, q)(ctx, c, args)
	}
	return apiCommand(conn, cmd, steer, func(result api.Steered) view {
		v := rolloutsView(result.Rollout)
		v.before = labelled("note", result.Notices)
		return v
	})
}

func rolloutsView(list ...rollouts.Rollout) view {
	const named = 3
	all := newTable("rollout", "state", "wave", "waves", "next_wave", "service", "rules", "actor", "started", "cause")
	brief, causes := newTable("rollout", "state", "wave", "next_wave", "service", "rules", "actor"), newTable("rollout", "cause")
	skipped := newTable("rollout", "rules")
	for _, r := range list {
		id, next := text(fmt.Sprint(r.ID)), timestamp(r.NextWave) // the id has no commas, so that it can be pasted into a command
		all.add(id, text(r.State), number(r.Wave), number(r.Waves), next, text(r.Service), text(strings.Join(r.Rules, ",")), text(r.Actor), timestamp(r.Started), text(r.Cause))
		if len(r.Rules) > named {
			r.Rules = append(r.Rules[:named:named], "…")
		}
		brief.add(id, text(r.State), text(fmt.Sprintf("%d of %d", r.Wave, r.Waves)), next, text(r.Service), text(strings.Join(r.Rules, ", ")), text(r.Actor))
		if r.Cause != "" {
			causes.add(id, text(r.Cause))
		}
		if len(r.Skipped) > 0 {
			skipped.add(id, text(strings.Join(r.Skipped, ", ")))
		}
	}
	return view{rows: all, text: func(p page) {
		p.listing(brief, "There are no such rollouts.")
		p.section("Causes:", causes)
		p.section("Not rolled back, because of a later edit:", skipped)
	}}
}
