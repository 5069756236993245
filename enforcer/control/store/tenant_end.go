package store

// How a tenant is suspended, and how it is deleted.

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// SetSuspended suspends a tenant or resumes it. If it is so already, nothing changes.
func (s *Store) SetSuspended(ctx context.Context, id string, suspend bool, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{rules.KindTenant, id}, opts, true, func(_ *sql.Tx, old Stored) (Result, error) {
		tenant, err := rules.Decode[rules.Tenant](old.Object)
		if err != nil || tenant.Suspended == suspend {
			return Result{}, err
		}
		tenant.Suspended = suspend
		change := old.change(encode(tenant))
		if change.Action = resumed; suspend {
			change.Action = suspended
		}
		return Result{Changes: []controldb.Change{change}}, nil
	})
}

// deleteTenant plans the deletion of a tenant with its applications and credentials. Its keys
// are revoked, so that no roll back and no file gives them to a later tenant of the name.
func (s *Store) deleteTenant(ctx context.Context, tx *sql.Tx, tenant Stored) (result Result, err error) {
	current, err := s.current(ctx, tx)
	if err != nil {
		return result, err
	}
	var naming []objectKey
	for _, id := range current.RulesNaming(tenant.ID) {
		naming = append(naming, objectKey{rules.KindRule, id})
	}
	if len(naming) > 0 {
		return result, sqlrows.Invalidf("tenant %.80q is still named by %s; change or delete those rules first", tenant.ID, listKeys(naming, true))
	}
	applications, err := children(ctx, tx, rules.KindApplication, rules.ChildID(tenant.ID))
	if err != nil {
		return result, err
	}
	var revoked []objectKey
	for _, application := range applications {
		credentials, err := children(ctx, tx, rules.KindCredential, application.ID)
		if err != nil {
			return result, err
		}
		for _, credential := range credentials {
			change := credential.change(nil)
			if keyID(credential.Object) != "" {
				change.Action, revoked = audit.Revoked, append(revoked, objectKey{credential.Kind, credential.ID})
			}
			result.Changes = append(result.Changes, change)
		}
		result.Changes = append(result.Changes, application.change(nil))
	}
	if len(revoked) > 0 {
		result.Notices = []string{"revoked for good: " + listKeys(revoked, true)}
	}
	result.Changes = append(result.Changes, tenant.change(nil))
	return result, nil
}

func children(ctx context.Context, tx *sql.Tx, kind rules.Kind, parent string) ([]Stored, error) {
	return sqlrows.Collect(ctx, tx, (*Stored).fields, selectLatest+`kind = $1 AND parent = $2 AND body IS NOT NULL ORDER BY id`, string(kind), parent)
}

// endTenantAccess revokes the tokens of the tenants that a write deletes. It does the same for a name that the
// write uses again, since a deleted tenant may have been given a token to read its invoices with.
func endTenantAccess(ctx context.Context, tx *sql.Tx, changes []controldb.Change, by audit.Author) (notices []string, err error) {
	var revoked, reused []objectKey
	for _, c := range changes {
		isReuse := c.Before == nil && c.Version > 1
		if c.Kind != rules.KindTenant || c.After != nil && !isReuse {
			continue
		}
		if isReuse {
			reused = append(reused, objectKey{c.Kind, c.ID})
		}
		names, err := tokens.RevokeOfTenant(ctx, tx, c.ID, by)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			revoked = append(revoked, objectKey{"token", name})
		}
	}
	if len(reused) > 0 {
		notices = append(notices, fmt.Sprintf("made again after a deletion, and so owns the invoices, usage and balance that the name had: %s", listKeys(reused, true)))
	}
	if len(revoked) > 0 {
		notices = append(notices, "revoked with the deleted tenant: "+listKeys(revoked, true))
	}
	return notices, nil
}
