package store

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"maps"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Follow is [Store.Apply] for a file that is given at every start. While the
// file stays the same it does nothing, so a restart undoes no change that was
// made by other means. When the file has changed it is applied, and what was
// taken out of it is deleted.
func (s *Store) Follow(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	digests := map[objectKey]string{}
	for _, o := range cfg.Objects() {
		sum := sha256.Sum256(o.Body)
		digests[objectKey{o.Kind, o.ID}] = hex.EncodeToString(sum[:])
	}
	return s.writeFile(ctx, cfg, opts, func(tx *sql.Tx, head uint64) (Result, error) {
		before := map[objectKey]string{}
		err := sqlrows.Each(ctx, tx, `SELECT kind, id, digest FROM rules_followed`, nil, func(rows *sql.Rows) error {
			var key objectKey
			var digest string
			err := rows.Scan(&key.kind, &key.id, &digest)
			before[key] = digest
			return err
		})
		if err != nil || maps.Equal(before, digests) {
			return Result{}, err
		}
		if _, err := tx.ExecContext(ctx, `DELETE FROM rules_followed`); err != nil {
			return Result{}, err
		}
		for key, digest := range digests {
			if _, err := tx.ExecContext(ctx, `INSERT INTO rules_followed VALUES ($1, $2, $3)`, string(key.kind), key.id, digest); err != nil {
				return Result{}, err
			}
		}
		return planApply(ctx, tx, cfg, opts, pruning{all: head == seeded, only: before})
	})
}
