package e2e

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/cli"
	"github.com/tollbook/tollbook/enforcer/rules"
)

var rewriteDocs = flag.Bool("rewrite-docs", false, "rewrite the generated parts of docs/reference")

// wantCurrent fails if generating a page again would change it. With -rewrite-docs it stores the result.
func wantCurrent(t *testing.T, name string, regenerate func(page string) string) (current string) {
	path := repository + "docs/reference/" + name
	stored, err := os.ReadFile(path)
	check(t, err)
	current = regenerate(string(stored))
	if *rewriteDocs {
		check(t, os.WriteFile(path, []byte(current), 0o644))
	} else if current != string(stored) {
		t.Errorf("docs/reference/%s is stale. Run: go test ./cmd/tollbook/e2e -run Reference -rewrite-docs", name)
	}
	return current
}

func TestTheCommandReferenceIsCurrent(t *testing.T) {
	const marker = "<!-- The rest is generated from the commands' help: see CONTRIBUTING.md. -->\n"
	wantCurrent(t, "commands.md", func(page string) string {
		written, _, _ := strings.Cut(page, marker)
		root := cli.Commands()
		page = written + marker + "\n## Flags of every command\n" + flagTable(root.PersistentFlags()) + "\n## All commands\n"
		for _, cmd := range root.Commands() {
			page += commandSection(cmd, "###")
		}
		return page
	})
}

func commandSection(cmd *cobra.Command, heading string) string {
	name := strings.TrimPrefix(cmd.CommandPath(), "tollbook ")
	section := fmt.Sprintf("\n%s %s\n\n%s\n", heading, name, asMarkdown(cmp.Or(cmd.Long, cmd.Short+".")))
	if !cmd.HasSubCommands() || cmd.HasLocalFlags() { // usage has both
		section += fmt.Sprintf("\nUsage: `%s %s`\n", cmd.Parent().CommandPath(), cmd.Use) + flagTable(cmd.LocalFlags()) +
			"\n```sh\n" + strings.ReplaceAll(strings.TrimSpace(cmd.Example), "\n  ", "\n") + "\n```\n"
	}
	for _, below := range cmd.Commands() {
		section += commandSection(below, heading+"#")
	}
	return section
}

func flagTable(flags *pflag.FlagSet) string {
	rows := ""
	flags.VisitAll(func(f *pflag.Flag) {
		if f.Hidden {
			return
		}
		argument, meaning := pflag.UnquoteUsage(f)
		meaning = asMarkdown(meaning)
		switch f.DefValue {
		case "", "0", "0s", "false", "[]":
		default:
			meaning += fmt.Sprintf(" (default `%s`)", strings.Trim(f.DefValue, "[]"))
		}
		cells := strings.NewReplacer("|", `\|`)
		rows += fmt.Sprintf("| `%s` | %s |\n", cells.Replace(strings.TrimSpace("--"+f.Name+" "+argument)), cells.Replace(meaning))
	})
	if rows == "" {
		return ""
	}
	return "\n| Flag | Meaning |\n|---|---|\n" + rows
}

var flagOrVariable = regexp.MustCompile("`[^`]*`|--[a-z][a-z-]*|TOLLBOOK_[A-Z_]+")

// asMarkdown sets the flags and variables in a help text as code.
func asMarkdown(help string) string {
	return flagOrVariable.ReplaceAllStringFunc(help, func(name string) string { return "`" + strings.Trim(name, "`") + "`" })
}

// keyTable matches a table of config keys. Its comment gives the path of a key whose value has those keys.
var keyTable = regexp.MustCompile(`(?m)^(<!-- keys of (\S+) -->\n\|.*\n\|.*\n)((?:\|.*\n)*)`)

// The config's types give each table its rows. The default and the meaning of a key are written in the page.
func TestTheConfigReferenceHasEveryKeyAndNoOther(t *testing.T) {
	page := wantCurrent(t, "config.md", func(page string) string {
		tables := configTables{page: page, keys: map[string][]string{}, listed: map[reflect.Type]bool{}}
		tables.keys["file"] = tables.keysOf(reflect.TypeFor[rules.Config](), "file")
		return keyTable.ReplaceAllStringFunc(page, func(table string) string {
			parts := keyTable.FindStringSubmatch(table)
			head, path, rows := parts[1], parts[2], parts[3]
			if tables.keys[path] == nil {
				t.Fatalf("the page has a table for %s, which is not in the config", path)
			}
			for _, key := range tables.keys[path] {
				start := "| `" + key + "` |"
				head += cmp.Or(regexp.MustCompile("(?m)^"+regexp.QuoteMeta(start)+".*\n").FindString(rows), start+" | |\n")
			}
			return head
		})
	})
	if !strings.Contains(page, "<!-- keys of file -->") {
		t.Error("the page has no table of the top-level keys")
	}
	for _, row := range regexp.MustCompile("(?m)^\\| (`.*`) \\| \\| \\|$").FindAllStringSubmatch(page, -1) {
		t.Errorf("write the default and the meaning of %s in docs/reference/config.md", row[1])
	}
}

// configTables shares out the config's keys among the tables that the page has.
type configTables struct {
	page   string
	keys   map[string][]string   // by the path in the table's comment
	listed map[reflect.Type]bool // the types that have a table
}

// keysOf returns the rows for a struct. A nested struct with no table of its own gives dotted rows, such as anonymous.plan.
func (c configTables) keysOf(parent reflect.Type, path string) (keys []string) {
	for _, field := range reflect.VisibleFields(parent) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" || name == "-" || field.Tag.Get("file") == "-" {
			continue
		}
		value, prefix := field.Type, name
		for ; value.Kind() == reflect.Pointer || value.Kind() == reflect.Slice || value.Kind() == reflect.Map; value = value.Elem() {
			prefix += map[reflect.Kind]string{reflect.Slice: "[]", reflect.Map: ".<name>"}[value.Kind()]
		}
		var nested []string
		if below := path + "." + name; value.Kind() == reflect.Struct && !c.listed[value] {
			if nested = c.keysOf(value, below); strings.Contains(c.page, "<!-- keys of "+below+" -->") {
				c.keys[below], c.listed[value], nested = nested, true, nil
			}
		}
		if nested == nil {
			keys = append(keys, name)
		}
		for _, key := range nested {
			keys = append(keys, prefix+"."+key)
		}
	}
	return keys
}
