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
	file, err := parse(name, data, false)
	if err != nil {
		return nil, nil, err
	}
	return file.Config, file.Warnings, nil
}

// Part is a file that may be only part of a configuration.
type Part struct {
	Config   *rules.Config
	Warnings []Problem

	name    string
	places  locator
	missing rules.Problems
}

// ParsePart is [Parse] for a file that is to be merged into a store. The
// file may name plans, tenants, services and routes that it does not have.
func ParsePart(name string, data []byte) (*Part, error) { return parse(name, data, true) }

// Locate returns the store's problems with their lines, as an [*Error], if they are all
// things that the file names and the store lacks too. Otherwise it returns nil.
func (p *Part) Locate(problems rules.Problems) error {
	for _, problem := range problems {
		if !slices.ContainsFunc(p.missing, func(m rules.Problem) bool { return m.String() == problem.String() }) {
			return nil
		}
	}
	return newError(p.name, p.places.place(problems))
}

func parse(name string, data []byte, partial bool) (*Part, error) {
	root, problem := parseDocument(name, data)
	if problem != nil {
		return nil, newError(name, []Problem{*problem})
	}
	cfg := new(rules.Config)
	var d decoder
	d.decode(root, reflect.ValueOf(cfg).Elem(), nil)
	if d.stopped {
		return nil, newError(name, d.problems)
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
	file := &Part{Config: cfg, name: name, places: places}
	if partial {
		file.missing = slices.DeleteFunc(slices.Clone(invalid), func(p rules.Problem) bool { return !p.Missing })
		invalid = slices.DeleteFunc(invalid, func(p rules.Problem) bool { return p.Missing })
	}
	if problems := slices.Concat(d.problems, places.place(invalid)); len(problems) > 0 {
		return nil, newError(name, problems)
	}
	warnings := warn(cfg)
	if partial {
		warnings = slices.DeleteFunc(warnings, func(p rules.Problem) bool { return suppliedElsewhere(cfg, p) })
	}
	file.Warnings = inOrder(name, places.place(warnings))
	return file, nil
}

// suppliedElsewhere reports whether a warning is of something that the store may well have:
// a way in for callers, or a route's meter when the file has no routes.
func suppliedElsewhere(cfg *rules.Config, warning rules.Problem) bool {
	return len(warning.Path) == 0 || len(cfg.Services) == 0 && warning.Path[len(warning.Path)-1] == "meter"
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
