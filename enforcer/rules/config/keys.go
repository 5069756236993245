package config

import (
	"fmt"
	"reflect"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
)

// keySet is the keys that a struct takes.
type keySet struct {
	names  []string         // in the order of the fields
	fields map[string][]int // for FieldByIndex
}

var keySets sync.Map // reflect.Type to *keySet

func keysOf(t reflect.Type) *keySet {
	if known, ok := keySets.Load(t); ok {
		return known.(*keySet)
	}
	keys := &keySet{fields: map[string][]int{}}
	for _, field := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" && field.Tag.Get("file") != "-" {
			keys.names = append(keys.names, name)
			keys.fields[name] = field.Index
		}
	}
	keySets.Store(t, keys)
	return keys
}

func (k *keySet) String() string { return strings.Join(k.names, ", ") }

// hint guesses what was meant by an unknown key of a mapping.
func (k *keySet) hint(mapping *yaml.Node, e entry) string {
	typed := e.key.Value
	if name, _, tight := strings.Cut(typed, ":"); tight && k.fields[name] != nil {
		return " (put a space after the colon)"
	}
	switch nearest := k.nearest(typed); {
	case nearest != "":
		return fmt.Sprintf(" (did you mean %q?)", nearest)
	case mapping.Style&yaml.FlowStyle != 0 && isEmpty(e.value):
		return " (inside { } a comma ends the value; put quotes around one that has a comma in it)"
	case e.value.Anchor != "":
		return " (put the anchor where its value is first used)"
	}
	return ""
}

// nearest returns the key that typed is a slip for, if any is close enough.
func (k *keySet) nearest(typed string) string {
	fold := func(s string) string {
		return strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(s))
	}
	typed = fold(typed[:min(len(typed), 64)])
	nearest, least := "", max(3, len(typed)/3+1)
	for _, name := range k.names {
		distance := editDistance(typed, fold(name))
		if len(typed) >= 3 && strings.Contains(fold(name), typed) {
			distance = min(distance, 2) // "key" for key_sha256
		}
		if distance < least && distance < len(typed) {
			nearest, least = name, distance
		}
	}
	return nearest
}

// editDistance is Levenshtein's, over bytes.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
