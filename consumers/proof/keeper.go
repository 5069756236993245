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
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlbatch"
)

//go:embed migrations/*.sql
var migrations embed.FS

const (
	rollEvery    = 5 * time.Second
	maxRollRest  = 5 * time.Minute
	compactEvery = time.Second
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
	Reports   *Reports
	Waivers   *Waivers

	// These say whether the work of Run is failing.
	Verifying, RollingUp, Compacting, Listening *loop.Task

	stores *stores
}

// stores is what a Keeper's components share.
type stores struct {
	dialect
	control   *sql.DB
	warehouse *books.Warehouse
	now       func() time.Time
	log       *slog.Logger

	// backup is locked by Hold, and read-locked by whatever Hold stops.
	backup sync.RWMutex
}

// Open migrates the control store. It does not use the warehouse, so it succeeds while ClickHouse is down.
func Open(ctx context.Context, control *sql.DB, warehouse *books.Warehouse, opts Options) (*Keeper, error) {
	// Existing control stores list these migrations under "consumers", so that name must stay.
	if err := migrate.Up(ctx, control, "consumers", migrations); err != nil {
		return nil, err
	}
	sqliteFile, err := migrate.SQLiteFile(ctx, control)
	if err != nil {
		return nil, err
	}
	s := &stores{dialect: dialect{sqlbatch.Dialect{Postgres: sqliteFile == ""}}, control: control, warehouse: warehouse, now: opts.Now, log: cmp.Or(opts.Logger, slog.Default())}
	if s.now == nil {
		s.now = clock.Now
	}
	verifier, roller := newVerifier(s), &Roller{s}
	prover := &Prover{s, verifier, roller}
	reports := &Reports{stores: s, arrived: loop.NewSignal(), waiting: map[string]timedReport{}}
	return &Keeper{
		Streams: &Streams{s.dialect, control, warehouse.Topology, s.now, sqlbatch.NewGroup(s.loadVerified)}, Catalog: NewCatalog(control), Intake: &Intake{s, verifier},
		Verifier: verifier, Roller: roller, Prover: prover, Retention: &Retention{stores: s, prover: prover},
		Reports: reports, Waivers: &Waivers{stores: s, reports: reports, prover: prover},
		Verifying: loop.NewTask(s.log, "verifying seals"), RollingUp: loop.NewTask(s.log, "rolling up"),
		Compacting: loop.NewTask(s.log, "compacting changes"), Listening: loop.NewTask(s.log, "storing the streams' reports"), stores: s,
	}, nil
}

// Run verifies seals, stores reports and rolls up quarter hours that have gone quiet, until ctx ends. At least
// one process must run it, or no spool is ever freed. It outlasts failures of either store.
// Each job has its own goroutine, each shard is verified on its own, and none waits for another.
func (k *Keeper) Run(ctx context.Context) {
	loop.Run(ctx, func(ctx context.Context) { k.Verifier.run(ctx, k.Verifying) }, k.keepRollingUp, k.keepCompacting,
		func(ctx context.Context) { k.Reports.run(ctx, k.Listening) })
}

func (k *Keeper) keepRollingUp(ctx context.Context) {
	for rest := rollEvery; loop.Pause(ctx, rest, nil); {
		err := k.Roller.Round(ctx)
		if ctx.Err() == nil {
			k.RollingUp.Report(err)
		}
		// If a shard answers but cannot write, as with a full disk, every attempt leaves unread rows on the others.
		if errors.Is(err, errUnwritten) {
			rest = min(2*rest, maxRollRest)
		} else {
			rest = rollEvery
		}
	}
}

func (k *Keeper) keepCompacting(ctx context.Context) {
	for loop.Pause(ctx, compactEvery, nil) {
		if err := k.stores.compactChanges(ctx); ctx.Err() == nil {
			k.Compacting.Report(err)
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
