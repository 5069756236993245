package api

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tollbook/tollbook/enforcer/control/feed"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// stalledAfter is how long a node may go without reading any of its update.
const stalledAfter = 30 * time.Second

type snapshotRequest struct {
	Since    string   `query:"since" maxLength:"100" doc:"The snapshot that the node runs: its number, a dot and its mark. Without it the answer is whole."`
	Seen     string   `query:"seen" maxLength:"100" doc:"A later snapshot that the node has rejected."`
	Services []string `query:"services" maxItems:"100" doc:"The node's services, each percent-encoded once more. Without it, all."`
	Region   string   `query:"region" maxLength:"256" doc:"The node's region, which decides its wave of each rollout."`
	WaitMS   int64    `query:"wait_ms" minimum:"0" maximum:"60000" doc:"How long to wait for a change."`
}

func (in *snapshotRequest) ask() (ask nodewire.Ask, err error) {
	ask.Region, ask.Wait = in.Region, time.Duration(in.WaitMS)*time.Millisecond
	if ask.Since, err = nodewire.ParseVersion(in.Since); err != nil {
		return ask, err
	}
	if ask.Seen, err = nodewire.ParseVersion(cmp.Or(in.Seen, in.Since)); err != nil {
		return ask, err
	}
	for i, name := range in.Services {
		if in.Services[i], err = url.QueryUnescape(name); err != nil {
			return ask, err
		}
	}
	ask.Services, err = nodewire.Cluster(in.Services)
	return ask, err
}

func mountSnapshot(r *router, b *Backend) {
	op := operation("GET /snapshot", "Wait for what has changed since a snapshot", tokens.RoleNode)
	op.Responses = map[string]*huma.Response{
		"200": {Description: "A header, the objects and a checksum, one to a line.", Content: map[string]*huma.MediaType{nodewire.ContentType: {}}},
		"204": {Description: "Nothing changed during the wait."},
	}
	huma.Register(r.api, op, func(_ context.Context, in *snapshotRequest) (*huma.StreamResponse, error) {
		ask, err := in.ask()
		if err != nil {
			return nil, huma.Error400BadRequest(err.Error())
		}
		return &huma.StreamResponse{Body: func(call huma.Context) { sendUpdate(r, b.Feed, call, ask) }}, nil
	})
}

// sendUpdate waits for a change to what the node runs, and streams it.
func sendUpdate(r *router, updates *feed.Feed, call huma.Context, ask nodewire.Ask) {
	ctx, begun := call.Context(), false
	call.SetHeader("Cache-Control", "no-store")
	err := updates.Next(ctx, ask, func(update nodewire.Update) error {
		begun = true
		call.SetHeader("Content-Type", nodewire.ContentType)
		call.SetStatus(http.StatusOK)
		_, w := humago.Unwrap(call)
		out := deadlineWriter{ctx, w}
		// A write to a node that has stopped reading would otherwise hold up a shutdown.
		defer context.AfterFunc(ctx, func() { out.deadline(time.Now()) })()
		defer out.deadline(time.Time{})
		return nodewire.Write(out, update)
	})
	switch {
	case begun:
		// The status has been sent. The node will find no checksum, and ask again.
		if err != nil && ctx.Err() == nil {
			r.logger.Warn("a snapshot was not sent to its end", "error", err)
		}
	case err == nil:
		call.SetStatus(http.StatusNoContent)
	case ctx.Err() != nil:
		_ = huma.WriteErr(r.api, call, http.StatusServiceUnavailable, "the control plane is stopping")
	default:
		_ = huma.WriteErr(r.api, call, r.problem(ctx, err).GetStatus(), err.Error())
	}
}

// deadlineWriter gives each write a deadline. A whole snapshot is too large to have one.
type deadlineWriter struct {
	ctx context.Context
	w   http.ResponseWriter
}

func (d deadlineWriter) deadline(t time.Time) {
	_ = http.NewResponseController(d.w).SetWriteDeadline(t) // fails only where there is no connection
}

func (d deadlineWriter) Write(p []byte) (int, error) {
	d.deadline(time.Now().Add(stalledAfter))
	if d.ctx.Err() != nil {
		return 0, d.ctx.Err()
	}
	return d.w.Write(p)
}
