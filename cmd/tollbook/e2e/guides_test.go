package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/testengines"
)

// TestTheGuidesWorkAsWritten does what a reader does: it runs each page's commands in one
// shell, from top to bottom, and compares what they print with what the page shows.
// CONTRIBUTING.md says how to write such a page.
func TestTheGuidesWorkAsWritten(t *testing.T) {
	t.Parallel()
	guides, err := filepath.Glob(repository + "docs/guides/*.md")
	check(t, err)
	pages := manual(t)
	for _, path := range append(guides, repository+"README.md", repository+"docs/start.md") {
		t.Run(filepath.Base(path), func(t *testing.T) {
			inParallel(t)
			testengines.Need(t, "curl", "openssl")
			page, env := onOwnServers(t, pages[path])
			steps := stepsOf(t, page)
			for i, printed := range runSteps(t, steps, env) {
				if step := steps[i]; step.shown != "" && !matchesShown(step.shown, printed) {
					t.Errorf("these commands:\n%s\nprinted:\n%s\nbut the page shows:\n%s", step.script, printed, step.shown)
				}
			}
		})
	}
}

var (
	loopbackAddress = regexp.MustCompile(`127\.0\.0\.1:\d+`)
	engineVariable  = regexp.MustCompile(`(TOLLBOOK_(?:KAFKA|CLICKHOUSE|POSTGRES))=\S+`)
)

// onOwnServers rewrites a page to use this test's ports, upstream and engines. It also
// returns the variables that move the default ports of `serve`.
func onOwnServers(t *testing.T, page string) (rewritten string, env []string) {
	gateway, admin := testengines.FreeAddr(t), testengines.FreeAddr(t)
	addresses := map[string]string{
		"127.0.0.1:8080": gateway, "127.0.0.1:8081": admin, "127.0.0.1:9000": strings.TrimPrefix(upstream(t), "http://"),
	}
	page = loopbackAddress.ReplaceAllStringFunc(page, func(written string) string {
		if addresses[written] == "" {
			addresses[written] = testengines.FreeAddr(t)
		}
		return addresses[written]
	})
	if engineVariable.MatchString(page) {
		engines := map[string]string{
			"TOLLBOOK_POSTGRES": testengines.Postgres(t), "TOLLBOOK_CLICKHOUSE": testengines.ClickHouse(t), "TOLLBOOK_KAFKA": testengines.Kafka(t).URL,
		}
		page = engineVariable.ReplaceAllStringFunc(page, func(assignment string) string {
			name, _, _ := strings.Cut(assignment, "=")
			return fmt.Sprintf("%s='%s'", name, engines[name])
		})
	}
	return page, []string{"TOLLBOOK_LISTEN=" + gateway, "TOLLBOOK_ADMIN=" + admin}
}

// step is one block of commands, and the output that the page shows for it, if any.
type step struct{ script, shown string }

var (
	codeBlock = regexp.MustCompile("(?ms)^(<!-- not run: [^\n]*-->\n)?```(\\w*)\n(.*?)^```")
	fileName  = regexp.MustCompile(`^# (\S+\.yaml)\n`)
)

func stepsOf(t *testing.T, page string) (steps []step) {
	for _, block := range codeBlock.FindAllStringSubmatch(page, -1) {
		notRun, language, text := block[1] != "", block[2], block[3]
		switch file := fileName.FindStringSubmatch(text); {
		case notRun, language == "mermaid":
		case language == "sh":
			steps = append(steps, step{script: text})
		case language == "yaml" && file != nil:
			steps = append(steps, step{script: fmt.Sprintf("cat >%s <<'END'\n%sEND\n", file[1], text)})
		case language == "text" && len(steps) > 0 && steps[len(steps)-1].shown == "":
			steps[len(steps)-1].shown = text
		default:
			t.Fatalf("this block is no command, named file or output, so nothing would check it:\n%s", block[0])
		}
	}
	if len(steps) == 0 {
		t.Fatal("the page has no commands")
	}
	return steps
}

// runSteps runs the steps in a directory that has the repository's deploy folder, and returns what each printed.
func runSteps(t *testing.T, steps []step, env []string) (printed []string) {
	dir, outputs := t.TempDir(), t.TempDir()
	deploy, err := filepath.Abs(repository + "deploy")
	check(t, err)
	check(t, os.Symlink(deploy, filepath.Join(dir, "deploy")))
	script, err := os.ReadFile("testdata/reader.sh")
	check(t, err)
	for i, step := range steps {
		script = fmt.Appendf(script, "{\n%s} >\"$OUTPUTS/step-%02d\" 2>&1\n", step.script, i)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-c", string(script))
	shell.Dir, shell.Env = dir, append(append(os.Environ(), env...), "OUTPUTS="+outputs)
	shell.Cancel = func() error { return shell.Process.Signal(syscall.SIGTERM) } // so that it stops its servers
	complaints, failure := shell.CombinedOutput()

	files, err := filepath.Glob(filepath.Join(outputs, "step-*"))
	check(t, err)
	for _, file := range files {
		text, err := os.ReadFile(file)
		check(t, err)
		printed = append(printed, string(text))
	}
	if failure != nil {
		if last := len(printed) - 1; last >= 0 {
			t.Logf("these commands:\n%s\nprinted:\n%s", steps[last].script, printed[last])
		}
		t.Fatalf("the shell failed: %v\n%s", failure, complaints)
	}
	return printed
}

// matchesShown compares outputs word by word, since a column's width depends on its values.
// In the shown one, "…" stands for any text within a line or, on a line of its own, for any lines.
func matchesShown(shown, printed string) bool {
	normalize := func(text string) (lines string) {
		for line := range strings.Lines(text) {
			if words := strings.Fields(line); len(words) > 0 {
				lines += strings.Join(words, " ") + "\n"
			}
		}
		return lines
	}
	pattern := ""
	for line := range strings.Lines(regexp.QuoteMeta(normalize(shown))) {
		if line == "…\n" {
			line = `(?:.*\n)*`
		}
		pattern += strings.ReplaceAll(line, "…", ".*")
	}
	return regexp.MustCompile("^" + pattern + "$").MatchString(normalize(printed))
}

func TestShownOutputMustMatchWhereItIsNotElided(t *testing.T) {
	const printed = "TENANT   TOTAL\ncontoso  49.00\n\nfabrikam  5.00\n"
	for shown, want := range map[string]bool{
		"TENANT TOTAL\ncontoso …\nfabrikam 5.00\n": true,
		"…\nfabrikam 5.00\n…\n":                    true,
		"…\nfabrikam 5.01\n":                       false,
		"TENANT TOTAL\nfabrikam 5.00\n":            false,
		"TENANT …\nfabrikam 5.00\n":                false,
		"TENANT TOTAL\ncontoso 49.00\n":            false,
	} {
		if got := matchesShown(shown, printed); got != want {
			t.Errorf("%q: got %t", shown, got)
		}
	}
}
