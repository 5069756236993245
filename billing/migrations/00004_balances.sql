-- +goose Up

-- Both tables are only ever inserted into.

-- A grant, or the taking back of the grant with that id.
CREATE TABLE billing_grants (
    seq    BIGINT PRIMARY KEY,
    id     TEXT NOT NULL,
    kind   TEXT NOT NULL CHECK (kind IN ('grant', 'revoke')),
    tenant TEXT NOT NULL,
    body   TEXT NOT NULL,
    UNIQUE (id, kind)
);
CREATE INDEX billing_grants_by_tenant ON billing_grants (tenant, seq);

-- What a tenant's period drew from its balances, as a close or a correction found it. The last pin's row holds.
CREATE TABLE billing_drawings (
    tenant TEXT NOT NULL,
    period TEXT NOT NULL,
    pin    BIGINT NOT NULL REFERENCES billing_pins (id),
    body   TEXT NOT NULL,
    PRIMARY KEY (tenant, period, pin)
);
