package api

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
)

// stalledAfter is how long a node may take no bytes of its update.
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

func (r *router) mountSnapshot() {
	op := operation("GET /v1/snapshot", "Wait for what has changed since a snapshot", Node)
	op.Responses = map[string]*huma.Response{
		"200": {Description: "A header, the objects and a checksum, one to a line.", Content: map[string]*huma.MediaType{nodewire.ContentType: {}}},
		"204": {Description: "Nothing changed during the wait."},
	}
	huma.Register(r.api, op, func(_ context.Context, in *snapshotRequest) (*huma.StreamResponse, error) {
		ask, err := in.ask()
		if err != nil {
			return nil, huma.Error400BadRequest(err.Error())
		}
		return &huma.StreamResponse{Body: func(call huma.Context) { r.sendUpdate(call, ask) }}, nil
	})
}

func (r *router) sendUpdate(call huma.Context, ask nodewire.Ask) {
	ctx, begun := call.Context(), false
	call.SetHeader("Cache-Control", "no-store")
	err := r.Feed.Next(ctx, ask, func(update nodewire.Update) error {
		begun = true
		call.SetHeader("Content-Type", nodewire.ContentType)
		call.SetStatus(http.StatusOK)
		_, w := humago.Unwrap(call)
		out := impatientWriter{ctx, w}
		// A write to a node that has stopped reading would otherwise hold up a shutdown.
		defer context.AfterFunc(ctx, func() { out.deadline(time.Now()) })()
		defer out.deadline(time.Time{})
		return nodewire.Write(out, update)
	})
	switch {
	case begun:
		// The node misses the checksum, and asks again.
		if err != nil && ctx.Err() == nil {
			r.Logger.Warn("a snapshot was not sent to its end", "error", err)
		}
	case err == nil:
		call.SetStatus(http.StatusNoContent)
	case ctx.Err() != nil:
		_ = huma.WriteErr(r.api, call, http.StatusServiceUnavailable, "the control plane is stopping")
	default:
		_ = huma.WriteErr(r.api, call, r.problem(ctx, err).GetStatus(), err.Error())
	}
}

// impatientWriter gives each write a deadline, since a whole snapshot can have none.
type impatientWriter struct {
	ctx context.Context
	w   http.ResponseWriter
}

func (i impatientWriter) deadline(t time.Time) {
	_ = http.NewResponseController(i.w).SetWriteDeadline(t) // fails only where there is no connection
}

func (i impatientWriter) Write(p []byte) (int, error) {
	i.deadline(time.Now().Add(stalledAfter))
	if i.ctx.Err() != nil {
		return 0, i.ctx.Err()
	}
	return i.w.Write(p)
}
