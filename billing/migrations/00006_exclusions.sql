-- +goose Up

-- An exclusion, or the withdrawal of the one with that id. It is only ever inserted into.
CREATE TABLE billing_exclusions (
    seq    BIGINT PRIMARY KEY,
    id     TEXT NOT NULL,
    kind   TEXT NOT NULL CHECK (kind IN ('exclude', 'withdraw')),
    tenant TEXT NOT NULL,
    body   TEXT NOT NULL,
    UNIQUE (id, kind)
);
CREATE INDEX billing_exclusions_by_tenant ON billing_exclusions (tenant, seq);

-- The last seq of billing_exclusions when a pin's period was last seen to owe no correction.
ALTER TABLE billing_pins ADD COLUMN checked_exclusions BIGINT NOT NULL DEFAULT 0;
