package cli

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

// choice is a flag that takes one of a few words.
type choice struct {
	value   string
	allowed []string
}

func (c *choice) String() string { return c.value }
func (c *choice) Type() string   { return strings.Join(c.allowed, "|") }

func (c *choice) Set(value string) error {
	if !slices.Contains(c.allowed, value) {
		return fmt.Errorf("it takes %s", strings.Join(c.allowed, ", "))
	}
	c.value = value
	return nil
}

// size is a flag that takes a number of bytes, such as 512MiB.
type size int64

func (s *size) String() string { return humanize.IBytes(uint64(*s)) }
func (s *size) Type() string   { return "size" }

func (s *size) Set(value string) error {
	n, err := humanize.ParseBytes(value)
	if err != nil || n < 64<<10 || n > math.MaxInt64 {
		return fmt.Errorf("it takes a size of at least 64KiB, such as 512MiB")
	}
	*s = size(n)
	return nil
}

// query is flags that become the API's query parameters of the same names.
type query map[string]*string

func (q query) flag(cmd *cobra.Command, name, usage string) {
	q[strings.ReplaceAll(name, "-", "_")] = cmd.Flags().String(name, "", usage)
}

// spanFlags adds --from, --to and --period, and checks them before any engine starts.
func spanFlags(cmd *cobra.Command) query {
	q := query{}
	q.flag(cmd, "from", "a UTC date or an RFC 3339 `time`")
	q.flag(cmd, "to", "a UTC date or an RFC 3339 `time`, exclusive")
	q.flag(cmd, "period", "a UTC `month` such as 2026-11, in place of --from and --to")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		given := q.values()
		_, err := api.Span{From: given["from"], To: given["to"], Period: given["period"]}.RangeIn(given["zone"])
		return err
	}
	return q
}

// filterFlags adds the flags that pick records.
func filterFlags(cmd *cobra.Command) query {
	q := spanFlags(cmd)
	for _, name := range []string{"tenant", "application", "credential", "service"} {
		q.flag(cmd, name, "only the "+name+" of this `name`")
	}
	q.flag(cmd, "api", "only the route of this `pattern`")
	q.flag(cmd, "verdict", "only this `verdict`: allow, deny or shed")
	q.flag(cmd, "scope", "only refusals by this `scope`")
	q.flag(cmd, "policy", "only refusals by the limit of this `name`")
	return q
}

// values returns the flags' values, along with more names and values in turn.
func (q query) values(more ...string) map[string]string {
	values := map[string]string{}
	for name, value := range q {
		values[name] = *value
	}
	for pair := range slices.Chunk(more, 2) {
		values[pair[0]] = pair[1]
	}
	return values
}

// pageFlags adds --limit and --after.
func pageFlags(cmd *cobra.Command, q query) {
	q.flag(cmd, "limit", "the most `rows` to show (default 100)")
	q.flag(cmd, "after", "go on from the `next` of the page before")
}

// completeChoices lets a shell complete the words that a command's flags take, and those of the commands below it.
func completeChoices(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if c, ok := f.Value.(*choice); ok {
			_ = cmd.RegisterFlagCompletionFunc(f.Name, cobra.FixedCompletions(c.allowed, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
		}
	})
	for _, below := range cmd.Commands() {
		completeChoices(below)
	}
}

func required(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		_ = cmd.MarkFlagRequired(name) // fails only for a flag that does not exist
	}
}

func reasonFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("reason", "", "why, for the audit trail")
}

// namesOnly refuses an empty argument, which is an unset variable more often than not.
func namesOnly(n int) cobra.PositionalArgs {
	return cobra.MatchAll(cobra.ExactArgs(n), func(_ *cobra.Command, args []string) error {
		if slices.Contains(args, "") {
			return errors.New("an argument is empty")
		}
		return nil
	})
}

func flagsFromEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "TOLLBOOK_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !f.Changed {
			if bad := flags.Set(f.Name, value); bad != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", name, bad))
			}
		}
	})
	return err
}
