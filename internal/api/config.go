package api

import (
	"context"
	"encoding/json"
	"strconv"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
	"github.com/tollbook/tollbook/internal/config"
)

type applyRequest struct {
	DryRun  bool   `query:"dry_run"`
	Prune   bool   `query:"prune" doc:"Delete what the file lacks."`
	Reason  string `query:"reason" maxLength:"1000"`
	RawBody []byte `contentType:"application/yaml"`
}

type promoteRequest struct {
	ID     string `path:"id" maxLength:"256"`
	Reason string `query:"reason" maxLength:"1000"`
}

type auditRequest struct {
	Span
	Actor string `query:"actor" maxLength:"256"`
	Kind  string `query:"kind" maxLength:"64"`
	ID    string `query:"id" maxLength:"1024"`
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After uint64 `query:"after" doc:"The next of the page before."`
}

// AuditPage is audit entries, newest first.
type AuditPage struct {
	Entries []store.AuditEntry `json:"entries"`
	Next    string             `json:"next"`
}

func (r *router) mountConfig() {
	apply := operation("POST /v1/apply", "Write a config file to the control store")
	apply.MaxBodyBytes, apply.BodyReadTimeout = config.MaxBytes+1, time.Minute
	handle(r, apply, r.apply)
	handle(r, operation("POST /v1/rules/{id}/promote", "Enforce a shadow rule"), func(ctx context.Context, in *promoteRequest) (store.Result, error) {
		return r.Rules.Promote(ctx, in.ID, r.change(ctx, in.Reason))
	})
	handle(r, operation("GET /v1/audit", "List who changed what"), r.audit)
}

// change says who is making a change, and when.
func (r *router) change(ctx context.Context, reason string) store.Options {
	return store.Options{Actor: callerOf(ctx).name, Reason: reason, Now: r.Now()}
}

func parseConfig(file []byte) (*rules.Config, error) {
	name := "config"
	if json.Valid(file) {
		name += ".json"
	}
	cfg, _, err := config.Parse(name, file)
	if err != nil {
		return nil, huma.Error422UnprocessableEntity(err.Error())
	}
	return cfg, nil
}

func (r *router) apply(ctx context.Context, in *applyRequest) (store.Result, error) {
	cfg, err := parseConfig(in.RawBody)
	if err != nil {
		return store.Result{}, err
	}
	opts := r.change(ctx, in.Reason)
	opts.DryRun, opts.Prune = in.DryRun, in.Prune
	return r.Rules.Apply(ctx, cfg, opts)
}

func (r *router) audit(ctx context.Context, in *auditRequest) (page AuditPage, err error) {
	span, err := in.Range()
	if err != nil {
		return page, err
	}
	entries, next, err := r.Rules.Audit(ctx, store.AuditQuery{
		Actor: in.Actor, Kind: in.Kind, ID: in.ID, From: time.UnixMicro(span.FromUS), To: time.UnixMicro(span.ToUS), Before: in.After, Limit: in.Limit,
	})
	if page.Entries = append([]store.AuditEntry{}, entries...); next != 0 {
		page.Next = strconv.FormatUint(next, 10)
	}
	return page, err
}
