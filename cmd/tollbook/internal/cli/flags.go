package cli

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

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

func (c *choice) Type() string { return strings.Join(c.allowed, "|") }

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

func (s *size) Type() string { return "size" }

func (s *size) Set(value string) error {
	n, err := humanize.ParseBytes(value)
	if err != nil || n < 64<<10 || n > math.MaxInt64 {
		return fmt.Errorf("it takes a size of at least 64KiB, such as 512MiB")
	}
	*s = size(n)
	return nil
}

// query is the API's query parameters, each with the function that reads it from its flag.
type query map[string]func() string

// flag adds a flag that becomes the parameter of the same name.
func (q query) flag(cmd *cobra.Command, name, usage string) *string {
	value := cmd.Flags().String(name, "", usage)
	q[strings.ReplaceAll(name, "-", "_")] = func() string { return *value }
	return value
}

// boolFlag is flag for a parameter that is sent only if it is true.
func (q query) boolFlag(cmd *cobra.Command, name, usage string) *bool {
	value := cmd.Flags().Bool(name, false, usage)
	q[strings.ReplaceAll(name, "-", "_")] = func() string {
		if *value {
			return "true"
		}
		return ""
	}
	return value
}

// waitFlag adds --wait, which becomes wait_ms.
func (q query) waitFlag(cmd *cobra.Command, usage string) *time.Duration {
	wait := cmd.Flags().Duration("wait", 10*time.Second, usage)
	q["wait_ms"] = func() string { return strconv.FormatInt(wait.Milliseconds(), 10) }
	return wait
}

// values returns the parameters. more adds others, as a name followed by its value.
func (q query) values(more ...string) map[string]string {
	values := map[string]string{}
	for name, value := range q {
		values[name] = value()
	}
	for pair := range slices.Chunk(more, 2) {
		values[pair[0]] = pair[1]
	}
	return values
}

// beforeRun adds a step that runs before any engine starts, after the steps that cmd has already.
func beforeRun(cmd *cobra.Command, step func(args []string) error) {
	earlier := cmd.PreRunE
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		if earlier != nil {
			if err := earlier(cmd, args); err != nil {
				return err
			}
		}
		return step(args)
	}
}

// spanFlags adds --from, --to and --period.
func spanFlags(cmd *cobra.Command) query {
	q := query{}
	q.flag(cmd, "from", "a UTC date or an RFC 3339 `time`")
	q.flag(cmd, "to", "a UTC date or an RFC 3339 `time`, exclusive")
	q.flag(cmd, "period", "a UTC `month` such as 2026-11, in place of --from and --to")
	beforeRun(cmd, func([]string) error {
		given := q.values()
		return api.Span{From: given["from"], To: given["to"], Period: given["period"]}.Check(given["zone"])
	})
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
	q.flag(cmd, "event", "only events of this `type`")
	q.flag(cmd, "dimension", "only records with this value of a dimension, given as `name=value`")
	return q
}

// pageFlags adds --limit and --after to q, and returns q.
func pageFlags(cmd *cobra.Command, q query) query {
	q.flag(cmd, "limit", "the most `rows` to show (default 100)")
	q.flag(cmd, "after", "go on from the `next` of the page before")
	return q
}

func reasonFlag(cmd *cobra.Command) query {
	q := query{}
	q.flag(cmd, "reason", "why, for the audit trail")
	return q
}

const forceUsage = "tighten an enforced rule with no time in shadow, or add what a forward-auth node cannot serve; takes an admin and --reason"

func required(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		_ = cmd.MarkFlagRequired(name) // fails only for a flag that does not exist
	}
}

// namesOnly refuses an empty argument, which is usually a shell variable that was not set.
func namesOnly(n int) cobra.PositionalArgs {
	return cobra.MatchAll(cobra.ExactArgs(n), func(_ *cobra.Command, args []string) error {
		if slices.Contains(args, "") {
			return errors.New("an argument is empty")
		}
		return nil
	})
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
