package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/doctor"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/events"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/producer"
)

func serveCommand(conn *connector, out *printer, log *logSettings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the gateway, the pipeline and the API",
		Example: `  tollbook serve --upstream http://127.0.0.1:9000
  tollbook serve --config tollbook.yaml --listen :8080
  tollbook serve --roles gateway --kafka kafka:9092 --control http://control:8081
  tollbook serve --roles allocator --postgres DSN --clickhouse DSN --admin :8081`,
	}
	opts := serverFlags(cmd, conn, out, log)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return serve(cmd.Context(), out, *opts) }
	return cmd
}

func serve(ctx context.Context, out *printer, opts server.Options) error {
	s, other, err := startOrFind(ctx, out, opts)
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

// serverFlags adds the flags that describe a server. The options are complete by the time that cmd runs.
func serverFlags(cmd *cobra.Command, conn *connector, out *printer, log *logSettings) *server.Options {
	opts, flags := new(server.Options), cmd.Flags()
	optionFlags(flags, opts)
	configPath := flags.String("config", "", "a config `file`, applied if it has changed")
	roles := flags.StringSlice("roles", []string{"gateway", "consumer", "control"}, "what this process does: gateway, consumer, control, allocator")
	spoolSize, whenFull := size(producer.DefaultMaxBytes), choice{"refuse", []string{"refuse", "serve"}}
	flags.Var(&spoolSize, "spool-size", "the most disk that undelivered requests may take, and as much again for events")
	flags.Var(&whenFull, "spool-full", "with a full spool, answer 503 or serve without records")
	webhookURL := flags.String("webhook-url", "", "the `URL` that the control role tells of closed invoices and filling ceilings")
	// The secret itself has no flag, since other users can read a command line.
	secretFile := flags.String("webhook-secret-file", "", "a `file` with the secret that signs webhooks, in place of TOLLBOOK_WEBHOOK_SECRET")
	stripeAccount := stripeFlags(cmd)
	cmd.Args = cobra.NoArgs
	beforeRun(cmd, func([]string) (err error) {
		if *configPath != "" {
			opts.ConfigName = configName(*configPath)
			if _, opts.Config, err = readConfig(out, *configPath); err != nil {
				return err
			}
		}
		for _, role := range *roles {
			opts.Roles = append(opts.Roles, server.Role(role))
		}
		// Only the control role sends webhooks and invoices. A fleet may give the other roles the same variables.
		if slices.Contains(opts.Roles, server.Control) {
			if opts.Webhook, err = webhookEndpoint(*webhookURL, *secretFile); err != nil {
				return err
			}
			if opts.Stripe, err = stripeAccount(); err != nil {
				return err
			}
		}
		if opts.GracePeriod <= 0 {
			return usageError("--grace-period takes a time above 0, such as 30s")
		}
		if opts.Fleet() && !flags.Changed("drain-delay") {
			opts.DrainDelay = server.FleetDrainDelay
		}
		if whenFull.value == "serve" {
			opts.WhenFull = producer.Serve
		}
		opts.Dir, opts.Trust, opts.SpoolBytes, opts.Logger = conn.data, &conn.trust, int64(spoolSize), log.logger(slog.LevelInfo)
		if log.format.value != "json" {
			opts.Progress = out.stderr
		}
		slog.SetDefault(opts.Logger) // for what libraries log
		return nil
	})
	return opts
}

// optionFlags adds the flags whose values go into the options unchanged.
func optionFlags(flags *pflag.FlagSet, opts *server.Options) {
	flags.StringVar(&opts.Upstream, "upstream", "", "the `URL` to pass requests to, for services that name none")
	flags.StringSliceVar(&opts.UpstreamSecrets, "upstream-secrets", gateway.DefaultSecrets(), "the `variables and files` that upstream_headers may read, besides those that --config names")
	flags.StringVar(&opts.Listen, "listen", "127.0.0.1:8080", "the gateway's `address`")
	flags.StringVar(&opts.Admin, "admin", "127.0.0.1:8081", "the `address` of the API, the portal and the health checks")
	flags.StringVar(&opts.Portal, "portal", "", "an `address` for the public, with only the tenants' pages and API routes")
	flags.StringVar(&opts.PortalURL, "portal-url", "", "the `URL` at which tenants reach the portal, for links (default from --portal)")
	flags.StringVar(&opts.ForwardAuth, "forward-auth", "", "an `address` at which nginx, Caddy and Traefik ask for decisions, and nginx sends outcomes by UDP")
	flags.StringSliceVar(&opts.OutcomeLogs, "outcome-log", nil, "the `files` to which Caddy or Traefik log outcomes")
	flags.StringVar(&opts.Envoy, "envoy", "", "an `address` for Envoy's rate limit and access log services")
	flags.StringVar(&opts.TLSCert, "tls-cert", "", "a PEM `file` with the certificate chain of every listener, read again when it changes")
	flags.StringVar(&opts.TLSKey, "tls-key", "", "a PEM `file` with its key")
	flags.StringSliceVar(&opts.Services, "services", nil, "the `names` of the services that this gateway serves (default all)")
	flags.StringVar(&opts.Kafka, "kafka", "", "Kafka's `brokers`, in place of the embedded one")
	flags.StringVar(&opts.EventsTopic, "events-topic", "", "a Kafka `topic` of yours, from which the control role takes CloudEvents")
	flags.StringVar(&opts.EventsKafka, "events-kafka", "", "the `brokers` of that topic (default those of --kafka)")
	flags.StringVar(&opts.EventsGroup, "events-group", "", "the consumer `group` that reads it (default "+events.DefaultGroup+")")
	flags.StringVar(&opts.ClickHouse, "clickhouse", "", "ClickHouse's `DSN`, in place of the embedded one")
	flags.StringVar(&opts.Postgres, "postgres", "", "PostgreSQL's `DSN`, in place of SQLite")
	flags.StringVar(&opts.Control, "control", "", "the control role's admin `URL`, for a gateway apart from it")
	flags.StringVar(&opts.Node, "node", "", "this node's `name` in records (default the host's name)")
	flags.StringVar(&opts.Region, "region", "", "the region whose limits this gateway or allocator shares")
	flags.DurationVar(&opts.WaitBudget, "wait-budget", allocator.DefaultWaitBudget, "how long a request may wait for an allocator; with 0, only ceilings wait")
	flags.DurationVar(&opts.DrainDelay, "drain-delay", 0, "how long a gateway that is stopping stays open while /readyz says 503 (default "+server.FleetDrainDelay.String()+" in a fleet, else 0)")
	flags.DurationVar(&opts.GracePeriod, "grace-period", server.DefaultGracePeriod, "how long its requests may then take to end")
	flags.StringVar(&opts.Advertise, "advertise", "", "the `URL` at which gateways reach this process's allocator, and control processes each other (default from --admin)")
	flags.StringVar(&opts.AdminToken, "admin-token", "", "the first admin token; prefer its variable (default one generated into the data directory)")
	flags.StringVar(&opts.NodeToken, "node-token", "", "the token that gateways give the control role; prefer its variable")
	flags.StringVar(&opts.Issuer, "issuer", "", "the seller's `name` in exports, and on further lines its address")
}

// webhookEndpoint returns nil if neither a URL nor a secret is given.
func webhookEndpoint(url, secretFile string) (*webhook.Endpoint, error) {
	secret := os.Getenv("TOLLBOOK_WEBHOOK_SECRET")
	if url == "" && secretFile == "" && secret == "" {
		return nil, nil
	}
	if url == "" {
		return nil, usageError("there is a webhook secret, but no --webhook-url")
	}
	if secretFile != "" {
		content, err := readStart(secretFile, 4096)
		if err != nil {
			// The message leaves the path out, in case the user gave the secret in its place.
			return nil, usageError("--webhook-secret-file does not name a file that can be read")
		}
		secret = string(content)
	}
	endpoint, err := webhook.NewEndpoint(url, secret)
	if err != nil {
		return nil, usageError("%w", err)
	}
	return endpoint, nil
}

func doctorCommand(conn *connector, out *printer, log *logSettings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check engines, topics, clocks and disk, and say what to mend",
		Long: `Check engines, topics, clocks and disk, and say what to mend.

Give it the flags and variables that serve gets, on the machine where serve runs.
It changes nothing, and exits 1 if a check fails. A warning alone is no failure.`,
		Example: `  tollbook doctor
  tollbook doctor --roles gateway --kafka kafka:9092 --control http://control:8081`,
	}
	opts := serverFlags(cmd, conn, out, log)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if conn.server != "" {
			return usageError("doctor checks what a server on this machine would use, and takes no --server; `tollbook nodes` asks one")
		}
		findings := doctor.Examine(cmd.Context(), opts)
		if err := cmd.Context().Err(); err != nil {
			return err
		}
		return show(out, diagnosis{findings}, diagnosisView(findings))
	}
	return cmd
}

// diagnosis is the output of doctor.
type diagnosis struct {
	Findings []doctor.Finding `json:"findings"`
}

func diagnosisView(findings []doctor.Finding) view {
	t, statuses := newTable("status", "check", "found", "mend"), map[doctor.Status]int{}
	for _, f := range findings {
		t.add(text(f.Status), text(f.Check), text(f.Found), text(f.Mend))
		statuses[f.Status]++
	}
	v := view{rows: t, text: func(p page) {
		for _, f := range findings {
			p.line("%-4s  %-11s  %s", f.Status, f.Check, printable(f.Found))
			if f.Mend != "" {
				p.line("%19sTo mend: %s", "", printable(f.Mend))
			}
		}
	}}
	if failed := statuses[doctor.Fail]; failed > 0 {
		v.failure = fmt.Errorf("%s failed", human.Count(failed, "check"))
	}
	return v
}
