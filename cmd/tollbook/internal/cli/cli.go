// Package cli is the tollbook command: its flags, its output and its exit codes.
//
// A command holds no rules of its own. Most call the admin API and print its answer, and
// are declared with [apiCommand]. Results go to standard output, and all else to standard error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/sqlrows"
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
	os.Exit(run(ctx))
}

// abortOnCrash makes a panic or a fatal error end the process with SIGABRT. Go
// would exit with 2, which is [exitUsage], and systemd does not restart after that.
func abortOnCrash() {
	debug.SetTraceback("crash")
	if os.Getenv("GOTRACEBACK") == "crash" { // the operator has asked for a core dump
		return
	}
	// A core dump would hold keys and tokens, and delay the restart. Linux ignores
	// a limit of 0 when it pipes dumps to a program, but honours a limit of 1.
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_CORE, &limit) == nil {
		limit.Cur = min(1, limit.Max)
		_ = syscall.Setrlimit(syscall.RLIMIT_CORE, &limit) // a limit within the maximum is never refused
	}
}

// Commands returns the tree of commands, for the manual and its tests to read.
func Commands() *cobra.Command { return rootCommand(new(connector), new(printer), new(logSettings)) }

func rootCommand(conn *connector, out *printer, log *logSettings) *cobra.Command {
	root := group("tollbook", "API quota enforcement whose books balance",
		demoCommand(out, log), initCommand(out), serveCommand(conn, out, log), doctorCommand(conn, out, log), simulateCommand(out),
		replayCommand(conn, out), importCommand(conn, out), eventsCommand(conn, out), backupCommand(conn), restoreCommand(conn, out, log),
		usageCommand(conn), historyCommand(conn), verifyCommand(conn), streamsCommand(conn), deadLettersCommand(conn), shardsCommand(conn), topicCommand(out),
		billCommand(conn, out), balanceCommand(conn), searchCommand(conn), reconcileCommand(conn, out), webhooksCommand(conn),
		applyCommand(conn, out), rulesCommand(conn), rolloutsCommand(conn), enforceCommand(conn), fleetCommand(conn), nodesCommand(conn), rightsCommand(conn),
		tenantsCommand(conn), keysCommand(conn, out), tokensCommand(conn), portalCommand(conn), auditCommand(conn))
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
	conn.addFlags(root.PersistentFlags())
	out.addFlags(root.PersistentFlags())
	log.addFlags(root.PersistentFlags())
	completeChoices(root)
	return root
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

// run executes the command line, reports any error, and returns the exit code.
func run(ctx context.Context) int {
	out, log := &printer{stdout: os.Stdout, stderr: os.Stderr}, &logSettings{stderr: os.Stderr}
	conn := &connector{out: out, log: log}
	root := rootCommand(conn, out, log)
	parsed := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(flagsFromEnvironment(cmd.Flags()), cmd.ValidateRequiredFlags(), conn.readFlags(cmd.Flags()))
		parsed = err == nil
		return err
	}
	root.SetOut(out.stdout)

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil, errors.Is(err, syscall.EPIPE) && is[outputError](err):
		return 0
	case !parsed:
		out.say("tollbook: %v\nRun `%s --help` for usage.", err, cmd.CommandPath())
		return exitUsage
	case ctx.Err() != nil && errors.Is(err, context.Cause(ctx)), errors.Is(err, context.Canceled):
		out.say("tollbook: interrupted")
		return exitFailed
	case log.format.value == "json":
		log.logger(slog.LevelError).Error("tollbook failed", "error", err)
	default:
		out.say("tollbook: %v", err)
	}
	return exitCode(err)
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

var errIncomplete = exitError{exitIncomplete, errors.New("the books are incomplete")}

// incompleteUnless returns [errIncomplete], or nil for complete books.
func incompleteUnless(complete bool) error {
	if complete {
		return nil
	}
	return errIncomplete
}

func exitCode(err error) int {
	if e, ok := errors.AsType[exitError](err); ok {
		return e.code
	}
	if client.HasType(err, api.ProblemRestored) { // nothing is issued until the last numbers are confirmed
		return exitIncomplete
	}
	if hasStatus(err, http.StatusBadRequest, http.StatusUnprocessableEntity) {
		return exitUsage
	}
	if is[*config.Error](err) || is[rules.Problems](err) || is[sqlrows.InvalidError](err) || is[store.Conflicts](err) || errors.Is(err, server.ErrOptions) ||
		errors.Is(err, books.ErrBadQuery) || errors.Is(err, billing.ErrInvalid) {
		return exitUsage
	}
	return exitFailed
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
