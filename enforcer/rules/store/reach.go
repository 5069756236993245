package store

import "github.com/tollbook/tollbook/enforcer/rules"

// guardReach keeps out a rule that names what is not there. One that was stored
// before may go on naming what has since gone, and can be edited and rolled back.
func guardReach(next *rules.Snapshot, changes []Change) error {
	for _, c := range changes {
		if c.Kind != rules.KindRule || c.After == nil || c.Action == RolledBack {
			continue
		}
		was, is, err := decodeBoth[rules.Rule](c.Sides())
		if err == nil && (c.Before == nil || was.Scope != is.Scope || was.Limit.Meter != is.Limit.Meter) {
			err = next.CheckReach(c.ID, is)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
