package config

import (
	"cmp"
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
)

const (
	nullTag  = "!!null"
	mergeTag = "!!merge"

	maxMergeDepth = 16

	// onlyItem is the step of a path into a list that was written as its one item.
	// Validation calls it 0; a message leaves it out, as the file does.
	onlyItem = "\x00"
)

// decoder fills a value from a document, by the value's json tags. The library's decoder
// would read 010 as 8 and take 1,000 inside { } as two entries, and it cannot name a key's path.
// This one goes on past what is wrong, so that one run shows everything.
type decoder struct {
	problems []Problem
	// skipped holds the paths whose values could not be read. Validation's
	// problems with them are dropped, since they would repeat the same mistake.
	skipped [][]string

	values, textBytes int // read so far, aliases expanded
	stopped           bool
	// inWhere is set within a charge's where, in which "" is a value and not a blank.
	inWhere bool
}

func (d *decoder) failf(at *yaml.Node, path []string, format string, args ...any) {
	if d.stopped {
		return
	}
	d.problems = append(d.problems, Problem{Line: at.Line, Key: keyOf(path), Message: fmt.Sprintf(format, args...)})
	path = slices.Clone(path)
	for i := range path {
		if path[i] == onlyItem {
			path[i] = "0"
		}
	}
	d.skipped = append(d.skipped, path)
	d.stopped = len(d.problems) > maxProblems
}

// visit follows an alias, and counts the node toward the limits on the expanded file.
func (d *decoder) visit(n *yaml.Node) *yaml.Node {
	target := n
	if n.Kind == yaml.AliasNode {
		target = n.Alias
	}
	d.values++
	d.textBytes += len(target.Value)
	if d.values > MaxValues || d.textBytes > maxExpandedBytes {
		d.failf(n, nil, "with its aliases expanded, the file is past the limit of %d keys and values or %d MiB", MaxValues, maxExpandedBytes>>20)
		d.stopped = true
	}
	return target
}

func isEmpty(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && (n.Tag == nullTag || n.Value == "")
}

func hasNoItem(n *yaml.Node) bool {
	return isEmpty(n) || n.Kind == yaml.SequenceNode && len(n.Content) == 0
}

func (d *decoder) isBlank(n *yaml.Node) bool { return isEmpty(n) && (!d.inWhere || n.Tag == nullTag) }

func (d *decoder) decode(n *yaml.Node, into reflect.Value, path []string) {
	n = d.visit(n)
	if d.stopped {
		return
	}
	if n.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(n.Tag, "!!") {
		d.failf(n, path, "YAML tags such as %.40s are not supported; write the value itself, in quotes if it starts with !", n.Tag)
		return
	}
	if d.isBlank(n) {
		return
	}
	if into.Kind() == reflect.Pointer {
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	_, isText := into.Addr().Interface().(encoding.TextUnmarshaler)
	switch kind := into.Kind(); {
	case into.Type() == reflect.TypeFor[rules.BillableList]() && startsWithScalar(n):
		into.Set(reflect.ValueOf(make(rules.BillableList, 1)))
		d.list(n, into.Index(0).FieldByName("Statuses"), path)
	case kind == reflect.Slice:
		d.list(n, into, path)
	case kind == reflect.Map:
		d.inWhere = into.Type() == reflect.TypeFor[price.Where]()
		d.named(n, into, path)
		d.inWhere = false
	case into.Type() == reflect.TypeFor[rules.DatedPlan]() && n.Kind == yaml.ScalarNode:
		d.decode(n, into.FieldByName("Plan"), path)
	case kind == reflect.Struct && !isText:
		d.object(n, into, path)
	case n.Kind != yaml.ScalarNode:
		d.failf(n, path, "expected %s, found %s", describeType(into.Type()), describeNode(n))
	default:
		if err := setScalar(into, n.Value); err != nil {
			d.failf(n, path, "%v", err)
		}
	}
}

// startsWithScalar reports whether a node is a plain value, or a list whose first item is one.
func startsWithScalar(n *yaml.Node) bool {
	if n.Kind == yaml.SequenceNode && len(n.Content) > 0 {
		n = cmp.Or(n.Content[0].Alias, n.Content[0])
	}
	return n.Kind == yaml.ScalarNode
}

// list also takes a single value as a list of one.
func (d *decoder) list(n *yaml.Node, into reflect.Value, path []string) {
	if n.Kind != yaml.SequenceNode {
		into.Set(reflect.MakeSlice(into.Type(), 1, 1))
		d.decode(n, into.Index(0), append(slices.Clip(path), onlyItem))
		return
	}
	for i, item := range n.Content {
		if d.stopped {
			return
		}
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		if at := append(slices.Clip(path), strconv.Itoa(i)); d.isBlank(item) {
			d.failf(item, at, "this item of the list is empty; fill it in or remove it")
		} else {
			d.decode(item, into.Index(i), at)
		}
	}
}

// named reads a map whose keys the user chooses. A key is its text, whatever
// YAML would make of it: 007, no and null are names like any other.
func (d *decoder) named(n *yaml.Node, into reflect.Value, path []string) {
	if n.Kind != yaml.MappingNode {
		d.failf(n, path, "expected names, each with a colon and its settings, found %s", describeNode(n))
		return
	}
	for _, e := range d.entries(n, path, 0) {
		if into.IsNil() {
			into.Set(reflect.MakeMap(into.Type()))
		}
		value := reflect.New(into.Type().Elem()).Elem()
		d.decode(e.value, value, append(slices.Clip(path), e.key.Value))
		into.SetMapIndex(reflect.ValueOf(e.key.Value), value)
	}
}

func (d *decoder) object(n *yaml.Node, into reflect.Value, path []string) {
	keys := keysOf(into.Type())
	if n.Kind != yaml.MappingNode {
		d.failf(n, path, "expected keys, each with a colon and a value, found %s; the keys here are %s", describeNode(n), keys)
		return
	}
	for _, e := range d.entries(n, path, 0) {
		switch index, ok := keys.fields[e.key.Value]; {
		case ok && into.Type() == reflect.TypeFor[rules.RuleScope]() && isEmpty(e.value) && e.value.Tag != nullTag:
			d.failf(e.value, append(slices.Clip(path), e.key.Value), "%s", rules.EmptyScope)
		case ok && into.Type() == reflect.TypeFor[rules.Issuer]() && e.key.Value == "tenants" && hasNoItem(cmp.Or(e.value.Alias, e.value)):
			d.failf(e.value, append(slices.Clip(path), e.key.Value), "%s", rules.NoIssuerTenants) // it would be read as no list, and so as any tenant
		case ok:
			d.decode(e.value, into.FieldByIndex(index), append(slices.Clip(path), e.key.Value))
		default:
			d.failf(e.key, path, "unknown key %.60q%s; the keys here are %s", e.key.Value, keys.hint(n, e), keys)
		}
	}
}

type entry struct{ key, value *yaml.Node }

// entries lists a mapping's own entries, then those that << merges in and that
// nothing before them has set.
func (d *decoder) entries(n *yaml.Node, path []string, depth int) []entry {
	var entries []entry
	var merged []*yaml.Node
	seen := map[string]*yaml.Node{}
	for i := 0; i+1 < len(n.Content) && !d.stopped; i += 2 {
		key, value := d.visit(n.Content[i]), n.Content[i+1]
		typoErr := checkTyping(key.Value)
		switch {
		case key.Kind != yaml.ScalarNode:
			d.failf(key, path, "expected a key, found %s; if this is a template, render it first", describeNode(key))
		case key.Tag == mergeTag && value.Kind == yaml.SequenceNode:
			merged = append(merged, value.Content...)
		case key.Tag == mergeTag:
			merged = append(merged, value)
		case i > 0 && n.Style&yaml.FlowStyle != 0 && startsWithDigit(n.Content[i-1]) && startsWithDigit(key) && isEmpty(value):
			d.failf(key, append(slices.Clip(path), n.Content[i-2].Value), "inside { } a comma ends the value, so %.20s,%.20s is not one number; %s",
				n.Content[i-1].Value, key.Value, commaAdvice)
			for i+3 < len(n.Content) && startsWithDigit(n.Content[i+2]) && isEmpty(n.Content[i+3]) {
				i += 2 // the number's other groups
			}
		case typoErr != nil:
			d.failf(key, path, "%v", typoErr)
		case seen[key.Value] != nil:
			d.failf(key, path, "%.60q is given twice, first on line %d; keep one", key.Value, seen[key.Value].Line)
		default:
			seen[key.Value] = key
			entries = append(entries, entry{key, value})
		}
	}
	for _, alias := range merged {
		switch source := d.visit(alias); {
		case d.stopped:
		case source.Kind != yaml.MappingNode:
			d.failf(alias, path, "<< merges keys and values, as in <<: *defaults, but found %s", describeNode(source))
		case depth == maxMergeDepth:
			d.failf(alias, path, "<< merges a map into itself, or through more than the limit of %d others", maxMergeDepth)
			d.stopped = true
		default:
			for _, e := range d.entries(source, path, depth+1) {
				if seen[e.key.Value] == nil {
					seen[e.key.Value] = e.key
					entries = append(entries, e)
				}
			}
		}
	}
	return entries
}

func startsWithDigit(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && n.Style == 0 && n.Value != "" && n.Value[0]-'0' <= 9
}

// describeNode never quotes a value, which may be a key pasted in the wrong place.
func describeNode(n *yaml.Node) string {
	switch n.Kind {
	case yaml.SequenceNode:
		return "a list"
	case yaml.MappingNode:
		return "keys and values"
	default:
		return "a single value"
	}
}

func describeType(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[int64]():
		return "a whole number"
	case t.Kind() == reflect.Bool:
		return "true or false"
	default:
		return "a single value"
	}
}

// locator finds the lines of validation's paths.
type locator struct {
	root     *yaml.Node
	mappings map[*yaml.Node]map[string]entry
}

func (l *locator) place(problems rules.Problems) []Problem {
	var placed []Problem
	for _, p := range problems {
		line, key := l.locate(p.Path)
		placed = append(placed, Problem{Line: line, Key: key, Message: p.Message})
	}
	return placed
}

// locate returns the line of the value at path, or of the nearest thing around
// it that the file has, and the path as the file spells it.
func (l *locator) locate(path []string) (line int, key string) {
	n, spelled := l.root, make([]string, 0, len(path))
	for i, step := range path {
		if n.Kind == yaml.AliasNode {
			n = n.Alias
		}
		index, err := strconv.Atoi(step)
		switch e, found := l.mapping(n)[step]; {
		case found:
			n, line = e.value, e.key.Line
		case n.Kind == yaml.SequenceNode && err == nil && index < len(n.Content):
			n, line = n.Content[index], n.Content[index].Line
		case step == "0": // a list written as its one item
			continue
		case n.Kind == yaml.ScalarNode && !isEmpty(n): // a plan written as its name
			return line, keyOf(spelled)
		default:
			return line, keyOf(append(spelled, path[i:]...))
		}
		spelled = append(spelled, step)
	}
	return line, keyOf(spelled)
}

func (l *locator) mapping(n *yaml.Node) map[string]entry {
	if n.Kind == yaml.MappingNode && l.mappings[n] == nil {
		l.mappings[n] = map[string]entry{}
		for _, e := range new(decoder).entries(n, nil, 0) {
			l.mappings[n][e.key.Value] = e
		}
	}
	return l.mappings[n]
}
