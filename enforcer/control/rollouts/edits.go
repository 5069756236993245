package rollouts

// What the store's writes do to rollouts. All of it runs in the write's transaction.

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Begin starts the rollout of a write's changes to rules, and stops the earlier rollouts
// of those rules where they are. The versions are written already, and next holds them.
// It returns nil if the changes go everywhere at once, as they do with atOnce or with no waves.
func Begin(ctx context.Context, tx *sql.Tx, next *rules.Snapshot, changes []controldb.Change, by audit.Author, atOnce bool) (started *Stage, err error) {
	number := next.Number()
	r := row{Rollout: Rollout{Stage: Stage{ID: number, State: Running}, Actor: by.Actor, Started: by.Now}, plan: next.Settings().Rollout}
	// A new store has no earlier rules for the later waves to keep.
	atOnce = atOnce || r.plan == nil || number == controldb.FirstSnapshot+1
	staged, interrupted := 0, map[int64]bool{}
	for _, c := range changes {
		if c.Kind != rules.KindRule {
			continue
		}
		base, err := supersede(ctx, tx, c, number)
		if err != nil {
			return nil, err
		} else if base.interrupted != 0 {
			interrupted[base.interrupted] = true
		}
		if atOnce || base.version == c.Version-1 && resizesCeiling(c) {
			continue
		}
		_, err = tx.ExecContext(ctx, `INSERT INTO rollout_rules (rollout, id, version, base) VALUES ($1, $2, $3, $4)`,
			int64(number), c.ID, int64(c.Version), int64(base.version))
		if err != nil {
			return nil, err
		}
		before, after := c.Sides()
		if staged++; staged == 1 {
			r.Service = after.Service()
		}
		if after.Service() != r.Service || before.Service() != r.Service || base.Body != nil && base.Service() != r.Service {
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
	if staged > 0 {
		if err := r.insert(ctx, tx); err != nil {
			return nil, err
		}
		started = r.stage()
	}
	if slices.ContainsFunc(changes, mayInvalidateRules) {
		return started, dropOutlived(ctx, tx, next)
	}
	return started, nil
}

// resizesCeiling reports whether a change alters a ceiling's size and nothing else.
// All regions share that one count, so it cannot have a size for each wave.
func resizesCeiling(c controldb.Change) bool {
	was, is, _ := rules.DecodeBoth[rules.Rule](c.Old(), c.New()) // both have been compiled
	from, to := was.Limit.CeilingSize(), is.Limit.CeilingSize()
	resized := from > 0 && to > 0 && from != to && (was.Limit.Spend == "") == (is.Limit.Spend == "")
	was.Limit.Ceiling, was.Limit.Spend = is.Limit.Ceiling, is.Limit.Spend
	return resized && was == is
}

// baseVersion is the last version of a rule that reached every region.
type baseVersion struct {
	rules.Object
	version     uint64
	interrupted int64 // the rollout that was carrying a later version, or 0
}

// supersede stops the version that c replaces where it is, if it is still on its way.
func supersede(ctx context.Context, tx *sql.Tx, c controldb.Change, number uint64) (base baseVersion, err error) {
	if base = (baseVersion{Object: c.Old(), version: c.Version - 1}); base.version == 0 {
		return base, nil
	}
	err = sqlrows.Each(ctx, tx, `
		SELECT r.id, CASE WHEN r.wave < r.waves THEN m.base ELSE m.version END
		FROM rollout_rules m JOIN rollouts r ON r.id = m.rollout
		WHERE m.rollout = (SELECT snapshot FROM rules_versions WHERE kind = 'rule' AND id = $1 AND version = $2) AND m.id = $1 AND `+underWay,
		[]any{c.ID, int64(base.version)}, func(rows *sql.Rows) error { return rows.Scan(&base.interrupted, &base.version) })
	if err != nil || base.interrupted == 0 {
		return base, err
	}
	_, err = tx.ExecContext(ctx, `UPDATE rollout_rules SET superseded_at = $1 WHERE rollout = $2 AND id = $3`, int64(number), base.interrupted, c.ID)
	if err == nil { // version 0 has no row, which the subquery turns into no body
		err = tx.QueryRowContext(ctx, `SELECT (SELECT body FROM rules_versions WHERE kind = 'rule' AND id = $1 AND version = $2)`,
			c.ID, int64(base.version)).Scan(sqlrows.Raw(&base.Body))
	}
	return base, err
}

// insert stores a new rollout, and gives it to the first wave.
func (r *row) insert(ctx context.Context, tx *sql.Tx) error {
	plan, err := savePlan(ctx, tx, r.plan)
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
	r.stepTo(1, r.Started)
	_, err = r.save(ctx, tx, r.ID)
	return err
}

// savePlan stores the rollout setting under its digest, unless it is there already.
func savePlan(ctx context.Context, tx *sql.Tx, plan *rules.Rollout) (digest string, err error) {
	body, _ := json.Marshal(plan) // it came from JSON
	sum := sha256.Sum256(body)
	digest = hex.EncodeToString(sum[:16])
	added, err := sqlrows.Changed(tx.ExecContext(ctx, `INSERT INTO rollout_plans (plan, body) VALUES ($1, $2) ON CONFLICT DO NOTHING`, digest, string(body)))
	if added == 0 {
		return digest, err
	}
	for i, regions := range plan.Waves {
		for _, region := range regions {
			if _, err := tx.ExecContext(ctx, `INSERT INTO rollout_regions (plan, region, wave) VALUES ($1, $2, $3)`, digest, region, i+1); err != nil {
				return "", err
			}
		}
	}
	return digest, nil
}

// mayInvalidateRules reports whether an earlier version of some rule might no longer compile after a change.
func mayInvalidateRules(c controldb.Change) bool {
	if c.Kind == rules.KindRule {
		return c.After != nil && (c.Before == nil || c.Old().Scope() != c.New().Scope())
	}
	return c.Kind == rules.KindPlan || c.Kind == rules.KindTenant || c.Kind == rules.KindService
}

// dropOutlived takes away the earlier versions that some regions still run, and that would
// not compile in next. Most name something that has gone, and so could match no request.
// Refusing the write instead would let a halted rollout block it.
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
			var rule rules.Object
			var version int64
			err := rows.Scan(&rule.ID, &version, sqlrows.Raw(&rule.Body))
			ids, versions, scopes = append(ids, rule.ID), append(versions, version), append(scopes, rule.Scope())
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

// Skipped is the rules that a rollback left alone, since they had been edited again.
type Skipped []string

// Notices says so, unless there are none.
func (s Skipped) Notices() []string {
	if len(s) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("not rolled back, because of a later edit: %q; `tollbook rules rollback` undoes one rule", []string(s))}
}

// Revert marks a rollout as rolled back. It returns the changes, for the caller to write, that
// give each of its rules the body that all regions last had. Rules that have been edited
// since are skipped. everywhere says that the rollout had reached every region.
func Revert(ctx context.Context, tx *sql.Tx, id uint64, by audit.Author) (changes []controldb.Change, skipped Skipped, everywhere bool, err error) {
	r, err := load(ctx, tx, id)
	if err != nil {
		return nil, nil, false, err
	}
	fields := func(c *controldb.Change) []any {
		return []any{&c.Action, &c.Kind, &c.ID, &c.Version, sqlrows.Raw(&c.Before), sqlrows.Raw(&c.After)}
	}
	changes, err = sqlrows.Collect(ctx, tx, fields, `
		SELECT 'rollback', o.kind, o.id, o.version + 1, o.body,
			(SELECT v.body FROM rules_versions v WHERE v.kind = 'rule' AND v.id = m.id AND v.version = m.base AND v.outlived_at IS NULL)
		FROM rollout_rules m CROSS JOIN rules_objects o
		WHERE m.rollout = $1 AND o.kind = 'rule' AND o.id = m.id AND o.version = m.version ORDER BY m.id`, int64(id))
	if err != nil {
		return nil, nil, false, err
	} else if len(changes) == 0 {
		return nil, nil, false, fmt.Errorf("%w: %d is %s, and each of its rules has a later version; see `tollbook rules rollback`", ErrEnded, id, r.State)
	}
	r.State = Reverted
	if _, err = r.save(ctx, tx, 0); err == nil {
		err = r.audit(ctx, tx, audit.RolledBack, by)
	}
	if err == nil {
		skipped, err = skippedBy(ctx, tx, id)
	}
	return changes, skipped, r.Wave == r.Waves, err
}

// skippedBy finds, in the audit trail, the rules that were changed between a rollout's start and its rollback.
func skippedBy(ctx context.Context, q sqlrows.Querier, rollout uint64) (Skipped, error) {
	return sqlrows.Collect(ctx, q, sqlrows.One[string], `
		SELECT m.id FROM rollout_rules m WHERE m.rollout = $1 AND EXISTS (
			SELECT 1 FROM audit a WHERE a.kind = 'rule' AND a.id = m.id AND a.snapshot > m.rollout
				AND a.seq < (SELECT MIN(seq) FROM audit WHERE kind = 'rollout' AND id = $2 AND action = 'rollback'))
		ORDER BY m.id LIMIT $3`, int64(rollout), fmt.Sprint(rollout), rulesListed)
}
