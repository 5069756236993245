package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
)

// busyFor is how long a command waits for another to be done with the data directory.
const busyFor = time.Minute

// action is a command's work, given the API and the command's arguments.
type action func(ctx context.Context, c *client.Client, args []string) error

// onBooks runs a command that needs books to exist already. Reading an empty
// set that a typo had made would look like an answer.
func (a *app) onBooks(work action) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if a.server == "" && embedded.Unused(a.data) {
			return usageError("there is no data directory of tollbook's at %s; name one with --data, or a running server with --server", a.data)
		}
		return a.withAPI(cmd.Context(), args, work)
	}
}

// withAPI gives work the server that --server names, or the one that runs on
// the data directory, or one that it starts there for the purpose.
func (a *app) withAPI(ctx context.Context, args []string, work action) error {
	url, token := a.server, cmp.Or(a.token, os.Getenv("TOLLBOOK_ADMIN_TOKEN"))
	var own *server.Server
	trust := &a.trust
	if url == "" {
		var running server.Address
		var err error
		own, running, err = a.startOrFind(ctx, server.Options{
			Dir: a.data, Roles: []server.Role{server.Consumer, server.Control}, Temporary: true, Admin: "127.0.0.1:0",
			AdminToken: os.Getenv("TOLLBOOK_ADMIN_TOKEN"), Logger: a.logger(slog.LevelWarn), Progress: a.stderr,
		})
		if err != nil {
			return err
		}
		url, trust = running.Admin, running.TLS()
	}
	if own != nil {
		url, token = own.Address.Admin, cmp.Or(a.token, own.Token)
	}
	err := a.call(ctx, client.NewTransport(trust), url, token, args, work)
	if own != nil {
		err = errors.Join(err, own.Close())
	}
	return err
}

func (a *app) call(ctx context.Context, via client.Transport, url, token string, args []string, work action) error {
	// The directory's token goes to no other server unless the user paired them.
	if token == "" && (a.server == "" || a.dataGiven) {
		token, _ = server.FindToken(a.data)
	}
	if token == "" {
		return usageError("the server needs a token; set TOLLBOOK_TOKEN or TOLLBOOK_ADMIN_TOKEN")
	}
	c, err := via.New(url, token)
	if err != nil {
		return usageError("--server: %w", err)
	}
	return work(ctx, c, args)
}

// startOrFind returns either a server that it started, or the address of one
// that was running. It waits out a command that has the directory for itself.
func (a *app) startOrFind(ctx context.Context, opts server.Options) (_ *server.Server, none server.Address, _ error) {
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
			a.say("Waiting for another tollbook command to be done with %s.", opts.Dir)
		}
		if waited >= busyFor {
			return nil, none, fmt.Errorf("%w; with `tollbook serve` running on it, commands can share it", err)
		}
		select {
		case <-ctx.Done():
			return nil, none, ctx.Err()
		case <-time.After(poll):
		}
	}
}

func post(path string, reason *string) client.Request {
	return client.Request{Method: http.MethodPost, Path: path, Query: map[string]string{"reason": *reason}}
}

// getRecords reads "usage", "history" or "invoices". A tenant's token is refused on their
// general routes, and --portal lacks them, so a query that names a tenant is then put to that tenant's own.
func getRecords[T any](ctx context.Context, c *client.Client, route string, query map[string]string) (T, error) {
	result, err := client.Get[T](ctx, c, "/"+route, query)
	if tenant := query["tenant"]; tenant != "" && answered(err, http.StatusForbidden, http.StatusNotFound) {
		delete(query, "tenant")
		if own, ownErr := client.Get[T](ctx, c, client.Path("/tenants/%s/"+route, tenant), query); !answered(ownErr, http.StatusForbidden) {
			return own, ownErr
		}
	}
	return result, err
}

func answered(err error, statuses ...int) bool {
	p, ok := errors.AsType[*client.Problem](err)
	return ok && slices.Contains(statuses, p.Status)
}
