package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/audit"
)

type applyRequest struct {
	Forcible
	DryRun         bool   `query:"dry_run"`
	Name           string `query:"name" maxLength:"256" doc:"The file's name, by which what it drops is told from what other files say."`
	Prune          bool   `query:"prune" doc:"Delete what the file made and now lacks."`
	ForceConflicts bool   `query:"force_conflicts" doc:"Take the file's value where the file and the API have both changed a field."`
	Overwrite      bool   `query:"overwrite" doc:"Give every field that the file says the file's value, undoing the API's changes to it."`
	RawBody        []byte `contentType:"application/yaml"`
}

// Resolve refuses dry_run with nothing after its =, which huma takes for false: that is an unset variable more often than not.
func (*applyRequest) Resolve(ctx huma.Context) []error {
	if slices.Contains(strings.Split(ctx.URL().RawQuery, "&"), "dry_run=") {
		return []error{&huma.ErrorDetail{Location: "query.dry_run", Message: "is empty; give true or false"}}
	}
	return nil
}

type auditRequest struct {
	Span
	Actor string `query:"actor" maxLength:"256"`
	Kind  string `query:"kind" maxLength:"64"`
	ID    string `query:"id" maxLength:"4096"`
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After int64  `query:"after" minimum:"0" doc:"The next of the page before."`
}

// AuditPage is audit entries, newest first.
type AuditPage struct {
	Entries []audit.Entry `json:"entries"`
	Next    string        `json:"next"`
}

func (r *router) mountConfig() {
	apply := operation("POST /v1/apply", "Write a config file to the control store")
	apply.MaxBodyBytes, apply.BodyReadTimeout = config.MaxBytes, time.Minute
	handle(r, apply, r.apply)
	handle(r, operation("GET /v1/audit", "List who changed what", Owner), r.audit)
}

// configName returns what messages call a file. The parser takes a name that ends in .json to mean JSON.
func configName(name string, file []byte) string {
	if name == "" && json.Valid(file) {
		return "config.json"
	}
	return cmp.Or(name, "config")
}

func (r *router) apply(ctx context.Context, in *applyRequest) (store.Result, error) {
	file, err := config.ParsePart(configName(in.Name, in.RawBody), in.RawBody)
	if err != nil {
		return store.Result{}, huma.Error422UnprocessableEntity(err.Error())
	}
	opts, err := r.forcibleChange(ctx, in.Forcible)
	if err != nil {
		return store.Result{}, err
	}
	opts.File, opts.DryRun, opts.Prune = in.Name, in.DryRun, in.Prune
	if in.Overwrite {
		opts.Resolution = store.Overwrite
	} else if in.ForceConflicts || in.Force {
		opts.Resolution = store.ForceConflicts
	}
	result, err := r.Rules.Apply(ctx, file.Config, opts)
	if problems, invalid := errors.AsType[rules.Problems](err); invalid {
		if located := file.Locate(problems); located != nil {
			return result, huma.Error422UnprocessableEntity(located.Error())
		}
	}
	return result, err
}

func (r *router) audit(ctx context.Context, in *auditRequest) (page AuditPage, err error) {
	span, err := in.Range()
	if err != nil {
		return page, err
	}
	entries, next, err := audit.List(ctx, r.Control, audit.Query{
		Actor: in.Actor, Kind: in.Kind, ID: in.ID, From: time.UnixMicro(span.FromUS), To: time.UnixMicro(span.ToUS), Before: uint64(in.After), Limit: in.Limit,
		Services: callerOf(ctx).services,
	})
	page.Entries = append([]audit.Entry{}, entries...)
	if next != 0 {
		page.Next = strconv.FormatUint(next, 10)
	}
	return page, err
}
