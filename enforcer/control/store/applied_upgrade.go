package store

// Fills rules_filed, once, for a new store or one from before that table.

import (
	"context"
	"database/sql"
	"encoding/json"
	"maps"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// fileVersions selects the versions that certainly came from a file, or from the
// defaults: those of --config, and those of a write of several objects that was
// neither a new key with its application nor the roll back of a rollout.
//
// An apply that changed one object looks like a PUT, and is taken for one. That
// errs on the safe side: the change is neither undone nor pruned.
const fileVersions = selectVersions + `
	reason = '--config' OR snapshot IN (
		SELECT snapshot FROM rules_versions GROUP BY snapshot
		HAVING count(*) > 2 OR count(*) = 2 AND NOT (min(kind) = 'application' AND max(kind) = 'credential' AND count(body) = 2)
		EXCEPT SELECT snapshot FROM audit WHERE action IN ('rollback', 'force-rollback'))
	ORDER BY snapshot`

func (s *Store) deriveApplied(ctx context.Context) error {
	return s.db.Write(ctx, func(tx *sql.Tx, _ uint64) error {
		if due, err := sqlrows.Changed(tx.ExecContext(ctx, `UPDATE rules_head SET filed = TRUE WHERE NOT filed`)); err != nil || due == 0 {
			return err
		}
		rows := map[objectKey]lastApplied{}
		for _, derive := range []func(context.Context, *sql.Tx, map[objectKey]lastApplied) error{appliedFromVersions, appliedFromFollowed, appliedFromModes, saveApplied} {
			if err := derive(ctx, tx, rows); err != nil {
				return err
			}
		}
		for _, table := range []string{"rules_followed", "rules_filed_in_shadow"} {
			if _, err := tx.ExecContext(ctx, `DROP TABLE `+table); err != nil {
				return err
			}
		}
		return nil
	})
}

func appliedFromVersions(ctx context.Context, tx *sql.Tx, rows map[objectKey]lastApplied) error {
	versions, err := sqlrows.Collect(ctx, tx, (*Stored).fields, fileVersions)
	if err != nil {
		return err
	}
	for _, v := range versions {
		key := objectKey{v.Kind, v.ID}
		f := lastApplied{body: v.Body, made: rows[key].made}
		if v.BuiltIn() {
			f.file, f.successor = builtInFile, builtInFile
		}
		switch {
		case v.Kind == rules.KindSettings:
			fileSettings(rows, v.Body, f)
			continue
		case v.Body == nil:
			delete(rows, key)
			continue
		case v.Version == 1:
			f.made = 1
		default:
			before, err := newest(ctx, tx, selectVersions, key, "version = $3", int64(v.Version-1))
			if err != nil {
				return err
			} else if before.Body == nil {
				f.made = v.Version
			}
		}
		rows[key] = f
	}
	return nil
}

// fileSettings replaces the settings among rows, as each file then replaced them all.
func fileSettings(rows map[objectKey]lastApplied, body json.RawMessage, f lastApplied) {
	maps.DeleteFunc(rows, func(key objectKey, _ lastApplied) bool { return key.kind == kindSetting })
	for key, value := range splitSettings(body) {
		f.body = value
		rows[key] = f
	}
}

// appliedFromFollowed carries over the digests of the last --config file, so that a restart on it changes nothing.
func appliedFromFollowed(ctx context.Context, tx *sql.Tx, rows map[objectKey]lastApplied) error {
	digests := map[objectKey]string{}
	err := sqlrows.Each(ctx, tx, `SELECT kind, id, digest FROM rules_followed`, nil, func(rows *sql.Rows) error {
		var key objectKey
		var digest string
		err := rows.Scan(&key.kind, &key.id, &digest)
		digests[key] = digest
		return err
	})
	if err != nil {
		return err
	}
	for key, digest := range digests {
		f := rows[key]
		if f.followed, f.served = digest, true; f.body == nil || f.file == builtInFile || key == settingsKey {
			// A file that matched the store made no version of its own.
			body, err := bodyWithDigest(ctx, tx, key, digest)
			if err != nil {
				return err
			}
			f.body, f.file, f.successor = body, "", ""
		}
		if key != settingsKey {
			rows[key] = f
			continue
		}
		for key, value := range splitSettings(f.body) {
			setting := lastApplied{body: value, followed: digestOf(string(value)), served: true}
			if later := rows[key]; later.body != nil && later.file != builtInFile {
				setting.body = later.body
			}
			rows[key] = setting
		}
	}
	return nil
}

// bodyWithDigest returns the version of an object that a file wrote, or nil.
func bodyWithDigest(ctx context.Context, tx *sql.Tx, key objectKey, digest string) (json.RawMessage, error) {
	versions, err := sqlrows.Collect(ctx, tx, (*Stored).fields, selectVersions+`kind = $1 AND id = $2 AND body IS NOT NULL`, string(key.kind), key.id)
	for _, v := range versions {
		if key == settingsKey {
			settings, _ := rules.Decode[rules.Settings](v.Object) // one that cannot be read matches no digest
			settings.EnforceOff = false
			v.Body = encode(settings)
		}
		if digestOf(string(v.Body)) == digest {
			return v.Body, nil
		}
	}
	return nil, err
}

// appliedFromModes gives each rule the mode that its file wrote, where that is known.
func appliedFromModes(ctx context.Context, tx *sql.Tx, rows map[objectKey]lastApplied) error {
	for key, f := range rows {
		if key.kind == rules.KindRule && modeOf(f.body) == rules.Shadow {
			f.body = withMode(f.body, "") // a rule is stored in shadow whatever was written
			rows[key] = f
		}
	}
	ids, err := sqlrows.Collect(ctx, tx, sqlrows.One[string], `SELECT id FROM rules_filed_in_shadow`)
	for _, id := range ids {
		key := objectKey{rules.KindRule, id}
		f := rows[key]
		f.body = withMode(f.body, rules.Shadow)
		rows[key] = f
	}
	return err
}
