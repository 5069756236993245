-- +goose Up

-- A document that is to go to Stripe, or has gone. id is a credit note's own, and otherwise empty.
CREATE TABLE billing_pushes (
    invoice   BIGINT NOT NULL REFERENCES billing_invoices (seq),
    kind      TEXT NOT NULL CHECK (kind IN ('invoice', 'credit_note', 'void')),
    id        TEXT NOT NULL,
    state     TEXT NOT NULL DEFAULT 'waiting' CHECK (state IN ('waiting', 'sent', 'skipped')),
    customer  TEXT NOT NULL DEFAULT '',
    stripe_id TEXT NOT NULL DEFAULT '',
    detail    TEXT NOT NULL DEFAULT '',
    failures  BIGINT NOT NULL DEFAULT 0,
    refusals  BIGINT NOT NULL DEFAULT 0,
    due_us    BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (invoice, kind, id)
);
CREATE INDEX billing_pushes_by_state ON billing_pushes (state, invoice);

-- One row. While pushing is automatic, queued_to is the last invoice that needs no more queueing,
-- and otherwise NULL. live says that a live key has been used, and not only test keys.
CREATE TABLE billing_push_state (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    queued_to BIGINT,
    live      BOOLEAN NOT NULL
);
INSERT INTO billing_push_state VALUES (1, NULL, FALSE);
