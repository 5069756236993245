package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/human"
)

// archive is the result of a backup or a restore.
type archive struct {
	File  string `json:"file"`
	Bytes int64  `json:"bytes"`
}

func (a *app) showArchive(result archive, sentence string) error {
	t := newTable("file", "bytes")
	t.add(text(result.File), number(result.Bytes))
	return show(a, result, t, func(p page) { p.line("%s", sentence) })
}

func (a *app) backupCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "backup FILE",
		Short:   "Copy an embedded data directory to one file, even while it serves",
		Example: `  tollbook backup books-2026-11-30.backup`,
		Args:    cobra.ExactArgs(1),
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			path := args[0]
			if _, err := os.Lstat(path); err == nil {
				return usageError("%s exists already; name a new file", path)
			}
			file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600))
			if err != nil {
				return err
			}
			defer func() { _ = file.Cleanup() }()
			response, err := c.Do(ctx, client.Request{Method: http.MethodPost, Path: "/backups"})
			if err != nil {
				return err
			}
			defer func() { _ = response.Body.Close() }()
			size, err := io.Copy(file, response.Body)
			if err == nil {
				err = file.CloseAtomicallyReplace()
			}
			if err != nil {
				return fmt.Errorf("writing %s: %w", path, err)
			}
			return a.showArchive(archive{path, size}, fmt.Sprintf("Wrote %s to %s.", human.Count(size, "byte"), path))
		}),
	}
}

func (a *app) restoreCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "restore FILE",
		Short:   "Fill a new data directory from a backup",
		Example: `  tollbook restore books-2026-11-30.backup --data restored`,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if a.server != "" {
				return usageError("restore fills a directory on this machine; give --data, not --server")
			}
			info, err := os.Stat(args[0])
			if err != nil {
				return usageError("%w", err)
			}
			if err := embedded.Restore(cmd.Context(), args[0], embedded.Options{Dir: a.data, Progress: a.stderr, Logger: a.logger(slog.LevelWarn)}); err != nil {
				return err
			}
			return a.showArchive(archive{args[0], info.Size()}, fmt.Sprintf("Restored %s into %s.\nBefore anything more is invoiced, confirm the last numbers that were issued: see `tollbook bill confirm --help`.", args[0], a.data))
		},
	}
}
