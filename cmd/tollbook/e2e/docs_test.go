package e2e

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/cli"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

const repository = "../../../"

// manual returns the text of each page, by its path.
func manual(t *testing.T) map[string]string {
	paths := []string{repository + "README.md", repository + "CONTRIBUTING.md", repository + "CHANGELOG.md"}
	check(t, filepath.WalkDir(repository+"docs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			paths = append(paths, path)
		}
		return err
	}))
	pages := map[string]string{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		check(t, err)
		pages[path] = string(text)
	}
	return pages
}

func fenced(page, language string) (blocks []string) {
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

func TestTheManualsConfigsAreValid(t *testing.T) {
	found := 0
	for path, page := range manual(t) {
		for _, block := range fenced(page, "yaml") {
			found++
			if _, _, err := config.Parse(path, []byte(block)); err != nil {
				t.Error(err)
			}
		}
	}
	if found == 0 {
		t.Error("the manual has no config")
	}
}

// A call ends at the line's end, a comment, a pipe, a redirection or a bracket.
var tollbookCall = regexp.MustCompile(`(?m)(?:^|\| |&& |\$\() *tollbook ((?:"[^"\n]*"|'[^'\n]*'|[^\n#|&<>;)])+)`)

// wantUnderstood gives each tollbook call in a script to a shell to split, and to the command line's parser.
func wantUnderstood(t *testing.T, where, script string) (calls int) {
	for _, match := range tollbookCall.FindAllStringSubmatch(strings.ReplaceAll(script, "\\\n", " "), -1) {
		words, err := exec.Command("sh", "-fc", `printf '%s\0' `+match[1]).Output()
		check(t, err)
		root := cli.Commands()
		root.SetOut(io.Discard)
		root.InitDefaultCompletionCmd()
		root.InitDefaultVersionFlag()
		cmd, args, err := root.Find(strings.Split(strings.TrimSuffix(string(words), "\x00"), "\x00"))
		if err == nil {
			cmd.InitDefaultHelpFlag()
			err = cmd.ParseFlags(args)
		}
		if err == nil {
			err = cmd.ValidateArgs(cmd.Flags().Args())
		}
		if err == nil {
			err = cmd.ValidateRequiredFlags()
		}
		if calls++; err != nil {
			t.Errorf("%s: tollbook %s: %v", where, match[1], err)
		}
	}
	return calls
}

func TestTheManualsCommandsAreUnderstood(t *testing.T) {
	calls := 0
	for path, page := range manual(t) {
		calls += wantUnderstood(t, path, strings.Join(fenced(page, "sh"), "\n"))
	}
	if calls < 40 {
		t.Errorf("only %d commands were found", calls)
	}
}

func TestEveryCommandHasAnExample(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		for _, below := range cmd.Commands() {
			visit(below)
		}
		if wantUnderstood(t, cmd.CommandPath()+" --help", cmd.Example) == 0 && !cmd.HasSubCommands() {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
	}
	visit(cli.Commands())
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages, punctuation := manual(t), regexp.MustCompile(`[^\pL\pN _-]`)
	anchors := func(page string) (names []string) {
		for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
			names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
		}
		return names
	}
	for path, page := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(page, -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			_, err := os.Stat(target)
			if err == nil && link[2] != "" && !slices.Contains(anchors(pages[target]), link[2]) {
				err = fmt.Errorf("%s has no heading %q", target, link[2])
			}
			if err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
	}
}

func TestTheIndexListsEveryPage(t *testing.T) {
	pages := manual(t)
	for path := range pages {
		name, inDocs := strings.CutPrefix(path, repository+"docs/")
		if inDocs && name != "README.md" && !strings.Contains(pages[repository+"docs/README.md"], "]("+name+")") {
			t.Errorf("docs/README.md does not list %s", name)
		}
	}
}
