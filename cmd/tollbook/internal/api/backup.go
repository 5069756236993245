package api

import (
	"context"
	"io"
	"net/http"

	"github.com/danielgtaylor/huma/v2"
)

func mountBackup(r *router, b *Backend) {
	register(r, operation("POST /backups", "Download an archive of the embedded data directory"),
		func(ctx context.Context, _ *struct{}) (*huma.StreamResponse, error) {
			if b.Backup == nil {
				return nil, huma.Error409Conflict("only embedded engines are backed up this way; use ClickHouse's and PostgreSQL's own tools")
			}
			archive, err := b.Backup(ctx)
			if err != nil {
				return nil, err
			}
			return &huma.StreamResponse{Body: func(response huma.Context) {
				defer func() { _ = archive.Close() }()
				response.SetHeader("Content-Type", "application/octet-stream")
				if _, err := io.Copy(response.BodyWriter(), archive); err != nil {
					panic(http.ErrAbortHandler) // a short archive must not look whole
				}
			}}, nil
		})
}
