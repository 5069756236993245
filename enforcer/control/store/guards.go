package store

import (
	"context"
	"database/sql"
	"reflect"
	"slices"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// vet returns the snapshot that the changes make, or why they may not be made.
func vet(ctx context.Context, tx *sql.Tx, current *rules.Snapshot, planned Result, opts Options) (*rules.Snapshot, error) {
	changes, objects := planned.Changes, objectsOf(planned.Changes)
	for _, c := range changes {
		if opts.Permit != nil {
			if err := opts.Permit(c); err != nil {
				return nil, err
			}
		}
	}
	next, err := current.Apply(current.Number()+1, objects)
	if err == nil {
		err = guardIDs(changes)
	}
	if err == nil {
		err = guardRevoked(ctx, tx, objects)
	}
	if err == nil {
		err = guardCharges(next, changes)
	}
	if err == nil {
		err = guardReach(next, changes)
	}
	if err == nil && !planned.skipsShadow {
		err = guardEnforced(ctx, tx, changes, opts.Force)
	}
	if err == nil {
		err = guardResponses(ctx, tx, current, next, changes, opts)
	}
	return next, err
}

// maxIndexedBytes is for an object's id and its parent's, which share a row of an index.
// PostgreSQL refuses a row of over 2,704 bytes. SQLite would not, and both must take the same files.
const maxIndexedBytes = 2600

func guardIDs(changes []controldb.Change) error {
	for _, c := range changes {
		if c.Version == 1 && len(c.ID)+len(parentOf(c.New())) > maxIndexedBytes {
			return sqlrows.Invalidf("the names in %s %.40q are too long together once they are percent-encoded; shorten them", c.Kind, c.ID)
		}
	}
	return nil
}

// guardCharges keeps out a new price with a charge that could never bill. A price
// that was stored before may go on naming a route or a meter that has since gone.
func guardCharges(next *rules.Snapshot, changes []controldb.Change) error {
	for _, c := range changes {
		if c.Kind != rules.KindPlan || c.After == nil {
			continue
		}
		was, is, err := rules.DecodeBoth[rules.Plan](c.Sides())
		if err != nil {
			return err
		}
		for i, terms := range is.Price {
			if c.Before != nil && slices.ContainsFunc(was.Price, func(old price.Price) bool { return reflect.DeepEqual(old, terms) }) {
				is.Price[i].Charges = nil
			}
		}
		if err := next.CheckCharges(c.ID, is); err != nil {
			return err
		}
	}
	return nil
}

// guardReach keeps out a rule that names what is not there. One that was stored
// before may go on naming what has since gone, and can be edited and rolled back.
func guardReach(next *rules.Snapshot, changes []controldb.Change) error {
	for _, c := range changes {
		if c.Kind != rules.KindRule || c.After == nil || c.Action == audit.RolledBack {
			continue
		}
		was, is, err := rules.DecodeBoth[rules.Rule](c.Sides())
		if err == nil && (c.Before == nil || was.Scope != is.Scope || was.Limit.Meter != is.Limit.Meter) {
			err = next.CheckReach(c.ID, is)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
