package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

// objectKind makes the commands that every kind of versioned object has. V is the object as the API shows it.
type objectKind[V any] struct {
	conn    *connector
	noun    string
	sample  string // an id for examples
	columns []string
	row     func(V) (api.State, []cell)
}

// path has a %s for the object's id.
func (o objectKind[V]) path() string { return "/" + o.noun + "s/%s" }

func (o objectKind[V]) example(words string) string {
	return "  tollbook " + o.noun + "s " + strings.ReplaceAll(words, "ID", o.sample)
}

func (o objectKind[V]) table(views ...V) *table {
	t := newTable(slices.Concat([]string{"id", "version"}, o.columns, []string{"propagation"})...)
	for _, v := range views {
		s, cells := o.row(v)
		t.add(slices.Concat([]cell{text(s.RuleID + s.ID), number(s.Version)}, cells, []cell{propagationText(s)})...)
	}
	return t
}

// list makes each of filters a flag.
func (o objectKind[V]) list(filters ...string) *cobra.Command { return o.listBy(query{}, filters...) }

// listBy is list with a query to which the caller may add flags of its own.
func (o objectKind[V]) listBy(q query, filters ...string) *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Short: "List " + o.noun + "s by id", Args: cobra.NoArgs,
		Example: o.example("list --limit 20"),
	}
	for _, name := range filters {
		value := q.flag(cmd, name, "only those whose "+name+" is this `name`")
		beforeRun(cmd, func([]string) error {
			if cmd.Flags().Changed(name) && *value == "" { // an unset variable must not list them all
				return usageError("--%s is empty; leave it out to list every %s", name, o.noun)
			}
			return nil
		})
	}
	return apiCommand(o.conn, cmd, get[api.Page[V]]("/"+o.noun+"s", pageFlags(cmd, q)), func(result api.Page[V]) view {
		ifEmpty := "There are no " + o.noun + "s."
		for name, value := range q.values() {
			if value != "" && name != "limit" {
				ifEmpty = "No " + o.noun + " matches."
			}
		}
		return view{rows: o.table(result.Items...), ifEmpty: ifEmpty, next: result.Next}
	})
}

func (o objectKind[V]) get() *cobra.Command {
	return apiCommand(o.conn, &cobra.Command{
		Use: "get ID", Short: "Show a " + o.noun + "; with --format json, all of it, as put takes it", Args: namesOnly(1),
		Example: o.example("get ID --format json"),
	}, get[V](o.path(), nil), func(v V) view { return view{rows: o.table(v)} })
}

func (o objectKind[V]) put() *cobra.Command {
	cmd := &cobra.Command{
		Use: "put ID FILE", Short: "Create or replace a " + o.noun + " from a JSON file, or - for standard input", Args: namesOnly(2),
		Example: o.example("put ID ID.json"),
		Long: "Create or replace a " + o.noun + ` from a JSON file, or - for standard input.

A file that came from "get --format json" replaces only the version that it was read at.`,
	}
	w := writeFlags(cmd, true)
	put := o.change(cmd, w, http.MethodPut, "", true)
	beforeRun(cmd, func(args []string) (err error) {
		w.body, err = readObject(args[1], cmd.InOrStdin())
		var read api.State
		if json.Unmarshal(w.body, &read) == nil && read.RuleID+read.ID == args[0] && read.Version > 0 && w.version == -1 {
			w.version = int64(read.Version)
		}
		return err
	})
	return apiCommand(o.conn, cmd, func(ctx context.Context, c *client.Client, args []string) (api.Receipt, error) {
		return put(ctx, c, args[:1]) // the file is no part of the path
	}, receiptView)
}

// readObject reads one byte past the API's limit, so that the server refuses a longer file and states the limit.
func readObject(path string, stdin io.Reader) (body []byte, err error) {
	const mark = "\uFEFF" // a byte-order mark would hide the version that the file was read at
	const most = api.MaxObjectBytes + 1 + int64(len(mark))
	if path == "-" {
		body, err = io.ReadAll(io.LimitReader(stdin, most))
	} else {
		body, err = readStart(path, most)
	}
	if err != nil {
		return nil, usageError("%w", err)
	}
	return bytes.TrimPrefix(body, []byte(mark)), nil
}

func (o objectKind[V]) delete() *cobra.Command {
	cmd := &cobra.Command{
		Use: "delete ID", Short: "Delete a " + o.noun, Args: namesOnly(1),
		Example: o.example(`delete ID --reason "no longer needed"`),
	}
	w := writeFlags(cmd, true)
	return apiCommand(o.conn, cmd, o.change(cmd, w, http.MethodDelete, "", false), receiptView)
}

func (o objectKind[V]) rollBack() *cobra.Command {
	cmd := &cobra.Command{
		Use: "rollback ID --to VERSION", Short: "Make an earlier version of a " + o.noun + " its next", Args: namesOnly(1),
		Example: o.example("rollback ID --to 3"),
	}
	w, to := writeFlags(cmd, true), cmd.Flags().Uint64("to", 0, "the `version` to go back to")
	required(cmd, "to")
	w.query["to"] = func() string { return strconv.FormatUint(*to, 10) }
	return apiCommand(o.conn, cmd, o.change(cmd, w, http.MethodPost, "/rollback", true), receiptView)
}

func (o objectKind[V]) versions() *cobra.Command {
	cmd := &cobra.Command{
		Use: "versions ID", Short: "List a " + o.noun + "'s versions, newest first", Args: namesOnly(1),
		Example: o.example("versions ID"),
	}
	return apiCommand(o.conn, cmd, get[api.VersionPage[V]](o.path()+"/versions", pageFlags(cmd, query{})), func(result api.VersionPage[V]) view {
		t := newTable(slices.Concat([]string{"version", "time", "actor", "reason"}, o.columns)...)
		for _, v := range result.Versions {
			cells := append([]cell{text("(deleted)")}, make([]cell, len(o.columns)-1)...)
			if v.Body != nil {
				_, cells = o.row(*v.Body)
			}
			t.add(append([]cell{number(v.Version), timestamp(v.Time), text(v.Actor), text(v.Reason)}, cells...)...)
		}
		return view{rows: t, ifEmpty: "There are no more versions.", next: result.Next}
	})
}

// change is [write.call] for an object of this kind, with the flags that try it first.
func (o objectKind[V]) change(cmd *cobra.Command, w *write, method, suffix string, mayCreate bool) call[api.Receipt] {
	w.query.boolFlag(cmd, "dry-run", "check the change and show its notes, but make none")
	send := w.call(method, o.path(), suffix, mayCreate)
	if o.noun == string(rules.KindRule) && method != http.MethodDelete {
		return w.confirming(cmd, send)
	}
	return send
}

// write is a change to one object.
type write struct {
	version int64 // that the object must be at, or -1 for whichever it is at
	query   query
	body    []byte // of a put
}

func writeFlags(cmd *cobra.Command, forcible bool) *write {
	w := &write{query: reasonFlag(cmd)}
	cmd.Flags().Int64Var(&w.version, "if-version", -1, "go ahead only if it is at this `version`; 0 if it must not exist, -1 for whichever it is at")
	if forcible {
		w.query.boolFlag(cmd, "force", forceUsage)
	}
	return w
}

// call returns a request to an object's path plus suffix, which succeeds only if the object is at the expected version.
func (w *write) call(method, path, suffix string, mayCreate bool) call[api.Receipt] {
	return func(ctx context.Context, c *client.Client, args []string) (api.Receipt, error) {
		object := client.Path(path, args...)
		header, err := w.precondition(ctx, c, object, mayCreate)
		if err != nil {
			return api.Receipt{}, err
		}
		return client.Call[api.Receipt](ctx, c, client.Request{Method: method, Path: object + suffix, Query: w.query.values(), Header: header, Body: bytes.NewReader(w.body)})
	}
}

// precondition returns the header for --if-version or, without that, for the version that the object is at.
func (w *write) precondition(ctx context.Context, c *client.Client, object string, mayCreate bool) (map[string]string, error) {
	if w.version < -1 {
		return nil, usageError("--if-version takes a version, 0 or -1")
	}
	version := uint64(w.version)
	if w.version == -1 {
		current, err := client.Get[api.State](ctx, c, object, nil)
		// A provisioner may create a tenant, and read none.
		if creates := mayCreate && hasStatus(err, http.StatusNotFound, http.StatusForbidden); err != nil && !creates {
			return nil, err
		}
		version = current.Version
	}
	if version == 0 {
		return map[string]string{"If-None-Match": "*"}, nil
	}
	return map[string]string{"If-Match": api.ETag(version)}, nil
}

func receiptView(receipt api.Receipt) view {
	t := newTable("id", "version", "snapshot", "propagation")
	t.add(text(receipt.RuleID+receipt.ID), number(receipt.Version), text(receipt.Snapshot), propagationText(receipt.State))
	if receipt.Mode != "" {
		t.columns, t.rows[0] = append(t.columns, "mode"), append(t.rows[0], text(receipt.Mode))
	}
	v := view{rows: t, before: labelled("note", receipt.Notices)}
	if receipt.DryRun {
		v.after = []string{"This was a dry run, and nothing was changed."}
	}
	return v
}

// propagationText is an object's propagation. People also see its rollout's wave, until the last.
func propagationText(s api.State) cell {
	c := text(s.Propagation)
	if at := s.Stage; at != nil && at.Wave < at.Waves {
		c.shown += fmt.Sprintf(" (rollout %d: %s, wave %d of %d)", at.ID, at.State, at.Wave, at.Waves)
	}
	return c
}
