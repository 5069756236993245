package leaseserver

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlbatch"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/internal/storeid"
)

const maxRegions = 64

var (
	errFenced         = errors.New("the shard has a later owner")
	errTooManyRegions = fmt.Errorf("a fleet has at most %d regions", maxRegions)
)

// Member is a process that may own shards.
type Member struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Region string `json:"region"`
	URL    string `json:"url"`
	// StandIn is a control process, which serves the regions that have no allocator.
	StandIn bool `json:"stand_in"`
	// Alive is false once another has noticed its death.
	Alive bool `json:"alive"`

	tokenSHA256 string
	beat        int64
}

// place names a shard in the fleet.
type place struct {
	region string
	shard  allocator.ShardID
}

func placeOf(region string, shard allocator.ShardID) place {
	if shard.Global() {
		region = ""
	}
	return place{region, shard}
}

// ShardState is a shard's owner, and its load as of a few seconds ago.
type ShardState struct {
	Region string            `json:"region"`
	Shard  allocator.ShardID `json:"shard"`
	Owner  string            `json:"owner"` // a member's ID, or empty
	Fence  uint64            `json:"fence"`
	allocator.Stats
}

// State returns the fleet's allocators and shards, from a store that [Open] has prepared.
func State(ctx context.Context, db *sql.DB) (members []Member, shards []ShardState, err error) {
	members, err = sqlrows.Collect(ctx, db, func(m *Member) []any {
		return []any{&m.ID, &m.Name, &m.Region, &m.URL, &m.StandIn, &m.tokenSHA256, &m.beat, &m.Alive}
	}, `SELECT id, name, region, url, stand_in, token_sha256, beat, alive FROM allocators ORDER BY name, id`)
	if err != nil {
		return nil, nil, fmt.Errorf("list the allocators: %w", err)
	}
	shards, err = sqlrows.Collect(ctx, db, func(s *ShardState) []any {
		return []any{&s.Region, &s.Shard, &s.Owner, &s.Fence, &s.Keys, &s.Leases, &s.AsksPerSecond, &s.Top, &s.TopAsksPerSecond}
	}, `SELECT region, shard, owner, fence, keys, leases, asks, top, top_asks FROM allocator_shards ORDER BY shard >= $1, region, shard`, allocator.RegionShards)
	if err != nil {
		return nil, nil, fmt.Errorf("list the shards: %w", err)
	}
	return members, shards, nil
}

// store is the package's tables.
type store struct {
	db *sql.DB
	sqlbatch.Dialect
	identity storeid.Reader
}

func openStore(ctx context.Context, db *sql.DB) (s store, err error) {
	if err := migrate.Up(ctx, db, "allocator", migrations); err != nil {
		return s, err
	}
	file, err := migrate.SQLiteFile(ctx, db)
	if err != nil {
		return s, err
	}
	identity, err := storeid.NewReader(ctx, db, "allocator_shards")
	return store{db, sqlbatch.Dialect{Postgres: file == ""}, identity}, err
}

// join deletes the rows that a new member replaces: one with its URL, and the dead of its region.
func (s store) join(ctx context.Context, m *Member) error {
	_, err := s.db.ExecContext(ctx, `DELETE FROM allocators WHERE id <> $1 AND (url = $2 OR NOT alive AND region = $3 AND NOT $4)`, m.ID, m.URL, m.Region, m.StandIn)
	return err
}

func (s store) beat(ctx context.Context, m *Member) error {
	_, err := s.db.ExecContext(ctx, `
		INSERT INTO allocators (id, name, region, url, stand_in, token_sha256, beat, alive) VALUES ($1, $2, $3, $4, $5, $6, $7, TRUE)
		ON CONFLICT (id) DO UPDATE SET beat = excluded.beat, alive = TRUE`, m.ID, m.Name, m.Region, m.URL, m.StandIn, m.tokenSHA256, m.beat)
	return err
}

// markDead reports false if the member has beaten again since its row was read. A dead allocator's row is kept,
// so that operators see it, and a dead stand-in's is deleted.
func (s store) markDead(ctx context.Context, m *Member) (marked bool, err error) {
	query := `UPDATE allocators SET alive = FALSE WHERE id = $1 AND beat = $2`
	if m.StandIn {
		query = `DELETE FROM allocators WHERE id = $1 AND beat = $2`
	}
	n, err := sqlrows.Changed(s.db.ExecContext(ctx, query, m.ID, m.beat))
	return n > 0, err
}

func (s store) leave(ctx context.Context, id string) error {
	_, err := s.db.ExecContext(ctx, `DELETE FROM allocators WHERE id = $1`, id)
	return err
}

func (s store) isMember(ctx context.Context, tokenSHA256 string) (known bool, err error) {
	return known, s.db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM allocators WHERE token_sha256 = $1)`, tokenSHA256).Scan(&known)
}

// addRegion creates the shards that a region's nodes use.
func (s store) addRegion(ctx context.Context, region string) error {
	var others int
	if err := s.db.QueryRowContext(ctx, `SELECT count(*) FROM allocator_shards WHERE shard = 0 AND region <> $1`, region).Scan(&others); err != nil {
		return err
	}
	if others >= maxRegions {
		return errTooManyRegions
	}
	var shards sqlbatch.Rows
	for shard := range allocator.ShardID(allocator.Shards) {
		shards.Add(placeOf(region, shard).region, shard)
	}
	_, err := s.db.ExecContext(ctx, `INSERT INTO allocator_shards (region, shard) SELECT * FROM `+s.Table("region TEXT", "shard")+`
		WHERE TRUE ON CONFLICT DO NOTHING`, shards.JSON())
	return err
}

// position is how far a shard's saves have got. It goes back only if the store does.
type position struct {
	fence uint64
	saves int64
}

// acquired is what a shard's earlier owners saved.
type acquired struct {
	allocator.State
	// rebuildFromUS, unless 0, says that the store may have been restored, and lack what was saved after this time.
	rebuildFromUS int64
}

// wentBack stands for the identity of a store that an owner has seen to lose saves.
const wentBack = "went back"

// acquire takes a shard whose fence is still was. The row's lock ensures that each save of an earlier owner
// either commits before this or fails. reached is the last position that this process knows the shard to have had.
func (s store) acquire(ctx context.Context, at place, owner string, was, fence uint64, reached position, identity string, nowUS int64) (got acquired, err error) {
	var savedIn, history string
	var savedUS int64
	err = s.db.QueryRowContext(ctx, `
		UPDATE allocator_shards SET owner = $1, fence = $2, saves = 0, store = CASE WHEN fence < $6 OR fence = $6 AND saves < $7 THEN $8 ELSE store END
		WHERE region = $3 AND shard = $4 AND fence = $5 RETURNING store, saved_us, history`,
		owner, int64(fence), at.region, int(at.shard), int64(was), int64(reached.fence), reached.saves, wentBack).Scan(&savedIn, &savedUS, &history)
	if errors.Is(err, sql.ErrNoRows) {
		return got, errFenced
	} else if err != nil {
		return got, err
	}
	got.Entries, err = sqlrows.Collect(ctx, s.db, func(e *allocator.Saved) []any {
		return append(keyFields(&e.Key), &e.Amount, &e.AtUS, &e.ExpiresUS, &e.Size, &e.UpTo, &e.Withdrawal)
	}, `SELECT id_hi, id_lo, period, amount, at_us, expires_us, size, up_to, withdrawal FROM allocator_escrow WHERE region = $1 AND shard = $2 AND expires_us > $3`,
		at.region, int(at.shard), nowUS)
	if err != nil || !at.shard.Global() {
		return got, err
	}
	if savedIn != "" && savedIn != identity {
		got.rebuildFromUS = max(savedUS, 1)
	}
	if history != "" {
		if err := json.Unmarshal([]byte(history), &got.History); err != nil {
			return got, fmt.Errorf("the shard's history: %w", err)
		}
	}
	got.Rights, err = sqlrows.Collect(ctx, s.db, func(r *allocator.Right) []any {
		return []any{&r.ID, &r.Node, &r.Fraction, &r.RenewedUS, &r.SinceUS, &r.ShelvedUS, &r.SettledUS}
	}, `SELECT id, node, fraction, renewed_us, since_us, shelved_us, settled_us FROM allocator_rights WHERE shard = $1 ORDER BY id`, int(at.shard))
	if err != nil {
		return got, err
	}
	got.Unrecorded, err = sqlrows.Collect(ctx, s.db, func(u *allocator.Unrecorded) []any {
		return append(keyFields(&u.Key), &u.Least, &u.Most, &u.ExpiresUS)
	}, `SELECT id_hi, id_lo, period, at_least, at_most, expires_us FROM allocator_unrecorded WHERE shard = $1 AND expires_us > $2`, int(at.shard), nowUS)
	return got, err
}

func keyFields(k *allocator.Key) []any {
	return []any{sqlrows.Bits(&k.ID.Hi), sqlrows.Bits(&k.ID.Lo), &k.Period}
}

// Unrecorded returns how much of some ceilings is spent with no record, because a gateway's were lost.
// It leaves out those that have none.
func Unrecorded(ctx context.Context, db *sql.DB, keys []allocator.Key) (map[allocator.Key]int64, error) {
	amounts := map[allocator.Key]int64{}
	for some := range slices.Chunk(keys, 100) {
		var where sqlrows.Where
		var ids []int64
		for _, key := range some {
			ids = append(ids, int64(key.ID.Hi))
		}
		sqlrows.In(&where, "id_hi", ids)
		found, err := sqlrows.Collect(ctx, db, func(u *allocator.Unrecorded) []any { return append(keyFields(&u.Key), &u.Least) },
			`SELECT id_hi, id_lo, period, at_least FROM allocator_unrecorded WHERE `+where.SQL(), where.Args...)
		if err != nil {
			return nil, fmt.Errorf("read what is unrecorded of ceilings: %w", err)
		}
		for _, u := range found {
			amounts[u.Key] = u.Least
		}
	}
	return amounts, nil
}
