-- +goose Up

-- The prefixes of the last numbers that were issued or confirmed. On PostgreSQL the first
-- statement also locks out every other writer, so none adds a row while the tables below are copied.
ALTER TABLE billing_head ADD COLUMN invoice_prefix TEXT NOT NULL DEFAULT 'INV-';
ALTER TABLE billing_head ADD COLUMN credit_prefix TEXT NOT NULL DEFAULT 'CN-';
ALTER TABLE billing_restores ADD COLUMN invoice_prefix TEXT NOT NULL DEFAULT 'INV-';
ALTER TABLE billing_restores ADD COLUMN credit_prefix TEXT NOT NULL DEFAULT 'CN-';

-- A tenant's period can now have a second invoice in one currency: replaces is the seq of the void one,
-- or 0. SQLite cannot change a constraint, so the table is built again, with the two that refer to it.
CREATE TABLE billing_invoices_2 (
    seq      BIGINT PRIMARY KEY,
    period   TEXT NOT NULL,
    tenant   TEXT NOT NULL,
    currency TEXT NOT NULL,
    replaces BIGINT NOT NULL DEFAULT 0,
    body     TEXT NOT NULL,
    digest   TEXT NOT NULL,
    UNIQUE (period, tenant, currency, replaces)
);
CREATE TABLE billing_corrections_2 (
    corrects TEXT NOT NULL,
    invoice  BIGINT NOT NULL REFERENCES billing_invoices_2 (seq),
    PRIMARY KEY (corrects, invoice)
);
CREATE TABLE billing_credits_2 (
    seq     BIGINT PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    invoice BIGINT NOT NULL REFERENCES billing_invoices_2 (seq),
    body    TEXT NOT NULL
);
INSERT INTO billing_invoices_2 (seq, period, tenant, currency, body, digest) SELECT seq, period, tenant, currency, body, digest FROM billing_invoices;
INSERT INTO billing_corrections_2 (corrects, invoice) SELECT corrects, invoice FROM billing_corrections;
INSERT INTO billing_credits_2 (seq, id, invoice, body) SELECT seq, id, invoice, body FROM billing_credits;
DROP TABLE billing_credits;
DROP TABLE billing_corrections;
DROP TABLE billing_invoices;
ALTER TABLE billing_invoices_2 RENAME TO billing_invoices;
ALTER TABLE billing_corrections_2 RENAME TO billing_corrections;
ALTER TABLE billing_credits_2 RENAME TO billing_credits;
CREATE INDEX billing_invoices_by_tenant ON billing_invoices (tenant, seq);
CREATE INDEX billing_invoices_by_period ON billing_invoices (period, seq);
CREATE INDEX billing_credits_by_invoice ON billing_credits (invoice);

-- An invoice that is void. id is that of the request that voided it, and reissue_id that of the one,
-- the same or a later one, that issued it again.
CREATE TABLE billing_voids (
    invoice    BIGINT PRIMARY KEY REFERENCES billing_invoices (seq),
    id         TEXT NOT NULL UNIQUE,
    reissue_id TEXT UNIQUE,
    body       TEXT NOT NULL
);

-- Lines that voids have left for a tenant's next invoice, which deletes them.
CREATE TABLE billing_carried (
    tenant   TEXT NOT NULL,
    seq      BIGINT NOT NULL,
    corrects TEXT NOT NULL,
    body     TEXT NOT NULL,
    PRIMARY KEY (tenant, seq)
);
