package billing

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Exclusions and their withdrawals are the entries of one log, which only grows. A pin names the last
// entry that its close knew of, so an old invoice is always read with the exclusions that it was made with.

// Exclusion takes some of a tenant's usage out of billing. The records stay as they are.
type Exclusion struct {
	V   int    `json:"v"`
	Seq int64  `json:"seq" doc:"Its place in the log of exclusions and withdrawals."`
	ID  string `json:"id"`
	ExcludedUsage
	Reason     string      `json:"reason"`
	Actor      string      `json:"actor,omitempty"`
	AddedAt    time.Time   `json:"added_at,omitzero"`
	Withdrawal *Withdrawal `json:"withdrawal,omitempty"`
}

// ExcludedUsage picks records. An empty field matches all.
type ExcludedUsage struct {
	Tenant       string            `json:"tenant"`
	From         time.Time         `json:"from"`
	To           time.Time         `json:"to"`
	Application  string            `json:"application,omitempty"`
	Credential   string            `json:"credential,omitempty"`
	Service      string            `json:"service,omitempty"`
	API          string            `json:"api,omitempty"`
	OnlyRequests bool              `json:"only_requests,omitempty"`
	Event        string            `json:"event,omitempty" doc:"A type of event."`
	Dimensions   map[string]string `json:"dimensions,omitempty"`
	// Records that outlast retention keep no event id, so one event is picked by its record.
	EventSource string `json:"event_source,omitempty"`
	EventID     string `json:"event_id,omitempty"`
	Record      string `json:"record,omitempty" doc:"The stream and seq of that one event."`
}

// Withdrawal puts an exclusion's usage back.
type Withdrawal struct {
	Seq    int64     `json:"seq"`
	Time   time.Time `json:"time"`
	Reason string    `json:"reason"`
	Actor  string    `json:"actor,omitempty"`
}

// Range returns the time that the usage is in.
func (u *ExcludedUsage) Range() books.Range { return between(u.From, u.To) }

// Filters lists what narrows the usage beyond its tenant and time, for people.
func (u *ExcludedUsage) Filters() (filters []string) {
	for _, f := range [][2]string{
		{"application", u.Application}, {"credential", u.Credential}, {"service", u.Service}, {"route", u.API},
		{"event type", u.Event}, {"event source", u.EventSource}, {"event id", u.EventID},
	} {
		if f[1] != "" {
			filters = append(filters, f[0]+" "+f[1])
		}
	}
	for name, value := range u.Dimensions {
		filters = append(filters, name+"="+value)
	}
	if u.OnlyRequests {
		filters = append(filters, "only requests")
	}
	return filters
}

func (e *Exclusion) inBooks() books.Exclusion {
	return books.Exclusion{
		Seq: e.Seq, Range: e.Range(), Tenant: e.Tenant, Application: e.Application, Credential: e.Credential,
		Service: e.Service, API: e.API, Event: e.Event, OnlyRequests: e.OnlyRequests, Dimensions: e.Dimensions, Record: e.Record,
	}
}

// lastEntry returns the seq of its withdrawal, or else its own.
func (e *Exclusion) lastEntry() int64 {
	if e.Withdrawal != nil {
		return e.Withdrawal.Seq
	}
	return e.Seq
}

// ExclusionLog is exclusions, in the order in which they were made.
type ExclusionLog []Exclusion

func readExclusions(ctx context.Context, db sqlrows.Querier, where string, args ...any) (ExclusionLog, error) {
	entries, err := sqlrows.Collect(ctx, db, func(e *Exclusion) []any { return []any{body[Exclusion]{e, &e.V}} },
		`SELECT body FROM billing_exclusions WHERE `+where+` ORDER BY seq`, args...)
	if err != nil {
		return nil, fmt.Errorf("reading the exclusions: %w", err)
	}
	log, index := ExclusionLog{}, map[string]int{}
	for _, e := range entries {
		if i, made := index[e.ID]; made {
			log[i] = e
		} else {
			index[e.ID], log = len(log), append(log, e)
		}
	}
	return log, nil
}

// Last returns the seq of the last entry, or 0.
func (log ExclusionLog) Last() int64 { return log.lastIn(books.AllTime()) }

// lastIn is Last among those of usage in a range.
func (log ExclusionLog) lastIn(r books.Range) (seq int64) {
	for i := range log {
		if e := &log[i]; e.Range().Overlaps(r) {
			seq = max(seq, e.lastEntry())
		}
	}
	return seq
}

// AsOf returns those that were in force once the log had reached an entry.
func (log ExclusionLog) AsOf(seq int64) (inForce []books.Exclusion) {
	for i := range log {
		if e := &log[i]; e.Seq <= seq && (e.Withdrawal == nil || e.Withdrawal.Seq > seq) {
			inForce = append(inForce, e.inBooks())
		}
	}
	return inForce
}

func (log ExclusionLog) inForce() []books.Exclusion { return log.AsOf(log.Last()) }

// ever returns those of usage in a range, withdrawn or not.
func (log ExclusionLog) ever(r books.Range) (all []books.Exclusion) {
	for i := range log {
		if e := &log[i]; e.Range().Overlaps(r) {
			all = append(all, e.inBooks())
		}
	}
	return all
}

func (log ExclusionLog) find(id string) *Exclusion {
	if i := slices.IndexFunc(log, func(e Exclusion) bool { return e.ID == id }); i >= 0 {
		return &log[i]
	}
	return nil
}

// appendExclusion stores an exclusion or, if it has one, its withdrawal. It needs the write lock.
func appendExclusion(ctx context.Context, tx *sql.Tx, e *Exclusion) error {
	seq, entry := &e.Seq, audit.Entry{Time: e.AddedAt, Actor: e.Actor, Reason: e.Reason, Action: "exclude"}
	if w := e.Withdrawal; w != nil {
		seq, entry = &w.Seq, audit.Entry{Time: w.Time, Actor: w.Actor, Reason: w.Reason, Action: "withdraw"}
	}
	if err := tx.QueryRowContext(ctx, `SELECT coalesce(max(seq), 0) + 1 FROM billing_exclusions`).Scan(seq); err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	_, err := tx.ExecContext(ctx, `INSERT INTO billing_exclusions (seq, id, kind, tenant, body) VALUES ($1, $2, $3, $4, $5)`,
		*seq, e.ID, string(entry.Action), e.Tenant, encode(e))
	if err != nil {
		return fmt.Errorf("storing the exclusion: %w", err)
	}
	entry.Kind, entry.ID, entry.After = "exclusion", e.ID, []byte(encode(e))
	return audit.Add(ctx, tx, entry)
}

// ExclusionQuery picks exclusions.
type ExclusionQuery struct {
	Tenant string // all if empty
	// After is the Next of the page before.
	After int64
	Limit int
}

// ExclusionPage is exclusions, the latest first.
type ExclusionPage struct {
	Exclusions []Exclusion `json:"exclusions"`
	Next       string      `json:"next,omitempty"`
}

// List returns a page of exclusions, with the withdrawn ones.
func (x *Exclusions) List(ctx context.Context, q ExclusionQuery) (page ExclusionPage, err error) {
	var w sqlrows.Where
	w.And("kind =", "exclude")
	w.AndIf(q.Tenant != "", "tenant =", q.Tenant)
	w.AndIf(q.After != 0, "seq <", q.After)
	page.Exclusions, err = readExclusions(ctx, x.ledger.db,
		fmt.Sprintf(`id IN (SELECT id FROM billing_exclusions WHERE %s ORDER BY seq DESC LIMIT %d)`, w.SQL(), q.Limit+1), w.Args...)
	if slices.Reverse(page.Exclusions); len(page.Exclusions) > q.Limit {
		page.Exclusions = page.Exclusions[:q.Limit]
		page.Next = fmt.Sprint(page.Exclusions[q.Limit-1].Seq)
	}
	return page, err
}

// ExcludedAfter lists the tenants that have had usage excluded or put back since an entry of the log, and returns the last entry.
// If that is before the one given, the store has been put back to a backup.
func (b *Balances) ExcludedAfter(ctx context.Context, seq int64) (tenants []string, last int64, err error) {
	if err := b.ledger.db.QueryRowContext(ctx, `SELECT coalesce(max(seq), 0) FROM billing_exclusions`).Scan(&last); err != nil {
		return nil, seq, fmt.Errorf("control store: %w", err)
	}
	if last > seq {
		tenants, err = sqlrows.Collect(ctx, b.ledger.db, sqlrows.One[string], `SELECT DISTINCT tenant FROM billing_exclusions WHERE seq > $1`, seq)
	}
	return tenants, last, err
}
