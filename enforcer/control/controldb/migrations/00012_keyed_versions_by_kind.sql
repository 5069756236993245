-- +goose Up

-- Without kind in this index, SQLite preferred the primary key, and read every credential for each delta.
DROP INDEX rules_versions_with_keys;
CREATE INDEX rules_versions_with_keys ON rules_versions (kind, snapshot) WHERE kind = 'credential' AND body LIKE '%"key_sha256"%';
