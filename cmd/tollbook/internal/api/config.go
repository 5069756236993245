package api

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/audit"
)

type applyRequest struct {
	ForceParams
	DryRun         bool   `query:"dry_run"`
	Name           string `query:"name" maxLength:"256" doc:"The file's name, by which what it drops is told from what other files say."`
	Prune          bool   `query:"prune" doc:"Delete what the file made and now lacks."`
	ForceConflicts bool   `query:"force_conflicts" doc:"Take the file's value where the file and the API have both changed a field."`
	Overwrite      bool   `query:"overwrite" doc:"Give every field that the file says the file's value, undoing the API's changes to it."`
	RawBody        []byte `contentType:"application/yaml"`
}

// Resolve is called by huma before the handler.
func (*applyRequest) Resolve(ctx huma.Context) []error { return checkDryRun(ctx) }

// checkDryRun refuses an empty dry_run. huma would take it for false, but it usually comes from a script's unset variable.
func checkDryRun(ctx huma.Context) []error {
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

// configHandlers serves the configuration as a whole: config files and the audit trail.
type configHandlers struct {
	config configuration
	db     *sql.DB
}

func mountConfig(r *router, b *Backend) {
	h := configHandlers{configOf(b), b.Control}
	apply := operation("POST /apply", "Write a config file to the control store")
	apply.MaxBodyBytes, apply.BodyReadTimeout = config.MaxBytes, time.Minute
	handle(r, apply, h.apply)
	handle(r, operation("GET /audit", "List who changed what", tokens.RoleOwner), h.audit)
}

// configName returns what messages call a file. The parser takes a name that ends in .json to mean JSON.
func configName(name string, file []byte) string {
	if name == "" && json.Valid(file) {
		return "config.json"
	}
	return cmp.Or(name, "config")
}

func (h configHandlers) apply(ctx context.Context, in *applyRequest) (store.Result, error) {
	file, err := config.ParsePart(configName(in.Name, in.RawBody), in.RawBody)
	if err != nil {
		return store.Result{}, huma.Error422UnprocessableEntity(err.Error())
	}
	opts, err := h.config.forcibleOptions(ctx, in.ForceParams)
	if err != nil {
		return store.Result{}, err
	}
	opts.File, opts.DryRun, opts.Prune = in.Name, in.DryRun, in.Prune
	if in.Overwrite {
		opts.Resolution = store.Overwrite
	} else if in.ForceConflicts || in.Force {
		opts.Resolution = store.ForceConflicts
	}
	result, err := h.config.Rules.Apply(ctx, file.Config, opts)
	if problems, invalid := errors.AsType[rules.Problems](err); invalid {
		if located := file.Locate(problems); located != nil {
			return result, huma.Error422UnprocessableEntity(located.Error())
		}
	}
	return result, err
}

func (h configHandlers) audit(ctx context.Context, in *auditRequest) (page AuditPage, err error) {
	span, err := in.Range()
	if err != nil {
		return page, err
	}
	entries, next, err := audit.List(ctx, h.db, audit.Query{
		Actor: in.Actor, Kind: in.Kind, ID: in.ID, From: time.UnixMicro(span.FromUS), To: time.UnixMicro(span.ToUS), Before: uint64(in.After), Limit: in.Limit,
		Services: callerOf(ctx).services,
	})
	page.Entries = append([]audit.Entry{}, entries...)
	page.Next = cursor(next)
	return page, err
}

// configuration is what the routes that read or change the configuration share: it holds
// a caller to their own services, and says how far a change has got.
type configuration struct {
	control.Plane
	now func() time.Time
}

func configOf(b *Backend) configuration { return configuration{b.Plane, b.Now} }

// options tells the store who is making a change, when and why.
func (c configuration) options(ctx context.Context, why ReasonParam) store.Options {
	who := callerOf(ctx)
	return store.Options{Actor: who.name, Reason: why.Reason, Now: c.now(), Permit: who.permit, OwnTenants: who.role == tokens.RoleProvisioner}
}

func (c configuration) forcibleOptions(ctx context.Context, f ForceParams) (store.Options, error) {
	opts := c.options(ctx, f.ReasonParam)
	opts.Force = f.Force
	if f.Force && callerOf(ctx).role != tokens.RoleAdmin {
		return opts, huma.Error403Forbidden("only an admin may force a change")
	}
	return opts, nil
}

// read returns an object that the caller may see.
func (c configuration) read(ctx context.Context, kind rules.Kind, id string) (store.Stored, error) {
	stored, err := c.Rules.Get(ctx, kind, id)
	if err != nil {
		return stored, err
	}
	return stored, callerOf(ctx).checkService(stored.Service())
}

func (c configuration) propagation(ctx context.Context, o store.Stored) (Propagation, error) {
	if done, err := c.Nodes.PropagatedTo(ctx, o.Service(), o.Snapshot, c.now()); err != nil || !done {
		return Pending, err
	}
	return Complete, nil
}

// states says how far each of some versions has got towards the nodes.
func (c configuration) states(ctx context.Context, versions ...store.Stored) ([]State, error) {
	var ruleVersions []rollouts.Version
	for _, o := range versions {
		if o.Kind == rules.KindRule {
			ruleVersions = append(ruleVersions, rollouts.Version{Rule: o.ID, Snapshot: o.Snapshot})
		}
	}
	stages, err := c.Rollouts.Stages(ctx, ruleVersions)
	states := make([]State, len(versions))
	// Once a snapshot has reached a service's nodes, so have all before it, and those need no query.
	reached := map[string]uint64{}
	for i := 0; i < len(versions) && err == nil; i++ {
		awaited, propagation := versions[i], Complete
		stage := stages[rollouts.Version{Rule: awaited.ID, Snapshot: awaited.Snapshot}]
		if stage != nil {
			awaited.Snapshot = stage.Everywhere()
		}
		if service := awaited.Service(); awaited.Snapshot == 0 {
			propagation = Pending
		} else if awaited.Snapshot > reached[service] {
			propagation, err = c.propagation(ctx, awaited)
			if propagation == Complete {
				reached[service] = awaited.Snapshot
			}
		}
		states[i] = stateOf(versions[i], propagation, stage)
	}
	return states, err
}
