-- +goose Up

-- One row. Every writer updates it first and so holds its lock until commit,
-- which makes the numbers gapless. A close that finds pins moved since it read
-- the tables starts again.
CREATE TABLE billing_head (
    id       INTEGER PRIMARY KEY CHECK (id = 1),
    pins     BIGINT NOT NULL,
    invoices BIGINT NOT NULL,
    credits  BIGINT NOT NULL
);
INSERT INTO billing_head VALUES (1, 0, 0, 0);

-- The usage that a close, or a correction, was made from. settled is the
-- range's count of changes when its tenants were last seen to owe no correction.
CREATE TABLE billing_pins (
    id      BIGINT PRIMARY KEY,
    period  TEXT NOT NULL,
    from_us BIGINT NOT NULL,
    to_us   BIGINT NOT NULL,
    settled BIGINT NOT NULL,
    body    TEXT NOT NULL
);

-- A tenant's closed period.
CREATE TABLE billing_accounts (
    period    TEXT NOT NULL,
    tenant    TEXT NOT NULL,
    from_us   BIGINT NOT NULL,
    to_us     BIGINT NOT NULL,
    closed_us BIGINT NOT NULL,
    body      TEXT NOT NULL,
    PRIMARY KEY (period, tenant)
);

-- A period that is closed for the tenants that no configuration lists.
CREATE TABLE billing_others (
    period TEXT PRIMARY KEY,
    body   TEXT NOT NULL
);

-- Invoices, corrections and credit notes are only ever inserted.
CREATE TABLE billing_invoices (
    seq      BIGINT PRIMARY KEY,
    period   TEXT NOT NULL,
    tenant   TEXT NOT NULL,
    currency TEXT NOT NULL,
    body     TEXT NOT NULL,
    digest   TEXT NOT NULL,
    UNIQUE (period, tenant, currency)
);
CREATE INDEX billing_invoices_by_tenant ON billing_invoices (tenant, seq);
CREATE INDEX billing_invoices_by_period ON billing_invoices (period, seq);

CREATE TABLE billing_corrections (
    corrects TEXT NOT NULL,
    invoice  BIGINT NOT NULL REFERENCES billing_invoices (seq),
    PRIMARY KEY (corrects, invoice)
);

CREATE TABLE billing_credits (
    seq     BIGINT PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    invoice BIGINT NOT NULL REFERENCES billing_invoices (seq),
    body    TEXT NOT NULL
);
CREATE INDEX billing_credits_by_invoice ON billing_credits (invoice);
