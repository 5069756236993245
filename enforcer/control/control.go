// Package control opens the control plane: all that the control store keeps about a fleet.
//
// Each part is a package below this one, and they share one database. None of them
// decides who may call it, which is the API's job.
package control

import (
	"context"
	"database/sql"

	"github.com/tollbook/tollbook/enforcer/control/adjustments"
	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/feed"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/switches"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// Plane is one process's access to the control plane. It is safe for concurrent use.
type Plane struct {
	Rules    *store.Store
	Rollouts *rollouts.Controller
	Tokens   *tokens.Store
	Nodes    *nodes.Registry
	Feed     *feed.Feed
	Switches *switches.Keeper
	// Adjustments is what the books say of ceilings on money.
	Adjustments *adjustments.Table
}

// Open creates or upgrades the tables in db, which stays the caller's to close.
func Open(ctx context.Context, db *sql.DB) (Plane, error) {
	tables, err := controldb.Open(ctx, db)
	if err != nil {
		return Plane{}, err
	}
	rules, err := store.Open(ctx, tables)
	if err != nil {
		return Plane{}, err
	}
	keeper, err := switches.Open(ctx, tables, rules)
	if err != nil {
		return Plane{}, err
	}
	return Plane{
		Rules: rules, Rollouts: rollouts.New(tables), Tokens: tokens.New(tables), Nodes: nodes.New(db), Feed: feed.New(tables), Switches: keeper,
		Adjustments: adjustments.New(db),
	}, nil
}
