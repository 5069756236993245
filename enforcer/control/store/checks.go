package store

import (
	"context"
	"database/sql"
	"reflect"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/nodes"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// validate returns the snapshot that the changes make, or why they may not be made.
func validate(ctx context.Context, tx *sql.Tx, current *rules.Snapshot, planned Result, opts Options) (*rules.Snapshot, error) {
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
		err = checkIDs(changes)
	}
	if err == nil {
		err = checkRevoked(ctx, tx, objects)
	}
	if err == nil {
		err = checkCharges(next, changes)
	}
	if err == nil {
		err = next.CheckEventsSince(current)
	}
	if err == nil {
		err = next.CheckContractsSince(current, opts.Now)
	}
	if err == nil {
		err = checkReach(ctx, tx, next, changes)
	}
	if err == nil && !planned.skipsShadow {
		err = checkEnforced(ctx, tx, changes, opts.Force)
	}
	if err == nil {
		err = checkResponses(ctx, tx, current, next, changes, opts)
	}
	return next, err
}

// maxIndexedBytes is for an object's id and its parent's, which share a row of an index.
// PostgreSQL refuses a row of over 2,704 bytes. SQLite would not, and both must take the same files.
const maxIndexedBytes = 2600

func checkIDs(changes []controldb.Change) error {
	for _, c := range changes {
		if c.Version == 1 && len(c.ID)+len(parentOf(c.New())) > maxIndexedBytes {
			return sqlrows.Invalidf("the names in %s %.40q are too long together once they are percent-encoded; shorten them", c.Kind, c.ID)
		}
	}
	return nil
}

// checkCharges keeps out a new price with a charge that could never bill. A price
// that was stored before may go on naming a route or a meter that has since gone.
func checkCharges(next *rules.Snapshot, changes []controldb.Change) error {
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

// checkReach keeps out a rule that names what is not there. One that was stored
// before may go on naming what has since gone, and can be edited and rolled back.
func checkReach(ctx context.Context, tx *sql.Tx, next *rules.Snapshot, changes []controldb.Change) error {
	for _, c := range changes {
		if c.Kind != rules.KindRule || c.After == nil || c.Action == audit.RolledBack {
			continue
		}
		was, is, err := rules.DecodeBoth[rules.Rule](c.Sides())
		if err == nil && (c.Before == nil || was.Scope != is.Scope || was.Limit.Meter != is.Limit.Meter) {
			if err = widenToSharers(ctx, tx, &is.Scope); err == nil {
				err = next.CheckReach(c.ID, is)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkResponses refuses changes after which a forward-auth node, which knows little or nothing of the response,
// would answer 500 to requests that it serves now. Forced, it marks them for the audit trail.
func checkResponses(ctx context.Context, tx *sql.Tx, current, next *rules.Snapshot, changes []controldb.Change, opts Options) (err error) {
	proxied := opts.ForwardAuth
	if !opts.Serving {
		if proxied, err = nodes.ListForwardAuth(ctx, tx, opts.Now); err != nil {
			return err
		}
	}
	var causes []string
	for _, node := range proxied {
		sight, sees, remedy := rules.SeesNothing, "for a proxy whose snippet logs no outcomes", "Give the proxy the snippet that does, leave that out,"
		if node.TakesOutcomes {
			sight, sees, remedy = rules.SeesOutcome, "where tollbook sees only the proxy's log", "Leave that out,"
		}
		check := rules.NewResponseCheck(current, next, node.Services, sight, opts.Now)
		for i, c := range changes {
			switch cause := check.Worsened(c.Kind, c.ID); {
			case cause == "":
			case !opts.Force:
				causes = append(causes, cause)
			case !strings.HasPrefix(string(c.Action), string(forced)):
				changes[i].Action = forced + c.Action
			}
		}
		if len(causes) > 0 {
			causes = slices.Compact(causes)
			return sqlrows.Invalidf("%s. Node %q answers forward-auth or Envoy, %s, so these requests would get 500. "+
				"%s or serve them by the reverse proxy or the middleware. If none of them comes that way, "+
				"narrow the node with --services, or have an admin force the change (--force --reason, on `tollbook apply` too)",
				strings.Join(causes[:min(len(causes), namedInNotice)], "; "), node.Name, sees, remedy)
		}
	}
	return nil
}
