package feed

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	// maxDeltaObjects bounds a delta, which both ends hold in memory because it is
	// valid only as a whole. A larger change travels as a whole snapshot.
	maxDeltaObjects = 50_000
	pageObjects     = 2000
)

// bodyAt is the body that the object o had at the snapshot in a parameter. No
// version is ever forgotten, so queries agree on it without a transaction.
func bodyAt(parameter string) string {
	return `CASE WHEN o.snapshot <= ` + parameter + ` THEN o.body ELSE (
		SELECT v.body FROM rules_versions v WHERE v.kind = o.kind AND v.id = o.id AND v.snapshot <= ` + parameter + `
		ORDER BY v.version DESC LIMIT 1) END`
}

// bodyIn is [bodyAt] for the nodes of the region in a parameter: of a rule that
// has been rolled out, the newest version whose rollout had reached that region's wave.
func bodyIn(region, snapshot string) string {
	return `CASE WHEN o.moved = 0 THEN ` + bodyAt(snapshot) + ` ELSE (
		SELECT CASE WHEN v.outlived_at <= ` + snapshot + ` THEN NULL ELSE v.body END FROM rules_versions v
		WHERE v.kind = o.kind AND v.id = o.id AND v.snapshot <= ` + snapshot + ` AND COALESCE((
			SELECT COALESCE((SELECT w.wave FROM rollout_regions w WHERE w.plan = r.plan AND w.region = ` + region + `), r.waves) <= (
				SELECT s.wave FROM rollout_steps s
				WHERE s.rollout = r.id AND s.snapshot <= ` + snapshot + ` AND (m.superseded_at IS NULL OR s.snapshot < m.superseded_at)
				ORDER BY s.snapshot DESC LIMIT 1)
			FROM rollout_rules m JOIN rollouts r ON r.id = m.rollout WHERE m.rollout = v.snapshot AND m.id = v.id), TRUE)
		ORDER BY v.version DESC LIMIT 1) END`
}

// view is one snapshot as the nodes of one cluster and region see it: without the
// other services, the rules that could only apply to those, and the versions
// that have yet to reach the region.
type view struct {
	db        *controldb.DB
	longReads controldb.Semaphore
	at        nodewire.Version
	region    string
	services  []string        // empty for all
	routes    map[string]bool // of those services, once loaded
}

func (f *Feed) view(at nodewire.Version, ask nodewire.Ask) *view {
	return &view{db: f.db, longReads: f.longReads, at: at, region: sqlrows.Text(ask.Region), services: ask.Services}
}

// knows reports whether a version is of this store's history, and recent enough to have its mark.
func (v *view) knows(ctx context.Context, version nodewire.Version) (known bool, err error) {
	err = v.db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM rules_marks WHERE snapshot = $1 AND mark = $2)`,
		int64(version.Number), sqlrows.Text(version.Mark)).Scan(&known)
	return known, err
}

// whole yields every object, in the order of [rules.Kind.Rank].
func (v *view) whole(ctx context.Context) iter.Seq2[rules.Object, error] {
	errEnough := errors.New("the reader has stopped")
	return func(yield func(rules.Object, error) bool) {
		err := v.eachServed(ctx, func(o rules.Object) error {
			if !yield(o, nil) {
				return errEnough
			}
			return nil
		})
		if err != nil && !errors.Is(err, errEnough) {
			yield(rules.Object{}, fmt.Errorf("read snapshot %d: %w", v.at.Number, err))
		}
	}
}

func (v *view) eachServed(ctx context.Context, visit func(rules.Object) error) error {
	kinds, err := v.kinds(ctx)
	if err != nil {
		return err
	}
	for _, kind := range kinds {
		err := v.each(ctx, kind, func(o rules.Object) error {
			if served, err := v.serves(ctx, o); err != nil || !served {
				return err
			}
			return visit(o)
		})
		if err != nil {
			return err
		}
	}
	if known, err := v.knows(ctx, v.at); err != nil || known {
		return err
	}
	return errors.New("the control store was replaced meanwhile")
}

// kinds lists the kinds in the store, so that one from a newer tollbook reaches the node and
// is rejected there, instead of being left out silently. DISTINCT would read every row.
func (v *view) kinds(ctx context.Context) (kinds []rules.Kind, err error) {
	for kind := rules.Kind(""); ; kinds = append(kinds, kind) {
		err := v.db.QueryRowContext(ctx, `SELECT kind FROM rules_objects WHERE kind > $1 ORDER BY kind LIMIT 1`, string(kind)).Scan(&kind)
		if errors.Is(err, sql.ErrNoRows) {
			slices.SortStableFunc(kinds, func(a, b rules.Kind) int { return a.Rank() - b.Rank() })
			return kinds, nil
		} else if err != nil {
			return nil, err
		}
	}
}

// each visits the objects of a kind, whichever cluster they belong to.
func (v *view) each(ctx context.Context, kind rules.Kind, visit func(rules.Object) error) error {
	var page []rules.Object
	for after := ""; ; after = page[len(page)-1].ID {
		page = page[:0]
		err := v.longReads.Do(ctx, func() error {
			return sqlrows.Each(ctx, v.db, `SELECT o.id, `+bodyIn("$5", "$1")+` FROM rules_objects o WHERE o.kind = $2 AND o.id > $3 ORDER BY o.id LIMIT $4`,
				[]any{int64(v.at.Number), string(kind), after, pageObjects, v.region}, func(rows *sql.Rows) error {
					o := rules.Object{Kind: kind}
					err := rows.Scan(&o.ID, sqlrows.Raw(&o.Body))
					page = append(page, o)
					return err
				})
		})
		for _, o := range page {
			if err == nil && o.Body != nil {
				err = visit(o)
			}
		}
		if err != nil || len(page) < pageObjects {
			return err
		}
	}
}

// since returns what takes another version to this one, or says that the node needs it whole.
func (v *view) since(ctx context.Context, from nodewire.Version) (objects []rules.Object, whole bool, err error) {
	if known, err := v.knows(ctx, from); err != nil || !known {
		return nil, true, err
	}
	var changes []controldb.Change
	// Without ORDER BY, the LIMIT makes PostgreSQL scan the table. The rules that rollouts have moved
	// are read first, so that one which is edited between the two queries is not missed by both.
	for _, changed := range []string{`o.moved > 0 AND o.moved > $5 AND o.snapshot <= $5 ORDER BY o.moved`, `o.snapshot > $5 ORDER BY o.snapshot`} {
		err = sqlrows.Each(ctx, v.db, `
			SELECT o.kind, o.id, CASE WHEN o.kind = 'rule' THEN `+bodyIn("$4", "$1")+` END, `+bodyIn("$4", "$2")+`
			FROM rules_objects o WHERE `+changed+` LIMIT $3`,
			[]any{int64(from.Number), int64(v.at.Number), maxDeltaObjects + 1, v.region, int64(min(from.Number, v.at.Number))}, func(rows *sql.Rows) error {
				var c controldb.Change
				err := rows.Scan(&c.Kind, &c.ID, sqlrows.Raw(&c.Before), sqlrows.Raw(&c.After))
				changes = append(changes, c)
				return err
			})
		if err != nil || len(changes) > maxDeltaObjects {
			return nil, true, err
		}
	}
	objects, err = v.narrow(ctx, changes)
	return objects, false, err
}

// narrow controldb.Semaphore the store's changes into the cluster's. What has left the cluster is a deletion.
func (v *view) narrow(ctx context.Context, changes []controldb.Change) (objects []rules.Object, err error) {
	add := func(o rules.Object, mayHaveIt bool) error {
		served, err := v.serves(ctx, o)
		if served {
			objects = append(objects, o)
		} else if mayHaveIt {
			objects = append(objects, rules.Object{Kind: o.Kind, ID: o.ID})
		}
		return err
	}
	routesChanged := false
	for _, c := range changes {
		routesChanged = routesChanged || c.Kind == rules.KindService && slices.Contains(v.services, c.ID)
		mayHaveIt := c.Kind == rules.KindRule && c.Before != nil && !v.namesAnother(c.Old().Scope())
		if c.Kind == rules.KindRule && (c.After == nil && !mayHaveIt || bytes.Equal(c.Before, c.After)) {
			continue
		}
		if err := add(c.New(), mayHaveIt); err != nil {
			return nil, err
		}
	}
	if !routesChanged {
		return objects, nil
	}
	// The rules that follow a route come and go with it, though they have not changed.
	err = v.each(ctx, rules.KindRule, func(o rules.Object) error {
		if !followsRoute(o.Scope()) {
			return nil
		}
		return add(o, true)
	})
	return objects, err
}

func (v *view) serves(ctx context.Context, o rules.Object) (bool, error) {
	switch {
	case len(v.services) == 0:
		return true, nil
	case o.Kind == rules.KindService:
		return slices.Contains(v.services, o.ID), nil
	case o.Kind != rules.KindRule:
		return true, nil
	}
	scope := o.Scope() // a rule that cannot be read has none, and so goes to the node, which rejects it
	if !followsRoute(scope) {
		return !v.namesAnother(scope), nil
	}
	err := v.loadRoutes(ctx)
	return v.routes[scope.API], err
}

func (v *view) namesAnother(scope rules.RuleScope) bool {
	return len(v.services) > 0 && rules.NamesOne(scope.Service) && !slices.Contains(v.services, scope.Service)
}

// followsRoute reports whether a rule belongs to whichever services have its
// route. A snapshot that has the rule without the route is not valid.
func followsRoute(scope rules.RuleScope) bool {
	return !rules.NamesOne(scope.Service) && rules.NamesOne(scope.API)
}

func (v *view) loadRoutes(ctx context.Context) error {
	if v.routes != nil {
		return nil
	}
	routes := map[string]bool{"/": true}
	for _, name := range v.services {
		err := sqlrows.Each(ctx, v.db, `SELECT `+bodyAt("$1")+` FROM rules_objects o WHERE o.kind = 'service' AND o.id = $2`,
			[]any{int64(v.at.Number), sqlrows.Text(name)}, func(rows *sql.Rows) error {
				var body []byte
				var service rules.Service
				err := rows.Scan(&body)
				_ = json.Unmarshal(body, &service) // the node rejects a body that cannot be read
				for _, route := range service.Routes {
					routes[route.API] = true
				}
				return err
			})
		if err != nil {
			return err
		}
	}
	v.routes = routes
	return nil
}
