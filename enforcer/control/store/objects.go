package store

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

type objectKey struct {
	kind rules.Kind
	id   string
}

// compare puts each kind after those that it refers to.
func (k objectKey) compare(other objectKey) int {
	return cmp.Or(k.kind.Rank()-other.kind.Rank(), strings.Compare(k.id, other.id))
}

// Stored is one version of an object.
type Stored struct {
	rules.Object // with no body if the version is a deletion
	Version      uint64
	Snapshot     uint64 // the one that this version made
	Time         time.Time
	// Actor and Reason are not set by [Store.Get] and [Store.List].
	Actor, Reason string
}

func parentOf(o rules.Object) string {
	if o.Kind == rules.KindApplication || o.Kind == rules.KindCredential {
		return o.ID[:strings.LastIndexByte(o.ID, '/')]
	}
	return o.Service()
}

func errNoObject(kind rules.Kind, id string) error {
	return fmt.Errorf("%s %.80q: %w", kind, id, sqlrows.ErrNotFound)
}

// Get returns an object as it is now, or [sqlrows.ErrNotFound].
func (s *Store) Get(ctx context.Context, kind rules.Kind, id string) (Stored, error) {
	o, err := latest(ctx, s.db, objectKey{kind, id})
	if err == nil && o.Body == nil {
		err = errNoObject(kind, id)
	}
	return o, err
}

// latest returns an object's last version, which is 0 if it never had one.
func latest(ctx context.Context, q sqlrows.Querier, key objectKey) (Stored, error) {
	return newest(ctx, q, selectLatest, key, "TRUE")
}

// newest returns the newest of an object's rows that meets a condition, whose parameters start at $3.
func newest(ctx context.Context, q sqlrows.Querier, from string, key objectKey, condition string, args ...any) (Stored, error) {
	found, err := sqlrows.Collect(ctx, q, (*Stored).fields, from+`kind = $1 AND id = $2 AND `+condition+` ORDER BY version DESC LIMIT 1`,
		append([]any{string(key.kind), key.id}, args...)...)
	if len(found) == 0 {
		return Stored{Object: rules.Object{Kind: key.kind, ID: key.id}}, err
	}
	return found[0], err
}

// The queries for [Stored.fields], up to their conditions. Only the table of versions has an author.
const (
	selectLatest   = `SELECT kind, id, version, snapshot, time_us, body, '', '' FROM rules_objects WHERE `
	selectVersions = `SELECT kind, id, version, snapshot, time_us, body, actor, reason FROM rules_versions WHERE `
)

func (o *Stored) fields() []any {
	return []any{&o.Kind, &o.ID, &o.Version, &o.Snapshot, sqlrows.Time(&o.Time), sqlrows.Raw(&o.Body), &o.Actor, &o.Reason}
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
	var w sqlrows.Where
	w.And("kind =", string(q.Kind))
	w.And("id >", q.After)
	sqlrows.In(&w, "parent", q.Parents)
	return sqlrows.Page(ctx, s.db, (*Stored).fields, func(o Stored) string { return o.ID }, q.Limit, selectLatest+w.SQL()+` AND body IS NOT NULL ORDER BY id`, w.Args...)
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
// [sqlrows.ErrNotFound]. If there are more, next is the Before that fetches them.
func (s *Store) Versions(ctx context.Context, q VersionsQuery) (versions []Stored, next uint64, err error) {
	var w sqlrows.Where
	w.And("kind =", string(q.Kind))
	w.And("id =", q.ID)
	w.AndIf(q.Before != 0, "version <", int64(q.Before))
	sqlrows.In(&w, "parent", q.Parents)
	versions, next, err = sqlrows.Page(ctx, s.db, (*Stored).fields, func(o Stored) uint64 { return o.Version }, q.Limit, selectVersions+w.SQL()+` ORDER BY version DESC`, w.Args...)
	if err == nil && len(versions) == 0 && q.Before == 0 {
		err = errNoObject(q.Kind, q.ID)
	}
	return versions, next, err
}

// Past returns every version of every object of these kinds, deletions
// included, oldest first. They are read at one moment.
func (s *Store) Past(ctx context.Context, kinds ...rules.Kind) ([]Stored, error) {
	var w sqlrows.Where
	sqlrows.In(&w, "kind", kinds)
	return sqlrows.Collect(ctx, s.db, (*Stored).fields, selectVersions+w.SQL()+` ORDER BY snapshot`, w.Args...)
}

// PastSince is [Store.Past] for the versions after a snapshot. Its cost grows with those, and not with the store.
func (s *Store) PastSince(ctx context.Context, snapshot uint64, kinds ...rules.Kind) ([]Stored, error) {
	past, err := sqlrows.Collect(ctx, s.db, (*Stored).fields,
		selectVersions+`(kind, id) IN (SELECT kind, id FROM rules_objects WHERE snapshot > $1) AND snapshot > $1 ORDER BY snapshot`, int64(snapshot))
	return slices.DeleteFunc(past, func(o Stored) bool { return !slices.Contains(kinds, o.Kind) }), err
}

// ChangedSince lists the objects of a kind that were written or deleted after a snapshot.
func (s *Store) ChangedSince(ctx context.Context, kind rules.Kind, snapshot uint64) (ids []string, err error) {
	// The concatenation makes SQLite use the index on snapshot, and not read every object of the kind.
	return sqlrows.Collect(ctx, s.db, sqlrows.One[string], `SELECT id FROM rules_objects WHERE snapshot > $1 AND kind || '' = $2`, int64(snapshot), string(kind))
}

// BuiltIn reports whether the version is one of the defaults that a new store holds.
func (o Stored) BuiltIn() bool { return o.Snapshot == controldb.FirstSnapshot }

func encode[T rules.Rule | rules.Settings | rules.Tenant | rules.Credential | rules.Mode | jsonFields | []json.RawMessage | []Disabled](value T) json.RawMessage {
	body, _ := json.Marshal(value) // none of these types can fail
	return body
}
