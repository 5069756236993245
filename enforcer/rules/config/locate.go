package config

import (
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/tollbook/tollbook/enforcer/rules"
)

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
