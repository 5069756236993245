// Package nodes keeps the last report of each node, and answers questions about the fleet from them.
//
// A node is live from its first report until it says that it stops, or has been silent
// for 20 s. The package never contacts a node: it knows only what nodes have reported.
package nodes

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlbatch"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	maxNodes  = 10_000
	maxAdding = 4 // at once
	keepFor   = 24 * time.Hour
	// forwardAuthGrace is how long a silent forward-auth node is assumed to be serving still, or about to restart.
	forwardAuthGrace = 10 * time.Minute
)

// ErrTooMany means that the table of nodes is full of live ones.
var ErrTooMany = errors.New("10,000 nodes are live, which is the most that one control store follows; stop some")

// State says whether a node is running, and has the latest snapshot.
type State string

// The states. Only a node that is behind holds up propagation.
const (
	Live    State = "live"    // runs the latest snapshot
	Behind  State = "behind"  // reports, and runs an earlier one
	Gone    State = "gone"    // has been silent for 20 s
	Stopped State = "stopped" // said that it was stopping
)

// Node is what a node last reported.
type Node struct {
	Name     string   `json:"name"`
	State    State    `json:"state" enum:"live,behind,gone,stopped"`
	Region   string   `json:"region"`
	Stream   string   `json:"stream"`
	Services []string `json:"services"` // empty for all
	// ForwardAuth says that the node answers another proxy, by forward-auth or as Envoy's rate limit service.
	ForwardAuth bool `json:"forward_auth"`
	// TakesOutcomes says that, as far as the node knows, every such proxy logs the outcomes of its requests to it.
	TakesOutcomes bool `json:"takes_outcomes"`
	// Of the outcomes that the node awaits, the overdue are those of requests older than two minutes.
	// The lost are those that it has given up on since it started.
	OutcomesAwaited int64 `json:"outcomes_awaited"`
	OutcomesOverdue int64 `json:"outcomes_overdue"`
	OutcomesLost    int64 `json:"outcomes_lost"`
	// Snapshot is 0 if the node runs one that this store does not know.
	Snapshot uint64 `json:"snapshot"`
	// Rejected is a later snapshot that the node could not use, or 0.
	Rejected       uint64 `json:"rejected"`
	Problem        string `json:"problem"`
	SpoolUsedBytes int64  `json:"spool_used_bytes"`
	SpoolMaxBytes  int64  `json:"spool_max_bytes"`
	SeenUS         int64  `json:"seen_us"`

	Trouble nodewire.Trouble `json:"trouble,omitzero"`
}

// BilledBy says what the requests of the proxies that ask the node are billed by: "outcome" or, if
// some proxy logs none, "decision".
func (n Node) BilledBy() string {
	if n.TakesOutcomes {
		return "outcome"
	}
	return "decision"
}

// Registry is the table of nodes. It is safe for concurrent use.
type Registry struct {
	db *sql.DB
	// updates stores the reports of nodes that are listed already. After a change, a whole fleet's come at once.
	updates *sqlbatch.Group[timedReport, []string]
	dialect *sqlbatch.Dialect // only the batches of updates use it, and the first sets it
	adding  controldb.Semaphore
}

type timedReport struct {
	nodewire.Report
	at time.Time
}

// New returns the nodes in a database that [controldb.Open] has prepared.
func New(db *sql.DB) *Registry {
	reg := &Registry{db: db, adding: make(controldb.Semaphore, maxAdding)}
	reg.updates = sqlbatch.NewGroup(reg.update)
	return reg
}

// Report stores a node's report. Once a node has said that it stopped, an earlier
// report that arrives late does not bring it back.
func (reg *Registry) Report(ctx context.Context, r nodewire.Report, now time.Time) error {
	updated, err := reg.updates.Do(ctx, timedReport{r, now})
	if _, listed := slices.BinarySearch(updated, r.Stream); err == nil && !listed {
		if err = reg.add(ctx, r, now); err == nil {
			_, err = reg.updates.Do(ctx, timedReport{r, now})
		}
	}
	if err != nil {
		return fmt.Errorf("store the report of node %.80q: %w", r.Name, err)
	}
	return nil
}

// update stores what changes from one report to the next. It returns the streams of the nodes that it found running, in order.
func (reg *Registry) update(ctx context.Context, reports []timedReport) ([]string, error) {
	if reg.dialect == nil {
		file, err := migrate.SQLiteFile(ctx, reg.db)
		if err != nil {
			return nil, err
		}
		reg.dialect = &sqlbatch.Dialect{Postgres: file == ""}
	}
	latest := map[string]timedReport{}
	for _, r := range reports {
		if !latest[r.Stream].Stopped {
			latest[r.Stream] = r
		}
	}
	var rows sqlbatch.Rows
	for _, stream := range slices.Sorted(maps.Keys(latest)) {
		r := latest[stream]
		var rejectedRules []byte
		if len(r.RejectedRules) > 0 {
			ids := make([]string, len(r.RejectedRules))
			for i, id := range r.RejectedRules {
				ids[i] = sqlrows.Text(id)
			}
			rejectedRules, _ = json.Marshal(ids) // strings cannot fail
		}
		trouble, _ := json.Marshal(r.Trouble) // strings and numbers cannot fail
		rows.Add(stream, r.Number, sqlrows.Text(r.Mark), r.Rejected, string(rejectedRules), sqlrows.Text(r.Problem), r.SpoolUsedBytes,
			r.Stopped, r.at.UnixMicro(), r.ForwardAuth, r.TakesOutcomes, r.OutcomesAwaited, r.OutcomesOverdue, r.OutcomesLost, string(trouble))
	}
	// The snapshot's number counts only with the right mark: the node may have it from another store, or from before a restore.
	updated, err := sqlrows.Collect(ctx, reg.db, sqlrows.One[string], `
		UPDATE nodes SET snapshot = COALESCE((SELECT m.snapshot FROM rules_marks AS m WHERE m.snapshot = batch.number AND m.mark = batch.mark), 0),
			rejected = batch.rejected, rejected_rules = batch.rules, problem = batch.problem, spool_used_bytes = batch.used, stopped = batch.stopping,
			seen_us = batch.at_us, forward_auth = batch.forward_auth, takes_outcomes = batch.takes_outcomes,
			outcomes_awaited = batch.awaited, outcomes_overdue = batch.overdue, outcomes_lost = batch.lost, trouble = batch.trouble
		FROM `+reg.dialect.Table("id TEXT", "number", "mark TEXT", "rejected", "rules TEXT", "problem TEXT", "used",
		"stopping BOOLEAN", "at_us", "forward_auth BOOLEAN", "takes_outcomes BOOLEAN", "awaited", "overdue", "lost", "trouble TEXT")+`
		WHERE stream = batch.id AND NOT stopped RETURNING stream`, rows.JSON())
	slices.Sort(updated)
	return updated, err
}

// add lists a node, unless it is listed. It is not live until an update has given it a time.
func (reg *Registry) add(ctx context.Context, r nodewire.Report, now time.Time) error {
	// A fleet that starts at once must leave the store's other connections free.
	return reg.adding.Do(ctx, func() error { return reg.insert(ctx, r, now) })
}

func (reg *Registry) insert(ctx context.Context, r nodewire.Report, now time.Time) error {
	if err := reg.makeRoom(ctx, r, now); err != nil {
		return err
	}
	services, _ := json.Marshal(append([]string{}, r.Services...)) // strings cannot fail
	_, err := reg.db.ExecContext(ctx, `
		INSERT INTO nodes (stream, name, region, services, spool_max_bytes, seen_us, snapshot, rejected, problem, spool_used_bytes, stopped)
		VALUES ($1, $2, $3, $4, $5, $6, 0, 0, '', 0, FALSE) ON CONFLICT (stream) DO NOTHING`,
		r.Stream, sqlrows.Text(r.Name), sqlrows.Text(r.Region), string(services), r.SpoolMaxBytes, goneAtUS(now))
	return err
}

// makeRoom prepares for a node's first report. It drops the row of the node's previous
// run, which may have crashed, and if the table is full the oldest nodes that are not live.
func (reg *Registry) makeRoom(ctx context.Context, r nodewire.Report, now time.Time) error {
	var listed bool
	if err := reg.db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM nodes WHERE stream = $1)`, r.Stream).Scan(&listed); err != nil || listed {
		return err
	}
	if err := reg.noteHeir(ctx, r, now); err != nil {
		return err
	}
	_, err := reg.db.ExecContext(ctx, `DELETE FROM nodes WHERE stream = $1 OR seen_us < $2`, sqlrows.Text(r.Replaces), now.Add(-keepFor).UnixMicro())
	if err != nil {
		return err
	}
	var count int64
	if err := reg.db.QueryRowContext(ctx, `SELECT count(*) FROM nodes`).Scan(&count); err != nil || count < maxNodes {
		return err
	}
	dropped, err := sqlrows.Changed(reg.db.ExecContext(ctx, `
		DELETE FROM nodes WHERE stream IN (SELECT stream FROM nodes WHERE stopped OR seen_us <= $1 ORDER BY seen_us LIMIT $2)`,
		goneAtUS(now), count-maxNodes+1))
	if err != nil || dropped > 0 {
		return err
	}
	return ErrTooMany
}

// goneAtUS is the time after which a node must have reported to be live.
func goneAtUS(now time.Time) int64 { return now.Add(-nodewire.GoneAfter).UnixMicro() }

// List returns the current snapshot number and, by name, the nodes that have
// reported in the last 24 hours. They are at most 10,000.
func (reg *Registry) List(ctx context.Context, now time.Time) (snapshot uint64, nodes []Node, err error) {
	if snapshot, err = controldb.Head(ctx, reg.db); err != nil {
		return 0, nil, fmt.Errorf("list the nodes: %w", err)
	}
	fields := func(n *Node) []any {
		return []any{&n.Stream, &n.Name, &n.Region, sqlrows.JSON(&n.Services), &n.Snapshot, &n.Rejected, &n.Problem,
			&n.SpoolUsedBytes, &n.SpoolMaxBytes, &n.SeenUS, &n.ForwardAuth, &n.TakesOutcomes, &n.OutcomesAwaited, &n.OutcomesOverdue, &n.OutcomesLost,
			sqlrows.JSON(&n.Trouble), &n.State}
	}
	nodes, err = sqlrows.Collect(ctx, reg.db, fields, `
		SELECT stream, name, region, services, snapshot, rejected, problem, spool_used_bytes, spool_max_bytes, seen_us, forward_auth,
			takes_outcomes, outcomes_awaited, outcomes_overdue, outcomes_lost, trouble,
			CASE WHEN stopped THEN 'stopped' WHEN seen_us <= $2 THEN 'gone' WHEN snapshot < $3 THEN 'behind' ELSE 'live' END
		FROM nodes WHERE seen_us >= $1 ORDER BY name, stream`, now.Add(-keepFor).UnixMicro(), goneAtUS(now), int64(snapshot))
	return snapshot, nodes, err
}

// PropagatedTo reports whether every live node that serves a service runs the snapshot
// or a later one, which is true if there is no such node. As in a rule's scope, "" and
// [rules.Each] stand for every service.
func (reg *Registry) PropagatedTo(ctx context.Context, service string, snapshot uint64, now time.Time) (bool, error) {
	behind, err := sqlrows.Collect(ctx, reg.db, func(served *[]string) []any { return []any{sqlrows.JSON(served)} },
		`SELECT DISTINCT services FROM nodes WHERE snapshot < $1 AND seen_us > $2 AND NOT stopped`, int64(snapshot), goneAtUS(now))
	if err != nil {
		return false, fmt.Errorf("find whether the nodes run snapshot %d: %w", snapshot, err)
	}
	return !slices.ContainsFunc(behind, func(served []string) bool {
		return !rules.NamesOne(service) || len(served) == 0 || slices.Contains(served, service)
	}), nil
}

// Rejection is a live node's report that it cannot compile some rules.
type Rejection struct {
	Node, Region, Problem string
	Snapshot              uint64 // the one that it was offered
	Rules                 []string
}

// Rejections returns one rejection for each region and set of rules.
func (reg *Registry) Rejections(ctx context.Context, now time.Time) ([]Rejection, error) {
	fields := func(r *Rejection) []any {
		return []any{&r.Node, &r.Region, &r.Problem, &r.Snapshot, sqlrows.JSON(&r.Rules)}
	}
	return sqlrows.Collect(ctx, reg.db, fields, `
		SELECT MIN(name), region, MIN(problem), MAX(rejected), rejected_rules FROM nodes
		WHERE rejected_rules <> '' AND seen_us > $1 AND NOT stopped GROUP BY region, rejected_rules`, goneAtUS(now))
}

// ForwardAuth is a node that answers another proxy, and so knows of the responses at most what that proxy logs.
type ForwardAuth struct {
	Name          string
	Services      []string // empty for all
	TakesOutcomes bool
}

// ListForwardAuth returns one such node for each set of services, with outcomes and without, within a writer's transaction.
func ListForwardAuth(ctx context.Context, tx *sql.Tx, now time.Time) ([]ForwardAuth, error) {
	return sqlrows.Collect(ctx, tx, func(n *ForwardAuth) []any { return []any{&n.Name, sqlrows.JSON(&n.Services), &n.TakesOutcomes} }, `
		SELECT min(name), services, takes_outcomes FROM nodes WHERE forward_auth AND NOT stopped AND seen_us > $1
		GROUP BY services, takes_outcomes ORDER BY services, takes_outcomes`, now.Add(-forwardAuthGrace).UnixMicro())
}
