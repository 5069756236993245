-- +goose Up

-- Balances are kept current by asking several times a second which quarter hours have changed.
CREATE INDEX quarters_by_change ON quarters (changed_us);
