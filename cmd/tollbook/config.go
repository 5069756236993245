package main

import (
	"bytes"
	"context"
	"net/http"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/config"
)

// readConfig checks the file here, where errors can name it, before any engine starts.
func (a *app) readConfig(path string) ([]byte, *rules.Config, error) {
	content, err := readStart(path, config.MaxBytes+1)
	if err != nil {
		return nil, nil, usageError("%w", err)
	}
	cfg, warnings, err := config.Parse(path, content)
	for _, warning := range warnings {
		a.say("warning: %s", warning)
	}
	return content, cfg, err
}

func (a *app) applyCommand() *cobra.Command {
	var path string
	var reason *string
	var dryRun, prune, force bool
	cmd := &cobra.Command{
		Use:     "apply [FILE]",
		Short:   "Write a config file to the control store",
		Example: `  tollbook apply tollbook.yaml --dry-run`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				path = args[0]
			}
			if path == "" {
				return usageError("name the config file to apply")
			}
			file, _, err := a.readConfig(path)
			if err != nil {
				return err
			}
			return a.withAPI(cmd.Context(), nil, func(ctx context.Context, c *client.Client, _ []string) error {
				result, err := client.Call[store.Result](ctx, c, client.Request{
					Method: http.MethodPost, Path: "/v1/apply", Body: bytes.NewReader(file), Header: map[string]string{"Content-Type": "application/yaml"},
					Query: map[string]string{"dry_run": strconv.FormatBool(dryRun), "prune": strconv.FormatBool(prune), "force": strconv.FormatBool(force), "reason": *reason},
				})
				if err != nil {
					return err
				}
				return a.showChanges(result, dryRun)
			})
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "the config `file`, in place of the argument")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show the changes, and make none")
	cmd.Flags().BoolVar(&prune, "prune", false, "delete what the file lacks")
	cmd.Flags().BoolVar(&force, "force", false, forceUsage)
	reason = reasonFlag(cmd)
	return cmd
}

func (a *app) showChanges(result store.Result, dryRun bool) error {
	a.sayNotices(result.Notices)
	t := newTable("action", "kind", "id", "version")
	for _, c := range result.Changes {
		t.add(text(c.Action), text(c.Kind), text(c.ID), number(c.Version))
	}
	return show(a, result, t, func(p page) {
		listing(t, "Nothing to change.")(p)
		if s := result.Stage; s != nil {
			p.line("Its rules go out as rollout %d, in %d waves.", s.ID, s.Waves)
		}
		if dryRun {
			p.line("This was a dry run.")
		}
	})
}
