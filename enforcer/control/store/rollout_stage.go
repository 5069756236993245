package store

// How a rollout is stored. The configuration has one history, and one series of
// snapshot numbers. A region runs, of each rule, the newest version whose
// rollout has reached its wave, and of everything else the newest. Each step of
// a rollout makes a snapshot and is never altered, so what a region had at any
// number can be read without a transaction.

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// bodyIn is [bodyAt] for the nodes of the region in a parameter.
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

// underWay is the condition that the rollout r has not ended.
const underWay = `r.state IN ('running', 'paused', 'halted')`

// stage starts the rollout of a write's changes to rules, if there are waves, and
// returns where it stands. The versions are written already, and next holds them.
func stage(ctx context.Context, tx *sql.Tx, next *rules.Snapshot, changes []Change, opts Options) (*Stage, error) {
	number, setting := next.Number(), next.Settings().Rollout
	r := rollout{Rollout: Rollout{Stage: Stage{ID: number, State: Running}, Actor: opts.Actor, Started: opts.Now}, plan: setting}
	staged, interrupted := 0, map[int64]bool{}
	for _, c := range changes {
		if c.Kind != rules.KindRule {
			continue
		}
		base, earlier, err := supersede(ctx, tx, c, number)
		if err != nil {
			return nil, err
		} else if earlier != 0 {
			interrupted[earlier] = true
		}
		// A new store has no earlier rules for the late regions to keep.
		if setting == nil || opts.atOnce || number == seeded+1 || base.Version == c.Version-1 && resizesCeiling(c) {
			continue
		}
		_, err = tx.ExecContext(ctx, `INSERT INTO rollout_rules (rollout, id, version, base) VALUES ($1, $2, $3, $4)`,
			int64(number), c.ID, int64(c.Version), int64(base.Version))
		if err != nil {
			return nil, err
		}
		before, after := c.Sides()
		if staged++; staged == 1 {
			r.Service = ServiceOf(after)
		}
		if ServiceOf(after) != r.Service || ServiceOf(before) != r.Service || base.Body != nil && ServiceOf(base.Object) != r.Service {
			r.Service = ""
		}
	}
	for id := range interrupted {
		_, err := tx.ExecContext(ctx, `
			UPDATE rollouts SET state = $1, revision = revision + 1
			WHERE id = $2 AND NOT EXISTS (SELECT 1 FROM rollout_rules WHERE rollout = $2 AND superseded_at IS NULL)`, string(Superseded), id)
		if err != nil {
			return nil, err
		}
	}
	var started *Stage
	if staged > 0 {
		if err := r.start(ctx, tx); err != nil {
			return nil, err
		}
		started = &r.Stage
	}
	if slices.ContainsFunc(changes, mayOutlive) {
		return started, dropOutlived(ctx, tx, next)
	}
	return started, nil
}

// resizesCeiling reports whether a change is to a ceiling's size and nothing else.
// All regions share that one count, so it cannot have a size for each wave.
func resizesCeiling(c Change) bool {
	was, is, _ := decodeBoth[rules.Rule](c.before(), c.after()) // both have been compiled
	resized := was.Limit.Ceiling > 0 && is.Limit.Ceiling > 0 && was.Limit.Ceiling != is.Limit.Ceiling
	was.Limit.Ceiling = is.Limit.Ceiling
	return resized && was == is
}

// supersede stops the version that c replaces where it is, if it is still on its
// way. It returns the last version that reached every region, and that earlier rollout or 0.
func supersede(ctx context.Context, tx *sql.Tx, c Change, number uint64) (base Stored, earlier int64, err error) {
	if base = (Stored{Object: c.before(), Version: c.Version - 1}); base.Version == 0 {
		return base, 0, nil
	}
	err = sqlrows.Each(ctx, tx, `
		SELECT r.id, CASE WHEN r.wave < r.waves THEN m.base ELSE m.version END
		FROM rollout_rules m JOIN rollouts r ON r.id = m.rollout
		WHERE m.rollout = (SELECT snapshot FROM rules_versions WHERE kind = 'rule' AND id = $1 AND version = $2) AND m.id = $1 AND `+underWay,
		[]any{c.ID, int64(base.Version)}, func(rows *sql.Rows) error { return rows.Scan(&earlier, &base.Version) })
	if err != nil || earlier == 0 {
		return base, 0, err
	}
	_, err = tx.ExecContext(ctx, `UPDATE rollout_rules SET superseded_at = $1 WHERE rollout = $2 AND id = $3`, int64(number), earlier, c.ID)
	if err == nil {
		base, err = first(ctx, tx, "rules_versions", objectKey{rules.KindRule, c.ID}, "version = $3", int64(base.Version))
	}
	return base, earlier, err
}

// start stores a new rollout, and gives it to the first wave.
func (r *rollout) start(ctx context.Context, tx *sql.Tx) error {
	body, _ := json.Marshal(r.plan) // it came from JSON
	digest := sha256.Sum256(body)
	plan := hex.EncodeToString(digest[:16])
	isNew, err := affects(ctx, tx, `INSERT INTO rollout_plans (plan, body) VALUES ($1, $2) ON CONFLICT DO NOTHING`, plan, string(body))
	for i, regions := range r.plan.Waves {
		for _, region := range regions {
			if err == nil && isNew {
				_, err = tx.ExecContext(ctx, `INSERT INTO rollout_regions (plan, region, wave) VALUES ($1, $2, $3)`, plan, region, i+1)
			}
		}
	}
	if err != nil {
		return err
	}
	r.Waves = len(r.plan.Waves)
	_, err = tx.ExecContext(ctx, `
		INSERT INTO rollouts (id, plan, service, actor, started_us, waves, state, cause, unjudged, judged_us, wave, wave_snapshot, wave_us, due_us, revision)
		VALUES ($1, $2, $3, $4, $5, $6, '', '', FALSE, 0, 0, 0, 0, 0, 0)`, int64(r.ID), plan, r.Service, r.Actor, r.Started.UnixMicro(), r.Waves)
	if err != nil {
		return err
	}
	r.goTo(1, r.Started)
	_, err = r.save(ctx, tx, r.ID)
	r.show()
	return err
}

// mayOutlive reports whether a change could leave no place for an earlier version of some rule.
func mayOutlive(c Change) bool {
	if c.Kind == rules.KindRule {
		return c.After != nil && (c.Before == nil || scopeOf(c.Before) != scopeOf(c.After))
	}
	return c.Kind == rules.KindPlan || c.Kind == rules.KindTenant || c.Kind == rules.KindService
}

// dropOutlived takes from the regions that still have them the earlier versions
// which would not compile in next. Most name something that has gone, and so
// could match no request. Refusing the write instead would let a halted rollout block it.
func dropOutlived(ctx context.Context, tx *sql.Tx, next *rules.Snapshot) error {
	var ids []string
	var versions []int64
	var scopes []rules.RuleScope
	// CROSS JOIN holds SQLite to this order, which starts from the few rollouts under way.
	err := sqlrows.Each(ctx, tx, `
		SELECT v.id, v.version, v.body FROM rollouts r CROSS JOIN rollout_rules m CROSS JOIN rules_versions v
		WHERE `+underWay+` AND m.rollout = r.id AND m.superseded_at IS NULL
			AND v.kind = 'rule' AND v.id = m.id AND v.version >= m.base AND v.version < m.version AND v.body IS NOT NULL AND v.outlived_at IS NULL`,
		nil, func(rows *sql.Rows) error {
			var id string
			var version int64
			var body []byte
			err := rows.Scan(&id, &version, &body)
			ids, versions, scopes = append(ids, id), append(versions, version), append(scopes, scopeOf(body))
			return err
		})
	number := int64(next.Number())
	for _, i := range next.Outlived(ids, scopes) {
		if err == nil {
			_, err = tx.ExecContext(ctx, `UPDATE rules_versions SET outlived_at = $1 WHERE kind = 'rule' AND id = $2 AND version = $3`, number, ids[i], versions[i])
		}
		if err == nil {
			_, err = tx.ExecContext(ctx, `UPDATE rules_objects SET moved = $1 WHERE kind = 'rule' AND id = $2`, number, ids[i])
		}
	}
	return err
}
