package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/client"
)

func (a *app) streamsCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the streams, and how far each is verified", Args: cobra.NoArgs,
		Example: `  tollbook streams list --format json`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := client.Get[api.StreamList](ctx, c, "/streams", nil)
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
		Use: "waive STREAM --reason TEXT", Short: "Accept what a stream has lost, so that proofs stop waiting for it", Args: namesOnly(1),
		Example: `  tollbook streams waive 01b95714be2da13d --reason "gw-3 lost its disk"`,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			w, err := client.Call[consumers.Waiver](ctx, c, client.Request{
				Method: http.MethodPost, Path: client.Path("/streams/%s/waive", args[0]), Body: client.JSON(why),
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
	required(waive, "reason")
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
