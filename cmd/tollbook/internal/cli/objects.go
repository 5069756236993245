package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

// objectCommands are the commands that every kind of object has. V is its view in the API.
type objectCommands[V any] struct {
	*app
	noun    string
	sample  string // an id for examples
	columns []string
	row     func(V) (api.State, []cell)
}

func (o objectCommands[V]) path(id string) string { return client.Path("/"+o.noun+"s/%s", id) }

func (o objectCommands[V]) example(words string) string {
	return "  tollbook " + o.noun + "s " + strings.ReplaceAll(words, "ID", o.sample)
}

func (o objectCommands[V]) table(views ...V) *table {
	t := newTable(slices.Concat([]string{"id", "version"}, o.columns, []string{"propagation"})...)
	for _, v := range views {
		s, cells := o.row(v)
		t.add(slices.Concat([]cell{text(s.RuleID + s.ID), number(s.Version)}, cells, []cell{propagationText(s)})...)
	}
	return t
}

// all returns the commands. Each of filters is a flag of the list.
func (o objectCommands[V]) all(filters ...string) []*cobra.Command {
	return []*cobra.Command{o.list(filters), o.get(), o.put(), o.delete(), o.versions(), o.rollBack()}
}

func (o objectCommands[V]) list(filters []string) *cobra.Command {
	cmd, q := &cobra.Command{
		Use: "list", Short: "List " + o.noun + "s by id", Args: cobra.NoArgs,
		Example: o.example("list --limit 20"),
	}, query{}
	for _, name := range filters {
		q.flag(cmd, name, "only those of the "+name+" of this `name`")
	}
	pageFlags(cmd, q)
	cmd.RunE = o.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := client.Get[api.Page[V]](ctx, c, "/"+o.noun+"s", q.values())
		if err != nil {
			return err
		}
		defer o.sayNext(result.Next)
		t := o.table(result.Items...)
		return show(o.app, result, t, listing(t, "There are no "+o.noun+"s."))
	})
	return cmd
}

func (o objectCommands[V]) get() *cobra.Command {
	return &cobra.Command{
		Use: "get ID", Short: "Show a " + o.noun + "; with --format json, all of it, as put takes it", Args: namesOnly(1),
		Example: o.example("get ID --format json"),
		RunE: o.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
			v, err := client.Get[V](ctx, c, o.path(args[0]), nil)
			if err != nil {
				return err
			}
			t := o.table(v)
			return show(o.app, v, t, listing(t, ""))
		}),
	}
}

func (o objectCommands[V]) put() *cobra.Command {
	cmd := &cobra.Command{
		Use: "put ID FILE", Short: "Create or replace a " + o.noun + " from a JSON file, or - for standard input", Args: namesOnly(2),
		Example: o.example("put ID ID.json"),
		Long: "Create or replace a " + o.noun + ` from a JSON file, or - for standard input.

A file that came from "get --format json" replaces only the version that it was read at.`,
	}
	w := o.writeFlags(cmd, true)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		body, err := o.readObject(args[1])
		if err != nil {
			return err
		}
		var read api.State
		if json.Unmarshal(body, &read) == nil && read.RuleID+read.ID == args[0] && read.Version > 0 && w.version == -1 {
			w.version = int64(read.Version)
		}
		return o.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			return w.send(ctx, c, o.path(args[0]), client.Request{Method: http.MethodPut, Body: bytes.NewReader(body)}, true)
		})(cmd, args)
	}
	return cmd
}

// readObject reads just past the API's limit, so that the server says what that is.
func (a *app) readObject(path string) (body []byte, err error) {
	const mark = "\uFEFF" // a byte-order mark would hide the version that the file was read at
	const most = api.MaxObjectBytes + 1 + int64(len(mark))
	if path == "-" {
		body, err = io.ReadAll(io.LimitReader(a.stdin, most))
	} else {
		body, err = readStart(path, most)
	}
	if err != nil {
		return nil, usageError("%w", err)
	}
	return bytes.TrimPrefix(body, []byte(mark)), nil
}

func (o objectCommands[V]) delete() *cobra.Command {
	cmd := &cobra.Command{
		Use: "delete ID", Short: "Delete a " + o.noun, Args: namesOnly(1),
		Example: o.example(`delete ID --reason "no longer needed"`),
	}
	w := o.writeFlags(cmd, true)
	cmd.RunE = o.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		return w.send(ctx, c, o.path(args[0]), client.Request{Method: http.MethodDelete}, false)
	})
	return cmd
}

func (o objectCommands[V]) rollBack() *cobra.Command {
	cmd := &cobra.Command{
		Use: "rollback ID --to VERSION", Short: "Make an earlier version of a " + o.noun + " its next", Args: namesOnly(1),
		Example: o.example("rollback ID --to 3"),
	}
	w, to := o.writeFlags(cmd, true), cmd.Flags().Uint64("to", 0, "the `version` to go back to")
	required(cmd, "to")
	cmd.RunE = o.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		r := client.Request{Method: http.MethodPost, Path: "/rollback", Query: map[string]string{"to": strconv.FormatUint(*to, 10)}}
		return w.send(ctx, c, o.path(args[0]), r, true)
	})
	return cmd
}

func (o objectCommands[V]) versions() *cobra.Command {
	cmd, q := &cobra.Command{
		Use: "versions ID", Short: "List a " + o.noun + "'s versions, newest first", Args: namesOnly(1),
		Example: o.example("versions ID"),
	}, query{}
	pageFlags(cmd, q)
	cmd.RunE = o.onBooks(func(ctx context.Context, c *client.Client, args []string) error {
		result, err := client.Get[api.VersionPage[V]](ctx, c, o.path(args[0])+"/versions", q.values())
		if err != nil {
			return err
		}
		t := newTable(slices.Concat([]string{"version", "time", "actor", "reason"}, o.columns)...)
		for _, v := range result.Versions {
			cells := append([]cell{text("(deleted)")}, make([]cell, len(o.columns)-1)...)
			if v.Body != nil {
				_, cells = o.row(*v.Body)
			}
			t.add(append([]cell{number(v.Version), instant(v.Time), text(v.Actor), text(v.Reason)}, cells...)...)
		}
		defer o.sayNext(result.Next)
		return show(o.app, result, t, listing(t, "There are no more versions."))
	})
	return cmd
}

// write is the flags of a change to one object.
type write struct {
	*app
	version int64 // -1 for the one that it is at
	force   bool
	reason  *string
}

const forceUsage = "tighten an enforced rule with no time in shadow, or add what a forward-auth node cannot serve; takes an admin and --reason"

func (a *app) writeFlags(cmd *cobra.Command, forcible bool) *write {
	w := &write{app: a, reason: reasonFlag(cmd)}
	cmd.Flags().Int64Var(&w.version, "if-version", -1, "go ahead only if it is at this `version`; 0 if it must not exist, -1 for whichever it is at")
	if forcible {
		cmd.Flags().BoolVar(&w.force, "force", false, forceUsage)
	}
	return w
}

// send makes a conditional request, whose path goes on from the object's.
func (w *write) send(ctx context.Context, c *client.Client, object string, r client.Request, mayCreate bool) (err error) {
	if r.Header, err = w.precondition(ctx, c, object, mayCreate); err != nil {
		return err
	}
	query := map[string]string{"reason": *w.reason}
	if w.force {
		query["force"] = "true"
	}
	maps.Copy(query, r.Query)
	r.Path, r.Query = object+r.Path, query
	receipt, err := client.Call[api.Receipt](ctx, c, r)
	if err != nil {
		return err
	}
	w.sayNotices(receipt.Notices)
	t := newTable("id", "version", "snapshot", "propagation")
	t.add(text(receipt.RuleID+receipt.ID), number(receipt.Version), text(receipt.Snapshot), propagationText(receipt.State))
	if receipt.Mode != "" {
		t.columns, t.rows[0] = append(t.columns, "mode"), append(t.rows[0], text(receipt.Mode))
	}
	return show(w.app, receipt, t, listing(t, ""))
}

// precondition returns the header for --if-version or, without that, for the version that the object is at.
func (w *write) precondition(ctx context.Context, c *client.Client, object string, mayCreate bool) (map[string]string, error) {
	if w.version < -1 {
		return nil, usageError("--if-version takes a version, 0 or -1")
	}
	version := uint64(w.version)
	if w.version == -1 {
		current, err := client.Get[api.State](ctx, c, object, nil)
		if creates := mayCreate && answered(err, http.StatusNotFound); err != nil && !creates {
			return nil, err
		}
		version = current.Version
	}
	if version == 0 {
		return map[string]string{"If-None-Match": "*"}, nil
	}
	return map[string]string{"If-Match": api.ETag(version)}, nil
}
