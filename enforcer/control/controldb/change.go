package controldb

import (
	"context"
	"encoding/json"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Change is one new version of an object. The store writes changes, rollouts stage
// them, and the feed sends them to nodes.
type Change struct {
	Action  audit.Action    `json:"action"`
	Kind    rules.Kind      `json:"kind"`
	ID      string          `json:"id"`
	Version uint64          `json:"version"` // from 1, and counting on through a deletion
	Before  json.RawMessage `json:"before,omitempty"`
	After   json.RawMessage `json:"after,omitempty"`
}

// Old returns the object before the change. It has no body if the change creates it.
func (c Change) Old() rules.Object { return rules.Object{Kind: c.Kind, ID: c.ID, Body: c.Before} }

// New returns the object after the change. It has no body if the change deletes it.
func (c Change) New() rules.Object { return rules.Object{Kind: c.Kind, ID: c.ID, Body: c.After} }

// Sides is like Old and New, but a creation or a deletion gives the side that exists twice.
func (c Change) Sides() (before, after rules.Object) {
	switch {
	case c.Before == nil:
		return c.New(), c.New()
	case c.After == nil:
		return c.Old(), c.Old()
	}
	return c.Old(), c.New()
}

// HadKeys reports whether any credential has had a key, up to a snapshot. No version is ever
// forgotten, so this holds for keys that were revoked, deleted or pruned, by any release.
func HadKeys(ctx context.Context, q sqlrows.Querier, snapshot uint64) (bool, error) {
	// The first two conditions are spelled as in the index rules_versions_with_keys, so that it is used.
	found, err := sqlrows.Collect(ctx, q, sqlrows.One[int64], `SELECT snapshot FROM rules_versions
		WHERE kind = 'credential' AND body LIKE '%"key_sha256"%' AND snapshot <= $1 ORDER BY snapshot LIMIT 1`, int64(snapshot))
	return len(found) > 0, err
}
