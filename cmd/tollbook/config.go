package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
	"github.com/tollbook/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/config"
)

// readConfig checks the file here, where errors can name it, before any engine starts.
func (a *app) readConfig(path string) ([]byte, *rules.Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, usageError("%w", err)
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, config.MaxBytes+1))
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
	var path, reason string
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
					Query: map[string]string{"dry_run": strconv.FormatBool(dryRun), "prune": strconv.FormatBool(prune), "force": strconv.FormatBool(force), "reason": reason},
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
	cmd.Flags().StringVar(&reason, "reason", "", "why, for the audit trail")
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

func (a *app) auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "List who changed what, newest first", Args: cobra.NoArgs,
		Example: `  tollbook audit --kind rule --from 2026-11-30`,
	}
	q := spanFlags(cmd)
	q.flag(cmd, "actor", "only changes by this `name`")
	q.flag(cmd, "kind", "only changes to this `kind` of thing, such as rule or stream")
	q.flag(cmd, "id", "only changes to the thing with this `id`")
	pageFlags(cmd, q)
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.AuditPage](ctx, c, "/v1/audit", q.values())
		if err != nil {
			return err
		}
		brief, full := newTable("time", "actor", "action", "kind", "id", "reason"), newTable("time", "actor", "action", "kind", "id", "reason", "before", "after")
		for _, e := range result.Entries {
			row := []cell{moment(e.Time.UnixMicro()), text(e.Actor), text(e.Action), text(e.Kind), text(e.ID), text(e.Reason)}
			brief.add(row...)
			full.add(append(row, jsonCell(e.Before), jsonCell(e.After))...)
		}
		defer a.sayNext(result.Next)
		return show(a, result, full, listing(brief, "No changes match."))
	})
	return cmd
}

func jsonCell(raw json.RawMessage) cell { return text(string(raw)) }
