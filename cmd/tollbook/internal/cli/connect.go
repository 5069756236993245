package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tollbook/tollbook/billing/stripe"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/loop"
)

// connector finds the admin API: at the server that --server names, at the one that
// runs on the data directory, or at one that it starts there for the length of the command.
type connector struct {
	data, server, token string
	dataGiven           bool
	caFile              string
	trust               tls.Config

	// stripe and beforeOwnServerStops are for a server that the command starts. Either may be nil.
	stripe               *stripe.Account
	beforeOwnServerStops func(context.Context, *client.Client) error

	out *printer
	log *logSettings
}

func (conn *connector) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&conn.data, "data", "tollbook-data", "the data `directory`")
	flags.StringVar(&conn.server, "server", "", "the admin `URL` of a running server, in place of --data")
	flags.StringVar(&conn.token, "token", "", "the API token; by default TOLLBOOK_ADMIN_TOKEN, or the one in the data directory")
	flags.StringVar(&conn.caFile, "tls-ca", "", "a PEM `file` with the authorities to trust for --server, --control and allocators (default the system's)")
	flags.StringVar(&conn.trust.ServerName, "tls-server-name", "", "the `name` to expect in their certificates (default each URL's host)")
}

// readFlags completes the connector once the flags have their values.
func (conn *connector) readFlags(flags *pflag.FlagSet) error {
	conn.dataGiven = flags.Changed("data")
	if err := address.LoadTLSFiles(&conn.trust, conn.caFile, "", ""); err != nil {
		return fmt.Errorf("--tls-%w", err) // err begins with "ca: "
	}
	return nil
}

// onBooks makes cmd run work on books that exist already. A mistyped --data would
// otherwise create empty books, whose totals would look like an answer.
func (conn *connector) onBooks(cmd *cobra.Command, work func(ctx context.Context, c *client.Client, args []string) error) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if conn.server == "" && embedded.Unused(conn.data) {
			return usageError("there is no data directory of tollbook's at %s; name one with --data, or a running server with --server", conn.data)
		}
		return conn.withClient(cmd.Context(), func(c *client.Client) error { return work(cmd.Context(), c, args) })
	}
	return cmd
}

// withClient calls work with a client of the API. It creates the data directory if need be.
func (conn *connector) withClient(ctx context.Context, work func(*client.Client) error) (err error) {
	url, token, trust := conn.server, cmp.Or(conn.token, os.Getenv("TOLLBOOK_ADMIN_TOKEN")), &conn.trust
	var afterWork func(context.Context, *client.Client) error
	if url == "" {
		own, running, startErr := startOrFind(ctx, conn.out, server.Options{
			Dir: conn.data, Roles: []server.Role{server.Consumer, server.Control}, Temporary: true, Admin: "127.0.0.1:0", Stripe: conn.stripe,
			AdminToken: os.Getenv("TOLLBOOK_ADMIN_TOKEN"), Logger: conn.log.logger(slog.LevelWarn), Progress: conn.out.stderr,
		})
		if startErr != nil {
			return startErr
		}
		url, trust = running.Admin, running.TLS()
		if own != nil {
			defer func() { err = errors.Join(err, own.Close()) }()
			url, token, afterWork = own.Address.Admin, cmp.Or(conn.token, own.Token), conn.beforeOwnServerStops
		}
	}
	// The data directory's token is sent to a --server only if the user gave --data too.
	if token == "" && (conn.server == "" || conn.dataGiven) {
		token, _ = server.FindToken(conn.data)
	}
	if token == "" {
		return usageError("the server needs a token; set TOLLBOOK_TOKEN or TOLLBOOK_ADMIN_TOKEN")
	}
	c, err := client.NewTransport(trust).New(url, token)
	if err != nil {
		return usageError("--server: %w", err)
	}
	if err = work(c); afterWork != nil && ctx.Err() == nil { // a close that fails for some tenants has invoiced the others
		err = errors.Join(err, afterWork(ctx, c))
	}
	return err
}

// busyFor is how long a command waits for another to be done with the data directory.
const busyFor = time.Minute

// startOrFind returns either a server that it started, or the address of one
// that was running. While another command has the directory to itself, it waits.
func startOrFind(ctx context.Context, out *printer, opts server.Options) (_ *server.Server, none server.Address, _ error) {
	const poll = 100 * time.Millisecond
	for waited := time.Duration(0); ; waited += poll {
		s, err := server.Start(ctx, opts)
		if !errors.Is(err, embedded.ErrLocked) {
			return s, none, err
		}
		if running, err := server.FindAddress(opts.Dir); err == nil {
			return nil, running, nil
		}
		if waited == 3*time.Second {
			out.say("Waiting for another tollbook command to be done with %s.", opts.Dir)
		}
		if waited >= busyFor {
			return nil, none, fmt.Errorf("%w; with `tollbook serve` running on it, commands can share it", err)
		}
		if !loop.Pause(ctx, poll, nil) {
			return nil, none, ctx.Err()
		}
	}
}
