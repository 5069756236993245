package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Stored is one version of an object.
type Stored struct {
	rules.Object // with no body if the version is a deletion
	Version      uint64
	Snapshot     uint64 // the one that this version made
	Time         time.Time
	// Actor and Reason are set only by [Store.Versions].
	Actor, Reason string
}

// ServiceOf returns the one service that an object belongs to, or "" if it has none.
func ServiceOf(o rules.Object) string {
	switch o.Kind {
	case rules.KindService:
		return o.ID
	case rules.KindRule:
		if service := scopeOf(o.Body).Service; namesOne(service) {
			return service
		}
	}
	return ""
}

func parentOf(o rules.Object) string {
	if o.Kind == rules.KindApplication || o.Kind == rules.KindCredential {
		return o.ID[:strings.LastIndexByte(o.ID, '/')]
	}
	return ServiceOf(o)
}

func errNoObject(kind rules.Kind, id string) error {
	return fmt.Errorf("%s %.80q: %w", kind, id, ErrNotFound)
}

// Get returns an object as it is now, or [ErrNotFound].
func (s *Store) Get(ctx context.Context, kind rules.Kind, id string) (Stored, error) {
	o, err := latest(ctx, s.db, objectKey{kind, id})
	if err == nil && o.Body == nil {
		err = errNoObject(kind, id)
	}
	return o, err
}

// latest returns an object's last version, which is 0 if it never had one.
func latest(ctx context.Context, q sqlrows.Querier, key objectKey) (Stored, error) {
	return first(ctx, q, "rules_objects", key, "TRUE")
}

// first returns the newest of an object's rows that meets a condition, whose parameters start at $3.
func first(ctx context.Context, q sqlrows.Querier, table string, key objectKey, condition string, args ...any) (Stored, error) {
	found, err := selectStored(ctx, q, `'', '' FROM `+table+` WHERE kind = $1 AND id = $2 AND `+condition+` ORDER BY version DESC LIMIT 1`,
		append([]any{string(key.kind), key.id}, args...))
	if len(found) == 0 {
		return Stored{Object: rules.Object{Kind: key.kind, ID: key.id}}, err
	}
	return found[0], err
}

// selectStored runs a query whose text goes on from the columns for actor and reason.
func selectStored(ctx context.Context, q sqlrows.Querier, rest string, args []any) (found []Stored, err error) {
	err = sqlrows.Each(ctx, q, `SELECT kind, id, version, snapshot, time_us, body, `+rest, args, func(rows *sql.Rows) error {
		var o Stored
		var timeUS int64
		err := rows.Scan(&o.Kind, &o.ID, &o.Version, &o.Snapshot, &timeUS, (*[]byte)(&o.Body), &o.Actor, &o.Reason)
		o.Time = time.UnixMicro(timeUS).UTC()
		found = append(found, o)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	return found, nil
}

// ListQuery picks a page of the objects of one kind.
type ListQuery struct {
	Kind rules.Kind
	// Parents, unless empty, keeps the rules and services of these services, the
	// applications of these tenants, or the credentials of these applications.
	Parents []string
	After   string // the next of the page before
	Limit   int    // 100 if 0, and at most 1,000
}

// List returns objects in the order of their ids. If there are more, next is the After that fetches them.
func (s *Store) List(ctx context.Context, q ListQuery) (objects []Stored, next string, err error) {
	limit := pageSize(q.Limit)
	w := where{args: []any{limit + 1}}
	w.and("kind =", string(q.Kind))
	w.and("id >", q.After)
	w.among("parent", q.Parents)
	objects, err = selectStored(ctx, s.db, `'', '' FROM rules_objects WHERE body IS NOT NULL`+w.sql+` ORDER BY id LIMIT $1`, w.args)
	if len(objects) > limit {
		return objects[:limit], objects[limit-1].ID, nil
	}
	return objects, "", err
}

// VersionsQuery picks a page of one object's versions.
type VersionsQuery struct {
	Kind    rules.Kind
	ID      string
	Parents []string // as in [ListQuery], held against each version
	Before  uint64   // the next of the page before
	Limit   int      // 100 if 0, and at most 1,000
}

// Versions lists versions newest first, deletions included, or returns
// [ErrNotFound]. If there are more, next is the Before that fetches them.
func (s *Store) Versions(ctx context.Context, q VersionsQuery) (versions []Stored, next uint64, err error) {
	limit := pageSize(q.Limit)
	w := where{args: []any{limit + 1}}
	w.and("kind =", string(q.Kind))
	w.and("id =", q.ID)
	w.among("parent", q.Parents)
	if q.Before != 0 {
		w.and("version <", int64(q.Before))
	}
	versions, err = selectStored(ctx, s.db, `actor, reason FROM rules_versions WHERE TRUE`+w.sql+` ORDER BY version DESC LIMIT $1`, w.args)
	switch {
	case len(versions) > limit:
		return versions[:limit], versions[limit-1].Version, nil
	case err == nil && len(versions) == 0 && q.Before == 0:
		err = errNoObject(q.Kind, q.ID)
	}
	return versions, 0, err
}

// Past returns every version of every object of these kinds, deletions
// included, oldest first. They are read at one moment.
func (s *Store) Past(ctx context.Context, kinds ...rules.Kind) ([]Stored, error) {
	names := make([]string, len(kinds))
	for i, kind := range kinds {
		names[i] = string(kind)
	}
	var w where
	w.among("kind", names)
	return selectStored(ctx, s.db, `'', '' FROM rules_versions WHERE TRUE`+w.sql+` ORDER BY snapshot`, w.args)
}

// BuiltIn reports whether the version is one of the defaults that a new store holds.
func (o Stored) BuiltIn() bool { return o.Snapshot == seeded }

func decode[T any](o rules.Object) (value T, err error) {
	if o.Body == nil {
		return value, nil
	}
	if err := json.Unmarshal(o.Body, &value); err != nil {
		return value, fmt.Errorf("read %s %.80q: %w", o.Kind, o.ID, err)
	}
	return value, nil
}

func encode[T rules.Rule | rules.Settings | rules.Credential | rules.Mode | Token | jsonFields | []json.RawMessage](value T) json.RawMessage {
	body, _ := json.Marshal(value) // none of these types can fail
	return body
}
