-- +goose Up

-- Finds out whether the store has ever held a key, without reading every network credential.
CREATE INDEX rules_versions_with_keys ON rules_versions (snapshot) WHERE kind = 'credential' AND body LIKE '%"key_sha256"%';
