package rollouts

// Which regions run which version of a rule.

import (
	"context"
	"database/sql"
	"math"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Earlier returns, for each rule whose latest version has yet to reach the last wave, the
// versions that other regions may still run. A rule that those regions lack has an empty list.
func (c *Controller) Earlier(ctx context.Context) (map[string][]rules.Rule, error) {
	earlier := map[string][]rules.Rule{}
	// CROSS JOIN holds SQLite to this order, which starts from the few rollouts under way.
	err := sqlrows.Each(ctx, c.db, `
		SELECT m.id, v.body FROM rollouts r CROSS JOIN rollout_rules m
		LEFT JOIN rules_versions v ON v.kind = 'rule' AND v.id = m.id AND v.version >= m.base AND v.version < m.version AND v.outlived_at IS NULL
		WHERE `+underWay+` AND r.wave < r.waves AND m.rollout = r.id AND m.superseded_at IS NULL`, nil, func(rows *sql.Rows) error {
		o := rules.Object{Kind: rules.KindRule}
		if err := rows.Scan(&o.ID, sqlrows.Raw(&o.Body)); err != nil {
			return err
		}
		rule, err := rules.Decode[rules.Rule](o)
		versions := earlier[o.ID]
		if o.Body != nil {
			versions = append(versions, rule)
		}
		earlier[o.ID] = versions
		return err
	})
	return earlier, err
}

// Never is the snapshot, in a [Reach], of a region that does not have the version.
const Never = math.MaxInt64

// Reach is the snapshot from which each region has had a version of a rule. In the zero Reach, all have always had it.
type Reach struct {
	Regions map[string]uint64
	Others  uint64 // for the regions that no wave names
}

// ReachOf returns how far a version got before the next one was written. It is zero for one that went everywhere at once.
func (c *Controller) ReachOf(ctx context.Context, v Version) (reach Reach, err error) {
	type step struct {
		plan     *rules.Rollout
		snapshot uint64
		wave     int
	}
	steps, err := sqlrows.Collect(ctx, c.db, func(s *step) []any { return []any{sqlrows.JSON(&s.plan), &s.snapshot, &s.wave} }, `
		SELECT p.body, s.snapshot, s.wave
		FROM rollout_rules m JOIN rollouts r ON r.id = m.rollout JOIN rollout_plans p ON p.plan = r.plan JOIN rollout_steps s ON s.rollout = r.id
		WHERE m.rollout = $1 AND m.id = $2 AND (m.superseded_at IS NULL OR s.snapshot < m.superseded_at) ORDER BY s.snapshot`, int64(v.Snapshot), v.Rule)
	if err != nil || len(steps) == 0 {
		return reach, err
	}
	reach.Regions = map[string]uint64{}
	for i, regions := range steps[0].plan.Waves {
		from := uint64(Never)
		for _, s := range steps {
			if from = min(from, s.snapshot); s.wave <= i { // not yet, or taken back after a rejection
				from = Never
			}
		}
		for _, region := range regions {
			reach.Regions[region] = from
		}
		reach.Others = from
	}
	return reach, nil
}
