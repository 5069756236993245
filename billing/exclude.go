package billing

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Exclusions takes usage out of billing, and puts it back. It is safe for concurrent use.
type Exclusions struct {
	ledger  *Ledger
	records *books.Records
}

// ExclusionRequest asks for an exclusion. ID is the caller's own, and makes a retry safe.
type ExclusionRequest struct {
	ID, Reason, Actor string
	// Filter needs a tenant and, unless it is for one event, both ends of its range.
	books.Filter
	// EventID picks one event. EventSource is needed if several sources have used that id.
	EventSource, EventID string
	// DryRun stores nothing, and needs no ID or reason.
	DryRun bool
}

// ExclusionResult is an exclusion, and what it is worth by the records that have arrived.
type ExclusionResult struct {
	Exclusion
	DryRun   bool `json:"dry_run,omitempty"`
	Repeated bool `json:"repeated,omitempty" doc:"It had been done already, so nothing has changed."`
	// Records leaves out those that another exclusion takes too.
	Records uint64        `json:"records" doc:"The billable requests and events that it takes, and that no other exclusion does."`
	Worth   []PeriodWorth `json:"worth"`
	Effect  *Effect       `json:"effect,omitempty" doc:"Only in a dry run."`
}

// Add stores an exclusion, or returns the one that has req.ID already. It is [ErrConflict] if that one is of other usage.
func (x *Exclusions) Add(ctx context.Context, req ExclusionRequest) (r ExclusionResult, err error) {
	l := x.ledger
	if r.Exclusion, err = req.exclusion(); err != nil {
		return r, err
	}
	asked := r.ExcludedUsage
	adopt := func(db sqlrows.Querier) (log ExclusionLog, err error) {
		log, err = readExclusions(ctx, db, `id = $1 OR tenant = $2`, req.ID, req.Tenant)
		if earlier := log.find(req.ID); earlier != nil {
			r.Exclusion, r.Repeated, err = *earlier, true, asked.checkRepeats(earlier)
		}
		return log, err
	}
	log, err := adopt(l.db)
	if err == nil && !r.Repeated && req.EventID != "" {
		err = x.findEvent(ctx, req.Filter, &r.ExcludedUsage)
	}
	if err == nil && !r.Repeated {
		err = x.checkFrozen(ctx, r.Range())
	}
	if err == nil {
		err = x.weigh(ctx, &r, log)
	}
	if r.DryRun = req.DryRun; err == nil && r.DryRun {
		r.Effect, err = x.effectOf(ctx, &r)
	}
	if err != nil || r.DryRun || r.Repeated {
		return r, err
	}
	if err := x.outrunRetention(ctx, &r.Exclusion); err != nil {
		return r, err
	}
	err = withWriteLock(ctx, l.db, func(tx *sql.Tx, _ *lastIDs) error {
		if _, err := adopt(tx); err != nil || r.Repeated {
			return err
		}
		r.AddedAt = instant(l.opts.Now().UnixMicro())
		return appendExclusion(ctx, tx, &r.Exclusion)
	})
	return r, err
}

func checkReason(reason string) error {
	if strings.TrimSpace(reason) == "" {
		return fmt.Errorf("%w: give a reason, for the audit trail", ErrInvalid)
	} else if !isReason(reason) {
		return errBadReason
	}
	return nil
}

func (req *ExclusionRequest) exclusion() (Exclusion, error) {
	e := Exclusion{V: formatVersion, ID: req.ID, Reason: req.Reason, Actor: req.Actor, ExcludedUsage: ExcludedUsage{
		Tenant: req.Tenant, From: instant(req.FromUS), To: instant(req.ToUS), Application: req.Application, Credential: req.Credential,
		Service: req.Service, API: req.API, OnlyRequests: req.Verdict == string(schemas.Allow),
		Event: req.Event, Dimensions: req.Dimensions, EventSource: req.EventSource, EventID: req.EventID,
	}}
	invalid := func(why string) (Exclusion, error) { return e, fmt.Errorf("%w: %s", ErrInvalid, why) }
	switch all := books.AllTime(); {
	case !rules.IsName(req.Tenant):
		return invalid("an exclusion needs the name of a tenant")
	case !rules.IsName(req.ID) && (req.ID != "" || !req.DryRun):
		return invalid("an exclusion needs an id of 1 to 256 bytes of printable text, such as a ticket's number")
	case req.Scope+req.Policy != "" || req.Verdict != "" && !e.OnlyRequests:
		return invalid("refusals are never billed, so there is none to exclude; leave out the verdict, scope and policy")
	case len(req.Services) > 0 || slices.ContainsFunc(e.Filters(), func(text string) bool { return !utf8.ValidString(text) }):
		return invalid("each filter must be one value, in UTF-8")
	case req.EventSource != "" && req.EventID == "":
		return invalid("an event's source needs the event's id too")
	case req.EventID == "" && (req.FromUS <= all.FromUS || req.ToUS >= all.ToUS || req.FromUS >= req.ToUS):
		return invalid("an exclusion needs a from and a later to, between 1970 and 2099, or else the id of one event")
	case req.DryRun:
		return e, nil
	}
	return e, checkReason(req.Reason)
}

// checkRepeats makes sure that u is what an earlier exclusion of its id was asked for with.
func (u ExcludedUsage) checkRepeats(e *Exclusion) error {
	if u.EventID != "" && u.Range().Holds(e.Range()) {
		u.From, u.To, u.Record, u.EventSource = e.From, e.To, e.Record, cmp.Or(u.EventSource, e.EventSource)
	}
	if encode(u) == encode(e.ExcludedUsage) {
		return nil
	}
	usage := append([]string{fmt.Sprintf("tenant %q from %s to %s", e.Tenant, e.From.Format(time.RFC3339Nano), e.To.Format(time.RFC3339Nano))}, e.Filters()...)
	return fmt.Errorf("%w: id %q is that of an exclusion of %s; another exclusion needs another id", ErrConflict, e.ID, strings.Join(usage, ", "))
}

// findEvent narrows u to the record of the event that it names. Its copies are never billed.
func (x *Exclusions) findEvent(ctx context.Context, within books.Filter, u *ExcludedUsage) error {
	var found []schemas.Record
	for q := (books.HistoryQuery{Filter: within, EventID: u.EventID, Limit: 1000}); ; {
		page, err := x.ledger.records.Page(ctx, q)
		if err != nil {
			return err
		}
		found = append(found, slices.DeleteFunc(page.Records, func(r schemas.Record) bool {
			return r.Copy != schemas.NoCopy || u.EventSource != "" && r.EventSource != u.EventSource
		})...)
		if q.After = page.Next; q.After == "" {
			break
		}
	}
	if len(found) == 0 {
		return fmt.Errorf("event %.80q of tenant %.80q: %w; give the id that `tollbook history` shows. "+
			"If it is right, the event has not arrived, another filter leaves it out, or retention has dropped its day", u.EventID, u.Tenant, ErrNotFound)
	} else if len(found) > 1 {
		return fmt.Errorf("%w: %d events have id %.80q, such as those from %.80q and %.80q; give the source, or a time that holds only one",
			ErrInvalid, len(found), u.EventID, found[0].EventSource, found[1].EventSource)
	}
	r := &found[0]
	u.From, u.To, u.EventSource, u.Record = instant(r.TimeUS), instant(r.TimeUS+1), r.EventSource, fmt.Sprintf("%s/%d", r.Stream, r.Seq)
	return nil
}

// checkFrozen refuses a range that begins or ends within a quarter hour of which only sums are left.
func (x *Exclusions) checkFrozen(ctx context.Context, r books.Range) error {
	frozen, err := x.ledger.catalog.FrozenDays(ctx, r)
	for _, us := range []int64{r.FromUS, r.ToUS} {
		if quarter := books.WholeQuarter(schemas.QuarterOf(us)); us != quarter.FromUS && books.IsFrozen(frozen, us) {
			return fmt.Errorf("%w: retention has left only quarter-hour sums of %s, so an exclusion must start and end there on a quarter hour, such as %s or %s", ErrInvalid,
				instant(us).Format(time.DateOnly), instant(quarter.FromUS).Format(time.RFC3339), instant(quarter.ToUS).Format(time.RFC3339))
		}
	}
	return err
}

// outrunRetention keeps the records that a new exclusion needs. Retention does that too, but it may be freezing their day right now.
func (x *Exclusions) outrunRetention(ctx context.Context, e *Exclusion) error {
	snapshot, err := x.ledger.rules.Snapshot(ctx)
	if err != nil || snapshot.Settings().Retention == nil {
		return err
	}
	past := books.Range{ToUS: books.DayOf(x.ledger.opts.Now().UnixMicro())}
	if err := x.records.KeepSplit(ctx, past, []books.Exclusion{e.inBooks()}); err != nil {
		return err
	}
	return x.checkFrozen(ctx, e.Range())
}

// ever is for [proof.Retention].
func (x *Exclusions) ever(ctx context.Context, r books.Range) ([]books.Exclusion, error) {
	log, err := readExclusions(ctx, x.ledger.db, `TRUE`)
	return log.ever(r), err
}

// WithdrawalRequest asks for the exclusion with an id to be withdrawn.
type WithdrawalRequest struct {
	ID, Reason, Actor string
	// DryRun stores nothing, and needs no reason.
	DryRun bool
}

// Withdraw puts an exclusion's usage back into billing, unless that has been done.
func (x *Exclusions) Withdraw(ctx context.Context, req WithdrawalRequest) (r ExclusionResult, err error) {
	noExclusion := fmt.Errorf("exclusion %.80q: %w", req.ID, ErrNotFound)
	if err := checkReason(req.Reason); err != nil && (req.Reason != "" || !req.DryRun) {
		return r, err
	} else if !rules.IsName(req.ID) {
		return r, noExclusion
	}
	find := func(db sqlrows.Querier) (ExclusionLog, error) {
		log, err := readExclusions(ctx, db, `tenant IN (SELECT tenant FROM billing_exclusions WHERE id = $1)`, req.ID)
		e := log.find(req.ID)
		if e == nil {
			return nil, cmp.Or(err, noExclusion)
		}
		r.Exclusion, r.Repeated = *e, e.Withdrawal != nil
		return log, nil
	}
	log, err := find(x.ledger.db)
	if err == nil {
		err = x.weigh(ctx, &r, log)
	}
	if err != nil {
		return r, err
	}
	withdrawal := func() *Withdrawal {
		return &Withdrawal{Time: instant(x.ledger.opts.Now().UnixMicro()), Reason: req.Reason, Actor: req.Actor}
	}
	if req.DryRun {
		r.DryRun, r.Withdrawal = true, cmp.Or(r.Withdrawal, withdrawal())
		r.Effect, err = x.effectOf(ctx, &r)
		return r, err
	}
	err = withWriteLock(ctx, x.ledger.db, func(tx *sql.Tx, _ *lastIDs) error {
		if _, err := find(tx); err != nil || r.Repeated {
			return err
		}
		r.Withdrawal = withdrawal()
		return appendExclusion(ctx, tx, &r.Exclusion)
	})
	return r, err
}
