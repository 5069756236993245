package cli

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) rolloutsCommand() *cobra.Command {
	list, q := &cobra.Command{
		Use: "list", Short: "List the rollouts under way, newest first", Args: cobra.NoArgs,
		Example: `  tollbook rollouts list --state all`,
	}, query{}
	q.flag(list, "state", "those in this `state` instead: running, paused, halted, complete, superseded, rolled-back or all")
	q.flag(list, "service", "only those of the service of this `name`")
	pageFlags(list, q)
	list.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.RolloutPage](ctx, c, "/rollouts", q.values())
		if err != nil {
			return err
		}
		defer a.sayNext(result.Next)
		return showRollouts(a, result, result.Rollouts...)
	})
	return group("rollouts", "Follow and steer rule changes on their way through the regions", list,
		a.steerCommand("pause", "Keep a rollout from further waves"),
		a.steerCommand("resume", "Let a paused or halted rollout go on; this overrules a halt for refusals"),
		a.steerCommand("rollback", "Give a rollout's rules their earlier versions, everywhere at once"))
}

func (a *app) steerCommand(verb, short string) *cobra.Command {
	cmd := &cobra.Command{
		Use: verb + " ROLLOUT", Short: short, Args: namesOnly(1),
		Example: "  tollbook rollouts " + verb + ` 812 --reason "INC-42"`,
	}
	reason, force := reasonFlag(cmd), false
	if verb == "rollback" {
		cmd.Flags().BoolVar(&force, "force", false, forceUsage)
	}
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		if strings.Trim(args[0], "0123456789") != "" {
			return usageError("%.40q is not a rollout's number; `tollbook rollouts list` shows them", args[0])
		}
		r := client.Request{Method: http.MethodPost, Path: client.Path("/rollouts/%s/", args[0]) + verb, Query: map[string]string{"reason": *reason}}
		if force {
			r.Query["force"] = "true"
		}
		result, err := client.Call[api.Steered](ctx, c, r)
		if err != nil {
			return err
		}
		a.sayNotices(result.Notices)
		return showRollouts(a, result, result.Rollout)
	})
	return cmd
}

func showRollouts[T api.RolloutPage | api.Steered](a *app, asJSON T, rollouts ...store.Rollout) error {
	const named = 3
	all := newTable("rollout", "state", "wave", "waves", "next_wave", "service", "rules", "actor", "started", "cause")
	brief, causes := newTable("rollout", "state", "wave", "next_wave", "service", "rules", "actor"), newTable("rollout", "cause")
	for _, r := range rollouts {
		id, next := text(fmt.Sprint(r.ID)), instant(r.NextWave) // with no commas, since it is typed back
		all.add(id, text(r.State), number(r.Wave), number(r.Waves), next, text(r.Service), text(strings.Join(r.Rules, ",")), text(r.Actor), instant(r.Started), text(r.Cause))
		if len(r.Rules) > named {
			r.Rules = append(r.Rules[:named:named], "…")
		}
		brief.add(id, text(r.State), text(fmt.Sprintf("%d of %d", r.Wave, r.Waves)), next, text(r.Service), text(strings.Join(r.Rules, ", ")), text(r.Actor))
		if r.Cause != "" {
			causes.add(id, text(r.Cause))
		}
	}
	return show(a, asJSON, all, func(p page) {
		listing(brief, "There are no such rollouts.")(p)
		p.section("Causes:", causes)
	})
}

// propagationText adds where a rule's rollout stands, while that is what holds it up.
func propagationText(s api.State) cell {
	c := text(s.Propagation)
	if at := s.Stage; at != nil && at.Wave < at.Waves {
		c.shown += fmt.Sprintf(" (rollout %d: %s, wave %d of %d)", at.ID, at.State, at.Wave, at.Waves)
	}
	return c
}
