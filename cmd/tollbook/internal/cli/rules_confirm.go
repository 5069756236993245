package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/client"
)

// confirming returns a write to a rule that asks before it lets a looser rule disable a tighter one.
// With no terminal to ask at, it goes ahead, and the answer's notices name the rule.
func (w *write) confirming(cmd *cobra.Command, send call[api.Receipt]) call[api.Receipt] {
	yes := cmd.Flags().Bool("yes", false, "do not ask before a looser rule disables a tighter one")
	keep := cmd.Flags().Bool("keep-tighter", false, "change nothing, and fail, if a looser rule would disable a tighter one")
	cmd.MarkFlagsMutuallyExclusive("yes", "keep-tighter")
	return func(ctx context.Context, c *client.Client, args []string) (api.Receipt, error) {
		set := func(name, value string) { w.query[name] = func() string { return value } }
		if *keep {
			set("confirm", store.NothingDisabled)
		}
		if *yes || *keep || w.query["dry_run"]() != "" {
			return send(ctx, c, args)
		}
		answers := terminalOf(cmd)
		if answers == nil {
			return send(ctx, c, args)
		}
		defer func() { _ = answers.Close() }()
		set("dry_run", "true")
		preview, err := send(ctx, c, args)
		if err != nil {
			return preview, err
		}
		set("dry_run", "")
		set("confirm", store.Confirmation(preview.Disables))
		if len(preview.Disables) > 0 {
			_, _ = fmt.Fprintf(cmd.ErrOrStderr(), "%s\nGo ahead? [y/N] ", strings.Join(labelled("warning", preview.Notices), "\n"))
			if !saysYes(ctx, answers) {
				return preview, errors.New("nothing was changed")
			}
		}
		return send(ctx, c, args)
	}
}

// terminalOf returns where a person can type an answer, or nil. Standard input may be a rule that was piped in.
func terminalOf(cmd *cobra.Command) io.ReadCloser {
	if in, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(in.Fd())) {
		return io.NopCloser(in)
	}
	if out, ok := cmd.ErrOrStderr().(*os.File); ok && term.IsTerminal(int(out.Fd())) {
		if tty, err := os.Open("/dev/tty"); err == nil {
			return tty
		}
	}
	return nil
}

// saysYes reads one answer. Ctrl-C, which ends ctx, is a no.
func saysYes(ctx context.Context, answers io.Reader) bool {
	typed := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(answers).ReadString('\n') // the end of input is a no
		typed <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-typed:
		return answer == "y" || answer == "yes"
	case <-ctx.Done():
		return false
	}
}
