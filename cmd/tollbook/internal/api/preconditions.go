package api

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
)

// ETag returns the entity tag of an object's version.
func ETag(version uint64) string { return fmt.Sprintf(`"%d"`, version) }

// Preconditions is the precondition of a change to one object.
type Preconditions struct {
	IfMatch     string `header:"If-Match" maxLength:"1000" doc:"The ETag that was read, or * for any version."`
	IfNoneMatch string `header:"If-None-Match" maxLength:"1000" doc:"* to create."`
}

func (c Preconditions) condition() (store.Condition, error) {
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
