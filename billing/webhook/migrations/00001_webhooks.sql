-- +goose Up

-- One row, from the first time that a process was given an endpoint. Until then
-- no event is kept. A process that moves scan_due_us has the turn to look at the
-- ceilings, and scanned_us is when the last scan that succeeded began.
CREATE TABLE webhook_state (
    id          INTEGER PRIMARY KEY CHECK (id = 1),
    scan_due_us BIGINT NOT NULL,
    scanned_us  BIGINT NOT NULL
);

-- The outbox. A sender claims a pending event by moving its due_us past the
-- attempt, so an event whose sender dies comes due again.
CREATE TABLE webhook_events (
    id         TEXT PRIMARY KEY,
    type       TEXT NOT NULL,
    tenant     TEXT NOT NULL,
    created_us BIGINT NOT NULL,
    body       TEXT NOT NULL,
    state      TEXT NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'delivered', 'failed')),
    due_us     BIGINT NOT NULL DEFAULT 0,
    attempts   INTEGER NOT NULL DEFAULT 0,
    tried_us   BIGINT NOT NULL DEFAULT 0,
    result     TEXT NOT NULL DEFAULT ''
);
CREATE INDEX webhook_events_by_state ON webhook_events (state, due_us);
CREATE INDEX webhook_events_by_time ON webhook_events (created_us, id);
