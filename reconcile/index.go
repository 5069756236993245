package reconcile

import (
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// index finds the keys whose selectors match a record.
type index struct {
	keys   map[schemas.Selector][]*key // nil until it is worth building
	shapes []shape
	found  []*key
}

// shape says which fields of a selector are set.
type shape [6]bool

func fieldsOf(s *schemas.Selector) [6]*string {
	return [...]*string{&s.Tenant, &s.Application, &s.Credential, &s.Plan, &s.Service, &s.API}
}

func matches(s, record *schemas.Selector) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(s.Credential, record.Credential) && is(s.API, record.API) && is(s.Application, record.Application) &&
		is(s.Tenant, record.Tenant) && is(s.Plan, record.Plan) && is(s.Service, record.Service)
}

// matching returns those of keys that count the record. The result is valid until the next call.
func (x *index) matching(keys []*key, record *schemas.Selector) []*key {
	x.found = x.found[:0]
	if len(keys) <= 16 {
		for _, k := range keys {
			if matches(&k.selector, record) {
				x.found = append(x.found, k)
			}
		}
		return x.found
	}
	if x.keys == nil {
		x.build(keys)
	}
	for _, set := range x.shapes {
		probe, fits := *record, true
		for i, field := range fieldsOf(&probe) {
			if !set[i] {
				*field = ""
			} else if *field == "" {
				fits = false // it would find the keys of another shape a second time
			}
		}
		if fits {
			x.found = append(x.found, x.keys[probe]...)
		}
	}
	return x.found
}

func (x *index) build(keys []*key) {
	x.keys, x.shapes = make(map[schemas.Selector][]*key, len(keys)), x.shapes[:0]
	for _, k := range keys {
		x.keys[k.selector] = append(x.keys[k.selector], k)
		var set shape
		for i, field := range fieldsOf(&k.selector) {
			set[i] = *field != ""
		}
		if !slices.Contains(x.shapes, set) {
			x.shapes = append(x.shapes, set)
		}
	}
}
