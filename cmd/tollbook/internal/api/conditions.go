package api

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
)

// ETag returns the entity tag of an object's version.
func ETag(version uint64) string { return fmt.Sprintf(`"%d"`, version) }

// Because is the reason for a change.
type Because struct {
	Reason string `query:"reason" maxLength:"1000" doc:"Why, for the audit trail."`
}

// Forcible is a change that may tighten what is enforced.
type Forcible struct {
	Because
	Force bool `query:"force" doc:"Tighten an enforced rule with no time in shadow, or add what a forward-auth node cannot serve. It takes an admin and a reason."`
}

// Conditional is the precondition of a change to one object.
type Conditional struct {
	IfMatch     string `header:"If-Match" maxLength:"1000" doc:"The ETag that was read, or * for any version."`
	IfNoneMatch string `header:"If-None-Match" maxLength:"1000" doc:"* to create."`
}

// change says who is making a change, and when.
func (r *router) change(ctx context.Context, why Because) store.Options {
	c := callerOf(ctx)
	return store.Options{Actor: c.name, Reason: why.Reason, Now: r.Now(), Permit: c.permit}
}

func (r *router) forcibleChange(ctx context.Context, f Forcible) (store.Options, error) {
	opts := r.change(ctx, f.Because)
	opts.Force = f.Force
	if f.Force && callerOf(ctx).role != Admin {
		return opts, huma.Error403Forbidden("only an admin may force a change")
	}
	return opts, nil
}

func (c Conditional) condition() (store.Condition, error) {
	switch {
	case c.IfMatch == "" && c.IfNoneMatch == "":
		return store.Condition{}, huma.NewError(http.StatusPreconditionRequired,
			"a write needs If-Match with the ETag that was read or, to create, If-None-Match: *")
	case c.IfNoneMatch == "*" && c.IfMatch == "":
		return store.Condition{Absent: true}, nil
	case c.IfNoneMatch != "":
		return store.Condition{}, huma.Error400BadRequest("If-None-Match takes only *, and cannot go with If-Match")
	case c.IfMatch == "*":
		return store.Condition{Present: true}, nil
	}
	versions := []uint64{}
	for tag := range strings.SplitSeq(c.IfMatch, ",") {
		tag = strings.TrimSpace(tag)
		if opaque := strings.TrimPrefix(tag, "W/"); len(opaque) < 2 || opaque[0] != '"' || opaque[len(opaque)-1] != '"' {
			return store.Condition{}, huma.Error400BadRequest(`If-Match takes an ETag with its quotes, such as "1"`)
		}
		// A weak tag, or one that this server never gave, matches nothing.
		if version, err := strconv.ParseUint(strings.Trim(tag, `"`), 10, 63); err == nil && tag == ETag(version) {
			versions = append(versions, version)
		}
	}
	return store.Condition{Versions: versions}, nil
}

// Stale is the answer to a write whose precondition failed.
type Stale[V any] struct {
	huma.ErrorModel
	Current *V `json:"current,omitempty" doc:"The object as it is, unless there is none."`

	etag string
}

// GetHeaders is called by huma.
func (s *Stale[V]) GetHeaders() http.Header {
	if s.etag == "" {
		return nil
	}
	return http.Header{"Etag": {s.etag}}
}
