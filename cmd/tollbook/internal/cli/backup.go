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

func (a archive) rows() *table { return newTable("file", "bytes").add(text(a.File), number(a.Bytes)) }

func backupCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "backup FILE",
		Short:   "Copy an embedded data directory to one file, even while it serves",
		Example: `  tollbook backup books-2026-11-30.backup`,
		Args:    cobra.ExactArgs(1),
	}
	return apiCommand(conn, cmd, downloadBackup, func(a archive) view {
		return view{rows: a.rows(), text: sentence("Wrote %s to %s.", human.Count(a.Bytes, "byte"), a.File)}
	})
}

func downloadBackup(ctx context.Context, c *client.Client, args []string) (a archive, err error) {
	a.File = args[0]
	if _, err := os.Lstat(a.File); err == nil {
		return a, usageError("%s exists already; name a new file", a.File)
	}
	file, err := renameio.NewPendingFile(a.File, renameio.WithTempDir(filepath.Dir(a.File)), renameio.WithPermissions(0o600))
	if err != nil {
		return a, err
	}
	defer func() { _ = file.Cleanup() }()
	response, err := c.Do(ctx, client.Request{Method: http.MethodPost, Path: "/backups"})
	if err != nil {
		return a, err
	}
	defer func() { _ = response.Body.Close() }()
	if a.Bytes, err = io.Copy(file, response.Body); err == nil {
		err = file.CloseAtomicallyReplace()
	}
	if err != nil {
		return a, fmt.Errorf("writing %s: %w", a.File, err)
	}
	return a, nil
}

func restoreCommand(conn *connector, out *printer, log *logSettings) *cobra.Command {
	return &cobra.Command{
		Use:     "restore FILE",
		Short:   "Fill a new data directory from a backup",
		Example: `  tollbook restore books-2026-11-30.backup --data restored`,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if conn.server != "" {
				return usageError("restore fills a directory on this machine; give --data, not --server")
			}
			info, err := os.Stat(args[0])
			if err != nil {
				return usageError("%w", err)
			}
			if err := embedded.Restore(cmd.Context(), args[0], embedded.Options{Dir: conn.data, Progress: out.stderr, Logger: log.logger(slog.LevelWarn)}); err != nil {
				return err
			}
			a := archive{args[0], info.Size()}
			return show(out, a, view{rows: a.rows(), text: sentence(
				"Restored %s into %s.\nBefore anything more is invoiced, confirm the last numbers that were issued: see `tollbook bill confirm --help`.", a.File, conn.data)})
		},
	}
}
