package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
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
	cmd.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		proof, err := client.Get[consumers.Proof](ctx, c, "/v1/verify", values())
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
		p.line("%s: %s of %s, %s.", verdict, count(proof.Records, "record"), count(proof.Streams, "stream"), span)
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
		p.line("\n%s and %s: see `tollbook deadletters list`.", count(proof.DeadLetters, "dead letter"), count(proof.Quarantined, "quarantined record"))
	}
}

// gaps names each gap, and then what to do about them.
func (p page) gaps(gaps []consumers.Gap) {
	for _, g := range gaps {
		p.line("  %s", describe(g))
	}
	mayBeLate := []consumers.Cause{consumers.Silent, consumers.Missing, consumers.MissingSeal}
	if slices.ContainsFunc(gaps, func(g consumers.Gap) bool { return slices.Contains(mayBeLate, g.Cause) }) {
		p.line("Check that Kafka, a consumer and the node all run, so that its spool is delivered; or run an unfinished import again.")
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

func (a *app) streamsCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the streams, and how far each is verified", Args: cobra.NoArgs,
		Example: `  tollbook streams list --format json`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := client.Get[api.StreamList](ctx, c, "/v1/streams", nil)
			if err != nil {
				return err
			}
			t := newTable("stream", "kind", "node", "state", "from", "watermark", "verified_seq", "pending_seals", "unrecorded", "refused", "unknown")
			for _, s := range result.Streams {
				t.add(text(s.ID), text(s.Kind), text(s.Node), text(streamState(s)), moment(s.FromUS), moment(s.WatermarkUS),
					number(s.Verified.Seq), number(s.PendingSeals), number(s.Unrecorded), number(s.Refused), number(s.Unknown))
			}
			return show(a, result, t, listing(t, "No stream has registered."))
		}),
	}
	var why api.WaiverRequest
	waive := &cobra.Command{
		Use: "waive STREAM --reason TEXT", Short: "Accept what a stream has lost, so that proofs stop waiting for it", Args: cobra.ExactArgs(1),
		Example: `  tollbook streams waive 01b95714be2da13d --reason "gw-3 lost its disk"`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			w, err := client.Call[consumers.Waiver](ctx, c, client.Request{
				Method: http.MethodPost, Path: "/v1/streams/" + url.PathEscape(args[0]) + "/waive", Body: client.JSON(why),
			})
			if err != nil {
				return err
			}
			t := newTable("stream", "time", "actor", "reason", "through_seq")
			t.add(text(w.Stream), moment(w.TimeUS), text(w.Actor), text(w.Reason), number(w.ThroughSeq))
			return show(a, w, t, func(p page) {
				p.line("Waived stream %s through seq %s. Every proof that it touches will show this.", w.Stream, number(w.ThroughSeq))
			})
		}),
	}
	waive.Flags().StringVar(&why.Reason, "reason", "", "why, for the audit trail and the reports")
	_ = waive.MarkFlagRequired("reason") // it fails only for a flag that does not exist
	return group("streams", "List and waive the streams that proofs wait for", list, waive)
}

func streamState(s consumers.StreamState) string {
	state := "open"
	if s.Unclean {
		state = "unclean"
	} else if s.Ended {
		state = "ended"
	}
	if s.Waived {
		state += ", waived"
	}
	return state
}

func (a *app) deadLettersCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the dead letters, each with its cause", Args: cobra.NoArgs,
		Example: `  tollbook deadletters list --limit 10`,
	}
	q := query{}
	pageFlags(list, q)
	list.RunE = a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.DeadLetterPage](ctx, c, "/v1/deadletters", q.values())
		if err != nil {
			return err
		}
		t := newTable("id", "time", "topic", "partition", "offset", "size", "cause")
		for _, d := range result.DeadLetters {
			t.add(text(d.ID), moment(d.TimeUS), text(d.Topic), number(int(d.Partition)), number(d.Offset), number(d.Size), text(d.Cause))
		}
		defer a.sayNext(result.Next)
		return show(a, result, t, listing(t, "No dead letters."))
	})
	redrive := &cobra.Command{
		Use: "redrive", Short: "Decode the dead letters again, as after an upgrade", Args: cobra.NoArgs,
		Example: `  tollbook deadletters redrive`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := client.Call[api.Redriven](ctx, c, client.Request{Method: http.MethodPost, Path: "/v1/deadletters/redrive"})
			if err != nil {
				return err
			}
			t := newTable("redriven", "remaining")
			t.add(number(result.Redriven), number(result.Remaining))
			return show(a, result, t, func(p page) { p.table(t) })
		}),
	}
	return group("deadletters", "List and redrive messages that could not be counted", list, redrive)
}
