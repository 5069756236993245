// Package cli is the tollbook command: its flags, its output and its exit codes.
package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/embedded"
)

// Exit codes.
const (
	exitFailed     = 1
	exitUsage      = 2
	exitIncomplete = 3
)

// Main runs the command with the process's arguments, and exits.
func Main() {
	embedded.RunChild()
	abortOnCrash()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	// Output to a closed pipe must not end the process before it has stopped its engines.
	signal.Ignore(syscall.SIGPIPE)
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// app is the global flags and the standard streams.
type app struct {
	data, server, token string
	dataGiven           bool
	format              choice
	logFormat, logLevel choice
	caFile              string
	trust               tls.Config

	stdin          io.Reader
	stdout, stderr io.Writer
}

// exitError gives an error its exit code.
type exitError struct {
	code int
	error
}

func (e exitError) Unwrap() error { return e.error }

func usageError(format string, args ...any) error {
	return exitError{exitUsage, fmt.Errorf(format, args...)}
}

// Commands returns the tree of commands, for the manual and its tests to read.
func Commands() *cobra.Command { return new(app).rootCommand() }

func (a *app) rootCommand() *cobra.Command {
	a.format = choice{"table", []string{"table", "json", "csv"}}
	root := group("tollbook", "API quota enforcement whose books balance",
		a.demoCommand(), a.initCommand(), a.serveCommand(), a.replayCommand(), a.importCommand(), a.usageCommand(), a.historyCommand(),
		a.verifyCommand(), a.billCommand(), a.reconcileCommand(), a.streamsCommand(), a.deadLettersCommand(), a.simulateCommand(),
		a.applyCommand(), a.rulesCommand(), a.rolloutsCommand(), a.tenantsCommand(), a.keysCommand(), a.tokensCommand(), a.enforceCommand(),
		a.webhooksCommand(), a.portalCommand(), a.nodesCommand(), a.auditCommand(), a.backupCommand(), a.restoreCommand(), a.doctorCommand())
	root.Long = root.Short + `.

Every flag has a variable: --spool-size is TOLLBOOK_SPOOL_SIZE.
Exit codes: 0 done, 1 failed, 2 wrong usage or config, 3 the books are incomplete.`
	root.Example = `  tollbook demo
  tollbook init
  tollbook serve --config tollbook.yaml --upstream http://127.0.0.1:9000
  tollbook completion bash > /etc/bash_completion.d/tollbook`
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	root.SilenceErrors, root.SilenceUsage = true, true
	flags := root.PersistentFlags()
	flags.StringVar(&a.data, "data", "tollbook-data", "the data `directory`")
	flags.StringVar(&a.server, "server", "", "the admin `URL` of a running server, in place of --data")
	flags.StringVar(&a.token, "token", "", "the API token; by default TOLLBOOK_ADMIN_TOKEN, or the one in the data directory")
	flags.Var(&a.format, "format", "how to print results")
	a.logFlags(flags)
	flags.StringVar(&a.caFile, "tls-ca", "", "a PEM `file` with the authorities to trust for --server, --control and allocators (default the system's)")
	flags.StringVar(&a.trust.ServerName, "tls-server-name", "", "the `name` to expect in their certificates (default each URL's host)")
	completeChoices(root)
	return root
}

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	started := false
	root := a.rootCommand()
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(flagsFromEnvironment(cmd.Flags()), cmd.ValidateRequiredFlags())
		if bad := address.LoadTLSFiles(&a.trust, a.caFile, "", ""); bad != nil {
			err = errors.Join(err, fmt.Errorf("--tls-%w", bad)) // it begins "ca: "
		}
		a.dataGiven, started = cmd.Flags().Changed("data"), err == nil
		return err
	}
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil, errors.Is(err, syscall.EPIPE) && is[outputError](err):
		return 0
	case !started:
		a.say("tollbook: %v\nRun `%s --help` for usage.", err, cmd.CommandPath())
		return exitUsage
	case ctx.Err() != nil && errors.Is(err, context.Cause(ctx)), errors.Is(err, context.Canceled):
		a.say("tollbook: interrupted")
		return exitFailed
	}
	if a.logFormat.value == "json" {
		a.logger(slog.LevelError).Error("tollbook failed", "error", err)
	} else {
		a.say("tollbook: %v", err)
	}
	return exitCode(err)
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func exitCode(err error) int {
	if e, ok := errors.AsType[exitError](err); ok {
		return e.code
	}
	if answered(err, http.StatusBadRequest, http.StatusUnprocessableEntity) {
		return exitUsage
	}
	if is[*config.Error](err) || is[rules.Problems](err) || is[store.Refusal](err) || is[store.Conflicts](err) || errors.Is(err, server.ErrOptions) ||
		errors.Is(err, consumers.ErrBadQuery) || errors.Is(err, billing.ErrInvalid) {
		return exitUsage
	}
	return exitFailed
}

// group is a command that only holds others.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, SuggestionsMinimumDistance: 2,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return nil
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return fmt.Errorf("there is no command %q; did you mean %s?", args[0], strings.Join(near, " or "))
			}
			return fmt.Errorf("there is no command %q", args[0])
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}
