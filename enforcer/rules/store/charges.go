package store

import (
	"encoding/json"
	"errors"
	"reflect"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// guardCharges keeps out a new price with a charge that could never bill. A price
// that was stored before may go on naming a route or a meter that has since gone.
func guardCharges(next *rules.Snapshot, changes []Change) error {
	for _, c := range changes {
		if c.Kind != rules.KindPlan || c.After == nil {
			continue
		}
		var was, is rules.Plan
		before, after := c.Sides()
		if err := errors.Join(json.Unmarshal(before.Body, &was), json.Unmarshal(after.Body, &is)); err != nil {
			return err
		}
		for i, price := range is.Price {
			if c.Before != nil && slices.ContainsFunc(was.Price, func(old rules.Price) bool { return reflect.DeepEqual(old, price) }) {
				is.Price[i].Charges = nil
			}
		}
		if err := next.CheckCharges(c.ID, is); err != nil {
			return err
		}
	}
	return nil
}
