// Package config reads the configuration file, which is YAML or JSON.
//
// A file is accepted whole or not at all. One that differs from a clean file
// only in how it was saved or quoted gives the same result; one that could mean
// two things is refused. An error lists every problem, each with its line, its
// key and what is allowed there. Nothing is substituted: no variables, no includes.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Limits on a file.
const (
	MaxBytes  = 8 << 20
	MaxValues = 1_000_000 // keys and values, with aliases expanded

	maxExpandedBytes = 4 * MaxBytes
	maxProblems      = 50
)

// Problem is one thing to say about one place in a file.
type Problem struct {
	File    string
	Line    int    // from 1, or 0 for the whole file
	Key     string // such as plans.team.limits, or empty
	Message string
}

// String writes the problem as file:line: key: message, which editors can follow.
func (p Problem) String() string {
	where := p.File
	if p.Line > 0 {
		where = fmt.Sprintf("%s:%d", p.File, p.Line)
	}
	if p.Key != "" {
		where += ": " + p.Key
	}
	return where + ": " + p.Message
}

// Error is the error of a file that was read but is not a valid configuration.
type Error struct {
	Problems []Problem // in the order of their lines
	More     bool      // there were too many to list
}

// Error gives one problem a line.
func (e *Error) Error() string {
	lines := make([]string, len(e.Problems))
	for i, p := range e.Problems {
		lines[i] = p.String()
	}
	if e.More {
		lines = append(lines, "there are more problems; fix these to see them")
	}
	return strings.Join(lines, "\n")
}

// Parse returns the valid configuration in data, and warnings about what in it
// is allowed but may not do what was meant. Its error is an [*Error]. Messages
// call the file name; if that ends in .json, data must be JSON.
func Parse(name string, data []byte) (cfg *rules.Config, warnings []Problem, err error) {
	root, problem := parseDocument(name, data)
	if problem != nil {
		return nil, nil, newError(name, []Problem{*problem})
	}
	cfg = new(rules.Config)
	var d decoder
	d.decode(root, reflect.ValueOf(cfg).Elem(), nil)
	if d.stopped {
		return nil, nil, newError(name, d.problems)
	}
	lowerHashes(cfg)

	places := locator{root: root, mappings: map[*yaml.Node]map[string]entry{}}
	var invalid rules.Problems
	if _, err := rules.Compile(0, cfg); err != nil && !errors.As(err, &invalid) {
		invalid = rules.Problems{{Message: err.Error()}}
	}
	invalid = slices.DeleteFunc(invalid, func(p rules.Problem) bool {
		return slices.ContainsFunc(d.skipped, func(skipped []string) bool {
			shared := min(len(skipped), len(p.Path))
			return slices.Equal(skipped[:shared], p.Path[:shared])
		})
	})
	if problems := slices.Concat(d.problems, places.place(invalid)); len(problems) > 0 {
		return nil, nil, newError(name, problems)
	}
	return cfg, inOrder(name, places.place(warn(cfg))), nil
}

func newError(file string, problems []Problem) *Error {
	problems = inOrder(file, problems)
	return &Error{Problems: problems[:min(len(problems), maxProblems)], More: len(problems) > maxProblems}
}

func inOrder(file string, problems []Problem) []Problem {
	for i := range problems {
		problems[i].File = file
	}
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return slices.Compact(problems)
}

func lowerHashes(cfg *rules.Config) {
	for _, tenant := range cfg.Tenants {
		for _, app := range tenant.Applications {
			for name, credential := range app.Credentials {
				credential.KeySHA256 = strings.ToLower(credential.KeySHA256)
				app.Credentials[name] = credential
			}
		}
	}
}

var plainKey = regexp.MustCompile(`^[\pL\d_-]{1,60}$`)

// keyOf joins a path with dots, and quotes the names that would blur it.
func keyOf(path []string) string {
	steps := slices.DeleteFunc(slices.Clone(path), func(step string) bool { return step == onlyItem })
	for i, step := range steps {
		if !plainKey.MatchString(step) {
			steps[i] = fmt.Sprintf("%.60q", step)
		}
	}
	return strings.Join(steps, ".")
}
