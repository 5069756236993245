package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/demo"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
)

func demoCommand(out *printer, log *logSettings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run tollbook on made-up traffic, and print links to its portal",
		Long: `Run tollbook on made-up traffic, and print links to its portal.

Three tenants of three tiers call a toy API, and overload it for the first 15 s of every
5 minutes. It also sells a model's tokens, and seats and storage that come as events. A fourth
tenant pays first: it runs out of credit, gets 402, and tops up each minute. Last month has
been invoiced. The books are in a scratch directory, whatever --data says, and are thrown
away at the end.`,
		Example: `  tollbook demo
  tollbook demo --for 5m --admin 127.0.0.1:8081 --portal 127.0.0.1:8082`,
		Args: cobra.NoArgs,
	}
	var opts server.Options
	length := cmd.Flags().Duration("for", time.Hour, "how long to run")
	cmd.Flags().StringVar(&opts.Listen, "listen", "127.0.0.1:0", "the gateway's `address`; port 0 takes a free one")
	cmd.Flags().StringVar(&opts.Admin, "admin", "127.0.0.1:0", "the `address` of the admin's portal and the API")
	// Each listener has its own cookie, so one browser can be a tenant and the admin at once.
	cmd.Flags().StringVar(&opts.Portal, "portal", "127.0.0.1:0", "the `address` of the tenants' portal")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *length <= 0 || *length > signin.MaxLinkLife {
			return usageError("--for takes a duration of up to 24h, such as 10m")
		}
		opts.Logger, opts.Progress = log.logger(slog.LevelWarn), out.stderr
		return runDemo(cmd.Context(), out, opts, *length)
	}
	return cmd
}

func runDemo(ctx context.Context, out *printer, opts server.Options, length time.Duration) (err error) {
	if opts.Dir, err = os.MkdirTemp("", "tollbook-demo-"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(opts.Dir) }()
	now := time.Now()
	file, err := demo.Config(now)
	if err != nil {
		return err
	}
	if opts.Config, _, err = config.Parse("demo.yaml", file); err != nil {
		return err
	}
	toy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer func() { _ = toy.Close() }()
	go func() { _ = http.Serve(toy, http.HandlerFunc(demo.Upstream)) }() // until the listener closes

	opts.Upstream, opts.Issuer = "http://"+toy.Addr().String(), "Example Orders Ltd"
	opts.Roles = []server.Role{server.Gateway, server.Consumer, server.Control}
	s, err := server.Start(ctx, opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	c, err := client.New(s.Address.Admin, s.Token)
	if err != nil {
		return err
	}
	if err := invoiceDemoMonth(ctx, c, now); err != nil {
		return fmt.Errorf("making last month's invoices: %w", err)
	}
	if err := showDemo(ctx, out, s, opts.Dir, length); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, length)
	defer cancel()
	var traffic sync.WaitGroup
	traffic.Go(func() { demo.Traffic(ctx, s.Address.Gateway) })
	traffic.Go(func() {
		demo.Prepay(ctx, s.Address.Gateway, func(number int) {
			grant := api.NewGrant{ID: fmt.Sprint("PAY-", number), Amount: demo.TopUp, Currency: "USD"}
			request := client.Request{Method: http.MethodPost, Path: client.Path("/tenants/%s/grants", demo.Prepaid.ID), Body: client.JSON(&grant)}
			if _, err := client.Call[api.GrantReceipt](ctx, c, request); err != nil && ctx.Err() == nil {
				opts.Logger.Warn("the demo's top-up failed", "error", err)
			}
		})
	})
	select {
	case err = <-s.Failed():
		cancel()
	case <-ctx.Done():
	}
	traffic.Wait()
	return err
}

func invoiceDemoMonth(ctx context.Context, c *client.Client, now time.Time) error {
	log := upload{part: api.LogPart, paths: []string{"-"}, stdin: bytes.NewReader(demo.Log(now))}
	summary, err := sendUpload[api.Summary](ctx, c, client.Request{Path: "/imports"}, log, new(progress))
	if err == nil {
		err = summaryFailure(summary)
	}
	if err == nil {
		_, err = client.Call[api.Accepted](ctx, c, client.Request{Method: http.MethodPost, Path: "/events", Body: bytes.NewReader(demo.Events(now))})
	}
	if err != nil {
		return err
	}
	path := client.Path("/periods/%s/close", demo.LastMonth(now).Format("2006-01"))
	_, err = client.Call[billing.Result](ctx, c, client.Request{Method: http.MethodPost, Path: path})
	return err
}

// demoLinks is what the demo prints.
type demoLinks struct {
	Admin   string            `json:"admin"`
	Tenants map[string]string `json:"tenants"`
	Gateway string            `json:"gateway"`
	Data    string            `json:"data"`
}

func showDemo(ctx context.Context, out *printer, s *server.Server, dir string, length time.Duration) (err error) {
	links, t := demoLinks{Tenants: map[string]string{}, Gateway: s.Address.Gateway, Data: dir}, newTable("as", "link")
	if links.Admin, err = s.PortalLink(ctx, "", signin.MaxLinkLife); err != nil {
		return err
	}
	t.add(text("admin"), text(links.Admin))
	for _, tenant := range slices.Concat(demo.Tenants, []demo.Tenant{demo.Prepaid}) {
		if links.Tenants[tenant.ID], err = s.PortalLink(ctx, tenant.ID, signin.MaxLinkLife); err != nil {
			return err
		}
		t.add(text(tenant.ID), text(links.Tenants[tenant.ID]))
	}
	free := demo.Tenants[len(demo.Tenants)-1]
	return show(out, links, view{rows: t, text: func(p page) {
		p.line("tollbook is in front of a toy API, which three tenants are about to overload for 15 s.")
		p.line("\nThe portal as %s, whose free tier is shed first:\n  %s", free.Name, links.Tenants[free.ID])
		p.line("\nThe portal as %s, whose prepaid balance runs out and is topped up each minute:\n  %s", demo.Prepaid.Name, links.Tenants[demo.Prepaid.ID])
		p.line("\nThe portal as the admin, with rules, invoices and nodes:\n  %s", links.Admin)
		p.line("\nIn another terminal:\n  curl -i -H 'X-Api-Key: %s' %s/v1/orders", free.Key(), links.Gateway)
		p.line("  tollbook usage --data %s", dir)
		p.line("  tollbook balance show --tenant %s --data %s", demo.Prepaid.ID, dir)
		p.line("\nIt runs until %s, or Ctrl-C.", time.Now().Add(length).Format("15:04"))
	}})
}
