package store

// What a sign-up may make. It must gain nothing that belongs, or has belonged, to another tenant.

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// The errors of provisioning. Neither says anything of the tenant that is in the way.
var (
	// ErrTaken means that a new tenant's id or external_id is, or was, another's.
	ErrTaken = errors.New("is taken; choose another")
	// ErrNotMaker means that a tenant does not exist, or that another actor made it.
	ErrNotMaker = errors.New("this token has made no such tenant")
)

// Provision makes a tenant whose id has never been used. Events and logs name a tenant by its id
// or its external_id, so neither may be either of another tenant's. Otherwise the error is [ErrTaken].
func (s *Store) Provision(ctx context.Context, id string, tenant rules.Tenant, opts Options) (Result, error) {
	return s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		change, err := s.newTenant(ctx, tx, id, tenant)
		return Result{Changes: []controldb.Change{change}}, err
	})
}

func (s *Store) newTenant(ctx context.Context, tx *sql.Tx, id string, tenant rules.Tenant) (change controldb.Change, err error) {
	current, err := s.current(ctx, tx)
	if err != nil {
		return change, err
	}
	for _, name := range [...]struct{ field, value string }{{"the tenant's id", id}, {"external_id", tenant.ExternalID}} {
		if name.value == "" && name.field == "external_id" {
			continue
		} else if !rules.IsName(name.value) {
			return change, sqlrows.Invalidf(`%s %.40q is not a name; use 1 to 256 bytes of printable text, other than "*"`, name.field, name.value)
		}
		other, err := latest(ctx, tx, objectKey{rules.KindTenant, name.value})
		if err != nil {
			return change, err
		}
		if other.Version > 0 || len(current.TenantsWithExternalID(name.value)) > 0 {
			return change, fmt.Errorf("%s %.80q %w", name.field, name.value, ErrTaken)
		}
	}
	return Stored{Object: rules.Object{Kind: rules.KindTenant, ID: id}}.change(encode(tenant)), nil
}

// checkMaker returns [ErrNotMaker] unless an actor made the tenant, and it has never been deleted.
func checkMaker(ctx context.Context, tx *sql.Tx, tenant, actor string) error {
	// The newest of these versions is the first only if there is no deletion.
	first, err := newest(ctx, tx, selectVersions, objectKey{rules.KindTenant, tenant}, "(version = 1 OR body IS NULL)")
	if err == nil && (first.Version != 1 || first.Actor != actor) {
		return ErrNotMaker
	}
	return err
}
