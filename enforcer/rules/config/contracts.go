package config

import (
	"reflect"

	"github.com/tollbook/tollbook/internal/price"
)

// ParseContracts reads a file that holds only what a tenant has under contract. It checks
// the keys and their types, and leaves the rest to the store, which has the plan. Its error is an [*Error].
func ParseContracts(name string, data []byte) (contracts []price.Contract, err error) {
	root, problem := parseDocument(name, data)
	if problem != nil {
		return nil, newError(name, []Problem{*problem})
	}
	var d decoder
	if d.decode(root, reflect.ValueOf(&contracts).Elem(), nil); len(d.problems) > 0 {
		return nil, newError(name, d.problems)
	}
	if len(contracts) == 0 {
		return nil, newError(name, []Problem{{Message: "the file has no contract"}})
	}
	return contracts, nil
}
