package cli

import (
	"log/slog"

	"github.com/spf13/pflag"
)

func (a *app) logFlags(flags *pflag.FlagSet) {
	a.logFormat, a.logLevel = choice{"text", []string{"text", "json"}}, choice{"", []string{"debug", "info", "warn", "error"}}
	flags.Var(&a.logFormat, "log-format", "how to write tollbook's own log, on standard error")
	flags.Var(&a.logLevel, "log-level", "the least that is logged (default info for serve, and otherwise warn)")
}

// logger logs from level up, unless --log-level says otherwise.
func (a *app) logger(level slog.Level) *slog.Logger {
	if a.logLevel.value != "" {
		_ = level.UnmarshalText([]byte(a.logLevel.value)) // the flag takes only slog's names
	}
	opts := &slog.HandlerOptions{Level: level}
	if a.logFormat.value == "json" {
		return slog.New(slog.NewJSONHandler(a.stderr, opts))
	}
	return slog.New(slog.NewTextHandler(a.stderr, opts))
}
