// Package proof shows that the warehouse holds exactly what was recorded.
//
// Each producer writes a stream of records, and seals them: a seal is the stream's own
// totals for a range of its records. Seals are kept in the control store, apart from the
// records, and this package compares the two. It registers streams, verifies their seals so
// that spools can be freed, rolls records up by quarter hour, and drops them when they are due.
//
// A figure is exact when [Prover.Prove] says that its range is complete. The proof exposes
// accidents and clumsy edits, but not someone who can write to both stores.
package proof

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"log/slog"
	"sync"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/migrate"
)

//go:embed migrations/*.sql
var migrations embed.FS

const (
	verifyEvery = 500 * time.Millisecond
	rollEvery   = 5 * time.Second

	// After a round, Run rests restPerRound times as long as the round took, up to maxRest.
	restPerRound = 4
	maxRest      = time.Second
)

// Options adjusts a [Keeper]. The zero value works.
type Options struct {
	Now    func() time.Time
	Logger *slog.Logger
}

// Keeper holds the package's components, wired to one control store and one warehouse. Give a caller
// only the component that it needs. Any number of processes may open the same stores.
type Keeper struct {
	Streams   *Streams
	Catalog   *Catalog
	Intake    *Intake
	Verifier  *Verifier
	Roller    *Roller
	Prover    *Prover
	Retention *Retention

	// Verifying and RollingUp say whether the work of Run is failing.
	Verifying, RollingUp *loop.Task

	stores *stores
}

// stores is what a Keeper's components share.
type stores struct {
	control   *sql.DB
	warehouse *books.Warehouse
	now       func() time.Time
	log       *slog.Logger

	// arrived wakes Run when a consumer in this process has stored something.
	arrived loop.Signal
	// backup is locked by Hold, and read-locked by whatever Hold stops.
	backup sync.RWMutex
}

// Open migrates the control store. It does not use the warehouse, so it succeeds while ClickHouse is down.
func Open(ctx context.Context, control *sql.DB, warehouse *books.Warehouse, opts Options) (*Keeper, error) {
	// Existing control stores list these migrations under "consumers", so that name must stay.
	if err := migrate.Up(ctx, control, "consumers", migrations); err != nil {
		return nil, err
	}
	s := &stores{control: control, warehouse: warehouse, now: opts.Now, log: cmp.Or(opts.Logger, slog.Default()), arrived: loop.NewSignal()}
	if s.now == nil {
		s.now = clock.Now
	}
	verifier, roller := &Verifier{stores: s, stuck: map[string]attempt{}}, &Roller{stores: s}
	prover := &Prover{s, verifier, roller}
	return &Keeper{
		Streams: &Streams{control, s.now}, Catalog: NewCatalog(control), Intake: &Intake{s},
		Verifier: verifier, Roller: roller, Prover: prover, Retention: &Retention{s, prover},
		Verifying: loop.NewTask(s.log, "verifying seals"), RollingUp: loop.NewTask(s.log, "rolling up"), stores: s,
	}, nil
}

// Run verifies seals and rolls up quarter hours that have gone quiet, until ctx ends. At least
// one process must run it, or no spool is ever freed. It outlasts failures of either store.
func (k *Keeper) Run(ctx context.Context) {
	arrived := k.stores.arrived
	verify, roll := time.NewTicker(verifyEvery), time.NewTicker(rollEvery)
	defer verify.Stop()
	defer roll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-verify.C:
			arrived.Raise()
		case <-arrived:
			began := time.Now()
			moved, err := k.Verifier.Round(ctx)
			if ctx.Err() == nil {
				k.Verifying.Report(err)
			}
			if moved {
				arrived.Raise()
			}
			// Each round reads again what the last could not verify. Behind a backlog,
			// rounds with no rest would take the processor from the inserts they wait for.
			loop.Pause(ctx, min(restPerRound*time.Since(began), maxRest), nil)
		case <-roll.C:
			if err := k.Roller.Round(ctx); ctx.Err() == nil {
				k.RollingUp.Report(err)
			}
		}
	}
}

// Hold stops this process from storing messages, verifying seals and dropping records
// until resume is called. Spools free nothing new meanwhile, so a backup can copy
// them and both stores as they stood at one moment.
func (k *Keeper) Hold() (resume func()) {
	k.stores.backup.Lock()
	return k.stores.backup.Unlock
}
