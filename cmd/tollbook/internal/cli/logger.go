package cli

import (
	"io"
	"log/slog"

	"github.com/spf13/pflag"
)

// logSettings is the flags of tollbook's own log.
type logSettings struct {
	format, level choice
	stderr        io.Writer
}

func (log *logSettings) addFlags(flags *pflag.FlagSet) {
	log.format, log.level = choice{"text", []string{"text", "json"}}, choice{"", []string{"debug", "info", "warn", "error"}}
	flags.Var(&log.format, "log-format", "how to write tollbook's own log, on standard error")
	flags.Var(&log.level, "log-level", "the least that is logged (default info for serve, and otherwise warn)")
}

// logger logs from level up, unless --log-level says otherwise.
func (log *logSettings) logger(level slog.Level) *slog.Logger {
	if log.level.value != "" {
		_ = level.UnmarshalText([]byte(log.level.value)) // the flag takes only slog's names
	}
	opts := &slog.HandlerOptions{Level: level}
	if log.format.value == "json" {
		return slog.New(slog.NewJSONHandler(log.stderr, opts))
	}
	return slog.New(slog.NewTextHandler(log.stderr, opts))
}
