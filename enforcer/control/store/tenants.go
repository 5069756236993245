package store

// A tenant has two fields that its operator does not write: OwnCap and Funds.

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"maps"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// EditTenants changes some tenants in one snapshot, and is the only way to change their OwnCap or Funds.
// It skips those that do not exist, and those that edit leaves as they were.
func (s *Store) EditTenants(ctx context.Context, ids []string, opts Options, edit func(id string, t *rules.Tenant)) (Result, error) {
	return s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (result Result, err error) {
		for _, id := range ids {
			old, err := latest(ctx, tx, objectKey{rules.KindTenant, id})
			if err != nil {
				return result, err
			} else if old.Body == nil {
				continue
			}
			tenant, err := rules.Decode[rules.Tenant](old.Object)
			if err != nil {
				return result, err
			}
			before := encode(tenant)
			if edit(id, &tenant); !bytes.Equal(before, encode(tenant)) {
				result.Changes = append(result.Changes, old.change(encode(tenant)))
			}
		}
		return result, nil
	})
}

// keepOwnFields gives a tenant's new body the OwnCap and Funds of the stored one.
func keepOwnFields(old, o rules.Object) (body json.RawMessage, notices []string) {
	var was rules.Tenant
	tenant, err := rules.Decode[rules.Tenant](o)
	if err == nil && old.Body != nil {
		was, err = rules.Decode[rules.Tenant](old)
	}
	if err != nil || tenant.OwnCap == was.OwnCap && maps.Equal(tenant.Funds, was.Funds) {
		return o.Body, nil // validation says what is wrong with a body that cannot be read
	}
	if tenant.OwnCap != "" && tenant.OwnCap != was.OwnCap {
		notices = []string{"own_cap stays as it was; only `tollbook tenants cap` changes it"}
	}
	tenant.OwnCap, tenant.Funds = was.OwnCap, was.Funds
	return encode(tenant), notices
}
