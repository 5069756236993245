-- +goose Up

-- The plans that a provisioner may give, as a JSON list. With none it may give any.
ALTER TABLE tokens ADD COLUMN plans TEXT NOT NULL DEFAULT 'null';

-- Finds the tokens that end with their tenant.
CREATE INDEX tokens_by_tenant ON tokens (tenant);

-- Sign-ups, so that a retry gets the same answer. The key is worked out from
-- the salt and the caller's token, which is not stored, so this table gives no key.
CREATE TABLE signups (
    actor   TEXT NOT NULL,
    id      TEXT NOT NULL, -- the caller's own
    request TEXT NOT NULL, -- a digest of what it asked for
    salt    TEXT NOT NULL,
    time_us BIGINT NOT NULL,
    PRIMARY KEY (actor, id)
);
