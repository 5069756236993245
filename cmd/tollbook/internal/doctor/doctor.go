// Package doctor looks at what a server would run on, and says what to mend. It
// starts nothing and changes no store: its one write is a file that it removes.
package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
)

const (
	// patience is how long one engine has to answer.
	patience = 5 * time.Second
	// A clock that is off moves records between periods, and holds up proofs for as long.
	skewWarning, skewFailure = time.Second, 30 * time.Second
)

// Status is how much a finding matters.
type Status string

// The statuses.
const (
	OK   Status = "ok"
	Warn Status = "warn" // it works, and is a risk
	Fail Status = "fail"
)

// Finding is the result of one check. Mend is empty if it is OK.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Found  string `json:"found"`
	Mend   string `json:"mend"`
}

// notes is the findings about one subject.
type notes struct {
	subject string
	list    []Finding
}

func (n *notes) add(status Status, mend, format string, args ...any) {
	found := strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " ") // drivers' errors have several lines
	n.list = append(n.list, Finding{n.subject, status, found, mend})
}

func (n *notes) ok(format string, args ...any) { n.add(OK, "", format, args...) }

// advised adds a message that ends in its own advice, after the last semicolon.
func (n *notes) advised(status Status, message, otherwise string) {
	if i := strings.LastIndex(message, "; "); i >= 0 {
		message, otherwise = message[:i], message[i+2:]
	}
	n.add(status, otherwise, "%s", message)
}

// clock compares this machine's clock with one that read gives, rounded down to resolution.
func (n *notes) clock(resolution time.Duration, read func() (time.Time, error)) {
	before := time.Now()
	theirs, err := read()
	if err != nil {
		n.add(Warn, "compare the clocks yourself", "its clock cannot be read: %v", err)
		return
	}
	// Only what the round trip cannot explain counts.
	skew, way := theirs.Sub(time.Now().Round(0)), "ahead of"
	if skew <= 0 {
		skew, way = before.Sub(theirs.Add(resolution)), "behind"
	}
	status := Warn
	switch {
	case skew < skewWarning:
		n.ok("its clock agrees with this machine's")
		return
	case skew >= skewFailure:
		status = Fail
	}
	n.add(status, "run NTP on both machines", "its clock is %v %s this machine's", skew.Round(100*time.Millisecond), way)
}

type check struct {
	subject string
	applies bool
	run     func(context.Context, *notes, *server.Options)
}

// Examine checks what a server with these options would use, whether or not one is running.
func Examine(ctx context.Context, o *server.Options) []Finding {
	has := func(roles ...server.Role) bool {
		return slices.ContainsFunc(o.Roles, func(role server.Role) bool { return slices.Contains(roles, role) })
	}
	keepsBooks := has(server.Consumer, server.Control)
	return run(ctx, o, []check{
		{"options", true, options},
		{"disk", has(server.Gateway, server.Control), disk},
		{"clock", true, machineClock},
		{"certificate", o.TLSCert != "", certificate},
		{"kafka", o.Kafka != "" && (keepsBooks || has(server.Gateway)), kafka},
		{"clickhouse", o.ClickHouse == "" && keepsBooks, embeddedClickHouse},
		{"clickhouse", o.ClickHouse != "" && (keepsBooks || has(server.Allocator)), clickHouse},
		{"postgres", o.Postgres != "" && (keepsBooks || has(server.Allocator)), postgres},
		{"control", o.Control != "", control},
	})
}

func run(ctx context.Context, o *server.Options, checks []check) []Finding {
	return slices.Concat(iter.Mapper[check, []Finding]{MaxGoroutines: len(checks)}.Map(checks, func(c *check) []Finding {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		n := notes{subject: c.subject}
		if c.applies {
			c.run(ctx, &n, o)
		}
		return n.list
	})...)
}

func options(_ context.Context, n *notes, o *server.Options) {
	if err := o.Check(); err != nil {
		n.advised(Fail, strings.TrimPrefix(err.Error(), server.ErrOptions.Error()+": "), "give doctor the flags and variables that serve gets")
	} else {
		n.ok("they suit the roles %s", strings.Trim(fmt.Sprint(o.Roles), "[]"))
	}
}
