package rules

import (
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// EventType says what is read from the events of one CloudEvents type.
type EventType struct {
	Meters     map[string]Meter     `json:"meters,omitempty"`
	Dimensions map[string]Dimension `json:"dimensions,omitempty"`
}

const maxEventTypes = 1000

func checkEvents(p place, types map[string]EventType) {
	if len(types) > maxEventTypes {
		p.failf("%d types of event are too many; list at most %d", len(types), maxEventTypes)
		return
	}
	for _, name := range slices.Sorted(maps.Keys(types)) {
		p.at(name).name(name)
		types[name].check(p.at(name))
	}
}

func (t EventType) check(p place) {
	if len(t.Meters) > schemas.MaxListed {
		p.at("meters").failf("%d meters are too many; an event takes at most %d", len(t.Meters), schemas.MaxListed)
	}
	if len(t.Dimensions) > schemas.MaxDimensions {
		p.at("dimensions").failf("%d dimensions are too many; an event takes at most %d", len(t.Dimensions), schemas.MaxDimensions)
	}
	for _, name := range slices.Sorted(maps.Keys(t.Meters)) {
		if schemas.IsBuiltIn(name) || name == schemas.MeterEvents {
			p.at("meters", name).failf("requests, units, bytes and events are built-in meters; choose another name")
		}
		if p.at("meters", name).ownMeter(name); t.Meters[name].Reserve != 0 {
			p.at("meters", name, "reserve").failf("an event is never refused, so it reserves nothing; remove this")
		}
		checkEventField(p.at("meters", name), name, t.Meters[name].Header, t.Meters[name].JSON)
	}
	for _, name := range slices.Sorted(maps.Keys(t.Dimensions)) {
		checkEventField(p.at("dimensions", name), name, t.Dimensions[name].Header, t.Dimensions[name].JSON)
	}
}

func checkEventField(p place, name, header, json string) {
	p.name(name)
	switch {
	case header != "":
		p.at("header").failf("an event has no headers; give json, a path in its data such as {json: %.60s}", name)
	case json == "":
		p.failf("say where the event's data has it, such as {json: %.60s}", name)
	default:
		p.at("json").jsonPath(json)
	}
}

// EventFields is a compiled [EventType]. Both lists are in the order of their names.
type EventFields struct{ Meters, Dimensions []EventField }

// EventField is one meter or dimension of an event.
type EventField struct {
	Name string
	// Path is where an event's data has the value, as [Path.String] writes it.
	Path string
	// Column is the same path with no escapes, which is the name of a file's column.
	Column string
}

func compileEvents(types map[string]EventType) map[string]*EventFields {
	compiled := make(map[string]*EventFields, len(types))
	for name, t := range types {
		fields := new(EventFields)
		for _, meter := range slices.Sorted(maps.Keys(t.Meters)) {
			fields.Meters = append(fields.Meters, newEventField(meter, t.Meters[meter].JSON))
		}
		for _, dimension := range slices.Sorted(maps.Keys(t.Dimensions)) {
			fields.Dimensions = append(fields.Dimensions, newEventField(dimension, t.Dimensions[dimension].JSON))
		}
		compiled[name] = fields
	}
	return compiled
}

func newEventField(name, json string) EventField {
	path, _ := ParsePath(json) // checked already
	return EventField{name, path.String(), strings.Join(path, ".")}
}

// EventFields returns what is read from events of a type, or nil if the type is not configured.
func (s *Snapshot) EventFields(eventType string) *EventFields { return s.settings.events[eventType] }
