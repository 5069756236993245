package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/doctor"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/human"
)

// diagnosis is the output of doctor.
type diagnosis struct {
	Findings []doctor.Finding `json:"findings"`
}

func (a *app) doctorCommand() *cobra.Command {
	return a.withServerFlags(a.doctor, &cobra.Command{
		Use:   "doctor",
		Short: "Check engines, topics, clocks and disk, and say what to mend",
		Long: `Check engines, topics, clocks and disk, and say what to mend.

Give it the flags and variables that serve gets, on the machine where serve runs.
It changes nothing, and exits 1 if a check fails. A warning alone is no failure.`,
		Example: `  tollbook doctor
  tollbook doctor --roles gateway --kafka kafka:9092 --control http://control:8081`,
	})
}

func (a *app) doctor(ctx context.Context, opts server.Options) error {
	if a.server != "" {
		return usageError("doctor checks what a server on this machine would use, and takes no --server; `tollbook nodes` asks one")
	}
	findings := doctor.Examine(ctx, &opts)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	t, statuses := newTable("status", "check", "found", "mend"), map[doctor.Status]int{}
	for _, f := range findings {
		t.add(text(f.Status), text(f.Check), text(f.Found), text(f.Mend))
		statuses[f.Status]++
	}
	err := show(a, diagnosis{findings}, t, func(p page) {
		for _, f := range findings {
			p.line("%-4s  %-11s  %s", f.Status, f.Check, printable(f.Found))
			if f.Mend != "" {
				p.line("%19sTo mend: %s", "", printable(f.Mend))
			}
		}
	})
	if err == nil && statuses[doctor.Fail] > 0 {
		err = fmt.Errorf("%s failed", human.Count(statuses[doctor.Fail], "check"))
	}
	return err
}
