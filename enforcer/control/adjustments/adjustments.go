// Package adjustments carries what the books say of ceilings on money to the processes that enforce them.
//
// Any number of processes may write and follow, on SQLite or PostgreSQL. A figure never replaces one that was
// stored after its writer began to read the books. A follower may miss a figure that was soon replaced, and never the last.
package adjustments

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

const (
	pollEvery   = 200 * time.Millisecond
	readTimeout = 30 * time.Second
	// keysAtOnce keeps a query within both engines' limits on parameters.
	keysAtOnce = 500
)

// Version orders the writes to the table.
type Version int64

// Table is one process's access to the adjustments. It is safe for concurrent use.
type Table struct {
	db *sql.DB
	// written is closed when this process has made its next write.
	written atomic.Pointer[loop.Signal]
}

// New takes a database that controldb.Open has prepared.
func New(db *sql.DB) *Table {
	t := &Table{db: db}
	next := loop.NewSignal()
	t.written.Store(&next)
	return t
}

// Version returns that of the last write. Call it before reading the books, and pass it to [Table.Put].
func (t *Table) Version(ctx context.Context) (v Version, err error) {
	if err := t.db.QueryRowContext(ctx, `SELECT version FROM adjustments_head`).Scan(&v); err != nil {
		return 0, fmt.Errorf("read the version of the adjustments: %w", err)
	}
	return v, nil
}

// Put stores figures that were worked out from what was read after the table had the version since. It also deletes expired rows.
//
// If one of a tenant's figures has been stored since then, the stored one may be newer. Put then leaves out all
// of that tenant's, and returns it as stale: work them out again.
func (t *Table) Put(ctx context.Context, since Version, list []allocator.Adjustment, now time.Time) (stale []string, err error) {
	if len(list) == 0 {
		return nil, nil
	}
	err = sqlrows.Transact(ctx, t.db, nil, func(tx *sql.Tx) error {
		// Going by the clock keeps versions rising even if the store is put back to a backup.
		var version Version
		err := tx.QueryRowContext(ctx, `UPDATE adjustments_head SET version = CASE WHEN version < $1 THEN $1 ELSE version + 1 END RETURNING version`,
			now.UnixMicro()).Scan(&version)
		if err != nil {
			return err
		}
		if stale, err = staleTenants(ctx, tx, since, list); err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, `DELETE FROM adjustments WHERE expires_us <= $1`, now.UnixMicro()); err != nil {
			return err
		}
		return insert(ctx, tx, version, list, stale)
	})
	if err != nil {
		return nil, fmt.Errorf("store adjustments: %w", err)
	}
	next := loop.NewSignal()
	close(*t.written.Swap(&next))
	return stale, nil
}

// staleTenants returns, sorted, the tenants for which one of the list's keys has been written since a version.
func staleTenants(ctx context.Context, tx *sql.Tx, since Version, list []allocator.Adjustment) ([]string, error) {
	written, err := sqlrows.Collect(ctx, tx, keyFields, `SELECT id_hi, id_lo, period FROM adjustments WHERE version > $1`, int64(since))
	isWritten := make(map[allocator.Key]bool, len(written))
	for _, key := range written {
		isWritten[key] = true
	}
	var stale []string
	for _, a := range list {
		if isWritten[a.Key] {
			stale = append(stale, a.Subject.Tenant)
		}
	}
	slices.Sort(stale)
	return slices.Compact(stale), err
}

func insert(ctx context.Context, tx *sql.Tx, version Version, list []allocator.Adjustment, stale []string) error {
	var rows [][]any
	seen := map[allocator.Key]bool{}
	// PostgreSQL refuses a statement that writes one row twice, so only the last of a key is written.
	for _, a := range slices.Backward(list) {
		if _, isStale := slices.BinarySearch(stale, a.Subject.Tenant); isStale || seen[a.Key] {
			continue
		}
		seen[a.Key] = true
		text, err := json.Marshal(bodyOf(&a))
		if err != nil {
			return err
		}
		rows = append(rows, []any{int64(a.ID.Hi), int64(a.ID.Lo), a.Period, int(a.Shard()), int64(version), a.Limit.ExpiresUS, string(text)})
	}
	return sqlrows.NewInserter(tx, "adjustments (id_hi, id_lo, period, shard, version, expires_us, body)",
		"ON CONFLICT (id_lo, id_hi, period) DO UPDATE SET version = excluded.version, expires_us = excluded.expires_us, body = excluded.body").Insert(ctx, rows)
}

// Get returns the adjustments of some keys, and leaves out those that have none.
func (t *Table) Get(ctx context.Context, keys []allocator.Key) (map[allocator.Key]allocator.Adjustment, error) {
	found := map[allocator.Key]allocator.Adjustment{}
	for some := range slices.Chunk(keys, keysAtOnce) {
		var where sqlrows.Where
		var ids []int64
		for _, key := range some {
			ids = append(ids, int64(key.ID.Lo))
		}
		sqlrows.In(&where, "id_lo", ids)
		list, _, err := t.read(ctx, where.SQL(), where.Args...)
		if err != nil {
			return nil, err
		}
		for _, a := range list {
			if slices.Contains(some, a.Key) {
				found[a.Key] = a
			}
		}
	}
	return found, nil
}

// OfShard returns all the adjustments of one shard.
func (t *Table) OfShard(ctx context.Context, shard allocator.ShardID) ([]allocator.Adjustment, error) {
	list, _, err := t.read(ctx, `shard = $1`, int(shard))
	return list, err
}

// Follow calls apply with all the adjustments, even if there are none, and then with those that change, until ctx ends. What one
// Put stored comes in one call. While the store cannot be read, Follow makes no call and keeps trying.
func (t *Table) Follow(ctx context.Context, apply func([]allocator.Adjustment)) {
	var after Version
	for first := true; ; {
		written := *t.written.Load()
		reading, cancel := context.WithTimeout(ctx, readTimeout)
		list, latest, err := t.read(reading, `version > $1`, int64(after))
		cancel()
		if err == nil && (first || len(list) > 0) {
			apply(list)
			after, first = max(after, latest), false
		}
		if !loop.Pause(ctx, pollEvery, written) {
			return
		}
	}
}

// read returns the rows that meet a condition, and the latest of their versions.
func (t *Table) read(ctx context.Context, where string, args ...any) (list []allocator.Adjustment, latest Version, err error) {
	err = sqlrows.Each(ctx, t.db, `SELECT id_hi, id_lo, period, version, expires_us, body FROM adjustments WHERE `+where, args, func(rows *sql.Rows) error {
		var (
			key       allocator.Key
			version   Version
			expiresUS int64
			b         body
		)
		err := rows.Scan(append(keyFields(&key), &version, &expiresUS, sqlrows.JSON(&b))...)
		a := b.adjustment(key, expiresUS)
		a.Version = int64(version)
		list, latest = append(list, a), max(latest, version)
		return err
	})
	if err != nil {
		return nil, 0, fmt.Errorf("read adjustments: %w", err)
	}
	return list, latest, nil
}

func keyFields(k *allocator.Key) []any {
	return []any{sqlrows.Bits(&k.ID.Hi), sqlrows.Bits(&k.ID.Lo), &k.Period}
}

// body is the stored form of the fields that have no column.
type body struct {
	schemas.Selector
	Policy  string     `json:"policy"`
	Meter   string     `json:"meter"`
	Size    int64      `json:"size"`
	Floor   int64      `json:"floor,omitempty"`
	PerUS   int64      `json:"per_us"`
	Extra   int64      `json:"extra"`
	Later   [][2]int64 `json:"later,omitempty"` // from when, and the extra
	Counted int64      `json:"counted,omitempty"`
	Reached int64      `json:"reached,omitempty"`

	Lately       int64 `json:"lately,omitempty"`
	LatelyFromUS int64 `json:"lately_from_us,omitempty"`
}

func bodyOf(a *allocator.Adjustment) body {
	b := body{
		Selector: a.Subject.Selector, Policy: a.Subject.Policy, Meter: a.Subject.Meter,
		Size: a.Limit.Size, Floor: a.Limit.Floor, PerUS: a.Limit.PerUS, Extra: a.Extra, Counted: a.Counted, Reached: a.Reached,
		Lately: a.Lately, LatelyFromUS: a.LatelyFromUS,
	}
	for _, later := range a.Later {
		b.Later = append(b.Later, [2]int64{later.FromUS, later.Extra})
	}
	return b
}

func (b *body) adjustment(key allocator.Key, expiresUS int64) allocator.Adjustment {
	a := allocator.Adjustment{
		Key: key, Extra: b.Extra, Counted: b.Counted, Reached: b.Reached, Lately: b.Lately, LatelyFromUS: b.LatelyFromUS,
		Limit:   allocator.Limit{Kind: allocator.Ceiling, Size: b.Size, Floor: b.Floor, PerUS: b.PerUS, ExpiresUS: expiresUS},
		Subject: allocator.Subject{Selector: b.Selector, Policy: b.Policy, Meter: b.Meter},
	}
	for _, later := range b.Later {
		a.Later = append(a.Later, allocator.LaterExtra{FromUS: later[0], Extra: later[1]})
	}
	return a
}
