package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"os"
	"runtime/debug"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/enforcer/allocator/simulate"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func (a *app) replayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replay LOG...",
		Short: "Show what a config would have done to the traffic in access logs",
		Long: `Show what a config would have done to the traffic in access logs.

The requests go through the whole pipeline in time order, on the log's clock.
The books are thrown away afterwards, unless --data names a new directory.`,
		Example: `  tollbook replay access.log --config tollbook.yaml
  zcat access.log.*.gz | tollbook replay - --data what-if`,
		Args: cobra.MinimumNArgs(1),
	}
	configPath := cmd.Flags().String("config", "", "a config `file`; its rules run in the mode written (default no limits)")
	nodes := cmd.Flags().Int("nodes", 1, "spread the requests at random over a simulated fleet of this many nodes")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *nodes < 1 || *nodes > simulate.MaxNodes {
			return usageError("--nodes takes 1 to %d", simulate.MaxNodes)
		}
		if !a.dataGiven && a.server == "" {
			scratch, err := os.MkdirTemp("", "tollbook-replay-")
			if err != nil {
				return err
			}
			defer func() { _ = os.RemoveAll(scratch) }()
			a.data = scratch
		}
		// This process may hold every caller's counters, and by default its heap
		// would grow to twice what is in use.
		if os.Getenv("GOGC") == "" {
			defer debug.SetGCPercent(debug.SetGCPercent(50))
		}
		return a.sendLogs(cmd.Context(), client.Request{Path: "/replays", Query: map[string]string{"nodes": strconv.Itoa(*nodes)}}, *configPath, args)
	}
	return cmd
}

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import LOG...",
		Short: "Record the requests in access logs as they were served",
		Long: `Record the requests in access logs as they were served, with no enforcement.

A file that is imported again adds only its new lines, even if it was renamed
or gzipped. An import that was interrupted goes on where it stopped.`,
		Example: `  tollbook import /var/log/nginx/access.log* --config tollbook.yaml`,
		Args:    cobra.MinimumNArgs(1),
	}
	configPath := cmd.Flags().String("config", "", "a config `file`, applied if it has changed")
	allowOverlap := cmd.Flags().Bool("allow-overlap", false, "import lines from a time that live traffic or another file covers")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request := client.Request{Path: "/imports", Query: map[string]string{"allow_overlap": strconv.FormatBool(*allowOverlap)}}
		return a.sendLogs(cmd.Context(), request, *configPath, args)
	}
	return cmd
}

func (a *app) sendLogs(ctx context.Context, request client.Request, configPath string, paths []string) (err error) {
	var configFile []byte
	if configPath != "" {
		if configFile, _, err = a.readConfig(configPath); err != nil {
			return err
		}
	}
	total, err := totalSize(paths)
	if err != nil {
		return err
	}
	return a.withAPI(ctx, nil, func(ctx context.Context, c *client.Client, _ []string) error {
		bar := newProgress(a.stderr)
		bar.show(logs.Reading, 0, total)
		body, upload := io.Pipe()
		defer func() { _ = body.Close() }()
		parts := multipart.NewWriter(upload)
		// Nothing waits for this, since it may be stuck on standard input after the server has refused.
		go func() { upload.CloseWithError(a.writeParts(parts, configName(configPath), configFile, paths, bar)) }()

		request.Method, request.Body, request.Header = http.MethodPost, body, map[string]string{"Content-Type": parts.FormDataContentType()}
		summary, err := awaitSummary(ctx, c, request, bar)
		bar.clear()
		if err != nil {
			return err
		}
		return a.showSummary(summary)
	})
}

// totalSize checks that the logs are there, and returns their size, or 0 if one of them is a pipe.
func totalSize(paths []string) (total uint64, err error) {
	known := true
	for _, path := range paths {
		if path == "-" {
			known = false
			continue
		}
		info, err := os.Stat(path)
		if err != nil {
			return 0, usageError("cannot read %s: %w", path, errors.Unwrap(err))
		}
		if info.IsDir() {
			return 0, usageError("%s is a directory; name the logs in it", path)
		}
		total, known = total+uint64(info.Size()), known && info.Mode().IsRegular()
	}
	if !known {
		return 0, nil
	}
	return total, nil
}

func (a *app) writeParts(parts *multipart.Writer, name string, configFile []byte, paths []string, progress io.Writer) error {
	if configFile != nil {
		part, err := parts.CreateFormFile(api.ConfigPart, name)
		if err == nil {
			_, err = part.Write(configFile)
		}
		if err != nil {
			return err
		}
	}
	for _, path := range paths {
		if err := a.writeLog(parts, path, progress); err != nil {
			return err
		}
	}
	return parts.Close()
}

func (a *app) writeLog(parts *multipart.Writer, path string, progress io.Writer) error {
	name, log := "standard input", a.stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		name, log = path, file
	}
	part, err := parts.CreatePart(textproto.MIMEHeader{
		"Content-Disposition": {mime.FormatMediaType("form-data", map[string]string{"name": api.LogPart, "filename": name})},
	})
	if err != nil {
		return err
	}
	_, err = io.Copy(io.MultiWriter(part, progress), log)
	return err
}

func awaitSummary(ctx context.Context, c *client.Client, request client.Request, bar *progress) (*api.Summary, error) {
	response, err := c.Do(ctx, request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	for events := json.NewDecoder(response.Body); ; {
		var e api.Event
		switch err := events.Decode(&e); {
		case err != nil:
			return nil, fmt.Errorf("the server stopped before it was done: %w", err)
		case e.Error != nil:
			return nil, &client.Problem{Status: e.Error.Status, Detail: e.Error.Detail}
		case e.Result != nil:
			return e.Result, nil
		case e.Progress != nil:
			bar.show(e.Progress.Phase, e.Progress.Done, e.Progress.Total)
		}
	}
}

func (a *app) showSummary(s *api.Summary) error {
	for _, skipped := range s.Skipped {
		a.say("%s:%d: skipped: %s", printable(skipped.File), skipped.Line, printable(skipped.Cause))
	}
	if more := s.SkippedLines - uint64(len(s.Skipped)); more > 0 {
		a.say("%s skipped.", human.Count(more, "more line"))
	}
	for _, overlap := range s.Overlaps {
		a.say("warning: %s", printable(overlap.String()))
	}
	for _, warning := range s.Warnings {
		a.say("warning: %s", printable(warning))
	}
	t := newTable("lines", "records", "skipped_lines", "tenants", "complete", "allow", "deny", "shed", "billable_requests", "billable_units", "billable_bytes")
	t.add(number(s.Lines), number(s.Records), number(s.SkippedLines), number(s.Tenants), text(strconv.FormatBool(s.Complete)),
		number(s.Verdicts.Allow), number(s.Verdicts.Deny), number(s.Verdicts.Shed), number(s.Billable.Requests), number(s.Billable.Units), number(s.Billable.Bytes))
	switch err := show(a, s, t, func(p page) { p.summary(s) }); {
	case err != nil:
		return err
	case s.Reconciliation != nil:
		return tieOut(s.Reconciliation)
	case !s.Complete:
		return errIncomplete
	}
	return nil
}

func (p page) summary(s *api.Summary) {
	lines := fmt.Sprintf("%s, of which %s skipped", number(s.Lines), number(s.SkippedLines))
	for _, other := range []struct {
		n    uint64
		what string
	}{{s.AlreadyImported, "imported before"}, {s.Exempt, "to exempt routes"}, {s.OtherLines, "not requests"}} {
		if other.n > 0 {
			lines += fmt.Sprintf(", %s %s", number(other.n), other.what)
		}
	}
	p.line("Lines:     %s", lines)
	p.line("Recorded:  %s of %s: %s allowed, %s denied, %s shed", human.Count(s.Records, "request"), human.Count(s.Tenants, "tenant"),
		number(s.Verdicts.Allow), number(s.Verdicts.Deny), number(s.Verdicts.Shed))
	p.line("Billable:  %s, %s, %s", human.Count(s.Billable.Requests, "request"), human.Count(s.Billable.Units, "unit"), human.Count(s.Billable.Bytes, "byte"))

	byLimit := func(refusals []logs.Refusal) *table {
		t := newTable("scope", "policy", "requests")
		for _, r := range refusals {
			t.add(text(r.Scope), text(r.Policy), number(r.Requests))
		}
		return t
	}
	p.section("Refused by:", byLimit(s.Refusals))
	p.section("Shadow rules would have refused:", byLimit(s.Shadow))
	refused := newTable("tenant", "scope", "policy", "requests")
	for _, r := range s.MostRefused {
		refused.add(text(r.Get("tenant")), text(r.Get("scope")), text(r.Get("policy")), number(r.Deny+r.Shed))
	}
	p.section("Refused most:", refused)

	p.line("")
	switch {
	case s.Reconciliation != nil:
		p.reconciliation(s.Reconciliation)
	case s.Complete:
		p.line("Complete: the warehouse holds every record of the time that these logs cover.")
	default:
		p.line("INCOMPLETE in the time that these logs cover:")
		p.gaps(s.Gaps)
	}
}
