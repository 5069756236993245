package main

import (
	"os/exec"
	"path"
	"regexp"
	"strings"
	"testing"
)

const module = "github.com/tollbook/tollbook/"

// packageRows returns the row of each package in the architecture's table, from 1.
func packageRows(t *testing.T) map[string]int {
	_, table, _ := strings.Cut(manual(t)["../../docs/architecture.md"], "| Package | Job |\n")
	table, _, _ = strings.Cut(table, "\n\n")
	rows, quoted := map[string]int{}, regexp.MustCompile("`([^`]+)`")
	for i, row := range strings.Split(table, "\n") {
		names, _, _ := strings.Cut(row, " | ")
		for _, name := range quoted.FindAllStringSubmatch(names, -1) {
			rows[name[1]] = i
		}
	}
	return rows
}

func TestImportsPointDownTheArchitecturesTable(t *testing.T) {
	rows := packageRows(t)
	rowOf := func(name string) int {
		for name != "." && rows[name] == 0 {
			name = path.Dir(name)
		}
		return rows[name]
	}
	// What the binary links is every package but those that only tests use.
	listed, err := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".").Output()
	check(t, err)
	seen := map[string]bool{}
	for line := range strings.Lines(string(listed)) {
		paths := strings.Fields(line)
		name, ours := strings.CutPrefix(paths[0], module)
		if !ours {
			continue
		}
		if seen[name] = true; rowOf(name) == 0 {
			t.Errorf("%s has no row in docs/architecture.md", name)
		}
		for _, imported := range paths[1:] {
			if imported, ours := strings.CutPrefix(imported, module); ours && rowOf(imported) != 0 && rowOf(imported) < rowOf(name) {
				t.Errorf("%s imports %s, which is above it in docs/architecture.md", name, imported)
			}
		}
	}
	for name := range rows {
		if !seen[name] {
			t.Errorf("docs/architecture.md lists %s, which the binary does not link", name)
		}
	}
}
