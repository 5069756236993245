package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/schemas"
)

var errIncomplete = exitError{exitIncomplete, errors.New("the books are incomplete")}

// proofFlags adds a span and --wait, and returns what gives their query parameters.
func proofFlags(cmd *cobra.Command) (query, func() map[string]string) {
	q := spanFlags(cmd)
	wait := cmd.Flags().Duration("wait", 10*time.Second, "how long streams get to deliver what they have written")
	return q, func() map[string]string { return q.values("wait_ms", strconv.FormatInt(wait.Milliseconds(), 10)) }
}

func (a *app) verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "verify",
		Short:   "Prove that the records are complete, or name what is missing",
		Example: `  tollbook verify --period 2026-11`,
		Args:    cobra.NoArgs,
	}
	_, values := proofFlags(cmd)
	cmd.Flags().Lookup("period").Usage = "a `month` such as 2026-11, in UTC and in each tenant's time zone, in place of --from and --to"
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		proof, err := client.Get[consumers.Proof](ctx, c, "/verify", values())
		if err != nil {
			return err
		}
		if err := show(a, proof, findings(proof), func(p page) { p.proof(proof) }); err != nil || proof.Complete {
			return err
		}
		return errIncomplete
	})
	return cmd
}

// findings is a row for everything that a proof has to say against a stream.
func findings(proof consumers.Proof) *table {
	t := newTable("finding", "stream", "node", "from_seq", "to_seq", "cause", "detail")
	addGaps := func(finding string, gaps []consumers.Gap) {
		for _, g := range gaps {
			t.add(text(finding), text(g.Stream), text(g.Node), number(g.FromSeq), number(g.ToSeq), text(g.Cause), text(g.Detail))
		}
	}
	addGaps("gap", proof.Gaps)
	addGaps("waived", proof.Waived)
	for _, s := range proof.Unclean {
		t.add(text("unclean"), text(s.ID), text(s.Node), cell{}, number(s.Verified.Seq), cell{}, text("ended about "+moment(s.WatermarkUS).shown))
	}
	for _, w := range proof.Waivers {
		t.add(text("waiver"), text(w.Stream), cell{}, cell{}, number(w.ThroughSeq), cell{}, text(w.Actor+": "+w.Reason))
	}
	return t
}

func (p page) proof(proof consumers.Proof) {
	verdict, span := "Complete", "up to "+moment(proof.ThroughUS).shown
	if !proof.Complete {
		verdict = "INCOMPLETE"
	}
	if proof.FromUS > 0 {
		span = "from " + moment(proof.FromUS).shown + " " + span
	}
	if proof.ThroughUS < proof.ToUS && proof.ToUS < schemas.MaxTimeUS {
		span += ", which is short of the range's end"
	}
	if proof.Complete && proof.Records == 0 && proof.ThroughUS == proof.FromUS {
		p.line("Nothing to prove yet: the range begins at %s.", moment(proof.FromUS).shown)
	} else {
		p.line("%s: %s of %s, %s.", verdict, human.Count(proof.Records, "record"), human.Count(proof.Streams, "stream"), span)
	}
	p.gaps(proof.Gaps)

	unclean := newTable("stream", "node", "ended_about", "last_seq")
	for _, s := range proof.Unclean {
		unclean.add(text(s.ID), text(s.Node), moment(s.WatermarkUS), number(s.Verified.Seq))
	}
	p.section("Unclean endings. Requests in flight at the time have no record:", unclean)
	waivers := newTable("stream", "time", "actor", "reason")
	for _, w := range proof.Waivers {
		waivers.add(text(w.Stream), moment(w.TimeUS), text(w.Actor), text(w.Reason))
	}
	p.section("Waivers:", waivers)
	for _, g := range proof.Waived {
		p.line("  waived: %s", describe(g))
	}
	if proof.DeadLetters+proof.Quarantined > 0 {
		p.line("\n%s and %s: see `tollbook deadletters list`.", human.Count(proof.DeadLetters, "dead letter"), human.Count(proof.Quarantined, "quarantined record"))
	}
}

// gaps names each gap, and then what to do about them.
func (p page) gaps(gaps []consumers.Gap) {
	for _, g := range gaps {
		p.line("  %s", describe(g))
	}
	mayBeLate := []consumers.Cause{consumers.Silent, consumers.Missing, consumers.MissingSeal}
	if slices.ContainsFunc(gaps, func(g consumers.Gap) bool { return slices.Contains(mayBeLate, g.Cause) }) {
		p.line("Check that Kafka, a consumer and the node all run and have room on disk, so that its spool is delivered; or run an unfinished import again.")
	}
	if slices.ContainsFunc(gaps, func(g consumers.Gap) bool { return g.Stream != "" }) {
		p.line("To accept a loss: tollbook streams waive STREAM --reason \"...\"")
	}
}

func describe(g consumers.Gap) string {
	if g.Stream == "" {
		return fmt.Sprintf("%s: %s", g.Cause, printable(g.Detail))
	}
	where := "stream " + printable(g.Stream)
	if g.Node != "" {
		where += " (node " + printable(g.Node) + ")"
	}
	switch {
	case g.FromSeq == 0:
	case g.ToSeq == g.FromSeq:
		where += fmt.Sprintf(", seq %s", number(g.FromSeq))
	case g.ToSeq > g.FromSeq:
		where += fmt.Sprintf(", seq %s to %s", number(g.FromSeq), number(g.ToSeq))
	default:
		where += fmt.Sprintf(", from seq %s", number(g.FromSeq))
	}
	return fmt.Sprintf("%s: %s: %s", g.Cause, where, printable(g.Detail))
}
