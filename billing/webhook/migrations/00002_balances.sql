-- +goose Up

-- How far each balance has fallen since its last top-up. Events are deleted in
-- time, and a balance can stay low for longer, so their ids alone would not do.
CREATE TABLE webhook_balances (
    tenant     TEXT NOT NULL,
    currency   TEXT NOT NULL,
    grant_seq  BIGINT NOT NULL, -- of that top-up, or 0
    full_ticks BIGINT NOT NULL, -- what the thresholds are parts of
    percent    BIGINT NOT NULL, -- the last threshold that was crossed, or 0
    PRIMARY KEY (tenant, currency)
);
