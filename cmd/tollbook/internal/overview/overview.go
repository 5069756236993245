// Package overview answers finance's questions about all tenants at once: which periods are closed
// and why one is not, what each brought in, who needs attention, and where a tenant or a document is.
//
// An answer has parts, which are worked out apart and kept in memory (memo.go). What was issued is read again only
// when it changes. What needs the warehouse is worked out for each question, unless that is slow and the caller is in a hurry.
// Such a caller gets the parts that are ready, and is told of those that are old, missing or failed. Nothing is stored.
package overview

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
)

// Reader is safe for concurrent use.
type Reader struct {
	// Patience is how long a caller in a hurry waits for a part, or 4 s if 0. Set it before the first question.
	Patience time.Duration

	ledger   *billing.Ledger
	config   *store.Store
	ceilings *books.Ceilings
	now      func() time.Time

	workers *workers
	states  *memo[billing.CloseState]
	// totals has a period's sums alone, which are small enough to keep for every period. sheets has its invoices too.
	totals, sheets periodMemos
	statements     *memo[billing.Statement]
	pushes         *memo[[]pushEntry]
	tenants        *memo[[]TenantEntry]
	limits         *memo[NearLimits]
	balances       *memo[LowBalances]
}

type periodMemos struct {
	issued    *memo[*sheet]
	forecasts *memo[*forecast]
	withRows  bool
}

// How many periods are kept, with their invoices and without.
const keptSheets, keptTotals = 3, 2000

// New returns a reader, which must be closed. It reads nothing until it is asked.
func New(ledger *billing.Ledger, config *store.Store, ceilings *books.Ceilings, now func() time.Time) *Reader {
	w := &workers{}
	w.ctx, w.stop = context.WithCancel(context.Background())
	return &Reader{
		ledger: ledger, config: config, ceilings: ceilings, now: now, workers: w, states: newMemo[billing.CloseState](w, keptTotals),
		totals:     periodMemos{newMemo[*sheet](w, keptTotals), newMemo[*forecast](w, keptTotals), false},
		sheets:     periodMemos{newMemo[*sheet](w, keptSheets), newMemo[*forecast](w, keptSheets), true},
		statements: newMemo[billing.Statement](w, keptSheets), pushes: newMemo[[]pushEntry](w, 1),
		tenants: newMemo[[]TenantEntry](w, 1), limits: newMemo[NearLimits](w, 1), balances: newMemo[LowBalances](w, 1),
	}
}

// Close stops the work that is under way, and waits for it.
func (r *Reader) Close() error {
	r.workers.close()
	return nil
}

// Past manyTenants, pricing them all takes too long to be worth waiting for.
const (
	defaultPatience = 4 * time.Second
	shortWait       = 300 * time.Millisecond
	manyTenants     = 5000
	partsTimeout    = 10 * time.Minute
)

// question is one call of a [Reader].
type question struct {
	index *billing.PeriodIndex
	asked time.Time
	// patience is 0 for a caller that waits for every part.
	patience time.Duration
}

func (r *Reader) ask(ctx context.Context, quick bool) (q question, err error) {
	if q.index, err = r.ledger.PeriodIndex(ctx); err != nil {
		return q, err
	}
	if q.asked = time.Now(); quick && q.index.Tenants > manyTenants {
		q.patience = shortWait
	} else if quick {
		q.patience = cmp.Or(r.Patience, defaultPatience)
	}
	return q, nil
}

// askSteadily asks again if a close, a credit note or a void came meanwhile. An invoice could otherwise count both as an estimate and as issued.
func askSteadily[T any](ctx context.Context, r *Reader, quick bool, answer func(question) (T, error)) (out T, err error) {
	for range 3 {
		var q question
		if q, err = r.ask(ctx, quick); err != nil {
			return out, err
		}
		if out, err = answer(q); err != nil {
			return out, err
		}
		if steady, err := r.ledger.IsCurrent(ctx, q.index); steady || err != nil {
			return out, err
		}
	}
	return out, nil
}

// Part names a part of an answer.
type Part string

// The parts.
const (
	PartState    Part = "state"
	PartIssued   Part = "issued"
	PartEstimate Part = "estimate"
	PartPending  Part = "pending"
	PartPushes   Part = "pushes"
	PartLimits   Part = "limits"
	PartBalances Part = "balances"
)

// Freshness says which parts of an answer are not of the moment when it was asked for.
type Freshness struct {
	AsOf    time.Time `json:"as_of,omitzero" doc:"Set if a part is from an earlier request: when the oldest was read."`
	Missing []Missing `json:"missing,omitempty" doc:"The parts that are in none of the figures."`
}

// Missing is a part that is left out.
type Missing struct {
	Part  Part   `json:"part" enum:"state,issued,estimate,pending,pushes,limits,balances"`
	Error string `json:"error,omitempty" doc:"Why it failed. Absent if it is still being worked out."`
}

// Lacks reports whether a part is left out.
func (f Freshness) Lacks(part Part) bool {
	return slices.ContainsFunc(f.Missing, func(m Missing) bool { return m.Part == part })
}

func (f *Freshness) add(other Freshness) {
	if !other.AsOf.IsZero() && (f.AsOf.IsZero() || other.AsOf.Before(f.AsOf)) {
		f.AsOf = other.AsOf
	}
	for _, m := range other.Missing {
		if i := slices.IndexFunc(f.Missing, func(had Missing) bool { return had.Part == m.Part }); i < 0 {
			f.Missing = append(f.Missing, m)
		} else if f.Missing[i].Error == "" {
			f.Missing[i] = m
		}
	}
}

// sideBySide returns once all have.
func sideBySide(work ...func()) {
	var running conc.WaitGroup
	for _, w := range work {
		running.Go(w)
	}
	running.Wait()
}
