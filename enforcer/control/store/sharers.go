package store

// What the seller does to end a credential also ends the keys that share its limits, since a tenant can make those from it.

import (
	"context"
	"database/sql"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

func isTenant(actor string) bool { return strings.HasPrefix(actor, TenantActor) }

// sharedID returns the id of the credential whose limits a key shares.
func (c *Credential) sharedID() string {
	return parentOf(c.Stored.Object) + "/" + rules.ChildID(rules.CountedAs(c.Name))
}

// sharersOf returns the keys that share the limits of some credentials, which need no longer exist.
func sharersOf(ctx context.Context, tx *sql.Tx, ids []string) (sharers []Credential, _ error) {
	for some := range slices.Chunk(ids, keysPerQuery) {
		var applications []string
		for _, id := range some {
			applications = append(applications, parentOf(rules.Object{Kind: rules.KindCredential, ID: id}))
		}
		var w sqlrows.Where
		sqlrows.In(&w, "parent", applications)
		found, err := collectCredentials(ctx, tx, selectLatest+`kind = 'credential' AND body IS NOT NULL AND id LIKE '%`+rules.SharesMark+`%' AND `+w.SQL()+` ORDER BY id`, w.Args...)
		if err != nil {
			return nil, err
		}
		for _, c := range found {
			if shared := c.sharedID(); shared != c.Stored.ID && slices.Contains(some, shared) {
				sharers = append(sharers, c)
			}
		}
	}
	return sharers, nil
}

// widenToSharers takes a credential's name out of a scope that is being checked, if keys share its limits.
// A rule reaches those under that name, even when the tenant has revoked the credential itself.
func widenToSharers(ctx context.Context, tx *sql.Tx, scope *rules.RuleScope) error {
	if !rules.NamesOne(scope.Credential) {
		return nil
	}
	sharers, err := sharersOf(ctx, tx, []string{rules.ChildID(scope.Tenant, scope.Application, scope.Credential)})
	if len(sharers) > 0 {
		scope.Credential = rules.Each
	}
	return err
}

// revokeSharers plans the revocation of the keys that share a credential's limits.
func revokeSharers(ctx context.Context, tx *sql.Tx, id string) (changes []controldb.Change, _ error) {
	sharers, err := sharersOf(ctx, tx, []string{id})
	for _, c := range sharers {
		change := c.Stored.change(nil)
		if c.KeySHA256 != "" {
			change.Action = audit.Revoked
		}
		changes = append(changes, change)
	}
	return changes, err
}

// endSharers adds to a write that deletes credentials, or gives them an expiry, the same for the keys that share their limits.
// The write's own changes stay the last.
func endSharers(ctx context.Context, tx *sql.Tx, planned *Result) error {
	changed, ends := map[string]bool{}, map[string]rules.Expiry{} // a deletion has no expiry
	for _, c := range planned.Changes {
		if c.Kind != rules.KindCredential {
			continue
		}
		changed[c.ID] = true
		was, is, _ := rules.DecodeBoth[rules.Credential](c.Old(), c.New()) // validation reports a bad body
		if c.Before != nil && (c.After == nil || !is.Expires.IsZero() && is.Expires.String() != was.Expires.String()) {
			ends[c.ID] = is.Expires
		}
	}
	sharers, err := sharersOf(ctx, tx, slices.Sorted(maps.Keys(ends)))
	if err != nil {
		return err
	}
	var added []controldb.Change
	var deleted, expiring []objectKey
	for _, c := range sharers {
		key, end := objectKey{rules.KindCredential, c.Stored.ID}, ends[c.sharedID()]
		if changed[key.id] {
			continue
		} else if end.IsZero() {
			added, deleted = append(added, c.Stored.change(nil)), append(deleted, key)
			continue
		}
		zone, err := zoneOf(ctx, tx, c.Tenant)
		if err != nil {
			return err
		}
		if c.KeySHA256 != "" && c.Works(zone, end.In(zone)) {
			c.Expires = end
			added, expiring = append(added, c.Stored.change(encode(c.Credential))), append(expiring, key)
		}
	}
	planned.Changes = append(added, planned.Changes...)
	if len(deleted) > 0 {
		planned.Notices = append(planned.Notices, "deleted with the credential whose limits they share: "+listKeys(deleted, true))
	}
	if len(expiring) > 0 {
		planned.Notices = append(planned.Notices, "to expire with the key whose limits they share: "+listKeys(expiring, true))
	}
	return nil
}
