package cli

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
)

//go:embed starter.yaml
var starterConfig []byte

func initCommand(out *printer) *cobra.Command {
	return &cobra.Command{
		Use:   "init [FILE]",
		Short: "Write a commented starter config, by default to tollbook.yaml",
		Example: `  tollbook init
  tollbook init - | less`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			path := "tollbook.yaml"
			if len(args) == 1 {
				path = args[0]
			}
			if path == "-" {
				return out.write(starterConfig)
			}
			file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
			if errors.Is(err, fs.ErrExist) {
				return usageError("%s exists already, and is left as it is; name another file", path)
			} else if err != nil {
				return err
			}
			_, err = file.Write(starterConfig)
			if err := errors.Join(err, file.Close()); err != nil {
				return err
			}
			out.say("Wrote %s. Next: tollbook serve --config %[1]s --upstream http://127.0.0.1:9000", path)
			return nil
		},
	}
}

func applyCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply [FILE]",
		Short: "Write a config file to the control store",
		Long: `Write a config file to the control store.

A file owns only what it says. What it has changed or dropped since it was last applied is
changed or removed, and what came from the API or from other files stays.`,
		Example: `  tollbook apply tollbook.yaml --dry-run`,
		Args:    cobra.MaximumNArgs(1),
	}
	path := cmd.Flags().String("config", "", "the config `file`, in place of the argument")
	q := reasonFlag(cmd)
	name := q.flag(cmd, "name", "the `name` by which the store knows the file (default its own, without the directory)")
	dryRun := q.boolFlag(cmd, "dry-run", "show the changes, and make none")
	q.boolFlag(cmd, "prune", "delete what the file made and now lacks")
	q.boolFlag(cmd, "force-conflicts", "take the file's value where the file and the API have both changed a field")
	q.boolFlag(cmd, "overwrite", "put back all that the file says, undoing the API's changes to it")
	q.boolFlag(cmd, "force", forceUsage)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 1 {
			*path = args[0]
		}
		if *path == "" {
			return usageError("name the config file to apply")
		}
		file, err := readConfigPart(out, *path)
		if err != nil {
			return err
		}
		return conn.withClient(cmd.Context(), func(c *client.Client) error {
			result, err := client.Call[store.Result](cmd.Context(), c, client.Request{
				Method: http.MethodPost, Path: "/apply", Query: q.values("name", cmp.Or(*name, configName(*path))),
				Body: bytes.NewReader(file), Header: map[string]string{"Content-Type": "application/yaml"},
			})
			if hasStatus(err, http.StatusConflict) {
				return exitError{exitUsage, err}
			} else if err != nil {
				return err
			}
			return show(out, result, changesView(result, *dryRun))
		})
	}
	return cmd
}

func changesView(result store.Result, dryRun bool) view {
	t := newTable("action", "kind", "id", "version")
	for _, c := range result.Changes {
		t.add(text(c.Action), text(c.Kind), text(c.ID), number(c.Version))
	}
	return view{rows: t, before: labelled("note", result.Notices), text: func(p page) {
		p.listing(t, "Nothing to change.")
		if s := result.Stage; s != nil {
			p.line("Its rules go out as rollout %d, in %d waves.", s.ID, s.Waves)
		}
		if dryRun {
			p.line("This was a dry run.")
		}
	}}
}

// readConfig parses a config file before any engine starts. Unlike the server's errors, its errors name the file's path.
func readConfig(out *printer, path string) ([]byte, *rules.Config, error) {
	content, err := readStart(path, config.MaxBytes+1)
	if err != nil {
		return nil, nil, usageError("%w", err)
	}
	cfg, warnings, err := config.Parse(path, content)
	sayWarnings(out, warnings)
	return content, cfg, err
}

// readConfigPart is readConfig for a file that may refer to what only the store has.
func readConfigPart(out *printer, path string) ([]byte, error) {
	content, err := readStart(path, config.MaxBytes+1)
	if err != nil {
		return nil, usageError("%w", err)
	}
	part, err := config.ParsePart(path, content)
	if err != nil {
		return nil, err
	}
	sayWarnings(out, part.Warnings)
	return content, nil
}

func sayWarnings(out *printer, warnings []config.Problem) {
	for _, warning := range warnings {
		out.say("warning: %s", warning)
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
