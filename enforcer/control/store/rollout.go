package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// kindRollout is the kind of a rollout's entries in the audit trail.
const kindRollout = "rollout"

// rulesListed is how many of its rules a rollout names.
const rulesListed = 100

// ErrRolloutEnded means that a rollout has nothing left to pause, resume or roll back.
var ErrRolloutEnded = errors.New("the rollout has ended")

// RolloutState is what a rollout is doing.
type RolloutState string

// The states. A rollout in one of the first three is under way.
const (
	Running    RolloutState = "running"
	Paused     RolloutState = "paused" // by a person
	Halted     RolloutState = "halted" // by itself
	Completed  RolloutState = "complete"
	Superseded RolloutState = "superseded" // each of its rules was edited again on the way
	Reverted   RolloutState = "rolled-back"
)

func (s RolloutState) underWay() bool { return s == Running || s == Paused || s == Halted }

// Stage is where a rollout stands.
type Stage struct {
	ID       uint64       `json:"rollout" doc:"The number of the snapshot that began it."`
	State    RolloutState `json:"state" enum:"running,paused,halted,complete,superseded,rolled-back"`
	Wave     int          `json:"wave" doc:"How many waves have it."`
	Waves    int          `json:"waves"`
	NextWave time.Time    `json:"next_wave,omitzero" doc:"When the next wave is due, while it runs."`

	waveSnapshot uint64
}

// Everywhere returns the snapshot from which every region has the rollout, or 0 if there is none yet.
func (s *Stage) Everywhere() uint64 {
	if s.Wave < s.Waves {
		return 0
	}
	return s.waveSnapshot
}

// Rollout is the changes to rules that one write made, on their way through the waves.
type Rollout struct {
	Stage
	Rules   []string  `json:"rules" doc:"The first 100, by id."`
	Service string    `json:"service" doc:"Empty unless all its rules belong to one."`
	Actor   string    `json:"actor"`
	Started time.Time `json:"started"`
	Cause   string    `json:"cause,omitempty" doc:"Why it halted, or why it waits."`
}

// rollout is a row of the table.
type rollout struct {
	Rollout
	plan                    *rules.Rollout
	unjudged                bool
	judgedUS, waveUS, dueUS int64
	revision                int64
	stepped                 bool // since it was read
}

// selectRollouts runs a query that goes on from a condition on r.
func selectRollouts(ctx context.Context, q sqlrows.Querier, rest string, args ...any) (found []*rollout, err error) {
	plans := map[string]*rules.Rollout{}
	err = sqlrows.Each(ctx, q, `
		SELECT r.id, (SELECT p.body FROM rollout_plans p WHERE p.plan = r.plan), r.service, r.actor, r.started_us, r.state, r.cause,
			r.unjudged, r.judged_us, r.waves, r.wave, r.wave_snapshot, r.wave_us, r.due_us, r.revision
		FROM rollouts r WHERE `+rest, args, func(rows *sql.Rows) error {
		var r rollout
		var plan string
		var startedUS int64
		err := rows.Scan(&r.ID, &plan, &r.Service, &r.Actor, &startedUS, &r.State, &r.Cause,
			&r.unjudged, &r.judgedUS, &r.Waves, &r.Wave, &r.waveSnapshot, &r.waveUS, &r.dueUS, &r.revision)
		if err == nil && plans[plan] == nil {
			plans[plan] = new(rules.Rollout)
			err = json.Unmarshal([]byte(plan), plans[plan])
		}
		r.plan, r.Started = plans[plan], time.UnixMicro(startedUS).UTC()
		r.show()
		found = append(found, &r)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the rollouts: %w", err)
	}
	return found, nil
}

// show fills in what only readers need.
func (r *rollout) show() {
	if r.NextWave = (time.Time{}); r.State == Running && r.Wave < r.Waves {
		r.NextWave = time.UnixMicro(r.dueUS).UTC()
	}
}

func (r *rollout) goTo(wave int, now time.Time) {
	r.Wave, r.stepped = wave, true
	r.waveUS, r.judgedUS, r.dueUS = now.UnixMicro(), now.UnixMicro(), now.Add(r.plan.Interval()).UnixMicro()
}

// save stores r, unless someone has changed it since it was read. If it has
// taken a step, that is in force from the given snapshot, which the caller makes.
func (r *rollout) save(ctx context.Context, tx *sql.Tx, snapshot uint64) (saved bool, err error) {
	if r.stepped {
		r.waveSnapshot = snapshot
	}
	saved, err = affects(ctx, tx, `
		UPDATE rollouts SET state = $3, cause = $4, unjudged = $5, judged_us = $6, wave = $7, wave_snapshot = $8, wave_us = $9, due_us = $10, revision = revision + 1
		WHERE id = $1 AND revision = $2`,
		int64(r.ID), r.revision, string(r.State), r.Cause, r.unjudged, r.judgedUS, r.Wave, int64(r.waveSnapshot), r.waveUS, r.dueUS)
	if !saved || !r.stepped {
		return saved, err
	}
	if _, err := tx.ExecContext(ctx, `INSERT INTO rollout_steps (rollout, snapshot, wave) VALUES ($1, $2, $3)`, int64(r.ID), int64(snapshot), r.Wave); err != nil {
		return false, err
	}
	_, err = tx.ExecContext(ctx, `
		UPDATE rules_objects SET moved = $1
		WHERE kind = 'rule' AND id IN (SELECT id FROM rollout_rules WHERE rollout = $2 AND superseded_at IS NULL)`, int64(snapshot), int64(r.ID))
	return true, err
}

// audit notes what was done to r, and where that has left it.
func (r *rollout) audit(ctx context.Context, tx *sql.Tx, action Action, opts Options) error {
	r.show()
	after, _ := json.Marshal(r.Stage) // numbers, a string and a time
	return AddAudit(ctx, tx, AuditEntry{
		Time: opts.Now, Actor: opts.Actor, Reason: opts.Reason, Action: action, Kind: kindRollout, ID: fmt.Sprint(r.ID), After: after,
		serviceBefore: r.Service, serviceAfter: r.Service,
	})
}

// RolloutQuery picks a page of rollouts.
type RolloutQuery struct {
	ID       uint64
	States   []RolloutState // all if empty
	Services []string       // unless empty, keeps those whose rules all belong to one of these
	Before   uint64         // the next of the page before
	Limit    int            // 100 if 0, and at most 1,000
}

// Rollouts lists rollouts, newest first. If there are more, next is the Before that fetches them.
func (s *Store) Rollouts(ctx context.Context, q RolloutQuery) (page []Rollout, next uint64, err error) {
	limit := pageSize(q.Limit)
	w := where{args: []any{limit + 1}}
	var states []string
	for _, state := range q.States {
		states = append(states, string(state))
	}
	w.among("r.state", states)
	if w.among("r.service", q.Services); q.Before != 0 {
		w.and("r.id <", int64(q.Before))
	}
	if q.ID != 0 {
		w.and("r.id =", int64(q.ID))
	}
	found, err := selectRollouts(ctx, s.db, `TRUE`+w.sql+` ORDER BY r.id DESC LIMIT $1`, w.args...)
	if len(found) > limit {
		found, next = found[:limit], found[limit-1].ID
	}
	page = make([]Rollout, len(found))
	for i := 0; i < len(found) && err == nil; i++ {
		page[i] = found[i].Rollout
		err = sqlrows.Each(ctx, s.db, `SELECT id FROM rollout_rules WHERE rollout = $1 ORDER BY id LIMIT $2`, []any{int64(page[i].ID), rulesListed}, func(rows *sql.Rows) error {
			var id string
			err := rows.Scan(&id)
			page[i].Rules = append(page[i].Rules, id)
			return err
		})
	}
	return page, next, err
}

// Rollout returns one rollout, or [ErrNotFound].
func (s *Store) Rollout(ctx context.Context, id uint64) (Rollout, error) {
	found, _, err := s.Rollouts(ctx, RolloutQuery{ID: id})
	if err != nil {
		return Rollout{}, err
	}
	if id == 0 || len(found) == 0 {
		return Rollout{}, errNoRollout(id)
	}
	return found[0], nil
}

func errNoRollout(id uint64) error { return fmt.Errorf("rollout %d: %w", id, ErrNotFound) }

// Stages returns, for each of at most 1,000 versions, where its rollout stands. That
// is nil for one that went everywhere at once, as all but rules do.
func (s *Store) Stages(ctx context.Context, versions ...Stored) ([]*Stage, error) {
	stages := make([]*Stage, len(versions))
	var w where
	list := ""
	for _, o := range versions {
		if o.Kind == rules.KindRule {
			list += ", " + w.bind(int64(o.Snapshot))
		}
	}
	if list == "" {
		return stages, nil
	}
	found, err := selectRollouts(ctx, s.db, `r.id IN (`+list[2:]+`)`, w.args...)
	for i, o := range versions {
		at := slices.IndexFunc(found, func(r *rollout) bool { return r.ID == o.Snapshot })
		if at < 0 || o.Kind != rules.KindRule || err != nil {
			continue
		}
		err = sqlrows.Each(ctx, s.db, `SELECT 1 FROM rollout_rules WHERE rollout = $1 AND id = $2`, []any{int64(o.Snapshot), o.ID}, func(*sql.Rows) error {
			stages[i] = &found[at].Stage
			return nil
		})
	}
	return stages, err
}

func loadRollout(ctx context.Context, tx *sql.Tx, id uint64) (*rollout, error) {
	found, err := selectRollouts(ctx, tx, `r.id = $1`, int64(id))
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, errNoRollout(id)
	}
	return found[0], nil
}

// steer changes a rollout that is under way, unless change says that there is nothing to do.
func (s *Store) steer(ctx context.Context, id uint64, action Action, opts Options, change func(*rollout) bool) error {
	return s.inTurn(ctx, func(tx *sql.Tx, _ uint64) error {
		r, err := loadRollout(ctx, tx, id)
		switch {
		case err != nil:
			return err
		case !r.State.underWay():
			return fmt.Errorf("%w: %d is %s", ErrRolloutEnded, id, r.State)
		case !change(r):
			return nil
		}
		if _, err := r.save(ctx, tx, 0); err != nil {
			return err
		}
		if err := r.audit(ctx, tx, action, opts); err != nil {
			return err
		}
		return tx.Commit()
	})
}

// PauseRollout keeps a running rollout from further waves. One that is paused or halted is left as it is.
func (s *Store) PauseRollout(ctx context.Context, id uint64, opts Options) error {
	return s.steer(ctx, id, "pause", opts, func(r *rollout) bool {
		if r.State != Running {
			return false
		}
		r.State, r.Cause = Paused, ""
		return true
	})
}

// ResumeRollout lets a paused or halted rollout go on, at once if its next wave is
// overdue. If refusals halted it, or it waits for the warehouse, that is overruled:
// its refusals are not looked at again.
func (s *Store) ResumeRollout(ctx context.Context, id uint64, opts Options) error {
	return s.steer(ctx, id, "resume", opts, func(r *rollout) bool {
		if r.State == Running && r.Cause == "" {
			return false
		}
		r.unjudged = r.unjudged || r.Cause != "" && !r.wasRejected()
		r.State, r.Cause = Running, ""
		return true
	})
}

// RollBackRollout gives each of a rollout's rules, everywhere and at once, the body
// that all regions last had. Rules that have been edited since are left alone.
//
// While some region still runs that body it needs no time in shadow. Once the
// rollout has reached them all, the checks of [Store.RollBack] apply.
func (s *Store) RollBackRollout(ctx context.Context, id uint64, opts Options) (Result, error) {
	opts.atOnce = true
	return s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (result Result, err error) {
		r, err := loadRollout(ctx, tx, id)
		if err != nil {
			return result, err
		}
		if result, err = r.undo(ctx, tx); err != nil {
			return result, err
		}
		if len(result.Changes) == 0 {
			return result, fmt.Errorf("%w: %d is %s, and each of its rules has a later version; see `tollbook rules rollback`", ErrRolloutEnded, id, r.State)
		}
		r.State, result.skipsShadow = Reverted, r.Wave < r.Waves
		if _, err := r.save(ctx, tx, 0); err != nil {
			return result, err
		}
		return result, r.audit(ctx, tx, RolledBack, opts)
	})
}

func (r *rollout) undo(ctx context.Context, tx *sql.Tx) (result Result, err error) {
	err = sqlrows.Each(ctx, tx, `
		SELECT o.id, o.version, o.body,
			(SELECT v.body FROM rules_versions v WHERE v.kind = 'rule' AND v.id = m.id AND v.version = m.base AND v.outlived_at IS NULL)
		FROM rollout_rules m CROSS JOIN rules_objects o
		WHERE m.rollout = $1 AND o.kind = 'rule' AND o.id = m.id AND o.version = m.version ORDER BY m.id`, []any{int64(r.ID)}, func(rows *sql.Rows) error {
		old, base := Stored{Object: rules.Object{Kind: rules.KindRule}}, rules.Object{Kind: rules.KindRule}
		err := rows.Scan(&old.ID, &old.Version, (*[]byte)(&old.Body), (*[]byte)(&base.Body))
		if base.ID = old.ID; err == nil && base.Body != nil && r.Wave == r.Waves {
			var notices []string
			base.Body, notices, err = settleMode(old.Object, base, true)
			result.Notices = append(result.Notices, notices...)
		}
		change := old.change(base.Body)
		change.Action = RolledBack
		result.Changes = append(result.Changes, change)
		return err
	})
	return result, err
}
