package store

import (
	"context"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Past returns every version of every object of these kinds, deletions
// included, oldest first. They are read at one moment.
func (s *Store) Past(ctx context.Context, kinds ...rules.Kind) ([]Stored, error) {
	names := make([]string, len(kinds))
	for i, kind := range kinds {
		names[i] = string(kind)
	}
	var w where
	w.among("kind", names)
	return selectStored(ctx, s.db, `'', '' FROM rules_versions WHERE TRUE`+w.sql+` ORDER BY snapshot`, w.args)
}

// BuiltIn reports whether the version is one of the defaults that a new store holds.
func (o Stored) BuiltIn() bool { return o.Snapshot == seeded }
