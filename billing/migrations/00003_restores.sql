-- +goose Up

-- One row: which control store and warehouse the ledger was last seen in, and
-- when that was by the warehouse's clock.
CREATE TABLE billing_stores (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    control    TEXT NOT NULL,
    warehouse  TEXT NOT NULL,
    checked_us BIGINT NOT NULL
);
INSERT INTO billing_stores (id, control, warehouse, checked_us) VALUES (1, '', '', 0);

-- Each time that the ledger may have gone back. Nothing is issued while a row has
-- confirmed_us 0. The numbers after held_*, up to last_*, were issued and are lost.
CREATE TABLE billing_restores (
    seq           BIGINT PRIMARY KEY,
    time_us       BIGINT NOT NULL,
    cause         TEXT NOT NULL,
    held_invoices BIGINT NOT NULL,
    held_credits  BIGINT NOT NULL,
    last_invoices BIGINT NOT NULL,
    last_credits  BIGINT NOT NULL,
    confirmed_us  BIGINT NOT NULL,
    confirmed_by  TEXT NOT NULL
);
