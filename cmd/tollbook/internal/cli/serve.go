package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/producer"
)

func (a *app) serveCommand() *cobra.Command {
	return a.withServerFlags(a.serve, &cobra.Command{
		Use:   "serve",
		Short: "Run the gateway, the pipeline and the API",
		Example: `  tollbook serve --upstream http://127.0.0.1:9000
  tollbook serve --config tollbook.yaml --listen :8080
  tollbook serve --roles gateway --kafka kafka:9092 --control http://control:8081
  tollbook serve --roles allocator --postgres DSN --clickhouse DSN --admin :8081`,
	})
}

// withServerFlags has cmd run work on the server that its flags describe.
func (a *app) withServerFlags(work func(context.Context, server.Options) error, cmd *cobra.Command) *cobra.Command {
	var opts server.Options
	var configPath string
	var roles []string
	var endpoint func() (*webhook.Endpoint, error)
	spoolSize, whenFull := size(producer.DefaultMaxBytes), choice{"refuse", []string{"refuse", "serve"}}
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if configPath != "" {
			opts.ConfigName = configName(configPath)
			if _, opts.Config, err = a.readConfig(configPath); err != nil {
				return err
			}
		}
		for _, role := range roles {
			opts.Roles = append(opts.Roles, server.Role(role))
		}
		if slices.Contains(opts.Roles, server.Control) { // a fleet may give every role the same variables
			if opts.Webhook, err = endpoint(); err != nil {
				return err
			}
		}
		if whenFull.value == "serve" {
			opts.WhenFull = producer.Serve
		}
		opts.Dir, opts.SpoolBytes, opts.Logger, opts.Progress = a.data, int64(spoolSize), a.logger(slog.LevelInfo), a.stderr
		if a.logFormat.value == "json" {
			opts.Progress = nil
		}
		opts.Trust = &a.trust
		slog.SetDefault(opts.Logger) // for what libraries log
		return work(cmd.Context(), opts)
	}
	flags := cmd.Flags()
	flags.StringVar(&configPath, "config", "", "a config `file`, applied if it has changed")
	flags.StringSliceVar(&roles, "roles", []string{"gateway", "consumer", "control"}, "what this process does: gateway, consumer, control, allocator")
	flags.Var(&spoolSize, "spool-size", "the most disk that undelivered records may take")
	flags.Var(&whenFull, "spool-full", "with a full spool, answer 503 or serve without records")
	optionFlags(flags, &opts)
	endpoint = webhookFlags(cmd)
	return cmd
}

// optionFlags adds the flags that set an option as they are.
func optionFlags(flags *pflag.FlagSet, opts *server.Options) {
	flags.StringVar(&opts.Upstream, "upstream", "", "the `URL` to pass requests to, for services that name none")
	flags.StringVar(&opts.Listen, "listen", "127.0.0.1:8080", "the gateway's `address`")
	flags.StringVar(&opts.Admin, "admin", "127.0.0.1:8081", "the `address` of the API, the portal and the health checks")
	flags.StringVar(&opts.Portal, "portal", "", "an `address` for the public, with only the tenants' pages and API routes")
	flags.StringVar(&opts.PortalURL, "portal-url", "", "the `URL` at which tenants reach the portal, for links (default from --portal)")
	flags.StringVar(&opts.ForwardAuth, "forward-auth", "", "an `address` at which nginx, Caddy and Traefik ask for decisions")
	flags.StringVar(&opts.Envoy, "envoy", "", "an `address` for Envoy's rate limit service")
	flags.StringVar(&opts.TLSCert, "tls-cert", "", "a PEM `file` with the certificate chain of every listener, read again when it changes")
	flags.StringVar(&opts.TLSKey, "tls-key", "", "a PEM `file` with its key")
	flags.StringSliceVar(&opts.Services, "services", nil, "the `names` of the services that this gateway serves (default all)")
	flags.StringVar(&opts.Kafka, "kafka", "", "Kafka's `brokers`, in place of the embedded one")
	flags.StringVar(&opts.ClickHouse, "clickhouse", "", "ClickHouse's `DSN`, in place of the embedded one")
	flags.StringVar(&opts.Postgres, "postgres", "", "PostgreSQL's `DSN`, in place of SQLite")
	flags.StringVar(&opts.Control, "control", "", "the control role's admin `URL`, for a gateway apart from it")
	flags.StringVar(&opts.Node, "node", "", "this node's `name` in records (default the host's name)")
	flags.StringVar(&opts.Region, "region", "", "the region whose limits this gateway or allocator shares")
	flags.DurationVar(&opts.WaitBudget, "wait-budget", allocator.DefaultWaitBudget, "how long a request may wait for an allocator; with 0, only ceilings wait")
	flags.StringVar(&opts.Advertise, "advertise", "", "the `URL` at which gateways reach this process's allocator (default from --admin)")
	flags.StringVar(&opts.AdminToken, "admin-token", "", "the first admin token; prefer its variable (default one generated into the data directory)")
	flags.StringVar(&opts.NodeToken, "node-token", "", "the token that gateways give the control role; prefer its variable")
	flags.StringVar(&opts.Issuer, "issuer", "", "the seller's `name` in exports, and on further lines its address")
}

func (a *app) serve(ctx context.Context, opts server.Options) error {
	s, other, err := a.startOrFind(ctx, opts)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return nil // being stopped while it waits to start is no failure
	}
	if err != nil {
		return err
	}
	if s == nil {
		return fmt.Errorf("another tollbook serves %s already, with its API at %s; stop it, or choose another --data", opts.Dir, other.Admin)
	}
	where := []any{"admin", s.Address.Admin}
	if s.Address.Gateway != "" {
		where = append([]any{"gateway", s.Address.Gateway}, where...)
	}
	if s.Address.Gateway != "" || slices.Contains(opts.Roles, server.Control) {
		where = append(where, "data", opts.Dir)
	}
	if opts.Portal != "" {
		where = append(where, "portal", s.Address.Portal)
	}
	if opts.ForwardAuth != "" {
		where = append(where, "forward_auth", s.Address.ForwardAuth)
	}
	if opts.Envoy != "" {
		where = append(where, "envoy", s.Address.Envoy)
	}
	opts.Logger.Info("ready", where...)
	// Reading a large config leaves garbage that an idle process would keep for minutes.
	debug.FreeOSMemory()
	select {
	case <-ctx.Done():
		opts.Logger.Info("stopping")
	case err = <-s.Failed():
	}
	return errors.Join(err, s.Close())
}
