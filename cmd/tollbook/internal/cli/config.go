package cli

import (
	"bytes"
	"cmp"
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
)

// readConfig checks the file here, where errors can name it, before any engine starts.
func (a *app) readConfig(path string) ([]byte, *rules.Config, error) {
	content, err := readStart(path, config.MaxBytes+1)
	if err != nil {
		return nil, nil, usageError("%w", err)
	}
	cfg, warnings, err := config.Parse(path, content)
	a.sayWarnings(warnings)
	return content, cfg, err
}

// readConfigPart is readConfig for a file that may refer to what only the store has.
func (a *app) readConfigPart(path string) ([]byte, error) {
	content, err := readStart(path, config.MaxBytes+1)
	if err != nil {
		return nil, usageError("%w", err)
	}
	part, err := config.ParsePart(path, content)
	if err != nil {
		return nil, err
	}
	a.sayWarnings(part.Warnings)
	return content, nil
}

func (a *app) sayWarnings(warnings []config.Problem) {
	for _, warning := range warnings {
		a.say("warning: %s", warning)
	}
}

// configName returns the name by which the store knows a config file. It leaves out
// the directory, which differs from one checkout to the next. Standard input and pipes have no name.
func configName(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || path == "/dev/stdin" {
		return ""
	}
	return filepath.Base(path)
}

func (a *app) applyCommand() *cobra.Command {
	var path, name string
	var reason *string
	var dryRun, prune, force, forceConflicts, overwrite bool
	cmd := &cobra.Command{
		Use:   "apply [FILE]",
		Short: "Write a config file to the control store",
		Long: `Write a config file to the control store.

A file owns only what it says. What it has changed or dropped since it was last applied is
changed or removed, and what came from the API or from other files stays.`,
		Example: `  tollbook apply tollbook.yaml --dry-run`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				path = args[0]
			}
			if path == "" {
				return usageError("name the config file to apply")
			}
			file, err := a.readConfigPart(path)
			if err != nil {
				return err
			}
			return a.withAPI(cmd.Context(), nil, func(ctx context.Context, c *client.Client, _ []string) error {
				result, err := client.Call[store.Result](ctx, c, client.Request{
					Method: http.MethodPost, Path: "/apply", Body: bytes.NewReader(file), Header: map[string]string{"Content-Type": "application/yaml"},
					Query: map[string]string{
						"name": cmp.Or(name, configName(path)), "dry_run": strconv.FormatBool(dryRun), "prune": strconv.FormatBool(prune),
						"force_conflicts": strconv.FormatBool(forceConflicts), "overwrite": strconv.FormatBool(overwrite), "force": strconv.FormatBool(force), "reason": *reason,
					},
				})
				if answered(err, http.StatusConflict) {
					return exitError{exitUsage, err}
				} else if err != nil {
					return err
				}
				return a.showChanges(result, dryRun)
			})
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "the config `file`, in place of the argument")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show the changes, and make none")
	cmd.Flags().BoolVar(&prune, "prune", false, "delete what the file made and now lacks")
	cmd.Flags().StringVar(&name, "name", "", "the `name` by which the store knows the file (default its own, without the directory)")
	cmd.Flags().BoolVar(&forceConflicts, "force-conflicts", false, "take the file's value where the file and the API have both changed a field")
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "put back all that the file says, undoing the API's changes to it")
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
