// Package rollouts takes changes to rules through the fleet's regions, one wave at a time.
//
// The configuration has one history, and one series of snapshot numbers. A region runs,
// of each rule, the newest version whose rollout has reached its wave, and of everything
// else the newest version. Each step of a rollout makes a snapshot and is never altered,
// so what a region had at any number can be read without a transaction.
//
// A rollout halts by itself if a node rejects one of its rules, or if its rules refuse many
// more requests than before. No wave is skipped, however many processes drive it. The
// package writes no version of a rule: that is the store's job, even in a roll back.
package rollouts

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// rulesListed is how many of its rules a rollout names.
const rulesListed = 100

// ErrEnded means that a rollout has nothing left to pause, resume or roll back.
var ErrEnded = errors.New("the rollout has ended")

// State is what a rollout is doing.
type State string

// The states. A rollout in one of the first three is under way.
const (
	Running    State = "running"
	Paused     State = "paused" // by a person
	Halted     State = "halted" // by itself
	Completed  State = "complete"
	Superseded State = "superseded" // each of its rules was edited again on the way
	Reverted   State = "rolled-back"
)

func (s State) underWay() bool { return s == Running || s == Paused || s == Halted }

// underWay is the SQL condition that the rollout r has not ended.
const underWay = `r.state IN ('running', 'paused', 'halted')`

// Stage is where a rollout stands.
type Stage struct {
	ID       uint64    `json:"rollout" doc:"The number of the snapshot that began it."`
	State    State     `json:"state" enum:"running,paused,halted,complete,superseded,rolled-back"`
	Wave     int       `json:"wave" doc:"How many waves have it."`
	Waves    int       `json:"waves"`
	NextWave time.Time `json:"next_wave,omitzero" doc:"When the next wave is due, while it runs."`

	waveSnapshot uint64 // the snapshot of its latest step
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
	Skipped Skipped   `json:"skipped,omitempty" doc:"The first 100 rules that its rollback left alone, since they had been edited again."`
}

// row is a rollout as the table has it. The migration describes the columns.
type row struct {
	Rollout
	plan                    *rules.Rollout
	unjudged                bool
	judgedUS, waveUS, dueUS int64
	revision                int64
	stepped                 bool // its wave has changed since it was read
}

const selectRows = `
	SELECT r.id, (SELECT p.body FROM rollout_plans p WHERE p.plan = r.plan), r.service, r.actor, r.started_us, r.state, r.cause,
		r.unjudged, r.judged_us, r.waves, r.wave, r.wave_snapshot, r.wave_us, r.due_us, r.revision
	FROM rollouts r WHERE `

func (r *row) fields() []any {
	return []any{&r.ID, sqlrows.JSON(&r.plan), &r.Service, &r.Actor, sqlrows.Time(&r.Started), &r.State, &r.Cause,
		&r.unjudged, &r.judgedUS, &r.Waves, &r.Wave, &r.waveSnapshot, &r.waveUS, &r.dueUS, &r.revision}
}

func load(ctx context.Context, tx *sql.Tx, id uint64) (*row, error) {
	found, err := sqlrows.Collect(ctx, tx, (*row).fields, selectRows+`r.id = $1`, int64(id))
	if err != nil {
		return nil, err
	} else if len(found) == 0 {
		return nil, errNotFound(id)
	}
	return &found[0], nil
}

func errNotFound(id uint64) error { return fmt.Errorf("rollout %d: %w", id, sqlrows.ErrNotFound) }

// stage returns where r stands, with the time of its next wave.
func (r *row) stage() *Stage {
	stage := r.Stage
	if r.State == Running && r.Wave < r.Waves {
		stage.NextWave = time.UnixMicro(r.dueUS).UTC()
	}
	return &stage
}

func (r *row) stepTo(wave int, now time.Time) {
	r.Wave, r.stepped = wave, true
	r.waveUS, r.judgedUS, r.dueUS = now.UnixMicro(), now.UnixMicro(), now.Add(r.plan.Interval()).UnixMicro()
}

// save stores r, unless someone has changed it since it was read. If it has
// taken a step, that is in force from the given snapshot, which the caller makes.
func (r *row) save(ctx context.Context, tx *sql.Tx, snapshot uint64) (saved bool, err error) {
	if r.stepped {
		r.waveSnapshot = snapshot
	}
	updated, err := sqlrows.Changed(tx.ExecContext(ctx, `
		UPDATE rollouts SET state = $3, cause = $4, unjudged = $5, judged_us = $6, wave = $7, wave_snapshot = $8, wave_us = $9, due_us = $10, revision = revision + 1
		WHERE id = $1 AND revision = $2`,
		int64(r.ID), r.revision, string(r.State), r.Cause, r.unjudged, r.judgedUS, r.Wave, int64(r.waveSnapshot), r.waveUS, r.dueUS))
	if updated == 0 || !r.stepped {
		return updated > 0, err
	}
	if _, err := tx.ExecContext(ctx, `INSERT INTO rollout_steps (rollout, snapshot, wave) VALUES ($1, $2, $3)`, int64(r.ID), int64(snapshot), r.Wave); err != nil {
		return false, err
	}
	_, err = tx.ExecContext(ctx, `
		UPDATE rules_objects SET moved = $1
		WHERE kind = 'rule' AND id IN (SELECT id FROM rollout_rules WHERE rollout = $2 AND superseded_at IS NULL)`, int64(snapshot), int64(r.ID))
	return true, err
}

// audit records what was done to r, and where that has left it.
func (r *row) audit(ctx context.Context, tx *sql.Tx, action audit.Action, by audit.Author) error {
	entry := by.Did(action, "rollout", fmt.Sprint(r.ID))
	entry.After, _ = json.Marshal(r.stage()) // numbers, a string and a time cannot fail
	entry.ServiceBefore, entry.ServiceAfter = r.Service, r.Service
	return audit.Add(ctx, tx, entry)
}

// Controller lists, pauses, resumes and drives rollouts. It is safe for concurrent use.
type Controller struct {
	db    *controldb.DB
	nodes *nodes.Registry
}

// New returns the controller of the rollouts in db.
func New(db *controldb.DB) *Controller { return &Controller{db, nodes.New(db.DB)} }

// Query picks a page of rollouts.
type Query struct {
	ID       uint64
	States   []State  // all if empty
	Services []string // unless empty, keeps those whose rules all belong to one of these
	Before   uint64   // the next that the previous page returned
	Limit    int      // 100 if 0, and at most 1,000
}

// List returns rollouts, newest first. If there are more, next is the Before that fetches them.
func (c *Controller) List(ctx context.Context, q Query) (page []Rollout, next uint64, err error) {
	var w sqlrows.Where
	sqlrows.In(&w, "r.state", q.States)
	sqlrows.In(&w, "r.service", q.Services)
	w.AndIf(q.Before != 0, "r.id <", int64(q.Before))
	w.AndIf(q.ID != 0, "r.id =", int64(q.ID))
	found, next, err := sqlrows.Page(ctx, c.db, (*row).fields, func(r row) uint64 { return r.ID }, q.Limit, selectRows+w.SQL()+` ORDER BY r.id DESC`, w.Args...)
	page = make([]Rollout, len(found))
	for i, r := range found {
		r.Rules, err = sqlrows.Collect(ctx, c.db, sqlrows.One[string], `SELECT id FROM rollout_rules WHERE rollout = $1 ORDER BY id LIMIT $2`, int64(r.ID), rulesListed)
		if err == nil && r.State == Reverted {
			r.Skipped, err = skippedBy(ctx, c.db, r.ID)
		}
		if err != nil {
			return nil, 0, err
		}
		r.Stage = *r.stage()
		page[i] = r.Rollout
	}
	return page, next, err
}

// Get returns one rollout, or [sqlrows.ErrNotFound].
func (c *Controller) Get(ctx context.Context, id uint64) (Rollout, error) {
	found, _, err := c.List(ctx, Query{ID: id})
	if err != nil {
		return Rollout{}, err
	} else if id == 0 || len(found) == 0 {
		return Rollout{}, errNotFound(id)
	}
	return found[0], nil
}

// Version names a version of a rule, by the snapshot that it made.
type Version struct {
	Rule     string
	Snapshot uint64
}

// Stages returns where the rollouts of at most 1,000 versions stand. It leaves out those that went everywhere at once.
func (c *Controller) Stages(ctx context.Context, versions []Version) (map[Version]*Stage, error) {
	if len(versions) == 0 {
		return nil, nil
	}
	var ids []int64
	for _, v := range versions {
		ids = append(ids, int64(v.Snapshot))
	}
	var w sqlrows.Where
	sqlrows.In(&w, "r.id", ids)
	found, err := sqlrows.Collect(ctx, c.db, (*row).fields, selectRows+w.SQL(), w.Args...)
	stages := map[Version]*Stage{}
	for _, v := range versions {
		at := slices.IndexFunc(found, func(r row) bool { return r.ID == v.Snapshot })
		if at < 0 || err != nil {
			continue
		}
		// A write can stage some of its rules and not others.
		err = sqlrows.Each(ctx, c.db, `SELECT 1 FROM rollout_rules WHERE rollout = $1 AND id = $2`, []any{int64(v.Snapshot), v.Rule}, func(*sql.Rows) error {
			stages[v] = found[at].stage()
			return nil
		})
	}
	return stages, err
}

// Pause keeps a running rollout from further waves. One that is paused or halted is left as it is.
func (c *Controller) Pause(ctx context.Context, id uint64, by audit.Author) error {
	return c.update(ctx, id, "pause", by, func(r *row) bool {
		if r.State != Running {
			return false
		}
		r.State, r.Cause = Paused, ""
		return true
	})
}

// Resume lets a paused or halted rollout go on, at once if its next wave is overdue.
// If its refusals halted it, or it waits to read them from the warehouse, they are
// not looked at again.
func (c *Controller) Resume(ctx context.Context, id uint64, by audit.Author) error {
	return c.update(ctx, id, "resume", by, func(r *row) bool {
		if r.State == Running && r.Cause == "" {
			return false
		}
		r.unjudged = r.unjudged || r.Cause != "" && !r.wasRejected()
		r.State, r.Cause = Running, ""
		return true
	})
}

// update changes and audits a rollout that is under way. change reports whether it had anything to do.
func (c *Controller) update(ctx context.Context, id uint64, action audit.Action, by audit.Author, change func(*row) bool) error {
	return c.db.Write(ctx, func(tx *sql.Tx, _ uint64) error {
		r, err := load(ctx, tx, id)
		switch {
		case err != nil:
			return err
		case !r.State.underWay():
			return fmt.Errorf("%w: %d is %s", ErrEnded, id, r.State)
		case !change(r):
			return nil
		}
		if _, err := r.save(ctx, tx, 0); err != nil {
			return err
		}
		return r.audit(ctx, tx, action, by)
	})
}
