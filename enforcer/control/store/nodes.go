package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	maxNodes     = 10_000
	keepNodesFor = 24 * time.Hour
)

// ErrTooManyNodes means that the table of nodes is full of live ones.
var ErrTooManyNodes = errors.New("10,000 nodes are live, which is the most that one control store follows; stop some")

// NodeState says whether a node holds up propagation.
type NodeState string

// The states. Only a node that is behind holds up propagation.
const (
	NodeLive    NodeState = "live"    // runs the latest snapshot
	NodeBehind  NodeState = "behind"  // reports, and runs an earlier one
	NodeGone    NodeState = "gone"    // has been silent for 20 s
	NodeStopped NodeState = "stopped" // said that it was stopping
)

// Node is what a node last reported.
type Node struct {
	Name     string    `json:"name"`
	State    NodeState `json:"state" enum:"live,behind,gone,stopped"`
	Region   string    `json:"region"`
	Stream   string    `json:"stream"`
	Services []string  `json:"services"` // empty for all
	// ForwardAuth says that the node answers another proxy, by forward-auth or as Envoy's rate limit service.
	ForwardAuth bool `json:"forward_auth"`
	// Snapshot is 0 if the node runs one that this store does not know.
	Snapshot uint64 `json:"snapshot"`
	// Rejected is a later snapshot that the node could not use, or 0.
	Rejected       uint64 `json:"rejected"`
	Problem        string `json:"problem"`
	SpoolUsedBytes int64  `json:"spool_used_bytes"`
	SpoolMaxBytes  int64  `json:"spool_max_bytes"`
	SeenUS         int64  `json:"seen_us"`
}

// NoteNode stores a node's report. Once a node has said that it stopped, a
// report that was overtaken does not bring it back.
func (s *Store) NoteNode(ctx context.Context, r nodewire.Report, now time.Time) error {
	if err := s.noteNode(ctx, r, now); err != nil {
		return fmt.Errorf("store the report of node %.80q: %w", r.Name, err)
	}
	return nil
}

func (s *Store) noteNode(ctx context.Context, r nodewire.Report, now time.Time) error {
	var listed bool
	err := s.db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM nodes WHERE stream = $1)`, r.Stream).Scan(&listed)
	if err == nil && !listed {
		err = s.makeRoomForNode(ctx, r.Replaces, now)
	}
	if err != nil {
		return err
	}
	services, _ := json.Marshal(append([]string{}, r.Services...)) // strings cannot fail
	var rejectedRules []byte
	if len(r.RejectedRules) > 0 {
		ids := make([]string, len(r.RejectedRules))
		for i, id := range r.RejectedRules {
			ids[i] = sqlrows.Text(id)
		}
		rejectedRules, _ = json.Marshal(ids)
	}
	// A number from another history must not pass for this store's.
	_, err = s.db.ExecContext(ctx, `
		INSERT INTO nodes (stream, name, region, services, snapshot, rejected, problem, spool_used_bytes, spool_max_bytes, stopped, seen_us, rejected_rules, forward_auth)
		VALUES ($1, $2, $3, $4, COALESCE((SELECT snapshot FROM rules_marks WHERE snapshot = $5 AND mark = $6), 0), $7, $8, $9, $10, $11, $12, $13, $14)
		ON CONFLICT (stream) DO UPDATE
		SET snapshot = excluded.snapshot, rejected = excluded.rejected, rejected_rules = excluded.rejected_rules, problem = excluded.problem,
			spool_used_bytes = excluded.spool_used_bytes, stopped = excluded.stopped, seen_us = excluded.seen_us, forward_auth = excluded.forward_auth
		WHERE NOT nodes.stopped`,
		r.Stream, sqlrows.Text(r.Name), sqlrows.Text(r.Region), string(services), int64(r.Number), sqlrows.Text(r.Mark), int64(r.Rejected),
		sqlrows.Text(r.Problem), r.SpoolUsedBytes, r.SpoolMaxBytes, r.Stopped, now.UnixMicro(), string(rejectedRules), r.ForwardAuth)
	return err
}

// makeRoomForNode drops the node's earlier self, which may have died without a
// word, and then the oldest of those that no longer run.
func (s *Store) makeRoomForNode(ctx context.Context, replaces string, now time.Time) error {
	_, err := s.db.ExecContext(ctx, `DELETE FROM nodes WHERE stream = $1 OR seen_us < $2`, sqlrows.Text(replaces), now.Add(-keepNodesFor).UnixMicro())
	if err != nil {
		return err
	}
	var count int64
	if err := s.db.QueryRowContext(ctx, `SELECT count(*) FROM nodes`).Scan(&count); err != nil || count < maxNodes {
		return err
	}
	dropped, err := sqlrows.Changed(s.db.ExecContext(ctx, `
		DELETE FROM nodes WHERE stream IN (SELECT stream FROM nodes WHERE stopped OR seen_us <= $1 ORDER BY seen_us LIMIT $2)`,
		silentSinceUS(now), count-maxNodes+1))
	if err != nil || dropped > 0 {
		return err
	}
	return ErrTooManyNodes
}

func silentSinceUS(now time.Time) int64 { return now.Add(-nodewire.GoneAfter).UnixMicro() }

// Nodes returns the current snapshot number and, by name, the nodes that have
// reported in the last 24 hours. They are at most 10,000.
func (s *Store) Nodes(ctx context.Context, now time.Time) (snapshot uint64, nodes []Node, err error) {
	if err = s.db.QueryRowContext(ctx, `SELECT snapshot FROM rules_head`).Scan(&snapshot); err != nil {
		return 0, nil, fmt.Errorf("list the nodes: %w", err)
	}
	nodes = []Node{}
	err = sqlrows.Each(ctx, s.db, `
		SELECT stream, name, region, services, snapshot, rejected, problem, spool_used_bytes, spool_max_bytes, stopped, seen_us, forward_auth
		FROM nodes WHERE seen_us >= $1 ORDER BY name, stream`, []any{now.Add(-keepNodesFor).UnixMicro()}, func(rows *sql.Rows) error {
		var n Node
		var services []byte
		var stopped bool
		err := rows.Scan(&n.Stream, &n.Name, &n.Region, &services, &n.Snapshot, &n.Rejected, &n.Problem, &n.SpoolUsedBytes, &n.SpoolMaxBytes, &stopped, &n.SeenUS, &n.ForwardAuth)
		if err == nil {
			err = json.Unmarshal(services, &n.Services)
		}
		switch {
		case stopped:
			n.State = NodeStopped
		case n.SeenUS <= silentSinceUS(now):
			n.State = NodeGone
		case n.Snapshot < snapshot:
			n.State = NodeBehind
		default:
			n.State = NodeLive
		}
		nodes = append(nodes, n)
		return err
	})
	if err != nil {
		return 0, nil, fmt.Errorf("list the nodes: %w", err)
	}
	return snapshot, nodes, nil
}

// PropagatedTo reports whether every live node that serves a service runs the snapshot
// or a later one. As in a rule's scope, "" and [rules.Each] stand for every service.
//
// A node is live from its first report until it stops or has been silent for
// 20 s. With no live node the answer is true.
func (s *Store) PropagatedTo(ctx context.Context, service string, snapshot uint64, now time.Time) (bool, error) {
	propagated := true
	err := sqlrows.Each(ctx, s.db, `SELECT DISTINCT services FROM nodes WHERE snapshot < $1 AND seen_us > $2 AND NOT stopped`,
		[]any{int64(snapshot), silentSinceUS(now)}, func(rows *sql.Rows) error {
			var text []byte
			var served []string
			err := rows.Scan(&text)
			if err == nil {
				err = json.Unmarshal(text, &served)
			}
			if service == "" || service == rules.Each || len(served) == 0 || slices.Contains(served, service) {
				propagated = false
			}
			return err
		})
	if err != nil {
		return false, fmt.Errorf("find whether the nodes run snapshot %d: %w", snapshot, err)
	}
	return propagated, nil
}
