package tokens

// A tenant's name can be used again after a deletion. This file keeps one holder's access from reaching the next.

import (
	"context"
	"database/sql"

	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// RevokeOfTenant ends every token of a tenant, within a write of the control store. It returns their names.
func RevokeOfTenant(ctx context.Context, tx *sql.Tx, tenant string, by audit.Author) (names []string, err error) {
	live, err := sqlrows.Collect(ctx, tx, (*Token).fields, selectTokens+`tenant = $1 AND revoked_us IS NULL ORDER BY name`, tenant)
	for i := 0; i < len(live) && err == nil; i++ {
		names, err = append(names, live[i].Name), revoke(ctx, tx, &live[i], by)
	}
	return names, err
}

// Generation returns a number that changes whenever a tenant is deleted, or made again after that.
// It is 0 until the first deletion. Access that is not a stored token is bound to it.
func (s *Store) Generation(ctx context.Context, tenant string) (generation int64, err error) {
	var deleted, latest int64
	err = s.db.QueryRowContext(ctx, `
		SELECT COALESCE(MAX(CASE WHEN body IS NULL THEN version END), 0), COALESCE(MAX(version), 0)
		FROM rules_versions WHERE kind = 'tenant' AND id = $1`, tenant).Scan(&deleted, &latest)
	if deleted == 0 {
		return 0, err
	}
	return min(deleted+1, latest), err
}
