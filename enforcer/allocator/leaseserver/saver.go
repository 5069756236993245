package leaseserver

import (
	"context"
	"database/sql"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/sqlbatch"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	// A transaction takes no more saves once it has maxBatchRows, and gets timePerRow on top of storeTimeout.
	maxBatchRows = 10_000
	timePerRow   = 200 * time.Microsecond
	// maxSQLiteRest bounds the pause in which SQLite's other writers, which poll for its lock, can get it.
	maxSQLiteRest = 10 * time.Millisecond
)

// shardSave is a change by a shard's owner, which the store takes all or not at all.
type shardSave struct {
	place
	position
	// after is an earlier save under this fence, or 0. A store that lacks it has been put back, and refuses this one.
	after    int64
	identity string
	atUS     int64
	owner    string // empty to release the shard
	stats    allocator.Stats
	allocator.State
	// expiredUS, if not 0, deletes the entries that expire by then.
	expiredUS int64

	done chan error
}

func (v *shardSave) rows() int { return len(v.Entries) + len(v.Rights) + len(v.Unrecorded) }

// saver commits the saves of all a process's shards together. Those that come during one transaction share
// the next, so a debit waits for two commits at most, however many there are.
type saver struct {
	store
	turn chan struct{} // is full while a transaction runs

	mu      sync.Mutex
	waiting []*shardSave
}

func newSaver(s store) *saver { return &saver{store: s, turn: make(chan struct{}, 1)} }

// save returns errFenced if the store refuses v. After another error it is unknown whether the store took it.
// A shard may have only one save under way.
func (s *saver) save(v *shardSave) error {
	v.done = make(chan error, 1)
	s.mu.Lock()
	s.waiting = append(s.waiting, v)
	s.mu.Unlock()
	for {
		select {
		case err := <-v.done:
			return err
		case s.turn <- struct{}{}:
		}
		began := time.Now()
		if saves := s.take(); len(saves) > 0 {
			s.commit(saves)
		}
		if s.Postgres {
			<-s.turn
		} else {
			time.AfterFunc(min(time.Since(began), maxSQLiteRest), func() { <-s.turn })
		}
	}
}

func (s *saver) take() (saves []*shardSave) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for rows := 0; len(s.waiting) > 0 && rows < maxBatchRows; s.waiting = s.waiting[1:] {
		saves, rows = append(saves, s.waiting[0]), rows+s.waiting[0].rows()
	}
	return saves
}

func (s *saver) commit(saves []*shardSave) {
	timeout := storeTimeout
	for _, v := range saves {
		timeout += time.Duration(v.rows()) * timePerRow
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	var taken []*shardSave
	err := sqlrows.Transact(ctx, s.db, nil, func(tx *sql.Tx) (err error) {
		if taken, err = s.advanceShards(ctx, tx, saves); err != nil {
			return err
		}
		return s.writeStates(ctx, tx, taken)
	})
	for _, v := range saves {
		if err == nil && !slices.Contains(taken, v) {
			v.done <- errFenced
		} else {
			v.done <- err
		}
	}
}

// advanceShards updates the shards' own rows, and returns the saves that are not fenced.
func (s *saver) advanceShards(ctx context.Context, tx *sql.Tx, saves []*shardSave) ([]*shardSave, error) {
	var rows sqlbatch.Rows
	for _, v := range saves {
		var history []byte
		if v.History != nil {
			history, _ = json.Marshal(v.History) // numbers, booleans and strings cannot fail
		}
		rows.Add(v.region, v.shard, v.fence, v.saves, v.after, v.owner, v.identity, v.atUS, string(history),
			v.stats.Keys, v.stats.Leases, v.stats.AsksPerSecond, sqlrows.Text(v.stats.Top), v.stats.TopAsksPerSecond)
	}
	advanced, err := sqlrows.Collect(ctx, tx, func(at *place) []any { return []any{&at.region, &at.shard} }, `
		UPDATE allocator_shards SET saves = batch.number, owner = batch.owner, store = batch.store, saved_us = batch.at_us,
			history = coalesce(nullif(new_history, ''), history),
			keys = batch.keys, leases = batch.leases, asks = batch.asks, top = batch.top, top_asks = batch.top_asks
		FROM `+s.Table("of_region TEXT", "of_shard", "of_fence", "number", "earlier", "owner TEXT", "store TEXT", "at_us", "new_history TEXT",
		"keys", "leases", "asks", "top TEXT", "top_asks")+`
		WHERE region = of_region AND shard = of_shard AND fence = of_fence AND saves >= earlier AND saves < batch.number
		RETURNING region, shard`, rows.JSON())
	return slices.DeleteFunc(slices.Clone(saves), func(v *shardSave) bool { return !slices.Contains(advanced, v.place) }), err
}

// writeStates runs at most one statement of each kind.
func (s *saver) writeStates(ctx context.Context, tx *sql.Tx, saves []*shardSave) error {
	var entries, rights, endedRights, unrecorded, recorded, expired sqlbatch.Rows
	for _, v := range saves {
		for _, e := range v.Entries {
			entries.Add(v.region, v.shard, int64(e.ID.Hi), int64(e.ID.Lo), e.Period, e.Amount, e.AtUS, e.ExpiresUS, e.Size, e.UpTo, e.Withdrawal)
		}
		for _, r := range v.Rights {
			if r.Ended {
				endedRights.Add(v.shard, r.ID)
			} else {
				rights.Add(v.shard, r.ID, r.Node, r.Fraction, r.RenewedUS, r.SinceUS, r.ShelvedUS, r.SettledUS)
			}
		}
		for _, u := range v.Unrecorded {
			if u.Most == 0 {
				recorded.Add(int64(u.ID.Hi), int64(u.ID.Lo), u.Period)
			} else {
				unrecorded.Add(int64(u.ID.Hi), int64(u.ID.Lo), u.Period, v.shard, u.Least, u.Most, u.ExpiresUS)
			}
		}
		if v.expiredUS != 0 {
			expired.Add(v.region, v.shard, v.expiredUS)
		}
	}
	expiry := s.Table("region TEXT", "shard", "by_us")
	for _, statement := range []struct {
		rows sqlbatch.Rows
		sql  string
	}{
		{entries, `
			INSERT INTO allocator_escrow (region, shard, id_hi, id_lo, period, amount, at_us, expires_us, size, up_to, withdrawal)
			SELECT * FROM ` + s.Table("region TEXT", "shard", "id_hi", "id_lo", "period", "amount", "at_us", "expires_us", "size", "up_to", "withdrawal") + ` WHERE TRUE
			ON CONFLICT (region, shard, id_hi, id_lo, period) DO UPDATE SET amount = excluded.amount, at_us = excluded.at_us, expires_us = excluded.expires_us,
				size = excluded.size, up_to = excluded.up_to, withdrawal = excluded.withdrawal`},
		{rights, `
			INSERT INTO allocator_rights AS r (shard, id, node, fraction, renewed_us, since_us, shelved_us, settled_us)
			SELECT * FROM ` + s.Table("shard", "id", "node TEXT", "fraction", "renewed_us", "since_us", "shelved_us", "settled_us") + ` WHERE TRUE
			ON CONFLICT (shard, id) DO UPDATE SET node = excluded.node, fraction = excluded.fraction, renewed_us = excluded.renewed_us,
				since_us = excluded.since_us, shelved_us = excluded.shelved_us, settled_us = excluded.settled_us,
				released = r.released AND r.renewed_us = excluded.renewed_us`},
		{endedRights, `DELETE FROM allocator_rights WHERE (shard, id) IN (SELECT * FROM ` + s.Table("shard", "id") + `)`},
		{unrecorded, `
			INSERT INTO allocator_unrecorded (id_hi, id_lo, period, shard, at_least, at_most, expires_us)
			SELECT * FROM ` + s.Table("id_hi", "id_lo", "period", "shard", "at_least", "at_most", "expires_us") + ` WHERE TRUE
			ON CONFLICT (id_hi, id_lo, period) DO UPDATE SET at_least = excluded.at_least, at_most = excluded.at_most, expires_us = excluded.expires_us`},
		{recorded, `DELETE FROM allocator_unrecorded WHERE (id_hi, id_lo, period) IN (SELECT * FROM ` + s.Table("id_hi", "id_lo", "period") + `)`},
		{expired, `DELETE FROM allocator_escrow WHERE (region, shard) IN (SELECT region, shard FROM ` + expiry + `) AND expires_us <= (SELECT min(by_us) FROM ` + expiry + `)`},
		{expired, `DELETE FROM allocator_unrecorded WHERE shard IN (SELECT shard FROM ` + expiry + `) AND expires_us <= (SELECT min(by_us) FROM ` + expiry + `)`},
	} {
		if len(statement.rows) == 0 {
			continue
		}
		if _, err := tx.ExecContext(ctx, statement.sql, statement.rows.JSON()); err != nil {
			return err
		}
	}
	return nil
}
