package e2e

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// folders is the design, from the top: each imports only from itself and from those after it.
var folders = []string{"deploy", "cmd", "reconcile", "billing", "consumers", "enforcer", "producer", "internal", "schemas"}

func TestNoFolderImportsOneAboveIt(t *testing.T) {
	const module = "github.com/tollbook/tollbook/"
	level := func(path string) int {
		folder, _, _ := strings.Cut(strings.TrimPrefix(path, module), "/")
		return slices.Index(folders, folder)
	}
	listed, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	check(t, err)
	for line := range strings.Lines(string(listed)) {
		paths := strings.Fields(line)
		if level(paths[0]) < 0 {
			t.Errorf("%s is in none of the folders %s", paths[0], folders)
		}
		for _, imported := range paths[1:] {
			if strings.HasPrefix(imported, module) && level(imported) < level(paths[0]) {
				t.Errorf("%s imports %s, which is above it", paths[0], imported)
			}
		}
	}
}
