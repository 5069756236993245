package store

// The three-way merge of one object. It has no I/O, and works on JSON that one
// encoder wrote, so equal values have equal bytes. A nil value is an absent one.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Resolution says whose value a field gets when the API has changed it.
type Resolution uint8

// The resolutions.
const (
	// RefuseConflicts keeps the API's changes, and fails if the file has changed the same field.
	RefuseConflicts Resolution = iota
	// ForceConflicts keeps the API's changes, except where the file has changed the same field.
	ForceConflicts
	// Overwrite gives every field that the file says the file's value.
	Overwrite
)

// Conflict is a field that a file and the API have both changed, to different values.
type Conflict struct {
	Kind        rules.Kind
	ID          string
	Field       string          // empty for the whole object
	File, Store json.RawMessage // nil if absent
}

func (c Conflict) String() string {
	where := fmt.Sprintf("%s %.80q", c.Kind, c.ID)
	if c.Field != "" {
		where += ", " + c.Field
	}
	file, store := "drops it", "removed it"
	if c.File != nil {
		file = fmt.Sprintf("says %.1000s", c.File)
	}
	if c.Store != nil {
		store = fmt.Sprintf("set %.1000s", c.Store)
	}
	return fmt.Sprintf("%s: the file %s, and the API has %s", where, file, store)
}

// Conflicts is the error of a file that cannot be merged with the store.
type Conflicts []Conflict

const maxConflictsListed = 50

func (cs Conflicts) Error() string {
	lines := []string{"the file conflicts with changes made through the API, so nothing was stored:"}
	for _, c := range cs[:min(len(cs), maxConflictsListed)] {
		lines = append(lines, "  "+c.String())
	}
	if more := len(cs) - maxConflictsListed; more > 0 {
		lines = append(lines, fmt.Sprintf("  and %d more", more))
	}
	return strings.Join(append(lines,
		"To keep the API's values, write them in the file. To take the file's, run `tollbook apply FILE --force-conflicts`"), "\n")
}

// shape says how a value divides into parts that merge separately. A nil shape
// is one indivisible value, as is every field that a shape does not list.
type shape struct {
	fields map[string]*shape
	// together lists fields that only make sense as a set, and so merge as one value.
	together []string
	// exclusive is a field that rules out the others. Where a side has it, the value is indivisible.
	exclusive string
	// container says that the value only groups its parts, so absent is the same as empty.
	container bool

	// key makes the value a list, whose items are matched by this field.
	key  string
	item *shape
	// sorted keeps the items in the order of their keys. Otherwise the file's come first.
	sorted bool
}

var (
	limitList   = &shape{container: true, key: "name", item: &shape{together: []string{"rate", "ceiling", "spend", "concurrency", "per", "burst", "meter"}}}
	limitsShape = &shape{container: true, fields: map[string]*shape{"credential": limitList, "application": limitList, "tenant": limitList}}

	// A price, a tenant's list of plans, a rule's scope and a credential are each
	// indivisible: a mix of two would bill, limit or admit what nobody had written.
	objectShapes = map[rules.Kind]*shape{
		rules.KindPlan:   {fields: map[string]*shape{"limits": limitsShape, "price": {container: true, key: "from", sorted: true}}},
		rules.KindTenant: {fields: map[string]*shape{"override": limitsShape}},
		rules.KindService: {fields: map[string]*shape{
			"capacity": {container: true, together: []string{"rate", "per"}},
			"routes":   {container: true, key: "api", item: &shape{exclusive: "exempt", fields: map[string]*shape{"meters": {container: true}}}},
		}},
		rules.KindRule: {together: []string{"limit", "algorithm"}},
	}
	settingShapes  = map[string]*shape{"identity": {container: true}, "rollout": {}}
	eventTypeShape = &shape{fields: map[string]*shape{"meters": {container: true}, "dimensions": {container: true}}}
)

func shapeOf(key objectKey) *shape {
	switch _, isEvent := key.eventType(); {
	case isEvent:
		return eventTypeShape
	case key.kind == kindSetting:
		return settingShapes[key.id]
	}
	return objectShapes[key.kind]
}

// threeWay is the three versions of a value: what a file last said (the base), what the file says now, and what is stored.
type threeWay struct{ base, file, stored json.RawMessage }

// keepOmitted makes a merge leave the fields that the file lacks as they are stored, rather
// than drop them. It reports whether there were any. An indivisible value has none.
func (s *threeWay) keepOmitted(form *shape) bool {
	if form == nil || s.base == nil {
		return false
	}
	names := slices.AppendSeq(slices.Clone(form.together), maps.Keys(fieldsOf(s.file)))
	omitted := fieldsOf(s.base)
	base := omitted.take(names)
	if len(omitted) > 0 {
		s.base = base
	}
	return len(omitted) > 0
}

type merger struct {
	key        objectKey
	resolution Resolution
	conflicts  Conflicts
}

// mergeObject returns the body that an object or a setting is to have, or nil if it is not to exist.
func mergeObject(key objectKey, s threeWay, resolution Resolution) (json.RawMessage, Conflicts) {
	m := merger{key: key, resolution: resolution}
	return m.merge(shapeOf(key), "", s), m.conflicts
}

func (m *merger) merge(form *shape, path string, s threeWay) json.RawMessage {
	switch {
	case bytes.Equal(s.file, s.base) && (m.resolution != Overwrite || s.file == nil):
		return s.stored
	case bytes.Equal(s.stored, s.base), bytes.Equal(s.stored, s.file):
		return s.file
	case form == nil, !form.container && (s.file == nil || s.stored == nil):
	case form.key != "":
		return m.mergeList(form, path, s)
	default:
		base, file, stored := fieldsOf(s.base), fieldsOf(s.file), fieldsOf(s.stored)
		if base[form.exclusive] == nil && file[form.exclusive] == nil && stored[form.exclusive] == nil {
			return m.mergeFields(form, path, base, file, stored)
		}
	}
	if m.resolution == RefuseConflicts {
		m.conflicts = append(m.conflicts, Conflict{m.key.kind, m.key.id, path, s.file, s.stored})
	}
	return s.file
}

func (m *merger) mergeFields(form *shape, path string, base, file, stored jsonFields) json.RawMessage {
	group := threeWay{base.take(form.together), file.take(form.together), stored.take(form.together)}
	merged := fieldsOf(m.merge(nil, path, group))
	names := slices.Concat(slices.Collect(maps.Keys(file)), slices.Collect(maps.Keys(stored)))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		at := strings.TrimPrefix(path+"."+name, ".")
		if value := m.merge(form.fields[name], at, threeWay{base[name], file[name], stored[name]}); value != nil {
			merged[name] = value
		}
	}
	if len(merged) == 0 && form.container {
		return nil
	}
	return encode(merged)
}

func (m *merger) mergeList(form *shape, path string, s threeWay) json.RawMessage {
	_, base := itemsOf(s.base, form.key)
	keys, file := itemsOf(s.file, form.key)
	storedKeys, stored := itemsOf(s.stored, form.key)
	keys = append(keys, slices.DeleteFunc(storedKeys, func(key string) bool { return file[key] != nil })...)
	if form.sorted {
		slices.Sort(keys)
	}
	var merged []json.RawMessage
	for _, key := range keys {
		at := path
		if key != "" {
			at = fmt.Sprintf("%s[%s]", path, key)
		}
		if item := m.merge(form.item, at, threeWay{base[key], file[key], stored[key]}); item != nil {
			merged = append(merged, item)
		}
	}
	if merged == nil {
		return nil
	}
	return encode(merged)
}

// jsonFields is a JSON object whose values are left as they were written.
type jsonFields map[string]json.RawMessage

// fieldsOf leaves out nulls, and gives no fields for an absent value.
func fieldsOf(object json.RawMessage) jsonFields {
	fields := jsonFields{}
	_ = json.Unmarshal(object, &fields) // the encoder wrote it, so it fails only if absent
	maps.DeleteFunc(fields, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	return fields
}

// take removes some fields, and returns them as an object, or nil if none was there.
func (f jsonFields) take(names []string) json.RawMessage {
	taken := jsonFields{}
	for _, name := range names {
		if f[name] != nil {
			taken[name] = f[name]
			delete(f, name)
		}
	}
	if len(taken) == 0 {
		return nil
	}
	return encode(taken)
}

// itemsOf returns a list's keys in order, and its items by key. Validation refuses
// two items with one key. They are told apart here, so that it still sees both.
func itemsOf(list json.RawMessage, field string) (keys []string, byKey jsonFields) {
	var items []json.RawMessage
	_ = json.Unmarshal(list, &items) // as in fieldsOf
	byKey = jsonFields{}
	for i, item := range items {
		var key string
		_ = json.Unmarshal(fieldsOf(item)[field], &key) // an item with no key has the key ""
		if byKey[key] != nil {
			key = fmt.Sprintf("%s #%d", key, i)
		}
		keys, byKey[key] = append(keys, key), item
	}
	return keys, byKey
}

// canonical writes a body as [rules.Config.Objects] would, whoever wrote it first.
func canonical(kind rules.Kind, body json.RawMessage) (json.RawMessage, error) {
	recode := recoders[kind]
	if body == nil || recode == nil {
		return body, nil
	}
	return recode(rules.Object{Kind: kind, Body: body})
}

var recoders = map[rules.Kind]func(rules.Object) (json.RawMessage, error){
	rules.KindSettings: recode[rules.Settings], rules.KindPlan: recode[rules.Plan], rules.KindTenant: recode[rules.Tenant],
	rules.KindApplication: recode[rules.Application], rules.KindCredential: recode[rules.Credential],
	rules.KindService: recode[rules.Service], rules.KindRule: recode[rules.Rule],
}

func recode[T any](o rules.Object) (json.RawMessage, error) {
	value, err := rules.Decode[T](o)
	if err != nil {
		return nil, err
	}
	return json.Marshal(value)
}
